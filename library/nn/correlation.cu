// `slide` and `overlap` of correlation.py. The sizes come before this text as constants, so that index
// arithmetic folds: the types T and Index; BATCH, GROUPS, INPUTS, OUTPUTS and RANK; and for each axis a,
// size(a), taps(a), positions(a), stride(a), dilation(a), low(a) and padded(a).
//
// Both ops are products with the matrix whose entry (position, term) is an element of x. A position counts
// through the batch too, and a term is a channel with a tap. That matrix is read where x lies, never stored.
// A kernel with PARTS > 1 splits its sum, and writes one whole result for each part.

#define UNROLLED _Pragma("unroll") for

template <Index (*Count)(int)> constexpr Index product(int from = 0) {
  Index total = 1;
  UNROLLED (int a = 0; a < RANK; ++a) total *= a < from ? 1 : Count(a);
  return total;
}
constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
constexpr Index ELEMENTS = product<size>(), TAPS = product<taps>(), POSITIONS = product<positions>();
constexpr Index TERMS = INPUTS * TAPS, ROWS = BATCH * POSITIONS;
constexpr int THREADS = 128;

// Takes the last digit off a number that is not negative. Unsigned division by a constant is the cheaper.
Index pop(Index& number, Index base) {
  Index digit = Unsigned(number) % Unsigned(base);
  number = Unsigned(number) / Unsigned(base);
  return digit;
}

// A position or a term. The sum of one of each is an element of x.
struct Place {
  Index offset, at[RANK];
};

Place position_place(Index row) {
  Place p = {};
  UNROLLED (int a = RANK - 1; a >= 0; --a) {
    p.at[a] = pop(row, positions(a)) * stride(a) - low(a);
    p.offset += p.at[a] * product<size>(a + 1);
  }
  p.offset += row * (GROUPS * INPUTS * ELEMENTS);
  return p;
}

Place term_place(Index term) {
  Place p = {};
  UNROLLED (int a = RANK - 1; a >= 0; --a) {
    p.at[a] = pop(term, taps(a)) * dilation(a);
    p.offset += p.at[a] * product<size>(a + 1);
  }
  p.offset += term * ELEMENTS;
  return p;
}

bool is_inside(const Place& position, const Place& term) {
  bool inside = true;
  UNROLLED (int a = 0; a < RANK; ++a) {
    if (padded(a)) inside &= Unsigned(position.at[a] + term.at[a]) < Unsigned(size(a));
  }
  return inside;
}

T element(const T* __restrict__ x, const Place& position, const Place& term, bool wanted) {
  return wanted & is_inside(position, term) ? x[position.offset + term.offset] : T(0);
}

Index result_offset(Index row) {
  Index within = pop(row, POSITIONS);
  return row * (GROUPS * OUTPUTS * POSITIONS) + within;
}

// Where `slide` writes. If it is INTERLEAVED with other results, row_offset and channel_offset say where.
Index slid_offset(Index channel, Index row, Index further = 0) {  // rows, within the same image
  if (INTERLEAVED) return channel_offset(channel) + row_offset(row + further);
  return channel * POSITIONS + result_offset(row) + further;
}

// ---- Many output channels: tiles of a matrix product ----

// An M by N tile of sums in the registers of 16 by 8 threads, fed through shared memory K terms at a time.
template <int M, int N, int K> struct Tile {
  static constexpr int TM = M / 16, TN = N / 8, WIDEST = 16 / sizeof(T);
  static constexpr int PM = TM < WIDEST ? TM : WIDEST, PN = TN < WIDEST ? TN : WIDEST;
  struct alignas(16) Stage {
    T a[K][M + WIDEST], b[K][N + WIDEST];  // the margin spreads transposing stores over the banks
  };
  T sums[TM][TN] = {};

  // A warp is 8 by 4 threads, so that each of its loads reads few distinct values.
  static int row(int i) { return (i / PM * 16 + threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * PM + i % PM; }
  static int column(int j) { return (j / PN * 8 + threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4) * PN + j % PN; }

  void add(const Stage& stage) {
    UNROLLED (int k = 0; k < K; ++k) {
      pb::Pack<T, PM> a[TM / PM];
      pb::Pack<T, PN> b[TN / PN];
      UNROLLED (int i = 0; i < TM; i += PM) a[i / PM] = *(const pb::Pack<T, PM>*)&stage.a[k][row(i)];
      UNROLLED (int j = 0; j < TN; j += PN) b[j / PN] = *(const pb::Pack<T, PN>*)&stage.b[k][column(j)];
      UNROLLED (int i = 0; i < TM; ++i) {
        UNROLLED (int j = 0; j < TN; ++j) sums[i][j] += a[i / PM].v[i % PM] * b[j / PN].v[j % PN];
      }
    }
  }

  // `fetch(step)` reads a step's operands into registers while the last are used; `store(stage)` shares them.
  template <class Fetch, class Store> void run(Index first, Index stop, Fetch fetch, Store store) {
    __shared__ Stage stages[2];
    if (first >= stop) return;
    fetch(first);
    int current = 0;
    _Pragma("unroll 1") for (Index step = first; step < stop; ++step, current ^= 1) {
      store(stages[current]);
      __syncthreads();
      if (step + 1 < stop) fetch(step + 1);
      add(stages[current]);
    }
  }
};

// Rows are positions, one for each thread to fetch, and columns are outputs.
template <int N, int K, int PARTS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
slide_tiles(const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y) {
  using Sums = Tile<THREADS, N, K>;
  constexpr Index STEPS = ceil_div(TERMS, K), SHARE = ceil_div(STEPS, PARTS);
  constexpr int LOADS = ceil_div(N * K, THREADS);
  Index block = blockIdx.x;
  const Index output = pop(block, ceil_div(OUTPUTS, N)) * N;
  const Index first = pop(block, ceil_div(ROWS, THREADS)) * THREADS;
  const Index group = pop(block, GROUPS), part = block;
  x += group * (INPUTS * ELEMENTS), w += (group * OUTPUTS + output) * TERMS;
  y += part * (ROWS * GROUPS * OUTPUTS);
  const Place position = position_place(min(first + Index(threadIdx.x), ROWS - 1));

  T a[K], b[LOADS];
  auto fetch = [&](Index step) {
    UNROLLED (int k = 0; k < K; ++k) {
      // With whole channels in a step, the taps are constants, and the tests for padding leave the loop.
      Place term = term_place(K % TAPS ? step * K + k : k);
      if (K % TAPS == 0) term.offset += step * (K / TAPS * ELEMENTS);
      a[k] = element(x, position, term, TERMS % K == 0 || step * K + k < TERMS);
    }
    UNROLLED (int i = 0; i < LOADS; ++i) {
      const int n = (threadIdx.x + i * THREADS) / K, k = (threadIdx.x + i * THREADS) % K;
      const bool wanted = n < N && output + n < OUTPUTS && (TERMS % K == 0 || step * K + k < TERMS);
      b[i] = wanted ? w[n * TERMS + k + step * K] : T(0);
    }
  };
  auto store = [&](typename Sums::Stage& stage) {
    UNROLLED (int k = 0; k < K; ++k) stage.a[k][threadIdx.x] = a[k];
    UNROLLED (int i = 0; i < LOADS; ++i) {
      const int n = (threadIdx.x + i * THREADS) / K, k = (threadIdx.x + i * THREADS) % K;
      if (n < N) stage.b[k][n] = b[i];
    }
  };
  Sums tile;
  tile.run(part * SHARE, min((part + 1) * SHARE, STEPS), fetch, store);

  constexpr int PACK = INTERLEAVED || POSITIONS % Sums::PM ? 1 : Sums::PM;
  UNROLLED (int i = 0; i < Sums::TM; i += PACK) {
    const Index row = first + Sums::row(i);
    UNROLLED (int j = 0; j < Sums::TN; ++j) {
      pb::Pack<T, PACK> values;
      UNROLLED (int e = 0; e < PACK; ++e) values.v[e] = tile.sums[i + e][j];
      if (row < ROWS && output + Sums::column(j) < OUTPUTS)
        *(pb::Pack<T, PACK>*)(y + slid_offset(group * OUTPUTS + output + Sums::column(j), row)) = values;
    }
  }
}

// Rows are terms, and columns are outputs. Neighbouring threads fetch neighbouring positions.
// To save memory the parts share SLOTS results: each waits its turn, and adds to what the last one left.
// `turns` starts as zeros. It counts the blocks that have begun, and then for each tile the parts that are in.
template <int M, int N, int K, int PARTS, int SLOTS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
overlap_tiles(const T* __restrict__ x, const T* __restrict__ y, T* w, int* turns) {
  using Sums = Tile<M, N, K>;
  constexpr Index STEPS = ceil_div(ROWS, K), SHARE = ceil_div(STEPS, PARTS);
  constexpr int LINES = THREADS / K, TILES = ceil_div(OUTPUTS, N) * ceil_div(TERMS, M) * GROUPS * SLOTS;
  // A block waits only for those that have begun, in whatever order the device starts them.
  __shared__ int ticket;
  if (!threadIdx.x) ticket = SLOTS < PARTS ? atomicAdd(turns, 1) : blockIdx.x;
  __syncthreads();
  Index block = ticket;
  const Index output = pop(block, ceil_div(OUTPUTS, N)) * N, first = pop(block, ceil_div(TERMS, M)) * M;
  const Index group = pop(block, GROUPS), part = block;
  x += group * (INPUTS * ELEMENTS), y += (group * OUTPUTS + output) * POSITIONS;
  w += ((part % SLOTS * GROUPS + group) * OUTPUTS + output) * TERMS + first;
  __shared__ Place terms[M];
  if (threadIdx.x < M) terms[threadIdx.x] = term_place(min(first + Index(threadIdx.x), TERMS - 1));
  __syncthreads();

  const int k = threadIdx.x % K, line = threadIdx.x / K;
  T a[M / LINES], b[N / LINES];
  auto fetch = [&](Index step) {
    const Index row = min(step * K + k, ROWS - 1), offset = result_offset(row);
    const bool wanted = ROWS % K == 0 || step * K + k < ROWS;
    const Place position = position_place(row);
    UNROLLED (int i = 0; i < M / LINES; ++i) a[i] = element(x, position, terms[line + i * LINES], wanted);
    UNROLLED (int i = 0; i < N / LINES; ++i) {
      const int n = line + i * LINES;
      b[i] = wanted && (OUTPUTS % N == 0 || output + n < OUTPUTS) ? y[offset + n * POSITIONS] : T(0);
    }
  };
  auto store = [&](typename Sums::Stage& stage) {
    UNROLLED (int i = 0; i < M / LINES; ++i) stage.a[k][line + i * LINES] = a[i];
    UNROLLED (int i = 0; i < N / LINES; ++i) stage.b[k][line + i * LINES] = b[i];
  };
  Sums tile;
  tile.run(part * SHARE, min((part + 1) * SHARE, STEPS), fetch, store);

  auto each_sum = [&](auto visit) {
    UNROLLED (int i = 0; i < Sums::TM; ++i) {
      UNROLLED (int j = 0; j < Sums::TN; ++j) {
        if (first + Sums::row(i) < TERMS && output + Sums::column(j) < OUTPUTS)
          visit(w + (Sums::column(j) * TERMS + Sums::row(i)), tile.sums[i][j]);
      }
    }
  };
  volatile int* turn = turns + 1 + ticket % TILES;
  if (SLOTS < PARTS && part >= SLOTS) {
    if (!threadIdx.x) {
      while (*turn != part / SLOTS) {}
      __threadfence();
    }
    __syncthreads();
    each_sum([](const T* at, T& sum) { sum += __ldcg(at); });
  }
  each_sum([](T* at, T sum) { *at = sum; });
  if (part + SLOTS < PARTS) {
    __syncthreads();
    if (!threadIdx.x) __threadfence(), *turn = part / SLOTS + 1;
  }
}

// ---- Few output channels: strips in registers ----

// A strip is R neighbouring positions along axis A, and a comb is C neighbouring taps along it. They meet in
// a line of elements, each loaded once. R > 1 requires dilation(A) == 1.
template <int A, int R, int C> struct Strips {
  static constexpr int LINE = (R - 1) * stride(A) + C;
  static constexpr Index PER_IMAGE = POSITIONS / positions(A) * ceil_div(positions(A), R);
  static constexpr Index COMBS = TERMS / taps(A) * ceil_div(taps(A), C);
  static constexpr Index POSITION_STEP = product<positions>(A + 1), TAP_STEP = product<taps>(A + 1);

  // The first position or term of a strip or a comb, and how many of its members exist.
  struct Run {
    Index first, count;
  };
  static Run run(Index index, Index step, Index length, Index width) {
    const Index inner = pop(index, step), along = pop(index, ceil_div(length, width)) * width;
    return {(index * length + along) * step + inner, length % width ? min(length - along, width) : width};
  }
  static Run strip(Index index) { return run(index, POSITION_STEP, positions(A), R); }
  static Run comb(Index index) { return run(index, TAP_STEP, taps(A), C); }

  static void load(T (&line)[LINE], const T* __restrict__ x, Run strip, Run comb) {
    const Place position = position_place(strip.first);
    Place term = term_place(comb.first);
    UNROLLED (int i = 0; i < LINE; ++i) {
      line[i] = element(x, position, term, i < (strip.count - 1) * stride(A) + comb.count);
      term.at[A] += dilation(A), term.offset += dilation(A) * product<size>(A + 1);
    }
  }
};

// A thread has one strip, for all outputs. Each comb is summed apart, which keeps long sums accurate.
template <int A, int R, int C>
__global__ void __launch_bounds__(THREADS)
slide_strips(const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y) {
  using S = Strips<A, R, C>;
  if (pb::thread_index() >= BATCH * GROUPS * S::PER_IMAGE) return;
  Index index = pb::thread_index();
  const Index within = pop(index, S::PER_IMAGE), group = pop(index, GROUPS);
  const auto strip = S::strip(index * S::PER_IMAGE + within);
  x += group * (INPUTS * ELEMENTS), w += group * (OUTPUTS * TERMS);

  constexpr Index RUN = 64;  // combs that are added in a row
  T totals[OUTPUTS][R] = {};
  for (Index first = 0; first < S::COMBS; first += RUN) {
    T sums[OUTPUTS][R] = {}, line[S::LINE];
    _Pragma("unroll 3") for (Index c = first; c < min(first + RUN, S::COMBS); ++c) {
      const auto comb = S::comb(c);
      S::load(line, x, strip, comb);
      UNROLLED (int j = 0; j < C; ++j) {
        if (j >= comb.count) continue;
        UNROLLED (int o = 0; o < OUTPUTS; ++o) {
          const T weight = w[o * TERMS + comb.first + j * S::TAP_STEP];
          UNROLLED (int r = 0; r < R; ++r) sums[o][r] += line[r * stride(A) + j] * weight;
        }
      }
    }
    UNROLLED (int i = 0; i < OUTPUTS * R; ++i) totals[i / R][i % R] += sums[i / R][i % R];
  }
  UNROLLED (int i = 0; i < OUTPUTS * R; ++i) {
    if (i % R < strip.count)
      y[slid_offset(group * OUTPUTS + i / R, strip.first, i % R * S::POSITION_STEP)] = totals[i / R][i % R];
  }
}

// A block has one comb, for all outputs. Its threads share out a part of the strips.
template <int A, int R, int C, int PARTS>
__global__ void __launch_bounds__(THREADS)
overlap_strips(const T* __restrict__ x, const T* __restrict__ y, T* __restrict__ w) {
  using S = Strips<A, R, C>;
  constexpr Index STRIPS = BATCH * S::PER_IMAGE, SHARE = ceil_div(STRIPS, PARTS);
  Index block = blockIdx.x;
  const auto comb = S::comb(pop(block, S::COMBS));
  const Index group = pop(block, GROUPS), part = block;
  x += group * (INPUTS * ELEMENTS), y += group * (OUTPUTS * POSITIONS);
  w += (part * GROUPS + group) * (OUTPUTS * TERMS) + comb.first;

  T sums[OUTPUTS][C] = {}, line[S::LINE];
  for (Index s = part * SHARE + threadIdx.x; s < min((part + 1) * SHARE, STRIPS); s += THREADS) {
    const auto strip = S::strip(s);
    S::load(line, x, strip, comb);
    UNROLLED (int r = 0; r < R; ++r) {
      if (r >= strip.count) continue;
      UNROLLED (int o = 0; o < OUTPUTS; ++o) {
        const T result = y[result_offset(strip.first) + o * POSITIONS + r * S::POSITION_STEP];
        UNROLLED (int j = 0; j < C; ++j) sums[o][j] += line[r * stride(A) + j] * result;
      }
    }
  }
  __shared__ T of_warps[OUTPUTS * C][THREADS / 32];
  UNROLLED (int i = 0; i < OUTPUTS * C; ++i) {
    const T total = pb::warp_sum(sums[i / C][i % C]);
    if (threadIdx.x % 32 == 0) of_warps[i][threadIdx.x / 32] = total;
  }
  __syncthreads();
  if (const int i = threadIdx.x; i < OUTPUTS * C && i % C < comb.count) {
    T total = 0;
    for (T value : of_warps[i]) total += value;
    w[i / C * TERMS + i % C * S::TAP_STEP] = total;
  }
}

// See `Mending` in correlation.py. A block takes a share of the results of one output channel.
template <bool SLIDING, int SHARES>
__global__ void __launch_bounds__(THREADS) mend(const T* __restrict__ x, const T* other, T* result) {
  constexpr Index RESULTS = SLIDING ? ROWS : TERMS, SUMMED = SLIDING ? TERMS : ROWS;
  const Index channel = blockIdx.x / SHARES;
  const T* w = (SLIDING ? other : result) + channel * TERMS;
  bool suspect = false;
  for (Index i = threadIdx.x; i < TERMS; i += THREADS) suspect |= !isfinite(w[i]);
  if (!__syncthreads_or(suspect)) return;
  x += channel / OUTPUTS * (INPUTS * ELEMENTS);
  for (Index i = blockIdx.x % SHARES * THREADS + threadIdx.x; i < RESULTS; i += SHARES * THREADS) {
    T& found = result[SLIDING ? slid_offset(channel, i) : channel * TERMS + i];
    if (found == found) continue;
    double total = 0;
    _Pragma("unroll 1") for (Index j = 0; j < SUMMED && total == total; ++j) {
      const Place position = position_place(SLIDING ? i : j), term = term_place(SLIDING ? j : i);
      if (is_inside(position, term))
        total += x[position.offset + term.offset] * (SLIDING ? w[j] : other[slid_offset(channel, j)]);
    }
    found = total;
  }
}

// The sum of the parts. A block takes 32 results, and each of its warps some of the parts.
template <int PARTS, int WARPS, Index SIZE>
__global__ void add_parts(const T* __restrict__ parts, T* __restrict__ result) {
  __shared__ T of_warps[WARPS][32];
  const Index i = Index(blockIdx.x) * 32 + threadIdx.x;
  T total = 0;
  if (i < SIZE) {
#pragma unroll 8
    for (int part = threadIdx.y; part < PARTS; part += WARPS) total += parts[part * SIZE + i];
  }
  of_warps[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (i >= SIZE || threadIdx.y) return;
  UNROLLED (int warp = 1; warp < WARPS; ++warp) total += of_warps[warp][threadIdx.x];
  result[i] = total;
}
