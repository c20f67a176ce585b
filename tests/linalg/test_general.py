"""Functions of general matrices, Pfaffians, banded systems and variants of factorizations, against SciPy."""

import warnings

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg as la
from pullback.linalg.determinants import Product
from pullback.linalg.schur import eig_by_schur
from pullback.testing import assert_close, check_grads, to_numpy

ROTATION = np.array([[0.6, -0.8], [0.8, 0.6]])
GENERAL = {"sqrtm": lambda a: la.sqrtm(a, hermitian=False), "logm": lambda a: la.logm(a, hermitian=False)}


@pytest.mark.parametrize("name", GENERAL)
def test_general_functions_agree_with_scipy(name, draw, device):
    basis, cycle = draw(5, 5), np.roll(np.eye(5), 1, 0)
    jordan = basis @ (2 * np.eye(5) + np.eye(5, k=1)) @ np.linalg.inv(basis)
    a = np.stack([draw(5, 5) + 5 * np.eye(5), jordan, cycle, np.eye(5), np.triu(np.ones((5, 5)))])
    expected = np.stack([getattr(scipy.linalg, name)(x) for x in a])
    got = GENERAL[name](pb.asarray(a))
    assert got.dtype == a.dtype
    assert_close(got, expected if a.dtype.kind == "c" else expected.real, 1e-12)
    large = draw(45, 45)
    assert_close(pb.jit(GENERAL[name])(pb.asarray(large + 0j)), getattr(scipy.linalg, name)(large), 1e-11)


@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.slow
def test_general_functions_have_derivatives_at_ties_and_defects(name, draw, device):
    for a in (draw(2, 2) + 3 * np.eye(2), np.eye(2), np.array([[2.0, 1], [0, 2]])):
        check_grads(GENERAL[name], [a.astype(draw(1).dtype)])


def test_negative_zero_and_extreme_eigenvalues(device):
    root, log = GENERAL.values()
    a = ROTATION @ np.diag([-4.0, 9]) @ ROTATION.T
    assert_close(root(pb.asarray(a + 0j)), ROTATION @ np.diag([2j, 3]) @ ROTATION.T)
    assert_close(log(pb.asarray(-np.eye(2) + 0j)), np.pi * 1j * np.eye(2))
    assert_close(root(pb.ones((4, 4))), np.full((4, 4), 0.5), 1e-6)  # the root of a rounding error is 1e-8
    assert_close(root(pb.asarray(np.diag([0.0, 4, 0, 1e-40]))) ** 2, np.diag([0.0, 4, 0, 1e-40]))
    for unit in (1e-200, 1e200):
        assert_close(root(pb.asarray(unit * ROTATION)), unit**0.5 * scipy.linalg.sqrtm(ROTATION))
    assert_close(log(pb.asarray(ROTATION, "float32")), scipy.linalg.logm(ROTATION).astype("float32"))
    assert root(pb.zeros((3, 0, 0))).shape == log(pb.zeros((3, 0, 0))).shape == (3, 0, 0)
    for f, bad, message in (
        (root, a, "not real"),
        (log, a, "not real"),
        (root, [[0.0, 1], [0, 0]], "no accurate root"),
        (log, np.ones((2, 2)), "singular"),
        (log, [[np.nan, 0], [0, 1]], "not finite"),
    ):
        with pytest.raises(pb.LinAlgError, match=message):
            to_numpy(f(pb.asarray(bad)))


@pytest.mark.parametrize(
    "f", [la.sqrtm, la.logm, la.inv_sqrtm, lambda a, **kw: la.funm_hermitian(a, pb.exp, **kw)]
)
def test_reading_one_triangle_of_a_general_matrix_warns(f, device):
    a = pb.asarray([[0.8, -0.6], [0.6, 0.8]])
    for run in (f, pb.jit(f), lambda a: f(pb.tril(a))):
        with pytest.warns(UserWarning, match="not Hermitian"):
            to_numpy(run(a))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(f(a, hermitian=True), f(abs(a)))


def test_solve_sylvester(draw, device):
    a, b, q = draw(2, 4, 4), np.eye(3) + np.eye(3, k=1), draw(4, 3)
    x = to_numpy(la.solve_sylvester(*map(pb.asarray, (1e-170 * a, 1e-170 * b, 1e-170 * q))))
    assert x.dtype == a.dtype
    assert_close(x, np.stack([scipy.linalg.solve_sylvester(one, b + 0 * one[0, 0], q) for one in a]), 1e-12)
    check_grads(la.solve_sylvester, [a[0, :2, :2], b, q[:2]])
    with pytest.raises(pb.LinAlgError, match="shares an eigenvalue"):
        to_numpy(la.solve_sylvester(pb.eye(2), -pb.eye(2), pb.eye(2)))
    with pytest.raises(pb.ShapeError, match="solve_sylvester: q"):
        la.solve_sylvester(pb.eye(2), pb.eye(3), pb.eye(2))


def test_generalized_eigh(draw, device):
    a, x = draw(2, 4, 4), draw(4, 4)
    b = x @ x.conj().T + np.eye(4)
    w, v = map(to_numpy, la.eigh(pb.asarray(a), "U", b=pb.asarray(b)))
    assert_close(w[1], scipy.linalg.eigvalsh(a[1], b, lower=False))
    assert_close(v[1].conj().T @ b @ v[1], np.eye(4))
    check_grads(lambda a, b: (la.eigh(a, b=b, fix_phases=True), la.eigvalsh(a, b=b)), [a[0], b])
    with pytest.raises(pb.LinAlgError, match=r"eigh, for b: .* not positive definite"):
        to_numpy(la.eigh(pb.eye(2), b=-pb.eye(2))[0])


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_positive_qr_and_rq(shape, draw, device):
    a = draw(*shape)
    for mode in ("full", "economic"):
        assert_close(tuple(la.rq(pb.asarray(a), mode)), scipy.linalg.rq(a, mode=mode))
        q, r = la.qr(pb.asarray(a), mode, positive=True)
        assert_close(q @ r, a)
        assert (to_numpy(la.diagonal(r)).real > 0).all()
    assert_close(la.qr(pb.asarray(a), "r", positive=True), r)
    assert_close(la.rq(pb.asarray(a), "r"), scipy.linalg.rq(a, mode="r"))
    a[0, 0] = 0  # where Householder's signs jump
    check_grads(lambda a: (la.qr(a, positive=True), la.rq(a, "economic", positive=True)), [a], order=1)


@pytest.mark.parametrize("shape", [(5, 4), (3, 5)])
def test_null_space(shape, draw, device):
    def projector(x, y):
        basis = la.null_space(x @ y, 1e-10)
        return basis @ basis.mH

    x, y = draw(shape[0], 2), draw(2, shape[1])
    expected = scipy.linalg.null_space(x @ y)
    assert la.null_space(pb.asarray(x @ y)).shape == expected.shape
    for f in (projector, pb.jit(projector)):
        assert_close(f(pb.asarray(x), pb.asarray(y)), expected @ expected.conj().T)
    check_grads(projector, [x, y])
    assert [la.null_space(a).shape for a in (pb.eye(2), pb.zeros((1, 2)), pb.zeros((0, 2)))] == [
        (2, 0),
        (2, 2),
        (2, 2),
    ]


def matchings(a):
    """The Pfaffian by its definition."""
    n = a.shape[0]
    others = [[k for k in range(1, n) if k != j] for j in range(1, n)]
    return (
        sum((-1) ** j * a[0, j + 1] * matchings(a[rest][:, rest]) for j, rest in enumerate(others))
        if n
        else 1
    )


@pytest.mark.slow
def test_pfaffian_has_two_exact_derivatives_at_every_rank(draw, device):
    for rank in (0, 1, 2, 3):
        x = draw(6, rank) @ draw(rank, 6)
        assert abs(complex(la.pfaffian(pb.asarray(x - x.T))) - matchings(x - x.T)) < 1e-12
        check_grads(lambda a: la.pfaffian(a) + pb.sum(a * a), [x - x.T])
    x = draw(3, 40, 40)
    assert_close(pb.jit(la.pfaffian)(pb.asarray(x - x.mT)) ** 2, np.linalg.det(x - x.mT), 1e-11)
    assert [float(la.pfaffian(pb.ones((n, n)))) for n in (0, 3)] == [1, 0]
    graded = np.kron(np.diag([1e200, 1e200, 1e-200, -1e-200]), [[0, 1], [-1, 0]])
    assert float(la.pfaffian(pb.asarray(graded))) == pytest.approx(-1)


def test_block_diag(device):
    parts = [np.ones((2, 3)), np.array([1j, 2]), np.zeros((0, 2)), np.array(4.0)]
    assert_close(la.block_diag(*map(pb.asarray, parts)), scipy.linalg.block_diag(*parts))
    assert la.block_diag(pb.ones((5, 1, 2)), pb.eye(2)).shape == (5, 3, 4)
    assert la.block_diag().shape == (1, 0)
    check_grads(la.block_diag, parts[:2], order=1)


def test_the_gradient_of_a_large_determinant_at_any_rank(draw, device):
    n = 40
    u, v = draw.isometry(n, n), draw.isometry(n, n)
    phase = np.linalg.det(u) * np.linalg.det(v)
    for small in (0.5, 1e-9, 0):
        values = np.append(np.full(n - 1, 1.0), small)
        cofactors = phase * u.conj() * np.append(np.full(n - 1, small), 1) @ v.conj()
        assert_close(pb.grad(lambda a: la.det(a).real)(pb.asarray(u * values @ v)), cofactors.conj(), 1e-12)
    assert_close(
        pb.grad(la.det)(pb.asarray(np.diag(np.arange(n) > 0) * 1.0)), np.diag(np.arange(n) == 0) * 1.0
    )
    assert_close(pb.grad(la.det)(1e-8 * pb.eye(n) * 1.1), 1.1e-8 ** (n - 1) * np.eye(n), 1e-9)


@pytest.mark.parametrize("bands", [(1, 1), (0, 0), (2, 1), (0, 3), (9, 8)], ids=str)
def test_solve_banded(bands, draw, device):
    lower, upper = bands
    ab, b = draw(3, lower + upper + 1, 7), draw(3, 7, 2)
    i, j = np.indices((7, 7))
    inside = (i - j <= lower) & (j - i <= upper)
    dense = np.where(inside, ab[:, np.where(inside, upper + i - j, 0), j], 0)
    row = np.arange(ab.shape[1])[:, None] + np.arange(7) - upper
    spoiled = pb.asarray(np.where((row < 0) | (row > 6), np.nan, ab))  # the corners are not read
    assert_close(la.solve_banded(bands, spoiled, pb.asarray(b)), np.linalg.solve(dense, b), 1e-11)
    shared = pb.vmap(lambda y: la.solve_banded(bands, spoiled[0], y))(pb.asarray(b[..., 0]))
    assert_close(shared, np.linalg.solve(dense[0], b[..., :1])[..., 0], 1e-11)
    ab[0, upper] += 4
    check_grads(lambda ab, b: la.solve_banded(bands, ab, b), [ab[0], b[0, :, 0]], order=1 + (lower == 2))


@pytest.mark.parametrize("upper", [1, 2])
def test_a_banded_system_pivots_and_fails_alone(upper, device):
    ab = np.zeros((3, upper + 2, 4))
    ab[:, upper - 1] = ab[:, -1] = 1  # the diagonal is zero
    ab[1] = 0
    with pytest.raises(pb.LinAlgError, match=r"solve_banded: .* \(1,\) is singular"):
        to_numpy(la.solve_banded((1, upper), pb.asarray(ab), pb.ones(4)))
    with pb.on_error("nan"):
        x = to_numpy(la.solve_banded((1, upper), pb.asarray(ab), pb.ones(4)))
    np.testing.assert_array_equal(x, [[0, 1, 1, 0], [np.nan] * 4, [0, 1, 1, 0]])
    assert la.solve_banded((1, upper), 2 * pb.ones((upper + 2, 1)), pb.ones(1)).tolist() == [0.5]
    with pytest.raises(pb.ShapeError, match="rows"):
        la.solve_banded((2, 2), pb.asarray(ab), pb.ones(4))


def test_the_second_method_of_eig(draw, device):
    a = np.stack([draw(9, 9), 1e-200 * draw(9, 9), np.ones((9, 9)), np.eye(9), np.zeros((9, 9))])
    w, v, info = map(to_numpy, eig_by_schur(pb.asarray(np.concatenate([a, a[:1] * np.nan])), vectors=True))
    assert (info != 0).tolist() == [False] * 5 + [True]
    assert_close(np.linalg.norm(v[:5], axis=-2), np.ones((5, 9)))
    for one, values, vectors in zip(a, w, v):
        assert abs(one @ vectors - vectors * values).max() <= 1e-13 * abs(one).max()
        assert np.linalg.cond(vectors) < 1e4


@pytest.mark.gpu
def test_eig_takes_its_second_method_when_its_check_fails(monkeypatch):
    monkeypatch.setattr("pullback.linalg.cuda.eig._RESIDUAL_POWER", 9)
    a = np.random.default_rng(0).standard_normal((23, 23))
    w, v = map(to_numpy, la.eig(pb.asarray(a, device="cuda:0")))
    assert_close(a @ v, v * w, 1e-12)


def test_a_condition_number_does_not_depend_on_units(device):
    assert float(la.cond(pb.asarray(np.diag([1e-300, 1e-310])), 1)) == pytest.approx(1e10)


def test_the_general_root_of_a_singular_matrix_has_a_slope_at_constant_rank(device):
    def corner(t):
        x = pb.stack([2 + 0 * t, t])
        return la.sqrtm(pb.outer(x, x), hermitian=False)[0, 1]  # 2 t / |x|

    assert_close(pb.grad(corner)(0.0), np.array(1.0))
    assert_close(pb.grad(corner)(1.5), np.array(8 / 2.5**3), 1e-6)
    with pytest.warns(pb.DegenerateSpectrumWarning, match="sqrtm: a second derivative"):
        to_numpy(pb.hessian(corner)(0.0))


def test_a_long_product_of_pivots_stays_in_range(device):
    pivots = np.repeat([[1.4, 0.5], [0.7, 0.7], [1.42, 1.42]], [2200, 1068], axis=1)
    got = Product.factors(pb.asarray(pivots)).total().value(pb.ones(1))
    assert got[:, 0].tolist() == pytest.approx([np.exp(np.log(pivots[0]).sum()), 0, np.inf])


@pytest.mark.parametrize("name", GENERAL)
def test_a_defect_on_the_branch_cut_is_an_error(name, device):
    """Rounding splits the eigenvalue across the cut, and the result would have entries of 1e7."""
    a = np.array([[-1, 1], [-1e-16, -1]])
    with pytest.raises(pb.LinAlgError, match="defective"):
        to_numpy(GENERAL[name](pb.asarray(ROTATION @ a @ ROTATION.T)))
    assert_close(GENERAL[name](pb.asarray(np.triu(a) + 0j)), getattr(scipy.linalg, name)(np.triu(a) + 0j))


def test_solve_sylvester_sees_an_eigenvalue_that_is_shared_within_rounding(device):
    rng = np.random.default_rng(0)
    a, b = (pb.asarray(x - x.mean(0)) for x in (rng.standard_normal((4, 4)), rng.standard_normal((3, 3))))
    with pytest.raises(pb.LinAlgError, match="shares an eigenvalue"):
        to_numpy(la.solve_sylvester(a, b, pb.ones((4, 3))))
    graded = pb.asarray(np.diag([1, 1e-30]))
    assert_close(la.solve_sylvester(graded, graded, 2 * graded), np.eye(2))


def test_solve_sylvester_sees_a_shared_eigenvalue_that_rounding_moves_far(device):
    rng = np.random.default_rng(0)
    for coupling in 0.0, 30.0, 3000.0:
        turn = np.linalg.qr(rng.standard_normal((3, 3)))[0]
        a = pb.asarray(turn @ np.array([[1, coupling, 0], [0, 2, coupling], [0, 0, 3]]) @ turn.T)
        with pytest.raises(pb.LinAlgError, match="shares an eigenvalue"):
            to_numpy(la.solve_sylvester(a, -pb.eye(1), pb.ones((3, 1))))
    with pytest.warns(RuntimeWarning, match="nearly shares"):
        to_numpy(la.solve_sylvester(pb.diag(pb.arange(1.0, 4)), -pb.eye(1) + 1e-13, pb.ones((3, 1))))
    assert_close(la.solve_sylvester(a, -pb.eye(1) / 2, pb.zeros((3, 1))), np.zeros((3, 1)))
    graded = pb.asarray(np.diag([1, 1e-30]))
    assert_close(la.solve_sylvester(graded, graded, pb.ones((2, 2))), np.array([[0.5, 1], [1, 0.5e30]]))
