"""Elementwise ops written in simpler ones, for the fused kernels of every backend."""

from __future__ import annotations

import math

import pullback.arrays as xp
from pullback.core.tensor import Tensor


def zmul(a: Tensor, b: Tensor) -> Tensor:
    y = a * b
    return xp.where((y != y) & ((a == 0) | (b == 0)), 0, y)


def zdiv(a: Tensor, b: Tensor) -> Tensor:
    y = a / b
    return xp.where((y != y) & ((a == 0) | xp.isinf(b)), 0, y)


def sign(x: Tensor) -> Tensor:
    return xp.where(x > 0, 1, xp.where(x == 0, 0, x if x.dtype.kind == "u" else xp.where(x < 0, -1, x)))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = xp.fmod(a, b)
    floored = xp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return xp.where(rest == 0, xp.copysign(0, b), floored) if a.dtype.kind == "f" else floored


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """For floats. The quotient comes from the exact remainder, so that the two agree."""
    rest = xp.fmod(a, b)
    quotient = (a - rest) / b
    quotient = xp.round(xp.where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient))
    return xp.where(b == 0, a / b, xp.where(quotient == 0, xp.copysign(0, a / b), quotient))


def integer_pow(a: Tensor, b: Tensor) -> Tensor:
    """By squaring. A negative exponent gives the truncated quotient."""
    result, power = xp.where(b & 1 == 1, a, 1), a
    for bit in range(1, 8 * a.dtype.itemsize - (a.dtype.kind == "i")):
        power = power * power
        result = xp.where((b >> bit) & 1 == 1, result * power, result)
    return xp.where((b < 0) & (xp.abs(a) != 1), 0, result)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return xp.maximum(a, b) + xp.where(a == b, math.log(2), xp.log1p(xp.exp(-xp.abs(a - b))))


def _decaying(x: Tensor) -> Tensor:
    """`x` or `-x`, whichever has no positive real part."""
    return xp.where(x.real < 0, x, -x) if x.dtype.kind == "c" else -xp.abs(x)


def logistic(x: Tensor) -> Tensor:
    e = xp.exp(_decaying(x))
    return xp.where(x.real < 0, e, 1) / (1 + e)


def sech2(x: Tensor) -> Tensor:
    e = xp.exp(2 * _decaying(x))
    return 4 * e / xp.square(1 + e)
