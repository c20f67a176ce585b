// Included ahead of every kernel. It includes nothing itself: standard headers take NVRTC a second.
#pragma once

namespace pb {

using i64 = long long;
using u64 = unsigned long long;

template <class To, class From> To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// Waits for the kernels that this one follows, and lets the next one get ready. See `Launch.overlaps`.
inline void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Complex numbers, laid out as NumPy's ----

template <class T> struct alignas(2 * sizeof(T)) Complex {
  T re, im;
  Complex() = default;
  constexpr Complex(T re, T im = 0) : re(re), im(im) {}
  template <class U> explicit constexpr Complex(Complex<U> z) : re(z.re), im(z.im) {}

  friend Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  friend Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
  friend Complex operator*(T a, Complex b) { return b * a; }
  friend Complex operator/(Complex a, T b) { return {a.re / b, a.im / b}; }
  friend Complex operator/(Complex a, Complex b) {  // Smith's method: |b|^2 could overflow
    if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    T ratio = b.im / b.re;
    return Complex(a.re + a.im * ratio, a.im - a.re * ratio) / (b.re + b.im * ratio);
  }
  friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
  friend bool operator!=(Complex a, Complex b) { return !(a == b); }
  template <class U> Complex& operator+=(U b) { return *this = *this + b; }
  template <class U> Complex& operator-=(U b) { return *this = *this - b; }
  template <class U> Complex& operator*=(U b) { return *this = *this * b; }
  template <class U> Complex& operator/=(U b) { return *this = *this / b; }
};
using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class T> struct RealOf { using type = T; };
template <class T> struct RealOf<Complex<T>> { using type = T; };
template <class T> using Real = typename RealOf<T>::type;
template <class T> constexpr bool is_complex = sizeof(T) != sizeof(Real<T>);

// CUDA's own hypot may round up to infinity beside the largest number.
template <class T> T radius(T a, T b) {
  T length = hypot(a, b);
  if (!isinf(length) || isinf(a) || isinf(b)) return length;
  T large = fmax(fabs(a), fabs(b)), ratio = fmin(fabs(a), fabs(b)) / large;
  return fma(large, ratio * ratio / (1 + sqrt(1 + ratio * ratio)), large);
}

// What a total is kept in: integers wrap alike at any width, and single precision would drift.
template <class T> struct WideOf { using type = u64; };
template <> struct WideOf<float> { using type = double; };
template <> struct WideOf<double> { using type = double; };
template <class T> struct WideOf<Complex<T>> { using type = complex128; };
template <class T> using Wide = typename WideOf<T>::type;

// Each takes real numbers too, so that one template serves every dtype.
template <class T> T real(T x) { return x; }
template <class T> T real(Complex<T> z) { return z.re; }
template <class T> T imag(T) { return 0; }
template <class T> T imag(Complex<T> z) { return z.im; }
template <class T> T conj(T x) { return x; }
template <class T> Complex<T> conj(Complex<T> z) { return {z.re, -z.im}; }
template <class T> T abs2(T x) { return x * x; }
template <class T> T abs2(Complex<T> z) { return z.re * z.re + z.im * z.im; }
template <class T> T magnitude(T x) { return fabs(x); }
template <class T> T magnitude(Complex<T> z) { return radius(z.re, z.im); }
template <class T> T multiply_add(T a, T b, T c) { return a * b + c; }
template <class T> Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}

template <class T> T infinity() { return T(__int_as_float(0x7f800000)); }
template <class T> T not_a_number() { return T(__int_as_float(0x7fc00000)); }

// N values that move in one load or store of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T v[N]; };

// A kernel parameter that takes a NumPy array of N values.
template <class T, int N> struct Array {
  T v[N];
  T operator[](int i) const { return v[i]; }
};

// ---- Threads ----

inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
inline i64 thread_count() { return i64(gridDim.x) * blockDim.x; }

// Warp functions work in groups of `width` lanes, a power of two. All 32 lanes must call them.
template <class T> T shuffle(T x, int lane, int width = 32) { return __shfl_sync(~0u, x, lane, width); }
template <class T> Complex<T> shuffle(Complex<T> z, int lane, int width = 32) {
  return {shuffle(z.re, lane, width), shuffle(z.im, lane, width)};
}
template <class T> T shuffle_xor(T x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
template <class T> Complex<T> shuffle_xor(Complex<T> z, int mask) {
  return {shuffle_xor(z.re, mask), shuffle_xor(z.im, mask)};
}

// Every lane of a group gets the group's result.
template <class T, class Combine> T warp_reduce(T x, Combine combine, int width = 32) {
#pragma unroll
  for (int mask = width / 2; mask > 0; mask /= 2) x = combine(x, shuffle_xor(x, mask));
  return x;
}
template <class T> T warp_sum(T x, int width = 32) {
  return warp_reduce(x, [](T a, T b) { return T(a + b); }, width);
}
template <class T> T warp_max(T x, int width = 32) {  // NaN wins, as in NumPy
  return warp_reduce(x, [](T a, T b) { return a > b || a != a ? a : b; }, width);
}

// Every thread of a one-dimensional block of whole warps gets the block's result.
template <class T, class Combine> T block_reduce(T x, Combine combine, T identity) {
  __shared__ T partial[32];
  unsigned lane = threadIdx.x % 32;
  x = warp_reduce(x, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / 32 ? partial[lane] : identity, combine);
}
template <class T> T block_sum(T x) {
  return block_reduce(x, [](T a, T b) { return T(a + b); }, T(0));
}

// ---- Failures (the host side is failures.py) ----

struct Status {
  int taken[2];          // whether an error, and a warning, is waiting to be reported
  int muted;             // nonzero while errors are to give NaN alone
  int interrupted;       // nonzero from Ctrl-C until the stream is idle
  volatile i64* report;  // in host memory: the code and detail of the error, then of the warning
};

}  // namespace pb

// Records a failure unless an earlier one is waiting. Warnings have negative codes.
inline __device__ void pb_fail(void* status, int code, long long detail) {
  volatile pb::Status* s = static_cast<pb::Status*>(status);
  int slot = code < 0;
  if (s->taken[slot] || (s->muted && !slot) || atomicExch(const_cast<int*>(s->taken) + slot, 1)) return;
  s->report[2 * slot] = code;
  s->report[2 * slot + 1] = detail;
}

// Whether a loop of unknown length should end, since its result will not be used.
inline __device__ bool pb_must_stop(void* status) {
  volatile pb::Status* s = static_cast<pb::Status*>(status);
  return s->taken[0] || s->interrupted;
}
