"""The family that lists these functions in the capability table."""

from pullback.arrays.promotion import ArrayLike, inexact
from pullback.core.registry import Family
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError

family = Family("nn")


def real_float(name: str, x: ArrayLike) -> Tensor:
    """`x` as a real floating tensor. Integers give float64."""
    y = inexact(x)
    if y.dtype.kind == "c":
        raise DTypeError(f"{name} is defined for real numbers; got {y.dtype}. Pass x.real or abs(x)")
    return y
