// LU and Cholesky of matrices of up to N columns.
//
// A thread keeps the unfinished part of its rows in registers. Each step shifts them left by one, so the
// pivot column is always row[0]: registers need no run-time index, and the loop over steps need not be unrolled.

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
template <class R> int best_tag(const Team& team, Candidate<R> c) {
  __shared__ Candidate<R> of_warp[32];
  if (team.size < 32) return team.best(c).tag;
  c = warp_best(c);
  if (team.size == 32) return c.tag;
  int lane = team.rank % 32;
  if (lane == 0) of_warp[team.rank / 32] = c;
  team.sync();
  if (team.size == 64) return c.better(of_warp[0], of_warp[1]).tag;
  return warp_best(lane < team.size / 32 ? of_warp[lane] : c.none()).tag;
}

// LU of an m by n tile, in place, where each thread has R rows. The rows never move: it tracks their positions.
//
// Without `Pivoting` it moves each pivot away from zero by 1. For a matrix with orthonormal columns, the
// pivots then have the signs opposite to those of the diagonal that Householder's QR gives it (Ballard,
// Demmel, Grigori, Jacquelin, Nguyen and Solomonik, "Reconstructing Householder vectors from TSQR").
template <class T, int N, int R, bool Pivoting = true> struct TileLu {
  int position[R];      // of row r * team.size + team.rank
  int swapped_with = 0;  // at step team.rank
  int singular = 0;      // 1 + the first step whose pivot was zero

  TileLu(const Team& team, T* tile, int m, int n) {
    constexpr int most_rows = 1 << 12;
    __shared__ Pack<T, N> leads[2][block_size<N> / N];
    int me = team.rank;
    T row[R][N];
    auto for_rows = [&](auto visit) {
#pragma unroll
      for (int r = 0; r < R; ++r) visit(r, r * team.size + me);
    };
    for_rows([&](int r, int i) {
      position[r] = i < m ? i : -1;
      for_leading<N>(N, [&](int j) { row[r][j] = i < m ? tile[i * (N + 1) + j] : T(0); });
    });

#pragma unroll 1
    for (int k = 0; k < min(m, n); ++k) {
      int chosen = k, owner = k;
      if constexpr (Pivoting) {
        auto best = Candidate<Real<T>>::none();
        for_rows([&](int r, int i) {
          if (position[r] >= k) best = best.better(best, {pivot_size(row[r][0]), position[r] * most_rows + i});
        });
        unsigned tag = best_tag(team, best);
        chosen = tag / most_rows, owner = tag % most_rows;
      }
      Pack<T, N>& lead = leads[k & 1][team.slot];
      for_rows([&](int r, int i) {
        if (!Pivoting && i == owner) row[r][0] += T(copysign(Real<T>(1), real(row[r][0])));
        if (i == owner) for_leading<N>(n - k, [&](int j) { lead.v[j] = row[r][j]; });
        position[r] = i == owner ? k : position[r] == k ? chosen : position[r];
      });
      if (me == k) swapped_with = chosen;
      team.sync();

      T pivot = lead.v[0];
      if (pivot == T(0)) singular = singular ? singular : k + 1, pivot = T(1);
      if (me < n - k) tile[owner * (N + 1) + k + me] = lead.v[me];
      Divisor<T> divide(pivot);
      for_rows([&](int r, int i) {
        if (position[r] <= k) return;
        T factor = R == 1 && !is_complex<T> ? row[r][0] / pivot : divide(row[r][0]);
        tile[i * (N + 1) + k] = factor;
        eliminate(row[r], factor, lead, n - k);
      });
    }
    team.sync();
  }
};

template <class T, int N>
__global__ __launch_bounds__(block_size<N>) void small_lu(Matrices<T> a, Matrices<T> lu, int* pivots,
                                                          int* permutation, int* info) {
  __shared__ int positions[block_size<N> / N][N];
  Team team(N, a.count);
  int m = a.first.rows, n = a.first.columns, steps = min(m, n), me = team.rank;
  T* tile = team.shared<T>(N * (N + 1));
  load_tile<N, N>(me, a[team.item], tile);
  team.sync();
  TileLu<T, N, 1> done(team, tile, m, n);
  positions[team.slot][me] = done.position[0];
  team.sync();

  T* out = lu[team.item].data;
  if (me < n)
    for (int i = 0; i < m; ++i) out[positions[team.slot][i] * n + me] = tile[i * (N + 1) + me];
  if (me < steps) pivots[team.item * steps + me] = done.swapped_with;
  if (me < m) permutation[team.item * m + done.position[0]] = me;
  if (me == 0) info[team.item] = done.singular;
}

struct Move {
  int from, to;
};

// LU of a tall panel, stored by rows, that starts at step `offset` of `steps`. A block takes a matrix. It
// leaves the rows where they are, and lists two moves a column for `move_rows`.
template <class T, int N, int R, bool Pivoting>
__global__ __launch_bounds__(512) void panel_lu(Matrices<T> panel, int offset, int steps, int* pivots, Move* moves,
                                                int* info) {
  Team team;
  Matrix<T> a = panel[team.item];
  int m = a.rows, n = a.columns, me = team.rank;
  T* tile = team.shared<T>(0);
  int top = me / N, step = team.size / N, rows = me % N < n ? m : 0;
  T *entries = &a.at(top, me % N), *copies = tile + top * (N + 1) + me % N, in_flight[N * R];
  i64 pitch = step * a.row_step;
#pragma unroll
  for (int e = 0; e < N * R; ++e) in_flight[e] = top + e * step < rows ? entries[e * pitch] : T(0);
#pragma unroll
  for (int e = 0; e < N * R; ++e)
    if (top + e * step < m) copies[e * step * (N + 1)] = in_flight[e];
  team.sync();
  TileLu<T, N, R, Pivoting> done(team, tile, m, n);
#pragma unroll 4
  for (int e = 0; e < N * R; ++e)
    if (top + e * step < rows) entries[e * pitch] = copies[e * step * (N + 1)];
  if (!Pivoting) return;

  moves += team.item * 2 * n;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    Move move{offset + r * team.size + me, offset + done.position[r]};
    if (done.position[r] >= 0 && done.position[r] < n) moves[done.position[r]] = move;
    if (r == 0 && me < n) moves[n + me] = move;
  }
  if (me < n) pivots[team.item * steps + offset + me] = offset + done.swapped_with;
  if (me == 0 && (offset == 0 || !info[team.item])) info[team.item] = done.singular ? offset + done.singular : 0;
}

// Makes `count` moves of rows at once. A block takes 16 columns of a matrix, with a thread to each move of each.
template <class T> __global__ void move_rows(Matrices<T> a, const Move* moves, int count) {
  int across = (a.first.columns + 15) / 16, index = blockIdx.x / across;
  int j = blockIdx.x % across * 16 + threadIdx.x % 16;
  Move move = moves[i64(index) * count + threadIdx.x / 16];
  bool moving = j < a.first.columns && move.from != move.to;
  T entry = moving ? a[index].at(move.from, j) : T(0);
  __syncthreads();
  if (moving) a[index].at(move.to, j) = entry;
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
