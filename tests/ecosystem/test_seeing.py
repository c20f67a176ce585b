"""Printing, drawing, profiling and the search for a NaN."""

import re

import numpy as np
import pytest

import pullback as pb


def test_repr_shows_values_dtype_and_device(device):
    assert repr(pb.asarray([1, 2], pb.int8)) == f"Tensor([1, 2], dtype=int8, device='{device}')"


def test_a_program_prints_and_draws():
    program = pb.make_program(lambda x: pb.sin(x) * 3, np.ones(2))
    assert str(program).splitlines() == [
        "program(v0: float64[2]):",
        "  v1: float64[2] = sin(v0)",
        "  v2: float64[2] = multiply(v1, 3.0)",
        "  return v2",
    ]
    dot = program.to_dot()
    names = dict(re.findall(r'(n\d+) \[label="(\w+)', dot))
    edges = [(names[a], names[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)]
    assert edges == [("input", "sin"), ("sin", "multiply"), ("multiply", "output")]


def test_a_profile_times_each_step(device):
    a = pb.asarray(np.eye(70) + 1)
    prepared = pb.prepare(pb.make_program(lambda a: pb.tanh(a @ a), a), device)
    steps = prepared.profile(a)
    assert len(steps) == 2
    assert all(seconds > 0 for _, seconds in steps)
    assert "peak memory" in prepared.explain()


def makes_nan(x):
    y = pb.exp(x)
    return pb.sum(pb.log(y - 2))


def derivative_makes_nan(x):
    root = pb.sqrt(x)
    return pb.sum(root * 2 - pb.sqrt(x))  # infinity minus infinity, where the two paths meet


def line_of(f, offset):
    return re.escape(f"{__file__}:{f.__code__.co_firstlineno + offset}")


@pytest.mark.parametrize(
    "wrap", [lambda f: f, pb.jit, pb.grad, pb.vmap], ids=["eager", "jit", "grad", "vmap"]
)
def test_debug_nans_points_at_the_line(wrap, device):
    x = pb.zeros(2)
    with pb.debug_nans(), pytest.raises(FloatingPointError, match=line_of(makes_nan, 2) + r".* log\("):
        wrap(makes_nan)(x)
    assert pb.isnan(makes_nan(x))


def test_debug_nans_blames_the_forward_line_for_a_derivative(device):
    def f(x):
        return pb.sum(pb.pow(-2.0, x))

    with pb.debug_nans():
        assert float(f(pb.ones(2))) == -4
        with pytest.raises(pb.NanError, match=line_of(f, 1) + ": the derivative of pow"):
            pb.grad(f)(pb.ones(2))
        with pytest.raises(pb.NanError, match="the derivative of pow"):
            f(pb.asarray([1.0], requires_grad=True)).backward()


def test_debug_nans_sees_a_nan_where_two_cotangents_meet(device):
    with pb.debug_nans(), pytest.raises(pb.NanError, match=r"add\("):
        pb.grad(derivative_makes_nan)(pb.zeros(2))


def test_debug_nans_lets_a_given_nan_pass(device):
    with pb.debug_nans():
        assert pb.isnan(pb.sum(pb.asarray([np.nan]) + 1))
