"""Running a script from Python, which needs no compiler. Each step takes as many matrices as it can."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pullback.extend import Spec
from pullback.linalg.cpu.helpers import Array
from pullback.linalg.cpu.script import Block, Branch, Call, Help, Script, Step, Transpose, bytes_of

_CHUNK_BYTES = 1 << 20  # of scratch memory, so that one step leaves the next its matrices in the cache
_INDEX = np.dtype(np.int32)

_constant = functools.lru_cache(4096, typed=True)(bytes_of)  # ctypes passes bytes by their address


@dataclass(slots=True)
class _Frame:
    """`count` matrices. For each slot: its memory, where the first starts, and how far apart they lie."""

    memories: Sequence[Array]
    addresses: Sequence[int]
    starts: Sequence[int]
    strides: Sequence[int]
    count: int

    def view(self, x: Block) -> Array:
        slot, size = x.slot, x.dtype.itemsize
        strides, offset = (
            (self.strides[slot], x.steps[0] * size, x.steps[1] * size),
            self.starts[slot] + x.offset,
        )
        return np.ndarray((self.count, *x.shape), x.dtype, self.memories[slot], offset, strides)

    def only(self, index: int) -> _Frame:
        starts = [start + index * stride for start, stride in zip(self.starts, self.strides)]
        return _Frame(self.memories, self.addresses, starts, self.strides, 1)

    def call(self, step: Call) -> None:
        dtype, addresses, starts = step.dtype, self.addresses, self.starts
        function = step.routine.foreign(dtype, len(step.arguments))
        given = [
            addresses[x.slot] + starts[x.slot] + x.offset if type(x) is Block else _constant(x, dtype)
            for x in step.arguments
        ]
        function(*given)
        for _ in range(1, self.count):
            for i, x in enumerate(step.arguments):
                if type(x) is Block:
                    given[i] += self.strides[x.slot]  # type: ignore[operator]
            function(*given)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if type(step) is Call:
                self.call(step)
            elif type(step) is Transpose:
                self.view(step.target)[:] = self.view(step.source)
            elif type(step) is Help:
                step.helper.numpy(*map(self.view, step.blocks), *step.numbers)
            elif type(step) is Branch:
                flags = self.view(step.flag)
                if (raised := np.count_nonzero(flags)) == self.count * step.nonzero:
                    self.run(step.steps)
                elif 0 < raised < self.count:
                    for index in np.flatnonzero((flags != 0) == step.nonzero).tolist():
                        self.only(index).run(step.steps)


def run(script: Script, batch: int, operands: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
    """The results for a batch of that many matrices."""
    stored = {_INDEX: script.integer}
    outputs = [np.empty(spec.shape, stored.get(spec.dtype, spec.dtype)) for spec in results]
    arrays = [np.ascontiguousarray(x, stored.get(x.dtype)) for x in operands] + outputs
    chunk = min(_CHUNK_BYTES // (script.scratch + 1) + 1, batch)
    memories = [np.empty(chunk * script.scratch, np.uint8), *arrays]
    addresses, strides = [x.ctypes.data for x in memories], [x.nbytes // batch for x in arrays]
    for first in range(0, batch, chunk):
        starts = [0, *[first * stride for stride in strides]]
        frame = _Frame(memories, addresses, starts, [script.scratch, *strides], min(chunk, batch - first))
        for stage in script.stages:
            for task in stage:
                frame.run(task)
    if script.integer == _INDEX:
        return outputs
    return [x.astype(spec.dtype, copy=False) for x, spec in zip(outputs, results)]
