"""Every function of the family against NumPy or SciPy, with its derivatives, `vmap` and `jit`."""

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg as la
from pullback.compiler.simplify import simplify
from pullback.testing import Case, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*is not Hermitian")  # differences perturb both triangles

WIDEST = ["complex128"]


def adjoint(a):
    return a.conj().mT


def with_spectrum(values, m, n=None, batch=(2,)):
    """Random matrices with these singular values; Hermitian, with these eigenvalues, without `n`."""

    def draw(rng, dtype):
        u, v = (np.linalg.qr(normal(*batch, size, len(values))(rng, dtype))[0] for size in (m, n or m))
        return (u * np.array(values) @ adjoint(v if n else u)).astype(dtype)

    return draw


def dominant(rng, dtype):
    return (normal(2, 3, 3)(rng, dtype) / 4 + np.diag([2, -3, 5])).astype(dtype)


def each(f):
    """`f` of one matrix per operand, mapped over the first axis."""

    def mapped(*arrays):
        results = [f(*xs) for xs in zip(*arrays)]
        return tuple(map(np.stack, zip(*results))) if isinstance(results[0], tuple) else np.stack(results)

    return mapped


def phases(v):
    return np.sign(np.take_along_axis(v, abs(v).argmax(-2, keepdims=True), -2))


def eigh(a, UPLO="L"):
    w, v = np.linalg.eigh(a, UPLO)
    return w, v / phases(v)


def svd(a, keep=None):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (u / phases(u))[..., :keep], s[..., :keep], (phases(u).mT * vh)[..., :keep, :]


def by_real_part(w, v=None, xp=pb):
    order = xp.argsort(w.real, axis=-1)
    w = xp.take_along_axis(w, order, axis=-1)
    return w if v is None else (w, xp.take_along_axis(v, order[..., None, :], axis=-1))


def eig(a):
    w, v = by_real_part(*np.linalg.eig(a), xp=np)
    return w, v / phases(v)


def function_of(f):
    def reference(a):
        w, v = np.linalg.eigh(a)
        return v * f(w)[..., None, :] @ adjoint(v)

    return reference


def full_piv_lu(a):
    lu, rows, columns = a.copy(), np.arange(a.shape[0]), np.arange(a.shape[1])
    for k in range(min(a.shape)):
        size = abs(lu[k:, k:].real) + abs(lu[k:, k:].imag)
        i, j = np.add(np.unravel_index(size.argmax(), size.shape), k)
        for x, other in ((lu, i), (rows, i), (lu.T, j), (columns, j)):
            x[[k, other]] = x[[other, k]]
        lu[k + 1 :, k] /= lu[k, k]
        lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
    return lu, rows, columns


def null_projectors(module):
    def run(a):
        u, _, vh = module.svd(a)
        return (
            u[..., 3:] @ adjoint(u[..., 3:]) if a.shape[-2] > 3 else adjoint(vh[..., 3:, :]) @ vh[..., 3:, :]
        )

    return run


def like_numpy(name, *samples, dtypes=pb.extend.INEXACT, **params):
    def reference(*arrays):
        return getattr(np.linalg, name)(*arrays, **params)

    return Case(getattr(la, name), *samples, reference=reference, dtypes=dtypes, **params)


def like_scipy(name, *samples, dtypes=pb.extend.INEXACT, **params):
    def reference(*arrays):
        result = getattr(scipy.linalg, name)(*arrays, **params)
        return tuple(result) if isinstance(result, list) else result

    return Case(getattr(la, name), *samples, reference=each(reference), dtypes=dtypes, **params)


def truncated(a):
    return *svd(a, 2), svd(a)[1][..., 2] ** 2, np.array([2, 2])


def eigh_truncated(a):
    w, v = eigh(a)
    return w[..., [2, 0]], v[..., [2, 0]], w[..., 1] ** 2, np.array([2, 2])


def pfaffian(a):
    s = (a - a.mT) / 2
    return s[..., 0, 1] * s[..., 2, 3] - s[..., 0, 2] * s[..., 1, 3] + s[..., 0, 3] * s[..., 1, 2]


def principal(rng, dtype):
    """General matrices whose eigenvalues have positive real parts."""
    return (normal(2, 2, 2)(rng, dtype) / 2 + 3 * np.eye(2)).astype(dtype)


def solved_by(name, factor, **params):
    """A case for a solve from factors."""
    matrix = POSITIVE if name == "cho_solve" else SQUARE
    applied = {0: lambda a: a, 1: lambda a: a.mT, 2: adjoint}[params.get("trans", 0)]
    return Case(
        lambda a, b: getattr(la, name)(factor(a), b, **params),
        matrix,
        SIDES,
        reference=lambda a, b: np.linalg.solve(applied(a), b),
        name=name,
        dtypes=WIDEST if params else pb.extend.INEXACT,
    )


SQUARE, TALL, WIDE = (with_spectrum([3, 2, 1], *shape) for shape in ((3, 3), (5, 3), (3, 5)))
HERMITIAN, POSITIVE, SIDES = with_spectrum([-2, 1, 3], 3), with_spectrum([1, 2, 3], 3), normal(2, 3, 3)
MAIN_DIAGONAL = np.array([[0], [6], [0]])
CASES = [
    like_numpy("solve", SQUARE, SIDES),
    like_numpy("solve", SQUARE, normal(3), dtypes=["float64"]),
    like_numpy("solve", with_spectrum([3, 2, 1], 3, 3, (2, 1)), normal(4, 1, 2, 3, 1), dtypes=["float64"]),
    like_numpy("inv", SQUARE),
    like_scipy("solve_triangular", dominant, SIDES),
    like_scipy("solve_triangular", dominant, SIDES, lower=True, trans="T", dtypes=WIDEST),
    like_scipy("solve_triangular", dominant, SIDES, unit_diagonal=True, trans="C", dtypes=WIDEST),
    solved_by("cho_solve", la.cho_factor),
    solved_by("lu_solve", la.lu_factor),
    solved_by("lu_solve", la.lu_factor, trans=1),
    solved_by("full_piv_lu_solve", la.full_piv_lu),
    solved_by("full_piv_lu_solve", la.full_piv_lu, trans=2),
    like_numpy("tensorinv", with_spectrum([3, 2, 1], 3, 3, (1,)), ind=2),
    like_numpy("tensorsolve", with_spectrum([3, 2, 1], 3, 3, (1,)), normal(3), axes=(0, 1)),
    like_numpy("cholesky", POSITIVE),
    like_numpy("cholesky", POSITIVE, upper=True, dtypes=WIDEST),
    Case(
        lambda a: la.cho_factor(a, lower=True)[0], POSITIVE, reference=np.linalg.cholesky, name="cho_factor"
    ),
    like_scipy("lu_factor", SQUARE),
    like_scipy("lu", SQUARE),
    like_scipy("lu", TALL, permute_l=True, dtypes=WIDEST),
    like_scipy("lu", WIDE, p_indices=True, dtypes=["float64"]),
    Case(la.full_piv_lu, SQUARE, reference=each(full_piv_lu)),
    like_numpy("qr", TALL),
    like_numpy("qr", WIDE, dtypes=WIDEST),
    like_numpy("qr", TALL, mode="complete", dtypes=["float64", "complex128"]),
    like_numpy("qr", SQUARE, mode="r", dtypes=["float64"]),
    like_scipy("qr", TALL, mode="economic", pivoting=True),
    like_scipy("qr", SQUARE, mode="r", pivoting=True, dtypes=["float64"]),
    like_numpy("det", SQUARE),
    like_numpy("det", normal(2, 4, 4)),  # too large for written cofactors
    like_numpy("slogdet", SQUARE),
    Case(la.eigh, HERMITIAN, reference=eigh, fix_phases=True),
    Case(la.eigh, dominant, reference=lambda a: eigh(a, "U"), UPLO="U", fix_phases=True, dtypes=WIDEST),
    like_numpy("eigvalsh", dominant),
    Case(la.eigh_truncated, HERMITIAN, reference=eigh_truncated, rank=2, fix_phases=True),
    Case(lambda a: by_real_part(*la.eig(a)), dominant, reference=eig, name="eig"),
    Case(lambda a: by_real_part(la.eigvals(a)), dominant, reference=lambda a: eig(a)[0], name="eigvals"),
    Case(la.svd, SQUARE, reference=svd, fix_phases=True),
    *(
        Case(la.svd, a, reference=svd, full_matrices=False, fix_phases=True, dtypes=WIDEST)
        for a in (TALL, WIDE)
    ),
    *(
        Case(null_projectors(la), a, reference=null_projectors(np.linalg), dtypes=WIDEST)
        for a in (TALL, WIDE)
    ),
    like_numpy("svdvals", SQUARE),
    Case(la.svd_truncated, SQUARE, reference=truncated, rank=2, fix_phases=True),
    Case(la.svd_truncated, SQUARE, reference=truncated, rank=2, fix_phases=True, method="iterative"),
    Case(la.eigh_truncated, HERMITIAN, reference=eigh_truncated, rank=2, fix_phases=True, method="iterative"),
    Case(la.low_rank, SQUARE, reference=lambda a: np.einsum("bik,bk,bkj->bij", *svd(a, 2)), rank=2),
    Case(la.spectral_projector, HERMITIAN, reference=function_of(lambda w: w > 0), subset_by_index=(1, 2)),
    Case(
        la.spectral_projector,
        HERMITIAN,
        reference=function_of(lambda w: abs(w) < 1.5),
        subset_by_value=(0, 2),
        dtypes=["float64"],
    ),
    like_scipy("polar", TALL),
    like_scipy("polar", WIDE, side="left", dtypes=WIDEST),
    like_numpy("pinv", TALL),
    like_numpy("pinv", WIDE, rtol=0.5, dtypes=WIDEST),
    Case(la.lstsq, TALL, normal(2, 5, 3), reference=each(np.linalg.lstsq)),
    Case(la.lstsq, WIDE, normal(3), reference=lambda a, b: each(np.linalg.lstsq)(a, [b, b]), dtypes=WIDEST),
    Case(la.matrix_rank, SQUARE, reference=lambda a: np.array([2, 2]), rtol=0.5, order=0),
    Case(la.funm_hermitian, HERMITIAN, reference=function_of(np.sin), f=pb.sin),
    Case(la.sqrtm, POSITIVE, reference=function_of(np.sqrt)),
    Case(la.inv_sqrtm, POSITIVE, reference=function_of(lambda w: w**-0.5)),
    Case(la.logm, POSITIVE, reference=function_of(np.log)),
    like_scipy("expm", SQUARE),
    *(
        Case(
            f,
            principal,
            reference=each(reference),
            hermitian=False,
            dtypes=["float32", "complex128"],
            order=1,
        )
        for f, reference in (
            (la.sqrtm, scipy.linalg.sqrtm),
            (la.logm, lambda a: scipy.linalg.logm(a * np.float64(1))),
        )
    ),
    Case(
        la.solve_sylvester,
        principal,
        principal,
        normal(2, 2, 2),
        reference=each(scipy.linalg.solve_sylvester),
        order=1,
    ),
    Case(
        lambda ab, b: la.solve_banded((1, 1), ab + pb.asarray(MAIN_DIAGONAL, ab.dtype, device=ab.device), b),
        SIDES,
        SIDES,
        reference=each(lambda ab, b: scipy.linalg.solve_banded((1, 1), ab + MAIN_DIAGONAL, b)),
        name="solve_banded",
        order=1,
    ),
    Case(la.pfaffian, normal(2, 4, 4), reference=pfaffian, order=1),
    like_scipy("rq", WIDE, mode="economic"),
    Case(
        lambda a: (lambda n: n @ n.mH)(la.null_space(a)),
        WIDE,
        reference=lambda a: np.eye(5) - np.linalg.pinv(a) @ a,
        name="null_space",
        order=1,
    ),
    Case(la.block_diag, SIDES, normal(2, 1, 2), reference=each(scipy.linalg.block_diag), order=1),
    like_numpy("vector_norm", SIDES, axis=(0, 2)),
    like_numpy("vector_norm", SIDES, axis=1, ord=-1.5, keepdims=True, dtypes=WIDEST),
    like_numpy("matrix_norm", SQUARE, ord="nuc"),
    like_numpy("norm", SIDES, ord=np.inf, axis=(2, 0)),
    like_numpy("cond", SQUARE),
    like_numpy("cond", SQUARE, p=1, dtypes=["float64"]),
    like_numpy("matrix_power", SQUARE, n=-3),
    Case(
        lambda *xs: la.multi_dot(xs),
        *(normal(*shape) for shape in ((3,), (3, 1), (1, 3), (3, 3))),
        reference=lambda *xs: np.linalg.multi_dot(xs),
        name="multi_dot",
    ),
    like_numpy("cross", SIDES, normal(3, 1), axis=-2),
    like_numpy("outer", normal(3), normal(2)),
    like_numpy("diagonal", SIDES, offset=1),
    like_numpy("trace", SIDES, offset=-1),
    Case(
        lambda a: la.check_gauge(lambda w, v: v @ v.mH * w[..., None], la.eigh(a)),
        HERMITIAN,
        reference=lambda a: np.eye(3) * eigh(a)[0][..., None],
        name="check_gauge",
        order=1,
    ),
]


def test_function(case, dtype, device):
    case.check(dtype, device)


def test_every_function_has_a_case_in_every_dtype():
    covered = {(case.name, dtype) for case in CASES for dtype in case.dtypes}
    assert {(name, dtype) for name, dtypes in la.family.composites for dtype in dtypes} <= covered


def test_the_cases_reach_every_primitive():
    """Some appear only in a derivative, or in what a backend makes of another."""

    def pushed(f):
        return lambda *xs: pb.jvp(f, xs, xs)

    reached = set()
    for case in CASES:
        tensors = case.build(case.dtypes[-1]).tensors()
        plain, twice = (pb.make_program(f, *tensors) for f in (case, pushed(pushed(case))))
        for program in (plain, twice, simplify(plain, pb.BackendKind.CPU)):
            reached.update(equation.op for equation in program.equations)
    assert set(la.family.ops) <= reached
