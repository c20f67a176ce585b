"""What can move the zero of a traced tensor, as far as the ops that made it show.

A root of `u` has a kink where `u` is 0, and a second derivative there is right only if `u` stays 0 to second
order. Its tangent cannot tell: that of `x * x` is 0 at 0 too. So a tensor that may be differentiated twice
remembers its `Origin`, and `watches` follows that back to tensors whose tangents do tell, such as `x`. Where
the trail ends without an answer, every direction counts as moving the zero.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.primitive import AnyOp, Params, Primitive
from pullback.core.program import Atom, Program, Var
from pullback.core.staging import is_literal, is_staging
from pullback.core.tensor import Tensor, Tracer
from pullback.ops import assemble, gather, scalar, views
from pullback.ops.call import call
from pullback.ops.contract import contract_op
from pullback.ops.cumulative import cumulative_sum
from pullback.ops.higher_order import per_program
from pullback.ops.kinks import Watch, in_shape_of, is_zero, kink, watched
from pullback.ops.reduce import reduce_sum

_MAX_DEPTH = 48  # ops that a trail goes back, and so keeps the operands of alive
_MAX_STEPS = 64  # tensors that one search visits; each may add a mask and a kink to the program
_NEAR = 6  # ops that a search goes back if it only looks for visible squares

_IRRATIONAL = 0.5**0.5  # a weight that no program is likely to cancel

_TRACED = Tracer, Var
_SCALINGS = scalar.multiply, scalar.zmul
_PRODUCTS = frozenset([scalar.square, scalar.multiply, contract_op])
_QUOTIENTS = scalar.divide, scalar.zdiv
_EXTREMA = scalar.maximum, scalar.minimum
_LOGARITHMS = scalar.log, scalar.log2, scalar.log10, scalar.acos, scalar.acosh  # they are 0 at 1
# Linear ops that add up some of their operands' elements. The first ones may leave zeros that nothing moves.
_FILLS = assemble.concatenate, assemble.unslice, assemble.update_slice, gather.scatter_add, gather.scatter_set
_REARRANGING = views.reshape, views.transpose, reduce_sum  # their transposes take a mask as it is
_SUMS = frozenset([*_FILLS, *_REARRANGING, views.broadcast, views.slice_, gather.gather, cumulative_sum])
_LINEAR = frozenset(
    [*_SUMS, *_EXTREMA, scalar.where, scalar.add, scalar.subtract, scalar.negative, scalar.real, scalar.cast]
)
_STEPS = scalar.stop_gradient, scalar.floor, scalar.ceil, scalar.trunc, scalar.floor_divide, scalar.sign
_STARTS = frozenset([*_STEPS, scalar.square, scalar.where, contract_op, scalar.multiply, *_EXTREMA, *_FILLS])
_SHIFTS = frozenset([scalar.add, scalar.subtract])
_RECORDED = frozenset([*scalar.PUBLIC, scalar.cast, *_SCALINGS, *_QUOTIENTS, *_STARTS, *_SUMS])


class Origin(NamedTuple):
    """The form of `op(*operands, **params)`, or of its result of number `result`. An argument has no op."""

    op: AnyOp | None
    operands: Sequence[Tensor]
    params: Params
    depth: int
    squared: bool  # whether the trail holds what may be a square
    result: int = 0


_ARGUMENT = Origin(None, (), {}, 0, False)


def as_argument(x: Tensor) -> Tensor:
    """Mark a new tracer as what a derivative is taken in, so that it moves only by its tangent."""
    if x.form is None and x.derivative_order > 1:
        x.form = _ARGUMENT
    return x


def recorded(op: Primitive, *operands: Tensor, **params: object) -> Tensor | None:
    """The form rule that gives a result its `Origin`, where that may explain a zero."""
    depth, squared = -1, False
    for x in operands:
        if type(origin := x.form) is Origin:
            depth, squared = max(depth, origin.depth), squared or origin.squared
    is_square = op in _PRODUCTS and _may_be_square(op, operands, params)
    if op is contract_op:  # a product of matrices is followed only to the squares that it weighs
        if not (is_square or (squared and any(map(_is_product, operands)))):
            return None
    elif op in _SHIFTS and not (is_literal(operands[0]) or is_literal(operands[1])):
        # A difference of two is where most zeros come from, and no trail tells whether they move together.
        if depth < 0 or (op is scalar.subtract and not squared):
            return None
    elif depth < 0 and not op.starts_form:
        return None
    y = op.dispatch(*operands, **params)
    if is_square and depth >= _MAX_DEPTH // 2:  # it must leave room for the sum, up to the root
        operands, depth = tuple(map(_bare, operands)), 0
    if depth < _MAX_DEPTH and y.form is None and y.derivative_order > 1:
        y.form = Origin(op, operands, params, depth + 1, squared or is_square)
    return y


def _bare(x: Tensor) -> Tensor:
    return x.with_form(None) if isinstance(x, Tracer) and x.form else x


def _is_product(x: Tensor) -> bool:
    return type(x.form) is Origin and x.form.squared and x.form.op in (scalar.square, *_SCALINGS)


def _may_be_square(op: AnyOp, operands: Sequence[Tensor | Atom], params: Params) -> bool:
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
    _op.starts_form = _op in _STARTS or _op in _SHIFTS or _op in _LOGARITHMS


# Across `jit`


@per_program
def _gives_squares(program: Program) -> bool:
    squared: set[Atom] = set()
    for op, inputs, outputs, params in program.equations:
        if _may_be_square(op, inputs, params) or (op in _RECORDED and not squared.isdisjoint(inputs)):
            squared.update(outputs)
    return not squared.isdisjoint(program.outputs)


@per_program
def _has_unexplained_root(program: Program) -> bool:
    return any(op is kink and params.get("unseen") for op, _, _, params in program.equations)


@call.def_form
def _call(*operands: Tensor, program: Program) -> Sequence[Tensor] | None:
    """A trail leads into a program and out of it, if the program is run op by op."""
    if not any(x.derivative_order > 1 for x in operands):
        return None
    if any(type(x.form) is Origin and x.form.squared for x in operands) and _has_unexplained_root(program):
        return tuple(program.evaluate(*operands))
    if not _gives_squares(program):
        return None
    if is_staging():
        return tuple(program.evaluate(*operands))
    if program.has_effects:
        return None
    results = call.dispatch(*operands, program=program)  # compiled; only a root will ask for its ops
    bare = [_bare(x) for x in operands]
    for index, y in enumerate(results):
        if y.derivative_order > 1:
            y.form = Origin(call, bare, {"program": program}, 0, True, index)
    return results


call.starts_form = True


@kink.def_form
def _kink(y: Tensor, x: Tensor, at: Tensor, *, flat: bool = False, unseen: bool = False) -> Tensor | None:
    """A root that was traced in `jit` or `vmap` learns here how its operand was made outside."""
    return watched(y, watches(x, at)) if unseen and type(x.form) is Origin and x.form.squared else None


# The search


class _Lead(NamedTuple):
    """The zero moves if `x` does, where `at` holds. With a `reach`, only squares that near count."""

    x: Tensor
    at: Tensor
    reach: int | None


def watches(x: Tensor, at: Tensor) -> list[Watch]:
    """What fires along every direction that moves `x`, at first or second order, where `at` holds."""
    return _search(_Lead(x, at, None))


def visible_watches(x: Tensor, at: Tensor) -> list[Watch]:
    """As `watches`, for a zero that is taken to have a slope unless the last few ops show that it is flat."""
    return [Watch(x, at), *_search(_Lead(x, at, _NEAR))]


def _search(start: _Lead) -> list[Watch]:
    found, queue, steps = list[Watch](), deque([start]), 0
    while queue:
        x, at, reach = lead = queue.popleft()
        origin, steps = x.form, steps + 1
        if not (_moves(x) and at.size and x.size):
            continue
        if origin is _ARGUMENT:
            found += [Watch(x, at)] if reach is None else []
        elif type(origin) is Origin and steps <= _MAX_STEPS and reach != 0:
            for step in _back(origin, lead):
                (found if isinstance(step, Watch) else queue).append(step)  # type: ignore[arg-type]
        elif reach is None:
            unseen = origin is None and steps < _NEAR
            found.append(Watch(_bare(x), at, flat=True, unseen=unseen))
    return found


def _back(origin: Origin, lead: _Lead) -> Iterator[_Lead | Watch]:
    """One op back along a trail.

    A watch fires only if both derivatives reach its tensor. So what an op's own curvature adds is watched on
    its result, or on all its operands together: in a mixed derivative, each may be reached by just one.
    """
    op, operands, params = origin[:3]
    y, at, reach = lead
    nearer, moving = reach and reach - 1, [x for x in operands if _moves(x)]
    if op in _STEPS and not (op is scalar.sign and dt.is_complex(y.dtype)):
        return  # no derivative passes
    if op is call:
        yield lead._replace(x=params["program"].evaluate(*operands)[origin.result])
    elif op is scalar.square or op in _SCALINGS:
        yield from _factors(operands[0], operands[-1], _Lead(y, at, nearer))
    elif op is contract_op:
        yield from _terms(origin, _Lead(y, in_shape_of(y, at), nearer))
    elif reach is not None:
        if op in _LOGARITHMS or (op in _SHIFTS and any(map(is_literal, operands))):
            # As in `1 - cos(x)`, a constant has cancelled, and the rest may be at its peak.
            yield from (_Lead(x, at & ~is_zero(x), None) for x in moving)
        elif any(map(_shows_more, operands)):
            sources = _sources(origin, y, at)
            yield from (_Lead(x, mask & is_zero(x), nearer) for x, mask in sources if _shows_more(x))
    elif op in _LINEAR:
        yield from (_Lead(x, mask, None) for x, mask in _sources(origin, y, at))
    elif op in _QUOTIENTS:
        stays = is_zero(operands[0])
        yield from (_Lead(operands[0], at & stays, None), Watch(_bare(y), at & ~stays, flat=True))
    elif len(moving) == 1:
        yield from (Watch(moving[0], at), _Lead(moving[0], at, None))
    else:
        yield Watch(_bare(y), at, flat=True)


def _sources(origin: Origin, y: Tensor, at: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each moving operand, and where `y` depends on it."""
    op, operands, params = origin[:3]
    assert op is not None
    if op in _REARRANGING:
        (x,) = operands
        yield x, op.transpose_rules[0](in_shape_of(y, at), x.spec, **params) if at.ndim else at
        return
    if op in _SUMS:
        ((linear, rule),), ones = op.transpose_rules.items(), in_shape_of(y, at).astype(y.dtype)
        if isinstance(linear, int):
            counts = [rule(ones, operands[0].spec, *operands[1:], **params)]
        else:
            counts = rule(ones, *operands, **params)
        yield from ((x, ~is_zero(count)) for x, count in zip(operands, counts) if _moves(x))
        return
    for i, x in enumerate(operands):
        if not _moves(x):
            continue
        if op is scalar.where:
            yield x, at & (operands[0] if i == 1 else ~operands[0])
        elif op in _EXTREMA:
            yield x, at & (x == y)
        else:
            yield x, at


def _moves(x: Tensor) -> bool:
    return x.derivative_order > 0 and dt.is_inexact(x.dtype)


def _either(a: Tensor, b: Tensor) -> Tensor:
    """What moves if one of them does."""
    return a if a is b else scalar.add(_bare(a), scalar.zmul.lifted(_bare(b), _IRRATIONAL))


def _factors(a: Tensor, b: Tensor, lead: _Lead) -> Iterator[_Lead | Watch]:
    """`(ab)'' = a''b + 2a'b' + ab''`, of which only the middle term is left where both are 0."""
    y, at, reach = lead
    if not (a.derivative_order and b.derivative_order):
        x, factor = (a, b) if a.derivative_order else (b, a)
        yield _Lead(x, at if is_literal(factor) and factor.data else at & ~is_zero(factor), reach)
        return
    both = at & is_zero(a) if a is b else at & is_zero(a) & is_zero(b)
    if alike := a.spec is b.spec:
        yield from (Watch(_either(a, b), both), _Lead(a, both, _NEAR if reach is None else reach))
    if reach is None:  # a product that is not 0 has been cancelled
        cancelled = at & ~is_zero(y)
        yield Watch(_bare(y), cancelled if alike else cancelled | both, flat=True)
    for x, other in [] if a is b else [(a, b), (b, a)]:
        if reach is None or _shows_more(x):
            yield _Lead(x, at & is_zero(x) & ~is_zero(other), reach)


def _shows_more(x: Tensor) -> bool:
    """Whether a search for visible squares may find any behind `x`."""
    origin = x.form
    return type(origin) is Origin and (origin.squared or origin.op in _SHIFTS or origin.op in _LOGARITHMS)


def _terms(origin: Origin, lead: _Lead) -> Iterator[_Lead | Watch]:
    """As `_factors`, for a contraction: of two alike, or of squares and their weights."""
    (a, b), params, (y, at, reach) = origin.operands, origin.params, lead
    is_square = _may_be_square(contract_op, (a, b), params)
    if reach is not None and not is_square:
        return
    side = int(not _is_product(a) and _is_product(b))  # of the operand that must be 0 for all to stay so
    x, ones = origin.operands[side], [views.broadcasted(views.literal(1, z.dtype), z.shape) for z in (a, b)]
    pair = (a.spec, ones[1]) if side == 0 else (ones[0], b.spec)
    summed = ~is_zero(contract_op.transpose_rules[side](at.astype(y.dtype), *pair, **params))
    if _is_product(x):
        yield _Lead(x, summed, reach)
        moved = [(~is_zero(z)).astype(y.dtype) if z is x else one for z, one in zip((a, b), ones)]
    elif a.spec is b.spec:
        yield Watch(_either(a, b), summed & is_zero(a) & is_zero(b))
        moved = [(~(is_zero(a) & is_zero(b))).astype(y.dtype), ones[1]]
    else:
        yield from (
            Watch(a, summed & is_zero(a)),
            *([Watch(_bare(y), at, flat=True)] if reach is None else []),
        )
        return
    if reach is None:
        yield Watch(_bare(y), at & ~is_zero(contract_op(*moved, **params)), flat=True)
