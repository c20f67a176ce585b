"""The warning for a second derivative that is taken at the zero of `abs`, a norm or a square root.

`kink(y, x, at)` is `y`, which has a kink in `x` where `at` holds. It changes no value and no first
derivative, so compiled programs hold nothing of it. Its jvp is `push`, and the transpose of that adds
`pull`, which is zero. Only their own derivatives do work: they look at whether the direction moves `x`.
With `flat=True` any direction counts, since `x` may move at second order alone, as `cos` does at 0.
Otherwise `at` is a level from `probe`, which finds the elements that do: see `transforms/curvature.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.eager import is_eager
from pullback.core.failure import Failure
from pullback.core.primitive import Primitive, Rule, Unbatched
from pullback.core.spec import Spec, broadcast_shapes
from pullback.core.tensor import Tensor
from pullback.errors import DerivativeWarning
from pullback.ops import core, scalar, views
from pullback.ops.elementwise import add_tangents
from pullback.ops.guard import guard
from pullback.ops.reduce import sum_to_shape

Tangents = Sequence[Tensor | None]

LEVEL = dt.int8  # 0 where there is no kink, 1 where a tangent moves it, and 2 where any direction may

_AT_KINK = Failure(
    DerivativeWarning,
    "a second derivative was taken exactly where abs, hypot, std, a root or a norm is 0 (or at acos, acosh "
    "or asin of 1), along a direction that may move it. The slope there counts as 0, so the result may be "
    "wrong even if the whole function is smooth. Write it in the square (abs(x)**2, sum_of_squares), with a "
    "series near 0 if need be",
)


class Watch(NamedTuple):
    """A root has a kink in `x` where `at` holds."""

    x: Tensor
    at: Tensor
    flat: bool = False  # whether a direction may move the root although the tangent of `x` is zero
    unseen: bool = False  # whether `x` may yet prove to have an origin, when a program is run on it


def watched(y: Tensor, watches: Sequence[Watch]) -> Tensor:
    for x, at, flat, unseen in watches:
        if x.derivative_order and x.size and at.size:
            at = in_shape_of(x, at)
            y = kink(y, x, at if flat else probe(x, at), flat=flat, unseen=unseen)
    return y


def in_shape_of(x: Tensor, at: Tensor) -> Tensor:
    """For each element of `x`, whether `at`, which broadcasts against it, holds anywhere over it."""
    everywhere = views.broadcasted(at, broadcast_shapes("kinked", at.shape, x.shape))
    return (
        everywhere if everywhere.shape == x.shape else sum_to_shape(everywhere.astype(dt.int64), x.shape) != 0
    )


def is_zero(x: Tensor) -> Tensor:
    return scalar.equal(x, views.literal(0, x.dtype))


def is_nowhere(at: Tensor) -> bool:
    """Whether a mask is known to be empty. It looks only where that is free."""
    return is_eager([at]) and at.device.plans_cheaply and not at.any()


def _nothing(like: Tensor) -> Tensor:
    """Negative zeros, which leave every bit of what they are added to."""
    zero = complex(-0.0, -0.0) if dt.is_complex(like.dtype) else -0.0
    return views.broadcasted(views.literal(zero, like.dtype), like.shape)


def _warning(values: Tensor, moves: Tensor) -> Tensor:
    return guard(values, moves, _AT_KINK, views.literal(0, dt.int64))


def _like_first(name: str, value: Rule) -> Primitive:
    op = core.add(Primitive(name, dtypes=dt.INEXACT))
    op.def_infer(lambda first, *others, **_: first)
    op.def_decomposition(value)
    op.def_batch(lambda batched, *operands, **params: op(*views.batch_all(batched, operands), **params))
    return op


def _moves(dx: Tensor, at: Tensor, flat: bool) -> Tensor:
    return at if flat else (at > 1) | ((at > 0) & (dx != 0))


# (x, at, *curved): the level of each element. `curved` are inputs of its program that move at second order.
probe = core.add(Primitive("kink_probe", dtypes=dt.INEXACT))
probe.def_infer(lambda x, at, *curved: at.with_dtype(LEVEL))
probe.def_decomposition(lambda x, at, *curved: at.astype(LEVEL))
probe.starts_form = True


@probe.def_batch
def _probe_batch(batched: Sequence[bool], x: Tensor, at: Tensor, *curved: Tensor) -> Tensor | Unbatched:
    if not any(batched[:2]):
        return Unbatched(probe(x, at, *curved))
    return probe(*views.batch_all(batched[:2], (x, at)), *curved)


kink = _like_first("kink", lambda y, x, at, **_: y)
push = _like_first("kink_push", lambda dy, dx, x, at, **_: dy)
pull = _like_first("kink_pull", lambda x, at, **_: _nothing(x))
alarm = _like_first("kink_alarm", lambda dx, at, flat=False: _warning(_nothing(dx), _moves(dx, at, flat)))

kink.postpones_jvp = True  # an even power never reads the tangent, and must not warn
kink.def_transpose(0)(lambda ct, y, x, at, **_: ct)  # a derivative rule may scale a tangent by a root
pull.def_jvp(lambda t, y, x, at, **params: alarm(t[0], at, **params))
alarm.def_transpose(0)(lambda ct, dx, at, **params: alarm(ct, at, **params))


@kink.def_batch
def _kink_batch(batched: Sequence[bool], *operands: Tensor, **params: bool) -> Tensor:
    return kink(*(views.batch_all(batched, operands) if any(batched[1:]) else operands), **params)


def _pushed(
    dy: Tensor | None, dx: Tensor | None, y: Tensor, x: Tensor, at: Tensor, flat: bool
) -> Tensor | None:
    return dy if dx is None else push(views.zeros(y.spec) if dy is None else dy, dx, x, at, flat=flat)


kink.def_jvp(lambda t, result, y, x, at, flat=False, **_: _pushed(t[0], t[1], y, x, at, flat))


@push.def_transpose(range(2))
def _push_transpose(
    ct: Tensor, dy: Spec | Tensor, dx: Spec | Tensor, x: Tensor, at: Tensor, *, flat: bool
) -> Tangents:
    return ct, pull(x, at, flat=flat), None, None


@push.def_jvp
def _push_jvp(
    t: Tangents, result: Tensor, dy: Tensor, dx: Tensor, x: Tensor, at: Tensor, *, flat: bool
) -> Tensor | None:
    tangent = _pushed(t[0], t[1], dy, x, at, flat)
    if t[2] is None:  # at a fixed point, `push` is merely linear
        return tangent
    # Zero times the guarded tangent: either mode then meets the guard, whatever the cotangent is.
    zeros = scalar.zmul(_warning(t[2], _moves(dx, at, flat)), views.literal(0, x.dtype))
    return add_tangents(tangent, sum_to_shape(zeros, ()).real.astype(dy.dtype))
