"""CUDA C++ for a fused region. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.region import Region, Space
from pullback.gpu.emit.kernel import KernelWriter
from pullback.gpu.emit.sums import Partials, second_kernel
from pullback.gpu.emit.tiling import choose
from pullback.gpu.kernels.launch import Launch


class Kernels(NamedTuple):
    """`first` takes every buffer and then each of `partials`; `second` takes their pairs of addresses."""

    first: Launch
    partials: list[Partials]
    second: Launch | None


def emit(region: Region, space: Space, sizes: Sequence[int], multiprocessors: int) -> Kernels:
    """The launches that compute a region whose buffers have `sizes` elements."""
    writer = KernelWriter(region, space, choose(region, space, multiprocessors), sizes)
    first, partials = writer.launch(), writer.partials
    return Kernels(first, partials, second_kernel(partials, region.buffers) if partials else None)
