"""The last ops that a derivative has seen, kept where a second one may follow: see `curvature.py`."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pullback.core.primitive import AnyOp, Params
from pullback.core.staging import is_staging
from pullback.core.tensor import Tensor, Trace

# The ops whose results stay alive, without their derivatives.
_LEAST_STEPS, _MOST_STEPS, _MOST_BYTES = 16, 256, 1 << 26

_numbers = itertools.count()


class Step:
    """One op. Its operands are results of other steps, or tensors; they are None once it is forgotten."""

    __slots__ = ("number", "op", "operands", "params", "values")

    def __init__(
        self, op: AnyOp, operands: Sequence[Result | Tensor], params: Params, values: Sequence[Tensor]
    ) -> None:
        self.number, self.op, self.params, self.values = next(_numbers), op, params, values
        self.operands: Sequence[Result | Tensor] | None = operands

    @property
    def nbytes(self) -> int:
        return sum(y.nbytes for y in self.values)


class Result(NamedTuple):
    step: Step
    position: int


def made(x: Tensor, trace: Trace) -> Result | Tensor:
    """How `trace` saw `x` made, or `x` if that is one of its arguments, or none of its tracers."""
    return vars(x).get("made", x) if x._trace is trace else x


def _value(x: Tensor) -> Tensor:
    while (primal := getattr(x, "primal", None)) is not None:
        x = primal
    return x


class History:
    def __init__(self) -> None:
        self._steps, self._nbytes = deque[Step](), 0

    def add(
        self, trace: Trace, op: AnyOp, operands: Sequence[Tensor], params: Params, results: Sequence[Tensor]
    ) -> None:
        step = None
        for position, y in enumerate(results):
            if y._trace is not trace or y.derivative_order < 2:
                continue
            if "made" not in vars(y) and not any(y is x for x in operands):  # it may be a decomposition's
                step = step or Step(op, [made(x, trace) for x in operands], params, [*map(_value, results)])
                vars(y)["made"] = Result(step, position)
        if step and not is_staging():  # staged values take no room
            self._keep(step)

    def _keep(self, step: Step) -> None:
        steps = self._steps
        steps.append(step)
        self._nbytes += step.nbytes
        while len(steps) > _MOST_STEPS or (self._nbytes > _MOST_BYTES and len(steps) > _LEAST_STEPS):
            oldest = steps.popleft()
            oldest.operands, self._nbytes = None, self._nbytes - oldest.nbytes

    def clear(self) -> None:
        self._steps.clear()
