"""Ones, blocks, low rank and very tall matrices at the vendor's sizes; the ways out of a failed check."""

import numpy as np
import pytest
import scipy.linalg
from linalg_cuda.support import adjoint, assert_close, compute, every_dtype, normal, wide
from linalg_cuda.test_qr import assert_factors
from linalg_cuda.test_spectral import check_eigh, check_svd

from pullback.linalg import primitives

pytestmark = [pytest.mark.gpu, every_dtype]


def plain(dtype, n):
    """Symmetric matrices whose reduction by reflections leaves equal rounding errors."""
    ones, steps = np.ones((n, n)), np.arange(n)
    blocks = scipy.linalg.block_diag(*(np.ones((len(part),) * 2) for part in np.array_split(steps, 4)))
    board = np.add.outer(steps, steps) % 2
    return np.stack([0.2 * ones, blocks, n * np.eye(n) - ones, board, np.add.outer(steps, steps)]).astype(
        dtype
    )


def defect(q):
    return np.abs(adjoint(wide(q)) @ q - np.eye(q.shape[-1])).max() / np.finfo(q.dtype).eps


@pytest.mark.parametrize("n", [65, 100, 167, 250, 530])
def test_spectra_of_plain_matrices(n, dtype):
    a = plain(dtype, n)
    check_eigh(a)
    check_svd(a, ["reduced"])


def test_eig_of_plain_matrices(dtype):
    a = plain(dtype, 100)
    w, v, info = compute(primitives.eig, a, vectors=True)
    assert not info.any()
    assert_close(wide(a) @ v, wide(v) * w[:, None], dtype, factor=4)


@pytest.mark.parametrize("shape", [(100_000, 32), (3000, 20), (300, 300), (100, 700)], ids=str)
def test_qr_of_ones_in_any_units(shape, dtype):
    limits = np.finfo(dtype)
    for unit in (1, limits.tiny**0.75, limits.max**0.75):
        a = np.full((1, *shape), unit, dtype)
        q, r = compute(primitives.qr, a, vectors="reduced")
        assert_factors(q, r, a)
        assert defect(q) < 2000


def test_qr_with_rows_graded_down_to_underflow(dtype):
    a = (normal(dtype, 1, 200, 200) * np.geomspace(1, np.finfo(dtype).tiny ** 0.9, 200)[:, None]).astype(
        dtype
    )
    assert_factors(*compute(primitives.qr, a, vectors="reduced"), a)


def test_very_tall_factors_are_orthonormal(dtype):
    a = 1 + normal(dtype, 1_000_000, 4)
    bound = 8 if np.finfo(dtype).bits == 32 else 4000  # of roundings, which grow as the root of the length
    assert defect(compute(primitives.svd, a, vectors="reduced")[0]) < bound
    assert defect(compute(primitives.qr, a, vectors="reduced")[0]) < bound


@pytest.mark.parametrize("n", [67, 134, 515])
def test_eigh_is_done_again_when_its_check_fails(n, dtype, monkeypatch):
    monkeypatch.setattr("pullback.linalg.cuda.checks._tolerance", lambda a: -1.0)
    a = np.stack([normal(dtype, n, n), plain(dtype, n)[1]])
    full = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(n, dtype=dtype)
    w, v, info = compute(primitives.eigh, a, vectors=True)
    assert not info.any()
    assert defect(v) < n
    assert_close(wide(v) * w[:, None] @ adjoint(v), full, dtype)
    for values in (w, compute(primitives.eigh, a, vectors=False)[0]):
        assert_close(values[:, None], np.linalg.eigvalsh(wide(a))[:, None], dtype)


@pytest.mark.parametrize("shape", [(151, 133), (101, 157), (2001, 7)], ids=str)
def test_qr_is_done_again_when_its_check_fails(shape, dtype, monkeypatch):
    monkeypatch.setattr("pullback.linalg.cuda.householder._REFLECTION_ROUNDINGS", -1e6)
    a = normal(dtype, 1, *shape)
    for vectors in ("reduced", "complete"):
        q, r = compute(primitives.qr, a, vectors=vectors)
        assert_factors(q, r, a)
        assert_close(r, np.linalg.qr(wide(a), vectors)[1], dtype)


@pytest.mark.parametrize("shape", [(128, 128), (300, 141), (200, 333)])
def test_the_svd_of_a_large_matrix_that_needs_no_eigenvectors(dtype, shape):
    m, n = shape
    low = [normal(dtype, m, rank) @ normal(dtype, rank, n) for rank in (1, 5, 24, 40)]
    unsampled = normal(dtype, m, n) * (np.arange(n) % 2)  # the sample's columns may all be zero
    orthogonal = np.eye(m, n) * np.cos(np.arange(n))
    a = np.stack([np.ones(shape), *low, unsampled, orthogonal]).astype(dtype)
    check_svd(a)
