"""Native code for the scatters: a copy of the tensor, unless it may be overwritten, and a loop of updates."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from pullback.core.dtypes import DType, int64, is_bool, is_complex, uint64
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.cpu import functions
from pullback.cpu.assembler import Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.numbers import elements, times
from pullback.cpu.segment import decomposed, traced
from pullback.cpu.threads import thread_count
from pullback.ops import gather, views
from pullback.ops.cumulative import widened
from pullback.ops.gather import Scatter

_MERGES: dict[Scatter, Callable[[Value, Value], Value]] = {
    gather.scatter_set: lambda _, new: new,
    gather.scatter_add: operator.add,
    gather.scatter_multiply: times,
    gather.scatter_min: functions.minimum,
    gather.scatter_max: functions.maximum,
}
_REAL_MERGES = _MERGES | {gather.scatter_multiply: operator.mul}
_WIDE = 32  # elements of a row, beside which it costs little that each task reads every index
_LOGICAL = {gather.scatter_add: gather.scatter_max, gather.scatter_multiply: gather.scatter_min}


class _Variant(NamedTuple):
    """What a kernel's code depends on."""

    dtype: DType
    op: Scatter
    widens: bool  # the totals, in scratch memory
    named: bool  # whether it moves the places that are named there and back itself
    lanes: int  # the neighbouring updates that share an index and a vector; 0 if none has a neighbour


def _write(b: Builder, given: Pointer, task: Value, _: Value, variant: _Variant) -> None:
    """Each task makes the updates that fall into its own rows, so all keep their order."""
    dtype, op, widens, named, lanes = variant
    index, updates, out = given[0].pointer(int64), elements(given[1], dtype), elements(given[2], dtype)
    before, count, after, size, rows, *steps = (given[i] for i in range(4, 12))
    after, merge = after if lanes else b.value(1), _MERGES[op] if is_complex(dtype) else _REAL_MERGES[op]

    def each_update() -> Iterator[tuple[Value, Value, int]]:
        """The place, the update's own, and the numbers at each."""
        with b.loop(0, before) as i, b.loop(0, count) as j:

            def place(k: Value | int) -> Value:
                chosen = index[i * steps[0] + j * steps[1] + k * steps[2]].intrinsic("smin", size - 1)
                return i * size + chosen.intrinsic("smax", 0)

            source = (i * count + j) * after
            if lanes <= 1:
                with b.loop(0, after, once=True) if lanes else nullcontext(0) as k:
                    yield place(k) * after + k, source + k, out.lanes
                return
            row, whole = place(0), after & -lanes
            with b.when((row - task * rows).view(uint64) < rows.view(uint64)):
                with b.loop(0, whole, lanes, once=True) as k:
                    yield row * after + k, source + k, lanes
                with b.loop(whole, after) as k:
                    yield row * after + k, source + k, 1

    # Sums that would drift run in scratch memory.
    totals = elements(given[3], widened(dtype)) if widens else out
    for place, _source, n in each_update() if named else ():
        (totals + place).store((out + place).load(n).astype(totals.dtype))
    for place, source, n in each_update():
        (totals + place).store(
            merge((totals + place).load(n), (updates + source).load(n).astype(totals.dtype))
        )
    for place, _source, n in each_update() if named else ():
        (out + place).store((totals + place).load(n).astype(out.dtype))


def _converting(source: Spec, target: Spec) -> Routine | None:
    return decomposed(lambda x: x.astype(target.dtype), source)


def scatter(op: Scatter, index: Spec, x: Spec, updates: Spec, *, axis: int, unique: bool) -> Routine | None:
    widens, wide = gather.may_drift(op, x, updates, axis, unique), x.with_dtype(widened(x.dtype))
    named = widens and gather.is_sparse(x, updates)
    sides = slice(axis), slice(axis + 1, None)
    (before, after), spans = ([math.prod(s.shape[side]) for side in sides] for s in (updates, index))
    if any(updates.shape[side] != x.shape[side] for side in sides):
        return decomposed(partial(gather.flat_scatter, op), index, x, updates, axis=axis)
    if spans[0] not in (1, before) or spans[1] not in (1, after):  # the loop takes all of a side, or none

        def with_full_index(i: Tensor, *rest: Tensor) -> list[Tensor]:
            return [op(views.broadcasted(i, updates.shape), *rest, axis=axis, unique=unique)]

        return traced(with_full_index, index, x, updates)

    count, merge = index.shape[axis], _LOGICAL.get(op, op) if is_bool(x.dtype) else op
    lanes = int(after > 1)
    if spans[1] == 1 and not is_complex(x.dtype) and after >= (width := vector_lanes(x.dtype)):
        lanes = width
    tasks = min(thread_count(), task_count(updates.size / 2)) if lanes > 1 and after >= _WIDE else 1
    sizes = before, count, after, x.shape[axis], -(-before * x.shape[axis] // tasks)
    steps = count * spans[1] * (spans[0] > 1), spans[1], int(spans[1] > 1)
    held = widens * aligned(wide.nbytes)
    there, back = (_converting(x, wide), _converting(wide, x)) if widens and not named else (None, None)

    def emit(code: Assembler, i: Address, old: Address, new: Address, out: Address, scratch: Address) -> None:
        if there:
            there.emit(code, old, scratch, scratch + held)
        else:
            code.copy(out, old, x.nbytes)
        variant = _Variant(x.dtype, merge, widens, named, lanes)
        code.launch(_write, (variant,), tasks, i, new, out, scratch, *sizes, *steps)
        if back:
            back.emit(code, scratch, out, scratch + held)

    nbytes = held + max(there.scratch, back.scratch) if there and back else held
    return Routine(f"kernel {op.name}", emit, nbytes, overwrites=1)
