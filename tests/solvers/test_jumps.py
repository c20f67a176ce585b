"""Derivatives of `solve_ivp` where the field jumps, against closed forms. A warning fails a test."""

import numpy as np
import pytest

import pullback as pb
from pullback.integrate import solve_ivp
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error")
slow = pytest.mark.slow
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def end(field, y0, span=(0.0, 2.0), **options):
    return solve_ivp(field, span, y0, **TIGHT | options).y[..., -1]


def in_a_branch(t, y, c):
    return pb.cond(t > -1, lambda: pb.where(y > c, 3.0, y), lambda: 0 * y)


def in_a_loop(t, y, c):
    return pb.fori_loop(0, 2, lambda _, total: total + pb.where(y > c, 1.5, y / 2), 0 * y)


# Each is y until y passes c, and then 3.
FIELDS = {
    "where": lambda t, y, c: pb.where(y > c, 3.0, y),
    "sign": lambda t, y, c: (3 + y + (3 - y) * pb.sign(y - c)) / 2,
    "cond": lambda t, y, c: pb.cond(y > c, lambda: 3 + 0 * y, lambda: y),
    "floor": lambda t, y, c: y + (3 - y) * pb.floor(1 + (y - c) / 100),
    "table": lambda t, y, c: pb.stack([y, 3.0 + 0 * y])[pb.searchsorted(c[None], y)],
    "argmax": lambda t, y, c: y + (3 - y) * pb.argmax(pb.stack([c, y])),
    "jit": pb.jit(lambda t, y, c: y + (3 - y) * (y * y > c * c)),
    "branch": in_a_branch,
    "loop": in_a_loop,
}


def threshold(p, field=FIELDS["where"], **options):
    return end(field, p[0], args=(p[1],), **options)


def exact_threshold(p):
    return p[1] + 3 * (2 - pb.log(p[1] / p[0]))


@pytest.mark.parametrize("name", ["where", *(pytest.param(name, marks=slow) for name in [*FIELDS][1:])])
def test_the_state_crosses_a_threshold(name, device):
    p = pb.asarray([1.0, 2.0])
    assert_close(pb.grad(lambda p: threshold(p, FIELDS[name]))(p), pb.grad(exact_threshold)(p), 1e-6)


@slow
@pytest.mark.parametrize(
    ("transform", "options", "tol"),
    [
        (lambda f: pb.jit(pb.jacfwd(f)), {}, 1e-6),
        (pb.grad, {"rtol": 1e-3, "atol": 1e-6}, 2e-3),
        (pb.grad, {"method": "Radau"}, 1e-6),
        (pb.hessian, {}, 1e-5),
    ],
    ids=["forward", "default tolerances", "Radau", "second"],
)
def test_in_other_modes(transform, options, tol):
    p = np.array([1.0, 2.0])
    assert_close(transform(lambda p: threshold(p, **options))(p), transform(exact_threshold)(p), tol)


@slow
def test_a_batch_in_single_precision(device):
    ps = pb.asarray([[1.0, 2.0], [0.5, 0.7], [1.0, 1.5]], pb.float32)
    slopes = pb.jit(pb.vmap(pb.grad(lambda p: threshold(p, rtol=1e-5, atol=1e-6))))(ps)
    assert_close(slopes, pb.vmap(pb.grad(exact_threshold))(ps), 2e-3)


@slow
def test_the_times_of_a_switch_of_the_span_and_of_the_samples():
    def sampled(p):
        on, start, times = p[0], p[1], p[2:]
        return solve_ivp(lambda t, y: pb.where(t > on, 1.0, 0.0) - y, (start, 2), 1.0, t_eval=times).y

    def exact(p):
        return pb.exp(p[1] - p[2:]) + 1 - pb.exp(pb.minimum(p[0] - p[2:], 0))

    p = np.array([1.0, 0.25, 0.99, 1.01, 2.0])
    assert_close(pb.jacrev(sampled)(p), pb.jacrev(exact)(p), 3e-3)


@slow
def test_many_thresholds_by_checkpoints():
    def total(c):
        return pb.sum(end(lambda t, y: pb.where(y > c, 3.0, y), np.ones(13), max_steps=1000))

    c = np.linspace(1.2, 2.5, 13)
    assert_close(pb.grad(total)(c), 1 - 3 / c, 1e-6)


@slow
def test_a_kink_has_a_second_derivative():
    def ramp(on):
        return end(lambda t, y: pb.maximum(t - on, 0), 0.0)

    assert_close(pb.grad(pb.jit(pb.grad(ramp)))(0.5), 1.0, 1e-6)


@slow
def test_thresholds_that_part_warn_and_kinks_and_fixed_times_do_not():
    def slopes(field, c):
        return pb.grad(lambda c: pb.sum(end(field, np.ones(2), args=(c,))))(c)

    with pytest.warns(RuntimeWarning, match=r"not smooth at t = 0\.693"):
        slopes(FIELDS["where"], np.full(2, 2.0))
    assert_close(slopes(FIELDS["where"], 2.0), -1.0, 1e-6)

    def kinked(t, y, c):
        return pb.where(y > c, c, y) + pb.floor(t)

    assert_close(slopes(kinked, np.full(2, 2.0)), np.full(2, 2 - np.log(2)), 1e-6)


@slow
def test_a_start_at_rest_on_a_threshold_is_quiet():
    def field(t, y, force):
        return [y[1], force + (y[0] > 0)]

    assert_close(pb.grad(lambda force: end(field, np.zeros(2), args=(force,))[0])(1.0), 2.0, 1e-6)


@slow
def test_a_straight_through_estimator_keeps_its_derivative():
    def field(t, y, c):
        return c * t + pb.stop_gradient(pb.round(c * t) - c * t)

    assert_close(pb.grad(lambda c: end(field, 0.0, args=(c,)))(1.0), 2.0, 1e-6)


@slow
def test_a_jump_within_a_while_loop_warns():
    def field(t, y, c):
        return pb.while_loop(lambda x: x < y / c, lambda x: x + 1, 0.0, max_steps=9)

    with pytest.warns(RuntimeWarning, match="hidden in a while_loop"):
        pb.grad(lambda c: end(field, 0.5, (0, 1), args=(c,), rtol=1e-4))(1.0)
