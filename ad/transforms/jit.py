"""`jit`: a cache of prepared programs, and the rules by which other transforms see through them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

import pullback.tree as tree
from pullback.arrays.numbers import checked_if, is_near_limit, may_be_large
from pullback.core.caching import BoundedCache, exact_key
from pullback.core.devices import common_engine, following, resolve
from pullback.core.program import Program
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, MissingRuleError
from pullback.ops.call import call
from pullback.transforms import boundary
from pullback.transforms.closures import Closure, used_globals
from pullback.transforms.linear import Tangents
from pullback.transforms.masks import Mask, merge, partition
from pullback.transforms.prepared import FunctionProgram, Prepared, numbers_in, plain_signature, signature_of
from pullback.transforms.programs import forward_and_batch_rules, vjp_programs
from pullback.transforms.reverse import vjp_flat
from pullback.transforms.wrappers import transformed

P = ParamSpec("P")
R = TypeVar("R")

_SIGNATURES = 512  # that one function keeps
_WATCHED_OBJECTS = 512  # searching these takes about as long as a small eager gradient
_CONSTANT_BYTES = 1 << 30  # of the arrays that they copied. Dropping one that is in use costs a compilation


@call.def_vjp
def _vjp(active: Mask, *inputs: Tensor, program: Program) -> tuple[Sequence[Tensor], Callable[..., Tangents]]:
    try:
        split = vjp_programs(program, active)
    except MissingRuleError:  # op by op, that is raised only if a cotangent reaches the op that lacks a rule
        ys, recording = vjp_flat(program.evaluate, inputs, active)
        return ys, recording.pull
    results = call(*inputs, program=split.forward)
    values, specs = (*inputs, *results), partition(program.output_specs, split.live).marked
    saved = [values[i] for i in split.saved]

    def pull(cotangents: Tangents) -> Tangents:
        with following([*saved, *cotangents]):
            given = map(boundary.or_zeros, partition(cotangents, split.live).marked, specs)
            return merge(call(*saved, *given, program=split.backward), split.found)

    return results[: len(program.outputs)], pull


forward_and_batch_rules(call, call)


def _static_arguments(f: Callable[..., Any], argnums: Numbers, argnames: Names) -> tuple[set[int], set[str]]:
    """The static positions and names, each completed from the other as far as the signature allows."""
    numbers = {argnums} if isinstance(argnums, int) else set(argnums or ())
    names = {argnames} if isinstance(argnames, str) else set(argnames or ())
    if numbers or names:
        try:
            parameters = inspect.signature(f).parameters.values()
        except ValueError:
            return numbers, names
        for i, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
                i in numbers or parameter.name in names
            ):
                numbers.add(i)
                names.add(parameter.name)
    return numbers, names


def _array_as_tensor(leaf: object) -> Any:
    return boundary.as_tensor("jit", leaf) if isinstance(leaf, np.ndarray) else leaf


class _Arguments:
    """Those of one call: the `leaves` that the program takes, and a `key` of all that it may depend on."""

    __slots__ = ("_huge", "_large", "key", "leaves", "static", "structure")

    def __init__(
        self, args: Sequence[Any], kwargs: dict[str, Any], numbers: set[int], names: set[str]
    ) -> None:
        self.static: dict[int | str, Any] = {}
        self._huge: dict[int, int] = {}  # by leaf: Python ints at or beyond the edge of int64 are static too
        if numbers or names:
            self.static = {i: x for i, x in enumerate(args) if i in numbers or i - len(args) in numbers}
            self.static |= {name: x for name, x in kwargs.items() if name in names}
            args = tuple(None if i in self.static else x for i, x in enumerate(args))
            kwargs = {name: None if name in names else x for name, x in kwargs.items()}
        self.leaves, self.structure, orders = boundary.flatten_with_key_orders((args, kwargs))
        try:
            signature = tuple(map(signature_of, self.leaves))
        except AttributeError:
            self._huge = {i: x for i, x in enumerate(self.leaves) if is_near_limit(x)}
            self.leaves = [
                boundary.as_tensor("jit", 0 if i in self._huge else x) for i, x in enumerate(self.leaves)
            ]
            signature = tuple(map(signature_of, self.leaves))
        self._large = tuple([i for i, x in enumerate(self.leaves) if x.weak and may_be_large(x)])
        special = self.static, self._huge, self._large
        static = exact_key(special) if any(special) else None
        self.key: Hashable = (self.structure, signature, state.engine, static, *orders)

    def traced(self, fun: Callable[..., Any]) -> Prepared:
        def with_static(*arguments: Any) -> Any:
            known = boundary.as_arguments("jit", self._huge)
            leaves = (
                known.get(i, checked_if(i in self._large, x)) for i, x in enumerate(tree.leaves(arguments))
            )
            args, kwargs = self.structure.unflatten(leaves) if self._huge or self._large else arguments
            positional = (self.static.get(i, x) for i, x in enumerate(args))
            return fun(*positional, **{name: self.static.get(name, x) for name, x in kwargs.items()})

        common_engine("jit", self.leaves)
        with following(self.leaves):
            program = FunctionProgram(with_static, self.structure, self.leaves)
        return Prepared(program, common_engine("jit", [*self.leaves, *program.closure]) or resolve())


class _Watch:
    """Notices when a variable that `fun` reads, and that was plain when it was traced, now holds a tracer."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun
        self.searched = 0  # the newest level at the last search
        self.in_vain = False  # it once found a tracer that `fun` does not use, and would do so again

    def finds_tracer(self, static: object) -> bool:
        """It searches once for each transform that calls the function, and after new leaves were made."""
        level = max(state.trace.level, boundary.newest_leaf, *boundary.running.copy())
        if level != self.searched and not self.in_vain:
            root = self._fun, static, used_globals(self._fun)
            if Closure(root, _WATCHED_OBJECTS).tracers:
                return True
        self.searched = level
        return False


Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


@overload
def jit(
    fun: Callable[P, R], *, static_argnums: Numbers = None, static_argnames: Names = None
) -> Callable[P, R]: ...
@overload
def jit(
    *, static_argnums: Numbers = None, static_argnames: Names = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(fun: Any = None, *, static_argnums: Numbers = None, static_argnames: Names = None) -> Any:
    """`fun`, traced and compiled once per signature of its arguments.

    Static arguments are hashable Python values; each new one traces again. Plain tensors that `fun`
    closes over are read when it is traced. If it closes over a traced tensor, it is traced at every call.
    """
    if fun is None:  # used as `@jit(static_argnums=...)`
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    numbers, names = _static_arguments(fun, static_argnums, static_argnames)
    cache: BoundedCache[Hashable, Prepared] = BoundedCache(_SIGNATURES, _CONSTANT_BYTES)
    by_plain: BoundedCache[Hashable, Any] = BoundedCache(_SIGNATURES, _CONSTANT_BYTES)
    watch = _Watch(fun)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if state.debug:
            return fun(*tree.map(_array_as_tensor, args), **tree.map(_array_as_tensor, kwargs))
        watchful = boundary.running or boundary.newest_leaf > watch.searched
        plain, data = (None, []) if kwargs or numbers or watchful else plain_signature(args)
        if plain and (known := by_plain.get(plain)):
            return known._direct(known._held + data)
        given = _Arguments(args, kwargs, numbers, names)
        key = given.key
        try:
            prepared = cache.get(key)
        except TypeError as error:
            raise DTypeError(f"jit: static arguments must be hashable, as tuples are ({error})") from None
        if (
            prepared
            and prepared.program.numbers
            and (found := numbers_in(given.structure)) != prepared.program.numbers
        ):
            key = (key, found)
            prepared = cache.get(key)
        if prepared and watch.finds_tracer(given.static):
            again = given.traced(fun)
            watch.in_vain = again._held is not None
            prepared = prepared if watch.in_vain else again
        if prepared is None:
            prepared = given.traced(fun)
            if prepared._held is not None:
                cache.put(key, prepared, prepared.program.constant_bytes)
        if plain and prepared._held is not None:
            by_plain.put(plain, prepared, prepared.program.constant_bytes)
        return prepared._apply(given.leaves)

    return transformed(compiled, jit, fun, static_argnums=tuple(numbers), static_argnames=tuple(names))
