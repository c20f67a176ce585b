"""`fixed_point` in any units, its messages, and its options."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, check_grads

SOLVERS = ["iteration", "gmres"]


def relaxed(p, x):
    return 0.9 * x + p


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-5), ("float64", 2e-12)])
@pytest.mark.parametrize("start", [0, 1])
def test_each_entry_is_right_in_its_own_unit(dtype, bound, start, device):
    solve = pb.jit(lambda p: pb.fixed_point(relaxed, p, 0 * p + start))
    for units in ([1e-7] * 3, [1e-25] * 3, [1e25] * 3, [1e12, 1, 1e-12]):
        p = np.array(units, dtype)
        assert_close(
            solve(pb.asarray(p, device=device)) / pb.asarray(p, device=device), np.full(3, 10), bound
        )


def test_slow_contraction_does_not_pass_for_convergence():
    found = pb.fixed_point(lambda p, x: 0.99 * x + p, 1.0, 0.0, tol=1e-3)
    assert abs(found - 100) < 0.11


def test_zero_is_a_solution():
    assert abs(pb.fixed_point(lambda p, x: p * x, 0.9, 1.0)) < 1e-40
    assert_close(
        pb.fixed_point(lambda p, x: p * x + pb.asarray([1, 0]), 0.5, np.ones(2)), np.array([2, 0]), 1e-11
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_entries_that_are_only_rounding_do_not_hold_it_up(solver):
    rng = np.random.default_rng(0)
    a, wanted = rng.normal(size=(40, 40)) / 15, rng.normal(size=40) * (np.arange(40) % 2)

    def solve(b):
        return pb.fixed_point(lambda b, x: pb.asarray(a) @ x + b, b, np.ones(40), solver=solver, max_iter=90)

    b = wanted - a @ wanted
    assert_close(pb.jvp(solve, (b,), (b,)), (wanted, wanted), 1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_small_slope_beside_a_large_one(solver, dtype, device):
    rates, weights = (pb.asarray(v, dtype, device=device) for v in ([0.1, 0.9], [1e12, 1]))

    def solve(p):
        return pb.fixed_point(lambda p, x: rates * x + p, p, 0 * p, solver=solver)

    p, exact = pb.ones_like(rates), weights / (1 - rates)
    bound = 1e-5 if dtype == "float32" else 1e-11
    assert_close(pb.grad(lambda p: weights @ solve(p))(p) / exact, np.ones(2), bound)
    assert_close(pb.jvp(solve, (p,), (weights,))[1] / exact, np.ones(2), bound)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_loose_tol_leaves_the_derivative_tight(solver):
    rates = pb.linspace(0.1, 0.9, 12)

    def total(p, **options):
        return pb.sum(
            pb.fixed_point(lambda p, x: rates * x + p, p, 0 * p, tol=0.05, solver=solver, **options)
        )

    assert_close(pb.grad(total)(np.ones(12)), 1 / (1 - rates), 1e-11)
    assert 1e-9 < pb.max(abs(pb.grad(total)(np.ones(12), adjoint_tol=1e-2) * (1 - rates) - 1)) < 0.1


def test_what_is_only_nearly_converged_warns():
    with pytest.warns(RuntimeWarning, match="some entry still has a relative residual of 0.0"):
        pb.fixed_point(lambda p, x: 0.999 * x + p, 1e-15, 0.0, max_iter=50)
    with pytest.warns(RuntimeWarning, match="derivative's iteration did not reach adjoint_tol=1e-12"):
        pb.grad(lambda p: pb.fixed_point(relaxed, p, 0.0, tol=1e-3, max_iter=100))(1.0)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda a, x: 0.99 * x + a, r"its residual is 0\.611 after 50 steps; raise max_iter"),
        (lambda a, x: 2 * x + a, r"it diverges, with a residual of 5\.63e\+14 after 50 steps; damp"),
        (lambda a, x: a - x, "does not shrink, and is 1 after 50 steps; damp"),
        (lambda a, x: pb.log(x - a), "NaN or infinity after 1 steps"),
    ],
)
def test_the_message_tells_what_went_wrong(step, message, device):
    with pytest.raises(pb.ConvergenceError, match=message):
        float(pb.fixed_point(step, pb.asarray(1.0, device=device), 0.0, max_iter=50))


def power_step(a, v):
    """Its result changes sign at every step if the leading eigenvalue is negative."""
    return a @ v / pb.linalg.norm(a @ v)


def same_phase(new, old):
    return new * pb.sign(pb.vdot(new, old))


NEGATIVE = -np.array([[3.0, 1, 0], [1, 1, 0.5], [0, 0.5, 0.2]])


def leading(a, **options):
    v = pb.fixed_point(power_step, a, pb.ones(3, dtype=a.dtype), **options)
    return abs(v[0] * v[1])


@pytest.mark.parametrize("phase", [1, np.exp(0.7j)])
def test_align_undoes_a_change_of_gauge(phase):
    a = pb.asarray(NEGATIVE * phase)
    with pytest.raises(pb.ConvergenceError, match="align="):
        leading(a)
    assert_close(leading(a, align=same_phase), abs(np.prod(np.linalg.eigh(NEGATIVE)[1][:2, 0])), 1e-11)
    check_grads(lambda a: leading(a, align=same_phase), [a], order=1 + (phase == 1), tolerance=1e-5)


def test_converged_replaces_the_test_and_a_wrong_gauge_is_loud():
    def alike(old, new):
        return pb.max(abs(abs(old) - abs(new))) < 1e-13

    a = pb.asarray(NEGATIVE)
    assert_close(leading(a, converged=alike), leading(a, align=same_phase), 1e-11)
    both = pb.grad(leading)(a, converged=alike, align=same_phase)
    assert_close(both, pb.grad(leading)(a, align=same_phase), 1e-10)
    with pytest.warns(RuntimeWarning, match="differs from f of it by 2 "):
        pb.grad(leading)(a, converged=alike, solver="gmres", adjoint_tol=1e-8)


def test_solve_may_be_plain_python():
    def in_python(f, a, x):
        while abs(float(f(a, x)) - float(x)) > 1e-15:
            x = f(a, x)
        return x

    def root(a, solve=in_python):
        return pb.fixed_point(lambda a, x: (x + a / x) / 2, a, 1.0, solve=solve)

    assert_close(pb.grad(pb.grad(root))(4.0), -1 / 32, 1e-10)
    with pytest.raises(pb.ConvergenceError, match=r"no fixed point: its residual is 1\.5"):
        root(4.0, lambda f, a, x: x)


def test_reverse_mode_needs_no_forward_rule():
    clipped = pb.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (pb.clip(g, -100, 100),))
    assert_close(pb.grad(lambda p: pb.fixed_point(lambda p, x: clipped(x) / 2 + p, p, 0.0))(1.0), 2.0, 1e-11)


def test_a_large_start_does_not_excuse_what_solve_returns():
    def halving(shift, found):
        return pb.fixed_point(lambda a, x: x / 2 + a, shift, 1.0, solve=lambda *_: found)

    assert halving(0.0, 1e-8) == 1e-8
    with pytest.raises(pb.ConvergenceError, match="no fixed point"):
        halving(1e-6, 1e-4)


def test_one_small_step_from_a_warm_start_does_not_pass_for_convergence():
    assert abs(pb.fixed_point(lambda a, x: 0.999 * x + a, 1e-3, 1.0009, tol=1e-6, max_iter=10**4) - 1) < 2e-6
