// What sorts and searches compare.
using namespace pb;

// Unsigned keys in the order of the values, with NaN last and the two zeros equal.
template <class U> U float_key(U bits, bool zero, bool nan) {
  constexpr U SIGN = U(1) << (8 * sizeof(U) - 1);
  return nan ? ~U(0) : zero ? SIGN : bits & SIGN ? ~bits : bits | SIGN;
}
inline unsigned key_of(float x) { return float_key<unsigned>(__float_as_uint(x), x == 0, x != x); }
inline u64 key_of(double x) { return float_key<u64>(__double_as_longlong(x), x == 0, x != x); }
inline unsigned key_of(int x) { return x ^ 0x80000000u; }  // the narrower types promote to this one
inline unsigned key_of(unsigned x) { return x; }
inline u64 key_of(i64 x) { return x ^ (1ull << 63); }
inline u64 key_of(u64 x) { return x; }
