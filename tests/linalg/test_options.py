"""Bad input, truncation, gauges, and what the programs cost."""

import numpy as np
import pytest

import pullback as pb
from pullback import linalg as la
from pullback.testing import assert_close, to_numpy

SINGULAR, INDEFINITE, NAN = [[1.0, 2], [2, 4]], [[1.0, 2], [2, 1]], [[1.0, 0], [np.nan, 1]]
FAILURES = [
    ("solve", lambda a: la.solve(a, a), SINGULAR),
    ("inv", la.inv, SINGULAR),
    ("matrix_power", lambda a: la.matrix_power(a, -2), SINGULAR),
    ("lu_solve", lambda a: la.lu_solve(la.lu_factor(a), a), SINGULAR),
    ("full_piv_lu_solve", lambda a: la.full_piv_lu_solve(la.full_piv_lu(a), a), SINGULAR),
    ("solve_triangular", lambda a: la.solve_triangular(a, a), [[1.0, 2], [3, 0]]),
    *((name, getattr(la, name), INDEFINITE) for name in ("cholesky", "sqrtm", "logm")),
    *((name, getattr(la, name), NAN) for name in ("cholesky", "eigvalsh", "eigvals", "svdvals", "pinv")),
    *((name, lambda a, name=name: getattr(la, name)(a)[-1], NAN) for name in ("eigh", "eig", "svd", "polar")),
    ("svdvals", la.svdvals, [[np.inf, 0], [0, 1]]),
]


@pytest.mark.parametrize(("name", "f", "bad"), FAILURES, ids=[name for name, *_ in FAILURES])
def test_a_failure_names_the_op_and_the_matrix(name, f, bad, device):
    good = np.array([[[2.0, 1], [1, 3]]] * 6).reshape(2, 3, 2, 2)
    a = good.copy()
    a[1, 2] = bad
    for run in (f, pb.jit(pb.grad(lambda a: pb.sum(abs(f(a)) ** 2 * pb.arange(2))))):
        with pytest.raises(np.linalg.LinAlgError, match=rf"{name}: .* index \(1, 2\)"):
            to_numpy(run(pb.asarray(a)))
    with pb.on_error("nan"):
        result = to_numpy(f(pb.asarray(a)))
    assert np.isnan(result[1, 2]).all()
    assert_close(result[0], f(pb.asarray(good))[0])


def test_the_unused_triangle_may_hold_anything(device):
    a, junk = np.array([[2.0, 1], [1, 3]]), np.array([[0, np.nan], [0, 0]])
    for f in (la.cholesky, la.eigvalsh, la.sqrtm, lambda a: la.solve_triangular(a, pb.ones(2), lower=True)):
        loss = pb.value_and_grad(lambda a, f=f: pb.sum(f(a) ** 3))
        assert_close(loss(pb.asarray(a + junk)), loss(pb.asarray(a)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: la.solve(a[:2], a), pb.ShapeError, "solve.*square"),
        (lambda a: la.inv(a[0]), np.linalg.LinAlgError, "inv.*square"),
        (lambda a: la.solve(a, a[:2]), pb.ShapeError, "solve.*rows"),
        (lambda a: la.solve(pb.stack([a] * 2), pb.stack([a] * 3)), pb.ShapeError, "solve.*broadcast"),
        (lambda a: la.qr(a, "raw"), pb.ArgumentError, "qr: mode"),
        (lambda a: la.eigh(a, "LU"), pb.ArgumentError, "eigh: UPLO"),
        (lambda a: la.eigh(a, broadening=-1), pb.ArgumentError, "eigh: broadening"),
        (lambda a: la.svd_truncated(a, -1), pb.ArgumentError, "svd_truncated: rank"),
        (lambda a: la.matrix_power(a, 0.5), pb.DTypeError, "matrix_power: n"),
        (lambda a: la.norm(a, 3), pb.ArgumentError, "norm: the order"),
        (lambda a: la.norm(a[0], "fro"), pb.ArgumentError, "norm: the order"),
        (lambda a: la.pinv(a, 0.1, rtol=0.1), pb.ArgumentError, "pinv: give at most one"),
        (lambda a: la.spectral_projector(a, subset_by_index=(1, 3)), pb.ArgumentError, "last < 3"),
        (lambda a: la.funm_hermitian(a, pb.sum), pb.ShapeError, "each element"),
        (lambda a: la.lu_solve((a, pb.asarray([0, 7, 2])), a).tolist(), pb.IndexingError, "lu_solve.* 7"),
        (lambda a: la.multi_dot([a]), pb.ShapeError, "multi_dot"),
    ],
)
def test_bad_arguments(call, error, message, device):
    with pytest.raises(error, match=message):
        call(pb.eye(3))


def test_a_cholesky_factor_passes_through_jit(device):
    a = pb.asarray([[2.0, 1j], [-1j, 3]])
    for lower in (False, True):
        assert_close(pb.jit(la.cho_solve)(la.cho_factor(a, lower), a), np.eye(2))


def test_integers_are_computed_in_double_precision(device):
    a = pb.asarray([[2, 0], [0, 4]], pb.int8)
    assert la.inv(a).dtype == la.norm(a).dtype == pb.float64
    assert_close(la.matrix_power(a, 3), np.diag([8, 64]))


SPECTRUM = np.array([4, 2, 2 - 1e-9, 1, 1e-3, 0])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"rank": 2}, 2),
        ({"rank": 9}, 6),
        ({"rank": 0}, 0),
        ({"rtol": 0.01}, 4),
        ({"rank": 5, "atol": 1.5}, 3),
        ({"rank": 2, "multiplet_rtol": 1e-6}, 1),
        ({"rank": 3, "multiplet_rtol": 1e-6}, 3),
        ({"rank": 2, "multiplet_rtol": 0}, 2),
    ],
    ids=str,
)
def test_cuts(options, count, draw, device):
    v = draw.isometry(6, 6)
    a = pb.asarray(v * (SPECTRUM * [1, -1, 1, -1, 1, 1]) @ v.conj().T)
    for f, at in ((la.svd_truncated, 1), (la.eigh_truncated, 0)):
        eager, staged = f(a, **options), pb.jit(lambda a, f=f: f(a, **options))(a)
        width = min(options.get("rank", 6), 6)
        assert int(eager.rank) == int(staged.rank) == count
        assert_close(abs(eager[at]), SPECTRUM[:count])
        assert_close(abs(staged[at]), np.where(np.arange(6) < count, SPECTRUM, 0)[:width])
        assert staged[1 - at].shape == (6, width)
        assert not to_numpy(staged[1 - at])[:, count:].any()
        assert float(eager.discarded) == pytest.approx(np.sum(SPECTRUM[count:] ** 2))


def test_a_batch_is_padded_to_its_widest_member(device):
    a = pb.asarray([np.diag([3.0, 2, 0]), np.diag([3.0, 0, 0])])
    assert_close(la.svd_truncated(a, atol=1).S, np.array([[3.0, 2], [3, 0]]))
    assert pb.vmap(lambda a: la.svd_truncated(a, atol=1).rank)(a).tolist() == [2, 1]


def test_fixed_phases_do_not_depend_on_rounding(device):
    for noise in (-1e-15, 0, 1e-15):
        a = pb.asarray([[2 + noise, 1], [1, 2]])
        assert_close(la.eigh(a, fix_phases=True)[1], np.array([[1, 1], [-1, 1]]) / np.sqrt(2))
        assert_close(la.svd(a, fix_phases=True).Vh, np.array([[1, 1], [1, -1]]) / np.sqrt(2))


def test_check_gauge(draw, device):
    a = pb.asarray(draw(5, 4))
    factors = la.svd(a, full_matrices=False)
    assert_close(la.check_gauge(lambda u, s, vh: u * s @ vh, factors), a)
    for loss in (lambda u, s, vh: u[0, 3].real, lambda u, s, vh: (u[0, 0] * vh[2, 1]).real):
        with pytest.raises(pb.ArgumentError, match="signs or phases"):
            float(pb.jit(lambda factors, loss=loss: la.check_gauge(loss, factors))(factors))


def count(program, name):
    return str(program).count(f"= {name}(")


@pytest.mark.parametrize("f", [la.eigvalsh, la.svdvals])
def test_the_gradient_of_a_spectrum_is_one_product(f):
    program = pb.make_program(pb.value_and_grad(lambda a: pb.sum(f(a) ** 2)), np.eye(3))
    assert (count(program, "contract"), str(program).count("= linalg.")) == (1, 1)


def test_a_solve_and_its_derivatives_share_one_unbatched_factorization():
    hessian = pb.hessian(lambda a: pb.sum(la.solve(a, pb.ones((4, 3, 1))) ** 2))
    lines = [line for line in str(pb.make_program(hessian, np.eye(3))).splitlines() if "lu_factor" in line]
    assert len(lines) == 1
    assert "float64[3,3]" in lines[0]


def test_multi_dot_takes_the_cheapest_order():
    program = pb.make_program(lambda *xs: la.multi_dot(xs), np.ones((9, 2)), np.ones((2, 9)), np.ones((9, 1)))
    assert "[9,9]" not in str(program)


@pytest.mark.parametrize("option", ["subset_by_index", "subset_by_value"])
@pytest.mark.parametrize("value", [1, (1,)])
def test_a_subset_needs_both_its_ends(option, value):
    with pytest.raises(pb.ArgumentError, match=f"spectral_projector: {option} must be a pair"):
        la.spectral_projector(pb.eye(3), **{option: value})
