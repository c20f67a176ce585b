"""The radix sort of long rows on CUDA."""

from __future__ import annotations

from typing import NamedTuple

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.kernels.launch import ceil_div

SOURCE = cuda_source(__file__, "keys.cuh", "radix.cu")
_DIGITS, _PROGRESS_BYTES = 256, 36  # as in the source
_MAX_LENGTH = 1 << 29  # a tile's report keeps two bits for its state
_MIN_LENGTH, _MIN_SIZE = 1 << 14, 1 << 17  # below either, merging takes no longer
_COUNTING_BLOCKS, _MIN_CHUNK = 1024, 2048
_FULL_TILES = 1 << 22  # elements; fewer would leave multiprocessors idle, and get tiles of half the size


class Tile(NamedTuple):
    threads: int
    items: int  # of each thread


# By the bytes of a value and whether its place moves too: what fits 80 registers and 64 KiB of a block.
TILES = {
    (4, False): Tile(384, 23),
    (4, True): Tile(384, 18),
    (8, False): Tile(384, 18),
    (8, True): Tile(384, 10),
}


def pays(x: Spec, axis: int) -> bool:
    """Whether the radix sort takes these rows, and is faster on them than the merge sort."""
    return _MIN_LENGTH <= x.shape[axis] <= _MAX_LENGTH and x.size >= _MIN_SIZE


@catalogue.entry(
    "core.radix_sort", samples=[(Spec((3, 99999), "int8"), 1, True), (Spec((1 << 24,), "float64"), 0, False)]
)
def radix_launches(x: Spec, axis: int, places: bool) -> tuple[Launch, Launch]:
    """The launch that counts digits, and the one that sorts by a byte."""
    length, kind, width = x.shape[axis], ctype(x.dtype), x.dtype.itemsize
    rows, chunk = x.size // length, max(ceil_div(x.size, _COUNTING_BLOCKS * _MIN_CHUNK), 1) * _MIN_CHUNK
    chunks = ceil_div(length, chunk)
    count = Launch(
        SOURCE, f"count_digits<{kind}>", rows * chunks, _DIGITS, (*[...] * 3, length, chunk, chunks)
    )
    threads, items = TILES[max(width, 4), places]
    items //= 1 if x.size >= _FULL_TILES else 2
    tiles, name = (
        ceil_div(length, threads * items),
        f"sweep<{kind}, {str(places).lower()}, {threads}, {items}>",
    )
    shared = threads * items * (width + 4 * places)
    return count, Launch(SOURCE, name, rows * tiles, threads, (*[...] * 10, length, tiles), shared)


def plan(engine: CudaEngine, x: Spec, axis: int, *, places: bool) -> Step:
    """Gives the sorted values or, with `places`, where each came from."""
    launches, width = radix_launches(x, axis, places), x.dtype.itemsize
    count, sweep = map(engine.bind, launches)
    rows, (blocks, *_) = x.size // x.shape[axis], launches[1].dimensions()
    counters = _PROGRESS_BYTES, 4 * _DIGITS * width * rows, 4 * _DIGITS * width * blocks
    halves = (x.nbytes, x.nbytes, 4 * x.size, 4 * x.size) if places else (x.nbytes,)
    offsets, total = scratch_layout(*counters, *halves)

    def run(source: int, result: int, scratch: int) -> None:
        progress, totals, reports, *spare = (scratch + offset for offset in offsets)
        buffers = (*spare, result) if places else (result, *spare, 0, 0, 0)
        engine.fill(scratch, 0, offsets[len(counters)])
        count(source, totals, progress)
        for byte in range(width):
            sweep(source, *buffers, totals, progress, reports, byte)

    return Step(run, "radix sort", total, launches=width + 2, concurrent=True)
