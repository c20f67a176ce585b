"""eigh, the SVD and eig, on each side of every size at which the CUDA plans change method."""

import numpy as np
import pytest
from linalg_cuda.support import (
    adjoint,
    assert_close,
    assert_orthonormal,
    awkward,
    compute,
    every_dtype,
    normal,
    wide,
    with_spectrum,
)

from pullback.linalg import primitives
from pullback.linalg.cuda.copies import copy

pytestmark = [pytest.mark.gpu, every_dtype]


def assert_backward_stable(product, a, values):
    """Each entry of the factors' product is within a few roundings of the matrix's 2-norm."""
    error, norm = np.abs(product - a).max((-2, -1), initial=0), np.abs(values).max(-1, initial=0)
    assert (error <= (16 + 2 * max(a.shape[-2:]) ** 0.5) * np.finfo(a.dtype).eps * norm).all()


def check_eigh(a):
    n = a.shape[-1]
    full = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(n, dtype=a.dtype)
    a = np.where(np.tri(n, dtype=bool), a, np.nan)
    w, v, info = compute(primitives.eigh, a, vectors=True)
    assert not info.any()
    assert (w[:, :-1] <= w[:, 1:]).all()
    assert_orthonormal(v)
    assert_backward_stable(wide(v) * w[:, None] @ adjoint(v), full, w)
    alone, info = compute(primitives.eigh, a, vectors=False)
    assert not info.any()
    assert_close(alone[:, None], w[:, None], a.dtype)


def check_svd(a, modes=("reduced", "complete")):
    k = min(a.shape[-2:])
    for vectors in modes:
        u, s, vh, info = compute(primitives.svd, a, vectors=vectors)
        assert not info.any()
        assert (s[:, :-1] >= s[:, 1:]).all()
        assert (s >= 0).all()
        assert_orthonormal(u)
        assert_orthonormal(adjoint(vh))
        assert_backward_stable(wide(u[..., :k]) * s[:, None] @ vh[:, :k], a, s)
    alone, info = compute(primitives.svd, a, vectors="none")
    assert not info.any()
    assert_close(alone[:, None], s[:, None], a.dtype)


@pytest.mark.parametrize("n", [0, 1, 2, 3, 5, 8, 13, 16, 27, 32, 33, 64, 65, 128, 129, 301, 512, 520])
def test_eigh(n, dtype):
    check_eigh(normal(dtype, 9 if n < 20 else 2, n, n))


@pytest.mark.parametrize("n", [4, 13, 30, 130])
def test_eigh_of_awkward_matrices(n, dtype):
    a = awkward(dtype, n, n)
    check_eigh(np.concatenate([a, a[:-2] @ adjoint(a[:-2])]))


@pytest.mark.parametrize(("count", "n"), [(2, 100), (2, 300), (17, 150)])
def test_a_middling_eigh_passes_its_check_at_once(count, n, dtype, monkeypatch):
    """With nothing to do it again, a failure stays in `info`."""
    monkeypatch.setattr("pullback.linalg.cuda.eigh.redo_eigh", lambda a, *_: copy(a, a))
    basis = np.linalg.qr(wide(normal(dtype, n, n)))[0]
    spectra = np.arange(n) // 40, np.logspace(0, -20, n), 1 + np.finfo(dtype).eps * np.arange(n)
    glued = np.diag(abs(np.arange(n) % 21 - 10.0)) + np.diag(np.where(np.arange(1, n) % 21, 1, 1e-9), -1)
    hard = [glued, *(basis * s @ adjoint(basis) for s in spectra)]
    for start in range(0, len(hard), count):
        check_eigh(np.stack([hard[(start + i) % len(hard)] for i in range(count)]).astype(dtype))


@pytest.mark.parametrize("n", [130, 520])
def test_eigh_of_matrices_graded_down_to_underflow(n, dtype):
    a, scales = normal(dtype, n, n), np.logspace(0, np.log10(np.finfo(dtype).tiny) / 2, n)
    check_eigh(np.stack([a @ adjoint(a) / n * s * s[:, None] for s in (scales, scales[::-1])]).astype(dtype))


@pytest.mark.parametrize(
    ("m", "n"),
    [
        (0, 3),
        (3, 0),
        (1, 1),
        (2, 2),
        (5, 1),
        (5, 5),
        (4, 13),
        (16, 16),
        (27, 27),
        (40, 9),
        (64, 64),
        (75, 75),
        (140, 130),
        (130, 140),
    ],
)
def test_svd(m, n, dtype):
    check_svd(normal(dtype, 9 if m < 20 else 2, m, n))


@pytest.mark.parametrize(("m", "n"), [(4, 4), (13, 13), (9, 20), (30, 30), (130, 130), (4000, 9)])
def test_svd_of_awkward_matrices(m, n, dtype):
    check_svd(awkward(dtype, m, n), ["complete" if m < 200 else "reduced"])


@pytest.mark.parametrize("multiplicity", [1, 2, 10, 50])
def test_svd_of_graded_multiplets(multiplicity, dtype):
    n, digits = 200, np.finfo(dtype).precision
    spectra = [
        np.logspace(0, -depth * digits, n // multiplicity).repeat(multiplicity) for depth in (0.4, 0.8, 2)
    ]
    check_svd(np.stack([with_spectrum(dtype, n + 10, n, s) for s in spectra]), ["reduced"])


def test_svd_falls_back_on_gesvd(dtype, monkeypatch):
    monkeypatch.setattr("pullback.linalg.cuda.gram_svd._MAX_ROUNDS", 0)
    check_svd(with_spectrum(dtype, 101, 97, np.logspace(0, -12, 97))[None], ["reduced"])


@pytest.mark.parametrize("n", [0, 1, 2, 7, 40])
def test_eig(n, dtype):
    a = np.concatenate(
        [normal(dtype, 2, n, n), awkward(dtype, n, n)[[0, 2, 3, -2, -1]] if n else normal(dtype, 0, 0, 0)]
    )
    w, v, info = compute(primitives.eig, a, vectors=True)
    assert not info.any()
    assert_close(np.linalg.norm(v, axis=-2, keepdims=True), np.ones((len(a), 1, n)), dtype)
    assert_close(wide(a) @ v, wide(v) * w[:, None], dtype, factor=4)
    alone, info = compute(primitives.eig, a, vectors=False)
    assert not info.any()
    assert_close(np.sort(np.abs(alone))[:, None], np.sort(np.abs(w))[:, None], dtype, factor=10)


@pytest.mark.parametrize("n", [1, 5, 40, 130])
@pytest.mark.parametrize(("op", "vectors"), [("eigh", True), ("svd", "reduced"), ("eig", True)])
def test_entries_that_are_not_finite_are_reported(op, vectors, n, dtype):
    a = normal(dtype, 4, n, n)
    a[1, -1, 0], a[3, 0, 0] = np.nan, np.inf
    info = compute(getattr(primitives, op), a, vectors=vectors)[-1]
    assert (info != 0).tolist() == [False, True, False, True]
