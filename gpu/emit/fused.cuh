// What generated kernels share.

// ---- Arithmetic ----

using pb::bitcast;

template <class T> T zmul(T a, T b) {
  T y = a * b;
  return y != y && (a == 0 || b == 0) ? T(0) : y;
}
template <class T> T zdiv(T a, T b) {
  T y = a / b;
  return y != y && (a == 0 || isinf(b)) ? T(0) : y;
}

inline __noinline__ double plain_divide(double a, double b) { return a / b; }

// Exactly a / b. All quotients by one b share its reciprocal, and a zero does not take the slow path, as it does
// in the compiler's division. The remainder is exact, and one correction by it gives the rounded quotient.
inline double divide_by_scalar(double a, double b) {
  const double r = __drcp_rn(b), q = __dmul_rn(a, r);
  const bool plain_divisor = fabs(b) > 0x1p-100 && fabs(b) < 0x1p100;
  if (plain_divisor && fabs(q) > 0x1p-800 && fabs(q) < 0x1p800) return fma(fma(-q, b, a), r, q);
  return plain_divisor && a == 0 ? q : plain_divide(a, b);
}

inline float reciprocal(float x) {  // within 1 ulp; subnormals count as zero, in and out
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / (1 + e) and e = exp(-2|x|), which tanh and its derivative share when a kernel has both.
inline float2 tanh_parts(float x) {
  float e = fabsf(x) * -2.88539008f;
  asm("ex2.approx.f32 %0, %0;" : "+f"(e));
  return {reciprocal(1 + e), e};
}
inline float tanh32(float x) {
  float2 p = tanh_parts(x);
  float s = x * x;  // the polynomial is a minimax fit for |x| < 0.6
  float small = fmaf(fmaf(fmaf(fmaf(0.015612632f, s, -0.0522118061f), s, 0.133131166f), s, -0.333325975f) * s, fabsf(x), fabsf(x));
  return copysignf(fabsf(x) < 0.6f ? small : fmaf(-2, p.x * p.y, 1), x);
}
inline float sech2(float x) {
  float2 p = tanh_parts(x);
  return p.x * p.y * (4 * p.x);
}

// The quick forms (see values.py) give NaN, or raise `doubt`, wherever they would be wrong.

inline float quick_zdiv(float a, float b, bool& doubt) {  // within 2 ulp, which a derivative can afford
  float r = reciprocal(b);
  doubt |= r == 0 || isinf(r);
  return a * r;
}
inline float quick_divide(float a, float b, bool& doubt) {  // one Newton step: as IEEE, but for rare ties
  float r = reciprocal(b), q = a * r;
  doubt |= r == 0;
  return copysignf(fmaf(fmaf(-b, q, a), r, q), q);
}
inline float quick_log(float x, bool& doubt) {  // within 1 ulp; the polynomial is a minimax fit for |f| < 1/3
  const unsigned bits = __float_as_uint(x), exponent = (bits - 0x3f2aaaab) & 0xff800000;
  const float f = __uint_as_float(bits - exponent) - 1;
  float p = fmaf(fmaf(fmaf(-0.128917217f, f, 0.139844328f), f, -0.121842518f), f, 0.140058696f);
  p = fmaf(fmaf(fmaf(fmaf(fmaf(p, f, -0.16680488f), f, 0.200104058f), f, -0.249997973f), f, 0.333332151f), f, -0.5f);
  doubt |= bits - 0x00800000 >= 0x7f000000;  // not a normal, positive number
  return fmaf(float(int(exponent)), 8.26295832e-08f, fmaf(p * f, f, f));  // log(2) / 2**23
}
inline float log32(float x) {  // the same bits wherever the quick form holds, or max(log(x)) might find no element
  bool doubt = false;
  const float y = quick_log(x, doubt);
  return doubt ? logf(x) : y;
}
inline float quick_sqrt(float x) {
  float r;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
  float s = x * r;
  return fmaf(fmaf(-s, s, x), 0.5f * fabsf(r), s);  // fabsf: a negative subnormal must give NaN too
}

// ---- Memory ----

// min(position, last), hidden from the optimizer. Where NVRTC 13 can drop such a clamp, it derives the address from
// a neighbour's position before that was clamped, which for -1 lies 2**32 elements away.
inline unsigned clamped(unsigned position, unsigned last) {
  asm("min.u32 %0, %0, %1;" : "+r"(position) : "r"(last));
  return position;
}
inline unsigned long long clamped(unsigned long long position, unsigned long long last) { return min(position, last); }

template <int BYTES> struct Word;
template <> struct Word<1> { using Type = char; };
template <> struct Word<2> { using Type = short; };
template <> struct Word<4> { using Type = int; };
template <> struct Word<8> { using Type = int2; };
template <> struct Word<16> { using Type = int4; };

// A load and a store whose lines are the first to leave the cache.
template <class T> T load_passing(const T* at) {
  return bitcast<T>(__ldcs((const typename Word<sizeof(T)>::Type*)at));
}
template <class T> void store_passing(T* at, T x) {
  using Type = typename Word<sizeof(T)>::Type;
  __stcs((Type*)at, bitcast<Type>(x));
}

// ---- Reductions ----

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
#if __CUDA_ARCH__ >= 800
  float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};
struct Min {
  template <class T> static T identity() { return highest<T>(); }
  template <class T> T operator()(T a, T b) const { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
  float operator()(float a, float b) const {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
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
