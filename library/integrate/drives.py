"""What a field computes from time alone, read from its ops."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Equation, HigherOrderPrimitive, is_complex, is_inexact, ops

_MAX_SIZE = 64  # elements of a value that is looked at; more pulses than this leave no long gaps

_BOUNDS = ops.maximum, ops.minimum
_THRESHOLDS = ops.less, ops.less_equal, *_BOUNDS
_SINUSOIDS = ops.sin, ops.cos
_WAVES = *_SINUSOIDS, ops.square, ops.multiply  # they make no pulse by themselves
_SAWTEETH = ops.remainder, ops.fmod
_STAIRS = ops.floor, ops.ceil, ops.trunc, ops.rint, ops.floor_divide


class _Kind(enum.IntEnum):
    """How a value depends on time. One that depends on the state is None."""

    CONSTANT = 0
    LINEAR = 1
    WAVE = 2
    OTHER = 3


@dataclasses.dataclass
class Cycle:
    """A sawtooth or a wave. Its `lines` have their zeros in the period in which `count` goes from 0 to 1."""

    count: Tensor
    lines: list[Tensor]
    shaped: bool = False  # whether any op could make pulses of it


class _Value(NamedTuple):
    tensor: Tensor
    kind: _Kind
    unbounded: _Value | None = None  # the linear value that this is, up to a bound
    cycle: Cycle | None = None  # that it was made from


def _kind(equation: Equation, kinds: Sequence[_Kind]) -> _Kind:
    moving = {i for i, kind in enumerate(kinds) if kind}
    if not moving:
        return _Kind.CONSTANT
    linear = ({arg} if isinstance(arg, int) else arg for arg in equation.op.transpose_rules)
    if is_inexact(equation.outputs[0].spec.dtype) and any(all(i in args for i in moving) for args in linear):
        return max(kinds)
    return max(*kinds, _Kind.WAVE) if equation.op in _WAVES else _Kind.OTHER


def _lines(equation: Equation, operands: Sequence[_Value], result: Tensor) -> list[Tensor]:
    """Linear functions of time whose zeros the op makes special. A product or a view adds none."""
    op, kinds, xs = equation.op, [x.kind for x in operands], [x.tensor for x in operands]
    if max(kinds, default=None) is not _Kind.LINEAR:
        return []
    if op in _THRESHOLDS:
        return [xs[0] - xs[1]]
    if op is ops.searchsorted and xs[0].size * xs[1].size <= _MAX_SIZE:
        return [xs[0].reshape(-1, 1) - xs[1].reshape(-1)]
    is_sum = len(xs) > 1 and 0 not in op.transpose_rules and _kind(equation, kinds) is _Kind.LINEAR
    return [result] if is_sum else []


class Drive:
    """What a field computes from time alone: `lines` that may place a pulse, and `shapes` it may have."""

    def __init__(self, program: pb.Program, consts: Sequence[Tensor], t: Tensor) -> None:
        self.lines, self.shapes = [t], list[Tensor]()
        self.run(program, [*(_Value(x, _Kind.CONSTANT) for x in consts), _Value(t, _Kind.LINEAR), None])

    def run(self, program: pb.Program, inputs: Sequence[_Value | Tensor | None]) -> Sequence[_Value | None]:
        return program.evaluate(*inputs, apply=self.apply)  # type: ignore[arg-type,return-value]

    def apply(self, equation: Equation, given: Sequence[_Value | Tensor | None]) -> Sequence[_Value | None]:
        op, params = equation.op, equation.params
        if isinstance(op, HigherOrderPrimitive) and (op.transparent or op is ops.checkpoint):
            return self.run(op.programs(params)[0], given)
        known = [_Value(x, _Kind.CONSTANT) if isinstance(x, Tensor) else x for x in given if x is not None]
        if len(known) < len(given) or op.has_effects(params):
            return [None] * len(equation.outputs)
        return self.compute(equation, known)

    def compute(self, equation: Equation, known: Sequence[_Value]) -> Sequence[_Value | None]:
        op, params = equation.op, equation.params
        operands, kinds = [x.tensor for x in known], [x.kind for x in known]
        results, kind = op.unpack(op(*operands, **params)), _kind(equation, kinds)
        if kind is _Kind.OTHER:
            self.shapes += [y for y in results if 0 < y.size <= _MAX_SIZE]
        lines = _lines(equation, [x.unbounded or x for x in known], results[0])
        self.lines += [line for line in lines if line.size <= _MAX_SIZE]
        is_bounded = op in _BOUNDS and sorted(kinds) == [_Kind.CONSTANT, _Kind.LINEAR]
        unbounded = known[kinds.index(_Kind.LINEAR)] if is_bounded else None
        return [_Value(y, kind, unbounded) for y in results]


class RepeatingDrive(Drive):
    """Finds the `cycles`. It reads a sawtooth as if the first tooth went on, which keeps it linear."""

    def __init__(self, program: pb.Program, consts: Sequence[Tensor], t: Tensor) -> None:
        self._cycles: list[Cycle] = []
        super().__init__(program, consts, t)
        self.cycles = [cycle for cycle in self._cycles if cycle.shaped]

    def compute(self, equation: Equation, known: Sequence[_Value]) -> Sequence[_Value | None]:
        op, cycle = equation.op, next((x.cycle for x in known if x.cycle), None)
        if cycle is None:
            return (
                [self.opened(equation, known)]
                if _repeats(equation, known)
                else super().compute(equation, known)
            )
        bends = _kind(equation, [_Kind.LINEAR if x.cycle else _Kind.CONSTANT for x in known]) is _Kind.OTHER
        cycle.shaped |= bends and any(x.cycle and x.kind for x in known)
        results: Sequence[_Value | None] = [None] * len(equation.outputs)
        if not bends or op in (*_THRESHOLDS, ops.searchsorted):  # another op may refuse what no tooth reaches
            before = len(self.lines)
            results = super().compute(equation, known)
            cycle.lines += [line for line in self.lines[before:] if _spreads_to(cycle.count, line)]
        return [y._replace(cycle=cycle) if y and (y.unbounded or not bends) else None for y in results]

    def opened(self, equation: Equation, known: Sequence[_Value]) -> _Value:
        op, (x, *divisor) = equation.op, (value.tensor for value in known)
        count = x / (2 * math.pi if op in _SINUSOIDS else divisor[0] if divisor else 1)
        marks = (0, 0.25, 0.5, 0.75) if op in _SINUSOIDS else (0, 1)
        self._cycles.append(cycle := Cycle(count, [count - mark for mark in marks]))
        if op in _STAIRS:
            return _Value(pb.zeros_like(count), _Kind.CONSTANT, cycle=cycle)
        return _Value(pb.broadcast_to(x, count.shape), _Kind.LINEAR if divisor else _Kind.WAVE, cycle=cycle)


def _repeats(equation: Equation, known: Sequence[_Value]) -> bool:
    """Whether the op makes a wave, a sawtooth or stairs of a linear function of time."""
    result, kinds = equation.outputs[0].spec, [x.kind for x in known]
    return (
        equation.op in (*_SINUSOIDS, *_SAWTEETH, *_STAIRS)
        and kinds in ([_Kind.LINEAR], [_Kind.LINEAR, _Kind.CONSTANT])
        and not is_complex(result.dtype)
        and 0 < result.size <= _MAX_SIZE
    )


def _spreads_to(x: Tensor, y: Tensor) -> bool:
    return x.ndim <= y.ndim and all(m in (1, n) for m, n in zip(x.shape[::-1], y.shape[::-1]))
