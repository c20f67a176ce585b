"""Running a function now, and keeping what it does to tangents as a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.pytrees import PyTree
from pullback.core.staging import StagingTrace, stage
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor
from pullback.errors import TracerError
from pullback.ops import views
from pullback.ops.higher_order import (
    HigherOrderPrimitive,
    without_effects,
)
from pullback.transforms import boundary
from pullback.transforms.forward import ForwardTrace, jvp_flat
from pullback.transforms.linear import Tangents, backward_pass
from pullback.transforms.masks import merge, partition, without_none

Push = Callable[[Sequence[Tensor], Tangents], tuple[Sequence[Tensor], Tangents]]


class _TangentTrace(StagingTrace):
    """Records only the ops that its own tracers reach."""

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        if not isinstance(op, HigherOrderPrimitive) or not op.joint_jvp_rule or op.opaque:
            return super().process(op, operands, params)
        staged = super().process(op, operands, op.with_programs(params, without_effects))
        # A loop or a call computes values and tangents together. Its values must be known now.
        mine, reached = [x._trace is self for x in operands], list[bool]()

        def probe(*xs: Tensor) -> list[Tensor]:
            tangents = jvp_flat(lambda *ys: op(*ys, **params), xs, merge(partition(xs, mine).marked, mine))[1]
            reached.extend(t is not None for t in tangents)
            return []

        stage(probe, operands)
        if all(reached) and not op.has_effects(params):
            return staged
        known = op(*(views.zeros(x.spec) if m else x for x, m in zip(operands, mine)), **params)
        return tuple(t if r else y for t, y, r in zip(staged, known, reached))


class Linear(NamedTuple):
    """A linear map from the tangents of the `active` operands to those of the `live` results."""

    program: Program
    known: list[Tensor]  # the program's first inputs
    active: Sequence[bool]
    live: Sequence[bool]

    def push(self, tangents: Sequence[Tensor]) -> Tangents:
        return merge(self.program.evaluate(*self.known, *partition(tangents, self.active).marked), self.live)

    def pull(self, cotangents: Tangents) -> Tangents:
        return merge(
            backward_pass(self.program, self.known, partition(cotangents, self.live).marked), self.active
        )


def linearize_flat(
    push: Push, primals: Sequence[Tensor], active: Sequence[bool]
) -> tuple[list[Tensor], Linear]:
    """The results of `push(primals, tangents)`, and the map that it applies to the `active` tangents."""
    trace, outer = _TangentTrace(), state.trace
    results: list[Tensor] = []
    live: list[bool] = []

    def linear(*tangents: Tensor) -> list[Tensor]:
        with setting("trace", outer):
            ys, ts = push(primals, merge(tangents, active))
        if any(y._trace is trace for y in ys):
            raise TracerError(
                "a jvp rule computed its result from its tangents; use the primals alone for it"
            )
        results.extend(ys)
        live.extend(t is not None for t in ts)
        return without_none(ts)

    program, known = trace.record(linear, [x.spec for x in partition(primals, active).marked])
    return results, Linear(program, known, active, live)


def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and a function from their tangents to its tangent; with `has_aux`, the extra too.

    `fun` runs once, here. Each call of the function then does only the linear part of `jvp`.
    """
    with following(tree.leaves(primals)):
        xs, inputs = boundary.flatten("linearize", primals)
    boundary.warn_if_constant("linearize", xs)
    outputs, aux = inputs, None  # `push` sets them

    def push(xs: Sequence[Tensor], ts: Tangents) -> tuple[list[Tensor], Tangents]:
        nonlocal outputs, aux
        with ForwardTrace() as trace:
            result = fun(*inputs.unflatten(map(trace.wrap, xs, ts)))
            result, aux = boundary.split_aux("linearize", result, has_aux)
        ys, outputs = boundary.flatten("linearize", result)
        aux = tree.map(trace.primal, aux)
        return [trace.primal(y) for y in ys], [trace.tangent(y) for y in ys]

    with following(xs):
        ys, linear = linearize_flat(push, xs, [True] * len(xs))
        value = boundary.unflatten(outputs, ys)

    def pushed(*tangents: PyTree) -> PyTree:
        with following(ys + xs):
            ts = boundary.matching("linearize: tangents", inputs, tangents, [x.spec for x in xs])
            return boundary.derivative(outputs, ys, linear.push(ts))

    return (value, pushed, aux) if has_aux else (value, pushed)
