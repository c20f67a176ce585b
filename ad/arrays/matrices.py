"""Triangles and diagonals."""

from __future__ import annotations

from pullback.arrays.axes import as_shape
from pullback.arrays.creation import tri
from pullback.arrays.fusing import fusing
from pullback.arrays.manipulation import moveaxis
from pullback.arrays.promotion import ArrayLike, operand
from pullback.arrays.reductions import sum
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import assemble, scalar, views

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]


def _lower(name: str, x: Tensor, k: int) -> Tensor:
    if not x.ndim:
        raise ShapeError(f"{name}: needs a matrix or a stack of them; got {x.spec}")
    return tri(x.shape[-min(2, x.ndim)], x.shape[-1], k, dt.bool_, device=x.engine)


@fusing()
def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    x = operand(x)
    return scalar.where(_lower("tril", x, k), x, views.literal(0, x.dtype))


@fusing()
def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    x = operand(x)
    return scalar.where(_lower("triu", x, k - 1), views.literal(0, x.dtype), x)


def _flat_diagonal(rows: int, columns: int, k: int) -> range:
    """Where diagonal `k` lies in a flattened matrix."""
    start, count = (k, min(rows, columns - k)) if k >= 0 else (-k * columns, min(rows + k, columns))
    return range(start, start + count * (columns + 1), columns + 1)


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal over two axes, as a new last axis. A positive `offset` is above the main one."""
    x = operand(x)
    if x.ndim < 2:
        raise ShapeError(f"diagonal: needs at least two axes; got {x.spec}. To build a matrix, use diag")
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    places = _flat_diagonal(rows, columns, *as_shape("diagonal", offset))
    return views.sliced(views.reshaped(x, (*batch, rows * columns)), {len(batch): places})


def diag(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal."""
    x = operand(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag: needs a vector or a matrix; got {x.spec}. For a stack, use diagonal or vmap")
    (k,) = as_shape("diag", k)
    n = x.size + abs(k)
    flat = assemble.unslice(x, starts=(_flat_diagonal(n, n, k).start,), steps=(n + 1,), shape=(n * n,))
    return views.reshaped(flat, (n, n))


def trace(
    x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: dt.DTypeLike = None
) -> Tensor:
    """The sum of `diagonal`."""
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype)
