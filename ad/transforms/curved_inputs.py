"""Tells the roots in a loop, a branch or a call which of its inputs move at second order.

A derivative of such an op sees its program alone, whose inputs would count as arguments: see `curvature.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pullback.core.primitive import Params, Rule
from pullback.core.program import Atom, Program, Var
from pullback.core.tensor import Tensor
from pullback.ops.call import call, checkpoint_op
from pullback.ops.control import cond_op, scan_op, while_op
from pullback.ops.higher_order import HigherOrderPrimitive, per_program
from pullback.ops.kinks import probe
from pullback.ops.origins import has_unexplained_root
from pullback.transforms.curvature import is_curved
from pullback.transforms.forward import Dual
from pullback.transforms.linear import is_inexact
from pullback.transforms.masks import Mask, partition
from pullback.transforms.slices import sum_slices
from pullback.transforms.tape import Taped

_HOLDERS = call, checkpoint_op, cond_op, scan_op, while_op, sum_slices  # last operands are the inputs


@per_program
def _has_root(program: Program) -> bool:
    return any(
        op is probe or (isinstance(op, HigherOrderPrimitive) and any(map(_has_root, op.programs(params))))
        for op, _, _, params in program.equations
    )


@per_program
def _told(program: Program, curved: Mask) -> Program:
    """The program, in which each `probe` also takes the `curved` inputs that its operand comes from."""
    marked = partition(program.inputs, curved).marked
    sources: dict[Atom, frozenset[Var]] = {x: frozenset([x]) for x in marked if is_inexact(x.spec)}
    equations = []
    for equation in program.equations:
        op, inputs, outputs, params = equation
        if op is probe and inputs[0] in sources:
            new = [x for x in marked if x in sources[inputs[0]] and x not in inputs[2:]]
            equation = equation._replace(inputs=(*inputs, *new))
        elif reached := frozenset[Var]().union(*(sources.get(x, ()) for x in inputs)):
            sources.update((y, reached) for y in outputs if is_inexact(y.spec))
            if isinstance(op, HigherOrderPrimitive) and op in _HOLDERS:
                equation = equation._replace(params=_telling(op, params, [x in sources for x in inputs]))
        equations.append(equation)
    return Program(program.inputs, program.constants, equations, program.outputs)


def of_a_solver(program: Program) -> Program:
    """For an implicit derivative, whose rule cannot see how any input was made."""
    return _told(program, (True,) * len(program.inputs)) if _has_root(program) else program


def _telling(op: HigherOrderPrimitive, params: Params, curved: Sequence[bool]) -> Params:
    def tell(program: Program) -> Program:
        mask = tuple(curved[len(curved) - len(program.inputs) :])
        return _told(program, mask) if any(mask) and _has_root(program) else program

    return op.with_programs(params, tell)


def _carries(op: HigherOrderPrimitive, count: int, params: Params) -> range:
    """Which of `count` operands a loop replaces by its own results."""
    if op is scan_op:
        return range(params["consts"], params["consts"] + params["carries"])
    return range(count - len(params["body"].outputs), count) if op is while_op else range(0)


def _form(op: HigherOrderPrimitive, otherwise: Rule | None, *operands: Tensor, **params: object) -> object:
    newest = max(operands, key=lambda x: x._trace.level, default=None)
    if not (isinstance(newest, Dual | Taped) and any(map(_has_root, op.programs(params)))):
        return otherwise and otherwise(*operands, **params)
    carries = _carries(op, len(operands), params)
    curved = [i in carries or is_curved(x) for i, x in enumerate(operands)]
    if op is call and any(curved) and has_unexplained_root(program := op.programs(params)[0]):
        return tuple(program.evaluate(*operands))  # op by op, a root sees exactly how they were made
    params = dict(_telling(op, params, curved))
    return (otherwise and otherwise(*operands, **params)) or op.dispatch(*operands, **params)


for _op in _HOLDERS:
    _op.def_form(functools.partial(_form, _op, _op.form_rule))
    _op.starts_form = True
