"""A short last axis that the compiler takes apart."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.schedule import schedule
from pullback.cpu.target import TARGET as CPU
from pullback.extend import Spec
from pullback.gpu.target import TARGET as CUDA
from pullback.testing import assert_close, normal


def gaussian(xp, x, y):
    return xp.exp(-xp.sum(abs(x[:, None] - y) ** 2, axis=-1))


def weighted(xp, x, y):
    d = xp.swapaxes((x[:, None] - y) * y[0], 0, 1)
    return xp.sum(d * xp.sum(d, axis=-1, keepdims=True), axis=(0, 2)) + xp.max(abs(d), axis=0)[:, 0]


def batched(xp, x, y):
    d = xp.reshape(x[:, None] * y, (2, -1, len(y), x.shape[-1]))
    return xp.sum(xp.sin(d)) + xp.sum(xp.mean(d, axis=0) ** 2, axis=-1)


def returned(xp, x, y):
    d = x[:, None] - y
    return d / xp.sum(1 + d * d, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("f", "count", "dtype"),
    [
        (gaussian, 3, "float64"),
        (gaussian, 2, "complex128"),
        (weighted, 4, "float64"),
        (batched, 2, "float64"),
        (returned, 3, "float32"),
    ],
)
def test_values_and_gradients_are_the_eager_ones(f, count, dtype, device):
    rng = np.random.default_rng(0)
    x, y = (normal(n, count)(rng, np.dtype(dtype)) for n in (130, 141))

    def both(x, y):
        value, pull = pb.vjp(lambda x, y: f(pb, x, y), x, y)
        return value, pull(value)

    with pb.default_device("cpu"):
        gradients = both(pb.asarray(x), pb.asarray(y))[1]
    compiled = pb.prepare(pb.make_program(both, x, y), device)
    for _ in range(4):
        assert_close(compiled.run(x, y), (f(np, x, y), gradients))


def test_a_sum_of_negative_zeros_is_zero(device):
    x = np.zeros((128, 3))
    compiled = pb.prepare(pb.make_program(lambda x: pb.sum(-(x[:, None] * x), axis=-1), x), device)
    for _ in range(4):
        assert not np.signbit(np.asarray(compiled.run(x).to_device("cpu"))).any()


@pytest.mark.parametrize("target", [CPU, CUDA], ids=["cpu", "cuda"])
def test_forces_store_nothing_for_each_pair(target):
    def energy(x):
        return pb.sum(1 / (1 + pb.sum((x[:, None] - x) ** 2, axis=-1)))

    equations = schedule(pb.make_program(pb.grad(energy), Spec((300, 3), "float64")), target).equations
    assert max(var.spec.size for equation in equations for var in equation.outputs) == 300 * 3
