"""`checkpoint`: keep a function's inputs for the backward pass, and compute the rest again.

Under staging the function becomes an op. Otherwise it simply runs, while each tape writes down the ops that
reach it and saves none of their values. The backward pass replays those ops, and never calls the function.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import pullback.tree as tree
from pullback.arrays.numbers import checked_if, may_be_large
from pullback.core.devices import following
from pullback.core.eager import is_eager
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Atom, Equation, Program, Var
from pullback.core.staging import is_literal, is_staging
from pullback.core.state import state
from pullback.core.tensor import Tensor, Trace
from pullback.ops.call import barrier, checkpoint_op
from pullback.ops.higher_order import HigherOrderPrimitive, stage_function, without_effects
from pullback.transforms import boundary
from pullback.transforms.curvature import probed
from pullback.transforms.linear import Pull, Tangents, is_inexact
from pullback.transforms.masks import Mask, partition, present, without_none
from pullback.transforms.programs import forward_and_batch_rules
from pullback.transforms.pullbacks import pullback_of
from pullback.transforms.reverse import vjp_flat
from pullback.transforms.tape import Branch, Fork, Node, Tape, Taped, diverting
from pullback.transforms.wrappers import transformed

P = ParamSpec("P")
R = TypeVar("R")


def _run(*inputs: Tensor, program: Program) -> Sequence[Tensor]:
    return program.evaluate(*inputs) if is_eager(inputs) else checkpoint_op(*inputs, program=program)


@checkpoint_op.def_vjp
def _vjp(active: Mask, *inputs: Tensor, program: Program) -> tuple[Sequence[Tensor], Pull]:
    def pull(cotangents: Tangents) -> Tangents:
        again = [barrier(x) if is_staging() and not is_literal(x) else x for x in inputs]
        return vjp_flat(without_effects(program).evaluate, again, active)[1].pull(cotangents, release=True)

    return _run(*inputs, program=program), pull


forward_and_batch_rules(checkpoint_op, _run)


class _Replay:
    """The ops of one call that reached one tape, and the tensors that they took from outside."""

    def __init__(self) -> None:
        self.inputs: dict[Var, Tensor] = {}
        self.active: list[bool] = []
        self.equations: list[Equation] = []
        self.outputs: list[Var] = []
        self.inner: dict[int, Sequence[int]] = {}  # by an equation's id, the levels of the calls nested there

    def pull(self, cotangents: Tangents) -> Tangents:
        outputs = partition(self.outputs, present(cotangents)).marked
        program = Program([*self.inputs], {}, self.equations, outputs).pruned()
        calls: defaultdict[int, _Call] = defaultdict(_Call)

        def apply(equation: Equation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
            with diverting(*(calls[level] for level in self.inner.get(id(equation), ()))):
                return equation.op.unpack(equation.op(*operands, **equation.params))

        run = functools.partial(program.evaluate, apply=apply if self.inner else None)
        recording = vjp_flat(run, [*self.inputs.values()], self.active)[1]
        return partition(recording.pull(without_none(cotangents), release=True), self.active).marked


class _Segment:
    """Writes a `_Replay`, which is one node of its tape."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.replay = tape, _Replay()
        self._parents: list[Node] = []
        self.node = Fork(_Replay.pull, self.replay, self._parents, 0)
        self._taped: dict[Node, Var] = {}  # the inputs that have a derivative
        self._plain: dict[int, tuple[Var, weakref.ref[Tensor]]] = {}  # inputs and results that have none

    def follows(self, operands: Sequence[Tensor]) -> bool:
        """Whether it comes after all that they depend on, as a node must. Another thread can undo that."""
        nodes = without_none(map(self.tape.node, operands))
        return all(node.order > self.node.order or self._owns(node) for node in nodes)

    def _owns(self, node: Node) -> bool:
        return type(node) is Branch and node.parents[0] is self.node

    def _variable(self, x: Tensor) -> Var:
        node = self.tape.node(x)
        if node and self._owns(node):
            return self.replay.outputs[node.saved]  # type: ignore[no-any-return]
        if node in self._taped:
            return self._taped[node]
        if id(x) in self._plain and self._plain[id(x)][1]() is x:
            return self._plain[id(x)][0]
        var = Var(x.spec)
        self.replay.inputs[var] = self.tape.primal(x)
        self.replay.active.append(node is not None)
        if node:
            self._taped[node] = var
            self._parents.append(node)
        else:
            self._plain[id(x)] = var, weakref.ref(x)
        return var

    def record(
        self,
        op: AnyOp,
        operands: Sequence[Tensor],
        params: Params,
        results: Sequence[Tensor],
        live: Sequence[bool],
    ) -> list[Tensor]:
        """Write an op down. Gives its results, taped where they are `live`."""
        if isinstance(op, HigherOrderPrimitive) and op.has_effects(params):
            params = op.with_programs(params, without_effects)
        outputs = tuple(Var(y.spec) for y in results)
        self.replay.equations.append(Equation(op, tuple(map(self._variable, operands)), outputs, params))
        taped = list(results)
        for i, (y, var) in enumerate(zip(results, outputs)):
            if live[i]:
                taped[i] = Taped(self.tape, y, Branch(None, self.node.width, (self.node,)))
                self.replay.outputs.append(var)
                self.node.width += 1
            else:
                self._plain[id(y)] = var, weakref.ref(y)
        return taped


class _Call(Trace):
    """One eager call of a checkpointed function. The tapes that are older than it divert their ops to it."""

    def __init__(self) -> None:
        super().__init__()
        self._segments: dict[Tape, _Segment] = {}

    def divert(
        self, tape: Tape, inner: Sequence[int], op: AnyOp, operands: Sequence[Tensor], params: Params
    ) -> Any:
        primals = [tape.primal(x) for x in operands]
        if op is probed:  # it must learn now that a derivative is taken, since its result leaves the call
            return op.require(op.vjp_rule, "vjp")([x._trace is tape for x in operands], *primals, **params)[0]
        pullback = (
            None
            if op.vjp_rule
            else pullback_of(op, primals, params, tuple(x._trace is tape for x in operands))
        )
        if not (op.vjp_rule or pullback):
            return op.require(op.decomposition, "jvp or vjp")(*operands, **params)
        results = op.unpack(op(*primals, **params))
        segment = self._segments.get(tape)
        if segment is None or not segment.follows(operands):
            segment = self._segments[tape] = _Segment(tape)
        taped = segment.record(
            op, operands, params, results, pullback.live if pullback else [*map(is_inexact, results)]
        )
        if inner:
            segment.replay.inner[id(segment.replay.equations[-1])] = inner
        return op.pack(taped)


def _staged(call: Callable[[], Any]) -> Any:
    outputs: Any = None
    returned: list[Tensor] = []

    def flat() -> list[Tensor]:
        nonlocal outputs, returned
        returned, outputs = boundary.flatten("checkpoint", call())
        return returned

    program, captured = stage_function(flat, ())
    passed: dict[Atom, Tensor] = dict(zip(program.inputs, captured))  # `scan` does not stack these
    results = checkpoint_op(*captured, program=program)
    ys = [passed.get(atom, y).weakened(x.weak) for atom, y, x in zip(program.outputs, results, returned)]
    return boundary.unflatten(outputs, [checked_if(may_be_large(x), y) for x, y in zip(returned, ys)])


def checkpoint(fun: Callable[P, R], *, static_argnums: int | Sequence[int] = ()) -> Callable[P, R]:
    """`fun`, whose intermediate values reverse mode computes again instead of keeping.

    Arguments at `static_argnums` may be any Python values.
    """
    static = {static_argnums} if isinstance(static_argnums, int) else set(static_argnums)
    tensors = functools.partial(boundary.as_arguments, "checkpoint")

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        with following(tree.leaves((args, kwargs))):
            given = [x if static & {i, i - len(args)} else tensors(x) for i, x in enumerate(args)]
            call = functools.partial(fun, *given, **tensors(kwargs))
            if is_staging():
                return _staged(call)
            with diverting() if state.debug else diverting(_Call()):  # an op's own node knows its line
                ys, outputs = boundary.flatten("checkpoint", call())
            return boundary.unflatten(outputs, ys)

    return transformed(recomputed, checkpoint, fun, static_argnums=static_argnums)
