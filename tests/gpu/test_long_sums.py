"""A matrix product with a long sum and a small result is cut into slices."""

import numpy as np
import pytest

import pullback as pb
from pullback.gpu.ops.contract import slices_of_sum
from pullback.ops.gemm import arrange
from pullback.testing import normal


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "terms"), [("float64", 16384), ("float32", 20_001), ("complex128", 9003)])
@pytest.mark.parametrize("subscripts", ["ki,kj->ij", "ik,kj->ij", "ki,jk->ji", "ik,jk->ij"])
def test_values(subscripts, dtype, terms):
    rng, sizes = np.random.default_rng(0), {"i": 128, "j": 97, "k": terms}
    a, b = (normal(*map(sizes.get, term))(rng, np.dtype(dtype)) for term in subscripts[:5].split(","))
    expected = np.einsum(subscripts, a.conj(), b, optimize=True)
    f, args = (
        pb.jit(lambda a, b: pb.einsum(subscripts, a.conj(), b)),
        [pb.asarray(x, device="cuda:0") for x in (a, b)],
    )
    for _ in range(4):
        error = np.abs(np.asarray(f(*args).to_device("cpu")) - expected).max()
        assert error < 100 * np.finfo(dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize(("terms", "slices"), [(256, 1), (9003, 32), (20_001, 32), (1 << 18, 1)])
def test_short_and_very_long_sums_stay_whole(terms, slices):
    gemm = arrange(((2, 0), (2, 1), (0, 1)), {0: 128, 1: 97, 2: terms}, (False, False), pb.float64).gemm
    assert slices_of_sum(gemm, 132) == slices
