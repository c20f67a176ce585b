"""Sorting and searching. The order is ascending, with NaN last and the two zeros equal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.assemble import along_axis, coordinate
from pullback.ops.cumulative import cumulative_sum
from pullback.ops.gather import gather
from pullback.ops.reduce import Reduction, dropped, reduce_max, reduce_min

CPU, CUDA = BackendKind.CPU, BackendKind.CUDA

argsort = along_axis("argsort", dt.ORDERED)  # (x, axis), stable
argsort.def_infer(lambda x, *, axis: x.with_dtype(dt.int64))


@core.implement(argsort, CPU)
def _argsort_plan(x: Spec, *, axis: int) -> Rule:
    return lambda a: a.argsort(axis, "stable")


@core.decompose(argsort, CUDA)
def _along_rows(x: Tensor, *, axis: int) -> Any:
    if math.prod(x.shape[axis + 1 :]) == 1:
        return NotImplemented
    swap = [*range(axis), x.ndim - 1, *range(axis + 1, x.ndim - 1), axis]
    return views.transposed(argsort(views.transposed(x, swap), axis=x.ndim - 1), swap)


def _permuted(values: Tensor, keys: Tensor, axis: int) -> Tensor:
    return gather(values, argsort(keys, axis=axis), axis=axis, unique=True)


sort = along_axis("sort", dt.ORDERED)  # (x, axis), stable
sort.def_infer(lambda x, *, axis: x)
sort.def_jvp(lambda t, y, x, *, axis: _permuted(t[0], x, axis))
core.decompose(sort, CUDA, lambda x, *, axis: _permuted(x, x, axis))


@core.implement(sort, CPU)
def _sort_plan(x: Spec, *, axis: int) -> Rule:
    def run(a: dt.Array) -> dt.Array:
        # The unstable sort is vectorised and far faster. Only zeros can tell, so put them back in order.
        a = a.swapaxes(axis, -1)
        out = np.sort(a)
        if x.dtype.kind == "f" and not a.all():
            out[out == 0] = a[a == 0]
        return out.swapaxes(axis, -1)

    return run


def _first_extreme(name: str, reduction: Reduction) -> Primitive:
    op = along_axis(name, dt.ORDERED)  # (x, axis)
    op.def_infer(lambda x, *, axis: Spec(dropped(x.shape, (axis,)), dt.int64))
    core.implement(op, CPU, lambda x, *, axis: lambda a: getattr(a, name)(axis))

    @core.decompose(op, CUDA)
    def fused(x: Tensor, *, axis: int) -> Tensor:
        best = (x == reduction(x, axes=(axis,), keepdims=True)) | (x != x)
        positions = scalar.where(best, coordinate(x.shape, axis), views.literal(x.shape[axis], dt.int64))
        return reduce_min(positions, axes=(axis,), keepdims=False)

    return op


argmax = _first_extreme("argmax", reduce_max)
argmin = _first_extreme("argmin", reduce_min)

# (table, values, right): how many of each sorted row of `table` come before each of that row of `values`.
searchsorted = core.add(Primitive("searchsorted", dtypes=dt.ORDERED))
searchsorted.def_infer(lambda table, values, *, right: values.with_dtype(dt.int64))


@searchsorted.def_batch
def _search_batch(batched: Sequence[bool], table: Tensor, values: Tensor, *, right: bool) -> Tensor:
    if batched[0] or table.ndim > 1:
        return searchsorted(*views.batch_all(batched, (table, values)), right=right)
    return views.reshaped(
        searchsorted(table, views.reshaped(values, (values.size,)), right=right), values.shape
    )


@core.implement(searchsorted, CPU)
def _search_plan(table: Spec, values: Spec, *, right: bool) -> Rule:
    def run(rows: dt.Array, wanted: dt.Array) -> dt.Array:
        out = np.empty(values.shape, dt.int64)
        for i in np.ndindex(table.shape[:-1]):
            out[i] = rows[i].searchsorted(wanted[i], "right" if right else "left")
        return out

    return run


# (mask, count): the positions of the true elements of a vector, which has `count` of them.
true_positions = core.add(Primitive("true_positions", dtypes=dt.BOOL))
true_positions.def_infer(lambda mask, *, count: Spec((count,), dt.int64))
core.implement(true_positions, CPU, lambda mask, *, count: np.flatnonzero)


@true_positions.def_decomposition
def _counted(mask: Tensor, *, count: int) -> Tensor:
    dtype = dt.int32 if mask.size < 2**31 else dt.int64
    seen = cumulative_sum(mask.astype(dtype), axis=0, reverse=False)
    return searchsorted(seen, views.iota(size=count).astype(dtype), right=True)
