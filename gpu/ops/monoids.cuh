// What scans combine.
using namespace pb;

// A monoid has `identity`, `then`, `load` from up to two operands, and `value`.
template <class W> struct Sum {
  W total;
  static Sum identity() { return {-W(0)}; }  // adding to -0.0 keeps either zero
  template <class T> static Sum load(const T* x, const T*, i64 i) { return {W(x[i])}; }
  Sum then(Sum next) const { return {total + next.total}; }
  W value() const { return total; }
};

inline double scaled(double x, int power) { return scalbn(x, power); }
inline complex128 scaled(complex128 z, int power) { return {scalbn(z.re, power), scalbn(z.im, power)}; }

// The exponent is kept apart: a stretch of factors may overflow although no running product does.
template <class W> struct Product {
  W fraction;
  i64 exponent;
  static Product identity() { return {W(1), 0}; }
  __noinline__ static Product rescaled(Product p) {
    const double size = fmax(fabs(real(p.fraction)), fabs(imag(p.fraction)));
    if (size == 0 || !isfinite(size)) return p;
    const int power = ilogb(size);
    return {scaled(p.fraction, -power), p.exponent + power};
  }
  static Product balanced(W fraction, i64 exponent) {  // within 2^400 of 1, by the bits of the exponent
    const int bits = max(__double2hiint(real(fraction)) & 0x7fffffff, __double2hiint(imag(fraction)) & 0x7fffffff);
    const bool fits = unsigned(bits - (623 << 20)) < 800u << 20 || fraction == W(0);
    if (fits) return {fraction, exponent};
    if (const int power = (bits >> 20) - 1023; abs(power) < 1023)  // then its inverse is a normal number
      return {fraction * __hiloint2double((1023 - power) << 20, 0), exponent + power};
    return rescaled({fraction, exponent});
  }
  template <class T> static Product load(const T* x, const T*, i64 i) {
    return sizeof(T) < sizeof(W) ? Product{W(x[i]), 0} : balanced(W(x[i]), 0);
  }
  Product then(Product next) const { return balanced(fraction * next.fraction, exponent + next.exponent); }
  W value() const { return exponent ? scaled(fraction, int(min(max(exponent, -4000ll), 4000ll))) : fraction; }
};
template <> struct Product<u64> {
  u64 total;
  static Product identity() { return {1}; }
  template <class T> static Product load(const T* x, const T*, i64 i) { return {u64(x[i])}; }
  Product then(Product next) const { return {total * next.total}; }
  u64 value() const { return total; }
};

// The map from h to factor * h + term, in which zero times anything is zero.
template <class W> struct Affine {
  W factor, term;
  static W times(W a, W b) { return a == W(0) || b == W(0) ? W(0) : a * b; }
  static Affine identity() { return {W(1), W(0)}; }
  template <class T> static Affine load(const T* a, const T* b, i64 i) { return {W(a[i]), W(b[i])}; }
  Affine then(Affine next) const { return {times(factor, next.factor), times(term, next.factor) + next.term}; }
  W value() const { return term; }
};

// The largest so far, or the smallest. NaN wins. It is kept in a type of whole words.
template <bool LARGEST, class T> struct Extreme {
  decltype(+T()) best;
  static Extreme identity() {
    if constexpr (T(0.5) == 0.5) return {LARGEST ? -infinity<T>() : infinity<T>()};
    const u64 least = T(-1) < T(0) ? 1ull << (8 * sizeof(T) - 1) : 0;
    return {T(LARGEST ? least : ~least)};
  }
  static Extreme load(const T* x, const T*, i64 i) { return {x[i]}; }
  Extreme then(Extreme next) const {
    return best != best || (LARGEST ? best > next.best : best < next.best) ? *this : next;
  }
  T value() const { return best; }
};
template <class T> using Maximum = Extreme<true, T>;
template <class T> using Minimum = Extreme<false, T>;

// The sum of exponentials is exp(peak) * (1 + rest).
template <class T> struct LogSum {
  double rest;
  T peak;
  static LogSum identity() { return {0, -infinity<T>()}; }
  static LogSum load(const T* x, const T*, i64 i) { return {0, x[i]}; }
  LogSum then(LogSum next) const {
    const LogSum high = peak > next.peak ? *this : next, low = peak > next.peak ? next : *this;
    return {high.rest + (low.peak == high.peak ? T(1) : exp(low.peak - high.peak)) * (1 + low.rest), high.peak};
  }
  T value() const { return peak + log1p(T(rest)); }
};
