"""`optimize.root`."""

import numpy as np
import pytest

import pullback as pb
from pullback.optimize import root
from pullback.testing import assert_close


def test_hard_starts_and_odd_units(device):
    @pb.jit
    def solve(start, units):
        def equations(x):
            u, v = x / units
            return [10 * (v - u * u) * units[1], pb.arctan(1 - u) / units[0]]

        return root(equations, start * units).x / units

    for start, units in [
        ([-1.2, 1], [1, 1]),
        ([10, -10], [1, 1]),
        ([-1.2, 1], [1e-30, 1e20]),
        ([0, 0], [1, 1]),
    ]:
        assert_close(solve(pb.asarray(start, float), pb.asarray(units, float)), np.ones(2), 1e-12)


@pytest.mark.parametrize("method", ["hybr", pytest.param("krylov", marks=pytest.mark.slow)])
def test_derivatives_of_a_complex_pytree(method, device):
    def real_part(a):
        start = {"z": a * 0 + 1 + 1j, "r": a * 0}
        return root(lambda x, a: (x["z"] ** 2 - 1j * a, x["r"] - x["z"].real), start, (a,), method).x["r"]

    a = np.array([2.0, 8.0])
    assert_close(
        pb.vmap(pb.value_and_grad(pb.grad(real_part)))(a), ((8 * a) ** -0.5, -4 * (8 * a) ** -1.5), 1e-10
    )


def test_zero_and_double_roots():
    assert abs(root(lambda x: x**3, [1.0]).x[0]) < 1e-20
    assert_close(root(lambda x: (x - 2) ** 2, 0).x, 2.0, 1e-7)
    assert root(pb.sin, 0.0).nit == 0


def test_no_root_is_an_error(device):
    with pytest.raises(pb.ConvergenceError, match=r"root stalled after \d+ steps, with a residual of 1;"):
        float(root(lambda x: x * x + 1, pb.asarray(3.0)).x)
    with pytest.raises(pb.ConvergenceError, match="root did not converge after 500"):
        float(root(lambda x: pb.exp(x), pb.asarray(3.0)).x)
    with pytest.raises(pb.ShapeError, match="an equation for each of 2"):
        root(pb.sum, pb.ones(2))


@pytest.mark.parametrize("method", ["hybr", "krylov"])
def test_a_far_start_does_not_make_a_minimum_pass_for_a_root(method, device):
    with pytest.raises(pb.ConvergenceError, match="stalled"):
        float(root(pb.cosh, pb.asarray(35.0), method=method).x)


def test_each_unknown_is_right_in_its_own_unit(device):
    solve = pb.jit(lambda a: root(lambda x: [x[0] - a[0], x[1] ** 3 - a[1] ** 3], pb.ones(2)).x / a)
    for a in ([1e9, 1e-3], [1e12, 2], [1, 1e-9]):
        assert_close(solve(pb.asarray(a, float)), np.ones(2), 1e-6)


def test_a_singular_root_at_zero_that_outlasts_the_steps():
    def powell(x):
        return [
            x[0] + 10 * x[1],
            5**0.5 * (x[2] - x[3]),
            (x[1] - 2 * x[2]) ** 2,
            10**0.5 * (x[0] - x[3]) ** 2,
        ]

    assert abs(root(powell, [3.0, -1, 0, 1]).x).max() < 1e-12


def test_an_infinite_partial_is_not_taken_for_zero():
    def first(a):
        return root(lambda x: [pb.sqrt(x[0]) + x[1] - a, x[0] + x[1] - 2 * a], pb.zeros(2)).x[0]

    assert pb.isnan(pb.grad(first)(0.0))
