"""Elementwise functions of floating-point numbers, and of their representation."""

from __future__ import annotations

import math

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    FLOAT,
    ArrayLike,
    DType,
    bitcast,
    elementwise,
    inexact,
    is_complex,
    kinked,
    promote,
)
from pullback.routines.arguments import family, integers, routine, tensor

__all__ = [
    "cbrt",
    "divmod",
    "float_power",
    "frexp",
    "i0",
    "iscomplex",
    "isreal",
    "ldexp",
    "logaddexp2",
    "modf",
    "spacing",
]

_BITS = {pb.float32: pb.int32, pb.float64: pb.int64}


def _real(name: str, x: ArrayLike) -> Tensor:
    return promote(name, tensor(x), dtypes=FLOAT)[0]


def _refined_power(x: Tensor) -> Tensor:
    """1/3 is rounded, which costs `size ** (1/3)` up to 60 ulp. A step of Newton's method restores them."""
    size = pb.abs(x)
    y = size ** (1 / 3)
    refined = y - (y - size / (y * y)) / 3
    return pb.where(refined == refined, pb.copysign(refined, x), x)


_cube_root = family.add(
    elementwise(
        "routines.cbrt",
        dtypes=FLOAT,
        numpy=np.cbrt,
        partials=[lambda y, x: 1 / (3 * y * y)],
        cuda="cbrt({0})",
        cpu=_refined_power,
    )
)


@routine
def cbrt(x: ArrayLike, /) -> Tensor:
    """The real cube root."""
    root = _cube_root(_real("cbrt", x))
    return kinked(root, x) if isinstance(x, Tensor) else root


@routine
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`log2(2**x1 + 2**x2)`, without overflow."""
    a, b = promote("logaddexp2", x1, x2, dtypes=FLOAT)
    high, low = pb.where(a < b, b, a), pb.where(a < b, a, b)  # not `maximum`, which has a kink at a tie
    gap = pb.where(pb.isinf(high) & (low == high), -math.inf, low - high)
    return high + pb.log1p(pb.exp2(gap)) / math.log(2)


@routine
def float_power(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ** x2` in double precision."""
    return pb.pow(inexact(tensor(x1), pb.float64), inexact(tensor(x2), pb.float64))


@routine
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """`x1 // x2` and `x1 % x2`."""
    return pb.floor_divide(x1, x2), pb.remainder(x1, x2)


@routine
def modf(x: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """The fractional and the whole part, both with the sign of `x`."""
    y = _real("modf", x)
    return pb.where(pb.isinf(y), pb.sign(y) * 0, pb.fmod(y, 1)), pb.trunc(y)


def _power_of_two(n: Tensor, dtype: DType) -> Tensor:
    """`2 ** n` exactly, for the exponents of normal numbers."""
    info = pb.finfo(dtype)
    return bitcast((n + (info.maxexp - 1)).astype(_BITS[dtype]) << info.nmant, dtype=dtype)


@routine
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 * 2**x2` for integers `x2`, rounded once, even where `2**x2` does not fit."""
    x, n = _real("ldexp", x1), integers("ldexp", "the exponents", x2)
    info = pb.finfo(x.dtype)
    low, high = info.minexp, info.maxexp - 1
    for _ in range(2):  # three factors span the range. A step down stops short, so only the last rounds
        step = pb.where(n > high, high, pb.where(n < low, low + info.nmant + 1, 0))
        x, n = x * _power_of_two(step, x.dtype), n - step
    return x * _power_of_two(pb.clip(n, low, high), x.dtype)


@routine
def frexp(x: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """A mantissa whose size lies in [0.5, 1), and an int32 exponent, whose `ldexp` is `x`."""
    y = _real("frexp", x)
    info, size = pb.finfo(y.dtype), pb.abs(y.detach())
    subnormal = size < info.smallest_normal
    bits = bitcast(pb.where(subnormal, size * 2.0**info.nmant, size), dtype=_BITS[y.dtype])
    exponent = (bits >> info.nmant) + info.minexp - pb.where(subnormal, info.nmant, 0)
    exponent = pb.where(pb.isfinite(size) & (size != 0), exponent, 0).astype(pb.int32)
    return ldexp(y, -exponent), exponent


@routine
def spacing(x: ArrayLike, /) -> Tensor:
    """The step from `x` to the next float away from zero."""
    y = _real("spacing", x).detach()
    return pb.nextafter(y, pb.where(y < 0, -math.inf, math.inf).astype(y.dtype)) - y


@routine
def i0(x: ArrayLike) -> Tensor:
    """The modified Bessel function of the first kind and order 0."""
    return pb.special.i0(x)


@routine
def iscomplex(x: ArrayLike) -> Tensor:
    """Whether the element has an imaginary part that is not zero."""
    y = tensor(x)
    return y.imag != 0 if is_complex(y.dtype) else pb.zeros_like(y, pb.bool)


def isreal(x: ArrayLike) -> Tensor:
    """Whether the element's imaginary part is zero."""
    return ~iscomplex(x)
