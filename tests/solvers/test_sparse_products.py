"""Products of two sparse arrays, under transforms."""

import numpy as np
import pytest

import pullback as pb
from pullback import sparse
from pullback.testing import assert_close

RNG = np.random.default_rng(0)
LEFT, RIGHT = (RNG.normal(size=shape) * (RNG.random(shape) < 0.4) for shape in ((4, 6), (6, 5)))


@pytest.mark.parametrize(("left", "right"), [("csr", "csc"), ("coo", "csr"), ("csc", "coo")])
def test_patterns_that_are_closed_over(left, right, device):
    a, b = (sparse.csr_array(m, device=device).asformat(f) for m, f in ((LEFT, left), (1j * RIGHT, right)))

    def loss(data, multiply):
        return pb.sum(abs(multiply(a.with_data(data), b)) ** 2)

    def product(a, b):
        assert (a @ b).nnz == np.count_nonzero(LEFT @ RIGHT)
        return (a @ b).todense()

    expected = pb.value_and_grad(loss)(a.data, lambda a, b: a.todense() @ b.todense())
    assert_close(pb.jit(pb.value_and_grad(loss), static_argnums=1)(a.data, product), expected)


def test_patterns_that_are_traced(device):
    a, b = (sparse.csr_array(m, device=device) for m in (LEFT, RIGHT))
    assert_close(pb.jit(lambda a, b: (a @ b) @ b.T)(a, b).todense(), LEFT @ RIGHT @ RIGHT.T)
    assert_close(pb.jit(lambda a: a @ sparse.csr_array((6, 2)))(a).todense(), np.zeros((4, 2)))
    with pytest.raises(pb.TracerError, match="room for 25,000,000 terms; close over"):
        pb.jit(lambda a: a @ a)(sparse.eye_array(5000, device=device))
