"""Small eager calls become one program once they are hot, and nothing but their speed shows it."""

import numpy as np
import pytest

import pullback as pb
from pullback import linalg as la
from pullback.linalg import replays
from pullback.testing import to_numpy

CALLS = {
    "det": la.det,
    "lu": la.lu,
    "solve": lambda a: la.solve(a, a[0] if a.ndim == 2 else a.mT),
    "triangle": lambda a: la.solve_triangular(a.mT, a, "T", lower=True),
}
RARER_CALLS = {
    **{f.__name__: f for f in (la.inv, la.lu_factor, la.qr, la.svd, la.svdvals, la.cond)},
    **{f.__name__: f for f in (la.eigh, la.eigvalsh, la.eigvals, la.matrix_rank)},
    "cholesky": lambda a: la.cholesky(a @ a.mT, upper=True),
    "cho_solve": lambda a: la.cho_solve((a, False), a),
    "phases": lambda a: la.svd(a, fix_phases=True),
    "pivoted": lambda a: la.qr(a, pivoting=True, positive=True),
}


@pytest.fixture(autouse=True)
def hot_at_once(monkeypatch):
    monkeypatch.setattr(replays, "_HOT", 1)


def assert_repeats(f, *shape, dtype=np.float64):
    a = pb.asarray(np.random.default_rng(0).standard_normal(shape).astype(dtype))
    first, *later = [f(a) for _ in range(5)]
    for result in later:
        assert type(result) is type(first)
        for got, want in zip(pb.tree.leaves(result), pb.tree.leaves(first), strict=True):
            assert got.spec == want.spec and to_numpy(got).tobytes() == to_numpy(want).tobytes()


@pytest.mark.parametrize("name", CALLS)
def test_results_keep_their_bits(name, device):
    assert_repeats(CALLS[name], 11, 11)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS | RARER_CALLS)
def test_at_the_largest_size_and_in_batches(name, device):
    f = (CALLS | RARER_CALLS)[name]
    assert_repeats(f, 64, 64)
    assert_repeats(f, 3, 13, 13, dtype=np.float32)
    assert_repeats(f, 41, 3, 3, dtype=np.float32)


def test_failures_and_derivatives_are_as_they_were(device):
    a, singular = 2 * pb.eye(13), pb.zeros((13, 13))
    for _ in range(3):
        la.inv(a)
    with pytest.raises(pb.LinAlgError, match="inv: the matrix is singular"):
        to_numpy(la.inv(singular))
    with pb.on_error("nan"):
        assert np.isnan(to_numpy(la.inv(singular))).all()
    assert (to_numpy(pb.grad(lambda a: la.inv(a).sum())(a)) == -0.25).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_norms_at_every_scale(dtype, device):
    limits = np.finfo(dtype)
    units = [
        0,
        limits.smallest_subnormal,
        limits.tiny**0.52,
        limits.tiny**0.44,
        1,
        limits.max**0.5,
        limits.max / 8,
    ]
    rows = np.outer(np.array(units, limits.dtype), np.array([3, 4j if dtype is np.complex128 else -4], dtype))
    want = 5 * np.array(units, limits.dtype)
    for got in (la.norm(pb.asarray(rows), axis=1), pb.stack([la.norm(pb.asarray(row)) for row in rows])):
        np.testing.assert_allclose(to_numpy(got), want, rtol=4 * limits.eps)
    for special in (np.inf, np.nan):
        np.testing.assert_equal(to_numpy(la.norm(pb.asarray(np.array([1, special], dtype)))), special)


DIRECT = {
    "svd": la.svd,
    "reduced svd": lambda a: la.svd(a, False),
    "qr": la.qr,
    "eigh": lambda a: la.eigh(a[: min(a.shape), : min(a.shape)]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_call_gives_what_a_program_does(name, dtype):
    rng, f = np.random.default_rng(0), DIRECT[name]
    for shape in (1, 1), (1, 4), (5, 1), (7, 3), (3, 7), (50, 40):
        noise = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        noise = (noise if np.iscomplexobj(dtype(0)) else noise.real).astype(dtype)
        for a in noise, np.eye(*shape, dtype=dtype), 0 * noise, noise * np.finfo(dtype).tiny ** 0.8:
            x = pb.asarray(a.T).T
            got, want = f(x), pb.jit(f)(x)
            assert type(got) is type(want) and (to_numpy(x) == a).all()
            for mine, theirs in zip(got, want, strict=True):
                tolerance = 500 * np.finfo(dtype).eps * abs(to_numpy(theirs)).max()
                assert mine.spec == theirs.spec
                np.testing.assert_allclose(to_numpy(mine), to_numpy(theirs), rtol=0, atol=tolerance)


def test_a_direct_call_leaves_failures_and_derivatives_to_the_ops():
    for f in la.svd, la.eigh:
        with pytest.raises(pb.LinAlgError, match="not finite"):
            f(pb.full((3, 3), np.nan))
    with pytest.raises(pb.ShapeError, match="square"):
        la.eigh(pb.ones((2, 3)))
    a = pb.asarray(np.diag([1.0, 2.0]), requires_grad=True)
    (la.svd(a).S.sum() + la.eigh(a).eigenvalues.sum() + la.qr(a).R[0, 0] ** 2).backward()
    assert a.grad.tolist() == [[4, 0], [0, 2]]
