"""`custom_jvp` and `custom_vjp`: functions that bring their own derivatives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Generic, SupportsIndex, TypeVar

import pullback.arrays as xp
import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.pytrees import PyTree, Structure
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.errors import ArgumentError, DTypeError, MissingRuleError, ShapeError, TracerError
from pullback.ops.elementwise import add_tangents
from pullback.transforms import boundary
from pullback.transforms.closures import Closure
from pullback.transforms.linear import Pull, Tangents, is_inexact
from pullback.transforms.overrides import Rules, custom, newest_trace
from pullback.transforms.wrappers import find, pickled_name

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class _Call:
    """One call of a custom function. Its operands are the arguments' leaves, then the captured tracers."""

    def __init__(
        self, name: str, functions: Any, static: dict[int, Any], xs: list[Tensor], inputs: Any
    ) -> None:
        self.name, self.inputs, self.specs = name, inputs, [x.spec for x in xs]
        self.weak = [x.weak for x in xs]
        self.closure = Closure((functions, static))
        self.outputs: Any = None
        self.output_specs: list[Spec] = []
        self.inner = range(newest_trace(xs + self.closure.tracers).level, Trace().level)

    def open(self, operands: Sequence[Tensor]) -> tuple[Any, list[Any], list[Any]]:
        """The functions, the static arguments and all the arguments, for these operands."""
        functions, static = self.closure.holding(operands[len(self.specs) :])
        args = list(self.inputs.unflatten(x.weakened() if w else x for x, w in zip(operands, self.weak)))
        for position, value in static.items():
            args.insert(position, value)
        return functions, list(static.values()), args

    def results(self, what: str, value: PyTree) -> list[Tensor]:
        """The leaves of `value`. Whichever function runs first sets what the others must return."""
        if self.outputs is None:
            ys, self.outputs = boundary.flatten(self.name, value)
            self.output_specs = [y.spec for y in ys]
        else:
            ys = boundary.matching(f"{self.name}: {what}", self.outputs, value, self.output_specs)
        return ys

    def pair(self, what: str, value: PyTree) -> tuple[PyTree, PyTree]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise DTypeError(f"{self.name}: {what}; got a {type(value).__name__}")
        self.check_captures(tree.leaves(value))
        return value[0], value[1]

    def check_captures(self, values: Sequence[Any]) -> None:
        if any(isinstance(y, Tracer) and y._trace.level in self.inner for y in values):
            raise TracerError(
                f"{self.name} reached a traced tensor through a global variable or an opaque object; pass "
                "that tensor as an argument"
            )

    def fun(self, *operands: Tensor) -> list[Tensor]:
        (fun, *_), _, args = self.open(operands)
        ys = self.results("the result", fun(*args))
        if not any(x._trace.level >= self.inner.stop for x in operands):  # staging captures by itself
            self.check_captures(ys)
        return ys

    def jvp(self, operands: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        (_, rule), static, args = self.open(operands)
        primals = tuple(args[i] for i in range(len(args)) if i not in self.closure.root[1])
        given = self.inputs.unflatten(map(boundary.or_zeros, tangents, self.specs))
        y, t = self.pair("the jvp rule must return (result, tangent)", rule(*static, primals, given))
        ys = self.results("the jvp rule's result", y)
        return ys, _derivatives(f"{self.name}: the jvp rule's tangent", self.outputs, t, self.output_specs)

    def vjp(self, operands: Sequence[Tensor], active: Sequence[bool]) -> tuple[list[Tensor], Pull]:
        (_, fwd, bwd), static, args = self.open(operands)
        y, residuals = self.pair("fwd must return (result, residuals)", fwd(*args))

        def pull(cotangents: Tangents) -> Tangents:
            with following([*operands, *cotangents]):
                given = boundary.unflatten(
                    self.outputs, list(map(boundary.or_zeros, cotangents, self.output_specs))
                )
                pulled = bwd(*static, residuals, given)
                if not isinstance(pulled, tuple | list) or len(pulled) != self.inputs.num_children:
                    raise ShapeError(
                        f"{self.name}: bwd must return a tuple of {self.inputs.num_children} cotangents, one "
                        "per differentiable argument, as in (g,)"
                    )
                self.check_captures(tree.leaves(pulled))
                return _derivatives(f"{self.name}: bwd's cotangent", self.inputs, tuple(pulled), self.specs)

        return self.results("fwd's result", y), pull


def _derivatives(name: str, structure: Structure, values: PyTree, specs: Sequence[Spec]) -> Tangents:
    """The leaves of a pytree of tangents or cotangents, in which None stands for zeros at any depth."""
    if values is None:
        return [None] * len(specs)
    if structure.is_leaf():
        return [*boundary.matching(name, structure, values, specs)] if is_inexact(specs[0]) else [None]
    found: list[Tensor | None] = []
    if structure.num_leaves:
        for child, part in zip(structure.children(), tree.flatten_like(name, structure.one_level(), values)):
            found += _derivatives(name, child, part, specs[len(found) : len(found) + child.num_leaves])
    return found


class _Custom(Generic[R]):
    _how: str  # how its rules are declared

    def __init__(self, fun: Callable[..., R], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._static = (nondiff_argnums,) if isinstance(nondiff_argnums, int) else tuple(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], ...] = ()

    def _flat_rules(self, call: _Call) -> Rules:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if name := pickled_name(self):
            return name
        if find(self.__module__, getattr(self, "__qualname__", "")) is self:
            for i, rule in enumerate(self._rules):  # rules often share the name `_`
                if isinstance(rule, FunctionType) and find(rule.__module__, rule.__qualname__) is not rule:
                    rule.__module__, rule.__qualname__ = (
                        self.__module__,
                        f"{vars(self)['__qualname__']}._rule{i}",
                    )
                    setattr(self, f"_rule{i}", rule)
        return super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        name = f"{type(self).__name__} function {getattr(self, '__name__', self._fun)}"
        if not self._rules:
            raise MissingRuleError(f"{name} has no rule; declare it with {self._how}")
        args = self._positional(name, args, kwargs)
        if not all(-len(args) <= i < len(args) for i in self._static):
            raise ArgumentError(f"{name}: nondiff_argnums={self._static} must be among {len(args)} arguments")
        static = {i: _stopped(args[i]) for i in sorted({i % len(args) for i in self._static})}
        with following(tree.leaves([x for i, x in enumerate(args) if i not in static])):
            xs, inputs = boundary.flatten(name, tuple(x for i, x in enumerate(args) if i not in static))
            if not any(isinstance(x, Tracer) for x in xs):
                given = iter(inputs.unflatten(xs))
                ys, outputs = boundary.flatten(
                    name, self._fun(*(static[i] if i in static else next(given) for i in range(len(args))))
                )
                return boundary.unflatten(outputs, ys)  # type: ignore[no-any-return]
            call = _Call(name, (self._fun, *self._rules), static, xs, inputs)
            ys = list(custom(*xs, *call.closure.tracers, fun=call.fun, rules=self._flat_rules(call)))
            return boundary.unflatten(call.outputs, ys)  # type: ignore[no-any-return]

    def _positional(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments by position, with defaults filled in, as the rules get them."""
        if not kwargs and isinstance(self._fun, FunctionType) and len(args) >= self._fun.__code__.co_argcount:
            return args
        try:
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
        except ValueError:  # it has no signature
            return args
        bound.apply_defaults()
        if kwargs.keys() & bound.kwargs.keys():
            raise DTypeError(f"{name}: its rules cannot get keyword-only arguments; make them positional")
        return bound.args


def _stopped(value: PyTree) -> PyTree:
    if not any(isinstance(x, Tracer) for x in tree.leaves(value)):
        return value
    return tree.map(lambda x: xp.stop_gradient(x) if isinstance(x, Tracer) else x, value)


class custom_jvp(_Custom[R]):
    """A function with a forward-mode rule of its own, from which reverse mode is derived.

    Arguments at `nondiff_argnums` may be any Python values, and have no derivative.
    """

    _how = "@f.defjvp"

    def defjvp(self, rule: F) -> F:
        """`rule(*nondiff, primals, tangents)` returns `(result, tangent)`, and is linear in the tangents."""
        self._rules = (rule,)
        return rule

    def defjvps(self, *terms: Callable[..., Any] | None) -> None:
        """One `term(tangent, result, *primals)` per argument, or None for zero. The tangent is their sum."""
        if self._static:
            raise ArgumentError("defjvps cannot be used with nondiff_argnums; use defjvp")

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            y = self(*primals)
            parts = [term(t, y, *primals) for term, t in zip(terms, tangents, strict=True) if term]
            return y, tree.map(add_tangents, *parts) if parts else None

        self.defjvp(rule)

    def _flat_rules(self, call: _Call) -> Rules:
        return Rules(len(call.specs), jvp=call.jvp)


class custom_vjp(_Custom[R]):
    """A function with a reverse-mode rule of its own. Forward mode works if that rule is linear.

    Arguments at `nondiff_argnums` may be any Python values, and have no derivative.
    """

    _how = "f.defvjp(fwd, bwd)"

    def defvjp(self, fwd: Callable[..., tuple[R, Any]], bwd: Callable[..., Sequence[Any]]) -> None:
        """`fwd(*args)` returns `(result, residuals)`.

        `bwd(*nondiff, residuals, cotangent)` returns a cotangent, or None, per differentiable argument.
        """
        self._rules = (fwd, bwd)

    def _flat_rules(self, call: _Call) -> Rules:
        return Rules(len(call.specs), vjp=call.vjp)
