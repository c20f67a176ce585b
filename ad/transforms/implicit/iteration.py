"""Iterating until every entry has converged, each relative to its own size.

An entry that is the small difference of large terms can never do that. So once the largest entries have
converged or stalled, `f` is probed with a disturbance of the size of rounding, and an entry that changes by
no more than its response counts as converged too. Neither test depends on the units of any entry.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pullback.arrays as xp
from pullback.core.dtypes import float64
from pullback.core.tensor import Tensor
from pullback.transforms.branching import cond
from pullback.transforms.implicit.krylov import gmres_cycle
from pullback.transforms.implicit.vectors import ravel_real
from pullback.transforms.loops import while_loop

Tensors = Sequence[Tensor]
Step = Callable[[Tensors], Tensors]

_DIRECTIONS = 30  # how many GMRES keeps
_DISTURBANCE = 2  # of the probe, in units of rounding
_MARGIN = 4  # by which a later rounding error may exceed the probe's response
_PROBE_PERIOD = 4  # steps between probes
_PROGRESS = 0.99  # the factor by which the change must shrink for that to count
_VANISHED = 1e-32  # an entry that has shrunk by this factor, beside others that have not, is zero


class Outcome(NamedTuple):
    """Where an iteration ended. Sizes are the largest over all entries."""

    xs: Tensors
    steps: Tensor
    converged: Tensor
    error: Tensor  # the last change of an entry, relative to that entry
    change: Tensor  # the last change
    size: Tensor  # of `xs`
    least: Tensor  # the change when it last made progress
    progressed: Tensor  # the number of steps then

    def after(
        self, steps: Tensor | int, xs: Tensors, close: Tensor, error: Tensor, change: Tensor, size: Tensor
    ) -> Outcome:
        total, better = self.steps + steps, change < _PROGRESS * self.least
        least, progressed = xp.where(better, change, self.least), xp.where(better, total, self.progressed)
        return Outcome(xs, total, close & (change < math.inf), error, change, size, least, progressed)


def largest(xs: Iterable[Tensor]) -> Tensor:
    """The greatest magnitude of any entry, in double precision."""
    return functools.reduce(xp.maximum, (xp.max(abs(x), initial=0).astype(float64) for x in xs))


def _eps(x: Tensor) -> float:
    return float(xp.finfo(x.dtype).eps)


def _relative(x: Tensor, size: Tensor) -> Tensor:
    return xp.where(x <= 0, 0, x / size)


def _rounding(f: Step, xs: Tensors, ys: Tensors, seed: Tensor, jitters: Tensors) -> list[Tensor]:
    """Bounds for the rounding errors of `ys = f(xs)`. By chance, some are too low.

    `jitters` are changes of `xs` that are known to be rounding. Other entries inherit them.
    """

    def disturbed(number: int, x: Tensor) -> Tensor:
        index = xp.arange(x.size).reshape(x.shape) + (seed + 1009 * number)
        odd = (index * index % 65521 * index % 251) % 2 == 1  # signs without a pattern
        shift = x * (_DISTURBANCE * _eps(x)) + jitters[number]
        return x + xp.where(odd, shift, -shift)

    moved = f([disturbed(number, x) for number, x in enumerate(xs)])
    bounds = [_MARGIN * abs(z - y) for z, y in zip(moved, ys)]
    # A response far above rounding is a jump of `f`, as where a sign is chosen.
    limits = [math.sqrt(_eps(y)) * largest(ys) for y in ys]
    return [xp.where(bound <= limit, bound, 0) for bound, limit in zip(bounds, limits)]


def _remembered(known: Tensor, bound: Tensor, residual: Tensor) -> Tensor:
    """A bound is kept only if its entry has met it: any other entry may yet become far smaller."""
    return xp.where(abs(residual) <= bound, xp.maximum(bound, known), known)


class _State(NamedTuple):
    outcome: Outcome
    previous: Tensors
    peaks: Tensors  # the greatest magnitude that each entry has had


def _unsolved(xs: Tensors) -> Outcome:
    unknown = xp.asarray(math.inf)
    return Outcome(
        list(xs), xp.asarray(0), xp.asarray(False), unknown, unknown, largest(xs), unknown, xp.asarray(0)
    )


def _goes_on(outcome: Outcome, max_iter: int) -> Tensor:
    alive = (outcome.change < math.inf) | (outcome.steps == 0)
    return ~outcome.converged & (outcome.steps < max_iter) & alive


def iterate(f: Step, start: Tensors, tol: float, max_iter: int) -> Outcome:
    """Repeat `xs = f(xs)` until the estimated error of each entry is `tol` times that entry."""

    def advance(state: _State, noise: Tensors) -> _State:
        last, xs = state.outcome, state.outcome.xs
        ys = list(f(xs))
        sizes, changes = [abs(y) for y in ys], [abs(y - x) for y, x in zip(ys, xs)]
        size, change = largest(sizes), largest(changes)
        error = largest(
            xp.where(
                own + step <= _VANISHED * xp.minimum(peak, last.size.astype(own.dtype)),
                0,
                _relative(step - _eps(own) * own - floor, own),
            )
            for step, own, floor, peak in zip(changes, sizes, noise, state.peaks)
        )
        # Changes that shrink at the rate r add up to r / (1 - r) times the last. One tells no rate.
        rate = xp.where(last.steps == 0, 1, error / last.error)
        close = (error == 0) | ((error <= tol) & (error * rate <= tol * (1 - rate)))
        return _State(
            last.after(1, ys, close, error, change, size), xs, [*map(xp.maximum, state.peaks, sizes)]
        )

    def stretch(carry: tuple[_State, Tensors]) -> tuple[_State, Tensors]:
        state, noise = carry
        first = state.outcome.steps

        def goes_on(s: _State) -> Tensor:
            now = s.outcome
            stalled = now.steps >= now.progressed + _PROBE_PERIOD
            near = now.change <= xp.where(stalled, max(tol, math.sqrt(max(map(_eps, start)))), tol) * now.size
            return _goes_on(now, max_iter) & ~(near & (now.steps >= first + _PROBE_PERIOD))

        state = while_loop(goes_on, lambda s: advance(s, noise), state)
        now = state.outcome

        def probe() -> Tensors:
            changes = [*map(xp.subtract, now.xs, state.previous)]
            jitters = [xp.where(abs(change) <= known, change, 0) for change, known in zip(changes, noise)]
            bounds = _rounding(f, state.previous, now.xs, now.steps, jitters)
            return [*map(_remembered, noise, bounds, changes)]

        return state, cond(_goes_on(now, max_iter), probe, lambda: noise)

    sizes = [abs(x) for x in start]
    first = _State(_unsolved(start), list(start), sizes), [*map(xp.zeros_like, sizes)]
    last = while_loop(lambda c: _goes_on(c[0].outcome, max_iter), stretch, first)
    end, previous, peaks = _State(*last[0])
    # With no steps left, it is enough that an entry hardly changes, or that it has all but vanished.
    error = largest(
        xp.where(abs(y) + abs(x) <= tol * peak, 0, _relative(abs(y - x) - floor, abs(y)))
        for y, x, floor, peak in zip(end.xs, previous, last[1], peaks)
    )
    enough = (error <= tol) & (end.change <= tol * largest(peaks)) & (end.change < math.inf)
    return end._replace(converged=end.converged | enough)


def iterate_until(
    f: Step, start: Tensors, converged: Callable[[Tensors, Tensors], Tensor], max_iter: int
) -> Outcome:
    """Repeat `xs = f(xs)` until `converged(old, new)`."""

    def advance(last: Outcome) -> Outcome:
        ys = list(f(last.xs))
        change, size = largest(y - x for y, x in zip(ys, last.xs)), largest(ys)
        return last.after(1, ys, converged(last.xs, ys), _relative(change, size), change, size)

    end: Outcome = while_loop(lambda o: _goes_on(o, max_iter), advance, _unsolved(start))
    return end


def gmres(apply: Step, right: Tensors, tol: float, max_iter: int) -> Outcome:
    """Solve `apply(xs) == right` until each residual is `tol` times the terms that it is the sum of."""
    (b, unravel), eps = ravel_real(list(right)), max(map(_eps, right))
    unit = _DISTURBANCE * _MARGIN * eps
    tol = max(tol, unit)

    def product(x: Tensor) -> Tensor:
        return ravel_real(list(apply(unravel(x))))[0]

    def cycle(carry: tuple[Outcome, Tensor, Tensor, Tensor]) -> tuple[Outcome, Tensor, Tensor, Tensor]:
        last, residual, weights, noise = carry
        correction, steps = gmres_cycle(
            lambda z: product(z * weights) / weights,
            residual / weights,
            tol / 4,
            max(min(_DIRECTIONS, b.size), 1),
            max_iter - last.steps,
        )
        x = last.xs[0] + correction * weights
        image = product(x)
        (bound,) = _rounding(lambda xs: [product(*xs)], [x], [image], last.steps, [zero])
        residual, terms = b - image, abs(x) + abs(b) + xp.maximum(bound, noise) / unit
        noise = _remembered(noise, bound, residual)
        change, size = largest([residual]), largest([terms])
        error = largest([_relative(abs(residual), terms)])
        # A singular problem must not pass for the reason that its solution is huge.
        close = (error <= tol) & (change <= math.sqrt(tol) * largest([b]))
        # Once the large entries are right, each is measured in its own unit, so that the small ones count.
        own = (change <= tol * size) & (terms > 0)
        weights = xp.where(own, terms, largest([x, b]).astype(b.dtype))
        return last.after(xp.maximum(steps, 1), [x], close, error, change, size), residual, weights, noise

    zero, scale = xp.zeros_like(b), largest([b]).astype(b.dtype)
    first = _unsolved([zero])._replace(converged=scale == 0), b, zero + scale, zero
    end: Outcome = while_loop(lambda c: _goes_on(c[0], max_iter), cycle, first)[0]
    return end._replace(xs=unravel(end.xs[0]), size=largest([b]))
