// The ops of ops/pooling.py. The sizes come before this text as constants, so that index arithmetic folds: the
// types T, Bits and Index; RANK; and for each axis a, size(a), taps(a), windows(a), step(a) and low(a). Plain
// axes before these count `images`, which only the number of threads shows.
using namespace pb;

#define UNROLLED _Pragma("unroll") for

template <Index (*Count)(int)> constexpr Index product(int from = 0) {
  Index total = 1;
  UNROLLED (int a = 0; a < RANK; ++a) total *= a < from ? 1 : Count(a);
  return total;
}
// Digit `a` of a number that counts through a box in C order.
template <Index (*Count)(int)> constexpr Index digit(Index number, int a) {
  return Unsigned(number) / Unsigned(product<Count>(a + 1)) % Unsigned(Count(a));
}
constexpr int TAPS = product<taps>();

// Calls `visit(tap, inside, offset)` for each tap of a window.
template <class Visit> void each_tap(Index window, Visit visit) {
  UNROLLED (int tap = 0; tap < TAPS; ++tap) {
    Index offset = Unsigned(window) / Unsigned(product<windows>()) * product<size>();
    bool inside = true;
    UNROLLED (int a = 0; a < RANK; ++a) {
      const Index shift = digit<taps>(tap, a) - low(a), at = digit<windows>(window, a) * step(a) + shift;
      if (shift < 0 || (windows(a) - 1) * step(a) + shift >= size(a)) inside &= Unsigned(at) < Unsigned(size(a));
      offset += at * product<size>(a + 1);
    }
    visit(tap, inside, offset);
  }
}

// Writes each window's extreme or, with WINNERS, which taps hold it.
template <bool LARGEST, bool WINNERS, class Result>
__global__ __launch_bounds__(256) void pool(const T* __restrict__ x, Result* __restrict__ y, Index count, T lowest) {
  if (thread_index() >= count) return;
  const Index window = thread_index();
  T values[TAPS], best = lowest;
  Bits real = 0, winners = 0;
  each_tap(window, [&](int tap, bool inside, Index at) {
    values[tap] = inside ? x[at] : lowest, real |= Bits(inside) << tap;
  });
  auto beats = [](T a, T b) { return LARGEST ? a > b : a < b; };
  UNROLLED (T value : values) best = beats(value, best) || value != value ? value : best;
  UNROLLED (int tap = 0; tap < TAPS; ++tap) winners |= Bits(!beats(best, values[tap])) << tap;
  if constexpr (WINNERS) y[window] = winners & real;
  else y[window] = best;
}

// Which taps of a window win, and how many. Unless they are GIVEN, all do that do not overhang.
template <bool GIVEN> struct Winners {
  Bits bits;
  int count = 1;

  Winners(const Bits* given, Index window) : bits(GIVEN ? given[window] : ~Bits(0)) {
    UNROLLED (int a = 0; a < RANK; ++a) {
      const Index start = digit<windows>(window, a) * step(a) - low(a);
      const bool overhangs = low(a) || (windows(a) - 1) * step(a) + taps(a) > size(a);
      count *= overhangs ? min(start + taps(a), size(a)) - max(start, Index(0)) : taps(a);
    }
    if (GIVEN) count = __popcll(bits);
  }
  T mean(T sum) const { return count > 1 ? sum / T(count) : sum; }
};

template <bool GIVEN, bool MEAN> __global__ __launch_bounds__(256)
void pick(const T* __restrict__ x, const Bits* winners, T* __restrict__ y, Index count) {
  if (thread_index() >= count) return;
  const Index window = thread_index();
  const Winners<GIVEN> won(winners, window);
  T sum = 0;
  each_tap(window, [&](int tap, bool inside, Index at) { sum += inside && won.bits >> tap & 1 ? x[at] : T(0); });
  y[window] = MEAN ? won.mean(sum) : sum;
}

// Cell q is the `step` elements from q * step on. The windows that meet it are `depth` from q - before on.
constexpr Index cells(int a) { return (size(a) + step(a) - 1) / step(a); }
constexpr Index before(int a) { return (taps(a) - 1 - low(a) + low(a) * step(a)) / step(a) - low(a); }
constexpr Index depth(int a) { return before(a) + (low(a) + step(a) - 1) / step(a) + 1; }

// A thread takes a cell, so it reads each window once, and knows each element's tap at compile time.
template <bool GIVEN, bool MEAN> __global__ __launch_bounds__(256)
void share(const T* __restrict__ y, const Bits* winners, T* __restrict__ x, Index count) {
  constexpr int ELEMENTS = product<step>(), LAST = step(RANK - 1);
  constexpr int PACK = size(RANK - 1) % LAST || LAST & (LAST - 1) ? 1 : LAST;
  if (thread_index() >= count) return;
  const Index cell = thread_index(), image = Unsigned(cell) / Unsigned(product<cells>());
  T sums[ELEMENTS] = {};
  UNROLLED (int near = 0; near < product<depth>(); ++near) {
    Index window = image * product<windows>();
    bool exists = true;
    UNROLLED (int a = 0; a < RANK; ++a) {
      const Index at = digit<cells>(cell, a) + digit<depth>(near, a) - before(a);
      exists &= Unsigned(at) < Unsigned(windows(a)), window += at * product<windows>(a + 1);
    }
    if (!exists) window = 0;
    const Winners<GIVEN> won(winners, window);
    const T part = MEAN ? won.mean(y[window]) : y[window];
    UNROLLED (int e = 0; e < ELEMENTS; ++e) {
      Index tap = 0;
      bool meets = true;
      UNROLLED (int a = 0; a < RANK; ++a) {
        const Index k = digit<step>(e, a) + low(a) - (digit<depth>(near, a) - before(a)) * step(a);
        meets &= 0 <= k && k < taps(a), tap += k * product<taps>(a + 1);
      }
      if (meets && exists && won.bits >> tap & 1) sums[e] += part;
    }
  }
  UNROLLED (int e = 0; e < ELEMENTS; e += PACK) {
    Index offset = image * product<size>();
    bool inside = true;
    UNROLLED (int a = 0; a < RANK; ++a) {
      const Index at = digit<cells>(cell, a) * step(a) + digit<step>(e, a);
      inside &= size(a) % step(a) == 0 || at < size(a), offset += at * product<size>(a + 1);
    }
    Pack<T, PACK> values;
    UNROLLED (int i = 0; i < PACK; ++i) values.v[i] = sums[e + i];
    if (inside) *reinterpret_cast<Pack<T, PACK>*>(x + offset) = values;
  }
}
