// Merges dense updates into a table, at positions that an index gives along one axis.
using namespace pb;

template <class T> constexpr bool is_float = T(0.5) != T(0);

// Each has `plain`, for when no two threads meet, and `atomic`, for types of 4 bytes or more.
struct Set {
  template <class T> static void plain(T* at, T v, void*) { *at = v; }
};

struct Add {
  template <class T> static void plain(T* at, T v, void*) { *at = *at + v; }
  template <class T> static void atomic(T* at, T v) { atomicAdd(at, v); }
  static void atomic(i64* at, i64 v) { atomicAdd(reinterpret_cast<u64*>(at), u64(v)); }
  template <class T> static void atomic(Complex<T>* at, Complex<T> v) {
    atomic(&at->re, v.re);
    atomic(&at->im, v.im);
  }
  // The hardware's float addition flushes subnormals, which can only show when the term is tiny.
  static constexpr float TINY = 0x1p-100f;
  static void atomic(float* at, float v) {
    if (!(fabsf(v) < TINY)) return void(atomicAdd(at, v));
    int* bits = reinterpret_cast<int*>(at);
    for (int seen = *static_cast<volatile int*>(bits), was;; ) {
      int sum = __float_as_int(__int_as_float(was = seen) + v);
      if (sum == was || (seen = atomicCAS(bits, was, sum)) == was) return;
    }
  }
};

template <bool MAX> struct Extreme {
  template <class T> static bool beats(T v, T old) { return old == old && (v != v || (MAX ? v > old : v < old)); }
  template <class T> static void plain(T* at, T v, void*) {
    if (beats(v, *at)) *at = v;
  }
  template <class T> static void atomic(T* at, T v) {
    if (!beats(v, T(*static_cast<volatile T*>(at)))) return;
    if constexpr (!is_float<T>) MAX ? atomicMax(at, v) : atomicMin(at, v);
    else if constexpr (sizeof(T) == 4) by_bits<int, unsigned>(at, __float_as_int(v), v != v);
    else by_bits<i64, u64>(at, __double_as_longlong(v), v != v);
  }
  // Positive floats order as signed integers, and negative ones in reverse as unsigned integers.
  template <class S, class U> static void by_bits(void* at, S bits, bool nan) {
    if (nan) bits = MAX ? S(~U(0) >> 1) : S(-1);  // the NaN that nothing replaces
    if (bits >= 0) MAX ? atomicMax(static_cast<S*>(at), bits) : atomicMin(static_cast<S*>(at), bits);
    else MAX ? atomicMin(static_cast<U*>(at), U(bits)) : atomicMax(static_cast<U*>(at), U(bits));
  }
};
using Max = Extreme<true>;
using Min = Extreme<false>;

// Three passes that add in a wide table, which holds nothing at first.
struct Widen {
  template <class T> static void plain(T* at, T, Wide<T>* wide) { *wide = Wide<T>(*at); }
};
struct AddWide {
  template <class T> static void plain(T*, T v, Wide<T>* wide) { Add::atomic(wide, Wide<T>(v)); }
};
struct Narrow {
  template <class T> static void plain(T* at, T, Wide<T>* wide) { *at = T(*wide); }
};

// One axis of the updates, with its strides in the index and in the table.
template <class I> struct Axis { I size, index, table; };

// Where the updates go.
template <class I, int RANK> struct Targets {
  Axis<I> axes[RANK];  // the fastest first
  I rank, length, stride;  // the last two are those of the indexed axis

  I of(const i64* index, I update) const {
    I from = 0, to = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      if (a == rank) break;
      I next = a + 1 == rank ? 0 : update / axes[a].size, at = update - next * axes[a].size;
      from += at * axes[a].index, to += at * axes[a].table, update = next;
    }
    return to + I(min(max(index[from], 0ll), i64(length) - 1)) * stride;
  }
};

template <class Merge, bool ATOMIC, class T, class I, int RANK>
__global__ void scatter(const i64* index, const T* updates, T* table, void* wide, i64 count, Targets<I, RANK> targets) {
  for (i64 i = thread_index(); i < count; i += thread_count()) {
    const I to = targets.of(index, i);
    if constexpr (ATOMIC) Merge::atomic(table + to, updates[i]);
    else Merge::plain(table + to, updates[i], static_cast<Wide<T>*>(wide) + to);
  }
}

// For a small table that many updates crowd into. Each block sums in shared memory, where neighbouring lanes
// have `copies` of their own, and leaves its totals in (size, blocks).
template <class T, class Sum, class I, int RANK>
__global__ __launch_bounds__(512) void add_crowded(
    const i64* __restrict__ index, const T* __restrict__ updates,
    Sum* totals, i64 count, Targets<I, RANK> targets, int size, int copies) {
  constexpr int AHEAD = 4;
  extern __shared__ Pack<int, 4> memory[];
  Sum* sums = reinterpret_cast<Sum*>(memory);
  for (int i = threadIdx.x; i < size * copies; i += blockDim.x) sums[i] = -Sum(0);
  __syncthreads();
  for (i64 i = thread_index(); i < count; i += AHEAD * thread_count()) {
    int to[AHEAD];
    T terms[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const i64 at = min(i + j * thread_count(), count - 1);
      to[j] = targets.of(index, at), terms[j] = updates[at];
    }
#pragma unroll
    for (int j = 0; j < AHEAD; ++j)
      if (i + j * thread_count() < count)
        Add::atomic(sums + to[j] * copies + (threadIdx.x & (copies - 1)), Sum(terms[j]));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    Sum total = -Sum(0);
    for (int copy = 0; copy < copies; ++copy) total += sums[i * copies + ((copy + i) & (copies - 1))];
    totals[i * gridDim.x + blockIdx.x] = total;
  }
}

// A warp for each element of the table.
template <class T, class Sum> __global__ void add_totals(const T* x, const Sum* totals, T* table, int blocks) {
  Sum total = -Sum(0);
  for (int block = threadIdx.x; block < blocks; block += 32) total += totals[blockIdx.x * blocks + block];
  total = warp_sum(total);
  if (!threadIdx.x) table[blockIdx.x] = T(Sum(x[blockIdx.x]) + total);
}
