// A chain of small operators on one large state. A block takes its tile through every stage, in shared memory.

constexpr int THREADS = 128, WARPS = THREADS / 32, STAGES = 32;
enum { APPLY, OVERLAP, KEEP };
enum { INSIDE, OUTSIDE };

// An axis that a stage works on. `magic` is 2^31 / packed, rounded up.
struct Wire { unsigned size, packed, magic, stride, of_t, of_s; };

struct Stage {
  unsigned short kind, size, conj_state, conj_operand;
  unsigned slot;  // where its small tensor starts, among the gates or among the overlaps
  Wire inner, outer;

  // A fibre is `size` elements that differ only on the wires. This is where one starts, in the tile.
  unsigned start(unsigned fibre) const {
    fibre += __umulhi(2 * fibre, inner.magic) * inner.packed * (inner.size - 1);
    return fibre + __umulhi(2 * fibre, outer.magic) * outer.packed * (outer.size - 1);
  }
  unsigned offset(unsigned member, unsigned Wire::*stride) const {
    if (outer.size == 1) return member * inner.*stride;
    return member % inner.size * inner.*stride + member / inner.size * outer.*stride;
  }
};

struct Chain { Stage stages[STAGES]; };
template <class T> struct Places { T* of[STAGES]; };  // each stage's operand, or else its result

template <class T, int N> void apply(T* tile, unsigned count, const Stage& stage, const T* gate) {
  constexpr bool HELD = N <= 4;  // whether the gate fits registers
  unsigned members[N];
  T held[HELD ? N * N : 1];
#pragma unroll
  for (int s = 0; s < N; s++) members[s] = stage.offset(s, &Wire::packed);
  if constexpr (HELD) {
#pragma unroll
    for (int i = 0; i < N * N; i++) held[i] = gate[i];
  }
  for (unsigned fibre = threadIdx.x; fibre < count / N; fibre += THREADS) {
    T *start = tile + stage.start(fibre), x[N];
#pragma unroll
    for (int s = 0; s < N; s++) x[s] = stage.conj_state ? conj(start[members[s]]) : start[members[s]];
#pragma unroll
    for (int t = 0; t < N; t++) {
      T sum = T(0);
#pragma unroll
      for (int s = 0; s < N; s++) sum = multiply_add(HELD ? held[t * N + s] : gate[t * N + s], x[s], sum);
      start[members[t]] = sum;
    }
  }
}

// A warp takes one row of the small tensor, over all fibres or, if there are warps to spare, over a share.
constexpr int shares(int size) { return size < WARPS ? WARPS / size : 1; }

template <class T, int N>
void overlap(const T* tile, const unsigned* places, unsigned count, const Stage& stage, const T* second,
             T* partial) {
  constexpr int SHARES = shares(N), AHEAD = 8;
  const unsigned lane = threadIdx.x % 32, fibres = count / N;
  unsigned members[N];
#pragma unroll
  for (int s = 0; s < N; s++) members[s] = stage.offset(s, &Wire::packed);
  for (unsigned task = threadIdx.x / 32; task < N * SHARES; task += WARPS) {
    const unsigned t = task % N, share = task / N;
    const T* row = second + stage.offset(t, &Wire::stride);
    T sums[N] = {};
    for (unsigned first = share * 32 + lane; first < fibres; first += AHEAD * SHARES * 32) {
      T y[AHEAD];
      unsigned starts[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        starts[i] = stage.start(min(first + i * SHARES * 32, fibres - 1));
        y[i] = row[places[starts[i]]];
      }
#pragma unroll
      for (int i = 0; i < AHEAD; i++) {
        if (first + i * SHARES * 32 >= fibres) break;
        // Where the state is conjugated, so is the whole sum, below.
        const T factor = stage.conj_state != stage.conj_operand ? conj(y[i]) : y[i];
#pragma unroll
        for (int s = 0; s < N; s++) sums[s] = multiply_add(tile[starts[i] + members[s]], factor, sums[s]);
      }
    }
#pragma unroll
    for (int s = 0; s < N; s++) {
      const T sum = warp_sum(sums[s]);
      const u64 slot = stage.slot + t * N + s;
      if (lane == 0) partial[(slot * shares(2) + share) * gridDim.x + blockIdx.x] = stage.conj_state ? conj(sum) : sum;
    }
  }
}

// Calls `f` with a size as a type. Only the sizes whose bits are set in SIZES get code.
template <int N> struct Size { static constexpr int value = N; };
template <unsigned SIZES, int N = 2, class F> void with_size(int size, F f) {
  if constexpr (SIZES >> N & 1)
    if (size == N) return f(Size<N>());
  if constexpr (SIZES >> N > 1) with_size<SIZES, N + 1>(size, f);
}

template <class T, unsigned SIZES, class I, int DIGITS>
__global__ void __launch_bounds__(THREADS, 4)
    gate_chain(const T* state, const __grid_constant__ Places<T> operands, T* partial,
               const __grid_constant__ Chain chain, int stages, const __grid_constant__ Walk<I, DIGITS> walk,
               unsigned count, unsigned gate_slots) {
  extern __shared__ Pack<int, 4> memory[];
  T *tile = reinterpret_cast<T*>(memory), *gates = tile + count;
  unsigned* places = reinterpret_cast<unsigned*>(gates + gate_slots);  // of the tile's elements in the state
  const unsigned origin = walk.at(OUTSIDE, blockIdx.x).a;
  for (unsigned i = threadIdx.x; i < count; i += THREADS) places[i] = origin + walk.at(INSIDE, i).a;
  await_earlier();
#pragma unroll 16
  for (unsigned i = threadIdx.x; i < count; i += THREADS) tile[i] = state[places[i]];
  for (int k = threadIdx.x / 4; k < stages; k += THREADS / 4) {
    const Stage& stage = chain.stages[k];
    if (stage.kind != APPLY) continue;
#pragma unroll 4
    for (unsigned i = threadIdx.x % 4; i < stage.size * stage.size; i += 4) {
      const T entry = operands.of[k][stage.offset(i / stage.size, &Wire::of_t) + stage.offset(i % stage.size, &Wire::of_s)];
      gates[stage.slot + i] = stage.conj_operand ? conj(entry) : entry;
    }
  }

  for (int k = 0; k < stages; k++) {
    const Stage& stage = chain.stages[k];
    __syncthreads();
    if (stage.kind == KEEP) {
      T* __restrict__ result = operands.of[k];  // it is only written
#pragma unroll 8
      for (unsigned i = threadIdx.x; i < count; i += THREADS) result[places[i]] = tile[i];
      continue;
    }
    with_size<SIZES>(stage.size, [&](auto size) {
      constexpr int N = decltype(size)::value;
      if (stage.kind == APPLY) apply<T, N>(tile, count, stage, gates + stage.slot);
      else overlap<T, N>(tile, places, count, stage, operands.of[k], partial);
    });
  }
}

// Adds up the tiles' shares of each overlap. A block is (entry, stage).
template <class T>
__global__ void add_overlaps(const T* partial, const __grid_constant__ Places<T> results,
                             const __grid_constant__ Chain chain, unsigned tiles) {
  const Stage& stage = chain.stages[blockIdx.y];
  await_earlier();
  if (blockIdx.x >= stage.size * stage.size) return;
  const T* terms = partial + u64(stage.slot + blockIdx.x) * shares(2) * tiles;
  Wide<T> sum = Wide<T>(0);
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < shares(stage.size) * tiles; i += blockDim.x) sum += Wide<T>(terms[i]);
  sum = block_sum(sum);
  const unsigned at = stage.offset(blockIdx.x / stage.size, &Wire::of_t) + stage.offset(blockIdx.x % stage.size, &Wire::of_s);
  if (threadIdx.x == 0) results.of[blockIdx.y][at] = T(sum);
}
