"""Running a script from Python, which needs no compiler. Each step takes as many matrices as it can."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.extend import Spec
from pullback.linalg.cpu.helpers import Array
from pullback.linalg.cpu.script import SCRATCH, Block, Branch, Call, Help, Script, Step, Transpose

_CHUNK_BYTES = 1 << 20  # of scratch memory, so that one step leaves the next its matrices in the cache


class _Frame(NamedTuple):
    """`count` matrices. For each slot: its memory, where the first starts, and how far apart they lie."""

    memories: Sequence[Array]
    addresses: Sequence[int]
    starts: Sequence[int]
    strides: Sequence[int]
    count: int

    def view(self, x: Block) -> Array:
        size = x.dtype.itemsize
        strides = self.strides[x.slot], x.steps[0] * size, x.steps[1] * size
        offset = self.starts[x.slot] + x.offset
        return np.ndarray((self.count, *x.shape), x.dtype, self.memories[x.slot], offset, strides)

    def only(self, index: int) -> _Frame:
        return self._replace(starts=[at + index * far for at, far in zip(self.starts, self.strides)], count=1)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Call(routine, dtype, arguments):
                    function = routine.foreign(dtype, len(arguments))
                    bases = [address + start for address, start in zip(self.addresses, self.starts)]
                    for _ in range(self.count):
                        function(*[bases[x.slot] + x.offset for x in arguments])
                        bases = [base + stride for base, stride in zip(bases, self.strides)]
                case Transpose(target, source):
                    self.view(target)[:] = self.view(source)
                case Help(helper, blocks, numbers):
                    helper.numpy(*map(self.view, blocks), *numbers)
                case Branch(flag, nonzero, inner):
                    taken = [i for i, x in enumerate(self.view(flag).flat) if bool(x) == nonzero]
                    for frame in [self] if len(taken) == self.count else map(self.only, taken):
                        frame.run(inner)


def as_function(script: Script, batch: int, results: Sequence[Spec]) -> Callable[..., list[Array]]:
    """From the operands to the results."""
    steps = [*itertools.chain.from_iterable(task for stage in script.stages for task in stage)]
    constants = np.frombuffer(bytes(script.constants), np.uint8)
    chunk = min(max(_CHUNK_BYTES // max(script.scratch, 1), 1), batch)

    def stored(x: Array | Spec) -> np.dtype[np.generic]:
        return script.integer if x.dtype == np.int32 else x.dtype

    def run(*operands: Array) -> list[Array]:
        outputs = [np.empty(spec.shape, stored(spec)) for spec in results]
        arrays = [*(np.require(x, stored(x), ["C", "A"]) for x in operands), *outputs]
        memories = [constants, np.empty(chunk * script.scratch, np.uint8), *arrays]
        addresses = [x.ctypes.data for x in memories]
        strides = [0, script.scratch, *(x.nbytes // batch for x in arrays)]
        for first in range(0, batch, chunk):
            starts = [0 if slot == SCRATCH else first * stride for slot, stride in enumerate(strides)]
            _Frame(memories, addresses, starts, strides, min(chunk, batch - first)).run(steps)
        return [x.astype(spec.dtype, copy=False) for x, spec in zip(outputs, results)]

    return run
