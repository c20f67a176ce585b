"""Eager products on which NumPy is slow."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import normal


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, a, b: xp.kron(a.T, b),
        lambda xp, a, b: xp.einsum("ij,kl->ikjl", a, b),
        lambda xp, a, b: a[..., None] / b[0],
    ],
)
def test_an_outer_product_keeps_its_bits_once_it_is_hot(f, monkeypatch):
    monkeypatch.setattr("pullback.cpu.hot._HOT", 1)
    a, b = np.random.default_rng(0).standard_normal((150, 130)), np.array([[3.0, np.inf], [np.nan, -0.1]])
    for _ in range(3):
        np.testing.assert_array_equal(f(pb, pb.asarray(a), pb.asarray(b)), f(np, a, b))


@pytest.mark.parametrize(("m", "k", "n"), [(2, 2, 2), (3, 3, 1), (1, 4, 2)])
def test_long_stacks_of_tiny_matrices(m, k, n):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((40, 30, m, k)) + 1j, rng.standard_normal((40, 30, k, n)) - 2j
    np.testing.assert_allclose(pb.asarray(a) @ pb.asarray(b), a @ b, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_few_long_sums(dtype):
    rng = np.random.default_rng(0)
    a, b = (normal(rows, 300_000)(rng, np.dtype(dtype)) for rows in (3, 2))
    for f in (lambda a, b: a @ b.conj().T, lambda a, b: a.conj() @ b.T):
        for run in f, pb.jit(f):
            np.testing.assert_allclose(run(pb.asarray(a), pb.asarray(b)), f(a, b), atol=1e-9)


def test_two_rows_times_a_wide_matrix():
    rng = np.random.default_rng(0)
    a, b = normal(2, 300)(rng, np.dtype(complex)), normal(300, 300)(rng, np.dtype(complex))
    for f in (lambda a, b: a @ b, lambda a, b: a.conj() @ b.T, lambda a, b: a[:, ::-1] @ b[::-1]):
        np.testing.assert_allclose(f(pb.asarray(a), pb.asarray(b)), f(a, b), atol=1e-11)
