"""The distinct elements of a tensor, in ascending order. Their number is known only outside `jit`."""

from __future__ import annotations

from typing import NamedTuple

from pullback.arrays.cumulative import cumsum, diff
from pullback.arrays.padding import pad
from pullback.arrays.promotion import ArrayLike, operand
from pullback.arrays.selection import as_tensor, known, positions_of
from pullback.arrays.sorting import argsort
from pullback.core.eager import EAGER
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.gather import gather, scatter_set

__all__ = ["unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal elements in the sorted, flattened `x`."""

    def __init__(self, name: str, x: ArrayLike, equal_nan: bool = False) -> None:
        self._x = x = operand(x)
        with setting("trace", EAGER):
            flat = views.reshaped(known(x, name), (x.size,))
            self._order = argsort(flat)
            ranked = gather(flat, self._order, axis=0, unique=True)
            differs = ranked[1:] != ranked[:-1]
            if equal_nan:
                differs &= ranked[:-1] == ranked[:-1]  # NaN comes last
            self._is_start = pad(differs, (min(x.size, 1), 0), constant_values=True)
            self._starts = as_tensor(positions_of(self._is_start, name))
        self.values = gather(views.reshaped(x, (x.size,)), self.indices(), axis=0, unique=True)

    def indices(self) -> Tensor:
        return gather(self._order, self._starts, axis=0, unique=True)

    def inverse(self) -> Tensor:
        runs = cumsum(self._is_start) - 1
        return views.reshaped(scatter_set(self._order, runs, runs, axis=0, unique=True), self._x.shape)

    def counts(self) -> Tensor:
        return diff(self._starts, append=self._x.size)


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements. Each NaN is distinct, and the first of equal elements gets the derivative."""
    return _Runs("unique_values", x).values


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    runs = _Runs("unique_counts", x)
    return UniqueCountsResult(runs.values, runs.counts())


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct elements, and the indices into them that give `x`."""
    runs = _Runs("unique_inverse", x)
    return UniqueInverseResult(runs.values, runs.inverse())


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """The distinct elements, where each first occurs, the indices that give `x`, and the counts."""
    runs = _Runs("unique_all", x)
    return UniqueAllResult(runs.values, runs.indices(), runs.inverse(), runs.counts())


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    """NumPy's older form of `unique_all`. It counts all NaNs as one, unless `equal_nan` is false."""
    runs = _Runs("unique", x, equal_nan)
    parts = (
        (return_index, runs.indices),
        (return_inverse, runs.inverse),
        (return_counts, runs.counts),
    )
    extras = [part() for wanted, part in parts if wanted]
    return (runs.values, *extras) if extras else runs.values
