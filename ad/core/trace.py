"""What every running transform has: a level, and the ops that reach it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

from pullback.core.frames import user_line
from pullback.errors import TracerError

_levels = itertools.count(2)  # 0 computes, and 1 is the tape of `requires_grad`


class Trace:
    """One running transform. An op goes to the newest trace among its operands'."""

    closed = False

    def __init__(self) -> None:
        self.level = next(_levels)

    def process(self, op: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        """Apply an `Op` to tensors, by calling ops on values of older traces."""
        raise NotImplementedError

    def check_open(self) -> None:
        if self.closed:
            raise TracerError(
                f"{user_line()}: a traced tensor was used after its transform ended; return it from the "
                "transformed function (has_aux=True carries extra results) instead of storing it"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
