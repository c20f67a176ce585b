"""What the derivative of a solution needs where the field jumps: the time of the jump moves.

Steps shrink until the one that crosses is negligibly short. Before it come steps of length zero, whose
derivatives are not zero: they slide the point along the solution until its distance from the surface no
longer depends on anything. After it, another slides the time back. These are ordinary steps, so
differentiating the loop gives the jump's terms, in every mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.integrate.methods import Field
from pullback.integrate.switches import Switches

_SLIDES = 4  # each makes one more order of derivatives exact
_CROSSING, _RETURN = _SLIDES + 1, _SLIDES + 2  # the stages that follow them
_PARTS, _ZOOMS = 4, 6  # a step is searched down to 1/4096 of its length
_PERSISTENT = 4e-3  # of the field's unevenness over a step: a jump keeps more while zooming, and a kink less
_ROUNDINGS = 64
_AGREEMENT = 1e-3  # within which two surfaces move alike

Place = tuple[Tensor, Tensor]  # a time and a state


class Passage(NamedTuple):
    """How far the loop has come in passing a surface."""

    stage: Tensor  # 0 away from any, and then counting the steps
    switch: Tensor  # the surface's index
    pace: Tensor  # the time in which its level rises by 1
    missed: Tensor  # the time of the last jump that could not be followed, or NaN

    @classmethod
    def none(cls) -> Passage:
        return cls(pb.asarray(0), pb.asarray(0), pb.zeros(()), pb.asarray(math.nan))

    @property
    def stands(self) -> Tensor:
        """Whether the next step has length zero."""
        return (self.stage != 0) & (self.stage != _CROSSING)

    def slide(self, t: Tensor, levels: Tensor) -> Tensor:
        """That length."""
        moving = pb.where(self.stage == _RETURN, t, self.pace * pb.take(levels, self.switch, mode="clip"))
        moving = pb.where(self.stands & pb.isfinite(moving), moving, 0)
        return pb.subtract(pb.stop_gradient(moving), moving)

    def continued(self) -> Passage:
        return self._replace(stage=pb.where((self.stage == 0) | (self.stage == _RETURN), 0, self.stage + 1))


class Crossing(NamedTuple):
    """What a step met."""

    matters: Tensor  # whether it must be short, and have the slides before it
    fraction: Tensor  # of the step, that comes before the jump
    passage: Passage  # that begins the slides


def crossed(before: Tensor, after: Tensor) -> Tensor:
    """Which switches changed sides."""
    return abs(after - before) > 0


def find_jump(
    field: Field, switches: Callable[[Tensor, Tensor], Switches], start: Place, end: Place, floor: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether the field jumps by more than `floor` on the line between two places, and how far along it.

    Most switches are only kinks, as that of `where(y > 0, y, 0)` is. Zooming in on one tells which it is.
    """

    def at(fraction: Tensor) -> tuple[Tensor, Tensor]:
        def between(a: Tensor, b: Tensor) -> Tensor:
            return pb.where(fraction == 1, b, a + fraction.astype(a.real.dtype) * (b - a))

        place = [*map(between, start, end)]
        return field(*place).reshape(-1), switches(*place).sides

    def zoom(low: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        slopes, sides = pb.vmap(at)(low + width * pb.arange(_PARTS + 1.0))
        changes = pb.diff(slopes, axis=0)
        rounding = _ROUNDINGS * float(pb.finfo(slopes.dtype).eps) * pb.max(abs(slopes), axis=0)
        uneven = pb.fmax(abs(changes - pb.mean(changes, axis=0)) - rounding, 0)
        uneven = pb.where(pb.any(crossed(sides[:-1], sides[1:]), axis=1)[:, None], uneven / least, -1)
        return low + width * pb.argmax(pb.max(uneven, axis=1)), pb.max(uneven, axis=0)

    least = pb.maximum(floor.reshape(-1), float(pb.finfo(floor.dtype).tiny) ** 0.5)
    fraction, unevenness = pb.scan(zoom, pb.zeros(()), float(_PARTS) ** -pb.arange(1.0, _ZOOMS + 1))
    return pb.any(unevenness[-1] > 1 + _PERSISTENT * unevenness[0]), fraction


class Motion(NamedTuple):
    """Of the switches' levels, at the start of a step."""

    levels: Tensor
    rates: Tensor  # in time
    shifts: Tensor  # under each change of the inputs, along a first axis


def assess(
    jumps: Tensor, fraction: Tensor, which: Tensor, motion: Motion, t: Tensor, every: Tensor
) -> Crossing:
    """For a step from `t` in which the switches `which` changed sides.

    A surface that no change of the inputs moves matters only if `every` is true.
    """
    levels, rates, shifts = motion
    known = which & (rates != 0) & pb.isfinite(rates)
    switch = pb.argmax(known)
    delays = pb.where(known, shifts / rates, 0)
    spread = pb.where(known, abs(delays - pb.take(delays, switch[None], axis=1, mode="clip")), 0)
    apart = pb.any(pb.max(spread, axis=1) > _AGREEMENT * pb.max(abs(delays), axis=1))
    unknown = jumps & ~pb.any(known) & pb.any(which & (pb.isnan(levels) | (shifts != 0)))
    pace = pb.where(pb.any(known), 1 / pb.take(rates, switch, mode="clip"), 0)
    passage = Passage(pb.asarray(1), switch, pace, pb.where(apart | unknown, t, math.nan))
    return Crossing(unknown | pb.any(known & (every | (delays != 0))), fraction, passage)
