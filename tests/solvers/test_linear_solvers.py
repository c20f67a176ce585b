"""`spsolve`, the Krylov solvers and `LinearOperator`."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import pullback as pb
from pullback import sparse
from pullback.sparse.linalg import (
    LinearOperator,
    aslinearoperator,
    bicgstab,
    cg,
    expm_multiply,
    gmres,
    minres,
    spsolve,
)
from pullback.testing import Case, assert_close, check_grads, normal

RNG = np.random.default_rng(0)
SOLVERS = [cg, minres, gmres, bicgstab]


def fitting(solver, a):
    """A matrix that the solver is for."""
    shifts = np.diag([9, 8, -9, 7] if solver is minres else [9, 8, 9, 7])
    shifts = (
        pb.asarray(shifts, a.dtype, device=a.device) if isinstance(a, pb.Tensor) else shifts.astype(a.dtype)
    )
    return shifts + ((a + a.conj().T) / 2 if solver in (cg, minres) else a)


def solver_case(solver, dtypes, order):
    return Case(
        lambda a, b: solver(fitting(solver, a), b, rtol=0)[0],
        normal(4, 4),
        normal(4),
        reference=lambda a, b: np.linalg.solve(fitting(solver, a), b),
        dtypes=dtypes,
        order=order,
        name=solver.__name__,
    )


def tridiagonal(diagonal, side):
    return sparse.diags_array([side, diagonal + 5, 2 * side], offsets=[-1, 0, 1])


CASES = [
    *(solver_case(solver, ["complex128"], int(solver in (cg, gmres))) for solver in SOLVERS),
    Case(
        lambda d, s, b: spsolve(tridiagonal(d, s), b),
        normal(4),
        normal(3),
        normal(4, 2),
        reference=lambda d, s, b: np.linalg.solve(np.diag(d + 5) + np.diag(s, -1) + np.diag(2 * s, 1), b),
        dtypes=["complex128"],
        name="spsolve",
    ),
]


@pytest.mark.slow
def test_case(case, dtype, device):
    case.check(dtype, device)


def laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, "csr")


@pytest.mark.parametrize("solver", SOLVERS)
def test_units_do_not_matter_and_a_preconditioner_helps(solver, device):
    weights = 10 ** RNG.uniform(-2, 2, 144)
    matrix = (laplacian(12) * weights * weights[:, None]).tocsr()
    a, b = sparse.csr_array(matrix, device=device), RNG.normal(size=144) * weights
    exact = scipy.sparse.linalg.spsolve(matrix, b)

    @pb.jit
    def solve(a, b):
        diagonal = a.diagonal()
        return solver(a, b, rtol=1e-12, maxiter=100, M=lambda v: v / diagonal)

    for unit_a, unit_b in [(1, 1), (1e-170, 1e-200), (1e170, 1e200), (1e100, 1e-100)]:
        x, info = solve(a * unit_a, pb.asarray(b * unit_b))
        assert_close(x * (unit_a / unit_b), exact, 1e-8)
        assert info == 0
    assert not pb.any(solve(a, pb.zeros(144))[0])


@pytest.mark.parametrize("solver", SOLVERS)
def test_single_precision_stops_at_rounding(solver):
    matrix = laplacian(20).astype(np.float32)
    x, _ = solver(matrix, np.ones(400, np.float32), rtol=1e-9)
    assert x.dtype == np.float32
    assert_close(x, scipy.sparse.linalg.spsolve(laplacian(20), np.ones(400)), 5e-5)


def test_a_function_of_a_pytree_has_second_derivatives(device):
    def total(s, b):
        def apply(v):
            return {"u": (2 + s * s) * v["u"] + v["z"].real, "z": 3 * v["z"] + pb.sum(v["u"])}

        x, _ = cg(apply, {"u": b, "z": b[0] * 1j}, rtol=1e-13)
        return pb.sum(x["u"] ** 2) + x["z"].imag ** 2

    check_grads(total, [pb.asarray(0.7), pb.asarray([1.0, 2.0])], modes=["rev"])


def test_a_start_and_a_loose_tolerance_leave_the_derivative_alone():
    matrix, b = laplacian(6), RNG.normal(size=36)
    exact = scipy.sparse.linalg.spsolve(matrix, b)
    expected = 1e-20 * scipy.sparse.linalg.spsolve(matrix, np.ones(36))
    for options in [{"x0": exact}, {"atol": 1e-3}, {"rtol": 0.1}]:
        assert_close(pb.grad(lambda b, o=options: 1e-20 * pb.sum(cg(matrix, b, **o)[0]))(b), expected, 1e-5)


@pytest.mark.parametrize("levels", [1, 5])
def test_cg_on_a_large_system_stops_within_a_turn(levels, device):
    """It needs a step for each level, and takes several in a turn."""
    diagonal, b = 1.0 + pb.arange(1 << 14) % levels, pb.ones(1 << 14)
    assert_close(cg(lambda v: diagonal * v, b, maxiter=levels)[0], 1 / diagonal)
    with pytest.raises(pb.ConvergenceError, match=f"after {levels} steps"):
        cg(lambda v: (diagonal + pb.arange(1 << 14) % 7) * v, b, maxiter=levels)[0].tolist()


def test_a_nearly_symmetric_operator_gets_its_own_adjoint():
    a = laplacian(3).toarray() + 1e-3 * np.eye(9, k=1)
    slope = pb.grad(lambda b: pb.sum(cg(a, b, rtol=1e-12)[0]))(np.arange(9.0))
    assert_close(slope, np.linalg.solve(a.T, np.ones(9)), 1e-10)


@pytest.mark.parametrize(
    ("solver", "matrix", "options", "message"),
    [
        (cg, np.diag([1.0, -2, 3]), {}, "not positive definite; use minres"),
        (
            cg,
            np.diag([1.0, 20, 300]),
            {"maxiter": 2},
            r"after 2 steps, with a relative residual of 0\.\d+; raise",
        ),
        (cg, np.diag([1.0, np.nan, 3]), {}, "NaN or infinity"),
        (minres, np.diag([1.0, 0, 3]), {}, "minres (stalled|did not converge)"),
        (gmres, np.diag([1.0, 0, 3]), {}, r"gmres stalled .* 0\.577: A may be singular"),
        (bicgstab, np.array([[0.0, 1, -1], [-1, 0, 2], [1, -2, 0]]), {}, "broke down"),
    ],
)
def test_failures_say_what_to_try(solver, matrix, options, message, device):
    solve = pb.jit(lambda a, b: solver(a, b, **options))
    with pytest.raises(pb.ConvergenceError, match=message):
        solve(pb.asarray(matrix), pb.ones(3))[0].tolist()
    with pb.on_error("nan"):
        x, info = solve(pb.asarray(matrix), pb.ones(3))
        assert pb.all(pb.isnan(x)) and info > 0


def test_bad_arguments():
    with pytest.raises(pb.ShapeError, match="must be square and match"):
        cg(np.eye(3), np.ones(4))
    with pytest.raises(pb.ShapeError, match="vectors must all be"):
        cg(lambda v: v[1:], np.ones(4))
    with pytest.raises(pb.ArgumentError, match="rtol"):
        gmres(np.eye(3), np.ones(3), rtol=-1)
    with pytest.raises(pb.DTypeError, match="in pullback's ops"):
        cg(scipy.sparse.linalg.aslinearoperator(np.eye(3)), np.ones(3))


@pytest.mark.parametrize("side", [5, 47])  # CUDA factors the smaller one as a dense matrix
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_spsolve_and_its_gradient(side, dtype, device):
    size = side * side
    matrix = (laplacian(side) + scipy.sparse.eye_array(size, k=1) / 2 + scipy.sparse.eye_array(size)).astype(
        dtype
    )
    a, b = sparse.csr_array(matrix, device=device), normal(size)(RNG, np.dtype(dtype))
    x, pull = pb.vjp(lambda b: spsolve(a, b), pb.asarray(b))
    assert_close((x, pull(pb.asarray(b))[0]), [scipy.sparse.linalg.spsolve(m, b) for m in (matrix, matrix.T)])
    with pytest.raises(pb.LinAlgError, match="spsolve: the matrix is singular"):
        spsolve(a * (pb.arange(size) != 3), pb.asarray(b)).tolist()


def test_the_backward_pass_reuses_the_factors(monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: calls.append(a) or splu(a))
    pb.jit(pb.hessian(lambda d: pb.sum(spsolve(tridiagonal(d, d[1:]), pb.ones(5)) ** 2)))(RNG.normal(size=5))
    assert len(calls) == 1


def test_linear_operators(device):
    m, v, w = normal(3, 4)(RNG, np.dtype(complex)), RNG.normal(size=4), normal(3, 2)(RNG, np.dtype(complex))
    held, x, y = pb.asarray(m), pb.asarray(v), pb.asarray(w)
    a, b = LinearOperator((3, 4), lambda u: held @ u), aslinearoperator(sparse.csr_array(held.real))
    assert a.dtype == np.complex128
    assert_close(
        (a @ x, a.H @ y, a.T @ y[:, 0], (2j * a - b) @ x, (b.H @ a / 2) @ x, y.T @ a, (1j * b).H @ y),
        (
            m @ v,
            m.conj().T @ w,
            m.T @ w[:, 0],
            (2j * m - m.real) @ v,
            m.real.T @ m @ v / 2,
            w.T @ m,
            -1j * m.real.T @ w,
        ),
    )


def test_a_callback_sees_scipys_iterates_and_none_of_a_derivative():
    matrix, b, ours, theirs, residuals = laplacian(5), RNG.normal(size=25), [], [], []
    pb.grad(lambda b: pb.sum(cg(matrix, b, callback=ours.append)[0]))(b)
    scipy.sparse.linalg.cg(matrix, b, callback=lambda x: theirs.append(x.copy()))
    assert_close(ours, theirs, 1e-10)
    gmres(matrix, b, callback=residuals.append)
    assert residuals == sorted(residuals, reverse=True) and residuals[-1] < 1e-5 < residuals[-2]


def test_a_singular_system_does_not_pass_quietly_for_its_rounding(device):
    differences = np.diff(np.eye(100), axis=0)
    b = np.random.default_rng(0).standard_normal(100)
    expected = pytest.warns(RuntimeWarning, match="cg stopped .* singular")
    if device != "cpu":  # where sums round otherwise, and the iteration may diverge instead
        expected = pytest.raises(
            (RuntimeWarning, pb.ConvergenceError), match=r"cg (stopped|did not converge)"
        )
    with expected:
        float(cg(pb.asarray(differences.T @ differences), pb.asarray(b - b.mean() + 1e-3))[0][0])


@pytest.mark.parametrize(("start", "stop"), [(1.0, 0.0), (-0.5, 1.0)])
def test_expm_multiply_never_runs_a_decay_backwards(start, stop, device):
    rates, b = np.array([-100.0, -1.0]), np.array([1.0, 2.0])
    turn, times = np.array([[0.6, -0.8], [0.8, 0.6]]), np.linspace(start, stop, 4)
    found = expm_multiply(pb.asarray(turn * rates @ turn.T), pb.asarray(b), start, stop, 4)
    for t, state in zip(times, found):
        assert_close(state, turn * np.exp(t * rates) @ turn.T @ b, 1e-11)


def test_expm_multiply_at_no_times(device):
    assert expm_multiply(pb.eye(2), pb.ones(2), 0, 1, 0).shape == (0, 2)
