"""What can move the zero of a traced tensor, as far as the ops that made it show.

A root of `u` has a kink where `u` is 0, and a second derivative there is right only if `u` stays 0 to second
order. Its tangent cannot tell: that of `x * x` is 0 at 0 too. So a tensor that may be differentiated twice
remembers its `Origin`, and `watches` follows that back to tensors whose tangents do tell, such as `x`. Where
the trail ends without an answer, every direction counts as moving the zero.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.staging import is_literal
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.call import call
from pullback.ops.contract import contract_op
from pullback.ops.kinks import Watch, in_shape_of, is_nowhere, is_zero, kink, watched
from pullback.ops.origins import (
    ARGUMENT,
    EXTREMA,
    QUOTIENTS,
    REARRANGING,
    SCALINGS,
    STEPS,
    SUMS,
    Origin,
    bare,
    is_product,
    may_be_flat,
)

_MAX_STEPS = 64  # tensors that one search visits; each may add a mask and a kink to the program
_NEAR = 6  # of those, within which a program's input is followed out of the program
_IRRATIONAL = 0.5**0.5  # a weight that no program is likely to cancel

_LINEAR = frozenset(
    [*SUMS, *EXTREMA, scalar.where, scalar.add, scalar.subtract, scalar.negative, scalar.real, scalar.cast]
)


class _Lead(NamedTuple):
    """The zero moves if `x` does, where `at` holds."""

    x: Tensor
    at: Tensor


def _is_captured(x: Tensor) -> bool:
    """Then its trail is not followed: a body must capture no more than it reads."""
    return x._trace.level < state.trace.level


def slope_watch(x: Tensor, at: Tensor) -> Watch:
    """For a zero of `x` under `abs` or a norm, which is watched by its tangent and its curvature."""
    return Watch(x, at, flat=_is_captured(x) and may_be_flat(x))


def watches(x: Tensor, at: Tensor) -> list[Watch]:
    """What fires along every direction that moves `x`, at first or second order, where `at` holds."""
    if is_nowhere(at):
        return []
    found, queue, steps = list[Watch](), deque([_Lead(x, at)]), 0
    while queue:
        x, at = lead = queue.popleft()
        origin, steps = x.form, steps + 1
        if not (_moves(x) and at.size and x.size):
            continue
        if _is_captured(x):
            found.append(Watch(x, at, flat=True, unseen=origin is None))
        elif origin is ARGUMENT:
            found.append(Watch(x, at))
        elif type(origin) is Origin and origin.op and steps <= _MAX_STEPS:
            for step in _back(origin, lead):
                if isinstance(step, Watch):
                    found.append(step)
                else:
                    queue.append(step)
        else:
            found.append(Watch(bare(x), at, flat=True, unseen=origin is None and steps < _NEAR))
    return found


def _back(origin: Origin, lead: _Lead) -> Iterator[_Lead | Watch]:
    """One op back along a trail.

    A watch fires only if both derivatives reach its tensor. So what an op's own curvature adds is watched on
    its result, or on all its operands together: in a mixed derivative, each may be reached by just one.
    """
    op, operands, params = origin[:3]
    y, at = lead
    moving = [x for x in operands if _moves(x)]
    if op in STEPS and not (op is scalar.sign and dt.is_complex(y.dtype)):
        return  # no derivative passes
    if op is call:
        yield _Lead(params["program"].evaluate(*operands)[origin.result], at)
    elif op is scalar.square or op in SCALINGS:
        yield from _factors(operands[0], operands[-1], lead)
    elif op is contract_op:
        yield from _terms(origin, _Lead(y, in_shape_of(y, at)))
    elif op in _LINEAR:
        yield from (_Lead(x, mask) for x, mask in _sources(origin, y, at))
    elif op in QUOTIENTS:
        stays = is_zero(operands[0])
        yield from (_Lead(operands[0], at & stays), Watch(bare(y), at & ~stays, flat=True))
    elif len(moving) == 1:
        yield from (Watch(moving[0], at), _Lead(moving[0], at))
    else:
        yield Watch(bare(y), at, flat=True)


def _sources(origin: Origin, y: Tensor, at: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each moving operand, and where `y` depends on it."""
    op, operands, params = origin[:3]
    assert op is not None
    if op in REARRANGING:
        (x,) = operands
        yield x, op.transpose_rules[0](in_shape_of(y, at), x.spec, **params) if at.ndim else at
        return
    if op in SUMS:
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
        elif op in EXTREMA:
            yield x, at & (x == y)
        else:
            yield x, at


def _moves(x: Tensor) -> bool:
    return x.derivative_order > 0 and dt.is_inexact(x.dtype)


def _either(a: Tensor, b: Tensor) -> Tensor:
    """What moves if one of them does."""
    return a if a is b else scalar.add(bare(a), scalar.zmul.lifted(bare(b), _IRRATIONAL))


def _factors(a: Tensor, b: Tensor, lead: _Lead) -> Iterator[_Lead | Watch]:
    """`(ab)'' = a''b + 2a'b' + ab''`, of which only the middle term is left where both are 0."""
    y, at = lead
    if not (a.derivative_order and b.derivative_order):
        x, factor = (a, b) if a.derivative_order else (b, a)
        yield _Lead(x, at if is_literal(factor) and factor.data else at & ~is_zero(factor))
        return
    both = at & is_zero(a) if a is b else at & is_zero(a) & is_zero(b)
    if alike := a.spec is b.spec:
        yield slope_watch(_either(a, b), both)
    cancelled = at & ~is_zero(y)  # a product that is not 0
    yield Watch(bare(y), cancelled if alike else cancelled | both, flat=True)
    for x, other in [] if a is b else [(a, b), (b, a)]:
        yield _Lead(x, at & is_zero(x) & ~is_zero(other))


def _terms(origin: Origin, lead: _Lead) -> Iterator[_Lead | Watch]:
    """As `_factors`, for a contraction: of two alike, or of squares and their weights."""
    (a, b), params, (y, at) = origin.operands, origin.params, lead
    side = int(not is_product(a) and is_product(b))  # of the operand that must be 0 for all to stay so
    x, ones = origin.operands[side], [views.broadcasted(views.literal(1, z.dtype), z.shape) for z in (a, b)]
    pair = (a.spec, ones[1]) if side == 0 else (ones[0], b.spec)
    summed = ~is_zero(contract_op.transpose_rules[side](at.astype(y.dtype), *pair, **params))
    if is_product(x):
        yield _Lead(x, summed)
        moved = [(~is_zero(z)).astype(y.dtype) if z is x else one for z, one in zip((a, b), ones)]
    elif a.spec is b.spec:
        yield Watch(_either(a, b), summed & is_zero(a) & is_zero(b))
        moved = [(~(is_zero(a) & is_zero(b))).astype(y.dtype), ones[1]]
    else:
        yield Watch(bare(y), at, flat=True)
        return
    yield Watch(bare(y), at & ~is_zero(contract_op(*moved, **params)), flat=True)


@kink.def_form
def _kink(y: Tensor, x: Tensor, at: Tensor, *, flat: bool = False, unseen: bool = False) -> Tensor | None:
    """A root that was traced in `jit` or `vmap` learns here how its operand was made outside."""
    return watched(y, watches(x, at)) if unseen and may_be_flat(x) else None
