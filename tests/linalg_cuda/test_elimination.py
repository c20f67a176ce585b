"""LU, Cholesky and their solves, on each side of every size at which the CUDA plans change method."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from linalg_cuda.support import (
    adjoint,
    assert_close,
    assert_permutation,
    awkward,
    compute,
    every_dtype,
    normal,
    take_columns,
    take_rows,
    wide,
)

from pullback.linalg import primitives

pytestmark = [pytest.mark.gpu, every_dtype]

SQUARE = [(9, n, n) for n in (1, 3, 5, 8, 13, 27, 32, 33, 64, 65)] + [(1, 130, 130), (2, 300, 300)]
OBLONG = [
    (3, 7, 4),
    (3, 4, 7),
    (2, 50, 20),
    (2, 20, 50),
    (2, 90, 70),
    (2, 70, 90),
    (2, 0, 3),
    (2, 3, 0),
    (2, 0, 0),
]


def product_of_factors(lu):
    m, n = lu.shape[-2:]
    k = min(m, n)
    return (np.tril(wide(lu), -1)[..., :k] + np.eye(m, k)) @ np.triu(lu)[..., :k, :]


def assert_solves(t, x, b):
    """The residual is that of a backward stable method."""
    residual = np.abs(wide(t) @ x - b)
    bound = (np.abs(wide(t)) @ np.abs(x)).max(-2, keepdims=True)
    assert (residual <= 4 * t.shape[-1] * np.finfo(x.dtype).eps * bound).all()


@pytest.mark.parametrize("shape", [*SQUARE, *OBLONG, (2, 1100, 37), (1, 2100, 20), (2, 4100, 9)], ids=str)
def test_lu(shape, dtype):
    a = normal(dtype, *shape)
    lu, pivots, permutation, info = compute(primitives.lu, a)
    assert not info.any()
    assert_permutation(permutation)
    assert_close(product_of_factors(lu), take_rows(a, permutation), dtype)
    assert (compute(primitives.pivots_to_permutation, pivots, size=shape[1]) == permutation).all()
    if a.size and (max(shape[1:]) <= 64 or dtype == "float64"):
        assert (pivots == [scipy.linalg.lu_factor(one)[1] for one in a]).all()


@pytest.mark.parametrize(("m", "n"), [(6, 6), (20, 20), (40, 40), (70, 70), (600, 40), (4100, 9)])
def test_lu_of_awkward_matrices(m, n, dtype):
    a = awkward(dtype, m, n)
    lu, _, permutation, info = compute(primitives.lu, a)
    assert_close(product_of_factors(lu), take_rows(a, permutation), dtype)
    zero = np.diagonal(lu, 0, -2, -1) == 0
    assert (info == np.where(zero.any(-1), zero.argmax(-1) + 1, 0)).all()
    assert info[:3].tolist() == [1, 2, 0]


@pytest.mark.parametrize("shape", [(3, 6, 6), (3, 20, 20), (3, 40, 40), (3, 70, 70), (2, 4100, 5)], ids=str)
def test_nan_stays_in_its_matrix_and_leaves_indices_in_range(shape, dtype):
    a = normal(dtype, *shape)
    a[0, 2:, 1] = np.nan
    for lu, *orders in (compute(primitives.lu, a)[::2], compute(primitives.full_pivot_lu, a)):
        assert np.isnan(lu[0]).any()
        assert np.isfinite(lu[1:]).all()
        for order in orders:
            assert_permutation(order)


@pytest.mark.parametrize("shape", SQUARE[2::3] + OBLONG, ids=str)
def test_full_pivot_lu(shape, dtype):
    a = normal(dtype, *shape) if shape[1] != 27 else awkward(dtype, 27, 27)
    lu, rows, columns = compute(primitives.full_pivot_lu, a)
    assert_permutation(rows)
    assert_permutation(columns)
    assert_close(product_of_factors(lu), take_columns(take_rows(a, rows), columns), dtype)
    size = np.abs(lu.real) + np.abs(lu.imag)
    assert (np.triu(size)[:, : min(shape[1:])] <= np.diagonal(size, 0, -2, -1)[..., None]).all()
    assert (np.tril(np.abs(lu), -1) <= 1.42).all()


@pytest.mark.parametrize("shape", [*SQUARE, (2, 0, 0)], ids=str)
def test_cholesky(shape, dtype):
    root, n = normal(dtype, *shape), shape[-1]
    a = (root @ adjoint(root) + n * np.eye(n)).astype(dtype)
    unused = np.triu(np.full((n, n), np.nan), 1) + (1j * np.eye(n) if a.dtype.kind == "c" else 0)
    factor, info = compute(primitives.cholesky, (a + unused).astype(dtype))
    assert not info.any()
    assert not np.triu(factor, 1).any()
    assert_close(factor, np.linalg.cholesky(wide(a)), dtype)


@pytest.mark.parametrize("n", [5, 40, 70, 1100])
def test_cholesky_reports_the_first_bad_pivot(n, dtype):
    a = np.stack([np.eye(n, dtype=dtype)] * 4)
    a[0, 2, 2], a[2, 3, 1], a[3, -1, -1] = -1, np.nan, 0
    assert compute(primitives.cholesky, a)[1].tolist() == [3, 0, 4, n]


SYSTEMS = [(9, 1, 1), (9, 3, 2), (70, 5, 19), (9, 13, 1), (3, 32, 3), (2, 33, 1), (2, 64, 5), (1, 50, 1100)]
SYSTEMS += [(3, 65, 1), (1, 200, 7), (2, 150, 3000)]


@pytest.mark.parametrize(("count", "n", "columns"), SYSTEMS)
def test_lu_solve(count, n, columns, dtype):
    a, b = normal(dtype, count, n, n), normal(dtype, count, n, columns, seed=1)
    lu, _, permutation, _ = compute(primitives.lu, a)
    for transposed in (False, True):
        x = compute(primitives.lu_solve, lu, permutation, b, adjoint=transposed)
        assert_solves(adjoint(a) if transposed else a, x, b)


@pytest.mark.parametrize(("count", "n", "columns"), SYSTEMS[1::3] + SYSTEMS[-3:-1])
def test_triangular_solve(count, n, columns, dtype):
    full = normal(dtype, count, n, n) / n**0.5 + 2 * np.eye(n, dtype=dtype)
    b = normal(dtype, count, n, columns, seed=1)
    for left, lower, transposed, unit in itertools.product((False, True), repeat=4):
        used = np.tri(n, k=-unit, dtype=bool)
        used = used if lower else used.T
        t = np.where(used, full, np.eye(n))
        t = adjoint(t) if transposed else t
        options = {"left": left, "lower": lower, "adjoint": transposed, "unit": unit}
        x = compute(primitives.triangular_solve, np.where(used, full, np.nan), b if left else b.mT, **options)
        assert_solves(t if left else t.mT, x if left else x.mT, b)


@pytest.mark.parametrize("n", [5, 70])
def test_subnormal_and_zero_diagonals(n, dtype):
    scale = np.array([np.finfo(dtype).tiny / 1024, 0], dtype)[:, None, None]
    t, b = scale * np.eye(n, dtype=dtype), scale[:1] * np.full((2, n, 1), 3, dtype)
    x = compute(primitives.triangular_solve, t, b, left=True, lower=True, adjoint=False, unit=False)
    assert (x[0] == 3).all()
    assert not np.isfinite(x[1]).any()


def test_the_vendors_lu_takes_subnormal_and_infinite_entries(dtype):
    whole = np.round(8 * normal(dtype, 2100, 40))
    small = np.finfo(dtype).tiny / 2**10
    a = np.stack([whole, whole * small, whole * np.where(np.arange(40) == 3, small, 1), whole]).astype(dtype)
    a[3, 7, 7] = np.inf
    lu, _, permutation, info = compute(primitives.lu, a)
    assert not info.any()
    assert (permutation[:3] == permutation[0]).all()
    assert_close(np.tril(lu[1:3], -1), np.tril(lu[[0, 0]], -1), dtype)
    np.testing.assert_allclose(lu[1, 39, 39].real / small, lu[0, 39, 39].real, rtol=1e-2)
    assert np.isnan(lu[3, 39, 39])
