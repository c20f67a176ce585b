"""The functions that an elementwise op's `cpu=` template may call, on scalars and on vectors.

Each has NumPy's special values. The transcendental ones reduce their argument to a short interval and
sum a series there, to within 4 units in the last place over the whole range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from pullback.core.dtypes import DType, float32, float64, int32, int64, is_float, is_signed, uint32, uint64
from pullback.cpu import machine
from pullback.cpu.ir import Operand, Value
from pullback.cpu.series import economized, polynomial

T = TypeVar("T")

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


sqrt, floor, ceil, trunc, rint = map(_intrinsic, ("sqrt", "floor", "ceil", "trunc", "rint"))
multiply_add = _intrinsic("fmuladd")  # fused only where the processor has an instruction for that


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return condition.select(a, b)


def copysign(size: Operand, sign: Value) -> Value:
    return sign.builder.value(size, sign.dtype).intrinsic("copysign", sign)


def maximum(a: Value, b: Operand) -> Value:
    larger = where(a > b, a, b)
    return where(a != a, a, larger) if is_float(a.dtype) else larger


def minimum(a: Value, b: Operand) -> Value:
    smaller = where(a < b, a, b)
    return where(a != a, a, smaller) if is_float(a.dtype) else smaller


def _zero_for_nan(y: Value, zero: Callable[[], Value]) -> Value:
    """`y`, with 0 where it is NaN and `zero()` holds. An untaken branch costs less than that test."""
    if y.builder.rare:  # where a branch would only take longer to compile
        return where((y != y) & zero(), 0, y)
    result = y.builder.variable(y)
    with y.builder.when((y != y).any(), rare=True):
        result.value = _zero_for_nan(y, zero)
    return result.value


def zmul(a: Value, b: Value) -> Value:
    return _zero_for_nan(a * b, lambda: (a == 0) | (b == 0))


def zdiv(a: Value, b: Value) -> Value:
    return _zero_for_nan(a / b, lambda: (a == 0) | (abs(b) == math.inf))


def libm(name: str, *operands: Value) -> Value:
    """The C library's function `name`, called once for each lane."""
    b = operands[0].builder
    x, *_ = alike = b.alike(*operands)
    cells = [b.array(x.dtype, x.lanes) for _ in alike]
    for cell, operand in zip(cells, alike):
        cell.store(operand)
    with b.loop(0, x.lanes, once=True) as i:
        cells[0][i] = b.call(name + _by_width(x, "f", ""), *(cell[i] for cell in cells), returns=x.dtype)
    return cells[0].load(x.lanes)


def _or_libm(fast: Value, hard: Value, name: str, *operands: Value) -> Value:
    """`fast`, except in the rare lanes that are `hard`."""
    result = fast.builder.variable(fast)
    with fast.builder.when(hard.any(), rare=True):
        result.value = where(hard, libm(name, *operands), fast)
    return result.value


# Integers


def _divisor(b: Value) -> Value:
    """1 in place of the divisors that can trap."""
    return where((b == 0) | (b == -1) if is_signed(b.dtype) else b == 0, 1, b)


def fmod(a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return a % _divisor(b)
    if not _has_fma():
        return libm("fmod", a, b)
    # While the quotient is a whole number that fits, it is right or 1 too large, and the rest is exact.
    size = abs(b)
    quotient = trunc(abs(a) / size)
    rest = fma(-quotient, size, abs(a))
    hard = ~(quotient < 2.0 ** np.finfo(a.dtype).nmant) | (rest != rest)
    return _or_libm(copysign(where(rest < 0, rest + size, rest), a), hard, "fmod", a, b)


def floor_divide(a: Value, b: Value) -> Value:
    quotient = a // _divisor(b)
    if is_signed(a.dtype):
        rounded_up = (fmod(a, b) != 0) & ((a ^ b) < 0)
        quotient = where(b == -1, -a, quotient - rounded_up.astype(a.dtype))
    return where(b == 0, 0, quotient)


def bitwise_left_shift(a: Value, b: Value) -> Value:
    return where((b >= 0) & (b < 8 * a.dtype.itemsize), a << b, 0)


def bitwise_right_shift(a: Value, b: Value) -> Value:
    bits = 8 * a.dtype.itemsize
    return where((b >= 0) & (b < bits), a >> b, a >> bits - 1 if is_signed(a.dtype) else 0)


# The parts of a float


def _by_width(x: Value, single: T, double: T) -> T:
    return {float32: single, float64: double}[x.dtype]


def _bits(x: Value) -> Value:
    return x.view(_by_width(x, int32, int64))


def _shifted_right(bits: Value, count: int) -> Value:
    """With zeros coming in. AVX2 has no other such shift of 64 bits."""
    return (bits.view(uint32 if bits.dtype == int32 else uint64) >> count).view(bits.dtype)


def _has_fma() -> bool:
    host = machine.processor()
    return not host.triple.startswith("x86") or "+fma" in host.features.split(",")


def _halves(x: Value) -> tuple[Value, Value]:
    """The leading 26 bits of a double, and the rest. The products of such halves are exact."""
    high = (_bits(x) & -(1 << 27)).view(x.dtype)
    return high, x - high


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, without rounding the product. Without an instruction LLVM would call C for each lane."""
    if _has_fma():
        return a.intrinsic("fma", b, c)
    a, b, c = a.builder.alike(a, b, c)
    if a.dtype is float32:
        return (a.astype(float64) * b.astype(float64) + c.astype(float64)).astype(float32)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    total = product + c
    part = total - product
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low  # Dekker
    lost += (product - (total - part)) + (c - part)  # Knuth
    return where(abs(lost) > 0, total + lost, total)  # it is NaN beside an infinity


def _split(exact: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats of `dtype`, largest first, whose sum is `exact` to `count` times the precision."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(exact - sum(map(Fraction, parts))))))
    return parts


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest `x * factor`, as a float and an integer. Adding `shift` rounds it."""
    shift = x.builder.value(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)
    shifted = multiply_add(x, factor, shift)
    return shifted - shift, _bits(shifted) - _bits(shift)


def _reduce(x: Value, period: Fraction, parts: int) -> tuple[Value, Value]:
    """`n` and `r` such that `x = n * period + r`, with `r` at most half a period (Cody and Waite)."""
    whole, n = _nearest(x, float(1 / period))
    *leading, last = _split(period, x.dtype, parts)
    for part in leading:
        x = fma(whole, -part, x)
    return n, multiply_add(whole, -last, x)


def _two_to(n: Value, dtype: DType) -> Value:
    return ((n + (np.finfo(dtype).maxexp - 1)) << np.finfo(dtype).nmant).view(dtype)


def _scaled(x: Value, n: Value) -> Value:
    """`x * 2**n`, in two steps so that it can reach the subnormals and infinity."""
    info = np.finfo(x.dtype)
    half = _shifted_right(both := n + 2 * (info.maxexp - 1), 1)
    return x * (half << info.nmant).view(x.dtype) * ((both - half) << info.nmant).view(x.dtype)


def _series(x: Value, terms: Iterable[float], low: float, high: float, *counts: int) -> Value:
    """A power series of `x` between `low` and `high`, in so many terms for single and for double."""
    return polynomial(x, economized(terms, low, high, _by_width(x, *counts)))


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    limit, scale = _by_width(a, (2.0**50, 2.0**90), (2.0**450, 2.0**600))
    one, large, small = a.builder.value(1, a.dtype), a + b > limit, a + b < 1 / limit
    factor = where(large, 1 / scale, where(small, scale, one))
    x, y = a * factor, b * factor
    size = sqrt(multiply_add(x, x, y * y)) * where(large, scale, where(small, 1 / scale, one))
    return where((a == math.inf) | (b == math.inf), math.inf, size)


def nextafter(a: Value, b: Value) -> Value:
    moved = where((a < b) == (a > 0), _bits(a) + 1, _bits(a) - 1).view(a.dtype)
    moved = where(a == 0, copysign(float(np.finfo(a.dtype).smallest_subnormal), b), moved)
    return where((a != a) | (b != b), math.nan, where(a == b, b, moved))


# Exponentials


def _expm1_series(r: Value) -> Value:
    terms, reach = (1 / math.factorial(k) for k in range(2, 16)), math.log(2) / 2
    return multiply_add(r * r, _series(r, terms, -reach, reach, 5, 11), r)


def _clamped(x: Value, low: float, high: float) -> Value:
    x = where(x > high, high, x)
    return where(x < low, low, x)


def _exp(x: Value, power: int) -> Value:
    """`exp(x) * 2**power`. Lanes that give zero are set aside, since an underflow is slow."""
    limit = _by_width(x, 104, 746)
    n, r = _reduce(where(x < -limit, 0, where(x > limit, limit, x)), _LN2, 2)
    return where(x < -limit, 0, _scaled(_expm1_series(r) + 1, n + power if power else n))


def exp(x: Value) -> Value:
    return _exp(x, 0)


def exp2(x: Value) -> Value:
    limit = _by_width(x, 152, 1077)
    n, r = _reduce(_clamped(x, -limit, limit), Fraction(1), 1)
    return _scaled(_expm1_series(r * math.log(2)) + 1, n)


def expm1(x: Value) -> Value:
    n, r = _reduce(_clamped(x, -40, _by_width(x, 89, 710)), _LN2, 2)
    series, half = _expm1_series(r), _two_to(n - 1, x.dtype)
    return copysign(where(n == 0, series, 2 * multiply_add(half, series, half - 0.5)), x)


def tanh(x: Value) -> Value:
    n, r = _reduce(2 * where(abs(x) > 20, 20, abs(x)), _LN2, 2)
    power = _two_to(n, x.dtype)
    grown = multiply_add(power, _expm1_series(r), power - 1)
    return copysign(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return copysign(where(abs(x) > 20, _exp(abs(x), -1), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Value) -> Value:
    half = _exp(abs(x), -1)
    return half + 0.25 / half


# Logarithms


def _binade(x: Value) -> tuple[Value, Value]:
    """A whole `n`, and the `f` nearest zero, for which `x = 2**n * (1 + f)`."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.tiny)
    bits = _bits(where(subnormal, x * 2.0**info.nmant, x))
    one, least, shift = (x.builder.value(v, x.dtype) for v in (1, math.sqrt(0.5), 2.0**info.nmant))
    bits += _bits(one) - _bits(least)
    f = ((bits & (1 << info.nmant) - 1) + _bits(least)).view(x.dtype) - 1
    biased = (_shifted_right(bits, info.nmant) | _bits(shift)).view(x.dtype)  # in the last digits of `shift`
    return biased - (shift + (info.maxexp - 1)) - where(subnormal, x.builder.value(info.nmant, x.dtype), 0), f


def _log(x: Value, unit: Fraction) -> Value:
    """`log(x) / unit`, from `log(1 + f) = 2 * atanh(f / (2 + f))`."""
    whole, f = _binade(x)
    s = f / (f + 2)
    tail = s * multiply_add(s * s, _series(s * s, (2 / k for k in range(3, 27, 2)), 0, 0.0295, 3, 7), -f)
    high, low = _split(_LN2 / unit, x.dtype, 2)
    if unit != 1:
        scale, rest = _split(1 / unit, x.dtype, 2)
        result = fma(
            whole, high, fma(f, scale, multiply_add(tail, scale, multiply_add(f, rest, whole * low)))
        )
    else:
        result = fma(whole, high, f + multiply_add(whole, low, tail))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log(x: Value) -> Value:
    return _log(x, Fraction(1))


def log2(x: Value) -> Value:
    return _log(x, _LN2)


def log10(x: Value) -> Value:
    return _log(x, _LN10)


def log1p(x: Value) -> Value:
    u = x + 1
    lost = where((u > 0) & (u < 2.0**60), (x - (u - 1)) / u, 0)
    return where(u == 1, x, log(u) + lost)


def _log1p_or_log(x: Value, near: Value) -> Value:
    """`log1p(near)`, or `log(2 * x)` where `x` is so large that `near` may have overflowed."""
    large = x > 2.0**60
    y = log1p(where(large, x, near))
    return where(large, y + math.log(2), y)


def asinh(x: Value) -> Value:
    return copysign(_log1p_or_log(abs(x), abs(x) + x * x / (1 + sqrt(multiply_add(x, x, 1)))), x)


def acosh(x: Value) -> Value:
    return where(x < 1, math.nan, _log1p_or_log(x, (x - 1) + sqrt((x - 1) * (x + 1))))


def atanh(x: Value) -> Value:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def _long_log(x: Value) -> tuple[Value, Value]:
    """`_log` of a positive, finite double, as a sum of two doubles that has about 64 bits right."""
    whole, f = _binade(x)
    s = f / (f + 2)
    s_low = fma(-s, f, f - 2 * s) / (f + 2)
    cube = s * s * s
    cube_low = fma(fma(s, s, -(s * s)), s, fma(s * s, s, -cube))
    (ln2, ln2_low), (weight, weight_low) = _split(_LN2, float64, 2), _split(Fraction(2, 3), float64, 2)
    low = cube * fma(s * s, polynomial(s * s, [2 / k for k in range(5, 27, 2)]), weight_low)
    low += fma(whole, ln2_low, fma(cube_low, weight, 2 * s_low / (1 - s * s)))
    low += fma(whole, ln2, -(whole * ln2)) + fma(cube, weight, -(cube * weight))
    high = whole * ln2
    for term in (2 * s, cube * weight):  # each is smaller than the sum so far, unless that is zero
        high, low = high + term, low + (term - ((high + term) - high))
    return high + low, low - ((high + low) - high)


def pow(a: Value, b: Value) -> Value:
    """`exp(b * log(a))`, with the logarithm in more precision than the result."""
    if a.dtype is float64:
        high, low = _long_log(abs(a))
        size = exp(b * high)
        size = where(abs(b * high) < 750, size * (1 + fma(b, low, fma(b, high, -(b * high)))), size)
        size = where(a == 0, where(b > 0, abs(a), math.nan), size)
        # At the edge of overflow, only the correction decides.
        size = where((abs(a) < math.inf) & (abs(b * high - 709.78) > 0.01), size, math.nan)
    else:
        size = exp(log(abs(a).astype(float64)) * b.astype(float64)).astype(a.dtype)
    whole = rint(b) == b
    signed = where(whole & (rint(0.5 * b) != 0.5 * b), copysign(size, a), size)
    return _or_libm(signed, (size != size) | ((a < 0) & ~whole), "pow", a, b)


# Circular functions


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """`n`, and the sine and cosine of `x - n * pi / 2`."""
    n, r = _reduce(x, _HALF_PI, 3)
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(20)]
    sine, cosine = (_series(r * r, terms[k::2], 0, 0.63, 4, count) for k, count in ((3, 7), (2, 7)))
    return n, where(x == 0, x, multiply_add(r * r * r, sine, r)), multiply_add(r * r, cosine, 1)


def _periodic(name: str, x: Value, near: Value) -> Value:
    return _or_libm(near, abs(x) > _by_width(x, 1e5, 1e12), name, x)


def _turned(n: Value, sine: Value, cosine: Value) -> Value:
    y = where((n & 1) == 0, sine, cosine)
    return where((n & 2) == 0, y, -y)


def sin(x: Value) -> Value:
    return _periodic("sin", x, _turned(*_quadrant(x)))


def cos(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    return _periodic("cos", x, _turned(n + 1, sine, cosine))


def tan(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    even = (n & 1) == 0
    return _periodic("tan", x, where(even, sine, -cosine) / where(even, cosine, sine))


def atan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    small, large = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    t = where(small == large, (small != 0).astype(x.dtype), small / large)
    shifted = t > 0.5
    t = where(shifted, (t - 1) / (t + 1), t)  # atan(t) - pi / 4
    series = _series(t * t, ((-1) ** k / (2 * k + 1) for k in range(1, 28)), 0, 0.25, 6, 13)
    angle, eighths = multiply_add(t * t * t, series, t), shifted.astype(x.dtype)
    for mirrored, about in ((steep, 2), (_bits(x) < 0, 4)):
        angle, eighths = where(mirrored, -angle, angle), where(mirrored, about - eighths, eighths)
    high, low = _split(_HALF_PI / 2, x.dtype, 2)
    return copysign(fma(eighths, high, multiply_add(eighths, low, angle)), y)


def atan(x: Value) -> Value:
    return atan2(x, x.builder.value(1, x.dtype))


def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)


# The error function


@functools.lru_cache(8)
def _scaled_erfc(degree: int) -> Sequence[float]:
    """`erfc(x) * exp(x * x) * (1 + 2 * x)` from 0 to 26.5, as a polynomial in `(x - 4) / (x + 4)`.

    It interpolates near Chebyshev's points, in exact arithmetic. The points are short, so that their
    squares are exact.
    """
    nodes = (0.869 * math.cos(math.pi * (k + 0.5) / (degree + 1)) - 0.131 for k in range(degree + 1))
    xs = [Fraction(float(np.float32(4 * (1 + t) / (1 - t)))) for t in nodes]
    ts = [(x - 4) / (x + 4) for x in xs]
    slopes = [Fraction(math.erfc(x)) * Fraction(math.exp(x * x)) * (1 + 2 * x) for x in xs]
    for k in range(1, degree + 1):  # Newton's divided differences
        slopes[k:] = [(b - a) / (u - t) for a, b, t, u in zip(slopes[k - 1 :], slopes[k:], ts, ts[k:])]
    powers: list[Fraction] = []
    for t, slope in zip(ts[::-1], slopes[::-1]):
        powers = [lower - t * same for lower, same in zip([slope, *powers], [*powers, Fraction(0)])]
    return list(map(float, powers))


def _tail(size: Value) -> Value:
    """`erfc` of a number that is not negative."""
    x = where(size > 28, 28, size)
    t, terms = (x - 4) / (x + 4), _scaled_erfc(_by_width(x, 10, 22))
    # The leading terms cancel, so they are added one by one.
    scaled = polynomial(t, [*terms[:3], polynomial(t, terms[3:])]) / multiply_add(x, 2, 1)
    return exp(-(x * x)) * multiply_add(
        fma(-x, x, x * x), scaled, scaled
    )  # with what rounding the square lost


def _erf_series(x: Value) -> Value:
    terms = ((-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, 20))
    slope = 2 / math.sqrt(math.pi)
    return x * multiply_add(x * x, _series(x * x, (slope * term for term in terms), 0, 1, 6, 12), slope)


def erf(x: Value) -> Value:
    return where(abs(x) < 1, _erf_series(x), copysign(1 - _tail(where(abs(x) > 6, 6, abs(x))), x))


def erfc(x: Value) -> Value:
    return where(abs(x) < 0.5, 1 - _erf_series(x), where(x < 0, 2 - _tail(abs(x)), _tail(abs(x))))
