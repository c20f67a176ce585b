"""The two steps behind `jit`: `make_program` and `prepare`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import pullback.tree as tree
from pullback.arrays.numbers import checked_if
from pullback.core.caching import exact_key, memoize
from pullback.core.devices import Device, common_engine, following, resolve
from pullback.core.eager import EAGER, is_eager
from pullback.core.engine import Data, Engine, Executable
from pullback.core.locks import cached_property
from pullback.core.program import Program
from pullback.core.pytrees import PyTree, Structure
from pullback.core.spec import Spec
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DeviceError, DTypeError
from pullback.ops.call import call
from pullback.ops.higher_order import stage_function, without_rules
from pullback.ops.transfer import transfer
from pullback.transforms import boundary

signature_of = operator.attrgetter("spec", "engine", "weak")


def numbers_in(structure: Structure) -> tuple[Hashable, ...]:
    """The dict keys and other labels of a pytree that its structure compares too loosely, as `1 == 1.0`."""
    found: list[Hashable] = []

    def visit(kind: type, labels: object, children: object) -> None:
        found.extend(exact_key(x) for x in tree.leaves(labels) if isinstance(x, int | float | complex))

    structure.walk(range(structure.num_leaves), visit)
    return tuple(found)


class FunctionProgram(Program):
    """A program with the calling convention of the function that it was traced from."""

    def __init__(self, f: Callable[..., Any], arguments: Structure, likes: Sequence[Spec | Tensor]) -> None:
        def flat(*tensors: Tensor) -> list[Tensor]:
            results, self.results = boundary.flatten("jit", f(*arguments.unflatten(tensors)))
            self.weak = [y.weak for y in results]  # which of them stand for Python numbers
            return results

        self._adopt(*stage_function(flat, likes), arguments)

    def _adopt(self, program: Program, closure: Sequence[Tensor], arguments: Structure) -> None:
        super().__init__(program.inputs, program.constants, program.equations, program.outputs)
        self.closure = closure  # what it captured: its first inputs
        self.arguments, self.numbers = arguments, numbers_in(arguments)
        # Of what it alone keeps alive. A tensor on a device is shared with the function.
        self.constant_bytes = self.nbytes + sum(x.nbytes for x in self.closure if x.engine is None)

    def __reduce__(self) -> tuple[Any, ...]:
        bare = Program(self.inputs, self.constants, self.equations, self.outputs)
        state = bare, self.closure, self.arguments, self.results, self.weak
        return object.__new__, (FunctionProgram,), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        program, closure, arguments, self.results, self.weak = state
        self._adopt(program, closure, arguments)


def plain_signature(args: Sequence[object]) -> tuple[tuple[Hashable, ...] | None, list[Data]]:
    """Each argument's spec and engine, and its data, if all are plain tensors and nothing is being staged.

    Such calls skip pytrees, which take longer than a small program does.
    """
    key: list[Hashable] = []
    data: list[Data] = []
    for x in args:
        if not isinstance(x, Tensor) or x._trace is not EAGER or x.weak or x.engine is None:
            return None, data
        key += x.spec, x.engine
        data.append(x.data)
    return tuple(key) if state.trace is EAGER else None, data


class Prepared:
    """A program compiled for one device."""

    def __init__(self, program: FunctionProgram, engine: Engine) -> None:
        self.program, self.device = program, engine
        self._closure = [transfer(x, engine=engine) for x in program.closure]
        # For caches, which must not keep the closure alive.
        self._bare = Program(program.inputs, program.constants, program.equations, program.outputs)
        self._specs, self._has_weak = program.output_specs, any(program.weak)
        self._is_tensor = program.results.is_leaf() and not self._has_weak
        # What `plain_signature` gives for the arguments that `_direct` takes.
        flat = program.arguments == tree.flatten((0,) * program.arguments.num_leaves)[1]
        specs = program.input_specs[len(self._closure) :]
        self._key = tuple(x for spec in specs for x in (spec, engine)) if flat else None

    @cached_property
    def _held(self) -> list[Data] | None:
        """The data of the closure, unless that is traced."""
        return None if any(isinstance(x, Tracer) for x in self._closure) else self._inputs(self._closure)

    def _direct(self, data: list[Data]) -> PyTree:
        outputs = self._executable.run(*data)
        if self._is_tensor:
            return Tensor(outputs[0], self._specs[0], self.device)
        return self._results(map(Tensor, outputs, self._specs, itertools.repeat(self.device)))

    def _results(self, tensors: Iterable[Tensor]) -> PyTree:
        if self._has_weak:
            tensors = [checked_if(True, y.weakened(weak)) for y, weak in zip(tensors, self.program.weak)]
        return self.program.results.unflatten(tensors)

    @cached_property
    def _executable(self) -> Executable:
        return _compiled(without_rules(self._bare), self.device)

    def _checked(self, args: PyTree) -> list[Tensor]:
        specs = self.program.input_specs[len(self._closure) :]
        leaves, structure = tree.flatten(args)
        wanted = [(spec, self.device, False) for spec in specs]
        if (
            structure == self.program.arguments
            and [isinstance(x, Tensor) and signature_of(x) for x in leaves] == wanted
        ):
            return leaves
        with setting("engine", self.device):
            tensors = boundary.matching("run: the arguments", self.program.arguments, args, specs)
        if (engine := common_engine("run", tensors)) not in (None, self.device):
            raise DeviceError(
                f"run: the program is on {self.device}, its arguments on {engine}; use x.to_device"
            )
        return tensors

    def _inputs(self, tensors: Iterable[Tensor]) -> list[Data]:
        return [x.data if x.engine else self.device.upload(x.data) for x in tensors]

    def _apply(self, tensors: list[Tensor]) -> PyTree:
        tensors = self._closure + tensors
        if is_eager(tensors):
            return self._direct(self._inputs(tensors))
        with setting("engine", self.device):
            return self._results(call(*tensors, program=self._bare))

    def run(self, *args: PyTree) -> PyTree:
        """Call the program on arguments like those that it was made from."""
        key, data = plain_signature(args)
        if key == self._key and key is not None and self._held is not None:
            return self._direct(self._held + data)
        return self._apply(self._checked(args))

    def explain(self) -> str:
        """The kernels, library calls, graph segments and peak memory of one run."""
        return self._executable.explain()

    def profile(self, *args: PyTree) -> list[tuple[str, float]]:
        """Run once, and give each step's label and its time in seconds."""
        tensors = (x.concrete("profile") for x in self._closure + self._checked(args))
        return self._executable.profile(*self._inputs(tensors))


@memoize(64)  # so that a function which is traced again is not compiled again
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
