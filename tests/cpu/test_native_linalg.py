"""The native linalg primitives: direct LAPACK calls for a few matrices, and loops across a batch of many."""

import itertools

import numpy as np
import pytest
from linalg_cuda.support import (
    adjoint,
    assert_close,
    assert_orthonormal,
    awkward,
    every_dtype,
    normal,
    take_rows,
    wide,
)

import pullback as pb
from pullback.linalg import primitives

pytestmark = every_dtype
each_method = pytest.mark.parametrize("count", [16, 37], ids=["lapack", "lanes"])
SHAPES = [(1, 1), (5, 5), (9, 4), (3, 7), (32, 32), (41, 70), (70, 41)]


def compute(op, *arrays, **params):
    prepared = pb.prepare(pb.make_program(lambda *xs: op(*xs, **params), *arrays))
    small = len(arrays[0]) >= 32 and max(size for x in arrays for size in x.shape[1:]) <= 32
    if params.get("vectors") != "complete":
        assert prepared.explain().startswith("kernel" if small else "library call")
    return op.pack([np.asarray(y) for y in op.unpack(prepared.run(*arrays))])


def matrices(dtype, count, m, n):
    hard = awkward(dtype, m, n)
    return np.concatenate([hard, normal(dtype, count - len(hard), m, n)])


@each_method
def test_lu(dtype, count):
    for m, n in SHAPES:
        a, k = normal(dtype, count, m, n), min(m, n)
        a[0], a[1, :, k // 2] = 0, 0
        packed, pivots, order, info = compute(primitives.lu, a)
        lower = np.tril(wide(packed), -1)[..., :k] + np.eye(m, k)
        assert_close(lower @ np.triu(packed)[:, :k], take_rows(a, order), dtype)
        assert abs(lower).max() < 1.42
        assert info.tolist() == [1, k // 2 + 1] + [0] * (count - 2)
        np.testing.assert_array_equal(primitives.pivots_to_permutation(pb.asarray(pivots), size=m), order)


@pytest.mark.parametrize("flipped", [False, True])
@each_method
def test_lu_substitute(dtype, count, flipped):
    for n, r in [(1, 1), (6, 1), (6, 3), (40, 2)]:
        a, b = (
            (normal(dtype, count, n, n) + 4 * n * np.eye(n, dtype=dtype))[:, ::-1],
            normal(dtype, count, n, r),
        )
        packed, _, order, _ = compute(primitives.lu, a)
        x = compute(primitives.lu_solve, packed, order, b, adjoint=flipped)
        assert_close(wide(adjoint(a) if flipped else a) @ x, b, dtype)


@each_method
def test_triangular_solve(dtype, count):
    for (left, flipped), (n, r) in itertools.product(np.ndindex(2, 2), [(5, 1), (4, 6)]):
        for lower, unit in (True, False), (False, left == flipped):
            a = normal(dtype, count, n, n) / 8 + 2 * np.eye(n, dtype=dtype)
            b = normal(dtype, count, *((n, r) if left else (r, n)))
            used = np.tri(n, k=-unit, dtype=bool) if lower else np.tri(n, k=-unit, dtype=bool).T
            t = np.where(used, wide(a), np.eye(n))
            options = {"left": bool(left), "lower": lower, "adjoint": bool(flipped), "unit": unit}
            x = compute(primitives.triangular_solve, np.where(used, a, np.nan), b, **options)
            t = adjoint(t) if flipped else t
            assert_close(t @ x if left else x @ t, b, dtype)


@each_method
def test_cholesky(dtype, count):
    for n in (3, 32, 40):
        root = normal(dtype, count, n, 2 * n)
        a = root @ adjoint(root)
        a[0, 1, 1], a[:2, 2, 2] = -1, np.nan
        lower, info = compute(primitives.cholesky, np.where(np.tri(n, dtype=bool), a, np.nan))
        assert info.tolist() == [2, 3] + [0] * (count - 2)
        assert not np.triu(lower[2:], 1).any()
        assert_close(wide(lower[2:]) @ adjoint(lower[2:]), a[2:], dtype)


@each_method
def test_qr(dtype, count):
    for (m, n), vectors in itertools.product(SHAPES, ("reduced", "complete")):
        a = matrices(dtype, count, m, n)
        q, r = compute(primitives.qr, a, vectors=vectors)
        assert_orthonormal(q)
        assert_close(wide(q) @ r, a, dtype)
        assert not np.tril(r, -1).any()
        (alone,) = compute(primitives.qr, a[::-1], vectors="none")
        assert_close(alone[:3], np.linalg.qr(wide(a[::-1][:3]), "r"), dtype, 20)  # signs included


@each_method
def test_eigh(dtype, count):
    for n in (1, 2, 7, 32, 40):
        a = matrices(dtype, count, n, n)
        full = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(n, dtype=dtype)
        a = np.where(np.tri(n, dtype=bool), a, np.nan)
        a[-1, -1, 0], a[-2, 0, 0] = np.inf, np.nan
        w, v, info = compute(primitives.eigh, a, vectors=True)
        assert (info != 0).tolist() == [False] * (count - 2) + [True] * 2
        w, v = w[:-2], v[:-2]
        assert (w[:, :-1] <= w[:, 1:]).all()
        assert_orthonormal(v)
        assert_close(wide(v) * w[:, None] @ adjoint(v), full[:-2], dtype)
        assert_close(compute(primitives.eigh, a, vectors=False)[0][:-2, None], w[:, None], dtype)


@each_method
def test_svd(dtype, count):
    for (m, n), vectors in itertools.product(SHAPES[:-1], ("reduced", "complete")):
        a, k = matrices(dtype, count, m, n), min(m, n)
        a[-1, -1, 0], a[-2, 0, 0] = np.inf, np.nan
        *parts, info = compute(primitives.svd, a, vectors=vectors)
        assert (info != 0).tolist() == [False] * (count - 2) + [True] * 2
        u, s, vh = (part[:-2] for part in parts)
        assert (s[:, :-1] >= s[:, 1:]).all()
        assert_orthonormal(u)
        assert_orthonormal(adjoint(vh))
        # LAPACK drops entries of the bidiagonal form that are below 50 roundings.
        assert_close(wide(u[..., :k]) * s[:, None] @ vh[:, :k], a[:-2], dtype, 2)
        assert_close(compute(primitives.svd, a, vectors="none")[0][:-2, None], s[:, None], dtype)


@each_method
def test_vectors_have_the_signs_that_they_have_eagerly(dtype, count):
    a = pb.asarray(normal(dtype, count, 4, 4))
    for function in (pb.linalg.eigh, pb.linalg.svd, pb.linalg.qr):
        for got, want in zip(pb.jit(function)(a), function(a)):
            np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize("n", [256, 333])
def test_lu_of_one_matrix_by_blocks(dtype, n):
    a = normal(dtype, 1, n, n)
    a[..., [200, 250]] = 0
    packed, pivots, order, info = compute(primitives.lu, a)
    assert_close((np.tril(wide(packed), -1) + np.eye(n)) @ np.triu(packed), take_rows(a, order), dtype)
    np.testing.assert_array_equal(primitives.pivots_to_permutation(pb.asarray(pivots), size=n), order)
    assert info == 201
