"""Running an op at once, through a plan that is cached per signature."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pullback.core.caching import BoundedCache, held_bytes, params_key
from pullback.core.devices import common_engine, resolve
from pullback.core.engine import Apply, Data, Engine, Resize, Signature
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.registry import registry
from pullback.core.spec import Spec
from pullback.core.state import State, setting, state
from pullback.core.tensor import Tensor, Trace


class Plan(NamedTuple):
    """How one op runs on plain tensors of certain specs and engines."""

    apply: Apply  # takes the operands, and gives what the op does


_NONE: frozenset[int] = frozenset()
_SMALL = 1 << 16  # elements, below which planning takes longer than computing
_HOT_CALLS = 32  # of a decomposition; its program costs about as much to make as it saves in so many

_caches: list[BoundedCache[Hashable, Any]] = []


def plan_cache(capacity: int) -> BoundedCache[Hashable, Any]:
    """A new cache of what holds plans, which `forget_plans` empties."""
    _caches.append(BoundedCache(capacity))
    return _caches[-1]


plans: BoundedCache[Hashable, Plan] = plan_cache(16384)
_compiled: BoundedCache[Hashable, Plan] = plan_cache(256)  # these hold whole programs
_resizers: BoundedCache[Hashable, Resize | None] = plan_cache(4096)


def plan_for(op: AnyOp, operands: Sequence[Tensor], params: Params, name: Hashable = None) -> Plan:
    """The plan of an op on plain tensors. `name`, if given, stands for `params` in its key."""
    name = name or (params_key(params) if params else None)
    parts, placed = [op, name], False
    for x in operands:
        parts += x.spec, x.engine
        placed = placed or x.engine is not None
    if not placed:
        parts.append(state.engine)
    key, cache = tuple(parts), _compiled if op.compiled else plans
    try:
        plan = cache.get(key)
    except TypeError as error:
        raise op.unhashable(error) from None
    if plan is None:
        resize = placed and op.takes_any_size and resizer(op, operands, params, name)
        plan = Plan((resize and resize([x.spec for x in operands])) or _planned(op, operands, params))
        cache.put(key, plan, held_bytes(tuple(params.values())) if op.compiled else 0)
    return plan


def resizer(op: AnyOp, operands: Sequence[Tensor], params: Params, name: Hashable) -> Resize | None:
    """What plans the op for operands that differ from these only in their sizes, if the engine has that."""
    parts = [op, name]
    for x in operands:
        parts += x.spec.dtype, x.spec.ndim, x.engine
    key = tuple(parts)
    try:
        return _resizers[key]
    except KeyError:
        home, specs = common_engine(op.name, operands), tuple([x.spec for x in operands])
    scalars = frozenset([i for i, x in enumerate(operands) if x.engine is None])
    if home is None or any(specs[i].ndim for i in scalars):
        return None
    return _resizers.put(key, home.any_size(Signature(op, specs, op.infer(specs, params), params, scalars)))


def _planned(op: AnyOp, operands: Sequence[Tensor], params: Params) -> Apply:
    home = common_engine(op.name, operands)
    specs = tuple([x.spec for x in operands])
    on_host = [i for i, x in enumerate(operands) if x.engine is None]
    if home and not on_host:
        return _at_first(op, specs, params, home) or _on(home, op, specs, params, _NONE)
    scalars = _NONE if op.compiled else frozenset([i for i in on_host if not specs[i].ndim])
    if operands and len(scalars) == len(operands):
        # Arithmetic among Python scalars stays on the host, and its result still goes anywhere.
        results = op.infer(specs, params)
        if not any(spec.ndim for spec in results):
            return _through_program(resolve("cpu"), Signature(op, specs, results, params, scalars), None)
    home = home or resolve()
    apply = _on(home, op, specs, params, scalars)
    return _uploading(apply, home, set(on_host) - scalars) if len(on_host) > len(scalars) else apply


def _on(engine: Engine, op: AnyOp, specs: tuple[Spec, ...], params: Params, scalars: frozenset[int]) -> Apply:
    signature = Signature(op, specs, op.infer(specs, params), params, scalars)
    return engine.eager_plan(signature) or _through_program(engine, signature, engine)


def _at_first(op: AnyOp, specs: tuple[Spec, ...], params: Params, engine: Engine) -> Apply | None:
    """For a small op that is nothing but its decomposition: run that op by op, until a program pays."""
    if op.infer_rule or op.compiled or not engine.plans_cheaply:
        return None
    cell = registry.cell(op, engine.kind)
    if cell.plan or not (rule := cell.decomposition) or sum([spec.size for spec in specs]) > _SMALL:
        return None
    calls, planned = itertools.count(), list[Apply]()

    def apply(*operands: Tensor) -> Any:
        if not planned and next(calls) >= _HOT_CALLS:
            planned.append(_on(engine, op, specs, params, _NONE))
        if planned:
            return planned[0](*operands)
        with setting("engine", engine):
            results = op.unpack(rule(*[x.weakened(False) if x.weak else x for x in operands], **params))
        return op.pack([y if y.engine and not y.weak else _placed(y, engine) for y in results])

    return apply


def _placed(x: Tensor, engine: Engine) -> Tensor:
    return Tensor(x.data if x.engine else engine.upload(x.data), x.spec, engine)


def _through_program(engine: Engine, signature: Signature, home: Engine | None) -> Apply:
    op, results = signature.op, signature.results
    program = Program.of_op(op, signature.operands, results, signature.params)
    run = engine.compile(program).run if op.compiled else engine.plan(program, signature.scalars)
    return returning_tensors(run, op, results, home)


def returning_tensors(
    run: Callable[..., Sequence[Data]], op: AnyOp, results: Sequence[Spec], engine: Engine | None
) -> Apply:
    """A plan's `apply`, from a function of the operands' data that gives the results' data."""
    if op.multiple:
        engines = (engine,) * len(results)
        return lambda *operands: tuple(map(Tensor, run(*[x.data for x in operands]), results, engines))
    (spec,) = results
    return lambda *operands: Tensor(run(*[x.data for x in operands])[0], spec, engine)


def _uploading(apply: Apply, engine: Engine, positions: set[int]) -> Apply:
    return lambda *operands: apply(
        *[_placed(x, engine) if i in positions else x for i, x in enumerate(operands)]
    )


class EagerTrace(Trace):
    """The lowest trace: it computes."""

    def __init__(self) -> None:
        self.level = 0

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        return plan_for(op, operands, params).apply(*operands)


EAGER = State.trace = Tensor._trace = EagerTrace()


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether an op on `tensors` would simply be computed."""
    for tensor in tensors:
        if tensor._trace is not EAGER:
            return False
    return state.trace is EAGER


def forget_plans() -> None:
    """Drop every cached plan, with the device memory that it holds."""
    for cache in _caches:
        cache.clear()
