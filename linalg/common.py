"""What the modules of this family share: checked operands, and small pieces of matrix algebra."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import INEXACT, Failure, MultiPrimitive, Primitive, following, guard, operand, promote
from pullback.linalg.primitives import family

ArrayLike: TypeAlias = Any
Tangents: TypeAlias = Sequence[Any]  # a tensor, or None, per operand

public = family.composite(INEXACT)


def rule_op(name: str, *core_ranks: int) -> Primitive:
    """An op that exists for its rules. Backends run its decomposition."""
    return family.add(Primitive(f"linalg.{name}_rule", dtypes=INEXACT, core_ranks=core_ranks or None))


def multi_rule_op(name: str, *core_ranks: int) -> MultiPrimitive:
    """A `rule_op` with several results."""
    return family.add(MultiPrimitive(f"linalg.{name}_rule", dtypes=INEXACT, core_ranks=core_ranks))


def inexact(name: str, *values: ArrayLike) -> list[Tensor]:
    """`values` in one floating dtype. Integers count as float64, as in `numpy.linalg`."""
    tensors = map(operand, values)
    return promote(name, *(x if x.dtype.kind in "fc" else x.astype(pb.float64) for x in tensors))


def matrices(name: str, a: ArrayLike, *, square: bool = False) -> Tensor:
    """`a` as a floating matrix, or a batch of them."""
    x = a if isinstance(a, Tensor) and a.dtype.kind in "fc" else inexact(name, a)[0]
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


def as_int(name: str, option: str, value: Any, least: float = -math.inf) -> int:
    try:
        number = operator.index(value)
    except pb.TracerError:
        raise
    except TypeError:
        raise pb.DTypeError(f"{name}: {option} must be an integer; got {value!r}") from None
    if number < least:
        raise pb.ArgumentError(f"{name}: {option} must be at least {least}; got {number}")
    return number


def as_tolerance(name: str, option: str, value: Any) -> float:
    if not 0 <= (number := float(value)) < math.inf:
        raise pb.ArgumentError(f"{name}: {option} must be finite and not negative; got {value!r}")
    return number


def checked(x: Tensor, failed: Tensor, name: str, problem: str) -> Tensor:
    """`x`, which reports `problem` if `failed`, with a bool per matrix, is true anywhere."""
    place = " at batch index {index}" if failed.ndim else ""
    failure = Failure(pb.LinAlgError, f"{name}: the matrix{place} {problem}", failed.shape)
    return guard(x, failed.reshape(failed.shape + (1,) * (x.ndim - failed.ndim)), failure)


def eps(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def indices(like: Tensor, size: int) -> Tensor:
    """0, 1, ..., on the device of `like`."""
    with following([like]):
        return pb.arange(size)


def offsets(a: Tensor) -> Tensor:
    """Column index minus row index, for the matrices of `a`: positive above the diagonal."""
    return row(indices(a, a.shape[-1])) - column(indices(a, a.shape[-2]))


def identity(a: Tensor, size: int | None = None) -> Tensor:
    """An identity matrix for each matrix of `a`, by default as wide as they are."""
    n = a.shape[-1] if size is None else size
    with following([a]):
        return pb.broadcast_to(pb.eye(n, dtype=a.dtype), (*a.shape[:-2], n, n))


def row(x: Tensor) -> Tensor:
    return x.reshape((*x.shape[:-1], 1, x.shape[-1]))


def column(x: Tensor) -> Tensor:
    return x.reshape((*x.shape, 1))


def diagonal_of(a: Tensor) -> Tensor:
    return pb.diagonal(a, 0, -2, -1)


def largest(x: Tensor, axis: int | tuple[int, ...] = -1) -> Tensor:
    """The largest magnitude along `axis`, which is kept. It is a scale, so it has no derivative."""
    size = abs(x.detach())
    return pb.max(size, axis=axis, keepdims=True) if x.size else pb.sum(size, axis=axis, keepdims=True)


def nonzero(scale: Tensor) -> Tensor:
    """`scale`, made safe to divide by."""
    return pb.where(scale == 0, 1, scale)


def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * 2**exponent` for a whole-number float. In two steps, since the factor alone may overflow."""
    half = pb.floor(exponent / 2)
    return x * pb.exp2(half) * pb.exp2(exponent - half)


def hermitian(a: Tensor) -> Tensor:
    """The Hermitian matrix that the lower triangle of `a` stands for."""
    side = offsets(a)
    if a.dtype.kind != "c":
        return pb.where(side <= 0, a, a.mT)
    return pb.where(side < 0, a, pb.where(side > 0, a.mH, a.real))


def as_lower(name: str, a: ArrayLike, UPLO: str) -> Tensor:
    """A matrix whose lower triangle stands for the Hermitian matrix that triangle `UPLO` of `a` does."""
    check_option(name, "UPLO", UPLO, "LUlu")
    x = matrices(name, a, square=True)
    return x if UPLO in "Ll" else x.mH


def take_rows(a: Tensor, order: Tensor) -> Tensor:
    return pb.take_along_axis(a, column(order), axis=-2)


def take_columns(a: Tensor, order: Tensor) -> Tensor:
    return pb.take_along_axis(a, row(order), axis=-1)


def general(name: str, a: ArrayLike, is_hermitian: bool) -> Tensor:
    """The matrices that `a` stands for under NumPy's `hermitian` option, which reads the lower triangle."""
    x = matrices(name, a, square=is_hermitian)
    return hermitian(x) if is_hermitian else x
