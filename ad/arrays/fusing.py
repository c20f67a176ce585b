"""Eager calls of a function of several ops, as one program. That saves launches, and passes over memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, TypeVar, cast

import numpy as np

from pullback.core.caching import BoundedCache
from pullback.core.devices import following
from pullback.core.eager import EAGER, is_eager, plan_for, plans
from pullback.core.primitive import Op
from pullback.core.staging import stage
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.ops.call import call, replay

F = TypeVar("F", bound=Callable[..., Any])

# The call from which a signature has a program. Large operands wait for just a sign that it will recur.
_HOT_CALLS, _HOT_LARGE_CALLS = 8, 2
_HOT_CHEAP_CALLS = 32  # where ops need no launch, so that a program takes longer to repay its making
_LARGE = 1 << 20  # elements
_SMALL = 1 << 12  # elements, beside which checking arguments takes longer than computing does
_MAX_ITEMS = 64  # of a list or tuple; a longer one is data
_EXACT = frozenset([int, str, NoneType, EllipsisType])  # none equals a value of another type in a key


class _Unfit(Exception):
    """An argument that no program can take, or stand for."""


def _key(value: Any, tensors: list[Tensor]) -> object:
    """All that a program may depend on. The tensors in `value` are appended to `tensors`."""
    kind = type(value)
    if kind in _EXACT:
        return value
    if isinstance(value, Tensor):
        if value.engine is None or value.weak or value.form:
            raise _Unfit
        tensors.append(value)
        return value.spec, value.engine
    if (kind is tuple or kind is list) and len(value) <= _MAX_ITEMS:
        return kind, *[item if type(item) in _EXACT else _key(item, tensors) for item in value]
    if kind is dict:
        return kind, *value, *[_key(item, tensors) for item in value.values()]
    if kind is slice:
        return kind, _key((value.start, value.stop, value.step), [])
    if kind is float or kind is bool or kind is complex:
        return kind, repr(value)
    if isinstance(value, type | np.dtype | Op):
        return kind, value
    raise _Unfit


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value` with the next of `tensors` in the place of each that `_key` found."""
    if isinstance(value, Tensor):
        return next(tensors)
    if type(value) is dict:
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_with_tensors(item, tensors) for item in value)
    return value


class _Fused:
    """The program of one signature of a function that gives a tensor, or a tuple of them."""

    def __init__(self, function: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor]) -> None:
        def flat(*given: Tensor) -> Sequence[Tensor]:
            args, kwargs = _with_tensors(arguments, iter(given))
            result = function(*args, **kwargs)
            self._single = type(result) is not tuple
            results = [result] if self._single else result
            if not all(isinstance(y, Tensor) and not y.weak for y in results):
                raise _Unfit
            return cast(Sequence[Tensor], results)

        with following(tensors):
            self.program, captured = stage(flat, [x.spec for x in tensors])
        if captured:
            raise _Unfit
        self._params = {"program": self.program}

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if is_eager(tensors):
            plan = plans.get(self) or plans.put(self, plan_for(replay, tensors, self._params, self))
            results = plan.apply(*tensors)
        else:
            results = call(*tensors, **self._params)
        return results[0] if self._single else results


# For each signature: its program, how often it has been seen, or None if it needs values.
_signatures: BoundedCache[Hashable, _Fused | int | None] = BoundedCache(2048)


def _learn(
    key: Hashable, function: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor]
) -> _Fused | None:
    calls = _signatures.get(key, 0)
    if not isinstance(calls, int):
        return calls
    hot = _HOT_CHEAP_CALLS if tensors[0].device.plans_cheaply else _HOT_CALLS
    if calls + 1 < (_HOT_LARGE_CALLS if max([x.size for x in tensors]) >= _LARGE else hot):
        _signatures.put(key, calls + 1)
        return None
    try:
        fused = _Fused(function, arguments, tensors)
    except Exception:  # it needs values, or has bad arguments: op by op it works, or raises in its own words
        _signatures.put(key, None)
        return None
    _signatures.put(key, fused, fused.program.nbytes)
    return fused


def fusing(*, derivatives: bool = False, on_cpu: bool = True) -> Callable[[F], F]:
    """Decorate a pure function of tensors and static options. An eager call that recurs is fused.

    With `derivatives`, so is a call under an eager transform, which then sees the function as if in `jit`.
    Turn `on_cpu` off for a function that gains only by fewer launches and checks. The CPU then fuses only
    calls whose first tensor is small.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def fused_when_hot(*args: Any, **kwargs: Any) -> Any:
            first: Any = args[0] if args else None
            first = first[0] if type(first) in (list, tuple) and first else first
            suits = isinstance(first, Tensor) and (derivatives or first._trace is EAGER)
            engine = suits and first.engine
            gains = engine and (on_cpu or first.spec.size <= _SMALL or not engine.plans_cheaply)
            if not gains or state.trace is not EAGER or state.debug:
                return function(*args, **kwargs)
            tensors: list[Tensor] = []
            try:
                key = function, _key(args, tensors), _key(kwargs, tensors) if kwargs else None
            except _Unfit:
                key = None
            fits = key and (derivatives or is_eager(tensors))
            fused = fits and _learn(key, function, (args, kwargs), tensors)
            return fused(tensors) if fused else function(*args, **kwargs)

        return cast(F, fused_when_hot)

    return decorate
