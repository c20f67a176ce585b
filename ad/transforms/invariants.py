"""Work that is the same at every step of a loop is done once, before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.core.dtypes import is_inexact
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.contract import contract_op
from pullback.ops.control import while_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op
from pullback.ops.higher_order import per_program, stage_function, without_calls, without_rules
from pullback.ops.kinks import kink, probe
from pullback.ops.reduce import Reduction
from pullback.transforms.bodies import rewired, sharing
from pullback.transforms.branching import choose
from pullback.transforms.masks import cut, merge

_FEW = 64  # elements, on which an op that fuses costs less to repeat than a kernel of its own does
_MANY = 1 << 24  # elements. A loop may form more from small operands on purpose, without ever storing them
# These cost nothing in an op that fuses.
_FREE = {views.reshape, views.transpose, views.broadcast, views.slice_, views.iota, scalar.conj, kink, probe}


class Hoisted(NamedTuple):
    prelude: Program  # from the constants to all that is the same at every step
    body: Program  # takes that as its constants


def _split(body: Program, consts: int, is_repeated: Callable[[Equation], bool]) -> Hoisted:
    invariant: set[Atom] = {*body.inputs[:consts], *body.constants}
    before, inside = [], []
    for equation in body.equations:
        same = all(atom in invariant or isinstance(atom, Literal) for atom in equation.inputs)
        same = same and not equation.op.has_effects(equation.params)
        if same:
            before.append(equation)
            invariant.update(equation.outputs)
        if not same or is_repeated(equation):
            inside.append(equation)
    rest = Program((), {}, inside, body.outputs).pruned()
    needed = [var for var in rest.free_variables() if var in invariant]
    prelude = Program(body.inputs[:consts], body.constants, before, needed).pruned()
    return Hoisted(prelude, rewired(rest, [*needed, *body.inputs[consts:]]))


@per_program
def hoisted(body: Program, consts: int) -> Hoisted:
    """For a `scan`, whose backward pass then stores none of that. Only what is free to repeat stays."""
    return _split(without_calls(body), consts, lambda equation: equation.op in (views.broadcast, views.iota))


def _fuses(equation: Equation) -> bool:
    return isinstance(equation.op, Elementwise | Reduction) or equation.op in _FREE


def _cannot_fail(equation: Equation) -> bool:
    return equation.op is contract_op or (_fuses(equation) and equation.op is not guard_op)


def _stored(program: Program) -> set[Atom]:
    """What an op that does not fuse reads, itself or through views. It has to be in memory."""
    stored: set[Atom] = set()
    for equation in reversed(program.equations):
        if not _fuses(equation) or (equation.op in _FREE and equation.outputs[0] in stored):
            stored.update(equation.inputs)
    return stored


@per_program
def _worth_hoisting(program: Program, consts: int) -> Hoisted:
    """For running a `while_loop`."""
    most = max([_MANY, *(spec.size for spec in program.input_specs)])
    program = without_rules(program)
    stored = _stored(program)

    def is_repeated(equation: Equation) -> bool:
        op, inputs, outputs, _ = equation
        if op is views.slice_ and outputs[0] in stored and outputs[0].spec.size >= _FEW:
            return False
        on_indices = isinstance(op, Elementwise) and not any(is_inexact(x.spec.dtype) for x in inputs)
        few = all(atom.spec.size < _FEW for atom in (*inputs, *outputs))
        return op in _FREE or (_fuses(equation) and (on_indices or few or outputs[0].spec.size > most))

    return _split(program, consts, is_repeated)


@while_op.def_rewrite
def _hoist_from_while(*operands: Tensor, test: Program, body: Program) -> Sequence[Tensor] | None:
    """What may fail, or never end, is done only if the loop takes a step."""
    fixed, init = cut(operands, len(operands) - len(body.outputs))
    of_test, of_body = (_worth_hoisting(program, len(fixed)) for program in (test, body))
    is_safe = all(map(_cannot_fail, of_body.prelude.equations))
    if not (of_test.prelude.equations or of_body.prelude.equations) or (test.has_effects and not is_safe):
        return None
    for_test = of_test.prelude.evaluate(*fixed)
    if is_safe:
        for_body = of_body.prelude.evaluate(*fixed)
    else:
        for_body = _only_if(of_test.body.evaluate(*for_test, *init)[0], of_body.prelude, fixed)
    specs = body.output_specs
    (test, body), captured = sharing(
        stage_function(lambda *carry: of_test.body.evaluate(*for_test, *carry), specs),
        stage_function(lambda *carry: of_body.body.evaluate(*for_body, *carry), specs),
    )
    return while_op(*captured, *init, test=test, body=body)


def _only_if(wanted: Tensor, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The program's results, or zeros for those that it computes. The others pass the branch by."""
    given = {*program.inputs, *program.constants}
    computed = [atom not in given for atom in program.outputs]
    work, rest = program.pruned(computed), program.pruned([not each for each in computed])
    results = choose(wanted, lambda: [*map(views.zeros, work.output_specs)], lambda: work.evaluate(*inputs))
    return merge(results, computed, rest.evaluate(*inputs))
