"""`expm_multiply`: Taylor's series, over steps that are short enough for it (Al-Mohy and Higham, 2011)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import INEXACT, as_size, following, guard_iteration, is_complex, real_of
from pullback.sparse.arrays import as_sparse, is_any_sparse
from pullback.sparse.linalg.operators import Map, aslinearoperator, is_function, square_operator
from pullback.sparse.linalg.vectors import eps, length, noise, norm, real_dot
from pullback.sparse.ops import family


class _Series(NamedTuple):
    terms: int
    reach: float  # the norm up to which they give full precision, with a term to spare for derivatives


_SERIES = {
    pb.float64: (_Series(13, 0.25), _Series(31, 3.5)),
    pb.float32: (_Series(8, 0.25), _Series(17, 2.5)),
}
_POWER_STEPS, _MARGIN = 8, 1.2  # so few steps of the power method give a norm that is a little too low
_TRUNCATION = 16  # roundings that the last term may reach, before the step is halved
_MAX_STEPS = 1 << 15


class _Progress(NamedTuple):
    steps: Tensor
    x: Tensor
    left: Tensor  # of the interval, as a fraction
    fraction: Tensor  # that a step takes


def _centre_and_radius(apply: Map, like: Tensor) -> tuple[Tensor, Tensor]:
    """Estimates of the mean eigenvalue, and of the norm of the operator less that."""
    v = noise(like, 0)
    v = v / length(v)
    centre = pb.sum(v.conj() * apply(v)) if is_complex(v.dtype) else real_dot(v, apply(v))

    def power(v: Tensor, _: None) -> tuple[Tensor, Tensor]:
        w = apply(v) - centre * v
        size = norm(w)
        return pb.where(size > 0, w / size, 0), size

    return centre, _MARGIN * pb.max(pb.scan(power, v, length=_POWER_STEPS)[1])


def _evolved(apply: Map, centre: Tensor, radius: Tensor, x: Tensor, t: Tensor) -> Tensor:
    short, long = _SERIES[real_of(x.dtype)]
    reach = abs(pb.stop_gradient(t)) * radius

    def series(terms: int, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        def add_term(carry: tuple[Tensor, Tensor], weight: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
            total, term = carry
            term = (apply(term) - centre * term) * weight
            return (total + term, term), None

        return pb.scan(add_term, (x, x), h / pb.arange(1, terms + 1, dtype=real_of(x.dtype)))[0]  # type: ignore[no-any-return]

    def step(s: _Progress) -> _Progress:
        fraction = pb.where(s.left < 1.001 * s.fraction, s.left, s.fraction)
        h, options = (
            t * fraction.astype(reach.dtype),
            (functools.partial(series, one.terms) for one in (short, long)),
        )
        total, last = pb.cond(reach <= short.reach, *options, s.x, h)
        # The norm of an operator that is far from normal may be much more than was estimated.
        tail, size = (pb.max(abs(pb.stop_gradient(v))) for v in (last, total))
        cut = tail > _TRUNCATION * eps(x) * size
        x_new = pb.where(cut, s.x, total * pb.exp(centre * h))
        return _Progress(
            s.steps + 1,
            x_new,
            pb.where(cut, s.left, s.left - fraction),
            pb.where(cut, fraction / 2, s.fraction),
        )

    count = pb.maximum(pb.ceil(reach / long.reach), 1).astype(pb.float64)
    start = _Progress(pb.asarray(0), x, pb.ones_like(count), 1 / count)
    possible = count <= _MAX_STEPS
    end = pb.while_loop(
        lambda s: possible & (s.left > 0) & (s.steps < _MAX_STEPS), step, start, max_steps=_MAX_STEPS
    )
    too_long = (
        "expm_multiply: the norm of A times the time is about {residual}, which needs too many steps; split "
        "the time with num, or use solve_ivp with method='Radau'"
    )
    faults = [
        (~(reach < math.inf), "expm_multiply met NaN or infinity; check A and the times"),
        (end.left > 0, too_long),
    ]
    return guard_iteration(end.x, faults, end.steps, reach)  # type: ignore[no-any-return]


def _sampled(evolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, times: Tensor) -> Tensor:
    """The states at `times`, which lie on a line. Undoing a decay would magnify rounding, so go outwards."""
    place, nearest = pb.arange(len(times)), pb.argmin(abs(times))
    order = pb.where(place < len(times) - nearest, nearest + place, len(times) - 1 - place)
    ends = times[order]
    starts = pb.concat([pb.zeros_like(ends[:1]), ends[:-1]])
    anew = (starts.conj() * (ends - starts)).real < 0
    intervals = (ends - pb.where(anew, 0, starts)).astype(
        x.dtype if is_complex(ends.dtype) else real_of(x.dtype)
    )

    def advance(last: Tensor, leg: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        state = evolve(pb.where(leg[0], x, last), leg[1])
        return state, state

    states: Tensor = pb.scan(pb.checkpoint(advance), x, (anew, intervals))[1]
    return states[pb.argsort(order)]


@family.composite(INEXACT)
def expm_multiply(
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: object = None,
) -> Any:
    """`expm(A) @ B`, without forming the exponential. For real time, pass `-1j * t * H` as `A`.

    `A` is as for `cg`, and `B` is a vector, a matrix, or a pytree for a plain function. With `start` and
    `stop`, the result has a first axis, for `expm(t * A) @ B` at each `t` of `linspace(start, stop, num,
    endpoint)`. The cost grows as the norm of `A`. `traceA` is accepted as in SciPy and has no effect.
    """
    name, sampled = "expm_multiply", any(x is not None for x in (start, stop, num, endpoint))
    if sampled and (start is None or stop is None):
        raise pb.ArgumentError(f"{name}: a range of times needs both start and stop")
    with following(pb.tree.leaves((A, B, start, stop))):
        times = pb.ones(1)
        if sampled:
            count = 50 if num is None else as_size(f"{name}: num", num)
            times = start + (stop - start) * (
                pb.arange(count) / max(count - (endpoint is None or endpoint), 1)
            )
        if not is_function(A):
            A, B = aslinearoperator(A), as_sparse(B).todense() if is_any_sparse(B) else pb.asarray(B)
            if B.ndim not in (1, 2) or A.shape != (len(B), len(B)):
                raise pb.ShapeError(
                    f"{name}: A must be square and match the rows of B; got {A.shape} and {B.spec}"
                )
            A = functools.partial(A.dot)
        apply, space = square_operator(name, A, B, "B", complex_valued=is_complex(times.dtype))
        x = space.pack(B)
        if not (x.size and times.size):
            states = pb.zeros((len(times), *x.shape), dtype=x.dtype)
        else:
            centre, radius = _centre_and_radius(lambda v: pb.stop_gradient(apply(v)), x)
            evolve = functools.partial(_evolved, apply, centre, radius)
            if not sampled:
                return space.unpack(evolve(x, pb.ones((), real_of(x.dtype))))
            states = _sampled(evolve, x, times)
        return pb.vmap(space.unpack)(states) if sampled else space.unpack(states[0])
