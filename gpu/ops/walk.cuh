// From a flat index to offsets in several tensors, at any rank. The host side is walk.py.
using namespace pb;

template <class I> struct alignas(16) Offsets { I a, b, c, mark; };

// One digit of the index. Its value d stands for the coordinate min(d * step, last) along an axis.
template <class I> struct Digit { I count, magic, step, last, a, b, c, mark; };

inline unsigned quotient(unsigned n, const Digit<unsigned>& digit) {  // Granlund and Montgomery; n < 2^31
  return (__umulhi(n, digit.magic) + n) >> (32 - __clz(digit.count - 1));
}
inline u64 quotient(u64 n, const Digit<u64>& digit) { return n / digit.count; }

// Groups of digits, each with its fastest first. An index past the end of its group wraps round, so
// every offset is inside its tensor.
template <class I, int DIGITS> struct Walk {
  I starts[8];
  Digit<I> digits[DIGITS];

  Offsets<I> at(int group, I index) const {
    Offsets<I> sum = {0, 0, 0, 0};
#pragma unroll 1
    for (int i = starts[group]; i < int(starts[group + 1]); i++) {
      const Digit<I>& digit = digits[i];
      I rest = quotient(index, digit), x = min((index - rest * digit.count) * digit.step, digit.last);
      sum = {sum.a + x * digit.a, sum.b + x * digit.b, sum.c + x * digit.c, sum.mark + x * digit.mark};
      index = rest;
    }
    return sum;
  }
};
