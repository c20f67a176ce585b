"""Eager calls on small matrices, where Python takes far longer than the arithmetic does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind, Spec, fusing, is_eager, is_float, is_inexact, lazy

P = ParamSpec("P")
R = TypeVar("R")

SMALL = 1 << 12  # elements of a matrix, up to which LAPACK takes one path however it is called
_MAX_SIZE = 1 << 18  # elements of a batch
_HOT = 256  # calls, which take about as long as preparing a program does
_SIGNATURES = 64  # that one function keeps
_OPTIONS = (bool, int, str, type(None))


def _key(x: object) -> object:
    """What a program may depend on in an argument, or None if no program is to take it."""
    if not isinstance(x, Tensor):
        return (type(x), x) if isinstance(x, _OPTIONS) else None
    spec = x.spec
    on_host = x.engine and x.engine.kind is BackendKind.CPU
    suits = on_host and not x.weak and is_float(spec.dtype) and spec.ndim and is_eager([x])
    small = suits and spec.size <= _MAX_SIZE and spec.shape[-1] * spec.shape[-min(spec.ndim, 2)] <= SMALL
    return (spec, x.engine) if small else None


class _Calls:
    """Those of one signature."""

    count = 0
    run: Callable[..., object] | None = None


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` as one prepared program, once it has often been called on small real CPU tensors.

    It must give tensors alone, and round the same either way: by LAPACK and IEEE arithmetic, with no sums.
    On CUDA it is `fusing`.
    """
    calls_of = functools.lru_cache(_SIGNATURES)(lambda *_: _Calls())
    fused = fusing(on_cpu=False)(function)

    def prepared(args: tuple[object, ...], kwargs: dict[str, object]) -> Callable[..., object]:
        def of_tensors(*tensors: Tensor) -> R:
            given = iter(tensors)
            return function(*(next(given) if isinstance(x, Tensor) else x for x in args), **kwargs)  # type: ignore[arg-type]

        tensors = [x for x in args if isinstance(x, Tensor)]
        return pb.prepare(pb.make_program(of_tensors, *tensors), tensors[0].device).run

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        keys = [*map(_key, args)]
        if kwargs:
            keys += ((name, type(x), x) if isinstance(x, _OPTIONS) else None for name, x in kwargs.items())
        if None in keys or not (args and isinstance(args[0], Tensor)):
            return fused(*args, **kwargs)
        calls = calls_of(*keys)
        if calls.run:
            return calls.run(*[x for x in args if isinstance(x, Tensor)])  # type: ignore[return-value]
        result = function(*args, **kwargs)
        calls.count += 1
        if calls.count >= _HOT:
            calls.run = prepared(args, kwargs)
        return result

    return call


def direct(name: str, result: Callable[..., R]) -> Callable[..., R | None]:
    """A function of `cpu/direct.py`, for a tensor. It gives None for all but one small, plain CPU matrix."""
    factorize = lazy(f"pullback.linalg.cpu.direct:{name}")

    def call(a: object, *options: object) -> R | None:
        if not (isinstance(a, Tensor) and (engine := a.engine) and engine.kind is BackendKind.CPU):
            return None
        spec = a.spec
        if spec.ndim != 2 or not (0 < spec.size <= SMALL and is_inexact(spec.dtype) and is_eager([a])):
            return None
        arrays = factorize(a.data, *options)
        return result(*[Tensor(x, Spec(x.shape, x.dtype), engine) for x in arrays]) if arrays else None

    return call


def trying(shortcut: Callable[..., object]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function whose arguments go to `shortcut` first, which gives the result or None."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (args and shortcut(*args, **kwargs)) or function(*args, **kwargs)  # type: ignore[return-value]

        return call

    return decorate
