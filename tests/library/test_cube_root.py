"""`cbrt` at a zero that its operand only touches."""

import pytest

import pullback as pb


def test_a_second_derivative_at_a_flat_zero_warns():
    second = pb.grad(pb.grad(lambda x: pb.cbrt(x * x) ** 3))
    assert float(second(0.5)) == pytest.approx(2)
    with pytest.warns(pb.DerivativeWarning):
        second(0.0)
