"""The tape of reverse mode. `requires_grad` is its lowest level, and each `vjp` opens another."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from pullback.core.caching import BoundedCache, params_key
from pullback.core.devices import following
from pullback.core.dtypes import is_float
from pullback.core.eager import EAGER, is_eager, plan_cache, plan_for
from pullback.core.locks import ForkSafeLock
from pullback.core.primitive import AnyOp, Params
from pullback.core.staging import Staged, is_literal
from pullback.core.state import state
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.errors import DTypeError, ShapeError
from pullback.ops import views
from pullback.ops.transfer import place
from pullback.transforms import boundary
from pullback.transforms.history import History
from pullback.transforms.linear import Tangents, fit_cotangent, is_inexact
from pullback.transforms.pullbacks import (
    Cotangent,
    NodePull,
    Pullback,
    pullback_of,
    reshape_back,
    row_pull,
    slice_back,
    window_of,
)
from pullback.transforms.sums import BLOCK, Total

_countdown = itertools.count(0, -1)
_BASIC = frozenset([int, slice])
_SHORT = 64  # elements, so that what a tensor remembers of its rows is small
_accumulating = ForkSafeLock()


class Node:
    """A step of the tape: an input if it has no `pull`. Later nodes have lower `order`."""

    __slots__ = ("order", "parents", "pull", "saved")

    def __init__(self, pull: NodePull | None, saved: Any, parents: Sequence[Node]) -> None:
        self.order, self.pull, self.saved, self.parents = next(_countdown), pull, saved, parents


class Fork(Node):
    """An op with several results. Its cotangent is a list, which its `Branch`es fill."""

    __slots__ = ("width",)

    def __init__(self, pull: NodePull, saved: Any, parents: Sequence[Node], width: int) -> None:
        super().__init__(pull, saved, parents)
        self.width = width


class Branch(Node):
    """One result of a `Fork`. `saved` is its index."""

    __slots__ = ()


class Leaf(Node):
    """A tensor made with `requires_grad=True`. `saved` is its gradient so far."""

    __slots__ = ()


class Taped(Tracer):
    __slots__ = ("node", "primal")
    _trace: Tape

    def __init__(self, trace: Tape, primal: Tensor, node: Node) -> None:
        self._trace, self.spec, self.engine, self.weak = trace, primal.spec, primal.engine, primal.weak
        self.primal, self.node = primal, node

    @property
    def derivative_order(self) -> int:
        records = not self._trace.closed and (state.recording or self._trace is not BASE)
        return self.primal.derivative_order + records

    def concrete(self, use: str) -> Tensor:
        return self.primal.concrete(use)

    def __getitem__(self, index: Any) -> Tensor:
        """Ints and slices of a plain tensor are taped as one step."""
        if self.primal._trace is not EAGER or self.form or not self._trace.simply_records():
            return super().__getitem__(index)
        if type(index) is int and self.spec.size <= _SHORT:
            return self._row(index)
        parts = index if type(index) is tuple else (index,)
        if not _BASIC.issuperset(map(type, parts)):
            return super().__getitem__(index)
        return Taped(
            self._trace, self.primal[index], Node(slice_back, window_of(self.spec, parts), (self.node,))
        )

    def _row(self, index: int) -> Tensor:
        """Each row of a short tensor, such as a state or some parameters, is taped only once."""
        rows: dict[int, Tensor] = vars(self).setdefault("rows", {})
        if index not in rows:
            row, key = self.primal[index], (self.spec, self.engine, index)
            pull = _row_pulls.get(key) or _row_pulls.put(key, row_pull(self.spec, index))
            rows[index] = Taped(self._trace, row, Node(pull, (), (self.node,)))
        return rows[index]

    @property
    def requires_grad(self) -> bool:
        return self._trace is BASE

    @property
    def grad(self) -> Tensor | None:
        return self.node.saved if isinstance(self.node, Leaf) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if not isinstance(self.node, Leaf):
            return Tensor.grad.fset(self, value)  # type: ignore[attr-defined,no-any-return]
        self.node.saved = None if value is None else self._like("grad", value)

    @property
    def _is_leaf(self) -> bool:
        return isinstance(self.node, Leaf)

    def backward(self, gradient: Any = None) -> None:
        if self._trace is not BASE or state.trace.level:
            return super().backward()
        if gradient is None and (self.size != 1 or not is_float(self.dtype)):
            error = ShapeError if self.size != 1 else DTypeError
            raise error(f"backward: a {self.spec} is not a real scalar; reduce it, or pass its cotangent")
        with following([self]):
            seed = views.broadcasted(views.literal(1, self.dtype), self.shape)
            found = backpropagate(
                [self.node], [seed if gradient is None else self._like("gradient", gradient)]
            )
            with _accumulating:
                for leaf, cotangent in found.items():
                    leaf.saved = place(
                        cotangent if leaf.saved is None else leaf.saved + cotangent, self.device
                    )

    def _like(self, name: str, value: Any) -> Tensor:
        return BASE.primal(boundary.matching(name, boundary.flatten(name, self)[1], value, [self.spec])[0])  # type: ignore[no-any-return]


class Diversion(Protocol):
    """Takes the ops of the tapes that are older than it. `inner` are the levels of newer diversions."""

    level: int

    def divert(
        self, tape: Tape, inner: Sequence[int], op: AnyOp, operands: Sequence[Tensor], params: Params
    ) -> Any: ...


class _Diversions(threading.local):
    open: tuple[Diversion, ...] = ()  # the oldest first


_diversions = _Diversions()


@contextmanager
def diverting(*diversions: Diversion) -> Iterator[None]:
    outer = _diversions.open
    _diversions.open = outer + diversions
    try:
        yield
    finally:
        _diversions.open = outer


def _identity(x: Tensor) -> Hashable:
    """Equal for tensors that are sure to have equal values and derivatives."""
    if type(x) is Taped:
        return x.node
    if type(x) is Staged:
        return x.variable
    return (x.spec, x.data.tobytes()) if is_literal(x) else id(x)


class _Plan(NamedTuple):
    """How an op is computed and taped."""

    apply: Callable[..., Tensor]
    pullback: Pullback


_plans: BoundedCache[Hashable, _Plan] = plan_cache(8192)
_row_pulls: BoundedCache[Hashable, NodePull] = plan_cache(4096)


class Tape(boundary.Transform):
    def __init__(self) -> None:
        super().__init__()
        # The ops taped under staging. The operands keep alive what the key holds the ids of.
        self._staged: dict[Hashable, tuple[Any, Sequence[Tensor]]] = {}
        self._history = History()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._staged.clear()
        self._history.clear()

    def input(self, primal: Tensor) -> Taped:
        return Taped(self, primal, Node(None, None, ()))

    def primal(self, x: Any) -> Any:
        return x.primal if isinstance(x, Taped) and x._trace is self else x

    def node(self, x: Tensor) -> Node | None:
        return x.node if isinstance(x, Taped) and x._trace is self else None

    def simply_records(self) -> bool:
        """Whether an op on plain primals is computed and taped, with nothing else to do."""
        idle = self.closed or (self is BASE and not state.recording)
        return state.trace is EAGER and not idle and not _diversions.open

    def process(self, op: AnyOp, operands: Sequence[Any], params: Params) -> Any:
        if state.trace.level and not (op.multiple or _diversions.open) and op.is_mergeable(params):
            return self._once(op, operands, params)
        key: list[Hashable] = [op, params_key(params) if params else None, state.engine]
        primals, parents = [], []
        for x in operands:
            taped = x._trace is self
            if taped:
                parents.append(x.node)
                x = x.primal
            primals.append(x)
            key += taped, x._trace, x.spec, x.engine
        plan = _plans.get(tuple(key)) if not op.compiled and self.simply_records() else None
        if plan is None:
            taped = self._planning(op, operands, params, primals, parents, tuple(key))
            self._history.add(self, op, operands, params, op.unpack(taped))
            return taped
        apply, (live, save, pull) = plan
        result = apply(*primals)
        if not live[0]:
            return result
        primals.append(result)
        return Taped(self, result, Node(pull, save(primals), tuple(parents)))

    def _once(self, op: AnyOp, operands: Sequence[Any], params: Params) -> Any:
        """Under staging, an op that is repeated on the same operands is pulled back only once."""
        key = (op, params_key(params) if params else None, state.trace, *map(_identity, operands))
        if (found := self._staged.get(key)) is None:
            primals = [x.primal if x._trace is self else x for x in operands]
            parents = [x.node for x in operands if x._trace is self]
            y = self._planning(op, operands, params, primals, parents, None)
            self._history.add(self, op, operands, params, [y])
            self._staged[key] = y, operands
            return y
        y = found[0]
        return y.with_form(None) if y._trace is self else y

    def _planning(
        self,
        op: AnyOp,
        operands: Sequence[Tensor],
        params: Params,
        primals: list[Tensor],
        parents: list[Node],
        key: Hashable,
    ) -> Any:
        """The whole of `process`. If the primals are plain, it leaves a `_Plan` under `key`."""
        self.check_open()
        if self is BASE and not state.recording:
            return op(*primals, **params)
        if _diversions.open and (newer := [d for d in _diversions.open if d.level > self.level]):
            return newer[0].divert(self, [d.level for d in newer[1:]], op, operands, params)
        active = tuple([x._trace is self for x in operands])
        if op.vjp_rule:
            return self._by_vjp_rule(op, primals, params, active, parents)
        pullback = pullback_of(op, primals, params, active)
        if pullback is None:
            return op.require(op.decomposition, "jvp or vjp")(*operands, **params)
        if not (op.multiple or op.compiled) and key and is_eager(primals):
            plan = _Plan(plan_for(op, primals, params).apply, pullback.on_plain())
            _plans.put(key, plan)
            result: Any = plan.apply(*primals)
        elif state.trace.level and not any(x.form for x in primals):
            result = op.dispatch(*primals, **params)  # the taped result has the form, and this needs none
        else:
            result = op(*primals, **params)
        pull = state.debug(op, pullback.pull) if state.debug else pullback.pull
        saved = pullback.save((*primals, *op.unpack(result)))
        if op.multiple:
            return self._fork(result, pullback.live, pull, saved, parents)
        return Taped(self, result, Node(pull, saved, tuple(parents))) if pullback.live[0] else result

    def _by_vjp_rule(
        self,
        op: AnyOp,
        primals: Sequence[Tensor],
        params: Params,
        active: Sequence[bool],
        parents: Sequence[Node],
    ) -> Any:
        assert op.vjp_rule
        result, pull = op.vjp_rule(active, *primals, **params)
        pull = state.debug(op, pull) if state.debug else pull
        results, specs = op.unpack(result), [x.spec for x in primals]

        def pullback(pull: Any, cotangents: Tangents) -> Tangents:
            pulled = pull(op.pack(cotangents))
            if not isinstance(pulled, tuple | list) or len(pulled) != len(specs):
                raise ShapeError(f"{op.name}: its vjp rule must give a sequence of {len(specs)} cotangents")
            wanted = ((ct, spec) for ct, spec, a in zip(pulled, specs, active) if a)
            return [None if ct is None else fit_cotangent(op, ct, spec) for ct, spec in wanted]

        return op.pack(self._fork(results, list(map(is_inexact, results)), pullback, pull, parents))

    def _fork(
        self,
        results: Sequence[Tensor],
        live: Sequence[bool],
        pull: NodePull,
        saved: Any,
        parents: Sequence[Node],
    ) -> tuple[Tensor, ...]:
        fork = Fork(pull, saved, parents, len(results))
        return tuple(
            Taped(self, y, Branch(None, i, (fork,))) if live[i] else y for i, y in enumerate(results)
        )


BASE = Tape()
BASE.level = 1


def requiring_grad(x: Tensor) -> Tensor:
    """A new leaf of the lowest tape, with the values of `x`."""
    x = BASE.primal(x)
    if not is_inexact(x):
        raise DTypeError(
            f"asarray: requires_grad needs a floating or complex dtype; got {x.dtype}. Pass dtype="
        )
    if isinstance(x, Tracer) or state.trace.level:
        raise DTypeError("asarray: requires_grad=True cannot be used inside a transform; use pb.grad there")
    boundary.newest_leaf = Trace().level
    return Taped(BASE, x, Leaf(None, None, ()))


Tensor._as_leaf = requiring_grad


def backpropagate(roots: Sequence[Node | None], seeds: Tangents, release: bool = False) -> dict[Node, Tensor]:
    """The cotangent of each input that the roots depend on. `release` frees saved values on the way."""
    sums: dict[Node, Any] = {}  # a tensor, a `Total`, or the list of a `Fork`
    counts: dict[Node, int] = {}  # of the terms that were added to a tensor
    queue: list[tuple[int, Node]] = []
    push, pop = heapq.heappush, heapq.heappop
    found: dict[Node, Tensor] = {}
    nodes = roots
    cotangents: Sequence[Cotangent] = seeds
    while True:
        for parent, cotangent in zip(nodes, cotangents):
            if cotangent is None or parent is None:
                continue
            earlier = sums.get(parent)
            if earlier is None:
                sums[parent] = cotangent
                push(queue, (parent.order, parent))
            elif type(earlier) is Total:
                earlier.add(cotangent)
            elif type(cotangent) is not Total and (count := counts.get(parent, 1)) < BLOCK:
                sums[parent], counts[parent] = earlier + cotangent, count + 1
            else:
                sums[parent] = Total(earlier.shape, earlier)
                sums[parent].add(cotangent)
        if not queue:
            return found
        node = pop(queue)[1]
        total, nodes = sums.pop(node), ()
        if type(total) is Total and not (total.is_sparse and node.pull is reshape_back):
            total = total.value()
        if node.pull:
            nodes, cotangents = node.parents, node.pull(node.saved, total if type(node) is Fork else (total,))
            if release:
                node.saved = None
        elif type(node) is Branch:
            fork: Any = node.parents[0]
            if fork not in sums:
                sums[fork] = [None] * fork.width
                push(queue, (fork.order, fork))
            sums[fork][node.saved] = total
        else:
            found[node] = total
