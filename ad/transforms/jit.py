"""`jit`, and the two steps behind it: `make_program` and `prepare`."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

import pullback.tree as tree
from pullback.core.caching import BoundedCache, exact_key
from pullback.core.devices import Device, common_engine, following, resolve
from pullback.core.eager import EAGER, is_eager
from pullback.core.engine import Engine, Executable
from pullback.core.primitive import Unbatched
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.staging import stage
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DeviceError, DTypeError, MissingRuleError
from pullback.ops.call import call
from pullback.ops.transfer import transfer
from pullback.transforms import boundary
from pullback.transforms.linear import Tangents
from pullback.transforms.programs import Mask, batch_program, chosen, jvp_program, spread, vjp_programs
from pullback.transforms.reverse import vjp_flat

P = ParamSpec("P")
R = TypeVar("R")

_signature = operator.attrgetter("spec", "engine", "weak")


@call.def_joint_jvp
def _jvp(tangents: Tangents, *inputs: Tensor, program: Program) -> tuple[Sequence[Tensor], Tangents]:
    pushed, live = jvp_program(program, tuple(t is not None for t in tangents))
    results = call(*inputs, *(t for t in tangents if t is not None), program=pushed)
    return results[: len(live)], spread(results[len(live) :], live)


@call.def_vjp
def _vjp(active: Mask, *inputs: Tensor, program: Program) -> tuple[Sequence[Tensor], Callable[..., Tangents]]:
    try:
        split = vjp_programs(program, active)
    except MissingRuleError:  # op by op, that is raised only if a cotangent reaches the op that lacks a rule
        ys, recording = vjp_flat(program.evaluate, inputs, active)
        return ys, recording.pull
    results = call(*inputs, program=split.forward)
    values, specs = (*inputs, *results), chosen(program.output_specs, split.live)
    saved = [values[i] for i in split.saved]

    def pull(cotangents: Tangents) -> Tangents:
        with following([*saved, *cotangents]):
            given = map(boundary.or_zeros, chosen(cotangents, split.live), specs)
            return spread(call(*saved, *given, program=split.backward), split.found)

    return results[: len(program.outputs)], pull


@call.def_batch
def _batch(batched: Mask, *inputs: Tensor, program: Program) -> list[Tensor | Unbatched]:
    mapped, has = batch_program(program, batched, chosen(inputs, batched)[0].shape[0])
    return [y if b else Unbatched(y) for y, b in zip(call(*inputs, program=mapped), has)]


def _numbers_in(structure: Any) -> tuple[Hashable, ...]:
    """The dict keys and other labels of a pytree that its structure compares too loosely, as `1 == 1.0`."""
    found: list[Hashable] = []

    def visit(kind: type, labels: Any, children: Any) -> None:
        found.extend(exact_key(x) for x in tree.leaves(labels) if isinstance(x, int | float | complex))

    structure.walk(range(structure.num_leaves), visit)
    return tuple(found)


class FunctionProgram(Program):
    """A program with the calling convention of the function that it was traced from."""

    def __init__(self, f: Callable[..., Any], arguments: Any, likes: Sequence[Spec | Tensor]) -> None:
        def flat(*tensors: Tensor) -> list[Tensor]:
            results, self.results = boundary.flatten("jit", f(*arguments.unflatten(tensors)))
            return results

        program, self.closure = stage(flat, likes)  # what it captured: its first inputs
        super().__init__(program.inputs, program.constants, program.equations, program.outputs)
        self.arguments, self.numbers = arguments, _numbers_in(arguments)


def _plain(args: Sequence[Any]) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """Each argument's spec and engine, and its data, if all are plain tensors and nothing is being staged.

    Such calls skip pytrees, which take longer than a small program does.
    """
    key: list[Any] = []
    data: list[Any] = []
    for x in args:
        if type(x) is not Tensor or x.engine is None:
            return None, data
        key += x.spec, x.engine
        data.append(x.data)
    return tuple(key) if state.trace is EAGER else None, data


class Prepared:
    """A program compiled for one device."""

    def __init__(self, program: FunctionProgram, engine: Engine) -> None:
        self.program, self.device = program, engine
        self._closure = [transfer(x, engine=engine) for x in program.closure]
        self._specs, self._is_leaf = program.output_specs, program.results.is_leaf()
        # What `_plain` gives for the arguments that `_direct` takes.
        flat = program.arguments == tree.flatten((0,) * program.arguments.num_leaves)[1]
        specs = program.input_specs[len(self._closure) :]
        self._key = tuple(x for spec in specs for x in (spec, engine)) if flat else None

    @functools.cached_property
    def _held(self) -> list[Any] | None:
        """The data of the closure, unless that is traced."""
        return None if any(isinstance(x, Tracer) for x in self._closure) else self._inputs(self._closure)

    def _direct(self, data: list[Any]) -> Any:
        outputs = self._executable.run(*data)
        if self._is_leaf:
            return Tensor(outputs[0], self._specs[0], self.device)
        return self.program.results.unflatten(
            map(Tensor, outputs, self._specs, itertools.repeat(self.device))
        )

    @functools.cached_property
    def _executable(self) -> Executable:
        return _compiled(self.program, self.device)

    def _checked(self, args: Any) -> list[Tensor]:
        specs = self.program.input_specs[len(self._closure) :]
        leaves, structure = tree.flatten(args)
        wanted = [(spec, self.device, False) for spec in specs]
        if (
            structure == self.program.arguments
            and [isinstance(x, Tensor) and _signature(x) for x in leaves] == wanted
        ):
            return leaves
        with setting("engine", self.device):
            tensors = boundary.matching("run: the arguments", self.program.arguments, args, specs)
        if (engine := common_engine("run", tensors)) not in (None, self.device):
            raise DeviceError(
                f"run: the program is on {self.device}, its arguments on {engine}; use x.to_device"
            )
        return tensors

    def _inputs(self, tensors: Iterable[Tensor]) -> list[Any]:
        return [x.data if x.engine else self.device.upload(x.data) for x in tensors]

    def _apply(self, tensors: list[Tensor]) -> Any:
        tensors = self._closure + tensors
        if is_eager(tensors):
            return self._direct(self._inputs(tensors))
        with setting("engine", self.device):
            return self.program.results.unflatten(call(*tensors, program=self.program))

    def run(self, *args: Any) -> Any:
        """Call the program on arguments like those that it was made from."""
        key, data = _plain(args)
        if key == self._key and key is not None and self._held is not None:
            return self._direct(self._held + data)
        return self._apply(self._checked(args))

    def explain(self) -> str:
        """The kernels, library calls, graph segments and peak memory of one run."""
        return self._executable.explain()

    def profile(self, *args: Any) -> list[tuple[str, float]]:
        """Run once, and give each step's label and its time in seconds."""
        tensors = (x.concrete("profile") for x in self._closure + self._checked(args))
        return self._executable.profile(*self._inputs(tensors))


@functools.lru_cache(64)  # so that a function which is traced again is not compiled again
def _compiled(program: Program, engine: Engine) -> Executable:
    return engine.compile(program)


def make_program(f: Callable[..., Any], *args: Any) -> Program:
    """Trace `f` into a printable, device-free program. Only the shapes and dtypes of `args` matter."""
    leaves, structure = tree.flatten(args)
    with following(leaves):
        return FunctionProgram(
            f, structure, [x if isinstance(x, Spec) else boundary.as_tensor("jit", x) for x in leaves]
        )


def prepare(program: Program, device: Device | None = None) -> Prepared:
    """Compile a result of `make_program` for `device`. Tensors that it captured are moved there."""
    if not isinstance(program, FunctionProgram):
        raise DTypeError(
            f"prepare takes a result of pb.make_program(f, *args); got a {type(program).__name__}"
        )
    prepared = Prepared(program, resolve(device))
    prepared._executable.optimize()
    return prepared


def _static_arguments(f: Callable[..., Any], numbers: Any, names: Any) -> tuple[set[int], set[str]]:
    """The static positions and names, each completed from the other as far as the signature allows."""
    numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
    names = {names} if isinstance(names, str) else set(names or ())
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


def _array_as_tensor(leaf: Any) -> Any:
    return boundary.as_tensor("jit", leaf) if isinstance(leaf, np.ndarray) else leaf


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
    cache: BoundedCache[Hashable, Prepared] = BoundedCache(512)
    by_plain: BoundedCache[Hashable, Any] = BoundedCache(512)

    @functools.wraps(fun)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if state.debug:
            return fun(*tree.map(_array_as_tensor, args), **tree.map(_array_as_tensor, kwargs))
        plain, data = (None, []) if kwargs or numbers else _plain(args)
        if plain and (known := by_plain.get(plain)):
            return known._direct(known._held + data)
        static: dict[Any, Any] = {}
        if numbers or names:
            static = {i: x for i, x in enumerate(args) if i in numbers or i - len(args) in numbers}
            static |= {name: kwargs.pop(name) for name in sorted(names) if name in kwargs}
            args = tuple(None if i in static else x for i, x in enumerate(args))
        leaves, structure = tree.flatten((args, kwargs))
        try:
            signature = tuple(map(_signature, leaves))
        except AttributeError:
            leaves = [boundary.as_tensor("jit", leaf) for leaf in leaves]
            signature = tuple(map(_signature, leaves))
        key: Hashable = (structure, signature, state.engine, exact_key(static) if static else None)
        try:
            prepared = cache.get(key)
            if (
                prepared
                and prepared.program.numbers
                and (found := _numbers_in(structure)) != prepared.program.numbers
            ):
                key = (key, found)
                prepared = cache.get(key)
        except TypeError as error:
            raise DTypeError(f"jit: static arguments must be hashable, as tuples are ({error})") from None
        if prepared is None:

            def with_static(args: Any, kwargs: Any) -> Any:
                named = {name: x for name, x in static.items() if isinstance(name, str)}
                return fun(*(static.get(i, x) for i, x in enumerate(args)), **kwargs, **named)

            common_engine("jit", leaves)
            with following(leaves):
                program = FunctionProgram(with_static, structure, leaves)
            prepared = Prepared(program, common_engine("jit", leaves + program.closure) or resolve())
            if not any(isinstance(x, Tracer) for x in program.closure):
                cache.put(key, prepared)
        if plain and prepared._held is not None:
            by_plain.put(plain, prepared)
        return prepared._apply(leaves)

    return compiled
