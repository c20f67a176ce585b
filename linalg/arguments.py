"""Checks of what users pass, and the error for a matrix that fails."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import SupportsFloat, SupportsIndex

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import ArrayLike as ArrayLike, Failure, guard, is_inexact, operand, promote
from pullback.linalg.algebra import hermitian


def inexact(name: str, *values: ArrayLike) -> list[Tensor]:
    """`values` in one floating dtype. Integers count as float64, as in `numpy.linalg`."""
    if len(values) == 1 and isinstance(x := values[0], Tensor) and is_inexact(x.dtype) and not x.weak:
        return [x]
    tensors = map(operand, values)
    return promote(name, *(x if is_inexact(x.dtype) else x.astype(pb.float64) for x in tensors))


def matrices(name: str, a: ArrayLike, *, square: bool = False) -> Tensor:
    """`a` as a floating matrix, or a batch of them."""
    x = a if isinstance(a, Tensor) and is_inexact(a.dtype) else inexact(name, a)[0]
    return check_matrices(name, x, square)


def check_matrices(name: str, x: Tensor, square: bool = False) -> Tensor:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise _NotMatrixError(f"{name}: the last two axes must hold {kind}; got {x.spec}")
    return x


class _NotMatrixError(pb.ShapeError, pb.LinAlgError):
    """A bad shape, for which NumPy raises its `LinAlgError`."""


def check_option(name: str, option: str, value: object, allowed: Collection[object]) -> None:
    if isinstance(value, Tensor | np.ndarray) or value not in tuple(allowed):
        raise pb.ArgumentError(f"{name}: {option} must be one of {tuple(allowed)}; got {value!r}")


def as_int(name: str, option: str, value: SupportsIndex, least: float = -math.inf) -> int:
    try:
        number = operator.index(value)
    except pb.TracerError:
        raise
    except TypeError:
        raise pb.DTypeError(f"{name}: {option} must be an integer; got {value!r}") from None
    if number < least:
        raise pb.ArgumentError(f"{name}: {option} must be at least {least}; got {number}")
    return number


def as_tolerance(name: str, option: str, value: SupportsFloat) -> float:
    if not 0 <= (number := float(value.detach() if isinstance(value, Tensor) else value)) < math.inf:
        raise pb.ArgumentError(f"{name}: {option} must be finite and not negative; got {value!r}")
    return number


def checked(x: Tensor, failed: Tensor, name: str, problem: str) -> Tensor:
    """`x`, which reports `problem` if `failed`, with a bool per matrix, is true anywhere."""
    batch = failed.shape
    if batch:
        failed = failed.reshape(batch + (1,) * (x.ndim - len(batch)))
    place = " at batch index {index}" if batch else ""
    return guard(x, failed, Failure(pb.LinAlgError, f"{name}: the matrix{place} {problem}", batch))


def as_lower(name: str, a: ArrayLike, UPLO: str) -> Tensor:
    """A matrix whose lower triangle stands for the Hermitian matrix that triangle `UPLO` of `a` does."""
    check_option(name, "UPLO", UPLO, "LUlu")
    x = matrices(name, a, square=True)
    return x if UPLO in "Ll" else x.mH


def general(name: str, a: ArrayLike, is_hermitian: bool) -> Tensor:
    """The matrices that `a` stands for under NumPy's `hermitian` option, which reads the lower triangle."""
    x = matrices(name, a, square=is_hermitian)
    return hermitian(x) if is_hermitian else x
