"""The ops that made a traced tensor, remembered where they may explain one of its zeros: see `trails.py`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.primitive import AnyOp, MultiPrimitive, Params, Primitive
from pullback.core.program import Atom, Program, Var
from pullback.core.staging import is_literal, is_staging
from pullback.core.tensor import Tensor, Tracer
from pullback.ops import assemble, gather, scalar, views
from pullback.ops.call import call, checkpoint_op
from pullback.ops.contract import contract_op
from pullback.ops.control import cond_op, scan_op, while_op
from pullback.ops.cumulative import cumulative_sum
from pullback.ops.higher_order import per_program
from pullback.ops.kinks import kink, probe
from pullback.ops.reduce import reduce_sum

_MAX_DEPTH = 48  # ops that a trail goes back, and so keeps the operands of alive

_TRACED = Tracer, Var
SCALINGS = scalar.multiply, scalar.zmul
_PRODUCTS = frozenset([scalar.square, scalar.multiply, contract_op])
_PEAKED = scalar.cos, scalar.cosh
QUOTIENTS = scalar.divide, scalar.zdiv
EXTREMA = scalar.maximum, scalar.minimum
LOGARITHMS = scalar.log, scalar.log2, scalar.log10, scalar.acos, scalar.acosh  # they are 0 at 1
# Linear ops that add up some of their operands' elements. The first ones may leave zeros that nothing moves.
_FILLS = assemble.concatenate, assemble.unslice, assemble.update_slice, gather.scatter_add, gather.scatter_set
REARRANGING = views.reshape, views.transpose, reduce_sum  # their transposes take a mask as it is
SUMS = frozenset([*_FILLS, *REARRANGING, views.broadcast, views.slice_, gather.gather, cumulative_sum])
STEPS = scalar.stop_gradient, scalar.floor, scalar.ceil, scalar.trunc, scalar.floor_divide, scalar.sign
_STARTS = frozenset([*STEPS, scalar.square, scalar.where, contract_op, scalar.multiply, *EXTREMA, *_FILLS])
SHIFTS = frozenset([scalar.add, scalar.subtract])
_RECORDED = frozenset([*scalar.PUBLIC, scalar.cast, *SCALINGS, *QUOTIENTS, *_STARTS, *SUMS])


class Origin(NamedTuple):
    """The form of `op(*operands, **params)`, or of its result of number `result`. A trail ends with no op."""

    op: AnyOp | None
    operands: Sequence[Tensor]
    params: Params
    depth: int
    squared: bool  # whether the trail holds what may be a square, or a peak like that of `cos`
    result: int = 0


ARGUMENT = Origin(None, (), {}, 0, False)
SEALED = Origin(None, (), {}, 0, True)


def as_argument(x: Tensor) -> Tensor:
    """Mark a new tracer as what a derivative is taken in, so that it moves only by its tangent."""
    if x.form is None and x.derivative_order > 1:
        x.form = ARGUMENT
    return x


def recorded(op: Primitive, *operands: Tensor, **params: object) -> Tensor | None:
    """The form rule that gives a result its `Origin`, where that may explain a zero."""
    depth, squared = -1, False
    for x in operands:
        if type(origin := x.form) is Origin:
            depth, squared = max(depth, origin.depth), squared or origin.squared
    is_square = op in _PRODUCTS and may_be_square(op, operands, params)
    if op is contract_op:  # a product of matrices is followed only to the squares that it weighs
        if not (is_square or (squared and any(map(is_product, operands)))):
            return None
    elif op in SHIFTS and not (is_literal(operands[0]) or is_literal(operands[1])):
        # A difference of two is where most zeros come from, and no trail tells whether they move together.
        if depth < 0 or (op is scalar.subtract and not squared):
            return None
    elif depth < 0 and not op.starts_form:
        return None
    y = op.dispatch(*operands, **params)
    if is_square and depth >= _MAX_DEPTH // 2:  # it must leave room for the sum, up to the root
        operands, depth = tuple(map(bare, operands)), 0
    if depth < _MAX_DEPTH and y.form is None and y.derivative_order > 1:
        y.form = Origin(op, operands, params, depth + 1, squared or is_square or op in _PEAKED)
    return y


def bare(x: Tensor) -> Tensor:
    return x.with_form(None) if isinstance(x, Tracer) and x.form else x


def may_be_flat(x: Tensor) -> bool:
    """Whether its trail shows a square, a constant that may cancel, or an op that holds programs."""
    origin = x.form
    return type(origin) is Origin and (origin.squared or origin.op in SHIFTS or origin.op in LOGARITHMS)


def is_product(x: Tensor) -> bool:
    return type(x.form) is Origin and x.form.squared and x.form.op in (scalar.square, *SCALINGS)


def may_be_square(op: AnyOp, operands: Sequence[Tensor | Atom], params: Params) -> bool:
    if op is scalar.square or op not in _PRODUCTS:
        return op is scalar.square
    a, b = operands
    if a.spec.size != b.spec.size or not (isinstance(a, _TRACED) and isinstance(b, _TRACED)):
        return False
    if op is scalar.multiply:
        return True
    terms = zip(params["labels"], operands)
    left, right = ({label for label, size in zip(term, x.spec.shape) if size > 1} for term, x in terms)
    return left == right


for _op in _RECORDED:
    _op.def_form(functools.partial(recorded, _op))
    _op.starts_form = _op in _STARTS or _op in (*SHIFTS, *LOGARITHMS, *_PEAKED)


def sealed(op: MultiPrimitive) -> None:
    """Mark the results of an op that holds programs. No trail leads into those, so any zero may be flat."""

    def mark(*operands: Tensor, **params: object) -> Sequence[Tensor]:
        results = op.dispatch(*operands, **params)
        for y in results:
            if y.form is None and dt.is_inexact(y.dtype) and y.derivative_order > 1:
                y.form = SEALED
        return results

    op.def_form(mark)
    op.starts_form = True


for _holder in (scan_op, while_op, cond_op, checkpoint_op):
    sealed(_holder)


# Across `jit`


@per_program
def _gives_squares(program: Program) -> bool:
    squared: set[Atom] = set()
    for op, inputs, outputs, params in program.equations:
        is_flat = may_be_square(op, inputs, params) or op in _PEAKED or (op.compiled and op.starts_form)
        if is_flat or (op in _RECORDED and not squared.isdisjoint(inputs)):
            squared.update(outputs)
    return not squared.isdisjoint(program.outputs)


@per_program
def has_unexplained_root(program: Program) -> bool:
    """Whether the trail of a root in it leads to its inputs."""
    reached: set[Atom] = set(program.inputs)
    for op, inputs, outputs, params in program.equations:
        if (op is probe and inputs[0] in reached) or (
            op is kink and params.get("unseen") and inputs[1] in reached
        ):
            return True
        if op in _RECORDED and op is not contract_op and not reached.isdisjoint(inputs):
            reached.update(outputs)
    return False


@call.def_form
def _call(*operands: Tensor, program: Program) -> Sequence[Tensor] | None:
    """A trail leads into a program and out of it, if the program is run op by op."""
    if not any(x.derivative_order > 1 for x in operands):
        return None
    if any(map(may_be_flat, operands)) and has_unexplained_root(program):
        return tuple(program.evaluate(*operands))
    if not _gives_squares(program):
        return None
    if is_staging():
        return tuple(program.evaluate(*operands))
    if program.has_effects:
        return None
    results = call.dispatch(*operands, program=program)  # compiled; only a root will ask for its ops
    inputs = [bare(x) for x in operands]
    for index, y in enumerate(results):
        if y.derivative_order > 1:
            y.form = Origin(call, inputs, {"program": program}, 0, True, index)
    return results


call.starts_form = True
