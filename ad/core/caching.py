"""Bounded caches, and keys that tell apart values which Python calls equal."""

import threading
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np

K = TypeVar("K")
V = TypeVar("V")

_all_ints = frozenset([int]).issuperset


class BoundedCache(dict[K, V]):
    """A dict that drops its oldest entry when full. Reads cost what a dict's do."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = threading.RLock()

    def put(self, key: K, value: V) -> V:
        with self._lock:
            if len(self) >= self.capacity and key not in self:
                self.pop(next(iter(self)), None)
            self[key] = value
        return value


def exact_key(value: Any) -> Hashable:
    """A key under which `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`, at any depth."""
    kind: Any = type(value)
    if kind is int:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is str or (kind is tuple and _all_ints(map(type, value))):
        return kind, value
    if kind is dict:
        return kind, *value, *map(exact_key, value.values())
    if isinstance(value, tuple):
        return kind, *map(exact_key, value)
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if kind is frozenset:
        return kind, frozenset(map(exact_key, value))
    if hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.eq and kind.__hash__:
        fields = (name for name, field in kind.__dataclass_fields__.items() if field.compare)
        return kind, *(exact_key(getattr(value, name)) for name in fields)
    return kind, value
