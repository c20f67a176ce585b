"""A product with a side of two or three joins the elementwise kernel beside it."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.products import open_products
from pullback.compiler.schedule import schedule
from pullback.compiler.simplify import simplify
from pullback.gpu.target import TARGET as CUDA


def layer(x, w, u):
    return pb.sum(pb.sin(pb.tanh(x @ w) @ u.T))


@pytest.mark.parametrize(("rows", "side"), [((8200,), 2), pytest.param((41, 200), 3, marks=pytest.mark.slow)])
def test_a_layer_and_its_gradient(rows, side, device):
    rng, f = np.random.default_rng(0), pb.value_and_grad(layer, (0, 1, 2))
    args = [pb.asarray(rng.standard_normal(shape) / 4) for shape in [(*rows, side), (side, 129), (side, 129)]]
    program, expected = simplify(pb.make_program(f, *args)), pb.tree.leaves(f(*args))
    assert "contract" not in [equation.op.name for equation in schedule(program, CUDA).equations]
    for actual in open_products(program, CUDA).evaluate(*args), pb.tree.leaves(pb.jit(f)(*args)):
        for x, y in zip(actual, expected, strict=True):
            np.testing.assert_allclose(x.to_device("cpu"), y.to_device("cpu"), atol=1e-10)


def test_a_product_that_is_stored_anyway_stays():
    program = pb.make_program(
        lambda x, w, u: (x @ w) @ u, np.ones((8200, 2)), np.ones((2, 129)), np.ones((129, 3))
    )
    assert [equation.op.name for equation in schedule(program, CUDA).equations] == ["contract"] * 2


def test_a_product_over_no_terms_is_not_thin():
    program = pb.make_program(lambda x, w: pb.cos(x @ w), np.ones((8200, 0)), np.ones((0, 129)))
    assert schedule(program, CUDA).output_specs == program.output_specs
