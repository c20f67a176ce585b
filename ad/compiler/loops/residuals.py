"""What one scan stacks for another, as the forward pass does for the backward one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pullback.compiler.loops.rules import VIEWS
from pullback.core.program import Atom, Equation, Program, Var
from pullback.ops import assemble, scalar
from pullback.ops.contract import contract_op
from pullback.ops.control import scan_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

MOVES = {*VIEWS, assemble.concatenate, assemble.unslice, assemble.update_slice}
_ARITHMETIC = {scalar.add, scalar.subtract, scalar.multiply, scalar.negative, scalar.square, scalar.where}
_ARITHMETIC |= {scalar.zmul, scalar.rint, scalar.floor, scalar.abs, scalar.maximum, scalar.minimum}
_FUNCTION = 16  # additions that take as long as a division or an elementary function
_PER_BYTE = 2  # additions that take as long as writing a byte to memory and reading it back


def rows(equation: Equation) -> Sequence[Atom]:
    """The operands that a loop reads row by row."""
    params = equation.params
    return equation.inputs[params["consts"] + params["carries"] :] if equation.op is scan_op else ()


def residuals(program: Program) -> set[Atom]:
    """The stacked outputs of scans that only other scans read, row by row."""
    stacked: set[Atom] = {
        y for e in program.equations if e.op is scan_op for y in e.outputs[e.params["carries"] :]
    }
    others = (e.inputs[: len(e.inputs) - len(rows(e))] for e in program.equations)
    return stacked.difference(program.outputs, *others)


def _additions(program: Program) -> float:
    total = 0.0
    for op, inputs, outputs, _ in program.equations:
        if isinstance(op, Elementwise):
            total += outputs[0].spec.size * (1 if op in _ARITHMETIC else _FUNCTION)
        elif isinstance(op, Reduction):
            total += inputs[0].spec.size
        elif op is contract_op:
            total += 2 * math.sqrt(math.prod(atom.spec.size for atom in (*inputs, *outputs)))
        elif op not in MOVES:
            return math.inf
    return total


def _recomputed(first: Equation, second: Equation, saved: Sequence[Var], least: int) -> list[Equation] | None:
    """The two scans: the first saves its carries, and from those the second computes the rows of `saved`."""
    body, consts, length = (first.params[name] for name in ("body", "consts", "length"))
    later = second.params["body"]
    again = body.pruned([y in saved for y in first.outputs])
    used = {var for var, is_used in zip(body.inputs, again.used_inputs()) if is_used}
    carry = [var for var in body.inputs[consts : consts + first.params["carries"]] if var in used]
    gain = sum(y.spec.nbytes for y in saved) // length - sum(var.spec.nbytes for var in carry)
    if gain * length < least or _additions(again) > _PER_BYTE * gain:
        return None

    stacks = [Var(var.spec.with_shape((length, *var.spec.shape))) for var in carry]
    kept = [y not in saved for y in first.outputs]
    saving = Program(body.inputs, body.constants, body.equations, [*body.outputs, *carry])
    saving = saving.pruned(kept + [True] * len(carry))
    outputs = (*(y for y in first.outputs if y not in saved), *stacks)

    given = dict(zip(body.inputs, first.inputs)) | dict(zip(carry, stacks))
    fixed = [var for var in body.inputs[:consts] if var in used]
    moving = [var for var in body.inputs[consts:] if var in used]
    values = dict(zip(saved, again.outputs))
    renamed = {var: values[x] for var, x in zip(later.inputs, second.inputs) if x in values}
    equations = [e._replace(inputs=tuple(renamed.get(a, a) for a in e.inputs)) for e in later.equations]
    joined = Program(
        [*fixed, *(var for var in later.inputs if var not in renamed), *moving],
        {**again.constants, **later.constants},
        [*again.equations, *equations],
        [renamed.get(atom, atom) for atom in later.outputs],
    )
    inputs = (
        *map(given.__getitem__, fixed),
        *(x for x in second.inputs if x not in values),
        *map(given.__getitem__, moving),
    )
    params = second.params | {"body": joined, "consts": second.params["consts"] + len(fixed)}
    return [
        Equation(scan_op, first.inputs, outputs, first.params | {"body": saving}),
        Equation(scan_op, inputs, second.outputs, params),
    ]


def recomputing(program: Program, least: int) -> Program:
    """An equal program, in which a scan computes cheap residuals again if that saves `least` bytes."""
    equations, free = list(program.equations), residuals(program)
    readers: dict[Atom, set[int]] = {}
    for position, equation in enumerate(equations):
        for atom in rows(equation):
            readers.setdefault(atom, set()).add(position)
    for position, first in enumerate(program.equations):
        saved = [y for y in first.outputs if y in free and len(readers.get(y, ())) == 1]
        for reader in sorted({reader for y in saved for reader in readers[y]})[:1]:
            second, own = equations[reader], [y for y in saved if reader in readers[y]]
            # Bodies that share variables, as two runs of one step do, cannot be joined as they are.
            apart = {*equations[position].params["body"].variables()}.isdisjoint(
                second.params["body"].variables()
            )
            if apart and (pair := _recomputed(equations[position], second, own, least)):
                equations[position], equations[reader] = pair
    # A first scan may have nothing left to give.
    return Program(program.inputs, program.constants, equations, program.outputs).pruned()
