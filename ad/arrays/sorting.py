"""Sorting."""

from __future__ import annotations

from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import flat_or_along
from pullback.arrays.promotion import ArrayLike
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError
from pullback.ops import order as orders, sort as ops
from pullback.ops.assemble import span
from pullback.ops.gather import gather

__all__ = ["argsort", "sort"]


def _check_kind(name: str, kind: str | None) -> None:
    """The one sort is stable, so it stands for each of NumPy's."""
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        raise ArgumentError(
            f"{name}: kind must be 'quicksort', 'mergesort', 'heapsort' or 'stable'; got {kind!r}"
        )


def _flipped(x: Tensor, axis: int) -> Tensor:
    return span(x, axis, x.shape[axis] - 1, -1, -1)


def _order(x: Tensor, axis: int) -> Tensor:
    if not dt.is_complex(x.dtype):
        return orders.argsort(x, axis=axis)
    # NumPy's order: by which parts are NaN, then the real part, then the imaginary one.
    order = orders.argsort(x.imag, axis=axis)
    for key in (x.real, (x.real != x.real).astype(dt.int8) * 2 + (x.imag != x.imag)):
        step = orders.argsort(gather(key, order, axis=axis, unique=True), axis=axis)
        order = gather(order, step, axis=axis, unique=True)
    return order


@fusing(on_cpu=False)
def argsort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """The indices that sort `x` along `axis`. Equal elements always keep their order; NaN is the largest."""
    _check_kind("argsort", kind)
    x, axis = flat_or_along("argsort", x, axis)
    if descending:
        mirrored: Tensor = x.shape[axis] - 1 - _order(_flipped(x, axis), axis)
        return _flipped(mirrored, axis)
    return _order(x, axis)


@fusing(on_cpu=False)
def sort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """`x` sorted along `axis`. Equal elements always keep their order; NaN is the largest."""
    _check_kind("sort", kind)
    x, axis = flat_or_along("sort", x, axis)
    if descending:
        return _flipped(sort(_flipped(x, axis), axis), axis)
    return (
        gather(x, _order(x, axis), axis=axis, unique=True)
        if dt.is_complex(x.dtype)
        else ops.sort(x, axis=axis)
    )
