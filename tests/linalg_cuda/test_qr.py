"""QR against LAPACK's, signs included, on each side of every size at which the CUDA plans change method."""

import numpy as np
import pytest
import scipy.linalg
from linalg_cuda.support import (
    assert_close,
    assert_orthonormal,
    assert_permutation,
    awkward,
    compute,
    every_dtype,
    normal,
    take_columns,
    wide,
    with_spectrum,
)

from pullback.linalg import primitives

pytestmark = [pytest.mark.gpu, every_dtype]

SHAPES = [(9, 1, 1), (9, 5, 5), (3, 13, 4), (3, 4, 13), (3, 27, 27), (2, 64, 40), (2, 70, 70), (2, 66, 90)]
SHAPES += [
    (2, 300, 9),
    (2, 140, 40),
    (1, 400, 100),
    (2, 130, 135),
    (1, 130, 135),
    (260, 20, 17),
    (2, 0, 3),
    (2, 3, 0),
]


def assert_factors(q, r, a):
    assert_orthonormal(q)
    assert not np.tril(r, -1).any()
    assert not np.diagonal(r, 0, -2, -1).imag.any()
    assert_close(wide(q) @ r, a, a.dtype)


@pytest.mark.parametrize("shape", [*SHAPES, (1, 260, 200)], ids=str)
def test_qr(shape, dtype):
    a = normal(dtype, *shape)
    for vectors in ("reduced", "complete"):
        q, r = compute(primitives.qr, a, vectors=vectors)
        assert_factors(q, r, a)
        assert_close(q, np.linalg.qr(wide(a), vectors)[0], dtype, factor=10)
    assert_close(compute(primitives.qr, a, vectors="none")[0], np.linalg.qr(wide(a), "r"), dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_pivoted_qr(shape, dtype):
    a = normal(dtype, *shape)
    for vectors in ("complete", "reduced"):
        q, r, permutation = compute(primitives.pivoted_qr, a, vectors=vectors)
        assert_factors(q, r, take_columns(a, permutation))
    assert (compute(primitives.pivoted_qr, a, vectors="none")[0] == r).all()
    for one, its_r, its_permutation in zip(a, r, permutation) if a.size else ():
        _, expected, order = scipy.linalg.qr(wide(one), mode="economic", pivoting=True)
        assert (its_permutation == order).all()
        assert_close(its_r, expected, dtype)


@pytest.mark.parametrize(("m", "n"), [(6, 6), (20, 11), (140, 12), (140, 33), (520, 7)])
def test_awkward_matrices(m, n, dtype):
    a = awkward(dtype, m, n)
    q, r = compute(primitives.qr, a, vectors="reduced")
    assert_factors(q, r, a)
    assert (r[[2, 5]].real == a[[2, 5], :n].real).all() or a.dtype.kind == "c"  # triangular: no reflection
    q, r, permutation = compute(primitives.pivoted_qr, a, vectors="reduced")
    assert_factors(q, r, take_columns(a, permutation))
    diagonal = np.abs(np.diagonal(r, 0, -2, -1))
    assert (diagonal[:, 1:] <= diagonal[:, :-1] * 1.0001 + np.finfo(dtype).tiny).all()


@pytest.mark.parametrize("m", [6, 140, 520])
def test_nan_stays_in_its_matrix(m, dtype):
    a = normal(dtype, 3, m, 5)
    a[1, 3, 2] = np.nan
    _, pivoted, permutation = compute(primitives.pivoted_qr, a, vectors="reduced")
    assert_permutation(permutation)
    for r in (pivoted, compute(primitives.qr, a, vectors="reduced")[1]):
        assert np.isnan(r).any((-2, -1)).tolist() == [False, True, False]


def test_tall_matrices_keep_lapacks_signs_and_accuracy_at_any_conditioning(dtype):
    m, n = 200, 40
    a = np.stack([with_spectrum(dtype, m, n, np.logspace(0, -digits, n)) for digits in range(12)])
    assert_factors(*compute(primitives.qr, a, vectors="reduced"), a)
    a = normal(dtype, 3, m, n)
    a[0, 0], a[1, 1:, 0], a[2, :n] = 0, 0, np.triu(a[2, :n])
    assert_close(compute(primitives.qr, a, vectors="none")[0], np.linalg.qr(wide(a), "r"), dtype)
