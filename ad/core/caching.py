"""Bounded caches, and keys that tell apart values which Python calls equal."""

import functools
import marshal
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pullback.core.locks import ForkSafeLock

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")

MAX_CACHED_BYTES = 64 << 20  # for one cache: many small programs' constants, and little beside one large one

_all_ints = frozenset([int]).issuperset
_all_plain = frozenset([int, bool, float, str]).issuperset


class BoundedCache(dict[K, V]):
    """A dict that drops its oldest entries when it has too many, or they hold too many bytes.

    The newest entry always stays, whatever its size. Reads cost what a dict's do.
    """

    def __init__(self, capacity: int, max_bytes: int = MAX_CACHED_BYTES) -> None:
        super().__init__()
        self.capacity, self.max_bytes = capacity, max_bytes
        self.nbytes = 0
        self._sizes: dict[K, int] = {}  # of the entries that hold any bytes
        self._lock = ForkSafeLock()

    def put(self, key: K, value: V, nbytes: int = 0) -> V:
        """Keep `value`. `nbytes` is the size of the arrays that it and `key` keep alive."""
        if not (nbytes or self._sizes) and len(self) < self.capacity:
            self[key] = value
            return value
        with self._lock:
            self._drop(key)
            if len(self) >= self.capacity:  # many at once, since finding a dict's first entry can be slow
                for old in list(self)[: len(self) - self.capacity + 1 + self.capacity // 16]:
                    self._drop(old)
            if nbytes:
                while self._sizes and self.nbytes + nbytes > self.max_bytes:
                    self._drop(next(iter(self._sizes)))
                self._sizes[key] = nbytes
                self.nbytes += nbytes
            self[key] = value
        return value

    def _drop(self, key: K) -> None:
        self.pop(key, None)
        self.nbytes -= self._sizes.pop(key, 0)

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._sizes.clear()
            self.nbytes = 0


def held_bytes(value: object) -> int:
    """The `nbytes` of a tensor, an array or a program, or of all of those in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return 0 if _all_plain(map(type, value)) else sum(map(held_bytes, value))
    nbytes = getattr(value, "nbytes", 0)
    return nbytes if type(nbytes) is int else 0


def memoize(capacity: int) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """Like `functools.lru_cache`, for functions of programs: also bounded in the bytes that those hold."""

    def decorate(function: Callable[P, V]) -> Callable[P, V]:
        cache: BoundedCache[Hashable, V] = BoundedCache(capacity)

        @functools.wraps(function)
        def cached(*args: P.args, **kwargs: P.kwargs) -> V:
            key = (args, *kwargs.items())
            try:
                return cache[key]
            except KeyError:
                pass
            value = function(*args, **kwargs)
            return cache.put(key, value, max(held_bytes(key), held_bytes(value)))  # they share constants

        return cached

    return decorate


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


_plain_params: BoundedCache[bytes, None] = BoundedCache(8192)


def params_key(params: dict[str, object]) -> Hashable:
    """As `exact_key`. For numbers, strings and tuples of them, `marshal` makes one many times faster."""
    try:
        key = marshal.dumps(params, 2)  # later versions also record which objects are shared
        if key not in _plain_params:
            hash(tuple(params.values()))
            if marshal.loads(key) != params:  # it writes a NumPy scalar as bare bytes
                return exact_key(params)
            _plain_params.put(key, None)
    except (ValueError, TypeError):
        return exact_key(params)
    return key
