"""The scatters on CUDA: a thread for each update, on the tensor itself or on a copy."""

from __future__ import annotations

from functools import partial

import numpy as np

from pullback.core.dtypes import Array
from pullback.core.spec import MAX_RANK, Spec, dense_strides
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops import rows
from pullback.gpu.ops.decompositions import SMALL_TABLE, is_crowded, sums_rows
from pullback.ops.cumulative import widened
from pullback.ops.gather import may_drift, scatter_add

SOURCE = cuda_source(__file__, "scatter.cu")
_RANKS = (4, 8, MAX_RANK)
_CROWD_THREADS, _CROWD_BLOCKS = 512, 512  # four blocks for each multiprocessor of a large device
_WIDE_MERGES = "Widen", "AddWide", "Narrow"


def _axes(index: Spec, x: Spec, updates: Spec, axis: int) -> list[list[int]]:
    """The size of each axis of the updates and its strides in `index` and `x`: merged, the fastest first."""
    merged: list[list[int]] = []
    strides = dense_strides(index.shape), dense_strides(x.shape)
    for a in reversed(range(x.ndim)):
        steps = [strides[0][a] * (index.shape[a] > 1), strides[1][a] * (x.shape[a] > 1 and a != axis)]
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1:]]:
            merged[-1][0] *= updates.shape[a]
        elif updates.shape[a] > 1:
            merged.append([updates.shape[a], *steps])
    return merged


def _targets(index: Spec, x: Spec, updates: Spec, axis: int) -> tuple[str, Array]:
    """The template arguments and the value of a `Targets`."""
    axes = _axes(index, x, updates, axis)
    rank = next(rank for rank in _RANKS if rank >= len(axes))
    table = np.zeros((rank + 1, 3), np.uint32 if max(x.size, updates.size) < 2**32 else np.int64)
    table[: len(axes)] = np.reshape(axes, (-1, 3))
    table[rank] = len(axes), x.shape[axis], dense_strides(x.shape)[axis]
    return f"{ctype(table.dtype)}, {rank}", table


def _sample(merge: str, dtype: str, size: int) -> tuple[object, ...]:
    return (
        merge,
        Spec((7, 1), "int64"),
        Spec((size, 3), dtype),
        Spec((7, 3), dtype),
        0,
        merge in ("Add", "Max"),
    )


@catalogue.entry(
    "core.scatter",
    samples=[
        _sample("Set", "bool", 5),
        _sample("Add", "complex64", 5),
        _sample("Max", "float64", 2**32),
        *(_sample(merge, "complex64", 5) for merge in _WIDE_MERGES),
    ],
)
def scatter_launch(merge: str, index: Spec, x: Spec, updates: Spec, axis: int, atomic: bool) -> Launch:
    """Merges the updates into a table that holds `x` already."""
    types, targets = _targets(index, x, updates, axis)
    name, args = (
        f"scatter<{merge}, {str(atomic).lower()}, {ctype(x.dtype)}, {types}>",
        (*[...] * 4, updates.size, targets),
    )
    return Launch(SOURCE, name, min(ceil_div(updates.size, 256), 1 << 16), 256, args)


def _plan(
    merge: str, engine: CudaEngine, index: Spec, x: Spec, updates: Spec, *, axis: int, unique: bool
) -> Step:
    # Where writes may collide, `scatter_set` has been rewritten so that they do not.
    atomic = not unique and merge != "Set"
    launch = engine.bind(scatter_launch(merge, index, x, updates, axis, atomic)) if updates.size else None

    def run(index_at: int, x_at: int, updates_at: int, result: int, scratch: int) -> None:
        engine.copy(result, x_at, x.nbytes)
        if launch:
            launch(index_at, updates_at, result, 0)

    return Step(run, f"scatter {merge.lower()}", launches=2, concurrent=True, overwrites=1)


plan_set, plan_min, plan_max = (partial(_plan, merge) for merge in ("Set", "Min", "Max"))


def _plan_wide(engine: CudaEngine, index: Spec, x: Spec, updates: Spec, axis: int) -> Step:
    """Sums in scratch memory of double precision, of which only the places that are named are touched."""
    launches = [engine.bind(scatter_launch(merge, index, x, updates, axis, False)) for merge in _WIDE_MERGES]

    def run(index_at: int, x_at: int, updates_at: int, result: int, scratch: int) -> None:
        engine.copy(result, x_at, x.nbytes)
        for launch in launches:
            launch(index_at, updates_at, result, scratch)

    scratch = x.with_dtype(widened(x.dtype)).nbytes
    return Step(run, "scatter add in double precision", scratch, launches=4, concurrent=True, overwrites=1)


@catalogue.entry(
    "core.add_crowded",
    samples=[(Spec((9999,), "int64"), Spec((5,), t), Spec((9999,), t), 0) for t in ("int64", "complex64")],
)
def crowded_launches(index: Spec, x: Spec, updates: Spec, axis: int) -> tuple[Launch, Launch]:
    """Sums the updates of each block in shared memory, and then adds those totals to `x`."""
    (types, targets), sums = _targets(index, x, updates, axis), x.with_dtype(widened(x.dtype))
    kinds, copies = (
        f"{ctype(x.dtype)}, {ctype(sums.dtype)}",
        min(1 << (SMALL_TABLE // sums.nbytes).bit_length() - 1, 32),
    )
    blocks = min(ceil_div(updates.size, 4 * max(x.size, _CROWD_THREADS)), _CROWD_BLOCKS)
    args = ..., ..., ..., updates.size, targets, x.size, copies
    return (
        Launch(SOURCE, f"add_crowded<{kinds}, {types}>", blocks, _CROWD_THREADS, args, copies * sums.nbytes),
        Launch(SOURCE, f"add_totals<{kinds}>", x.size, 32, (..., ..., ..., blocks)),
    )


def _plan_crowded(engine: CudaEngine, index: Spec, x: Spec, updates: Spec, axis: int) -> Step:
    launches = crowded_launches(index, x, updates, axis)
    add, finish = map(engine.bind, launches)

    def run(index_at: int, x_at: int, updates_at: int, result: int, scratch: int) -> None:
        add(index_at, updates_at, scratch)
        finish(x_at, scratch, result)

    scratch = launches[0].dimensions()[0] * x.with_dtype(widened(x.dtype)).nbytes
    return Step(run, "scatter add in shared memory", scratch, launches=2, concurrent=True, overwrites=1)


def plan_add(engine: CudaEngine, index: Spec, x: Spec, updates: Spec, *, axis: int, unique: bool) -> Step:
    if is_crowded(scatter_add, x, updates, unique) and not sums_rows(index, x, updates, axis, unique):
        return _plan_crowded(engine, index, x, updates, axis)
    if not may_drift(scatter_add, x, updates, axis, unique):
        return _plan("Add", engine, index, x, updates, axis=axis, unique=unique)
    if not sums_rows(index, x, updates, axis, unique):
        return _plan_wide(engine, index, x, updates, axis)
    return rows.plan(engine, index, x, axis)
