"""The pulses in a field's dependence on time, which a long step could pass over without seeing them.

A formula places a pulse by `t - centre`, or between two edges. So the zeros of the field's linear functions
of time, and the points between those, are candidates. One is a pulse if some value that depends on time alone
has a peak there, and one level on both sides. That takes a few dozen values, however narrow the pulse is.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Equation, HigherOrderPrimitive, is_inexact, ops

_MAX_SIZE = 64  # elements of a value that is looked at; more pulses than this leave no long gaps
_RATIO, _RUNGS = 4.0, 16  # of the distances from a candidate, which go from 1e-9 of the span to all of it
_LEVEL = 0.1  # of a peak's height, within which a value has fallen off
_AHEAD, _BEHIND = 0.5, 2.0  # of its distance from a pulse, that a step may cover

_BOUNDS = ops.maximum, ops.minimum
_THRESHOLDS = ops.less, ops.less_equal, *_BOUNDS
_WAVES = ops.sin, ops.cos, ops.square, ops.multiply  # they make no pulse by themselves


class _Kind(enum.IntEnum):
    """How a value depends on time. One that depends on the state is None."""

    CONSTANT = 0
    LINEAR = 1
    WAVE = 2
    OTHER = 3


class _Value(NamedTuple):
    tensor: Tensor
    kind: _Kind
    unbounded: _Value | None = None  # the linear value that this is, up to a bound


class Pulses(NamedTuple):
    centres: Tensor
    widths: Tensor  # infinite for a candidate that is no pulse

    def longest_step(self, t: Tensor, direction: Tensor) -> Tensor:
        gaps = direction * (self.centres - t)
        return pb.min(pb.maximum(self.widths, pb.maximum(_AHEAD * gaps, -_BEHIND * gaps)))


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


class _Drive:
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
        operands, kinds = [x.tensor for x in known], [x.kind for x in known]
        results, kind = op.unpack(op(*operands, **params)), _kind(equation, kinds)
        if kind is _Kind.OTHER:
            self.shapes += [y for y in results if 0 < y.size <= _MAX_SIZE]
        lines = _lines(equation, [x.unbounded or x for x in known], results[0])
        self.lines += [line for line in lines if line.size <= _MAX_SIZE]
        is_bounded = op in _BOUNDS and sorted(kinds) == [_Kind.CONSTANT, _Kind.LINEAR]
        unbounded = known[kinds.index(_Kind.LINEAR)] if is_bounded else None
        return [_Value(y, kind, unbounded) for y in results]


def _joined(values: Sequence[Tensor]) -> Tensor:
    return pb.concat([x.real.astype(pb.float64).reshape(-1) for x in values])


def _width(shape: Tensor, rungs: Tensor) -> Tensor:
    """For values at a candidate, and at each rung on either side: along a first axis, in that order."""
    drops = (shape[0] - shape[1:]).reshape(2, _RUNGS, -1)
    height = drops[0, -1]
    fallen = abs(drops - height) < _LEVEL * abs(height)
    inside = pb.max(pb.where(fallen, 0, rungs[:, None]), axis=(0, 1))  # the last rung within the pulse
    return pb.min(pb.where((inside > 0) & (inside < rungs[-2]), inside, math.inf))


def find_pulses(program: pb.Program, consts: Sequence[Tensor], t0: Tensor, t1: Tensor) -> Pulses | None:
    """For the field `program(*consts, t, y)`. None if its ops cannot make any."""
    drive = functools.partial(_Drive, program, consts)
    first = drive(t0)
    if not first.shapes:
        return None
    low, high = pb.minimum(t0, t1), pb.maximum(t0, t1)
    before, after = _joined(first.lines), _joined(drive(t1).lines)
    zeros = t0 + (t1 - t0) * (before / (before - after))
    zeros = pb.sort(pb.where((zeros > low) & (zeros < high), zeros, low))
    centres = pb.concat([zeros, (zeros[1:] + zeros[:-1]) / 2])
    rungs = (high - low) * _RATIO ** pb.arange(1.0 - _RUNGS, 1)

    def width(centre: Tensor) -> Tensor:
        times = pb.clip(centre + pb.concat([pb.zeros(1), -rungs, rungs]), low, high)
        return _width(pb.vmap(lambda t: _joined(drive(t).shapes))(times), rungs)

    return Pulses(centres, pb.vmap(width)(centres))
