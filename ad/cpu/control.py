"""Loops and branches as native code. One whose programs hold an op written in Python runs in Python."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned
from pullback.cpu.segment import inlined


class _Carry:
    """A loop's state, in two blocks of scratch memory that swap roles at each turn."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs
        *self.offsets, self.block = itertools.accumulate((aligned(spec.nbytes) for spec in specs), initial=0)
        self.nbytes = 2 * self.block

    def start(self, code: Assembler, values: Sequence[Address], scratch: Address) -> list[Address]:
        """The registers of the current block and the next, and a spare one."""
        self.copy(code, self.places(scratch), values)
        return [code.register(scratch), code.register(scratch + self.block), code.register(0)]

    def places(self, block: Address) -> list[Address]:
        return [block + offset for offset in self.offsets]

    def copy(self, code: Assembler, targets: Sequence[Address], sources: Sequence[Address]) -> None:
        for target, source, spec in zip(targets, sources, self.specs):
            code.copy(target, source, spec.nbytes)


def _swap(code: Assembler, a: Address, b: Address, spare: Address) -> None:
    for register, value in ((spare, a), (a, b), (b, spare)):
        code.assign(register, value)


def scan(
    *operands: Spec, body: Program, consts: int, carries: int, length: int, reverse: bool
) -> Routine | None:
    if not (step := inlined(body)):
        return None
    carry, count = _Carry(body.output_specs[:carries]), len(operands)
    sizes = [row.nbytes for row in (*body.input_specs[consts + carries :], *body.output_specs[carries:])]

    def emit(code: Assembler, *addresses: Address) -> None:
        inputs, outputs, scratch = addresses[:count], addresses[count:-1], addresses[-1]
        xs = inputs[consts + carries :]
        now, then, spare = carry.start(code, inputs[consts:], scratch)
        rows = [code.register(a + reverse * (length - 1) * n) for a, n in zip(xs + outputs[carries:], sizes)]
        turn = code.register(0)
        with code.block(repeats=True) as leave:
            given = *inputs[:consts], *carry.places(now), *rows[: len(xs)]
            step.emit(code, *given, *carry.places(then), *rows[len(xs) :], scratch + carry.nbytes)
            _swap(code, now, then, spare)
            for register, nbytes in zip(rows, sizes):
                code.assign(register, register + (-nbytes if reverse else nbytes))
            code.assign(turn, turn + 1)
            leave(turn, length)
        carry.copy(code, outputs, carry.places(now))

    return Routine(f"native loop scan, {length} times ({step.label})", emit, carry.nbytes + step.scratch)


def while_loop(*operands: Spec, test: Program, body: Program) -> Routine | None:
    if not ((check := inlined(test)) and (step := inlined(body))):
        return None
    carry, count = _Carry(body.output_specs), len(operands)
    consts, used = count - len(carry.specs), carry.nbytes + aligned(1)

    def emit(code: Assembler, *addresses: Address) -> None:
        fixed, outputs, scratch = addresses[:consts], addresses[count:-1], addresses[-1]
        now, then, spare = carry.start(code, addresses[consts:count], scratch)
        with code.block(repeats=True) as leave:
            check.emit(code, *fixed, *carry.places(now), scratch + carry.nbytes, scratch + used)
            leave(unless=scratch + carry.nbytes)
            step.emit(code, *fixed, *carry.places(now), *carry.places(then), scratch + used)
            _swap(code, now, then, spare)
        carry.copy(code, outputs, carry.places(now))

    label = f"native loop while ({check.label}) do ({step.label})"
    return Routine(label, emit, used + max(check.scratch, step.scratch))


def cond(*_: Spec, branches: tuple[Program, Program]) -> Routine | None:
    if not ((otherwise := inlined(branches[0])) and (taken := inlined(branches[1]))):
        return None

    def emit(code: Assembler, predicate: Address, *addresses: Address) -> None:
        with code.block() as finish:
            with code.block() as skip:
                skip(unless=predicate)
                taken.emit(code, *addresses)
                finish()
            otherwise.emit(code, *addresses)

    label = f"native branch ({taken.label}) else ({otherwise.label})"
    return Routine(label, emit, max(taken.scratch, otherwise.scratch))
