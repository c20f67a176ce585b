"""One script serves Python and native code: both must give the same, for every primitive."""

import numpy as np
import pytest
from linalg_cuda.support import assert_close, normal, wide

import pullback as pb
from pullback.linalg import primitives
from pullback.linalg.cpu import drivers, plans

DTYPES = [np.float64, np.complex64, *(pytest.param(t, marks=pytest.mark.slow) for t in ("f4", "c16"))]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def assert_same_both_ways(monkeypatch, op, *arrays, **params):
    prepared = pb.prepare(pb.make_program(lambda *xs: op(*xs, **params), *arrays))
    assert "python" not in prepared.explain()
    with monkeypatch.context() as patch, np.errstate(all="ignore"):
        patch.setenv("PULLBACK_CPU_COMPILE", "never")
        stepped = plans.plan(op, *(pb.asarray(a).spec for a in arrays), **params)(*arrays)
    for got, want in zip(op.unpack(prepared.run(*arrays)), op.unpack(stepped), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=200 * np.finfo(np.result_type(want, "f4")).eps)


@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 1), (2, 2, 6), (33, 3, 3), (2, 0, 3), (3, 0)])
def test_oblong_factorizations(monkeypatch, dtype, shape):
    a = normal(dtype, *shape)
    assert_same_both_ways(monkeypatch, primitives.full_pivot_lu, a)
    for vectors in ("none", "reduced", "complete"):
        assert_same_both_ways(monkeypatch, primitives.pivoted_qr, a, vectors=vectors)


@pytest.mark.parametrize("n", [0, 1, 6])
def test_general_spectra(monkeypatch, dtype, n):
    a = normal(dtype, 3, n, n)
    for vectors in (False, True):
        assert_same_both_ways(monkeypatch, primitives.eig, a, vectors=vectors)
    if np.iscomplexobj(a):
        assert_same_both_ways(monkeypatch, primitives.schur, a)


def test_eigenvalues_far_from_one(dtype):
    a, limits = normal(dtype, 4, 4), np.finfo(dtype)
    solve = pb.prepare(pb.make_program(pb.linalg.eigvals, a)).run
    for scale in (limits.max / 64, limits.tiny * 64):
        got = np.asarray(solve(a * scale)).astype(np.complex128) / float(scale)
        np.testing.assert_allclose(np.sort(abs(got)), np.sort(abs(np.linalg.eigvals(a))), rtol=1e-4)


def test_bands_and_swaps(monkeypatch, dtype):
    for lower, bands in (1, 3), (0, 1), (2, 4):
        ab = normal(dtype, 2, bands, 7)
        ab[:, bands - 1 - lower] += 8
        assert_same_both_ways(monkeypatch, primitives.banded_solve, ab, normal(dtype, 2, 7, 3), lower=lower)
    pivots = np.array([[2, 9, 3], [-1, 1, 0]], np.int32)
    assert_same_both_ways(monkeypatch, primitives.pivots_to_permutation, pivots, size=4)


def test_an_eager_call_keeps_its_bits_once_it_is_compiled(monkeypatch, dtype):
    monkeypatch.setattr(plans, "_HOT", 0)
    a = normal(dtype, 9, 9)
    for op, params in (primitives.lu, {}), (primitives.svd, {"vectors": "reduced"}):
        run = plans.plan(op, pb.asarray(a).spec, **params)
        for first, later in zip(run(a), [run(a), run(a)][-1]):
            np.testing.assert_array_equal(first, later)


@pytest.mark.parametrize("columns", [1, 3])
def test_a_triangle_that_lies_by_columns(dtype, columns):
    t, b = np.tril(normal(dtype, 2, 70, 70)) + 32 * np.eye(70, dtype=dtype), normal(dtype, 2, 70, columns)
    flipped = pb.asarray(np.ascontiguousarray(t.mT)).mT
    for left, adjoint in np.ndindex(2, 2):
        options = {"left": bool(left), "lower": True, "adjoint": bool(adjoint), "unit": False}
        x = np.asarray(primitives.triangular_solve(flipped, pb.asarray(b if left else b.mT), **options))
        used = t.conj().mT if adjoint else t
        np.testing.assert_allclose(used @ x if left else (x @ used).mT, b, atol=1e-5)


def test_spectra_whose_steps_threads_share(monkeypatch, dtype):
    monkeypatch.setattr(drivers, "_is_shared", lambda script, a: script.shared)
    a, limits = normal(dtype, 45, 45), np.finfo(dtype)
    a = a + a.conj().T
    eigh, svd = (pb.prepare(pb.make_program(f, a)).run for f in (pb.linalg.eigh, pb.linalg.svd))
    for unit in (1, limits.tiny * 64, limits.max / 4096):
        (w, v), (u, s, vh) = ([wide(np.asarray(x)) for x in run(a * unit)] for run in (eigh, svd))
        assert_close(v * (w / unit) @ v.conj().T, a, dtype)
        assert_close(u * (s / unit) @ vh, a, dtype)
    for run in (eigh, svd):
        with pytest.raises(pb.LinAlgError, match="not finite"):
            run(a * np.nan)
