"""Failures that depend on values, such as a singular matrix, and the choice of how they surface."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np

from pullback.core.frames import user_frame, user_line as user_line
from pullback.core.state import setting, state
from pullback.errors import ArgumentError


class Failure(NamedTuple):
    """An error or a warning that a `guard` may report.

    In `message`, `{detail}` stands for the integer that the guard recorded, and `{index}` for that
    integer read as a flat index into `shape`.
    """

    category: type[Exception]
    message: str
    shape: tuple[int, ...] = ()

    @property
    def is_warning(self) -> bool:
        return issubclass(self.category, Warning)

    def report(self, detail: int) -> None:
        """Raise the error, or emit the warning."""
        text = self.message.replace("{detail}", str(detail))
        if "{index}" in text:
            index = tuple(map(int, np.unravel_index(detail, self.shape))) if self.shape else ()
            text = text.replace("{index}", str(index))
        if not issubclass(self.category, Warning):
            raise self.category(text)
        if state.heard is None:
            warnings.warn(text, self.category, stacklevel=user_frame()[1])
        else:
            state.heard.append(Failure(self.category, text))


@contextmanager
def on_error(mode: Literal["raise", "immediate", "nan"]) -> Iterator[None]:
    """Choose what a singular solve, a failed factorization or a bad index does inside the block.

    `"raise"`, the default, raises at the op on the CPU and at the next read on CUDA.
    `"immediate"` makes CUDA wait for each op and raise there. `"nan"` gives NaN and no error.
    """
    if mode not in ("raise", "immediate", "nan"):
        raise ArgumentError(f"on_error: mode must be 'raise', 'immediate' or 'nan'; got {mode!r}")
    with setting("on_error", mode):
        yield
