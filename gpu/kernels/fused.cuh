// What generated kernels share: the reducers, and reductions across threads and across blocks.

struct Sum {
  template <class T> static T identity() { return T(0); }
  template <class T> T operator()(T a, T b) const { return a + b; }
};
struct Prod {
  template <class T> static T identity() { return T(1); }
  template <class T> T operator()(T a, T b) const { return a * b; }
};

template <class T> T highest() {
  if constexpr (T(0.5) != T(0)) return pb::infinity<T>();
  else if constexpr (T(-1) > T(0)) return T(-1);
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}
template <class T> T lowest() {
  if constexpr (T(0.5) != T(0)) return -pb::infinity<T>();
  else return ~highest<T>();
}

// NaN wins, as in NumPy.
struct Max {
  template <class T> static T identity() { return lowest<T>(); }
  template <class T> T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};
struct Min {
  template <class T> static T identity() { return highest<T>(); }
  template <class T> T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};

// Combines the lanes whose numbers differ only in the bits from FIRST up to, and not including, LAST.
template <class Op, int FIRST, int LAST, class T> T across_lanes(T x) {
#pragma unroll
  for (int mask = FIRST; mask < LAST; mask *= 2) x = Op()(x, pb::shuffle_xor(x, mask));
  return x;
}

template <class Op, int N, class T> T across_warps(const T (&partial)[N]) {
  T x = partial[0];
#pragma unroll
  for (int i = 1; i < N; ++i) x = Op()(x, partial[i]);
  return x;
}

// Combines the threads of a block that are `width` apart. The first `width` threads get the results.
template <class Op, int THREADS, class T> __noinline__ T down_block(T x, int width) {
  __shared__ T partial[THREADS];
  for (int half = THREADS / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) partial[threadIdx.x] = x;
    __syncthreads();
    if (threadIdx.x < half) x = Op()(x, partial[threadIdx.x + half]);
  }
  __syncthreads();
  return x;
}

template <class Op, class T> T whole_block(T x) {
  return pb::block_reduce(x, Op(), Op::template identity<T>());
}

// The second pass: out[c] combines partial[r * columns + c] over r. A block takes `width` columns.
template <class Op, class Wide, class T, class Partial>
void finish(T* out, const Partial* partial, int rows, pb::i64 columns, int width, unsigned block) {
  pb::i64 c = pb::i64(block) * width + threadIdx.x % width;
  Wide x = Op::template identity<Wide>();
  if (c < columns) {
#pragma unroll 4
    for (int r = threadIdx.x / width; r < rows; r += 1024 / width) x = Op()(x, Wide(partial[r * columns + c]));
  }
  x = down_block<Op, 1024>(x, width);
  if (threadIdx.x < width && c < columns) out[c] = T(x);
}
