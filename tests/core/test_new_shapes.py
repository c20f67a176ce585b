"""Once a call has come to one op, new shapes skip its checks. Results and errors stay as they were."""

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda a, b: pb.vjp(f, a, b)[0]])
def test_products_at_sizes_that_differ_from_the_learned_ones(transform, device):
    rng, matmul = np.random.default_rng(0), transform(pb.matmul)
    dot = transform(lambda a, b: pb.tensordot(a, b, ([2, 0], [1, 0])))
    for n in range(1, 16):
        a, b = rng.normal(size=(3, 2, n)), rng.normal(size=(3, n, 4))
        assert_close(matmul(pb.asarray(a), pb.asarray(b)), a @ b)
        assert_close(dot(pb.asarray(a), pb.asarray(b)), np.tensordot(a, b, ([2, 0], [1, 0])))
    assert_close(matmul(pb.asarray(a[:1]), pb.asarray(b)), a[:1] @ b)
    assert_close(matmul(pb.asarray(a[..., :0]), pb.asarray(b[:, :0])), np.zeros((3, 2, 4)))
    with pytest.raises(pb.ShapeError, match="matmul"):
        matmul(pb.asarray(a), pb.asarray(b[:, 1:]))
    with pytest.raises(pb.ShapeError, match="tensordot"):
        dot(pb.asarray(a), pb.asarray(b[:1]))


def test_a_sum_that_was_learned_short_stays_accurate_when_long():
    for n in (*range(2, 16), 1 << 18):
        total = pb.asarray(np.full((n, 2), 0.1, np.float32)).sum(0)
        assert_close(total, np.full(2, n * np.float64(np.float32(0.1)), np.float32))
    with pytest.raises(pb.ShapeError, match="add"):
        pb.ones((2, 3)) + pb.ones((2, 4))
