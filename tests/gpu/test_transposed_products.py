"""An eager product reads a transposed operand where it lies."""

import numpy as np
import pytest

import pullback as pb

USES = [
    lambda xp, x: x.T @ x[:, 0],
    lambda xp, x: x[0] @ x.T,
    lambda xp, x: x.T @ x,
    lambda xp, x: x @ x.T,
    lambda xp, x: x.T @ x[:, :3].T.T,
    lambda xp, x: x[1:].T @ x[1:],
    lambda xp, x: x.T[:, 1:] @ x[1:],
    lambda xp, x: x[:2].T @ x[:3, :2].T,
    lambda xp, x: x.T.T + 1,
    lambda xp, x: x[1:].T * 2,
    lambda xp, x: x.T[1::2],
    lambda xp, x: x.T[:],
    lambda xp, x: x.T.reshape(-1),
    lambda xp, x: x[:, None].T[..., None] * 1,
    lambda xp, x: xp.tensordot(
        x.reshape(2, 3, -1, 3, 5).transpose(4, 2, 1, 3, 0), x[:2, :3].T, ([4, 2], [1, 0])
    ),
    lambda xp, x: x.reshape(2, 3, -1, 3, 5).transpose(4, 3, 2, 1, 0) - 1,
]


@pytest.mark.parametrize("shape", [(12, 15), (210, 105)])
def test_values(shape, device):
    x = np.random.default_rng(0).standard_normal(shape)
    for use in USES:
        np.testing.assert_allclose(use(pb, pb.asarray(x)).to_device("cpu"), use(np, x), atol=1e-11)


@pytest.mark.gpu
def test_the_transpose_is_never_stored():
    x, v = pb.ones((1024, 2048), device="cuda:0"), pb.ones(1024, device="cuda:0")
    before, transposed = x.device.pool.stats().used, x.T
    assert float((transposed @ v)[7]) == 1024
    assert x.device.pool.stats().used - before < x.nbytes / 2


@pytest.mark.gpu
def test_a_large_conjugate_is_stored_only_if_something_else_reads_it():
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((1100, 1000)) + 1j * rng.standard_normal((1100, 1000))).astype("complex64")
    x = pb.asarray(a, device="cuda:0")
    before, adjoints = x.device.pool.stats().used, [x.mH, x.conj().T]
    for adjoint in adjoints:
        np.testing.assert_allclose((adjoint @ x[:, 0]).to_device("cpu"), a.conj().T @ a[:, 0], atol=1e-2)
    assert x.device.pool.stats().used - before < x.nbytes / 2
    for use in (
        lambda x: x.conj(),
        lambda x: x.conj().T + 1,
        lambda x: x.T.conj()[3],
        lambda x: x.conj().conj(),
    ):
        np.testing.assert_array_equal(use(x).to_device("cpu"), use(a))
