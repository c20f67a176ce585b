"""The engine's own kernels, which deal in addresses and bytes."""

from collections.abc import Sequence

import numpy as np

from pullback.core.dtypes import Array
from pullback.errors import ArgumentError
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, cuda_source

SOURCE = cuda_source(__file__, "addresses.cu")
MAX_STAGED = 496  # their addresses must fit in the 4 KB of a kernel's parameters
_PIECE = 16 << 10


def stage_pieces(sizes: Sequence[int], places: Sequence[int]) -> Array:
    """The table of `Piece`s that copies buffers of these sizes to or from these places."""
    rows = [
        (buffer, offset, place + offset, min(_PIECE, size - offset))
        for buffer, (size, place) in enumerate(zip(sizes, places))
        for offset in range(0, size, _PIECE)
    ]
    return np.array(rows, np.int64)


@catalogue.entry("engine.stage", samples=[(2, 2, 0, True), (200, 400, 0, False)])
def stage_launch(buffers: int, pieces: int, table: int, inward: bool) -> Launch:
    """Copies many small buffers into a graph's arena, or out of it."""
    if buffers > MAX_STAGED:
        raise ArgumentError(f"stage: one launch copies at most {MAX_STAGED} buffers; got {buffers}")
    name = f"stage<{32 if buffers <= 32 else MAX_STAGED}>"
    return Launch(SOURCE, name, pieces, 256, (..., ..., table, inward))


@catalogue.entry("engine.pointer_array", samples=[(1000, 512)])
def pointer_array_launch(count: int, stride: int) -> Launch:
    """Writes the evenly spaced addresses that batched vendor calls take."""
    return Launch(SOURCE, "pointer_array", min(-(-count // 256), 1024), 256, (..., ..., count, stride))
