"""The factors of the last few matrices, which derivatives and repeated solves reuse."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F")

_KEPT, _KEPT_BYTES = 8, 1 << 28  # the newest stays whatever its size


class _Entry(NamedTuple):
    matrix: tuple[Array, ...]
    factors: Any
    nbytes: int


class Recent(Generic[F]):
    """`factor(*matrix)` gives the factors and their size in bytes. `discard` gets those that are dropped."""

    def __init__(self, factor: Callable[..., tuple[F, int]], discard: Callable[[F], object] = id) -> None:
        self._factor, self._discard = factor, discard
        self._entries: deque[_Entry] = deque()

    def factors(self, *matrix: Array) -> F:
        for known in reversed(self._entries.copy()):
            if all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(known.matrix, matrix)):
                return known.factors  # type: ignore[no-any-return]
        factors, nbytes = self._factor(*matrix)
        self._entries.append(
            _Entry(tuple(a.copy() for a in matrix), factors, nbytes + sum(a.nbytes for a in matrix))
        )
        while len(kept := self._entries.copy()) > _KEPT or (
            len(kept) > 1 and sum(known.nbytes for known in kept) > _KEPT_BYTES
        ):
            self._discard(self._entries.popleft().factors)
        return factors

    def clear(self) -> None:
        while self._entries:
            self._discard(self._entries.pop().factors)
