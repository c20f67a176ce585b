"""Elementwise functions that are short formulas in the others, and NumPy's older spellings."""

from __future__ import annotations

import math

import numpy as np

from pullback.arrays import elementwise as ew
from pullback.arrays.fusing import fusing
from pullback.arrays.parts import by_parts
from pullback.arrays.promotion import ArrayLike, apply, beside, convert, inexact, operand, promote
from pullback.arrays.shortcuts import Binary
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.ops import scalar

__all__ = [
    "absolute",
    "angle",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "around",
    "bitwise_not",
    "clip",
    "conjugate",
    "deg2rad",
    "degrees",
    "fabs",
    "fmax",
    "fmin",
    "heaviside",
    "invert",
    "isneginf",
    "isposinf",
    "left_shift",
    "mod",
    "nan_to_num",
    "power",
    "rad2deg",
    "radians",
    "right_shift",
    "rint",
    "round",
    "sinc",
    "true_divide",
]

absolute, conjugate, mod, power, true_divide = ew.abs, ew.conj, ew.remainder, ew.pow, ew.divide
arccos, arccosh, arcsin, arcsinh = ew.acos, ew.acosh, ew.asin, ew.asinh
arctan, arctan2, arctanh = ew.atan, ew.atan2, ew.atanh
invert = bitwise_not = ew.bitwise_invert
left_shift, right_shift = ew.bitwise_left_shift, ew.bitwise_right_shift


def _float(name: str, x: ArrayLike) -> Tensor:
    return promote(name, x, dtypes=dt.FLOAT)[0]


def fabs(x: ArrayLike, /) -> Tensor:
    """The absolute value of a real number, as a float."""
    return ew.abs(_float("fabs", x))


def rint(x: ArrayLike, /) -> Tensor:
    """The nearest whole number, as a float; halves go to the even one."""
    return by_parts(lambda part: apply(scalar.rint, part), operand(x))


def round(x: ArrayLike, /, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` places; halves go to the even neighbour."""
    x = operand(x)
    if not dt.is_inexact(x.dtype):
        return x if decimals >= 0 else round(inexact(x), decimals).astype(x.dtype)
    if not decimals:
        return rint(x)
    if abs(decimals) > math.log10(np.finfo(x.dtype).max):
        return x.detach() if decimals > 0 else rint(0 * x)
    scale = 10.0 ** abs(decimals)

    def rounded(part: Tensor) -> Tensor:
        y = rint(part * scale) / scale if decimals > 0 else rint(part / scale) * scale
        return ew.where(ew.isfinite(y), y, part.detach())  # too large to scale, so already whole

    return by_parts(rounded, x)


around = round


@fusing()
def clip(
    x: ArrayLike,
    /,
    min: ArrayLike = None,
    max: ArrayLike = None,
    *,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
) -> Tensor:
    """`minimum(maximum(x, min), max)`. A bound may be None; `a_min` and `a_max` are NumPy's older names."""
    low, high = a_min if min is None else min, a_max if max is None else max
    x = beside(x, low, high)
    if dt.is_integer(x.dtype):  # a Python integer beyond the dtype's range binds nothing
        limits = np.iinfo(x.dtype)
        low, high = _bound(low, limits.min, ew.maximum), _bound(high, limits.max, ew.minimum)
    x = x if low is None else ew.maximum(x, low)
    return x if high is None else ew.minimum(x, high)


def _bound(bound: ArrayLike, limit: int, inner: Binary) -> ArrayLike:
    """A bound of `clip`, brought in to `limit` if it is a Python int beyond it."""
    if type(bound) is int:
        return None if (bound > limit if limit > 0 else bound < limit) else bound
    if isinstance(bound, Tensor) and bound.weak and dt.is_integer(bound.dtype) and limit < 2**63:
        return inner(bound, limit).weakened()
    return bound


@fusing()
def fmax(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The larger element, where NaN loses to any number."""
    a, b = promote("fmax", x1, x2, dtypes=dt.ORDERED)
    return ew.where(b != b, a, ew.where(a != a, b, ew.maximum(a, b)))


@fusing()
def fmin(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The smaller element, where NaN loses to any number."""
    a, b = promote("fmin", x1, x2, dtypes=dt.ORDERED)
    return ew.where(b != b, a, ew.where(a != a, b, ew.minimum(a, b)))


@fusing()
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is 0."""
    x, middle = promote("heaviside", x1, x2, dtypes=dt.FLOAT)
    return ew.where(x == 0, middle, ew.maximum(ew.sign(x), 0))


def isposinf(x: ArrayLike, /) -> Tensor:
    """Whether the element is `+inf`."""
    return _float("isposinf", x) == math.inf


def isneginf(x: ArrayLike, /) -> Tensor:
    """Whether the element is `-inf`."""
    return _float("isneginf", x) == -math.inf


@fusing()
def nan_to_num(
    x: ArrayLike,
    /,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike = None,
    neginf: ArrayLike = None,
) -> Tensor:
    """`x` with numbers in place of NaN and the infinities: by default 0 and the largest finite ones."""
    values = operand(x)
    if not dt.is_inexact(values.dtype):
        return values
    largest = float(np.finfo(values.dtype).max)
    fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    nan, high, low = (
        convert(fill, dt.real_of(values.dtype)) if isinstance(fill, Tensor) else float(fill) for fill in fills
    )

    def finite(y: Tensor) -> Tensor:
        return ew.where(y != y, nan, ew.where(y == math.inf, high, ew.where(y == -math.inf, low, y)))

    return by_parts(finite, values)


def deg2rad(x: ArrayLike, /) -> Tensor:
    """Degrees as radians."""
    return _float("deg2rad", x) * (math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Tensor:
    """Radians as degrees."""
    return _float("rad2deg", x) * (180 / math.pi)


radians, degrees = deg2rad, rad2deg


def angle(z: ArrayLike, /, deg: bool = False) -> Tensor:
    """The argument of a complex number, from `-pi` to `pi`. Its derivative is 0 at 0."""
    z = operand(z)
    y = ew.atan2(z.imag if dt.is_complex(z.dtype) else 0, z.real)
    return rad2deg(y) if deg else y


@fusing()
def sinc(x: ArrayLike, /) -> Tensor:
    """`sin(pi x) / (pi x)`. Near 0 it is a series, as the quotient's derivatives lose every digit there."""
    t = math.pi * inexact(x)
    small = ew.abs(t.detach()) < 1
    u = ew.square(ew.where(small, t, 0))
    series: ArrayLike = 1.0
    for k in range(10, 0, -1):
        series = 1 - u * series * (1 / (2 * k * (2 * k + 1)))
    far = ew.where(small, 1, t)
    return ew.where(small, series, ew.sin(far) / far)
