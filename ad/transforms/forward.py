"""Forward mode: each tensor carries a tangent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.primitive import AnyOp, Params
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.errors import DTypeError
from pullback.ops.origins import as_argument
from pullback.transforms import boundary
from pullback.transforms.history import History
from pullback.transforms.linear import Tangents, has_jvp, is_inexact, push, transpose
from pullback.transforms.masks import present


class Dual(Tracer):
    __slots__ = ("primal", "tangent")

    def __init__(self, trace: Trace, primal: Tensor, tangent: Tensor) -> None:
        self._trace, self.spec, self.engine, self.weak = trace, primal.spec, primal.engine, primal.weak
        self.primal, self.tangent = primal, tangent

    @property
    def derivative_order(self) -> int:
        return self.primal.derivative_order + (not self._trace.closed)

    def concrete(self, use: str) -> Tensor:
        return self.primal.concrete(use)


class Postponed(Dual):
    """A `Dual` whose tangent is computed when it is first read, which may be never."""

    __slots__ = ("_compute",)

    def __init__(self, trace: Trace, primal: Tensor, compute: Callable[[], Tensor | None]) -> None:
        self._trace, self.spec, self.engine, self.weak = trace, primal.spec, primal.engine, primal.weak
        outer, engine = state.trace, state.engine

        def computed() -> Tensor:
            with setting("trace", outer), setting("engine", engine):
                return boundary.or_zeros(compute(), primal.spec)

        self.primal, self._compute = primal, functools.cache(computed)

    @property
    def tangent(self) -> Tensor:  # type: ignore[override]
        return self._compute()


class ForwardTrace(boundary.Transform):
    def __init__(self) -> None:
        super().__init__()
        self._history = History()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._history.clear()

    def wrap(self, primal: Tensor, tangent: Tensor | None) -> Tensor:
        return primal if tangent is None or not is_inexact(primal) else Dual(self, primal, tangent)

    def primal(self, x: Any) -> Any:
        return x.primal if isinstance(x, Dual) and x._trace is self else x

    def tangent(self, x: Tensor) -> Tensor | None:
        return x.tangent if isinstance(x, Dual) and x._trace is self else None

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        result = self._pushed(op, operands, params)
        self._history.add(self, op, operands, params, op.unpack(result))
        return result

    def _pushed(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        self.check_open()
        primals = [self.primal(x) for x in operands]
        if op.postpones_jvp:
            y = op(*primals, **params)
            return Postponed(
                self, y, lambda: push(op, [*map(self.tangent, operands)], [y], primals, params)[0]
            )
        tangents = [self.tangent(x) for x in operands]
        active = present(tangents)
        pushed: Tangents
        if op.joint_jvp_rule:
            result, tangent = op.joint_jvp_rule(tuple(tangents), *primals, **params)
            results, pushed = op.unpack(result), op.unpack(tangent)
        elif has_jvp(op, active):
            results = op.unpack(op(*primals, **params))
            differentiable = any(map(is_inexact, results))
            pushed = push(op, tangents, results, primals, params) if differentiable else [None] * len(results)
        elif not any(map(is_inexact, op.infer([x.spec for x in primals], params))):
            return op(*primals, **params)
        elif op.vjp_rule:
            result, pull = op.vjp_rule(active, *primals, **params)
            results = op.unpack(result)
            pushed = _transposed_pull(lambda cts: pull(op.pack(cts)), results, tangents)
        else:
            return op.require(op.decomposition, "jvp")(*operands, **params)
        return op.pack([self.wrap(y, t) for y, t in zip(results, pushed, strict=True)])


def _transposed_pull(
    pull: Callable[[Tangents], Tangents], results: Sequence[Tensor], tangents: Tangents
) -> Tangents:
    """The tangents of `results`, from a rule that only pulls cotangents back."""
    live = [i for i, y in enumerate(results) if is_inexact(y)]
    used: list[Tensor] = []

    def linear(*cotangents: Tensor) -> list[Tensor]:
        given = dict(zip(live, cotangents))
        pulled = pull([given.get(i) for i in range(len(results))])
        pairs = [(ct, t) for ct, t in zip(pulled, tangents, strict=True) if ct is not None and t is not None]
        used.extend(t for _, t in pairs)  # filled before `transpose` reads it
        return [ct for ct, _ in pairs]

    found = dict(zip(live, transpose(linear, [results[i].spec for i in live], used)))
    return [found.get(i) for i in range(len(results))]


def jvp_flat(
    f: Callable[..., Sequence[Tensor]], primals: Sequence[Tensor], tangents: Tangents
) -> tuple[list[Tensor], list[Tensor | None]]:
    """`jvp` on sequences of tensors, where an absent tangent is None."""
    with ForwardTrace() as trace:
        results = f(*map(trace.wrap, primals, tangents))
    return [trace.primal(y) for y in results], [trace.tangent(y) for y in results]


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`fun(*primals)` and its derivative along `tangents`; with `has_aux`, its extra result too."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("jvp: primals and tangents must be tuples with one entry per argument, as in (x,)")
    with following(tree.leaves((primals, tangents))):
        xs, structure = boundary.flatten("jvp", tuple(primals))
        ts = boundary.matching("jvp: tangents", structure, tuple(tangents), [x.spec for x in xs])
        boundary.warn_if_constant("jvp", xs)
        with ForwardTrace() as trace:
            arguments = [as_argument(trace.wrap(x, t)) if is_inexact(x) else x for x, t in zip(xs, ts)]
            result, aux = boundary.split_aux("jvp", fun(*structure.unflatten(arguments)), has_aux)
        ys, structure = boundary.flatten("jvp", result)
        value = boundary.unflatten(structure, [trace.primal(y) for y in ys])
        with following(ys):
            tangent = boundary.derivative(structure, tree.leaves(value), [*map(trace.tangent, ys)])
    return (value, tangent, tree.map(trace.primal, aux)) if has_aux else (value, tangent)
