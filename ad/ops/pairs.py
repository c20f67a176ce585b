"""Complex elementwise ops written in real ones, once, for the fused kernels of every backend."""

from __future__ import annotations

import math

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


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Smith's method, which never squares the divisor."""
    wide = xp.abs(b.real) >= xp.abs(b.imag)
    large, small = xp.where(wide, b.real, b.imag), xp.where(wide, b.imag, b.real)
    p, q = xp.where(wide, a.real, a.imag), xp.where(wide, a.imag, a.real)
    ratio = xp.where(large == 0, 0, small / large)
    size, cross = large + small * ratio, q - p * ratio
    return xp.complex((p + q * ratio) / size, xp.where(wide, cross, -cross) / size)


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
    size = xp.where(z == 0, 1, abs(z))
    return xp.complex(z.real / size, z.imag / size)


def _times_i(z: Tensor) -> Tensor:
    return xp.complex(-z.imag, z.real)


def _over_i(z: Tensor) -> Tensor:
    return xp.complex(z.imag, -z.real)


def _scaled(z: Tensor, factor: float) -> Tensor:
    return xp.complex(z.real * factor, z.imag * factor)


def sqrt(z: Tensor) -> Tensor:
    large = xp.sqrt(0.5 * abs(z) + 0.5 * xp.abs(z.real))
    small = xp.where(large == 0, 0, xp.abs(z.imag) / (2 * large))
    left = z.real < 0
    return xp.complex(xp.where(left, small, large), xp.copysign(xp.where(left, large, small), z.imag))


def rsqrt(z: Tensor) -> Tensor:
    return 1 / sqrt(z)


def exp(z: Tensor) -> Tensor:
    size = xp.exp(z.real)
    return xp.complex(size * xp.cos(z.imag), xp.where(z.imag == 0, z.imag, size * xp.sin(z.imag)))


def exp2(z: Tensor) -> Tensor:
    return exp(_scaled(z, math.log(2)))


def expm1(z: Tensor) -> Tensor:
    return xp.complex(xp.expm1(z.real) * xp.cos(z.imag) - 2 * xp.square(xp.sin(0.5 * z.imag)), exp(z).imag)


def log(z: Tensor) -> Tensor:
    return xp.complex(xp.log(abs(z)), xp.atan2(z.imag, z.real))


def log2(z: Tensor) -> Tensor:
    return _scaled(log(z), 1 / math.log(2))


def log10(z: Tensor) -> Tensor:
    return _scaled(log(z), 1 / math.log(10))


def log1p(z: Tensor) -> Tensor:
    return log(xp.complex(1 + z.real, z.imag))


def pow(a: Tensor, b: Tensor) -> Tensor:
    return xp.where(b == 0, 1, xp.where((a == 0) & (b.real > 0), 0, exp(b * log(a))))


def sinh(z: Tensor) -> Tensor:
    return xp.complex(xp.sinh(z.real) * xp.cos(z.imag), xp.cosh(z.real) * xp.sin(z.imag))


def cosh(z: Tensor) -> Tensor:
    return xp.complex(xp.cosh(z.real) * xp.cos(z.imag), xp.sinh(z.real) * xp.sin(z.imag))


def tanh(z: Tensor) -> Tensor:
    h, t = xp.tanh(z.real), xp.tan(z.imag)
    return xp.complex(h, t) / xp.complex(1, h * t)


def sin(z: Tensor) -> Tensor:
    return _over_i(sinh(_times_i(z)))


def cos(z: Tensor) -> Tensor:
    return cosh(_times_i(z))


def tan(z: Tensor) -> Tensor:
    return _over_i(tanh(_times_i(z)))


def _roots(z: Tensor) -> tuple[Tensor, Tensor]:
    """`sqrt(1 - z)` and `sqrt(1 + z)`, from which Kahan derives the inverse functions."""
    return sqrt(xp.complex(1 - z.real, -z.imag)), sqrt(xp.complex(1 + z.real, z.imag))


def asin(z: Tensor) -> Tensor:
    m, p = _roots(z)
    return xp.complex(xp.atan2(z.real, (m * p).real), xp.asinh((conj(m) * p).imag))


def acos(z: Tensor) -> Tensor:
    m, p = _roots(z)
    return xp.complex(2 * xp.atan2(m.real, p.real), xp.asinh((conj(p) * m).imag))


def acosh(z: Tensor) -> Tensor:
    w = acos(z)
    return xp.complex(xp.abs(w.imag), xp.copysign(w.real, z.imag))


def asinh(z: Tensor) -> Tensor:
    return _over_i(asin(_times_i(z)))


def atanh(z: Tensor) -> Tensor:
    return _scaled(log1p(z) - log1p(-z), 0.5)


def atan(z: Tensor) -> Tensor:
    return _over_i(atanh(_times_i(z)))
