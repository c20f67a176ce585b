"""Singular and empty matrices, and extreme scales."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg as la
from pullback.testing import assert_close, check_grads, to_numpy


def leibniz(a):
    n = a.shape[0]
    return sum(
        round(np.linalg.det(np.eye(n)[list(order)])) * math.prod(a[i, j] for i, j in enumerate(order))
        for order in itertools.permutations(range(n))
    )


@pytest.mark.parametrize("n", [2, 3, 4])
def test_det_has_two_exact_derivatives_at_every_rank(n, draw, device):
    deficient = [draw(n, rank) @ draw(rank, n) for rank in range(n)]
    exact = [np.eye(n, k=1), np.eye(n, k=2), np.diag(2.0 * np.eye(n)[1]), np.ones((n, n))]
    for a in deficient + [x.astype(deficient[0].dtype) for x in exact]:
        check_grads(la.det, [a])
        x, dx = pb.asarray(a), pb.asarray(draw(n, n))
        got, want = (pb.jvp(pb.grad(lambda a, f=f: f(a).real), (x,), (dx,)) for f in (la.det, leibniz))
        np.testing.assert_allclose(to_numpy(pb.stack(got)), to_numpy(pb.stack(want)), atol=1e-13)


@pytest.mark.parametrize("n", [3, 4])
def test_det_has_a_third_derivative_where_it_is_not_zero(n, draw, device):
    check_grads(la.det, [draw(n, n)], order=3, modes=["rev"])


def test_a_small_det_has_a_third_derivative_at_zero(device):
    assert pb.grad(pb.grad(pb.grad(lambda t: la.det(t * pb.eye(3)))))(0.0) == 6


def test_det_stays_in_range(device):
    assert float(la.det(pb.asarray(np.diag([1e200, 1e200, 1e-200, 1e-200])))) == pytest.approx(1)
    gradient = pb.grad(la.det)(pb.asarray(np.diag([1e-200, 2e-200])))
    assert_close(gradient, np.diag([2e-200, 1e-200]))
    gradient = pb.grad(la.det)(pb.asarray(np.diag([1e-200, 1e-200, 1e200, 1e100])))
    np.testing.assert_allclose(to_numpy(gradient), np.diag([1e100, 1e100, 1e-300, 1e-200]), rtol=1e-13)
    assert not pb.any(pb.grad(la.det)(pb.full((3, 3), 1e25, pb.float32)))
    assert float(la.det(pb.asarray([[0, 2], [3, 1]]))) == -6


def test_slogdet_of_a_singular_matrix_spoils_only_its_own_gradient(device):
    a = pb.asarray([np.diag([2.0, 4]), np.zeros((2, 2))])
    assert_close(la.slogdet(a), (np.array([1.0, 0]), np.array([np.log(8), -np.inf])))
    assert_close(
        pb.grad(lambda a: la.slogdet(a)[1][0])(a), np.array([np.diag([0.5, 0.25]), np.zeros((2, 2))])
    )


@pytest.mark.parametrize("shape", [(5, 4), (4, 4), (4, 5)])
@pytest.mark.parametrize("exactly", [False, True])
def test_factorizations_differentiate_their_independent_part(shape, exactly, draw, device):
    a = draw(shape[0], 2) @ draw(2, shape[1]) * ((np.arange(shape[1]) < 2) | (not exactly))

    def leading(a, pivoting=False):
        q, r = la.qr(a, pivoting=pivoting)[:2]
        return q[:, :2], r[:2, :2]

    check_grads(leading, [a])
    check_grads(lambda a: la.qr(a).R[:2], [a], order=1)
    check_grads(lambda a: leading(a, pivoting=True), [a], order=1)
    check_grads(lambda a: (la.full_piv_lu(a).lu[:2, :2], la.lu_factor(a)[0][:2]), [a], order=1)
    if shape[0] <= shape[1]:
        check_grads(lambda a: pb.matmul(*la.qr(a)), [a], order=1)


def test_a_large_cholesky_derivative_matches_its_closed_form(draw, device):
    n = 301 if device == "cpu" else 1101  # large enough to be split into blocks
    x = draw(n, 20)
    a = x @ x.conj().T / n + np.eye(n)
    gradient = pb.grad(lambda a: pb.sum(pb.log(la.diagonal(la.cholesky(a + a.mH)).real)))(pb.asarray(a / 2))
    assert_close(gradient, np.linalg.inv(a))
    check_grads(la.cholesky, [a], order=1)


def test_pinv_and_lstsq_are_exact_at_constant_rank(draw, device):
    left, right = draw.isometry(5, 2), draw.isometry(4, 2).T  # so the two values are tied too
    check_grads(lambda x, y: la.pinv(x @ y), [left, right])
    check_grads(lambda x, y, b: la.lstsq(x @ y, b, rcond=1e-10)[:2], [left, right, draw(5)])


def test_sqrtm_is_exact_at_constant_rank(draw, device):
    def exact(x):
        return x @ la.inv_sqrtm(x.mH @ x) @ x.mH

    x, dx = pb.asarray(draw(5, 2)), pb.asarray(draw(5, 2))
    got, want = (
        pb.jvp(lambda x, f=f: pb.jvp(f, (x,), (dx,))[1], (x,), (dx,))
        for f in (lambda x: la.sqrtm(x @ x.mH), exact)
    )
    assert_close(got, want, 1e-6)  # the root of a rounding error is 1e-8


def test_lstsq_has_a_small_residual_for_an_ill_conditioned_fit(device):
    t = np.linspace(0, 1, 50)
    a = np.vander(t, 14)
    x = la.lstsq(pb.asarray(a), pb.asarray(np.exp(t))).solution
    assert abs(a @ to_numpy(x) - np.exp(t)).max() < 1e-13


@pytest.mark.parametrize("transform", [pb.vmap, lambda f: pb.jit(pb.vmap(f))], ids=["vmap", "jit"])
def test_expm_holds_at_any_norm(transform, device):
    angles = np.array([0, 1e-12, 0.5, 40, 1e4])
    turn = pb.asarray([[0.0, -1], [1, 0]])
    value, slope = transform(pb.value_and_grad(lambda t: la.expm(t * turn)[1, 0]))(pb.asarray(angles))
    np.testing.assert_allclose(to_numpy(value), np.sin(angles), rtol=1e-10)
    np.testing.assert_allclose(to_numpy(slope), np.cos(angles), rtol=1e-10)
    hard = np.array(
        [[[1, 1e100], [0, -1]], [[-1e12, 0], [0, -1]], [[-600, 1], [0, -600]], [[-1e300, 0], [0, 0]]]
    )
    want = [
        [[np.e, 1e100 * np.sinh(1)], [0, 1 / np.e]],
        [[0, 0], [0, 1 / np.e]],
        np.exp(-600) * np.array([[1, 1], [0, 1]]),
        [[0, 0], [0, 1]],
    ]
    np.testing.assert_allclose(to_numpy(transform(la.expm)(pb.asarray(hard))), want, rtol=1e-12)


def test_expm_derivative_at_any_scale_of_tangent(draw, device):
    a, e = 10 * draw(4, 4), draw(4, 4)
    for scale in (1e-200, 1, 1e200):
        got = pb.jvp(la.expm, (pb.asarray(a),), (pb.asarray(scale * e),))[1]
        assert_close(got, scale * scipy.linalg.expm_frechet(a, e)[1], 1e-12)
    assert np.isnan(to_numpy(la.expm(pb.asarray([[np.nan, 1], [0, np.inf]])))).any()


@pytest.mark.parametrize(("dtype", "scale"), [("float64", 1e-300), ("float64", 3e307), ("complex64", 1e-35)])
@pytest.mark.parametrize("p", [2, 3, -2])
def test_norms_stay_in_range(dtype, scale, p, device):
    x = np.array([3.0, -4])
    value, gradient = pb.value_and_grad(lambda x: la.norm(x, p))(pb.asarray(scale * x, dtype))
    size = np.linalg.norm(x, p)
    assert_close((value, gradient), (np.array(scale * size), np.sign(x) * (abs(x) / size) ** (p - 1)))


@pytest.mark.parametrize("ord", ["fro", "nuc", 1, 2, -2, np.inf])
def test_norms_have_derivative_zero_at_zero(ord, device):
    assert_close(pb.grad(lambda x: la.matrix_norm(x, ord=ord))(pb.zeros((2, 3))), np.zeros((2, 3)))


def test_the_two_norm_is_smooth_at_a_zero_entry(draw, device):
    check_grads(la.vector_norm, [draw(3) * [1, 0, 1]])
    check_grads(lambda x: la.vector_norm(x, ord=4), [draw(3) * [1, 0, 1]])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_spectral_derivatives_stay_in_range(scale, draw, device):
    a, weights = pb.asarray(draw(4, 3)), pb.asarray(draw(4, 3))

    def loss(a, unit):
        u, _, vh = la.svd(a, full_matrices=False)
        return pb.sum(weights * (u @ vh + la.low_rank(a, 2) / unit + la.polar(a).U + la.qr(a).Q)).real

    assert_close(pb.grad(loss)(a * scale, scale) * scale, pb.grad(loss)(a, 1.0), 1e-12)


def test_cond_of_a_singular_matrix_is_infinite(device):
    a = pb.asarray([np.zeros((2, 2)), np.diag([1.0, 0]), np.diag([1.0, 4])])
    for p in (None, 1, np.inf):
        assert la.cond(a, p).tolist() == [np.inf, np.inf, 4]


SQUARE_ONLY = "inv cholesky det slogdet eigh eigvalsh eig eigvals expm sqrtm logm eigh_truncated"
ANY_SHAPE = (
    "lu lu_factor full_piv_lu qr svd svdvals pinv polar low_rank svd_truncated matrix_norm matrix_rank"
)


@pytest.mark.parametrize("name", f"{SQUARE_ONLY} {ANY_SHAPE}".split())
def test_empty_shapes(name, device):
    f, shapes = (
        getattr(la, name),
        [(0, 2, 2), (2, 0, 0), *([(2, 0), (0, 2)] if name in ANY_SHAPE.split() else [])],
    )

    def total(a):
        return sum((pb.sum(y).real for y in pb.tree.leaves(f(a)) if y.dtype.kind in "fc"), pb.sum(a))

    for shape in shapes:
        a = pb.zeros(shape)
        if hasattr(np.linalg, name) and name != "matrix_rank":
            assert_close(pb.tree.leaves(f(a)), pb.tree.leaves(getattr(np.linalg, name)(np.zeros(shape))))
        assert pb.jit(pb.grad(total))(a).shape == shape
        assert float(pb.jvp(total, (a,), (a,))[1]) == 0


def test_empty_systems(device):
    assert la.solve(pb.zeros((0, 0)), pb.zeros((4, 0, 2))).shape == (4, 0, 2)
    assert la.lu_solve(la.lu_factor(pb.zeros((2, 0, 0))), pb.zeros(0)).shape == (2, 0)
    assert la.solve_triangular(pb.eye(2), pb.zeros((0, 2, 1))).shape == (0, 2, 1)
    assert_close(la.lstsq(pb.zeros((0, 2)), pb.zeros(0)).solution, np.zeros(2))
