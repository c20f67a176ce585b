"""`x[index]`, `x.at[index]`, and the functions that take elements by position."""

from __future__ import annotations

import math
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from pullback.arrays.axes import as_axis
from pullback.arrays.creation import ones_like
from pullback.arrays.fusing import fusing
from pullback.arrays.promotion import (
    ArrayLike,
    beside,
    common_dtype,
    convert,
    inexact,
    is_number,
    operand,
    promote,
)
from pullback.arrays.selection import (
    Selection,
    as_indices,
    as_mode,
    as_tensor,
    counted_from_front,
    out_of_range,
)
from pullback.core import dtypes as dt
from pullback.core.devices import following
from pullback.core.eager import EAGER
from pullback.core.spec import Shape
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from pullback.ops import gather, scalar, views
from pullback.ops.assemble import concatenate, coordinate, span, update_slice
from pullback.ops.elementwise import Elementwise

__all__ = ["take", "take_along_axis"]


def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with all of NumPy's rules."""
    if x._trace is state.trace is EAGER and x.engine:
        part: Tensor | None = x.engine.select(x, index)  # type: ignore[attr-defined]
        if part is not None:
            return part
    shape = x.spec.shape
    if type(index) is int and shape and -shape[0] <= index < shape[0]:  # a row needs no `Selection`
        rest = shape[1:]
        starts = (index % shape[0],) + (0,) * len(rest)
        row = (
            x if shape[0] == 1 else views.slice_(x, shape=(1, *rest), starts=starts, steps=(1,) * len(shape))
        )
        return views.reshape(row, shape=rest)
    return _indexed(x, index) if _has_tensor(index) else _read(Selection("indexing", x, index))


def _has_tensor(index: Any) -> bool:
    return isinstance(index, Tensor) or (
        type(index) is tuple and any(isinstance(part, Tensor) for part in index)
    )


@fusing(on_cpu=False)
def _indexed(x: Tensor, index: Any) -> Tensor:
    return _read(Selection("indexing", x, index))


def _read(selection: Selection, fill_value: ArrayLike = None) -> Tensor:
    if not selection.picks:
        return selection.view()
    with following([selection.x, *(pick.indices for pick in selection.picks)]):
        flat, checks, unique = selection.flat_index()
        taken = gather.gather(
            selection.table(), views.reshaped(flat, (1, flat.size, 1)), axis=1, unique=unique
        )
    result = views.reshaped(taken, (*selection.before, *flat.shape, *selection.after))
    for check in checks:
        if selection.mode == "skip":
            bad = views.reshaped(check.bad, (*check.bad.shape, *(1,) * len(selection.after)))
            result = scalar.where(bad, _fill(selection.name, result, fill_value), result)
        else:
            result = check.apply(result, len(selection.after))
    return result


def _fill(name: str, x: Tensor, fill_value: ArrayLike) -> Tensor:
    """What an index out of range reads. The defaults are JAX's: NaN, the most distant integer, or True."""
    if fill_value is not None:
        return in_dtype_of(name, x, fill_value, truncating=True)
    if dt.is_integer(x.dtype):
        return views.literal(np.iinfo(x.dtype).min or np.iinfo(x.dtype).max, x.dtype)
    return views.literal(math.nan, x.dtype)


class Options(TypedDict, total=False):
    """What every method of `x.at[index]` takes."""

    mode: str | None  # for an index out of range: "raise", "clip", or "drop" and "fill", which skip it
    unique_indices: bool  # a promise that no element is named twice
    indices_are_sorted: bool  # JAX's hint, which has no effect


def _mode(name: str, options: Options) -> str | None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise DTypeError(f"{name}: has no option {min(unknown)}; it takes mode and unique_indices")
    return options.get("mode")


class At:
    """`x.at[index]` names elements of `x`. Its methods return a new tensor and leave `x` as it is."""

    __slots__ = ("_index", "_x")
    __iter__ = None  # or Python would iterate through `__getitem__` for ever

    def __init__(self, x: Tensor, index: Any = ...) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> At:
        if self._index is not ...:
            raise IndexingError("at: give all indices at once, as in x.at[i, j], and not x.at[i][j]")
        return At(self._x, index)

    def get(self, *, fill_value: ArrayLike = None, **options: Unpack[Options]) -> Tensor:
        """`x[index]`. With a `fill_value`, or `mode="fill"`, an index out of range reads that."""
        mode = _mode("at.get", options) or (None if fill_value is None else "fill")
        return _read(Selection("at.get", self._x, self._index, mode), fill_value)

    def set(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` with `values` at the index. Where an element is named twice, the last value wins."""
        return self._update("at.set", gather.scatter_set, None, values, options)

    def add(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` with `values` added at the index, once for each time that an element is named."""
        return self._update("at.add", gather.scatter_add, scalar.add, values, options)

    def subtract(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` with `values` taken away at the index, once for each time that an element is named."""
        values = -in_dtype_of("at.subtract", self._x, values, truncating=False)
        return self._update("at.subtract", gather.scatter_add, scalar.add, values, options)

    def multiply(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` multiplied by `values` at the index, once for each time that an element is named."""
        return self._update("at.multiply", gather.scatter_multiply, scalar.multiply, values, options)

    def divide(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` divided by `values` at the index, once for each time that an element is named."""
        x = inexact(self._x)
        return x / self._factors("at.divide", x, values, options)

    def power(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` to the power of `values` at the index, once for each time that an element is named."""
        return self._x ** self._factors("at.power", self._x, values, options)

    def min(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` lowered to `values` at the index. Ties share the derivative equally."""
        return self._update("at.min", gather.scatter_min, scalar.minimum, values, options)

    def max(self, values: ArrayLike, /, **options: Unpack[Options]) -> Tensor:
        """`x` raised to `values` at the index. Ties share the derivative equally."""
        return self._update("at.max", gather.scatter_max, scalar.maximum, values, options)

    def _factors(self, name: str, x: Tensor, values: ArrayLike, options: Options) -> Tensor:
        """For each element of `x`, the product of the values that name it."""
        ones = At(ones_like(x), self._index)
        return ones._update(name, gather.scatter_multiply, scalar.multiply, values, options)

    def _update(
        self,
        name: str,
        scatter: gather.Scatter,
        merge: Elementwise | None,
        values: ArrayLike,
        options: Options,
    ) -> Tensor:
        update = _updated_by_tensors if _has_tensor(self._index) else _updated
        return update(self._x, self._index, name, scatter, merge, values, options)


def _updated(
    x: Tensor,
    index: Any,
    name: str,
    scatter: gather.Scatter,
    merge: Elementwise | None,
    values: ArrayLike,
    options: Options,
) -> Tensor:
    selection = Selection(name, x, index, _mode(name, options))
    unique = options.get("unique_indices", False) and selection.mode == "raise"
    with following([x, values, *(pick.indices for pick in selection.picks)]):
        values = in_dtype_of(name, x, values, truncating=merge is None)
        if not selection.picks:
            values = _fitted(name, values, selection.shape)
            part = merge(selection.view(), values) if merge else views.broadcasted(values, selection.shape)
        elif _is_constant_under_mask(selection, values):
            part = _masked(selection, merge, values)
        else:
            part = _scattered(selection, scatter, merge, values, bool(unique))
        part = views.reshaped(part, [selection.shape[axis] for axis in selection.order])
        part = views.transposed(part, [selection.order.index(axis) for axis in range(part.ndim)])
        part = views.reshaped(part, selection.counts)
        done = selection.whole and (merge or selection.picks)  # `part` came from `x`, and is all of it
        return part if done else update_slice(x, part, **selection.window)


_updated_by_tensors = fusing(on_cpu=False)(_updated)


def in_dtype_of(name: str, x: Tensor, values: ArrayLike, *, truncating: bool) -> Tensor:
    """`values` to be written into `x`. Only when `truncating` may floats become integers."""
    values = values if is_number(values) else operand(values)
    common = common_dtype([x, values])
    if common is x.dtype:
        return promote(name, x, values)[1]
    if not np.can_cast(
        common, x.dtype, "unsafe" if truncating and not dt.is_complex(common) else "same_kind"
    ):
        raise DTypeError(
            f"{name}: {operand(values).dtype} values do not fit in {x.spec}; convert one of them with astype"
        )
    return convert(operand(values), x.dtype)


def _fitted(name: str, values: Tensor, shape: Shape) -> Tensor:
    """`values`, which must broadcast to `shape`, less the leading axes of size 1 that NumPy allows."""
    extra = max(values.ndim - len(shape), 0)
    if any(size not in (1, wanted) for size, wanted in zip(values.shape[::-1], shape[::-1] + (1,) * extra)):
        raise ShapeError(f"{name}: values {values.spec} do not broadcast to the indexed shape {shape}")
    return views.reshaped(values, values.shape[extra:])


def _is_constant_under_mask(selection: Selection, values: Tensor) -> bool:
    if len(selection.picks) > 1 or not dt.is_bool(selection.picks[0].indices.dtype):
        return False
    return values.ndim <= len(selection.after) or values.shape[-len(selection.after) - 1] == 1


def _masked(selection: Selection, merge: Elementwise | None, values: Tensor) -> Tensor:
    """An update that need not count the true elements of its mask, so it can be staged."""
    values, view = _fitted(selection.name, values, (*selection.before, 1, *selection.after)), selection.view()
    mask = as_tensor(selection.picks[0].indices)
    mask = views.reshaped(mask, (mask.size, *(1,) * len(selection.after)))
    return scalar.where(mask, merge(view, values) if merge else values, view)


def _scattered(
    selection: Selection, scatter: gather.Scatter, merge: Elementwise | None, values: Tensor, unique: bool
) -> Tensor:
    (flat, checks, distinct), table = selection.flat_index(), selection.table()
    shape = (*selection.before, *flat.shape, *selection.after)
    values = _fitted(selection.name, values, shape)
    length, skips = table.shape[1], selection.mode == "skip" and bool(checks)
    # Guarding the values copies them. Where they outnumber the table, the sum that they spoil is guarded.
    guards_sum = (
        merge is scalar.add and dt.is_inexact(values.dtype) and values.size > table.size and not skips
    )
    for check in checks:
        if skips:  # into a spare row
            flat = scalar.where.lifted(check.bad, length, flat)
        else:  # the gradient in `x` reads the index and not the values, and must fail as well
            flat = check.apply(flat)
            values = values if guards_sum else check.apply(values, len(selection.after))
    table = concatenate(table, span(table, 1, 0, 1), axis=1) if skips else table
    updates = views.reshaped(views.broadcasted(values, shape), (table.shape[0], flat.size, table.shape[2]))
    index, unique = views.reshaped(flat, (1, flat.size, 1)), unique or distinct
    if unique and merge and merge is not scalar.add:  # then the derivative too touches only these elements
        scatter, updates = (
            gather.scatter_set,
            merge(gather.gather(table, index, axis=1, unique=True), updates),
        )
    result = span(scatter(index, table, updates, axis=1, unique=unique), 1, 0, length)
    for check in checks if guards_sum else ():
        result = check.overall(coordinate(result.shape, 1) == 0).apply(result)  # where a bad index writes
    return result


def flat_or_along(name: str, x: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """`x` and `axis` counted from the front; if `axis` is None, the flattened `x` and 0."""
    x = operand(x)
    return (views.reshaped(x, (x.size,)), 0) if axis is None else (x, as_axis(name, axis, x.ndim))


@fusing(on_cpu=False)
def take(
    x: ArrayLike,
    /,
    indices: ArrayLike,
    axis: int | None = None,
    *,
    mode: Literal["raise", "wrap", "clip", "fill"] = "raise",
    fill_value: ArrayLike = None,
) -> Tensor:
    """The elements at `indices` along `axis`; by default, of the flattened `x`.

    An index out of range raises, unless `mode` wraps it around or clips it to the nearer end, or
    there is a `fill_value` for it to read.
    """
    x, axis = flat_or_along("take", beside(x, indices), axis)
    index, size = as_indices("take", x, indices), x.shape[axis]
    if mode not in ("raise", "wrap", "clip", "fill"):
        raise ArgumentError(f"take: mode must be 'raise', 'wrap', 'clip' or 'fill'; got {mode!r}")
    with following([x, index]):
        if dt.is_bool(index.dtype) or mode != "raise":
            index = convert(as_tensor(index), dt.int64)
        if mode == "wrap" and size:
            index = index % size
        elif mode == "clip":
            first, last = views.literal(0, dt.int64), views.literal(size - 1, dt.int64)
            index = scalar.minimum(scalar.maximum(as_tensor(index), first), last)
        along = (*[slice(None)] * axis, index if isinstance(index, Tensor) else indices)
        fills = mode == "fill" or fill_value is not None
        return _read(Selection("take", x, along, "fill" if fills else None), fill_value)


@fusing(on_cpu=False)
def take_along_axis(
    x: ArrayLike,
    /,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Tensor:
    """From each line of `x` along `axis`, the elements that the same line of `indices` names.

    `mode` and `fill_value` are as in `x.at[index].get`.
    """
    name = "take_along_axis"
    mode = as_mode(name, mode or (None if fill_value is None else "fill"))
    x, axis = flat_or_along(name, beside(x, indices), axis)
    given, size = as_indices(name, x, indices), x.shape[axis]
    if dt.is_bool(given.dtype):
        raise IndexingError(f"{name}: indices must be integers; got a mask. Use x[mask]")
    if given.ndim != x.ndim or any(
        a != axis and m != n and 1 not in (m, n) for a, (m, n) in enumerate(zip(x.shape, given.shape))
    ):
        raise ShapeError(
            f"{name}: indices need the rank of {x.spec} and must broadcast against it off axis {axis}; "
            f"got shape {given.shape}"
        )
    with following([x, given]):
        given = given if mode == "raise" else as_tensor(given)
        index, checks = counted_from_front(given, size, out_of_range(name, axis, size))
        result = gather.gather(x, index, axis=axis, unique=False)
    if not checks or mode == "clip":  # `gather` clamps
        return result
    return (
        checks[0].apply(result)
        if mode == "raise"
        else scalar.where(checks[0].bad, _fill(name, x, fill_value), result)
    )
