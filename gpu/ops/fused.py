"""A fused region as a step: one generated kernel, and a second if blocks leave partial sums."""

from __future__ import annotations

import math
from typing import Any

from pullback.compiler.region import Region, Space
from pullback.core.spec import Spec
from pullback.gpu.emit import emit
from pullback.gpu.engine import CudaEngine
from pullback.gpu.step import Step, scratch_layout


def plan(
    engine: CudaEngine, *operands: Spec, region: Region, space: Space, results: tuple[Spec, ...]
) -> Step:
    kernels = emit(region, space, [spec.size for spec in (*operands, *results)], engine.multiprocessors)
    names = [
        node.detail[0] if node.kind == "map" else f"row {node.detail}"
        for node in region.nodes
        if node.kind in ("map", "reduce")
    ]
    names += [f"{sink.kind} {sink.reducer}" for sink in region.sinks if sink.reducer]
    shape = f"{math.prod(space.rows)}x{math.prod(space.columns)}"
    label = f"fused {shape}: {', '.join(dict.fromkeys(names)) or 'copy'}"
    if kernels.second is None:
        return engine.kernel_step(kernels.first, label)

    first, second = engine.bind(kernels.first), engine.bind(kernels.second)
    offsets, scratch = scratch_layout(*(p.rows * p.columns * p.dtype.itemsize for p in kernels.partials))
    buffers = [p.buffer for p in kernels.partials]

    def run(*addresses: Any) -> None:
        partials = [addresses[-1] + offset for offset in offsets]
        first(*addresses[:-1], *partials)
        second(
            *[
                address
                for buffer, partial in zip(buffers, partials)
                for address in (addresses[buffer], partial)
            ]
        )

    return Step(run, label, scratch, launches=2, concurrent=True)
