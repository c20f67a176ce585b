import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

TARGET = {"z": np.array([1 + 2j, -0.5j]), "w": (np.array([[3.0]], np.float32), np.array(-1.0))}


def distance(x, target):
    return sum(pb.sum(pb.real(d * d.conj())) for d in pb.tree.leaves(pb.tree.map(pb.subtract, x, target)))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-constr", "trust-exact", "Powell"])
def test_minimize_keeps_the_tree_its_dtypes_and_its_device(method, jit, device):
    target, seen = pb.tree.map(pb.asarray, TARGET), []
    start = pb.tree.map(pb.zeros_like, target)
    result = pb.optimize.minimize(distance, start, (target,), method, jit=jit, callback=seen.append)
    assert_close(result.x, TARGET, 1e-4)
    assert pb.tree.map(lambda x: (x.dtype, x.device), result.x) == pb.tree.map(
        lambda x: (x.dtype, device), TARGET
    )
    assert seen[-1].keys() == TARGET.keys()


def test_progress_goes_to_standard_error(capsys):
    pb.optimize.minimize(lambda x: (x - 2) ** 2, 0.0, progress=True)
    assert "loss" in capsys.readouterr().err
    pb.optimize.minimize(lambda x: (x - 2) ** 2, 0.0)
    assert capsys.readouterr() == ("", "")


def test_an_integer_start_is_an_error():
    with pytest.raises(pb.DTypeError, match="floating or complex"):
        pb.optimize.minimize(lambda x: x * x, 1)


def test_ravel_and_back(device):
    vector, unravel = pb.tree.ravel(TARGET)
    assert vector.tolist() == [3, -1, 1 + 2j, -0.5j]
    assert_close(unravel(vector), TARGET, 0)
    with pytest.raises(pb.ShapeError, match="unravel"):
        unravel(vector[1:])
    with pytest.raises(pb.ShapeError, match="structure"):
        pb.tree.map(pb.add, TARGET, {"z": 1})


def test_aux_belongs_to_the_result():
    result = pb.optimize.minimize(lambda x: ((x - 2) ** 2, {"twice": 2 * x}), 0.0, has_aux=True)
    assert float(result.aux["twice"]) == 2 * float(result.x)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_a_state_goes_from_one_evaluation_to_the_next(method, device):
    def loss(a, state):
        start, calls = state
        root = pb.fixed_point(lambda a, x: (x + a / x) / 2, a, start)
        return (root - 3) ** 2, (root, calls + 1)

    one = pb.ones(())
    result = pb.optimize.minimize(loss, 4 * one, method=method, jit=True, state=(one, 0 * one), tol=1e-12)
    assert_close((result.x, result.aux[0]), (9.0, 3.0), 1e-5)
    assert int(result.aux[1]) > 3


def by_cholesky(x):
    return pb.sum(x) - 0.2 * pb.sum(pb.log(pb.diagonal(pb.linalg.cholesky(pb.diag(x)))))


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "CG", "trust-exact", "Nelder-Mead"])
@pytest.mark.parametrize("loss", [by_cholesky, lambda x: pb.sum(x - 0.1 * pb.log(x))], ids=["raises", "nan"])
def test_it_backs_off_from_points_that_fail(loss, method):
    result = pb.optimize.minimize(loss, np.array([0.6, 0.5]), method=method)
    assert result.success
    assert result.nfail > 0
    assert_close(result.x, np.full(2, 0.1), 2e-3)


def test_a_failure_at_the_start_or_at_the_end_is_not_hidden():
    with pytest.raises(pb.LinAlgError):
        pb.optimize.minimize(by_cholesky, -np.ones(2))
    assert not pb.optimize.minimize(lambda x: pb.where(x > 1, x, np.nan), 3.0).success


def test_a_lone_argument_and_no_method_are_as_in_scipy():
    result = pb.optimize.minimize(distance, np.zeros(2), np.array([2.0, 3.0]), None)
    assert_close(result.x, np.array([2.0, 3.0]), 1e-6)


def test_an_idle_last_iteration_does_not_hide_the_failures_before_it():
    def loss(x):
        return pb.where(x[0] > 1, x[0] ** 2 + (x[1] - 3) ** 2, np.nan)

    assert not pb.optimize.minimize(loss, np.array([3.0, 0]), method="SLSQP").success


@pytest.mark.parametrize("jit", [False, True])
def test_a_derivative_through_it_is_not_dropped_in_silence(jit):
    def best(target):
        return pb.optimize.minimize(distance, np.ones(3), (target,), jit=jit).x.sum()

    for slope in (pb.grad, pb.jacfwd):
        with pytest.warns(RuntimeWarning, match="minimize has no derivative"):
            slope(best)(1.5)
    assert pb.grad(lambda target: best(pb.stop_gradient(target)))(1.5) == 0
