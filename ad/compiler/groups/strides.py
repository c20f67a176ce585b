"""Strided views of dense buffers, as NumPy has them. Starts and strides count elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pullback.core.spec import Shape, dense_strides


class Strided(NamedTuple):
    """Where each element of a tensor lies. No size is 0."""

    shape: Shape
    start: int
    strides: Shape

    @classmethod
    def dense(cls, shape: Shape) -> Strided:
        return cls(shape, 0, dense_strides(shape))

    def transposed(self, axes: Sequence[int]) -> Strided:
        shape, strides = (tuple([values[axis] for axis in axes]) for values in (self.shape, self.strides))
        return Strided(shape, self.start, strides)

    def sliced(self, starts: Shape, steps: Shape, shape: Shape) -> Strided:
        start = self.start + sum([at * stride for at, stride in zip(starts, self.strides)])
        return Strided(shape, start, tuple([step * stride for step, stride in zip(steps, self.strides)]))

    def span(self, axis: int, start: int, size: int) -> Strided:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Strided(shape, self.start + start * self.strides[axis], self.strides)

    def broadcast(self, shape: Shape) -> Strided:
        strides = [stride * (size > 1) for size, stride in zip(self.shape, self.strides)]
        return Strided(shape, self.start, (*[0] * (len(shape) - len(strides)), *strides))

    def reshaped(self, shape: Shape) -> Strided | None:
        """None if that would take a copy."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides) if size > 1]
        strides, left, stride = [], 1, 0  # what is left of the run of old axes that is being split
        for size in reversed(shape):
            while left % size:
                if left > 1 and axes[-1][1] != left * stride:
                    return None
                next_size, next_stride = axes.pop()
                left, stride = left * next_size, stride if left > 1 else next_stride
            strides.append(stride)
            left, stride = left // size, stride * size
        return Strided(shape, self.start, tuple(strides[::-1]))


def in_step(source: Strided, target: Strided) -> tuple[Strided, Strided]:
    """Two views of one shape with the fewest axes, in the order of the target's memory."""
    axes = [axis for axis in zip(target.strides, source.strides, source.shape) if axis[2] > 1]
    merged: list[tuple[int, int, int]] = []
    for written, read, size in sorted(axes, reverse=True):
        if merged and merged[-1][:2] == (written * size, read * size):
            size *= merged.pop()[2]
        merged.append((written, read, size))
    writes, reads, shape = zip(*merged) if merged else ((), (), ())
    return Strided(shape, source.start, reads), Strided(shape, target.start, writes)
