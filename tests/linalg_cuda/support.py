"""Inputs for the linalg primitives, and a way to run one on the device."""

import numpy as np
import pytest

import pullback as pb

every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])


def compute(op, *arrays, **params):
    """The results of `op` as NumPy arrays."""
    results = op.unpack(op(*(pb.asarray(a, device="cuda:0") for a in arrays), **params))
    return op.pack([np.asarray(x.to_device("cpu")) for x in results])


def normal(dtype, *shape, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_spectrum(dtype, m, n, values):
    """An m by n matrix with these singular values."""
    left, right = (
        np.linalg.qr(wide(normal(dtype, size, len(values), seed=seed)))[0] for seed, size in enumerate((m, n))
    )
    return (left * values @ adjoint(right)).astype(dtype)


def awkward(dtype, m, n):
    """A batch of m by n matrices: deficient, tied, graded, triangular, huge and tiny."""
    k, limits, plain = min(m, n), np.finfo(dtype), normal(dtype, m, n)
    sparse = plain * (np.arange(m) % 2)[:, None] * (np.arange(n) % 3 > 0)
    cases = [np.zeros((m, n)), np.ones((m, n)), np.eye(m, n), np.eye(m, n)[::-1], sparse, np.triu(plain)]
    cases += [
        with_spectrum(dtype, m, n, s) for s in (np.ones(k), np.ones(k // 2 + 1), np.logspace(0, -20, k))
    ]
    cases += [plain * np.logspace(0, -18, n), plain * np.logspace(-18, 0, m)[:, None]]
    cases += [plain * (limits.max / (8 * (m + n) ** 1.5)), plain * (limits.tiny / limits.eps)]
    return np.stack([case.astype(dtype) for case in cases])


def wide(a):
    return a.astype(np.result_type(a, np.float64))


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def assert_close(got, expected, dtype, factor=1.0):
    """Each matrix is within a few roundings, for its size, of its largest expected entry."""
    assert got.shape == expected.shape
    if got.size:
        scale = np.abs(wide(expected)).max((-2, -1), keepdims=True)
        error = np.abs(wide(got) - expected) / np.where(scale == 0, 1, scale) / np.finfo(dtype).eps
        assert error.max() <= factor * 4 * (max(got.shape[-2:]) + 4), error.max((-2, -1))


def assert_orthonormal(q):
    """To within the rounding of inner products as long as its columns."""
    error = np.abs(adjoint(wide(q)) @ q - np.eye(q.shape[-1])) / np.finfo(q.dtype).eps
    assert error.max(initial=0) <= 2 * (q.shape[-2] + 12), error.max((-2, -1))


def assert_permutation(order):
    assert (np.sort(order) == np.arange(order.shape[-1])).all()


def take_rows(a, order):
    return np.take_along_axis(a, order[..., None], -2)


def take_columns(a, order):
    return np.take_along_axis(a, order[..., None, :], -1)
