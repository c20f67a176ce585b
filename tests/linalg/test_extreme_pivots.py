"""Elimination and substitution where a pivot's reciprocal is out of range."""

import numpy as np
import pytest

import pullback as pb
from pullback import linalg as la
from pullback.testing import to_numpy

DTYPES = [np.float64, np.complex64, *(pytest.param(t, marks=pytest.mark.slow) for t in ("f4", "c16"))]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(params=["eager", "compiled"])
def run(request, device):
    def call(f, *arrays):
        xs = [pb.asarray(a) for a in arrays]
        y = f(*xs) if request.param == "eager" else pb.prepare(pb.make_program(f, *xs), device).run(*xs)
        return [to_numpy(x) for x in y] if isinstance(y, tuple) else to_numpy(y)

    return call


def whole_numbers(dtype, *shape):
    """They stay exact however far they are scaled down."""
    parts = np.random.default_rng(0).integers(-8, 9, (2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def system(dtype, n=6):
    """A batch of matrices that need pivoting, and a subnormal scale for all but one of them."""
    a = (whole_numbers(dtype, 3, n, n) + 64 * np.eye(n, dtype=dtype))[:, ::-1]
    small = np.finfo(dtype).tiny / 2**10
    return a, np.array([small, 1, small], np.finfo(dtype).dtype)[:, None, None]


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2**10 * np.finfo(got.dtype).eps * abs(want).max())


def test_lu_and_what_is_built_on_it(dtype, run):
    a, scale = system(dtype)
    x = whole_numbers(dtype, 3, 6, 2)
    close(run(la.solve, a * scale, a @ x * scale), x)
    close(run(la.lu, a * scale)[1], run(la.lu, a)[1])
    close(run(la.slogdet, a * scale)[1], np.linalg.slogdet(a)[1] + 6 * np.log(scale.ravel()))
    close(run(la.full_piv_lu, a * scale)[0][:, 1:, 0], run(la.full_piv_lu, a)[0][:, 1:, 0])


def test_one_subnormal_column_among_ordinary_ones(dtype, run):
    (a, *_), scale = system(dtype)
    graded = a.copy()
    graded[:, 2] *= scale[0, 0]
    close(run(la.lu, graded)[1], run(la.lu, a)[1])


def test_the_adjoint_solve_of_a_gradient(dtype, run):
    a, scale = system(dtype)
    x = whole_numbers(dtype, 3, 6, 1)
    pull = lambda a, ct: pb.vjp(lambda b: la.solve(a, b), ct)[1](ct)[0]  # noqa: E731
    close(run(pull, a * scale, a.conj().mT @ x * scale), x)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("trans", ["N", "C"])
def test_triangular_solves(dtype, run, trans, columns):
    a, scale = system(dtype)
    t, x = np.triu(a[:, ::-1]), whole_numbers(dtype, 3, 6, columns)
    b = (t if trans == "N" else t.conj().mT) @ x
    close(run(lambda t, b: la.solve_triangular(t, b, trans), t * scale, b * scale), x)


def test_a_pivot_whose_reciprocal_is_subnormal(dtype, run):
    huge = np.finfo(dtype).max * (0.75 + 0.75j if np.dtype(dtype).kind == "c" else 0.75)
    t = np.diag(np.full(3, huge, dtype))
    close(run(la.solve_triangular, t, np.diag(np.full(3, huge / 4, dtype))), np.eye(3) / 4)


@pytest.mark.parametrize("lower", [1, 2])
def test_a_banded_solve_is_right_or_raises(dtype, run, lower):
    n, small = 7, np.finfo(dtype).tiny / 2**10
    ab, x = whole_numbers(dtype, lower + 2, n), whole_numbers(dtype, n)
    ab[1] += 64
    a = sum(np.diag(ab[1 - k, max(k, 0) : n + min(k, 0)], k) for k in range(-lower, 2))
    try:
        got = run(lambda ab, b: la.solve_banded((lower, 1), ab, b), ab * small, a @ x * small)
    except pb.LinAlgError as error:
        assert "scale it" in str(error) and lower > 1
    else:
        close(got, x)
