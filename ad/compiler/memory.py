"""Places a program's temporary buffers in one arena, reusing the space of those that are dead."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Placing a buffer with care costs time in proportion to those already placed, so only the largest get it.
_PLACED_WITH_CARE = 512


class Lifetime(NamedTuple):
    """A buffer that is in use from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def plan_arena(buffers: Sequence[Lifetime], alignment: int = 256) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. Buffers that are in use together never overlap."""
    sizes = [-(-buffer.nbytes // alignment) * alignment for buffer in buffers]
    by_size = sorted(range(len(buffers)), key=lambda index: -sizes[index])
    offsets = [0] * len(buffers)
    end = 0

    # Largest first, each in the lowest gap among the buffers that it meets.
    placed: list[tuple[int, int, int, int]] = []
    for index in by_size[:_PLACED_WITH_CARE]:
        _, first, last = buffers[index]
        offset = 0
        for start, stop, _, _ in sorted(p for p in placed if p[2] <= last and first <= p[3]):
            if offset + sizes[index] <= start:
                break
            offset = max(offset, stop)
        offsets[index] = offset
        placed.append((offset, offset + sizes[index], first, last))
        end = max(end, offset + sizes[index])

    # The rest in order of birth, each in the place of a dead buffer of its size class.
    places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # heaps of (last use, offset)
    for index in sorted(by_size[_PLACED_WITH_CARE:], key=lambda index: buffers[index].first):
        _, first, last = buffers[index]
        size = _size_class(sizes[index], alignment)
        if places[size] and places[size][0][0] < first:
            offsets[index] = heapq.heappop(places[size])[1]
        else:
            offsets[index], end = end, end + size
        heapq.heappush(places[size], (last, offsets[index]))
    return offsets, end


def _size_class(size: int, alignment: int) -> int:
    """`size` rounded up by at most a quarter, so that buffers of nearly one size share places."""
    step = max(alignment, 1 << max(size.bit_length() - 3, 0))
    return -(-size // step) * step
