"""An engine as a tensor sees it: a place that holds data. `engine.py` adds running ops and programs."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from pullback.core.dtypes import Array
from pullback.core.spec import Spec

Data: TypeAlias = Any  # an engine's own storage for one tensor: a NumPy array, or a device buffer


class BackendKind(enum.Enum):
    """The kinds of engine. Every registered op says what it does on each."""

    CPU = "cpu"
    CUDA = "cuda"

    __hash__ = object.__hash__  # an enum's own is written in Python, and every new plan looks up a cell


class Memory(ABC):
    """The storage of one device, and the ways in and out of it."""

    kind: BackendKind
    name: str
    plans_cheaply = False  # whether any op of a new shape runs at once, with no kernel to make

    @abstractmethod
    def upload(self, array: Array) -> Data:
        """Storage with the values of a host array that nobody will write to."""

    @abstractmethod
    def download(self, data: Data, spec: Spec) -> Array:
        """The values on the host. Raises any failure that the device has recorded."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for queued work, and raise any failure that it recorded."""

    def poll(self) -> None:  # noqa: B027
        """Raise any failure that is recorded already. It waits only if there is one."""

    @abstractmethod
    def to_dlpack(self, data: Data, spec: Spec, **options: Any) -> Any:
        """A DLPack capsule; `options` are those of `__dlpack__`."""

    @abstractmethod
    def from_dlpack(self, source: Any, copy: bool | None) -> tuple[Data, Spec]:
        """Storage with the values of another library's array that lives on this device."""

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self.name)

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
