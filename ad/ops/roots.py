"""Exact derivatives for the even powers of `abs`, norms and square roots, at their zeros.

The chain rule cannot give them: it has lost `sign(0) ** 2` before it meets the square. So a traced root
remembers, as its `form`, how to compute its square without the root. Scaling, views and `where` hand that
on; a product of two roots that are equal, or an even power, uses it. Any other op sees the root through
`kink`, which warns. `trails.py` finds what moves the zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.caching import exact_key
from pullback.core.primitive import F, Primitive, Rule
from pullback.core.staging import is_literal
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor, Tracer
from pullback.ops import scalar, trails, views
from pullback.ops.assemble import concatenate
from pullback.ops.contract import contract_op
from pullback.ops.gather import gather
from pullback.ops.gemm import Conj, Labels
from pullback.ops.kinks import Watch, is_zero, watched
from pullback.ops.reduce import reduce_min, reduce_sum

Thunk = Callable[[], Tensor]
Watches = Callable[[Tensor], list[Watch]]  # for the elements in a mask

_MAX_DEPTH = 16  # ops that a form is handed through: it keeps their operands alive, and recurses on them


class Radical(NamedTuple):
    """A root before any scaling. Those of equal `identity` are equal."""

    identity: Hashable
    sources: Sequence[object]  # keeps alive what `identity` holds the ids of
    value: Tensor
    square: Thunk
    watches: Watches | None = None


class Root(NamedTuple):
    """The form of `factor() * radical.value`, which is `plain` without its form and its kinks."""

    plain: Tensor
    radical: Radical
    factor: Thunk | None
    watches: tuple[Watch, ...]
    depth: int


def kinked(value: Tensor, *xs: Tensor, square: Thunk | None = None, name: Hashable = None) -> Tensor:
    """`value`, declared to be a norm of `xs`, which it broadcasts against: it has a kink where it is 0.

    A second derivative there warns. If `square()` computes `value ** 2` smoothly, even powers use it.
    Calls with one `name`, the same `xs` and results of one shape count as equal, as in `abs(x) * abs(x)`.
    """
    if value.derivative_order < 2:  # the first derivative of an even power is right as it is
        return value

    def watches(at: Tensor) -> list[Watch]:
        return [trails.slope_watch(x, at) for x in xs]

    if square is None:
        return watched(value, watches(is_zero(value)))
    return _root(name or id(value), value, xs, square, watches)


def square_root(x: Tensor, y: Tensor) -> Tensor:
    """`y`, declared to be the square root of `x`, so that its square has the derivatives of `x`."""
    if not y.derivative_order:
        return y

    def watches(at: Tensor) -> list[Watch]:
        if isinstance(x.form, Root) and x.form.radical.watches and not x.form.factor:
            return []  # its own kinks tell
        return trails.watches(x, at)

    def square() -> Tensor:
        return scalar.where(is_zero(y), x + 0.0, scalar.square(y))

    return _root("sqrt", y, [x], square, watches if y.derivative_order > 1 else None)


def steep(y: Tensor, x: Tensor, at: Thunk) -> Tensor:
    """`y`, declared to be like a root of `x` where `at()` holds: a second derivative there warns."""
    if y.derivative_order < 2 or not x.derivative_order or isinstance(x.form, Root):  # that has its own kinks
        return y
    return watched(y, trails.watches(x, at()))


def _root(
    name: Hashable, value: Tensor, xs: Sequence[Tensor], square: Thunk, watches: Watches | None
) -> Tensor:
    radical = Radical((name, value.spec, *map(id, xs)), xs, value, _once(square), watches)
    return _with_form(Root(value, radical, None, tuple(watches(is_zero(value)) if watches else ()), 0))


def _plain(x: Tensor) -> Tensor:
    return x.form.plain if isinstance(x.form, Root) else x


def _once(compute: Thunk) -> Thunk:
    """`compute`, run at most once, and in the program that is now being staged."""
    trace, results = state.trace, dict[bool, Tensor]()

    def result() -> Tensor:
        if state.recording not in results:
            with setting("trace", trace):
                results[state.recording] = compute()
        return results[state.recording]

    return result


def _with_form(root: Root) -> Tensor:
    y = watched(root.plain, root.watches)
    return y.with_form(root) if isinstance(y, Tracer) and root.depth < _MAX_DEPTH else y


def _square_of(root: Root) -> Tensor:
    return _product_of_twins(root, root)


def _product_of_twins(a: Root, b: Root) -> Tensor:
    """The product of two roots that are equal. Away from zero it is the plain one, which keeps its range."""
    smooth, factors = a.radical.square(), [root.factor() for root in (a, b) if root.factor]
    if not factors:
        return smooth
    smooth = functools.reduce(scalar.zmul, factors, smooth)
    return scalar.where(is_zero(a.radical.value), smooth, scalar.multiply(a.plain, b.plain))


def _derived(plain: Tensor, identity: Hashable, square: Thunk, *roots: Root) -> Root:
    """The form of what some op makes of `roots`, as a radical of its own."""
    watches = tuple(watch for root in roots for watch in root.watches)
    radical = Radical(identity, roots, plain, _once(square))
    return Root(plain, radical, None, watches, 1 + sum(root.depth for root in roots))


def _scaled(op: Primitive, root: Root, other: Tensor) -> Tensor:
    """`root * other` or `root / other`."""

    def factor() -> Tensor:
        return op(root.factor() if root.factor else views.literal(1, other.dtype), other)

    return _with_form(root._replace(plain=op(root.plain, other), factor=_once(factor), depth=root.depth + 1))


def _for_roots(*ops: Primitive) -> Callable[[F], F]:
    """Declare `rule(op, *operands, **params)` for where an operand is a root. It may return None."""

    def declare(rule: F) -> F:
        def form_rule(op: Primitive, otherwise: Rule | None, *operands: Tensor, **params: object) -> object:
            for x in operands:
                if type(x.form) is Root and (y := rule(op, *operands, **params)) is not None:
                    return y
            return otherwise and otherwise(*operands, **params)

        for op in ops:
            op.def_form(functools.partial(form_rule, op, op.form_rule))
        return rule

    return declare


@_for_roots(scalar.square)
def _square(op: Primitive, x: Tensor) -> Tensor:
    return _square_of(x.form)


@_for_roots(scalar.multiply)
def _multiply(op: Primitive, a: Tensor, b: Tensor) -> Tensor:
    first, second = a.form, b.form
    if not isinstance(second, Root):
        return _scaled(op, first, b)
    if not isinstance(first, Root):
        return _scaled(op, second, a)
    if first.radical.identity == second.radical.identity:
        return _product_of_twins(first, second)
    plain = op(first.plain, second.plain)

    def square() -> Tensor:
        smooth = scalar.zmul(_square_of(first), _square_of(second))
        return scalar.where(is_zero(plain), smooth, scalar.square(plain))

    return _with_form(_derived(plain, id(plain), square, first, second))


@_for_roots(scalar.divide)
def _divide(op: Primitive, a: Tensor, b: Tensor) -> Tensor | None:
    return _scaled(op, a.form, b) if isinstance(a.form, Root) else None


@_for_roots(scalar.equal, scalar.not_equal, scalar.less, scalar.less_equal, scalar.stop_gradient)
def _without_derivative(op: Primitive, *operands: Tensor) -> Tensor:
    """An op that reads values alone need not meet the kinks."""
    return op(*map(_plain, operands))


@_for_roots(scalar.negative)
def _negative(op: Primitive, x: Tensor) -> Tensor:
    return _scaled(scalar.multiply, x.form, views.literal(-1, x.dtype))


@_for_roots(scalar.pow)
def _pow(op: Primitive, base: Tensor, exponent: Tensor) -> Tensor | None:
    root = base.form
    if not isinstance(root, Root) or dt.is_complex(base.dtype) or not exponent.size:
        return None
    if is_literal(exponent) and not (0 < exponent.data < math.inf and exponent.data % 2 == 0):
        return None
    even = (exponent > 0) & (exponent % 2 == 0)
    smooth = scalar.pow(_square_of(root), 0.5 * exponent)
    y = scalar.where(even & is_zero(root.plain), smooth, scalar.pow(root.plain, exponent))
    if is_literal(exponent):
        return y
    all_even = reduce_min(even, axes=tuple(range(even.ndim)), keepdims=False) if even.ndim else even
    return watched(y, [watch._replace(at=watch.at & ~all_even) for watch in root.watches])


@_for_roots(scalar.where)
def _where(op: Primitive, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    plain = scalar.where(condition, _plain(a), _plain(b))
    roots = []
    for x, taken in ((a, condition), (b, ~condition)):
        if isinstance(root := x.form, Root):
            watches, value = root.radical.watches, root.radical.value
            if watches and value.shape == plain.shape:  # the side that is not taken has no kink
                root = root._replace(watches=tuple(watches(is_zero(value) & taken)))
            roots.append(root)

    def square() -> Tensor:
        return scalar.where(condition, scalar.square(a), scalar.square(b))

    return _with_form(_derived(plain, id(plain), square, *roots))


@_for_roots(views.reshape, views.transpose, views.broadcast, views.slice_, gather, scalar.cast)
def _moved(op: Primitive, x: Tensor, *indices: Tensor, **params: object) -> Tensor | None:
    """An op that commutes with squaring."""
    root = x.form
    if not isinstance(root, Root) or not dt.is_inexact(params.get("dtype", x.dtype)):
        return None
    plain = op(root.plain, *indices, **params)
    source = id(root.plain) if root.factor else root.radical.identity
    identity = (source, op, exact_key(params), *map(id, indices))
    return _with_form(_derived(plain, identity, lambda: op(_square_of(root), *indices, **params), root))


@_for_roots(scalar.complex)
def _complex(op: Primitive, re: Tensor, im: Tensor) -> Tensor | None:
    return _moved(op, re, im) if is_literal(im) and im.data == 0 else None


@_for_roots(concatenate)
def _concatenate(op: Primitive, *parts: Tensor, axis: int) -> Tensor:
    plain, roots = op(*map(_plain, parts), axis=axis), [x.form for x in parts if isinstance(x.form, Root)]
    return _with_form(_derived(plain, id(plain), lambda: op(*map(scalar.square, parts), axis=axis), *roots))


@_for_roots(contract_op)
def _contract(op: Primitive, a: Tensor, b: Tensor, *, labels: Labels, conj: Conj) -> Tensor | None:
    """A product such as `r @ r`, whose operands have the same labels."""
    (left, right, out), first, second = labels, a.form, b.form
    if left != right or any(conj) or list(out) != [label for label in left if label in out]:
        return None
    are_roots = isinstance(first, Root) and isinstance(second, Root)
    if not are_roots or first.radical.identity != second.radical.identity:
        return None
    axes = tuple(axis for axis, label in enumerate(left) if label not in out)
    return reduce_sum(_product_of_twins(first, second), axes=axes, keepdims=False)
