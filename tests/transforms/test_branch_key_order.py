"""Branches may list a dict's keys in different orders."""

import pytest

import pullback as pb


def forwards(x):
    return [{"a": x, "b": 2 * x}]


def backwards(x):
    return [{"b": 3 * x, "a": 4 * x}]


def items(result):
    return [(key, float(value)) for key, value in result[0].items()]


def test_the_result_has_the_order_of_the_branch_that_runs(device):
    x = pb.asarray(1.0)
    assert items(pb.cond(x > 0, forwards, backwards, x)) == items(forwards(x))
    assert items(pb.cond(x < 0, forwards, backwards, x)) == items(backwards(x))
    for index, branch in [(-3, forwards), (1, backwards), (2, forwards), (9, backwards)]:
        assert items(pb.switch(index, [forwards, backwards] * 2, x)) == items(branch(x))


def test_a_traced_choice_between_orders_warns(device):
    with pytest.warns(UserWarning, match="order a dict's keys differently"):
        (result,) = pb.jit(lambda x: pb.cond(x > 0, forwards, backwards, x))(1.0)
    assert (result["a"], result["b"]) == (1, 2)
