"""The op behind `custom_jvp`, `custom_vjp` and `fixed_point`: a function, and rules that replace its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pullback.core.program import Program
from pullback.core.staging import StagingTrace
from pullback.core.state import state
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.ops import core, views
from pullback.ops.elementwise import add_tangents
from pullback.ops.higher_order import (
    Flat,
    HigherOrderPrimitive,
    stage_function,
)
from pullback.ops.origins import sealed
from pullback.ops.reduce import reduce_sum
from pullback.transforms.batching import Batched, BatchTrace
from pullback.transforms.forward import jvp_flat
from pullback.transforms.linear import Pull, Tangents, is_inexact
from pullback.transforms.linearize import Push, linearize_flat
from pullback.transforms.masks import Mask, partition
from pullback.transforms.reverse import vjp_flat


@dataclass(frozen=True, eq=False, repr=False)  # a Python rule may read anything, so no two are equal
class Rules:
    """Derivatives in the first `count` operands. Either rule is derived from the other if it is absent.

    Both get every operand, and a tangent or a flag for the first `count`. The other operands are what
    the functions captured: in those, the function itself is differentiated.
    """

    count: int
    jvp: Push | None = None
    vjp: Callable[[Sequence[Tensor], Sequence[bool]], tuple[Sequence[Tensor], Pull]] | None = None

    def push(self, operands: Sequence[Tensor], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        if self.jvp:
            return self.jvp(operands, tangents)
        ys, pull = self.split(operands, [t is not None for t in tangents])
        _, adjoint = linearize_flat(lambda _, cts: ([], pull(cts)), ys, [*map(is_inexact, ys)])
        return ys, adjoint.pull(tangents)

    def split(self, operands: Sequence[Tensor], active: Sequence[bool]) -> tuple[Sequence[Tensor], Pull]:
        if self.vjp:
            return self.vjp(operands, active)
        ys, linear = linearize_flat(lambda _, ts: self.push(operands, ts), operands[: self.count], active)
        return ys, linear.pull

    def __repr__(self) -> str:
        return "jvp and vjp" if self.jvp and self.vjp else "jvp" if self.jvp else "vjp"


def newest_trace(operands: Sequence[Tensor]) -> Trace:
    """The trace that an op on `operands` goes to."""
    return max([state.trace, *(x._trace for x in operands)], key=lambda trace: trace.level)


def _callable(fun: Flat | Program) -> Flat:
    return fun.evaluate if isinstance(fun, Program) else fun


class _CustomOp(HigherOrderPrimitive):
    """`fun` stays a Python function, free to branch on values, until a program has to hold it."""

    def __call__(self, *operands: Tensor, **params: Any) -> tuple[Tensor, ...]:
        fun, rules = params["fun"], params["rules"]
        if not any(isinstance(x, Tracer) for x in operands[: rules.count]):
            return tuple(_callable(fun)(*operands))
        if isinstance(newest_trace(operands), StagingTrace) and not isinstance(fun, Program):
            program, captured = stage_function(fun, operands)
            inputs = program.inputs[len(captured) :] + program.inputs[: len(captured)]
            program = Program(inputs, program.constants, program.equations, program.outputs)
            return self(*operands, *captured, fun=program, rules=rules)
        return super().__call__(*operands, **params)


# (*operands, fun, rules)
custom = core.add(_CustomOp("custom", holds=["fun"], transparent=True, opaque=True))
sealed(custom)
custom.def_infer(lambda *_, fun, rules: fun.output_specs)
custom.def_decomposition(lambda *operands, fun, rules: fun.evaluate(*operands))


@custom.def_joint_jvp
def _jvp(
    tangents: Tangents, *operands: Tensor, fun: Flat | Program, rules: Rules
) -> tuple[Sequence[Tensor], Tangents]:
    own, captured = tangents[: rules.count], tangents[rules.count :]
    found: list[tuple[Sequence[Tensor], Tangents]] = []
    if any(t is not None for t in own):
        found.append(rules.push(operands, own))
    if any(t is not None for t in captured):
        found.append(jvp_flat(_callable(fun), operands, [None] * rules.count + [*captured]))
    return found[0][0], [add_tangents(*terms) for terms in zip(*(ts for _, ts in found))]


@custom.def_vjp
def _vjp(active: Mask, *operands: Tensor, fun: Flat | Program, rules: Rules) -> tuple[Sequence[Tensor], Pull]:
    own, captured = active[: rules.count], active[rules.count :]
    ruled = rules.split(operands, own) if any(own) else None
    plain = vjp_flat(_callable(fun), operands, [False] * rules.count + [*captured]) if any(captured) else None

    def pull(cotangents: Tangents) -> Tangents:
        pulled: list[Tensor | None] = plain[1].pull(cotangents) if plain else [None] * len(operands)
        if ruled:
            pulled[: rules.count] = ruled[1](cotangents)
        return pulled

    return (ruled or plain)[0], pull  # type: ignore[index]


class _Lanes(BatchTrace):
    """Maps the rules of one call. It is never closed, since residuals may keep its tracers for `pull`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def wrap(self, values: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        pairs = itertools.zip_longest(values, batched[: len(values)])  # staging may have added operands
        return [Batched(self, x) if b and x is not None else x for x, b in pairs]

    def stacked(self, values: Sequence[Any]) -> list[Any]:
        return [y if y is None else views.broadcasted(self.value(y), (self.size, *y.shape)) for y in values]


@custom.def_batch
def _batch(batched: Mask, *operands: Tensor, fun: Flat | Program, rules: Rules) -> Sequence[Tensor]:
    size = partition(operands, batched).marked[0].shape[0]

    def mapped(*xs: Tensor) -> list[Tensor]:
        lanes = _Lanes(size)
        return lanes.stacked(_callable(fun)(*lanes.wrap(xs, batched)))

    def jvp(xs: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        lanes = _Lanes(size)
        ys, ts = rules.push(lanes.wrap(xs, batched), lanes.wrap(tangents, batched))
        return lanes.stacked(ys), lanes.stacked(ts)

    def vjp(xs: Sequence[Tensor], active: Sequence[bool]) -> tuple[list[Tensor], Pull]:
        lanes = _Lanes(size)
        ys, pull = rules.split(lanes.wrap(xs, batched), active)

        def pull_mapped(cotangents: Tangents) -> Tangents:
            lanes.level = Trace().level  # above the transforms that have begun since
            pulled = lanes.stacked(pull(lanes.wrap(cotangents, [True] * len(cotangents))))
            return [
                ct if ct is None or b else reduce_sum(ct, axes=(0,), keepdims=False)
                for ct, b in zip(pulled, batched)
            ]

        return lanes.stacked(ys), pull_mapped

    return custom(*operands, fun=mapped, rules=Rules(rules.count, rules.jvp and jvp, rules.vjp and vjp))
