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

// cuSOLVER's getrf makes NaN of a subnormal pivot, and may never return once it meets NaN. So a column with tiny
// entries is scaled up, which changes no pivot's place, and zeros replace one that is not finite. A block takes a
// column, and writes nothing to an ordinary one.
constexpr int NOT_FINITE = -1;  // in place of a column's exponent

template <class T> __global__ __launch_bounds__(256) void before_getrf(Matrices<T> work, int* exponents) {
  using R = Real<T>;
  constexpr R tiny = smallest_normal<T> / (epsilon<T> * epsilon<T>);
  constexpr int headroom = is_single<T> ? 64 : 512;  // octaves, half of the range
  Team team;
  int m = work.first.rows, n = work.first.columns;
  T* x = &work[team.item / n].at(0, team.item % n);
  R largest = 0;
  bool has_tiny = false;
#pragma unroll 8
  for (int i = team.rank; i < m; i += team.size) {
    R size = largest_part(x[i]);
    largest = fmax(largest, size), has_tiny |= size > 0 && size < tiny;
  }
  largest = team.max(largest), has_tiny = __syncthreads_or(has_tiny);
  int exponent = !isfinite(largest) ? NOT_FINITE : has_tiny ? max(headroom + unit_exponent(largest), 0) : 0;
  if (exponent) for_range(team, 0, m, [&](int i) { x[i] = exponent == NOT_FINITE ? T(0) : scaled(x[i], exponent); });
  if (team.rank == 0) exponents[team.item] = exponent;
}

// Scales U back. A column that was not finite gives NaN, as does the last pivot, and its matrix is not singular.
template <class T> __global__ void after_getrf(Matrices<T> work, const int* exponents, int* info) {
  Team team;
  int m = work.first.rows, n = work.first.columns, index = team.item / n, j = team.item % n, last = min(m, n) - 1;
  Matrix<T> lu = work[index];
  int exponent = exponents[team.item], failed = 0;
  if (j == last) for_range(team, 0, n, [&](int other) { failed |= exponents[i64(index) * n + other] == NOT_FINITE; });
  if (__syncthreads_or(failed)) exponent = NOT_FINITE, info[index] = 0;
  if (!exponent) return;
  T nan = T(infinity<Real<T>>() * 0);
  for_range(team, 0, min(j + 1, m), [&](int i) {
    lu.at(i, j) = exponent == NOT_FINITE ? nan : scaled(lu.at(i, j), -exponent);
  });
}
