"""The CPU engine. Its tensors hold NumPy arrays of any strides, which nothing writes to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from pullback.core.dtypes import Array
from pullback.core.engine import BackendKind, Engine, Executable
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.cpu import eager
from pullback.cpu.tiers import eager_step, executable


class CpuEngine(Engine):
    """The host. There is one: every call of this class gives the engine that `"cpu"` names."""

    kind, name = BackendKind.CPU, "cpu"
    plans_cheaply = True
    _shared: ClassVar[CpuEngine]

    def __new__(cls) -> CpuEngine:
        return cls._shared

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuEngine, ()

    def upload(self, array: Array) -> Array:
        return array

    def download(self, data: Array, spec: Spec) -> Array:
        return data

    def synchronize(self) -> None:
        """CPU ops have finished when they return."""

    def plan(self, program: Program, scalars: frozenset[int]) -> Callable[..., Sequence[Array]]:
        return eager_step(program)

    eager_plan, any_size = eager.eager_plan, eager.any_size
    reshape, select = eager.reshape, eager.select

    def compile(self, program: Program, scalars: frozenset[int] = frozenset()) -> Executable:
        return executable(program)

    def to_dlpack(self, data: Array, spec: Spec, **options: Any) -> Any:
        return data.__dlpack__(**options)

    def from_dlpack(self, source: Any, copy: bool | None) -> tuple[Array, Spec]:
        array = np.from_dlpack(source)
        return array if copy is False else array.copy(), Spec(array.shape, array.dtype)


CpuEngine._shared = object.__new__(CpuEngine)
