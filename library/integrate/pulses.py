"""The pulses in a field's dependence on time, which a long step could pass over without seeing them.

A formula places a pulse by `t - centre`, or between two edges. So the zeros of the field's linear functions
of time, and the points between those, are candidates. One is a pulse if some value that depends on time alone
has a peak there, and one level on both sides. That takes a few dozen values, however narrow the pulse is.
Behind a sawtooth or a wave, the candidates of one period stand for those of all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.integrate.drives import Cycle, Drive, RepeatingDrive

_RATIO, _RUNGS = 4.0, 16  # of the distances from a candidate, which go from 1e-9 of its reach to all of it
_LEVEL = 0.1  # of a peak's height, within which a value has fallen off
_AHEAD, _BEHIND = 0.5, 2.0  # of its distance from a pulse, that a step may cover
# Of a period: a candidate's reach, and the longest step, whose stages meet a pulse too wide to be found.
_SHARE = 0.25


class Pulses(NamedTuple):
    centres: Tensor
    widths: Tensor  # infinite for a candidate that is no pulse
    periods: Tensor | None  # infinite for one that does not repeat

    def longest_step(self, t: Tensor, direction: Tensor) -> Tensor:
        gaps = direction * (self.centres - t)
        if self.periods is not None:
            gaps = _nearest_to_zero(gaps, self.periods)
        steps = pb.maximum(self.widths, pb.maximum(_AHEAD * gaps, -_BEHIND * gaps))
        return pb.min(steps if self.periods is None else pb.minimum(steps, _SHARE * self.periods))


def _nearest_to_zero(x: Tensor, periods: Tensor) -> Tensor:
    return x - pb.where(periods < math.inf, periods, 0) * pb.round(x / periods)


def _joined(values: Sequence[Tensor]) -> Tensor:
    return pb.concat([x.real.astype(pb.float64).reshape(-1) for x in values])


def _width(shape: Tensor, rungs: Tensor) -> Tensor:
    """For values at a candidate, and at each rung on either side: along a first axis, in that order."""
    drops = (shape[0] - shape[1:]).reshape(2, _RUNGS, -1)
    height = drops[0, -1]
    fallen = abs(drops - height) < _LEVEL * abs(height)
    inside = pb.max(pb.where(fallen, 0, rungs[:, None]), axis=(0, 1))  # the last rung within the pulse
    return pb.min(pb.where((inside > 0) & (inside < rungs[-2]), inside, math.inf))


def _zeros(before: Sequence[Tensor], after: Sequence[Tensor], t0: Tensor, t1: Tensor) -> Tensor:
    """Of the lines that have these values at the two times."""
    first, last = _joined(before), _joined(after)
    return t0 + (t1 - t0) * (first / (first - last))


def _with_midpoints(zeros: Tensor) -> Tensor:
    return pb.concat([zeros, (zeros[1:] + zeros[:-1]) / 2])


def _repeating(
    before: Sequence[Cycle], after: Sequence[Cycle], t0: Tensor, t1: Tensor
) -> tuple[Tensor, Tensor]:
    """The candidates in the middle of the span, and their periods."""
    first, last = ([line for cycle in side for line in cycle.lines] for side in (before, after))
    zeros = _zeros(first, last, t0, t1)
    counts = [
        pb.broadcast_to(b.count - a.count, line.shape) for a, b in zip(before, after) for line in a.lines
    ]
    periods = abs((t1 - t0) / _joined(counts))
    real = pb.isfinite(zeros) & (periods > 0)
    zeros, periods = pb.where(real, zeros, t0), pb.where(real, periods, math.inf)
    order = pb.argsort(zeros)
    order = order[pb.argsort(periods[order])]  # neighbours have one period
    centres, periods, middle = _with_midpoints(zeros[order]), periods[order], (t0 + t1) / 2
    periods = pb.concat([periods, pb.where(periods[1:] == periods[:-1], periods[1:], math.inf)])
    return middle + _nearest_to_zero(centres - middle, periods), periods


def find_pulses(program: pb.Program, consts: Sequence[Tensor], t0: Tensor, t1: Tensor) -> Pulses | None:
    """For the field `program(*consts, t, y)`. None if its ops cannot make any."""
    drive = functools.partial(Drive, program, consts)
    first = drive(t0)
    if not first.shapes:
        return None
    low, high = pb.minimum(t0, t1), pb.maximum(t0, t1)
    zeros = _zeros(first.lines, drive(t1).lines, t0, t1)
    centres = _with_midpoints(pb.sort(pb.where((zeros > low) & (zeros < high), zeros, low)))
    reaches, periods = pb.broadcast_to(high - low, centres.shape), None
    if cycles := RepeatingDrive(program, consts, t0).cycles:
        more, periods = _repeating(cycles, RepeatingDrive(program, consts, t1).cycles, t0, t1)
        periods = pb.concat([pb.full(centres.shape, math.inf), periods])
        centres, reaches = pb.concat([centres, more]), pb.minimum(high - low, _SHARE * periods)

    def width(centre: Tensor, reach: Tensor) -> Tensor:
        rungs = reach * _RATIO ** pb.arange(1.0 - _RUNGS, 1)
        times = pb.clip(centre + pb.concat([pb.zeros(1), -rungs, rungs]), low, high)
        return _width(pb.vmap(lambda t: _joined(drive(t).shapes))(times), rungs)

    return Pulses(centres, pb.vmap(width)(centres, reaches), periods)
