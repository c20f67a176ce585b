"""Ops in terms of those that CUDA has kernels for. NotImplemented leaves a signature to the op's plan."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from pullback.core import dtypes as dt
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.gpu.ops import radix
from pullback.ops import scalar, views
from pullback.ops.assemble import coordinate
from pullback.ops.cumulative import widened
from pullback.ops.gather import (
    SHORT_SUM,
    Scatter,
    gather,
    is_sparse,
    last_writers,
    may_drift,
    scatter_add,
    scatter_max,
    widened_scatter,
)
from pullback.ops.order import argsort
from pullback.ops.reduce import dropped, kept, ordered_product, reduce_max
from pullback.ops.running import by_pairs, whole_product
from pullback.ops.sort import first_maximum, first_minimum, sort, sort_by_gather

_LONG_ROW = 64  # elements, beside which the sort of a row's index costs little
_FEW_FACTORS = 8  # which are multiplied in ops that fuse
_LAST = 2**32 - 1  # position that fits half an integer
SMALL_TABLE = 48 << 10  # bytes of sums, which every device gives a block
_CROWD = 16  # updates for each place; with fewer, the tables of the blocks cost more than they save


def is_crowded(op: Scatter, x: Spec, updates: Spec, unique: bool) -> bool:
    """Whether so many updates meet in so small a table that it pays to add them in shared memory."""
    fits = x.dtype.itemsize >= 4 and x.with_dtype(widened(x.dtype)).nbytes <= SMALL_TABLE
    return op is scatter_add and not unique and fits and updates.size >= max(_CROWD * x.size, SHORT_SUM)


def sums_rows(index: Spec, x: Spec, updates: Spec, axis: int, unique: bool) -> bool:
    """Whether a `scatter_add` that may drift moves long rows whole, which are summed as they are."""
    long_rows = index.size == index.shape[axis] and math.prod(x.shape[axis + 1 :]) >= _LONG_ROW
    return long_rows and may_drift(scatter_add, x, updates, axis, unique)


def for_atomics(op: Scatter, index: Tensor, x: Tensor, updates: Tensor, *, axis: int, unique: bool) -> Any:
    """A scatter in a dtype that has atomics, and in which its sums do not drift."""
    if is_crowded(op, x.spec, updates.spec, unique):
        return NotImplemented
    if may_drift(op, x.spec, updates.spec, axis, unique):
        if is_sparse(x.spec, updates.spec) or sums_rows(index.spec, x.spec, updates.spec, axis, unique):
            return NotImplemented
        return widened_scatter(op, widened(x.dtype), index, x, updates, axis)
    if unique or x.dtype.itemsize >= 4:
        return NotImplemented
    merge = scatter_max if op is scatter_add and dt.is_bool(x.dtype) else op
    return widened_scatter(merge, dt.int32, index, x, updates, axis)


def set_in_order(index: Tensor, x: Tensor, updates: Tensor, *, axis: int, unique: bool) -> Any:
    """Threads that race to write would pick any winner, so each place reads its last writer."""
    if unique or index.shape[axis] < 2:
        return NotImplemented
    writers = last_writers(index, x.shape[axis], axis).astype(dt.int64)
    return scalar.where(writers < 0, x, gather(updates, writers, axis=axis, unique=False))


def _along_rows(op: Primitive, x: Tensor, *, axis: int) -> Any:
    if math.prod(x.shape[axis + 1 :]) == 1:
        return NotImplemented
    swap = [*range(axis), x.ndim - 1, *range(axis + 1, x.ndim - 1), axis]
    return views.transposed(op(views.transposed(x, swap), axis=x.ndim - 1), swap)


argsort_along_rows = partial(_along_rows, argsort)


def sort_along_rows(x: Tensor, *, axis: int) -> Any:
    """The radix sort moves values. The merge sort gives only their places."""
    return _along_rows(sort, x, axis=axis) if radix.pays(x.spec, axis) else sort_by_gather(x, axis=axis)


def _first_extreme(largest: bool, x: Tensor, *, axis: int) -> Tensor:
    """A narrow value and its position fit one integer, so one reduction finds both, in one pass."""
    if x.dtype.itemsize > 4 or x.shape[axis] > _LAST:
        return (first_maximum if largest else first_minimum)(x, axis=axis)
    key = x.astype(dt.int64) - 2**31 * (x.dtype is dt.uint32)
    if dt.is_float(x.dtype):
        size = scalar.bitcast(abs(x), dtype=dt.int32)
        key = scalar.where(x < 0, -size, size).astype(dt.int64)
    key = scalar.where.lifted(x != x, 2**31 - 1, key if largest else ~key)
    best = reduce_max(key * (_LAST + 1) + (_LAST - coordinate(x.shape, axis)), axes=(axis,), keepdims=False)
    return ~best & _LAST


first_largest, first_smallest = partial(_first_extreme, True), partial(_first_extreme, False)


def product(x: Tensor, *, axes: Shape, keepdims: bool) -> Any:
    if not dt.is_inexact(x.dtype):
        return NotImplemented
    if (count := math.prod(x.shape[axis] for axis in axes)) <= _FEW_FACTORS:
        return ordered_product(x, axes=axes, keepdims=keepdims)
    before = [axis for axis in range(axes[-1]) if axis not in axes]
    lines = views.transposed(x, (*before, *axes, *range(axes[-1] + 1, x.ndim)))
    lines = views.reshaped(
        lines, (math.prod(lines.shape[: len(before)]), count, math.prod(x.shape[axes[-1] + 1 :]))
    )
    return views.reshaped(whole_product(lines, axis=1), (kept if keepdims else dropped)(x.shape, axes))


def complex_by_pairs(x: Tensor, **params: Any) -> Any:
    return by_pairs(x, **params) if dt.is_complex(x.dtype) else NotImplemented
