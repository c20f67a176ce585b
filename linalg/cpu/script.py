"""Scripts: the calls that factor or solve one matrix, written down once for a signature.

`drivers.py` writes them. `stepping.py` runs one from Python, and `kernels.py` as native code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from pullback.extend import DType, native, real_of

Fortran = native.Fortran

SCRATCH, FIRST_ARRAY = range(2)  # the slots; from the last on come the operands, then the results
_ALIGNMENT = 64


@dataclass(slots=True)
class Block:
    """A matrix, `offset` bytes into the memory of a `slot`. Its `steps` count elements."""

    slot: int
    offset: int
    dtype: DType
    shape: tuple[int, int]
    steps: tuple[int, int]

    @property
    def T(self) -> Block:
        return Block(self.slot, self.offset, self.dtype, self.shape[::-1], self.steps[::-1])

    @property
    def by_columns(self) -> bool:
        """Whether it lies as Fortran's matrices do. Otherwise Fortran sees its transpose."""
        return self.steps[0] == 1 and self.steps[1] >= self.shape[0]

    @property
    def fortran(self) -> tuple[Block, int]:
        """The two arguments that pass it: its address, and its leading dimension."""
        return self, self.steps[self.by_columns]

    @property
    def diagonal(self) -> Block:
        """As one row."""
        return Block(self.slot, self.offset, self.dtype, (1, min(self.shape)), (0, sum(self.steps)))

    def part(self, index: int) -> Block:
        """The real parts of complex entries, or for 1 the imaginary ones."""
        real, steps = real_of(self.dtype), (2 * self.steps[0], 2 * self.steps[1])
        return Block(self.slot, self.offset + index * real.itemsize, real, self.shape, steps)

    def __getitem__(self, key: tuple[slice, slice]) -> Block:
        rows, columns = range(self.shape[0])[key[0]], range(self.shape[1])[key[1]]
        skipped = rows.start * self.steps[0] + columns.start * self.steps[1]
        offset = self.offset + skipped * self.dtype.itemsize
        return Block(self.slot, offset, self.dtype, (len(rows), len(columns)), self.steps)


Argument: TypeAlias = Block | float | str


class Helper(NamedTuple):
    """A step for which LAPACK has no routine. Both versions take its blocks, and then its numbers."""

    numpy: Callable[..., object]  # gets a stack of matrices for each block
    write: Callable[..., None]  # gets a builder first, and a `Matrix` for each block


class Call(NamedTuple):
    """All arguments go by reference, and floats in the routine's dtype."""

    routine: native.Fortran
    dtype: DType
    arguments: tuple[Argument, ...]


def bytes_of(x: float | str, dtype: DType) -> bytes:
    """A constant argument. The low bytes of an integer come first, so LAPACK may read it at any width."""
    if isinstance(x, float):
        return np.array(x, dtype).tobytes()
    return (ord(x) if isinstance(x, str) else x).to_bytes(8, "little")


class Transpose(NamedTuple):
    """A copy into a block that lies by columns, from one that lies by rows."""

    target: Block
    source: Block


class Help(NamedTuple):
    helper: Helper
    blocks: tuple[Block, ...]
    numbers: tuple[int, ...]


class Branch(NamedTuple):
    """Steps that run if an integer is nonzero, or unless it is."""

    flag: Block
    nonzero: bool
    steps: list[Step]


Step: TypeAlias = Call | Transpose | Help | Branch


class Script:
    """Stages that follow each other. Each has tasks, which threads may share if the script is `shared`."""

    def __init__(self, integer: DType, shared: bool) -> None:
        self.integer, self.shared = integer, shared
        self.stages: list[list[list[Step]]] = []
        self.scratch = 0  # bytes
        self._steps: list[Step] = []
        self.stage()

    def stage(self) -> None:
        """What follows waits for all that came before."""
        self.stages.append([])
        self.task()

    def task(self) -> None:
        """What follows depends on no other task of its stage."""
        if self._steps or not self.stages[-1]:
            self._steps = []
            self.stages[-1].append(self._steps)

    def matrix(self, dtype: DType, rows: int, columns: int = 1) -> Block:
        """Uninitialised scratch memory, by columns."""
        block = Block(SCRATCH, self.scratch, dtype, (rows, columns), (1, max(rows, 1)))
        self.scratch += -(-rows * columns * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return block

    def by_columns(self, a: Block) -> Block:
        """A copy for LAPACK to work on."""
        self.copy(work := self.matrix(a.dtype, *a.shape), a)
        return work

    def call(self, routine: native.Fortran, *arguments: Argument, dtype: DType | None = None) -> None:
        """By default, the routine for the dtype of its first block."""
        dtype = next(x.dtype for x in arguments if isinstance(x, Block)) if dtype is None else dtype
        self._steps.append(Call(routine, dtype, arguments))

    def help(self, helper: Helper, *blocks: Block, numbers: tuple[int, ...] = ()) -> None:
        self._steps.append(Help(helper, blocks, numbers))

    def copy(self, target: Block, source: Block) -> None:
        """Between blocks of one shape, however they lie."""
        m, n = target.shape
        if m == 1 or n == 1:
            self.call(Fortran.COPY, m * n, source, source.steps[m == 1], target, target.steps[m == 1])
        elif not target.by_columns:
            self.copy(target.T, source.T)
        elif source.by_columns:
            self.call(Fortran.LACPY, "A", m, n, *source.fortran, *target.fortran)
        else:
            self._steps.append(Transpose(target, source))

    def clear_below(self, x: Block) -> None:
        """Zeros below the diagonal."""
        if x.shape[0] > 1:
            triangle, seen = ("L", x[1:, :]) if x.by_columns else ("U", x[1:, :].T)
            self.call(Fortran.LASET, triangle, *seen.shape, 0.0, 0.0, seen, x.fortran[1])

    @contextmanager
    def when(self, flag: Block, nonzero: bool = True) -> Iterator[None]:
        outer, self._steps = self._steps, []
        yield
        outer.append(Branch(flag, nonzero, self._steps))
        self._steps = outer
