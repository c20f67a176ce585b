// LU and Cholesky of matrices up to N by N, by teams of N threads.
//
// A thread keeps the unfinished part of one row in registers. Each step shifts it left by one, so the pivot
// column is always row[0]: registers need no run-time index, and the loop over steps need not be unrolled.

template <int N> constexpr int block_size = N < 32 ? 32 : N;

// Calls `visit(j)` for j below `count`, and perhaps a few more, with j known at compile time.
template <int N, class Visit> void for_leading(int count, Visit visit) {
  constexpr int chunk = N < 16 ? N : 8;
#pragma unroll
  for (int start = 0; start < N; start += chunk) {
    if (start >= count) break;
#pragma unroll
    for (int j = start; j < start + chunk; ++j) visit(j);
  }
}

// row = (row - factor * lead), shifted left.
template <class T, int N> void eliminate(T (&row)[N], T factor, const Pack<T, N>& lead, int count) {
  for_leading<N>(count, [&](int j) {
    if (j > 0) row[j - 1] = multiply_add(-factor, lead.v[j], row[j]);
  });
}

// The best candidate of a warp. Sizes that are not negative order as their bits do.
template <class R> Candidate<R> warp_best(Candidate<R> c) {
#if __CUDA_ARCH__ >= 800
  int high = __double2hiint(c.size), top = __reduce_max_sync(~0u, high);
  unsigned low = high == top ? __double2loint(c.size) : 0, bottom = __reduce_max_sync(~0u, low);
  int tag = __reduce_min_sync(~0u, high == top && low == bottom ? c.tag : c.none().tag);
  return {R(__hiloint2double(top, bottom)), tag};
#else
  return Team(32, 1).best(c);
#endif
}

// The tag of a team's best candidate. The team must synchronize between calls.
template <int N, class R> int best_tag(const Team& team, Candidate<R> c) {
  if constexpr (N < 32) return team.best(c).tag;
  c = warp_best(c);
  if constexpr (N > 32) {
    __shared__ Candidate<R> of_warp[N / 32];
    if (team.rank % 32 == 0) of_warp[team.rank / 32] = c;
    team.sync();
#pragma unroll
    for (int warp = 0; warp < N / 32; ++warp) c = c.better(c, of_warp[warp]);
  }
  return c.tag;
}

// Rows are never swapped: each thread tracks the position that its row would have.
template <class T, int N>
__global__ __launch_bounds__(block_size<N>) void small_lu(Matrices<T> a, Matrices<T> lu, int* pivots,
                                                          int* permutation, int* info) {
  __shared__ Pack<T, N> leads[2][block_size<N> / N];
  __shared__ int positions[block_size<N> / N][N];
  Team team(N, a.count);
  int m = a.first.rows, n = a.first.columns, steps = min(m, n), me = team.rank;
  T* tile = team.shared<T>(N * (N + 1));
  load_tile<N, N>(me, a[team.item], tile);
  team.sync();
  T row[N];
#pragma unroll
  for (int j = 0; j < N; ++j) row[j] = tile[me * (N + 1) + j];

  int position = me, swapped_with = 0, singular = 0;
#pragma unroll 1
  for (int k = 0; k < steps; ++k) {
    Candidate<Real<T>> mine{pivot_size(row[0]), position * N + me};
    unsigned tag = best_tag<N>(team, position >= k && me < m ? mine : mine.none());
    int chosen = tag / N, owner = tag % N;
    Pack<T, N>& lead = leads[k & 1][team.slot];
    if (me == owner) for_leading<N>(n - k, [&](int j) { lead.v[j] = row[j]; });
    position = me == owner ? k : position == k ? chosen : position;
    if (me == k) swapped_with = chosen;
    team.sync();

    T pivot = lead.v[0];
    if (pivot == T(0) && !singular) singular = k + 1;
    if (me < n - k) tile[owner * (N + 1) + k + me] = lead.v[me];
    if (position > k && me < m) {
      T factor = pivot == T(0) ? T(0) : row[0] / pivot;
      tile[me * (N + 1) + k] = factor;
      eliminate(row, factor, lead, n - k);
    }
  }

  positions[team.slot][me] = position;
  team.sync();
  T* out = lu[team.item].data;
  if (me < n)
    for (int i = 0; i < m; ++i) out[positions[team.slot][i] * n + me] = tile[i * (N + 1) + me];
  if (me < steps) pivots[team.item * steps + me] = swapped_with;
  if (me < m) permutation[team.item * m + position] = me;
  if (me == 0) info[team.item] = singular;
}

template <class T, int N>
__global__ __launch_bounds__(block_size<N>) void small_cholesky(Matrices<T> a, Matrices<T> l, int* info) {
  __shared__ Pack<T, N> leads[2][block_size<N> / N];
  Team team(N, a.count);
  int n = a.first.rows, me = team.rank;
  T* tile = team.shared<T>(N * (N + 1));
  load_tile<N, N>(me, a[team.item], tile);
  team.sync();
  T row[N];
#pragma unroll
  for (int j = 0; j < N; ++j) row[j] = tile[me * (N + 1) + j];

  int failed = 0;
#pragma unroll 1
  for (int k = 0; k < n; ++k) {
    Pack<T, N>& lead = leads[k & 1][team.slot];
    lead.v[(me - k) & (N - 1)] = conj(row[0]);
    team.sync();
    Real<T> pivot = real(lead.v[0]);
    if (!(pivot > 0) && !failed) failed = k + 1;
    if (me >= k && me < n) {
      tile[me * (N + 1) + k] = row[0];
      eliminate(row, row[0] / pivot, lead, n - k);
    }
  }

  // The tile holds L D; the square roots wait until here, where they hold nothing up.
  team.sync();
  if (me < n) {
    Matrix<T> out = l[team.item];
    Real<T> root = sqrt(real(tile[me * (N + 2)])), inverse = 1 / root;
    for (int i = 0; i < n; ++i) out.at(i, me) = i > me ? tile[i * (N + 1) + me] * inverse : T(i == me ? root : 0);
  }
  if (me == 0) info[team.item] = failed;
}

// Sets `info` from the diagonal of a Cholesky factor, since cuSOLVER lets NaN through. A block per matrix.
template <class T> __global__ void check_cholesky(Matrices<T> l, int* info) {
  Team team;
  Matrix<T> one = l[team.item];
  int reported = info[team.item];
  Candidate<float> first{0, reported > 0 ? reported : one.rows + 1};
  for (int i = team.rank; i < one.rows; i += team.size)
    if (!(real(one.at(i, i)) > 0)) first.tag = min(first.tag, i + 1);
  int failed = team.best(first).tag;
  if (team.rank == 0) info[team.item] = failed > one.rows ? 0 : failed;
}
