"""What the core asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback.core.memory import BackendKind as BackendKind, Data as Data, Memory
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor

Apply: TypeAlias = Callable[..., Any]  # does one op on plain tensors
Resize: TypeAlias = Callable[[Sequence[Spec]], Apply | None]  # for operands of these specs, if it can


class Signature(NamedTuple):
    """One eager call of an op, without its values. The operands in `scalars` are 0-d host arrays."""

    op: AnyOp
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...]
    params: Params
    scalars: frozenset[int]


class Executable(ABC):
    """A program made ready for one engine."""

    @abstractmethod
    def run(self, *inputs: Data) -> Sequence[Data]:
        """The program's outputs. Nothing writes to them, or to the inputs, afterwards."""

    def optimize(self) -> None:  # noqa: B027
        """Do now any compiling that would otherwise wait until the program has run often."""

    @abstractmethod
    def explain(self) -> str:
        """The steps, and the peak memory, as text."""

    @abstractmethod
    def profile(self, *inputs: Data) -> list[tuple[str, float]]:
        """Run once, and give each step's label and its time in seconds."""


class Engine(Memory):
    """A device, with the resources to hold tensors and run programs on it."""

    @abstractmethod
    def plan(self, program: Program, scalars: frozenset[int]) -> Callable[..., Sequence[Data]]:
        """What runs the short program of one eager op. The inputs in `scalars` come as 0-d host arrays."""

    def eager_plan(self, signature: Signature) -> Apply | None:
        """A function of tensors that does the op, if the engine can make one far sooner than by `plan`."""
        return None

    def any_size(self, signature: Signature) -> Resize | None:
        """What plans the op with no checks, for operands that differ from these only in their sizes."""
        return None

    def reshape(self, x: Tensor, spec: Spec) -> Tensor | None:
        """A plain tensor in another shape of its size, with no plan; or None to leave it to the op."""
        return None

    def select(self, x: Tensor, index: object) -> Tensor | None:
        """`x[index]` for a plain tensor, with the index as a run-time value; or None to leave it to ops."""
        return None

    @abstractmethod
    def compile(self, program: Program, scalars: frozenset[int] = frozenset()) -> Executable:
        """Prepare a program that will run many times."""

    def private(self) -> Engine:
        """An engine on the same device that waits for no work of this one's."""
        return self
