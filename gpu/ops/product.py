"""The product of floats along an axis on CUDA."""

from __future__ import annotations

import math

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.kernels.launch import ceil_div
from pullback.ops.cumulative import widened

SOURCE = cuda_source(__file__, "monoids.cuh", "product.cu")
_THREADS = 256
_FACTORS, _LATER_FACTORS = 64, 32  # of each thread. Later launches are small, and bound by latency
_PRODUCT_BYTES = 32  # at most


def _lengths(length: int, factors: int = _FACTORS) -> list[int]:
    """How many factors of a line are left before each launch, and after the last."""
    return [length, *(_lengths(ceil_div(length, factors), _LATER_FACTORS) if length > _FACTORS else [1])]


@catalogue.entry("core.product", samples=[(Spec((3, 9999), "float32"), 1), (Spec((99, 2), "complex128"), 0)])
def product_launches(x: Spec, axis: int) -> list[Launch]:
    """Each leaves fewer partial products."""
    lengths, inner, wide = _lengths(x.shape[axis]), math.prod(x.shape[axis + 1 :]), ctype(widened(x.dtype))
    kinds, launches = [ctype(x.dtype), *[f"Product<{wide}>"] * (len(lengths) - 2), ctype(x.dtype)], []
    for length, groups, given, left in zip(lengths, lengths[1:], kinds, kinds[1:]):
        threads = x.size // x.shape[axis] * groups
        args = ..., ..., threads, length * inner, groups * inner
        launches.append(
            Launch(SOURCE, f"multiply<{wide}, {given}, {left}>", ceil_div(threads, _THREADS), _THREADS, args)
        )
    return launches


def plan(engine: CudaEngine, x: Spec, *, axis: int) -> Step:
    launches, lines = list(map(engine.bind, product_launches(x, axis))), x.size // x.shape[axis]
    offsets, total = scratch_layout(
        *(lines * groups * _PRODUCT_BYTES for groups in _lengths(x.shape[axis])[1:-1])
    )

    def run(source: int, result: int, scratch: int) -> None:
        places = [source, *(scratch + offset for offset in offsets), result]
        for launch, given, left in zip(launches, places, places[1:]):
            launch(given, left)

    return Step(run, "product", total, launches=len(launches), concurrent=True)
