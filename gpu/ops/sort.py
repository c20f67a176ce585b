"""Sorting and searching on CUDA, along the last axis."""

from __future__ import annotations

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.ops import radix

SOURCE = cuda_source(__file__, "keys.cuh", "sort.cu")
_THREADS, _TILE = 256, 2048  # as in the source


def _widths(x: Spec, axis: int) -> tuple[int, int]:
    """The bytes of a key and of a position."""
    return max(x.dtype.itemsize, 4), 4 if x.shape[axis] <= 2**32 else 8


@catalogue.entry("core.argsort", samples=[(Spec((9, 5), "int8"), 1), (Spec((5000,), "float64"), 0)])
def sort_launches(x: Spec, axis: int) -> list[Launch]:
    """The launch that sorts tiles, and, if a row has several, the one that merges runs."""
    length, types = x.shape[axis], ", ".join(ctype(f"u{width}") for width in _widths(x, axis))
    rows, pieces, shift = x.size // length, -(-length // _TILE), (min(length, _TILE) - 1).bit_length()
    blocks = -(-rows // (_TILE >> shift)) * pieces
    tiles = Launch(
        SOURCE,
        f"sort_tiles<{ctype(x.dtype)}, {types}>",
        blocks,
        _THREADS,
        (*[...] * 4, rows, length, shift, pieces),
    )
    merge = Launch(SOURCE, f"merge_runs<{types}>", blocks, _THREADS, (*[...] * 6, length, pieces))
    return [tiles, merge] if pieces > 1 else [tiles]


def plan_argsort(engine: CudaEngine, x: Spec, *, axis: int) -> Step:
    if radix.pays(x, axis):
        return radix.plan(engine, x, axis, places=True)
    sort_tiles, *merge = map(engine.bind, sort_launches(x, axis))
    passes = ((x.shape[axis] - 1) // _TILE).bit_length()
    offsets, total = scratch_layout(*[x.size * width for width in _widths(x, axis)] * min(passes, 2))

    def run(source: int, result: int, scratch: int) -> None:
        buffers = [scratch + offset for offset in offsets] + [0] * (4 - len(offsets))
        sort_tiles(source, *buffers[:2], 0 if passes else result)
        for done in range(passes):
            merge[0](*buffers, result if done + 1 == passes else 0, _TILE << done)
            buffers = buffers[2:] + buffers[:2]

    return Step(run, "merge sort", total, launches=passes + 1, concurrent=True)


def plan_sort(engine: CudaEngine, x: Spec, *, axis: int) -> Step:
    return radix.plan(engine, x, axis, places=False)


@catalogue.entry(
    "core.searchsorted", samples=[(Spec((9,), t), Spec((4,), t), True) for t in ("bool", "float32")]
)
def search_launch(table: Spec, values: Spec, right: bool) -> Launch:
    """A binary search for each value."""
    args = (..., ..., ..., values.size, values.shape[-1], table.shape[-1], right)
    return Launch(SOURCE, f"search<{ctype(table.dtype)}>", min(-(-values.size // 256), 1 << 16), 256, args)


def plan_search(engine: CudaEngine, table: Spec, values: Spec, *, right: bool) -> Step:
    return engine.kernel_step(search_launch(table, values, right), "searchsorted")
