"""`eigsh`, `eigs` and `svds` against dense decompositions."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import pullback as pb
from pullback import sparse
from pullback.sparse.linalg import LinearOperator, eigs, eigsh, svds
from pullback.testing import Case, assert_close, normal

RNG = np.random.default_rng(0)
SIZE = 60  # too large for the dense decomposition


def random(*shape, dtype=float):
    return normal(*shape)(RNG, np.dtype(dtype))


def hermitian(dtype=float):
    a = random(SIZE, SIZE, dtype=dtype)
    return a + a.conj().T


def by_magnitude(a):
    values = np.linalg.eigvals(a)
    return values[np.argsort(-abs(values))][:2]


def product(u, s, vh):
    return u[:, :2] * s[:2] @ vh[:2]


CASES = [
    Case(
        lambda a: eigsh(a + a.mH, 2, which="SA", return_eigenvectors=False),
        normal(5, 5),
        reference=lambda a: np.linalg.eigvalsh(a + a.conj().T)[:2],
        dtypes=["complex128"],
        order=1,
        name="eigsh",
    ),
    Case(
        lambda a: eigs(a, 2, return_eigenvectors=False),
        normal(5, 5),
        reference=by_magnitude,
        dtypes=["complex128"],
        order=0,  # see test_second_derivatives_of_values_and_vectors
        name="eigs",
    ),
    Case(
        lambda a: product(*svds(a, 2)),
        normal(4, 6),
        reference=lambda a: product(*np.linalg.svd(a)),
        dtypes=["float64"],
        order=1,
        name="svds",
    ),
]


@pytest.mark.slow
def test_case(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.parametrize(
    ("dtype", "options", "rank"),
    [
        ("float64", {}, lambda w: -abs(w)),
        ("complex128", {"which": "SA"}, lambda w: w),
        ("float32", {"which": "LA"}, lambda w: -w),
        ("float64", {"which": "BE"}, lambda w: np.minimum(np.arange(SIZE) + 0.5, np.arange(SIZE)[::-1])),
        ("float64", {"sigma": 1.5}, lambda w: abs(w - 1.5)),
    ],
)
def test_eigsh_selects_as_scipy_does(dtype, options, rank, device):
    a = hermitian(dtype)
    exact = np.linalg.eigvalsh(a)
    w, v = eigsh(pb.asarray(a), 3, **options)
    assert w.dtype == exact.dtype
    assert_close(w, np.sort(exact[np.argsort(rank(exact))[:3]]))
    assert_close((pb.asarray(a) @ v, v.mH @ v), (v * w, np.eye(3)), 2000 * np.finfo(dtype).eps)


def ring(size):
    return scipy.sparse.diags_array(
        [-1.0, -1, 2, -1, -1], offsets=[1 - size, -1, 0, 1, size - 1], shape=(size, size)
    )


def test_every_member_of_a_multiplet_is_found_in_any_units(device):
    lowest = pb.jit(lambda a: eigsh(a, 7, which="SA"))
    spectra = [[1] * 5 + [2] * 40 + [3] * 55, [0] * 100, [1] * 100, [-1] * 6 + [*np.linspace(0, 9, 94)]]
    for spectrum, unit in zip(spectra * 2, [1, 1, 1, 1, 1e-200, 1, 1e200, 1e-200]):
        w, v = lowest(pb.asarray(np.diag(spectrum) * float(unit)))
        assert_close((w / unit, v.T @ v), (np.array(spectrum[:7], float), np.eye(7)), 1e-13)


def test_a_large_operator_and_a_start_that_is_another_eigenvector(device):
    side = 48  # enough entries for the search without reorthogonalization

    def laplacian(v, mass):
        return (4 + mass) * v - sum(pb.roll(v, shift, axis) for shift in (1, -1) for axis in (0, 1))

    @pb.jit
    def highest(mass):
        def value(mass):
            w, v = eigsh(lambda v: laplacian(v, mass), 1, which="LA", v0=pb.ones((side, side)))
            return w[0], v

        return pb.value_and_grad(value, has_aux=True)(mass)

    for mass in (0.0, 1.0, 2.0, 3.0):
        (w, v), slope = highest(pb.asarray(mass))
        checkers = (-1.0) ** np.indices((side, side, 1)).sum(0) / side
        assert_close((w, v, slope), (8 + mass, checkers, 1.0), 1e-10)


@pytest.mark.parametrize("sigma", [pytest.param(None, marks=pytest.mark.slow), 0.0])
def test_a_generalized_problem_and_its_gradient(sigma):
    stiffness, weights = ring(SIZE) + scipy.sparse.eye_array(SIZE) / 10, RNG.uniform(1, 2, SIZE)
    w, v = scipy.linalg.eigh(stiffness.toarray(), np.diag(weights))
    chosen = slice(-2, None) if sigma is None else slice(2)

    def total(weights):
        found = eigsh(stiffness, 2, sparse.diags_array(weights), sigma)
        return pb.sum(found[0]), found

    slope, (values, vectors) = pb.grad(total, has_aux=True)(weights)
    assert_close(
        (values, abs(vectors), slope), (w[chosen], abs(v[:, chosen]), -(v[:, chosen] ** 2) @ w[chosen]), 1e-9
    )


@pytest.mark.parametrize(("dtype", "which"), [("float64", "LM"), ("complex128", "SR")])
def test_eigs_finds_copies_too(dtype, which, device):
    similarity = np.eye(SIZE) + random(SIZE, SIZE, dtype=dtype) / 20
    spectrum = np.concatenate([[-5, -5, -5, -4], RNG.uniform(-2, 2, SIZE - 4)])
    a = pb.asarray(similarity * spectrum @ np.linalg.inv(similarity))
    w, v = eigs(a, 4, which=which)
    assert_close((w, a @ v), (spectrum[:4], v * w), 1e-11)
    assert pb.linalg.svdvals(v)[-1] > 1e-3


@pytest.mark.parametrize(("shape", "dtype"), [((SIZE, 70), "complex128")])
def test_svds_is_ascending(shape, dtype, device):
    a = random(*shape, dtype=dtype) * 1e-170
    u, s, vh = np.linalg.svd(a * 1e170)
    left, values, right = svds(sparse.csr_array(a, device=device), 3)
    assert_close(
        (values * 1e170, left * values @ right * 1e170), (s[2::-1], u[:, :3] * s[:3] @ vh[:3]), 1e-11
    )


def losses():
    a, b, weights = hermitian(complex), hermitian(complex), pb.asarray(random(SIZE, 2))
    c, d = np.diag([9.0, 7] + [0] * (SIZE - 2)) + random(SIZE, SIZE) / 3, random(SIZE, SIZE)

    def of(w, v):
        return pb.sum(pb.sin(w.real)) + pb.sum((weights * v).real)

    return {
        "eigsh": lambda t: of(*eigsh(pb.asarray(a) + t * b, 2, which="SA")),
        "eigs": lambda t: of(*eigs(pb.asarray(c) + t * d, 2)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eigsh", "eigs"])
def test_second_derivatives_of_values_and_vectors(name):
    loss, step = losses()[name], 1e-5
    both = pb.jit(pb.value_and_grad(loss))
    above, below, (_, slope) = both(0.1 + step), both(0.1 - step), both(0.1)
    assert_close((slope, pb.hessian(loss)(0.1)), [(x - y) / (2 * step) for x, y in zip(above, below)], 1e-6)


@pytest.mark.slow
def test_ties_follow_the_rules_of_eigh():
    a, direction = ring(SIZE).toarray(), np.diag(RNG.normal(size=SIZE))

    def projected(t, k):
        w, v = eigsh(pb.asarray(a) + t * direction, k, which="SA")
        return pb.sum(w**2) + pb.sum(v[3] * v[7])

    step = 1e-7
    assert_close(pb.grad(projected)(0.0, 3), (projected(step, 3) - projected(-step, 3)) / (2 * step), 1e-5)
    with pytest.warns(pb.DegenerateSpectrumWarning, match="k cuts through a multiplet"):
        assert pb.isfinite(pb.grad(projected)(0.0, 2))
    with pytest.warns(pb.DegenerateSpectrumWarning, match="k cuts through a multiplet"):
        pb.grad(lambda d: eigsh(pb.diag(d), 1, return_eigenvectors=False)[0])(
            np.minimum(np.arange(SIZE), 58.0)
        )


def test_failures(device):
    a = pb.asarray(ring(400).toarray())
    with pytest.raises(
        pb.ConvergenceError, match=r"eigsh did not converge after 2 restarts, .* of 0\.\d+; raise"
    ):
        eigsh(a, 1, maxiter=2)[0].tolist()
    with pb.on_error("nan"):
        assert pb.all(pb.isnan(eigsh(a, 1, maxiter=2)[0]))
    with pytest.raises(pb.ConvergenceError, match="NaN or infinity"):
        eigsh(a * np.nan, 1, maxiter=2)[0].tolist()
    with pytest.raises(pb.ArgumentError, match="not Hermitian; use eigs"):
        eigsh(pb.triu(a), 1, maxiter=2)[0].tolist()
    with pytest.raises(pb.ArgumentError, match="0 < k <= 400"):
        eigsh(a, 401)
    with pytest.raises(pb.ArgumentError, match="pass v0"):
        eigsh(lambda v: v)
    assert eigsh(LinearOperator((3, 3), lambda v: 2 * v), 1)[0].dtype == np.float64


def test_svds_says_what_it_cannot_resolve():
    left, right = (np.linalg.qr(random(SIZE, SIZE))[0] for _ in range(2))
    values = pb.jit(lambda s: svds(pb.asarray(left) * s @ right, 3, return_singular_vectors=False))
    assert_close(values(np.eye(SIZE)[0]), np.array([0, 0, 1]))
    with pytest.warns(RuntimeWarning, match="not resolved"):
        values(np.concatenate([[1], np.linspace(1e-10, 1e-11, SIZE - 1)]))


def test_an_operator_that_closes_over_its_matrix_tells_the_device():
    engine = pb.CpuEngine()
    diagonal = pb.asarray([1.0, 3, 2], device=engine)
    w, v = eigsh(LinearOperator((3, 3), lambda x: diagonal * x), 1)
    assert w.tolist() == [3] and v.device is engine


@pytest.mark.parametrize(("solver", "size"), [(eigsh, 500), (eigsh, 2100), (eigs, 500)])
def test_a_lone_value_does_not_hide_a_larger_one_at_the_crowded_end(solver, size):
    spectrum = np.concatenate([[10], np.linspace(-10.001, 0, size)])
    assert_close(solver(sparse.diags_array(spectrum), 1, return_eigenvectors=False), spectrum[1:2], 1e-12)


@pytest.mark.parametrize("solver", [eigsh, eigs])
def test_a_shift_on_an_eigenvalue_warns(solver, device):
    differences = np.diff(np.eye(30), axis=0)
    with pytest.warns(RuntimeWarning, match="sigma is so near"):
        solver(pb.asarray(differences.T @ differences), 3, sigma=-1e-13, return_eigenvectors=False).tolist()


def test_both_ends_in_one_multiplet_warn(device):
    with pytest.warns(pb.DegenerateSpectrumWarning, match="both ends"):
        eigsh(pb.asarray(np.diag([0.0, 0, 0, 0, 1])), 4, which="BE")[1].tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"A": np.triu(np.ones((4, 4))) + np.diag([0, 1, 2, 3]), "M": np.eye(4)},
            pb.ArgumentError,
            "not Hermitian",
        ),
        ({"M": np.diag([1.0, 1, 1, -1])}, pb.LinAlgError, "eigsh: M is not positive definite"),
        ({"sigma": 0}, pb.LinAlgError, "eigsh: A - sigma \\* M, or M, is singular"),
        ({"k": 5, "which": "BE"}, pb.ArgumentError, "k <= 4"),
    ],
)
def test_eigsh_names_what_is_wrong_with_its_problem(options, error, message):
    with pytest.raises(error, match=message):
        eigsh(**{"A": np.diag([0.0, 1, 2, 3]), "k": 1, **options})


@pytest.mark.parametrize("solver", [eigsh, eigs])
def test_a_given_inverse_is_checked(solver, device):
    spectrum = np.arange(1.0, 31)
    a = pb.asarray(np.diag(1e-9 * spectrum))

    def nearest(**options):
        return float(solver(a, 1, return_eigenvectors=False, **options)[0].real)

    def inverse(shift):
        return pb.asarray(np.diag(1e9 / (spectrum - shift)))

    assert_close(nearest(sigma=7.1e-9, OPinv=inverse(7.1)), 7e-9, 1e-12)

    def component(t, given):
        tilted = a + 1e-9 * t * pb.ones((30, 30))
        exact = pb.linalg.inv(tilted - 7.1e-9 * pb.eye(30)) if given else None
        return abs(solver(tilted, 1, sigma=7.1e-9, OPinv=exact)[1][0, 0]) ** 2

    assert_close(pb.grad(component)(0.1, True), pb.grad(component)(0.1, False), 1e-8)
    with pytest.warns(RuntimeWarning, match="OPinv is not the inverse of A - sigma"):
        nearest(sigma=7.1e-9, OPinv=inverse(7.2))
    with pytest.warns(RuntimeWarning, match="Minv not that of M"):
        nearest(M=2 * pb.eye(30), Minv=pb.eye(30))
