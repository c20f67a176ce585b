"""Recording ops into a program, in place of running them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

from pullback.core.caching import BoundedCache, held_bytes, params_key
from pullback.core.failure import user_line
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Atom, Equation, Literal, Program, Var
from pullback.core.spec import Spec
from pullback.core.state import State, setting, state
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.errors import TracerError

_LONG = 1000  # equations, from which looking for garbage among them takes a quarter of the time

_inferred: BoundedCache[Hashable, tuple[Spec, ...]] = BoundedCache(8192)


class Staged(Tracer):
    """A variable of the program that is being recorded. It has no value."""

    __slots__ = ("variable",)

    def __init__(self, trace: StagingTrace, var: Var) -> None:
        self._trace, self.spec, self.engine, self.weak = trace, var.spec, trace.engine, False
        self.variable = var

    @property
    def derivative_order(self) -> int:
        return 2  # any number may differentiate the program later, and no caller tells higher orders apart

    def concrete(self, use: str) -> Tensor:
        raise TracerError(
            f"{user_line()}: {use} needs the value of a {self.spec} that is being staged (by jit, scan, "
            "while_loop, cond or checkpoint) and has none yet. Use pb.where, pb.cond or pb.while_loop for "
            "branches, masks and loops, or make the argument static with static_argnums"
        )


class StagingTrace(Trace):
    """Records every op of its thread while it is innermost, even one on concrete tensors.

    An op that is repeated on the same operands is recorded once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.engine = state.engine
        self.equations: list[Equation] = []
        self._outside: dict[int, tuple[Var, Tensor]] = {}
        self._literal_atoms: dict[Hashable, Literal] = {}
        self._recorded: dict[Hashable, tuple[Var, ...]] = {}
        self._collector: ExitStack | None = None  # while it records

    def atom(self, tensor: Tensor) -> Atom:
        """How the program refers to `tensor`."""
        if tensor._trace is self and isinstance(tensor, Staged):
            return tensor.variable
        if is_literal(tensor):
            literal = Literal(tensor.data, tensor.spec)
            return self._literal_atoms.setdefault(literal.key, literal)
        tensor._trace.check_open()
        key = id(tensor if isinstance(tensor, Tracer) else tensor.data)
        if key in self._outside and self._outside[key][0].spec is not tensor.spec:
            key = id(tensor)  # a reshape shares its storage
        return self._outside.setdefault(key, (Var(tensor.spec), tensor))[0]

    def infer(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> tuple[Spec, ...]:
        return _infer(op, operands, params, params_key(params) if params else None)

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        if self.closed:
            self.check_open()
        inputs = tuple(
            [x.variable if type(x) is Staged and x._trace is self else self.atom(x) for x in operands]
        )
        key = op, (name := params_key(params) if params else None), inputs
        try:
            outputs = self._recorded.get(key)
        except TypeError as error:
            raise op.unhashable(error) from None
        if outputs is None:
            outputs = tuple(map(Var, _infer(op, operands, params, name)))
            self.equations.append(Equation(op, inputs, outputs, params))
            if op.is_mergeable(params):
                self._recorded[key] = outputs
            if len(self.equations) == _LONG and self._collector and gc.isenabled():
                gc.disable()
                self._collector.callback(gc.enable)
        return tuple([Staged(self, var) for var in outputs]) if op.multiple else Staged(self, outputs[0])

    def record(
        self, f: Callable[..., Sequence[Tensor]], likes: Sequence[Spec | Tensor]
    ) -> tuple[Program, list[Tensor]]:
        """See `stage`."""
        inputs = [Staged(self, Var(like if isinstance(like, Spec) else like.spec)) for like in likes]
        for tracer, like in zip(inputs, likes):
            tracer.weak = isinstance(like, Tensor) and like.weak
        with self, setting("trace", self), ExitStack() as self._collector:
            outputs = [self.atom(tensor) for tensor in f(*inputs)]
        self._recorded.clear()
        constants, captured = {}, {}
        for var, tensor in self._outside.values():
            if tensor.engine is None and not isinstance(tensor, Tracer):
                constants[var] = tensor.data
            else:
                captured[var] = tensor
        variables = [*captured, *(tracer.variable for tracer in inputs)]
        return Program(variables, constants, self.equations, outputs).pruned(), list(captured.values())


def _infer(op: AnyOp, operands: Sequence[Tensor], params: Params, name: Hashable) -> tuple[Spec, ...]:
    """`name` is the key of `params`."""
    specs = [x.spec for x in operands]
    key = (op, name, *specs)
    try:
        results = _inferred.get(key)
    except TypeError as error:
        raise op.unhashable(error) from None
    if results is None:
        results = op.infer(specs, params)
        if not op.compiled:  # the key would keep its programs alive
            _inferred.put(key, results, 0 if type(name) is bytes else held_bytes(tuple(params.values())))
    return results


def stage(f: Callable[..., Sequence[Tensor]], likes: Sequence[Spec | Tensor]) -> tuple[Program, list[Tensor]]:
    """Record `f`, a function from tensors to a sequence of tensors, on inputs like `likes`.

    Also returns the tensors that `f` captured from outside, traced or not. They are the program's
    first inputs, before the ones that `likes` describes.
    """
    return StagingTrace().record(f, likes)


State.specs_of = staticmethod(lambda f, specs: stage(f, specs)[0].output_specs)


def is_staging() -> bool:
    return isinstance(state.trace, StagingTrace)


def is_literal(tensor: Tensor) -> bool:
    """Whether `tensor` is a known scalar that belongs to no device."""
    return tensor.engine is None and not tensor.spec.ndim and not isinstance(tensor, Tracer)
