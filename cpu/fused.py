"""The `fused` op on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.compiler.region import Access, Region, Space
from pullback.core.dtypes import Array, int64
from pullback.core.spec import Spec, dense_strides
from pullback.cpu.assembler import Address, Argument, Assembler, Routine, aligned
from pullback.cpu.boxes import SHORT, best_copy
from pullback.cpu.emit import partial_results, row_passes, write_combining, write_kernel
from pullback.cpu.interpreter import Step
from pullback.cpu.nest import NEAR, Loops, plan_loops
from pullback.cpu.segment import Segment
from pullback.cpu.strided import MANY
from pullback.cpu.threads import thread_count
from pullback.cpu.transpose import transposing
from pullback.cpu.walks import Dimension

_FEW = 1024  # elements, which are gathered rather than transposed


class _Staging(NamedTuple):
    """A transposed access, whose elements the kernel finds or leaves in scratch memory, in its own order."""

    original: Access
    copy: Callable[[Assembler, Address, Address], None]
    start: int  # in scratch memory


def _table(loops: Loops, space: Space, sizes: Sequence[int]) -> Array:
    return np.array(
        [*loops.extents, *(access.offset for access in space.accesses), *sizes, *loops.table], int64
    )


def _combining(region: Region, space: Space, loops: Loops) -> Loops:
    """The loops that combine partial results. A kernel that runs down leaves a dense set for each block."""
    if not loops.nest.down:
        return loops
    along = plan_loops(region, space, may_run_down=False)
    length = along.extents.length
    extents = along.extents._replace(outer_blocks=loops.extents.blocks, block=length, blocks=1, padded=length)
    return along._replace(nest=along.nest._replace(short=False), extents=extents)


def _kernel(region: Region, space: Space, loops: Loops, sizes: Sequence[int]) -> Routine:
    (nest, extents, _, _), after = loops, _combining(region, space, loops)
    tasks, sets = extents.outer_blocks * extents.blocks, len(partial_results(region))
    by_column = any(sink.kind == "columns" for sink in region.sinks)
    columns = after.extents.outer_blocks * after.extents.inner * after.extents.padded + after.nest.lanes
    part = aligned(8 * max(tasks, by_column * columns))
    row = aligned(8 * extents.inner * (nest.lanes if nest.across else extents.padded))
    kept = len(row_passes(region, nest).kept) * (thread_count() if tasks > 1 else 1)

    def emit(code: Assembler, *addresses: Address) -> None:
        *buffers, scratch = addresses
        given: tuple[Argument, ...] = Address(1), scratch, part, scratch + sets * part, row, *buffers
        table, failures = code.constant(_table(loops, space, sizes)), map(code.failure, space.failures)
        code.launch(write_kernel, (region, nest), tasks, table, *given, *failures)
        if sets:
            table, blocks = (
                code.constant(_table(after, space, sizes)),
                after.extents.blocks if by_column else 1,
            )
            code.launch(write_combining, (region, after.nest), blocks, table, *given)

    return Routine(f"kernel {region.summary()}", emit, sets * part + kept * row)


def _as_transpose(region: Region, space: Space) -> Routine | None:
    """A region that only transposes needs no kernel of its own."""
    sink, *others = region.sinks
    loads = tuple(("load", (0, part)) for part in range(len(sink.nodes)))
    if others or sink.kind != "store" or len(set(region.buffers)) > 1 or len(region.nodes) != len(loads):
        return None
    if tuple((region.nodes[number].kind, region.nodes[number].detail) for number in sink.nodes) != loads:
        return None
    (source, target), itemsize = space.accesses, region.buffers[0].itemsize
    strides = zip(source.rows + source.columns, target.rows + target.columns)
    dimensions = list(map(Dimension, space.rows + space.columns, strides))
    short = any(d.size < SHORT and d.strides[1] == 1 for d in dimensions)
    boxed = short and math.prod(d.size for d in dimensions) >= MANY
    if copy := (best_copy if boxed else transposing)(dimensions, itemsize):
        offsets = source.offset * itemsize, target.offset * itemsize
        return Routine("kernel transpose", lambda code, x, y, _: copy(code, x + offsets[0], y + offsets[1]))
    return None


def _staged(region: Region, space: Space, operands: int, vector: int) -> tuple[Space, list[_Staging], int]:
    """The space with each transposed access moved to a new buffer, and the bytes that those take."""
    shape, accesses, nbytes = space.rows + space.columns, list(space.accesses), 0
    stagings: list[_Staging] = []
    for number, access in enumerate(space.accesses):
        strides = access.rows + access.columns
        if access.buffer < 0 or access.strays or not shape or abs(strides[vector]) < NEAR:
            continue
        moving = [dim for dim, stride in enumerate(strides) if stride and dim != vector] + [vector]
        dense = dict(zip(moving, dense_strides(tuple(shape[dim] for dim in moving))))
        order = 1 if access.buffer < operands else -1
        size, itemsize = math.prod(shape[dim] for dim in moving), region.buffers[access.buffer].itemsize
        copy = transposing(
            [Dimension(shape[dim], (strides[dim], dense[dim])[::order]) for dim in moving], itemsize
        )
        if copy and size >= _FEW:
            steps, split = tuple(dense.get(dim, 0) for dim in range(len(shape))), len(space.rows)
            accesses[number] = Access(len(region.buffers) + len(stagings), 0, steps[:split], steps[split:])
            stagings.append(_Staging(access, copy, nbytes))
            nbytes += aligned(size * itemsize)
    return space._replace(accesses=tuple(accesses)), stagings, nbytes


def routine(*operands: Spec, region: Region, space: Space, results: Sequence[Spec]) -> Routine:
    if transpose := _as_transpose(region, space):
        return transpose
    loops, sizes = plan_loops(region, space), [x.size for x in (*operands, *results)]
    if loops.vector is None:
        return _kernel(region, space, loops, sizes)
    space, stagings, nbytes = _staged(region, space, len(operands), loops.vector)
    if not stagings:
        return _kernel(region, space, loops, sizes)
    region = region._replace(
        buffers=region.buffers + tuple(region.buffers[s.original.buffer] for s in stagings)
    )
    kernel = _kernel(region, space, plan_loops(region, space), sizes + [0] * len(stagings))

    def emit(code: Assembler, *addresses: Address) -> None:
        *buffers, scratch = addresses

        def place(access: Access) -> Address:
            return buffers[access.buffer] + access.offset * region.buffers[access.buffer].itemsize

        for staging in stagings:
            if staging.original.buffer < len(operands):
                staging.copy(code, place(staging.original), scratch + staging.start)
        kernel.emit(code, *buffers, *(scratch + staging.start for staging in stagings), scratch + nbytes)
        for staging in stagings:
            if staging.original.buffer >= len(operands):
                staging.copy(code, scratch + staging.start, place(staging.original))

    return Routine(kernel.label, emit, nbytes + kernel.scratch)


def plan(*operands: Spec, **params: Any) -> Step:
    return Segment(routine(*operands, **params), len(operands), params["results"]).run
