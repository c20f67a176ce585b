"""The products and quotients of derivative rules, in which zero absorbs infinity and NaN."""

from __future__ import annotations

from pullback.arrays.promotion import ArrayLike, apply
from pullback.core.tensor import Tensor
from pullback.ops import scalar


def multiply_tangent(tangent: Tensor, partial: ArrayLike) -> Tensor:
    """A product for derivative rules: zero times anything, even infinity or NaN, is zero."""
    return tangent if type(partial) is int and partial == 1 else apply(scalar.zmul, tangent, partial)


def divide_tangent(tangent: Tensor, divisor: ArrayLike) -> Tensor:
    """A quotient for derivative rules: zero over anything is zero, and so is anything over infinity."""
    return apply(scalar.zdiv, tangent, divisor)
