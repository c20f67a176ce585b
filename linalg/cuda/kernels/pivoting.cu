// Row swaps as permutations, and LU with full pivoting.

// Each thread follows one row back through the swaps. `pivots` counts from `base`; `rebased`, if it is not
// null, gets them counted from 0.
__global__ void follow_swaps(const int* pivots, int* rebased, int* permutation, i64 count, int swaps, int size,
                             int base) {
#pragma unroll 1
  for (i64 e = thread_index(); e < count * size; e += thread_count()) {
    i64 first = e / size * swaps;
    auto partner = [&](int k) {
      unsigned other = unsigned(pivots[first + k]) - base;
      return other < unsigned(size) ? int(other) : k;
    };
    int row = e % size;
    if (rebased && row < swaps) rebased[first + row] = partner(row);
#pragma unroll 4
    for (int k = min(swaps, size) - 1; k >= 0; --k) {
      int other = partner(k);
      row = row == k ? other : row == other ? k : row;
    }
    permutation[e] = row;
  }
}

// Eliminates column k - 1, if there is one, from the rows below it, and notes the best entry that each has
// left. A warp takes a row.
template <class T> void eliminate_and_search(const Matrix<T>& a, int k, Candidate<Real<T>>* of_row) {
  Team warp(32, 1);
  int warps = blockDim.x / 32;
  for (int i = k + blockIdx.y * warps + threadIdx.x / 32; i < a.rows; i += gridDim.y * warps) {
    bool live = k > 0 && a.at(k - 1, k - 1) != T(0);
    T factor = live ? a.at(i, k - 1) / a.at(k - 1, k - 1) : T(0);
    auto best = Candidate<Real<T>>::none();
    for (int j = k + warp.rank; j < a.columns; j += 32) {
      if (live) a.at(i, j) = multiply_add(-factor, a.at(k - 1, j), a.at(i, j));
      best = best.better(best, {pivot_size(a.at(i, j)), j});
    }
    best = warp.best(best);
    if (warp.rank == 0) of_row[i] = best;
    if (warp.rank == 0 && live) a.at(i, k - 1) = factor;
  }
}

// Brings the best remaining entry to (k, k).
template <class T>
void swap_in_pivot(const Matrix<T>& a, int k, const Candidate<Real<T>>* of_row, int* rows, int* columns) {
  Team team;
  auto best = Candidate<Real<T>>::none();
  for (int i = k + team.rank; i < a.rows; i += team.size) best = best.better(best, {of_row[i].size, i});
  int row = team.best(best).tag, column = of_row[row].tag;
  for (int j = team.rank; j < a.columns; j += team.size) exchange(a.at(k, j), a.at(row, j));
  team.sync();
  for (int i = team.rank; i < a.rows; i += team.size) exchange(a.at(i, k), a.at(i, column));
  if (team.rank == 0) exchange(rows[k], rows[row]), exchange(columns[k], columns[column]);
}

// Runs phases `start` to `stop` in place: the even ones eliminate and search, and the odd ones swap. With one
// block to a matrix, a launch may run them all. An even phase that runs alone may have more, along y.
template <class T>
__global__ void full_pivot_lu(Matrices<T> lu, int* rows, int* columns, Candidate<Real<T>>* of_row, int start,
                              int stop) {
  i64 index = blockIdx.x;
  Matrix<T> a = lu[index];
  rows += index * a.rows, columns += index * a.columns, of_row += index * a.rows;
  for (int phase = start; phase < stop; ++phase) {
    if (phase % 2) swap_in_pivot(a, phase / 2, of_row, rows, columns);
    else eliminate_and_search(a, phase / 2, of_row);
    __syncthreads();
  }
}

// cuSOLVER's getrf can turn NaN into finite factors. This puts one in the last pivot if `a` has any.
template <class T> __global__ void keep_nan(const T* a, Matrices<T> lu) {
  i64 size = i64(lu.first.rows) * lu.first.columns;
  int last = min(lu.first.rows, lu.first.columns) - 1;
#pragma unroll 1
  for (i64 e = thread_index(); e < lu.count * size; e += thread_count())
    if (a[e] != a[e]) lu[e / size].at(last, last) = a[e];
}
