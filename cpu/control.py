"""Loops and branches as native code. One whose programs hold an op written in Python runs in Python."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pullback.compiler.branches import lower_branches
from pullback.compiler.carries import rings
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned
from pullback.cpu.nest import repeated
from pullback.cpu.segment import Native, inlined, lowered
from pullback.cpu.target import TARGET

_TURNS = 64  # taken for a loop whose count is not known


class _Seat(NamedTuple):
    """Where a carry is: `offset` bytes into the block at `place` among those of the rings of `size`."""

    size: int
    place: int
    offset: int


class _Body:
    """A loop's body, with the places of its state.

    A carry that stays in one buffer is in the loop's result. The others are in scratch memory: all rings
    of n buffers share n blocks, and so the registers that pass those round.
    """

    def __init__(self, native: Native, state: slice) -> None:
        variables = native.program.inputs[state]
        self.step, self.specs = native.joined(), [var.spec for var in variables]
        self.seats: dict[int, _Seat] = {}
        self.blocks: Counter[int] = Counter()  # the bytes of one block, for each size of ring
        for carries, size in rings(native.program, variables, native.storage):
            if size > 1:
                self.seats |= {i: _Seat(size, place, self.blocks[size]) for place, i in enumerate(carries)}
                self.blocks[size] += aligned(self.specs[carries[0]].nbytes)
        self.nbytes = sum(size * block for size, block in self.blocks.items())

    @contextmanager
    def turns(
        self, code: Assembler, firsts: Sequence[Address], results: Sequence[Address], scratch: Address
    ) -> Iterator[tuple[list[Address], list[Address], Callable[..., None]]]:
        """The loop. It gives the places of this turn's state and the next's, and the way out of it."""

        registers: dict[int, list[Address]] = {}
        for size, block in self.blocks.items():
            registers[size] = [code.register(scratch + i * block) for i in range(size)]
            scratch += size * block

        def places(turns_ahead: int) -> list[Address]:
            seated = {i: registers[s.size][s.place - turns_ahead] + s.offset for i, s in self.seats.items()}
            return [seated.get(i, results[i]) for i in range(len(self.specs))]

        def copy(targets: Sequence[Address], sources: Sequence[Address]) -> None:
            for target, source, spec in zip(targets, sources, self.specs):
                code.copy(target, source, spec.nbytes)

        held = code.register(0)
        copy(places(0), firsts)
        with code.block(repeats=True) as leave:
            yield places(0), places(1), leave
            for ring in registers.values():
                for target, source in itertools.pairwise([held, *ring[::-1], held]):
                    code.assign(target, source)
        copy(results, places(0))


def scan(
    *operands: Spec, body: Program, consts: int, carries: int, length: int, reverse: bool
) -> Routine | None:
    state = slice(consts, consts + carries)
    with repeated(length):
        native = lowered(body, state)
    if not native:
        return None
    loop, count = _Body(native, state), len(operands)
    sizes = [row.nbytes for row in (*body.input_specs[consts + carries :], *body.output_specs[carries:])]

    def emit(code: Assembler, *addresses: Address) -> None:
        inputs, outputs, scratch = addresses[:count], addresses[count:-1], addresses[-1]
        xs, turn = inputs[consts + carries :], code.register(0)
        rows = [code.register(a + reverse * (length - 1) * n) for a, n in zip(xs + outputs[carries:], sizes)]
        with loop.turns(code, inputs[consts:], outputs, scratch) as (now, then, leave):
            leave(turn, length)
            given = *inputs[:consts], *now, *rows[: len(xs)]
            loop.step.emit(code, *given, *then, *rows[len(xs) :], scratch + loop.nbytes)
            for register, nbytes in zip(rows, sizes):
                code.assign(register, register + (-nbytes if reverse else nbytes))
            code.assign(turn, turn + 1)

    label = f"native loop scan, {length} times ({loop.step.label})"
    return Routine(label, emit, loop.nbytes + loop.step.scratch)


def while_loop(*operands: Spec, test: Program, body: Program) -> Routine | None:
    count, consts = len(operands), len(operands) - len(body.outputs)
    state = slice(consts, count)
    with repeated(_TURNS):
        check, native = inlined(test), lowered(body, state)
    if not (check and native):
        return None
    loop = _Body(native, state)
    flag, used = loop.nbytes, loop.nbytes + aligned(1)

    def emit(code: Assembler, *addresses: Address) -> None:
        fixed, outputs, scratch = addresses[:consts], addresses[count:-1], addresses[-1]
        with loop.turns(code, addresses[consts:count], outputs, scratch) as (now, then, leave):
            check.emit(code, *fixed, *now, scratch + flag, scratch + used)
            leave(unless=scratch + flag)
            loop.step.emit(code, *fixed, *now, *then, scratch + used)

    label = f"native loop while ({check.label}) do ({loop.step.label})"
    return Routine(label, emit, used + max(check.scratch, loop.step.scratch))


def cond(*_: Spec, branches: tuple[Program, Program]) -> Routine | None:
    if not (found := lower_branches(branches, lowered, TARGET)):
        return None
    otherwise, taken = (native.joined() for native in found.lowered)

    def emit(code: Assembler, predicate: Address, *addresses: Address) -> None:
        places = found.places(code.copy, addresses)
        with code.block() as finish:
            with code.block() as skip:
                skip(unless=predicate)
                taken.emit(code, *places)
                finish()
            otherwise.emit(code, *places)

    label = f"native branch ({taken.label}) else ({otherwise.label})"
    return Routine(label, emit, max(taken.scratch, otherwise.scratch), found.overwrites)
