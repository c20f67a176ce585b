"""Under `jit`, what is computed twice is also pulled back only once."""

import gc

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close


def products(f, *args):
    return [e.op.name for e in pb.make_program(f, *args).equations].count("contract")


@pytest.mark.parametrize("transform", [pb.grad, pb.hessian, lambda f: pb.grad(lambda w: pb.grad(f)(w).sum())])
def test_a_repeated_layer_costs_no_more_products(transform, device):
    x, w = (pb.asarray(a) for a in np.random.default_rng(0).normal(size=(2, 3, 3)))

    def layer(w):
        return pb.tanh(x @ w * 0.5) @ w

    def twice(w):
        return pb.sum(pb.sin(layer(w)) * pb.cos(layer(w)))

    def once(w):
        y = layer(w)
        return pb.sum(pb.sin(y) * pb.cos(y))

    assert products(transform(twice), w) == products(transform(once), w)
    assert_close(pb.jit(transform(twice))(w), transform(twice)(w))


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit])
def test_each_call_of_a_clipping_rule_clips_by_itself(wrap, device):
    clipped = pb.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (pb.clip(ct, -1, 1),))
    f = wrap(clipped)
    assert pb.jit(pb.grad(lambda x: 5 * f(x) + 7 * f(x)))(1.0) == 2


def test_literals_that_compare_equal_stay_apart(device):
    def f(x):
        return pb.copysign(x, 0.0) + 3 * pb.copysign(x, -0.0)

    assert_close(pb.jit(pb.value_and_grad(f))(1.0), (np.float64(-2), np.float64(-2)))


def test_a_long_trace_that_fails_leaves_the_collector_running():
    def f(x):
        for _ in range(1100):
            x = pb.sin(x)
        return bool(x)

    with pytest.raises(pb.TracerError):
        pb.jit(f)(1.0)
    assert gc.isenabled()
