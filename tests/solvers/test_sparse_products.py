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


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_the_derivative_of_a_sparse_array_has_its_pattern(format, device):
    a, x = sparse.csr_array(LEFT, device=device).asformat(format), pb.arange(6.0)
    expected = (LEFT != 0) * np.arange(6.0)
    slope = pb.grad(lambda p: pb.sum(p["a"] @ x))
    for f in (slope, pb.jit(slope)):
        assert_close(f({"a": a})["a"].todense(), expected)
    assert_close(pb.vjp(lambda a: a @ x, a)[1](pb.ones(4))[0].todense(), expected)
    assert_close(pb.jvp(lambda c: c * a, (2.0,), (3.0,))[1].todense(), 3 * LEFT)
    assert_close(pb.linearize(lambda c: c * a, 2.0)[1](3.0).todense(), 3 * LEFT)
    assert_close(pb.hvp(lambda a: pb.sum(a.data**2), (a,), (a,)).todense(), 2 * LEFT)
