"""Calls of array functions that go straight to their plan. Checking arguments takes most of a small op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from marshal import dumps, loads
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.caching import BoundedCache, params_key
from pullback.core.eager import EAGER, Plan, plan_cache, plan_for, plans, resizer
from pullback.core.engine import Resize
from pullback.core.primitive import AnyOp, Params, Primitive
from pullback.core.staging import stage
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import PullbackError, ShapeError
from pullback.ops.views import literal

F = TypeVar("F", bound=Callable[..., Any])
Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]

_LEARN_AT = 12  # calls with one signature; learning costs about as much as that many checks
_RETRY_AFTER = 256  # calls; what came to several ops at one size may come to one at another
_sightings: BoundedCache[int, int] = BoundedCache(4096)
_nonzero_literal = functools.lru_cache(1024, typed=True)(literal)  # the two zeros would share an entry


def of_one(op: Primitive, general: Unary) -> Unary:
    """`general`, which must come to `op(x)` for a tensor of a dtype that `op` takes."""
    dtypes = frozenset(op.dtypes)

    def call(x: Any, /) -> Tensor:
        if not isinstance(x, Tensor) or x.weak:
            return general(x)
        if x._trace is state.trace is EAGER and (plan := plans.get((op, None, x.spec, x.engine))):
            return plan.apply(x)  # type: ignore[no-any-return]
        return op(x) if x.spec.dtype in dtypes else general(x)

    return functools.wraps(general)(call)


@functools.lru_cache(len(dt.ALL))
def _ints_in(dtype: dt.DType) -> range:
    """The Python ints that take `dtype` when they meet it."""
    limits = np.iinfo(dtype if dt.is_integer(dtype) else dt.int64)
    return range(0) if dt.is_bool(dtype) else range(limits.min, limits.max + 1)


def of_two(op: Primitive, general: Binary, reflected: bool = False) -> Binary:
    """`general`, which must come to `op(a, b)` for tensors of one dtype that `op` takes."""
    dtypes = frozenset(op.dtypes)
    inexact, ints = dtypes.intersection(dt.INEXACT), {dtype: _ints_in(dtype) for dtype in dtypes}

    def call(a: Any, b: Any, /) -> Tensor:
        if not isinstance(a, Tensor) or a.weak:
            return general(a, b)
        dtype = a.spec.dtype
        if isinstance(b, Tensor):
            if b.spec.dtype is not dtype or dtype not in dtypes:
                return general(a, b)
        elif (type(b) is float and dtype in inexact) or (type(b) is int and b in ints.get(dtype, ())):
            b = _nonzero_literal(b, dtype) if b else literal(b, dtype)
        else:
            return general(a, b)
        if reflected:
            a, b = b, a
        plain = a._trace is b._trace is state.trace is EAGER
        if plain and (plan := plans.get((op, None, a.spec, a.engine, b.spec, b.engine))):
            return plan.apply(a, b)  # type: ignore[no-any-return]
        return op(a, b)

    return functools.wraps(general)(call)


class _AnySize(NamedTuple):
    """The one op that a call comes to, whatever the sizes of its tensors."""

    op: AnyOp
    params: Params
    resize: Resize | None
    traced: Plan | None  # if the tensors are not plain

    def plan(self, tensors: Sequence[Tensor]) -> Plan | None:
        """None leaves sizes that do not fit to the function, which words the error or broadcasts them."""
        specs = [x.spec for x in tensors]
        try:
            if self.traced:
                self.op.infer(specs, self.params)
                return self.traced
            apply = self.resize and self.resize(specs)
            return Plan(apply) if apply else plan_for(self.op, tensors, self.params)
        except ShapeError:
            return None


_any_size: BoundedCache[Hashable, _AnySize] = plan_cache(4096)


def planned(function: F) -> F:
    """For a function of a tensor and static options: where a call comes to one op, remember which."""

    @functools.wraps(function)
    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor):
            return function(x, *args, **kwargs)
        try:
            options = dumps([args, kwargs], 2) if kwargs else args and dumps(args, 2)
        except ValueError:
            return function(x, *args, **kwargs)
        key = function, options, x.spec, x._trace is state.trace is EAGER and x.engine
        if plan := plans.get(key):
            return plan.apply(x)
        any_size = function, options, x.spec.dtype, x.spec.ndim, key[-1]
        if x.spec.size and (known := _any_size.get(any_size)) and (plan := known.plan((x,))):
            return plans.put(key, plan).apply(x)
        return _learning(key, any_size, function, (x,), args, kwargs)

    return cast(F, call)


def planned_pair(function: F) -> F:
    """As `planned`, for a function of two tensors."""

    @functools.wraps(function)
    def call(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.weak or b.weak:
            return function(a, b, *args, **kwargs)
        try:
            options = dumps([args, kwargs], 2) if kwargs else args and dumps(args, 2)
        except ValueError:
            return function(a, b, *args, **kwargs)
        plain = a._trace is b._trace is state.trace is EAGER
        key = function, options, a.spec, b.spec, plain and a.engine, plain and b.engine
        if plan := plans.get(key):
            return plan.apply(a, b)
        any_size = function, options, a.spec.dtype, b.spec.dtype, a.spec.ndim, b.spec.ndim, *key[-2:]
        if (
            a.spec.size
            and b.spec.size
            and (known := _any_size.get(any_size))
            and (plan := known.plan((a, b)))
        ):
            return plans.put(key, plan).apply(a, b)
        return _learning(key, any_size, function, (a, b), args, kwargs)

    return cast(F, call)


def _learning(
    key: tuple[Hashable, ...],
    any_size: Hashable,
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function`. If this signature is frequent, stage it too, and keep its op under `key`.

    `any_size` is the key without its sizes, for an op whose parameters hold none.
    """
    result, digest = function(*tensors, *args, **kwargs), hash(any_size)
    if _sightings.put(digest, _sightings.get(digest, 0) + 1) % _RETRY_AFTER != _LEARN_AT:
        return result
    if key[-1] is None or repr(loads(dumps((args, kwargs), 2))) != repr((args, kwargs)):
        return result  # it depends on the default device, or on more than `marshal` wrote
    try:
        program, captured = stage(lambda *xs: [function(*xs, *args, **kwargs)], [x.spec for x in tensors])
    except PullbackError:
        return result
    if not captured and [(e.inputs, e.outputs) for e in program.equations] == [
        (program.inputs, program.outputs)
    ]:
        op, _, _, params = program.equations[0]
        traced = Plan(functools.partial(op, **params))
        plans.put(key, plan_for(op, tensors, params) if key[-1] else traced)
        if op.takes_any_size:
            resize = resizer(op, tensors, params, params_key(params)) if key[-1] else None
            _any_size.put(any_size, _AnySize(op, params, resize, None if key[-1] else traced))
        _sightings.put(digest, 0)
    return result
