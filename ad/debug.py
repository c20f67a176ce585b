"""Finding the op that makes a NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pullback.arrays as xp
from pullback.core.eager import EAGER
from pullback.core.failure import user_line
from pullback.core.primitive import AnyOp, Params
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor, Trace
from pullback.errors import NanError


def _has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(x.dtype.kind in "fc" and bool(xp.any(xp.isnan(x))) for x in tensors)


class _Checking(Trace):
    """Stands in for the eager trace. `origin` says whose derivative is running, if any."""

    def __init__(self, origin: str = "") -> None:
        self.level, self.origin = 0, origin

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        with setting("trace", EAGER):
            result = op(*operands, **params)
            if _has_nan(op.unpack(result)) and not _has_nan(operands):
                given = ", ".join(str(x.spec) for x in operands)
                where = f"{self.origin} made a NaN, in" if self.origin else f"{user_line()}: a NaN came from"
                raise NanError(f"{where} {op.name}({given}), whose operands hold none")
        return result


def _attributed(op: AnyOp, pull: Callable[..., Any]) -> Callable[..., Any]:
    """An op's pullback, made to blame the line that is now running the op."""
    trace = _Checking(f"{user_line()}: the derivative of {op.name}")

    def checked(*args: Any) -> Any:
        with setting("trace", trace if isinstance(state.trace, _Checking) else state.trace):
            return pull(*args)

    return checked


@contextmanager
def debug_nans() -> Iterator[None]:
    """Inside the block, the first op that makes a NaN, forward or backward, raises `NanError`.

    The error names the op and the user's line. Every op waits for its result, and `jit` does nothing.
    """
    with (
        setting("trace", _Checking() if state.trace is EAGER else state.trace),
        setting("debug", _attributed),
    ):
        yield
