"""Copies whose inner axes are too short to loop over. A table lists the offsets in a box of several axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.core.dtypes import as_dtype, int32, int64
from pullback.cpu.assembler import Address, Assembler, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.transpose import transposing
from pullback.cpu.walks import Dimension, share, walk, walk_table

Copy = Callable[[Assembler, Address, Address], None]

SHORT = 8  # elements, which fill a vector or a side of a tile
_BOX = 1024  # elements, whose table leaves most of the first-level cache to them
_RUN = 32  # elements of a box that are neighbours in the source, and in the target
_UNROLLED = 4


def _write(b: Builder, given: Pointer, task: Value, _: Value, itemsize: int) -> None:
    offsets, boxes = given[2].pointer(int32), given[3].pointer(int64)
    size, count, each, rank = (given[i] for i in range(4, 8))
    word, words = as_dtype(f"int{8 * min(itemsize, 8)}"), max(itemsize // 8, 1)
    with (
        walk(boxes, rank, *share(task, each, count), (given[0], given[1])) as (_, (source, target)),
        b.loop(0, size, _UNROLLED, once=True) as i,
    ):
        for pair in (offsets + 2 * (i + k) for k in range(_UNROLLED)):
            element = (source + pair[0].astype(int64)).pointer(word).load(words)
            (target + pair[1].astype(int64)).pointer(word).store(element)


def _box(dimensions: Sequence[Dimension]) -> list[int]:
    """How much of each dimension a box takes: a run in the target, one in the source, and what fits."""
    taken = [1] * len(dimensions)
    for side, wanted in (1, _RUN), (0, _RUN), (1, _BOX):
        run = 1
        for i in sorted(range(len(taken)), key=lambda i: abs(dimensions[i].strides[side])):
            room = _BOX // (math.prod(taken) // taken[i])
            taken[i] = max(taken[i], min(dimensions[i].size, -(-wanted // run), room))
            if taken[i] < dimensions[i].size:
                break
            run *= taken[i]
    return taken


def _whole_boxes(inner: Sequence[Dimension], outer: Sequence[Dimension], itemsize: int) -> Copy:
    """`inner` spans a box, and `outer` goes from box to box. Their strides count bytes."""
    offsets = np.zeros((1, 2), int64)
    for size, strides in sorted(inner, key=lambda d: abs(d.strides[1])):
        offsets = (np.outer(np.arange(size), strides)[:, None] + offsets).reshape(-1, 2)
    # The last element is moved again, to fill the last round.
    table = offsets.take(range(len(offsets) + -len(offsets) % _UNROLLED), 0, mode="clip").astype(int32)
    outer = sorted(outer, key=lambda d: -abs(d.strides[1])) or [Dimension(1, (0, 0))]
    count, boxes = math.prod(d.size for d in outer), np.array(walk_table(outer), int64)
    each = -(-count // task_count(2 * count * len(table)))

    def emit(code: Assembler, source: Address, target: Address) -> None:
        tables, sizes = (code.constant(table), code.constant(boxes)), (len(table), count, each, len(outer))
        code.launch(_write, (itemsize,), -(-count // each), source, target, *tables, *sizes)

    return emit


def by_boxes(dimensions: Sequence[Dimension], itemsize: int) -> Copy | None:
    """What copies by these (source, target) strides, or None if a box would span more than 2 GiB."""
    dimensions = [Dimension(size, tuple(s * itemsize for s in strides)) for size, strides in dimensions]
    taken = _box(dimensions)
    if sum((n - 1) * max(map(abs, d.strides)) for n, d in zip(taken, dimensions)) >= 1 << 31:
        return None
    # Along each dimension come whole boxes, and then a shorter one: (first element, boxes, their length).
    stretches = [
        [(0, d.size // n, n), (d.size // n * n, 1, d.size % n)][: 1 + bool(d.size % n)]
        for n, d in zip(taken, dimensions)
    ]
    parts = []
    for part in itertools.product(*stretches):
        along = [(*stretch, d.strides) for stretch, d in zip(part, dimensions)]
        inner = [Dimension(n, strides) for _, _, n, strides in along if n > 1]
        outer = [Dimension(count, (n * s, n * t)) for _, count, n, (s, t) in along if count > 1]
        starts = [sum(first * strides[side] for first, _, _, strides in along) for side in (0, 1)]
        parts.append((_whole_boxes(inner, outer, itemsize), starts))

    def emit(code: Assembler, source: Address, target: Address) -> None:
        for copy, (source_start, target_start) in parts:
            copy(code, source + source_start, target + target_start)

    return emit


def best_copy(dimensions: Sequence[Dimension], itemsize: int) -> Copy | None:
    """Tiles of registers where they apply, unless most of each would be empty, and otherwise boxes."""
    sides = [d.size for d in dimensions if 1 in d.strides]
    wasteful = any(size < SHORT and size != SHORT // 2 for size in sides)
    return (None if wasteful else transposing(dimensions, itemsize)) or by_boxes(dimensions, itemsize)
