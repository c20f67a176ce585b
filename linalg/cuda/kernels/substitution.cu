// Triangular solves by substitution. A lane holds one row of C right-hand sides, and shuffles pass them round.

enum Sweep { SKIP, UNIT, GENERAL };  // whether a triangle is used, and how its diagonal is; as in substitution.py

// x -= t y, where `row` is this lane's row of t, and the first `count` of W lanes hold y.
template <int W, class T, int C> void subtract_product(const T* row, int count, const T (&y)[C], T (&x)[C]) {
#pragma unroll 8
  for (int k = 0; k < count; ++k) {
    T entry = -row[k];
#pragma unroll
    for (int c = 0; c < C; ++c) x[c] = multiply_add(entry, shuffle(y[c], k, W), x[c]);
  }
}

// Solves in place with the lower triangle of a block of `count` rows if `forward`, else with the upper one.
template <int W, class T, int C>
void substitute(const T* row, int count, bool forward, const Divisor<T>& divide, T (&x)[C]) {
  int lane = threadIdx.x % W;
#pragma unroll 4
  for (int step = 0; step < count - 1; ++step) {
    int k = forward ? step : count - 1 - step;
    bool pending = forward ? lane > k : lane < k;
    T entry = -row[k];
#pragma unroll
    for (int c = 0; c < C; ++c) {
      T solved = shuffle(divide(x[c]), k, W);
      if (pending) x[c] = multiply_add(entry, solved, x[c]);
    }
  }
#pragma unroll
  for (int c = 0; c < C; ++c) x[c] = divide(x[c]);
}

template <class T, int C> void load_row(const Matrix<T>& b, bool present, int i, i64 left, T (&x)[C]) {
#pragma unroll
  for (int c = 0; c < C; ++c) x[c] = present && left + c < b.columns ? b.at(i, left + c) : T(0);
}

template <class T, int C> void store_row(const Matrix<T>& b, bool present, int i, i64 left, const T (&x)[C]) {
#pragma unroll
  for (int c = 0; c < C; ++c)
    if (present && left + c < b.columns) b.at(i, left + c) = x[c];
}

// x[scatter] = upper^-1 lower^-1 b[gather] for matrices of up to N rows; either order may be null, and x may
// be b if both are. Above 32 rows, a lane holds two. `teams` teams share the columns of one matrix, and from
// 32 rows on, a team may be several warps that share its tile.
template <class T, int N, int C, int Warps>
__global__ __launch_bounds__(32 * Warps) void small_solve(Matrices<T> t, Matrices<T> b, Matrices<T> x, int lower,
                                                          int upper, const int* gather, const int* scatter, int teams) {
  constexpr int W = N < 32 ? N : 32, parts = N / W;
  Team team(W * Warps, t.count * teams);
  i64 index = teams == 1 ? team.item : team.item / teams;
  int n = t.first.rows, lane = team.rank % W;
  int groups = teams * Warps, group = (team.item - index * teams) * Warps + team.rank / W;
  T* tile = team.shared<T>(N * (N + 1));
  load_tile<N, W * Warps>(team.rank, t[index], tile);
  team.sync();

#pragma unroll 1
  for (i64 start = 0; start < b.first.columns; start += groups * C) {
    i64 left = start + group * C;
    if (Warps > 1 && left >= b.first.columns) break;
    T held[parts][C];
#pragma unroll
    for (int p = 0; p < parts; ++p) {
      int i = p * W + lane;
      load_row(b[index], i < n, gather && i < n ? gather[index * n + i] : i, left, held[p]);
    }
    // Down through the parts and up again, in one copy of the code: the part at hand is always held[0].
#pragma unroll 1
    for (int turn = 0; turn < 2 * parts; ++turn) {
      bool forward = turn < parts, second = turn % parts;
      int p = forward ? turn : 2 * parts - 1 - turn, i = p * W + lane, sweep = forward ? lower : upper;
      if (second) {
#pragma unroll
        for (int c = 0; c < C; ++c) exchange(held[0][c], held[parts - 1][c]);
      }
      if (sweep == SKIP) continue;
      const T* row = tile + i * (N + 1);
      if (second) subtract_product<W>(row + (1 - p) * W, min(W, n - (1 - p) * W), held[parts - 1], held[0]);
      Divisor<T> divide(sweep == GENERAL && i < n ? row[i] : T(1));
      substitute<W>(row + p * W, min(W, n - p * W), forward, divide, held[0]);
    }
    __syncwarp();  // a spare team must have read b before its twin writes x
#pragma unroll
    for (int p = 0; p < parts; ++p) {
      int i = p * W + lane;
      store_row(x[index], i < n, scatter && i < n ? scatter[index * n + i] : i, left, held[p]);
    }
  }
}

// Solves in place with one triangle of any size. Each C columns of each x are a chain, in which a warp takes
// 32 rows: it subtracts the share of the earlier rows as they are solved, and then solves its own.
template <class T, int C>
__global__ __launch_bounds__(32) void chained_solve(Matrices<T> t, Matrices<T> x, bool forward, int sweep,
                                                    int* counters) {
  __shared__ T diagonal[32 * 33], beside[32 * 33];
  Chain chains{counters};
  int n = t.first.rows, lane = threadIdx.x, links = (n + 31) / 32, groups = (x.first.columns + C - 1) / C;
  int ticket = chains.ticket(), count = gridDim.x / links, link = ticket / count, chain = ticket % count;
  Matrix<T> a = t[chain / groups], b = x[chain / groups];
  auto top_of = [&](int link) { return 32 * (forward ? link : links - 1 - link); };
  int top = top_of(link), left = chain % groups * C, seen = 0;

  T mine[C], solved[C];
  load_row(b, top + lane < n, top + lane, left, mine);
  load_tile<32, 32>(lane, a.from(top, top), diagonal);
  __syncthreads();
  Divisor<T> divide(sweep == GENERAL && top + lane < n ? diagonal[lane * 34] : T(1));
#pragma unroll 1
  for (int earlier = 0; earlier < link; ++earlier) {
    int start = top_of(earlier);
    load_tile<32, 32>(lane, a.from(top, start), beside);
    chains.wait(chain, earlier + 1, seen);
    load_row(b, start + lane < n, start + lane, left, solved);
    subtract_product<32>(beside + lane * 33, min(32, n - start), solved, mine);
    __syncthreads();
  }
  substitute<32>(diagonal + lane * 33, min(32, n - top), forward, divide, mine);
  store_row(b, top + lane < n, top + lane, left, mine);
  chains.publish(chain, link + 1);
}
