"""From a `device=` argument to an engine. Every `Memory` is an `Engine`, and here it is known as one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from pullback.core.engine import BackendKind, Engine
from pullback.core.memory import Memory
from pullback.core.registry import registry
from pullback.core.state import following as following, setting, state
from pullback.core.tensor import Tensor
from pullback.errors import DeviceError

Device: TypeAlias = str | Memory

_used: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


def resolve(device: Device | None = None) -> Engine:
    """The engine that `device` names; for None, the one where new tensors now go."""
    if device is None:
        return state.engine or registry.open(BackendKind.CPU, 0)  # type: ignore[return-value]
    if not isinstance(device, Engine):
        kind, colon, index = str(device).partition(":")
        numbered = kind != BackendKind.CPU.value and index.isdecimal()
        if kind not in [known.value for known in BackendKind] or (colon and not numbered):
            raise DeviceError(f"unknown device {device!r}; use 'cpu', 'cuda', 'cuda:N' or an engine")
        device = registry.open(BackendKind(kind), int(index or 0))
    _used[id(device)] = device
    return device


def common_engine(name: str, tensors: Iterable[Tensor]) -> Engine | None:
    """The one engine that holds `tensors`, or None if none of them is placed."""
    found = None
    for tensor in tensors:
        engine = tensor.engine
        if engine is not found and engine is not None:
            if found is not None:
                where = f"{found} and {engine}" if found.name != engine.name else f"two engines of {found}"
                raise DeviceError(
                    f"{name}: operands are on {where} (a NumPy array counts as cpu); move one with "
                    "x.to_device(device) or pb.asarray(x, device=device)"
                )
            found = engine
    return found  # type: ignore[return-value]


@contextmanager
def default_device(device: Device) -> Iterator[Engine]:
    """Create tensors on `device` inside the block, unless they name another."""
    engine = resolve(device)
    with setting("engine", engine):
        yield engine


def synchronize(device: Device | None = None) -> None:
    """Wait for `device`, or for every device in use, and raise any failure recorded there."""
    for reference in _used.valuerefs() if device is None else [weakref.ref(resolve(device))]:
        if (engine := reference()) is not None:
            engine.synchronize()
