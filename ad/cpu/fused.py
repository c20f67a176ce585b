"""The `fused` op on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.compiler.region import Region, Space
from pullback.core.dtypes import Array, int64
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned
from pullback.cpu.emit import partial_results, plan_passes, write_combining, write_kernel
from pullback.cpu.nest import plan_loops
from pullback.cpu.segment import Segment
from pullback.cpu.threads import thread_count


def routine(*operands: Spec, region: Region, space: Space, results: Sequence[Spec]) -> Routine:
    nest, extents, dimensions = plan_loops(region, space)
    offsets, sizes = (access.offset for access in space.accesses), (x.size for x in (*operands, *results))
    table = np.array([*extents, *offsets, *sizes, *dimensions], int64)
    tasks, sets = extents.outer_blocks * extents.blocks, len(partial_results(region))
    by_column = any(sink.kind == "columns" for sink in region.sinks)
    part = aligned(8 * max(tasks, by_column * extents.outer_blocks * extents.inner * extents.padded))
    row = aligned(8 * extents.inner * (nest.lanes if nest.across else extents.padded))
    kept = len(plan_passes(region, nest).kept) * (thread_count() if tasks > 1 else 1)

    def emit(code: Assembler, *addresses: Address) -> None:
        *buffers, scratch = addresses
        head = code.constant(table), Address(1), scratch, part, scratch + sets * part, row
        code.launch(write_kernel, (region, nest), tasks, *head, *buffers, *map(code.failure, space.failures))
        if sets:
            code.launch(write_combining, (region, nest), extents.blocks if by_column else 1, *head, *buffers)

    names = dict.fromkeys(node.detail[0] for node in region.nodes if node.kind == "map")
    names |= dict.fromkeys(node.detail for node in region.nodes if node.kind == "reduce")
    names |= dict.fromkeys(sink.reducer for sink in region.sinks if sink.reducer)
    return Routine(f"kernel {' '.join(names) or 'copy'}", emit, sets * part + kept * row)


def plan(*operands: Spec, **params: Any) -> Callable[..., Sequence[Array]]:
    return Segment(routine(*operands, **params), len(operands), params["results"]).run
