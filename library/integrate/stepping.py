"""The adaptive loop. Step sizes are chosen from values, and derivatives hold them still.

Steps that suit the solution need not suit its derivatives: at an equilibrium they grow without limit. So when
derivatives are wanted, the loop carries the solution's responses to some changes of its inputs, and controls
their errors too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import pullback as pb
from pullback import Tensor
from pullback.extend import guard_iteration, merge, partition
from pullback.integrate.jumps import Crossing, Motion, Passage, assess, crossed, find_jump
from pullback.integrate.methods import METHODS, Field
from pullback.integrate.pulses import find_pulses
from pullback.integrate.switches import Switches, switches

Tensors = Sequence[Tensor]
T = TypeVar("T")

_SAFETY, _LEAST_FACTOR, _GREATEST_FACTOR = 0.9, 0.2, 10
_LEAST_STEP = 10 * 2.0**-52  # relative to the time
# A response has no absolute tolerance of its own, since its units are unknown.
_RESPONSE_FLOOR = 0.1  # of its greatest entry so far: smaller ones are controlled absolutely
_RESPONSE_ONSET = 1e-6  # of atol: a smaller response, as to the far tail of a pulse, is not followed
_RESPONSE_STEP = 1e-7  # of the span: it forces no step below this, as it would where the field jumps
_RESPONSE_TOL = 1e-6  # up to this, atol stands in for a smaller rtol
_LEAST_JUMP = 1e-4  # of the tolerance: a jump that would move the state by less over the whole span is none
_APPROACH, _LEAST_APPROACH = 0.9, 0.01  # of the way to a jump, whose place is an estimate; of the last step
_LEAST_CROSSING = 100 * _LEAST_STEP
_MISSED_JUMP = (
    "the derivative of solve_ivp may be wrong, since fun is not smooth at t = {residual}, and that time "
    "cannot be followed: several thresholds that move differently are crossed at once, or one is hidden in a "
    "while_loop or a sort. Part the thresholds, or smooth fun"
)


class Problem(NamedTuple):
    """The operands before the field's constants. Times are doubles. A `first_step` of 0 is to be chosen."""

    y0: Tensor
    t0: Tensor
    t1: Tensor
    t_eval: Tensor  # if it is empty, the result is that at `t1`
    rtol: Tensor
    atol: Tensor
    first_step: Tensor
    max_step: Tensor


OWN = len(Problem._fields)  # operands


class Settings(NamedTuple):
    method: str
    max_steps: int


class Changes(NamedTuple):
    """Tangents of the `active` operands, several along a first axis."""

    active: Sequence[bool]
    tangents: list[Tensor]
    timed: bool  # whether any time is differentiated: then even a jump at a fixed time must be found
    again: Tensor  # whether the derivative is itself differentiated: then a kink is a jump too


class Solution(NamedTuple):
    ys: Tensor  # along a first axis
    steps: Tensor  # that were tried; negative after a failure
    responses: Tensor | None  # to each of the changes, along a second axis


class _Piece(NamedTuple):
    """The interpolant of the last step."""

    t: Tensor
    h: Tensor
    y: Tensor
    powers: tuple[Tensor, ...]


class _Point(NamedTuple):
    t: Tensor
    y: Tensor
    slope: Tensor
    piece: _Piece | None


class _State(NamedTuple):
    point: _Point
    responses: _Point | None
    peaks: Tensor | None  # the greatest entry that each response has had
    size: Tensor  # of the next step
    attempts: Tensor
    started: Tensor  # whether a step has been accepted
    rejected: Tensor  # whether the last was not
    undefined: Tensor  # whether that was for NaN or infinity
    passage: Passage | None


def _mean_square(x: Tensor, scale: Tensor) -> Tensor:
    ratio = pb.where(x == 0, 0, abs(x) / scale)
    return (pb.sum(ratio * ratio) * (1 / max(x.size, 1))).astype(pb.float64)


def _rms(x: Tensor, scale: Tensor) -> Tensor:
    return pb.sqrt(_mean_square(x, scale))


def _worst(errors: Tensors, scale: Tensor) -> Tensor:
    """The greatest mean square."""
    return functools.reduce(pb.maximum, (_mean_square(error, scale) for error in errors))


def _chosen(condition: Tensor, new: T, old: T) -> T:
    return pb.tree.map(lambda a, b: pb.where(condition, a, b), new, old)  # type: ignore[no-any-return]


def _largest(x: Tensor) -> Tensor:
    return pb.max(abs(x), initial=0)


def _first_size(field: Field, p: Problem, slope: Tensor, order: int, direction: Tensor) -> Tensor:
    """From the sizes of the solution and of its first two derivatives (Hairer, Nørsett and Wanner, II.4)."""
    scale, span = p.atol + p.rtol * abs(p.y0), abs(p.t1 - p.t0)
    size, rate = _rms(p.y0, scale), _rms(slope, scale)
    trial = pb.minimum(
        pb.where(pb.minimum(size, rate) < 1e-5, 1e-6 * pb.minimum(span, 1), 0.01 * size / rate), span
    )
    moved = field(p.t0 + direction * trial, p.y0 + (direction * trial).astype(scale.dtype) * slope)
    fastest = pb.fmax(rate, _rms(moved - slope, scale) / trial)
    guess = pb.where(fastest <= 1e-15, pb.maximum(1e-6, 1e-3 * trial), (0.01 / fastest) ** (1 / order))
    guess = pb.minimum(100 * trial, guess)
    return pb.where(p.first_step > 0, p.first_step, pb.where(guess > 0, guess, 1e-6 * span))


def _interpolated(point: _Point, t: Tensor) -> Tensor:
    piece = point.piece
    assert piece
    empty = piece.h == 0
    fraction = ((t - piece.t) / pb.where(empty, 1, piece.h)).astype(abs(piece.y).dtype)
    change = functools.reduce(lambda higher, power: power + fraction * higher, piece.powers[::-1])
    return piece.y + fraction * pb.where(empty, point.slope, change)


class _Integrator:
    """`program(*consts, t, y)` is the field. What is `fixed` has no derivatives, and steers the steps."""

    def __init__(
        self, program: pb.Program, settings: Settings, operands: Tensors, changes: Changes | None
    ) -> None:
        self.program, self.operands, self.changes = program, list(operands), changes
        self.method, self.max_steps = METHODS[settings.method], settings.max_steps
        self.fixed_operands = pb.stop_gradient(self.operands)
        self.fixed, self.fixed_field = self.unpacked(self.fixed_operands)
        self.direction = pb.where(self.fixed.t1 < self.fixed.t0, -1.0, 1.0)
        self.span = abs(self.fixed.t1 - self.fixed.t0)
        self.end = self.fixed.t_eval[-1] if self.fixed.t_eval.size else self.fixed.t1
        self.pulses = find_pulses(program, self.fixed_operands[OWN:], self.fixed.t0, self.end)
        self.switching = self.staged_switches(changes.again) if changes else None
        self.time_responds = bool(self.switching or (changes and any(changes.active[1:3])))

    def staged_switches(self, kinks: Tensor) -> pb.Program | None:
        inputs = *self.operands[OWN:], self.fixed.t0, self.fixed.y0
        program = pb.make_program(functools.partial(switches, self.program), kinks, *inputs).pruned()
        return program if program.output_specs[0].size and self.fixed.y0.size else None

    def switches(self, operands: Tensors, t: Tensor, y: Tensor) -> Switches:
        assert self.switching and self.changes
        return Switches(*self.switching.evaluate(self.changes.again, *operands[OWN:], t, y))

    def unpacked(self, operands: Tensors) -> tuple[Problem, Field]:
        return Problem(*operands[:OWN]), lambda t, y: self.program.evaluate(*operands[OWN:], t, y)[0]

    def applied(
        self, f: Callable[[Tensors, Any], Any], point: Any, responses: Any, operands: Tensors = ()
    ) -> tuple[Any, Any]:
        """`f(operands, point)`, and its response to each of the changes."""
        if not self.changes:
            return f(self.operands, point), None
        active, tangents = self.changes[:2]
        moving, still = partition(operands or self.operands, active)

        def pushed(*directions: Any) -> Any:
            return pb.jvp(lambda xs, at: f(merge(xs, active, still), at), (moving, point), directions)

        return pb.vmap(pushed, out_axes=(None, 0))(tangents, responses)  # type: ignore[no-any-return]

    def start(self) -> _State:
        def first(operands: Tensors, _: None) -> _Point:
            p, field = self.unpacked(operands)
            piece = _Piece(p.t0, pb.zeros_like(p.t0), p.y0, (pb.zeros_like(p.y0),) * self.method.degree)
            return _Point(p.t0, p.y0, field(p.t0, p.y0), piece if p.t_eval.size else None)

        point, responses = self.applied(first, None, None)
        p, slope, no = self.fixed, pb.stop_gradient(point.slope), pb.asarray(False)
        size = _first_size(self.fixed_field, p, slope, self.method.order, self.direction)
        size = pb.minimum(pb.maximum(size, 2 * _LEAST_STEP * abs(p.t0)), p.max_step)
        onset = _RESPONSE_ONSET * pb.min(p.atol, initial=1)
        peaks = responses and pb.maximum(pb.vmap(_largest)(pb.stop_gradient(responses.y)), onset)
        passage = Passage.none() if self.switching else None
        return _State(point, responses, peaks, size, pb.asarray(0), no, no, no, passage)

    def response_error(
        self, peak: Tensor, old: Tensor, new: Tensor, errors: Tensors
    ) -> tuple[Tensor, Tensor]:
        tol = pb.maximum(self.fixed.rtol, pb.min(self.fixed.atol, initial=_RESPONSE_TOL))
        peak = pb.maximum(peak, _largest(new))
        error = _worst(errors, tol * (pb.maximum(abs(old), abs(new)) + _RESPONSE_FLOOR * peak))
        return peak, pb.where(error < math.inf, error, 0)

    def crossing(self, s: _State, end: _Point, wanted: Tensor) -> Crossing:
        """What the step from `s` to `end` met, if that is `wanted`."""
        assert self.changes and s.responses
        start, responses, end = pb.stop_gradient((s.point, s.responses, end))
        timed, again = self.changes.timed, self.changes.again
        fixed, switches_at = self.fixed, functools.partial(self.switches, self.fixed_operands)
        which = crossed(switches_at(*start[:2]).sides, switches_at(*end[:2]).sides)
        nothing = Crossing(pb.asarray(False), pb.zeros(()), Passage.none())

        def levels(operands: Tensors, place: tuple[Tensor, Tensor]) -> Tensor:
            return self.switches(operands, *place).levels

        def followed(jumps: Tensor, fraction: Tensor) -> Crossing:
            along = pb.ones_like(start.t), start.slope
            now, rates = pb.jvp(functools.partial(levels, self.fixed_operands), (start[:2],), (along,))
            shifts = self.applied(levels, start[:2], responses[:2], self.fixed_operands)[1]
            return assess(jumps, fraction, which, Motion(now, rates, shifts), start.t, timed | again)

        def searched() -> Crossing:
            rate = (_LEAST_JUMP / self.span).astype(fixed.rtol.dtype)
            floor = rate * (fixed.atol + fixed.rtol * abs(start.y))
            jumps, fraction = find_jump(self.fixed_field, switches_at, start[:2], end[:2], floor)
            return pb.cond(jumps | again, lambda: followed(jumps, fraction), lambda: nothing)  # type: ignore[no-any-return]

        return pb.cond(wanted & pb.any(which), searched, lambda: nothing)  # type: ignore[no-any-return]

    def passing(self, s: _State, new: _State, length: Tensor) -> _State:
        """The state after an attempt that gave `new`, once jumps are minded."""
        assert s.passage
        met = self.crossing(s, new.point, ~new.rejected & (s.passage.stage == 0))
        # A step this short is negligible, and still moves the state and the time by many roundings.
        least = _LEAST_CROSSING * abs(pb.stop_gradient(s.point.t))
        short = pb.maximum(float(pb.finfo(s.point.y.dtype).eps) ** 0.5 * self.span, least)
        begins = met.matters & (length <= short)
        missed = pb.where(begins & ~pb.isnan(met.passage.missed), met.passage.missed, s.passage.missed)
        passage = _chosen(begins, met.passage, s.passage.continued())._replace(missed=missed)
        nearer = pb.maximum(length * pb.maximum(_APPROACH * met.fraction, _LEAST_APPROACH), short / 2)
        retry = s._replace(size=pb.where(begins, s.size, nearer), rejected=pb.asarray(True))
        new = new._replace(size=pb.where(s.passage.stands, s.size, new.size))
        return _chosen(met.matters, retry, new)._replace(attempts=new.attempts, passage=passage)

    def attempt(self, s: _State) -> _State:
        fixed, (t, y) = self.fixed, pb.stop_gradient(s.point[:2])
        if self.pulses:
            s = s._replace(size=pb.minimum(s.size, self.pulses.longest_step(t, self.direction)))
        last, length = s.size >= abs(fixed.t1 - t), pb.minimum(s.size, abs(fixed.t1 - t))
        if s.passage:
            last, length = last & ~s.passage.stands, pb.where(s.passage.stands, 0, length)

        def stepped(operands: Tensors, at: _Point) -> tuple[_Point, Tensors]:
            p, field = self.unpacked(operands)
            at = at if self.time_responds else at._replace(t=s.point.t)  # spares a response that is zero
            h = pb.where(last, p.t1 - at.t, self.direction * length)
            if s.passage:
                h += s.passage.slide(at.t, self.switches(operands, at.t, at.y).levels)
            new = self.method.step(field, at.t, at.y, at.slope, h)
            piece = at.piece and _Piece(at.t, h, at.y, new.powers)
            return _Point(pb.where(last, p.t1, at.t + h), new.y, new.slope, piece), new.errors

        (point, errors), responded = self.applied(stepped, s.point, s.responses)
        new_y, errors = pb.stop_gradient((point.y, errors))
        error = _worst(errors, fixed.atol + fixed.rtol * pb.maximum(abs(y), abs(new_y)))
        undefined, responses, peaks = ~(error < math.inf) | ~pb.all(pb.isfinite(new_y)), None, None
        if s.responses:
            responses, errors = responded
            peaks, each = pb.vmap(self.response_error)(
                *pb.stop_gradient((s.peaks, s.responses.y, responses.y, errors))
            )
            error = pb.maximum(error, pb.where(length > _RESPONSE_STEP * self.span, pb.max(each), 0))
        accepted = (error < 1) & ~undefined
        factor = pb.clip(
            _SAFETY * pb.exp(pb.log(error) * (-0.5 / self.method.order)), _LEAST_FACTOR, _GREATEST_FACTOR
        )
        factor = pb.where(undefined, _LEAST_FACTOR, pb.where(s.rejected, pb.minimum(factor, 1), factor))
        point, responses, peaks = _chosen(accepted, (point, responses, peaks), s[:3])
        size = pb.minimum(length * factor, fixed.max_step)
        started = s.started | accepted
        new = _State(point, responses, peaks, size, s.attempts + 1, started, ~accepted, undefined, s.passage)
        return self.passing(s, new, length) if s.passage else new

    def short_of(self, s: _State, t: Tensor) -> Tensor:
        return (self.direction * (t - s.point.t) > 0) | ~s.started

    def collapsed(self, s: _State) -> Tensor:
        return s.rejected & ~(s.size > _LEAST_STEP * pb.maximum(abs(s.point.t), _LEAST_STEP**4 * self.span))

    def advanced(self, s: _State, t: Tensor) -> _State:
        def goes_on(s: _State) -> Tensor:
            return self.short_of(s, t) & ~self.collapsed(s) & (s.attempts < self.max_steps)

        return pb.while_loop(goes_on, self.attempt, s, max_steps=self.max_steps)  # type: ignore[no-any-return]

    def sample(self, s: _State, times: tuple[Tensor, Tensor | None]) -> tuple[_State, Any]:
        """`times` are one of `t_eval`, and its changes."""
        s = self.advanced(s, times[0])
        return s, self.applied(lambda _, at: _interpolated(*at), (s.point, times[0]), (s.responses, times[1]))

    def solution(self) -> Solution:
        p = self.unpacked(self.operands)[0]
        if p.t_eval.size:
            moved = self.applied(lambda operands, _: self.unpacked(operands)[0].t_eval, None, None)[1]
            times = p.t_eval, None if moved is None else moved.T
            end, results = pb.scan(pb.checkpoint(self.sample), self.start(), times)
        else:
            end = self.advanced(self.start(), p.t1)
            results = end.point.y[None], end.responses and end.responses.y[None]
        failed, collapsed = self.short_of(end, self.end), self.collapsed(end)
        name = "the derivative of solve_ivp" if self.changes else "solve_ivp"
        where, looser = "at t = {residual}, after {steps} steps", "loosen rtol and atol"
        stiff = "" if self.method.implicit else ", or if the problem is stiff use method='Radau'"
        sliding = "; if the solution slides along a threshold of fun, smooth that" if self.switching else ""
        faults = [
            (collapsed & end.undefined, f"{name} met NaN or infinity {where}; check fun, y0 and the times"),
            (collapsed, f"{name}: the step size collapsed {where}; unless it is singular there, {looser}"),
            (failed, f"{name} ran out of steps {where}; raise max_steps, or {looser}{stiff}{sliding}"),
        ]
        faults = [(failed & condition, message) for condition, message in faults]
        ys, responses = guard_iteration(results, faults, end.attempts, end.point.t)
        if end.passage:
            missed = end.passage.missed
            ys, responses = guard_iteration(
                (ys, responses), [(~pb.isnan(missed), _MISSED_JUMP)], 0, missed, RuntimeWarning
            )
        return Solution(ys, pb.where(failed, -end.attempts, end.attempts), responses)


def integrate(
    program: pb.Program, settings: Settings, operands: Tensors, changes: Changes | None = None
) -> Solution:
    """The states at `t_eval`. `operands` are a `Problem`, and then the constants of the field."""
    return _Integrator(program, settings, operands, changes).solution()
