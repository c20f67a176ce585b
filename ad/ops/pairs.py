"""Complex elementwise ops written in real ones, once, for the fused kernels of every backend.

Special values and branch cuts are those of the Array API standard, which takes them from C99's annex G.
The inverse functions and `tanh` use the formulas of Kahan's "Branch cuts for complex elementary functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable

import pullback.arrays as xp
from pullback.core.dtypes import DType, real_of
from pullback.core.tensor import Tensor


def add(a: Tensor, b: Tensor) -> Tensor:
    return xp.complex(a.real + b.real, a.imag + b.imag)


def subtract(a: Tensor, b: Tensor) -> Tensor:
    return xp.complex(a.real - b.real, a.imag - b.imag)


def negative(z: Tensor) -> Tensor:
    return xp.complex(-z.real, -z.imag)


def conj(z: Tensor) -> Tensor:
    return xp.complex(z.real, -z.imag)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return xp.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _peak(z: Tensor) -> Tensor:
    return xp.maximum(xp.abs(z.real), xp.abs(z.imag))


def _scaled(z: Tensor, factor: Tensor | float) -> Tensor:
    return xp.complex(z.real * factor, z.imag * factor)


def _tamed(z: Tensor) -> tuple[Tensor, Tensor]:
    """`z` moved away from both ends of its range by a power of 4, and that factor."""
    limits, peak = xp.finfo(z), _peak(z)
    lift = xp.where(peak < limits.tiny / limits.eps, xp.astype(limits.eps**-2, peak.dtype), 1)
    factor = xp.where(peak > limits.max / 4, 0.25, lift)
    return _scaled(z, factor), factor


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Smith's method, which never squares the divisor."""
    (a, up), (b, down) = _tamed(a), _tamed(b)
    wide = xp.abs(b.real) >= xp.abs(b.imag)
    large, small = xp.where(wide, b.real, b.imag), xp.where(wide, b.imag, b.real)
    p, q = xp.where(wide, a.real, a.imag), xp.where(wide, a.imag, a.real)
    ratio, zero = small / large, b == 0
    size = xp.where(zero, 0, large + small * ratio)
    re = xp.where(zero, p, p + q * ratio)
    im = xp.where(zero, q, xp.where(wide, q - p * ratio, p * ratio - q))
    return _scaled(xp.complex(re / size, im / size), down / up)


def cast(z: Tensor, *, dtype: DType) -> Tensor:
    return xp.complex(z.real.astype(real_of(dtype)), z.imag.astype(real_of(dtype)))


def where(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return xp.complex(xp.where(c, a.real, b.real), xp.where(c, a.imag, b.imag))


def equal(a: Tensor, b: Tensor) -> Tensor:
    return (a.real == b.real) & (a.imag == b.imag)


def not_equal(a: Tensor, b: Tensor) -> Tensor:
    return ~equal(a, b)


def isinf(z: Tensor) -> Tensor:
    return xp.isinf(z.real) | xp.isinf(z.imag)


def isfinite(z: Tensor) -> Tensor:
    return xp.isfinite(z.real) & xp.isfinite(z.imag)


def abs(z: Tensor) -> Tensor:
    return xp.hypot(z.real, z.imag)


def sign(z: Tensor) -> Tensor:
    z = _tamed(z)[0]
    size = xp.where(z == 0, 1, abs(z))
    w = xp.complex(*(xp.where(xp.isinf(part), xp.sign(part), part / size) for part in (z.real, z.imag)))
    return xp.where(xp.isnan(z) | (xp.isinf(z.real) & xp.isinf(z.imag)), complex(math.nan, math.nan), w)


def _times_i(z: Tensor) -> Tensor:
    return xp.complex(-z.imag, z.real)


def _over_i(z: Tensor) -> Tensor:
    return xp.complex(z.imag, -z.real)


def sqrt(z: Tensor) -> Tensor:
    w, factor = _tamed(z)
    large = xp.sqrt(0.5 * (abs(w) + xp.abs(w.real))) / xp.sqrt(factor)
    small = xp.where(large == 0, 0, xp.abs(z.imag) / (2 * large))
    left = z.real < 0
    root = xp.complex(xp.where(left, small, large), xp.copysign(xp.where(left, large, small), z.imag))
    return xp.where(xp.isinf(z.imag), xp.complex(math.inf, z.imag), root)


def rsqrt(z: Tensor) -> Tensor:
    return 1 / sqrt(z)


def _turn(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`cos(y)` and `sin(y)`. An infinite `x` keeps the result infinite even if `y` gives it no direction."""
    return xp.where(xp.isinf(x) & ~xp.isfinite(y), 1, xp.cos(y)), xp.sin(y)


def _product(size: Tensor, rest: Tensor, wave: Tensor, vanishes: Tensor | bool) -> Tensor:
    """`size * rest**3 * wave`, in an order that overflows only if the result does.

    It is a signed zero, whatever the other factors are, where `wave` is 0 or `size` truly `vanishes`.
    """
    zero = xp.copysign(0, size) * xp.copysign(0, wave)
    return xp.where((wave == 0) | vanishes, zero, size * wave * rest * rest * rest)


def _exponential(power: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """`power(x) * (cos(y) + i sin(y))`."""
    huge = x > 0.69 * xp.finfo(x).maxexp
    size = power(xp.where(huge, 0.25 * x, x))
    rest = xp.where(huge, size, 1)
    return xp.complex(*(_product(size, rest, wave, x == -math.inf) for wave in _turn(x, y)))


def exp(z: Tensor) -> Tensor:
    return _exponential(xp.exp, z.real, z.imag)


def exp2(z: Tensor) -> Tensor:
    return _exponential(xp.exp2, z.real, z.imag * math.log(2))


def expm1(z: Tensor) -> Tensor:
    x, y, w = z.real, z.imag, exp(z)
    near = xp.expm1(x) * xp.cos(y) - 2 * xp.square(xp.sin(0.5 * y))
    return xp.complex(xp.where((xp.abs(x) < 1) & (z != 0), near, w.real - 1), w.imag)


def _log_abs(z: Tensor) -> Tensor:
    large, small = _peak(z), xp.minimum(xp.abs(z.real), xp.abs(z.imag))
    w, factor = _tamed(z)
    near = 0.5 * xp.log1p((large - 1) * (large + 1) + xp.square(small))
    return xp.where((large > 0.6) & (large < 2), near, xp.log(abs(w)) - xp.log(factor))


def log(z: Tensor) -> Tensor:
    return xp.complex(_log_abs(z), xp.atan2(z.imag, z.real))


def log2(z: Tensor) -> Tensor:
    return _scaled(log(z), 1 / math.log(2))


def log10(z: Tensor) -> Tensor:
    return _scaled(log(z), 1 / math.log(10))


def log1p(z: Tensor) -> Tensor:
    x, y = z.real, z.imag
    w = log(xp.complex(1 + x, y))
    return xp.complex(xp.where(_peak(z) < 0.5, 0.5 * xp.log1p(x * (2 + x) + xp.square(y)), w.real), w.imag)


_SQUARINGS = 7


def pow(a: Tensor, b: Tensor) -> Tensor:
    """Small whole exponents go by squaring, as in NumPy, so that `1j ** 2` is exact."""
    whole = (b.imag == 0) & (b.real == xp.rint(b.real)) & (xp.abs(b.real) < 2**_SQUARINGS)
    n = xp.where(whole, xp.abs(b.real), 0).astype("int32")
    power = xp.where(b.real < 0, 1 / a, a)
    product = xp.where(n & 1 == 1, power, 1)
    for bit in range(1, _SQUARINGS):
        power = power * power
        product = xp.where(n & 1 << bit != 0, product * power, product)
    at_zero = xp.where(b.real > 0, 0, xp.astype(complex(math.nan, math.nan), a.dtype))
    return xp.where((a == 0) & (b != 0), at_zero, xp.where(whole, product, exp(b * log(a))))


def _hyperbolic(z: Tensor, odd_part: int) -> Tensor:
    """`cos(y)` and `sin(y)`, one of them times `sinh(x)` and the other times `cosh(x)`."""
    x = z.real
    huge = xp.abs(x) > 0.69 * xp.finfo(x).maxexp
    rest = xp.where(huge, xp.exp(0.25 * xp.abs(x)), 1)
    odd, even = xp.where(huge, xp.copysign(0.5 * rest, x), xp.sinh(x)), xp.where(huge, 0.5 * rest, xp.cosh(x))
    parts = [
        _product(odd, rest, wave, x == 0) if part == odd_part else _product(even, rest, wave, False)
        for part, wave in enumerate(_turn(x, z.imag))
    ]
    return xp.complex(*parts)


def sinh(z: Tensor) -> Tensor:
    return _hyperbolic(z, 0)


def cosh(z: Tensor) -> Tensor:
    return _hyperbolic(z, 1)


def tanh(z: Tensor) -> Tensor:
    x, y = z.real, z.imag
    t, s = xp.tan(xp.where(xp.isinf(x) & ~xp.isfinite(y), xp.copysign(0, y), y)), xp.sinh(x)
    beta = 1 + xp.square(t)
    size = 1 + beta * xp.square(s)
    near = xp.complex(beta * xp.cosh(x) * s / size, t / size)
    far = xp.complex(xp.where(xp.isnan(t), t, xp.sign(x)), 4 * t / beta * xp.exp(-2 * xp.abs(x)))
    w = xp.where(xp.abs(x) > 0.4 * xp.finfo(x).nmant, far, near)
    return xp.complex(xp.where(x == 0, x, w.real), xp.where(y == 0, y, w.imag))


def sin(z: Tensor) -> Tensor:
    return _over_i(sinh(_times_i(z)))


def cos(z: Tensor) -> Tensor:
    return cosh(_times_i(z))


def tan(z: Tensor) -> Tensor:
    return _over_i(tanh(_times_i(z)))


def _is_far(z: Tensor) -> Tensor:
    """Whether 1 is lost beside `z`. An infinite part decides that even if the other is NaN."""
    limit = 1 / xp.finfo(z).eps
    return (xp.abs(z.real) > limit) | (xp.abs(z.imag) > limit)


def _arc(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`sqrt(1 - z)`, `sqrt(1 + z)`, and the imaginary part of `asin(z)`."""
    m, p = sqrt(xp.complex(1 - z.real, -z.imag)), sqrt(xp.complex(1 + z.real, z.imag))
    height = xp.where(_is_far(z), _log_abs(z) + math.log(2), xp.asinh((conj(m) * p).imag))
    return m, p, xp.copysign(height, z.imag)


def asin(z: Tensor) -> Tensor:
    m, p, height = _arc(z)
    angle = xp.atan2(z.real, xp.where(_is_far(z), xp.abs(z.imag), (m * p).real))
    return xp.complex(xp.where(z.real == 0, z.real, angle), height)


def acos(z: Tensor) -> Tensor:
    m, p, height = _arc(z)
    angle = xp.where(_is_far(z), xp.atan2(xp.abs(z.imag), z.real), 2 * xp.atan2(m.real, p.real))
    return xp.complex(xp.where(z.real == 0, math.pi / 2, angle), -height)


def acosh(z: Tensor) -> Tensor:
    w = acos(z)
    return xp.complex(xp.abs(w.imag), xp.copysign(w.real, z.imag))


def asinh(z: Tensor) -> Tensor:
    return _over_i(asin(_times_i(z)))


def atanh(z: Tensor) -> Tensor:
    x, y, far = xp.abs(z.real), z.imag, _is_far(z)
    re = 0.25 * xp.log1p(4 * x / (xp.square(1 - x) + xp.square(y)))
    re = xp.where((x == 1) & (xp.abs(y) < 0.5), 0.5 * (xp.log(xp.hypot(2, y)) - xp.log(xp.abs(y))), re)
    half = xp.hypot(0.5 * x, 0.5 * y)
    re = xp.where((x == 0) | xp.isinf(z), 0, xp.where(far, 0.25 * x / half / half, re))
    im = 0.5 * xp.atan2(2 * y, (1 - x) * (1 + x) - xp.square(y))
    im = xp.where(far & (y == y), xp.copysign(math.pi / 2, y), im)
    return xp.complex(xp.copysign(re, z.real), im)


def atan(z: Tensor) -> Tensor:
    return _over_i(atanh(_times_i(z)))
