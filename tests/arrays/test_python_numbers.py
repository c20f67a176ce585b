"""A Python number that `jit` or a loop has made into an operand gives the eager result, or raises."""

import itertools
import operator
import sys

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.pow, operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    *(operator.lt, operator.ge, operator.eq),
]


def outcome(f, *args):
    try:
        y = f(*args)
        return y.tolist() if isinstance(y, pb.Tensor) else y
    except (ArithmeticError, TypeError, ValueError):
        return "raises"


@pytest.mark.parametrize("f", OPERATORS, ids=lambda f: f.__name__)
def test_operators_on_numbers_follow_python(f):
    jitted = pb.jit(lambda a, b: f(a, b))
    for a, b in itertools.product([True, False, 3, -7, 1 << 40], [True, 2, 70, -3]):
        want, got = outcome(f, a, b), outcome(jitted, a, b)
        beyond = (type(want) is int and abs(want) >= 2**63) or (f is operator.pow and b < 0)
        assert (got, type(got)) == (("raises", str) if beyond else (want, type(want))), (a, b)


@pytest.mark.parametrize("f", [operator.neg, operator.pos, abs, operator.mul], ids=lambda f: f.__name__)
def test_a_bool_counts_as_an_int(f):
    args = [True] * (2 if f is operator.mul else 1)
    assert type(got := pb.jit(lambda *xs: f(*xs))(*args).item()) is int and got == f(*args)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64", "float32"])
def test_a_number_beside_an_array_acts_as_it_does_eagerly(dtype, device):
    x = pb.asarray([0, 44, 127], dtype)
    functions = [
        *(lambda x, n, f=f: f(x, n) for f in (operator.lt, operator.eq, operator.add, operator.truediv)),
        *(lambda x, n: pb.greater(n, x), lambda x, n: pb.clip(x, 0, n), lambda x, n: pb.clip(x, n, None)),
        *(lambda x, n: pb.where(x > 1, x, n), lambda x, n: x.at[0].set(n), lambda x, n: pb.full_like(x, n)),
        *(lambda x, n: pb.asarray([x[0], n]), lambda x, n: x + pb.asarray(n, x.dtype)),
        *(lambda x, n: x + pb.real(n), lambda x, n: x[:1] ** n, lambda x, n: pb.pad(x, 1, constant_values=n)),
    ]
    for index, f in enumerate(functions):
        jitted = pb.jit(f)
        for n in (3, 256, 300, -1, -212):
            assert outcome(jitted, x, n) == pytest.approx(outcome(f, x, n)), (index, n)


def test_a_long_shift_is_right_beside_floats(device):
    shifted = pb.jit(lambda x, n, k: x * (n << k))
    for n, k, expected in [(1, 70, 2.0**70), (-3, 900, -3 * 2.0**900), (0, 5000, 0), (1, 5000, np.inf)]:
        assert shifted(pb.ones(()), n, k) == expected
    assert pb.jit(lambda x, k: x / (1 << k))(pb.ones(()), 70) == 2.0**-70
    assert pb.jit(lambda x, n: x * (n << 70))(pb.ones(()), 3) == 3 * 2.0**70


def test_negative_and_large_powers_are_floats_where_floats_are_wanted(device):
    x = pb.asarray([1.0, 2.0], pb.float32)
    for f, k in [(lambda x, k: x * 10**-k, 3), (lambda x, k: x * 10**k, -3), (lambda x, k: x / k**4, 10**6)]:
        assert_close(pb.jit(f)(x, k), f(x, k))
    assert pb.jit(lambda x, k: x[2**k - 1])(x, 1) == 2
    assert pb.fori_loop(0, 4, lambda i, total: total + 2**-i, 0.0) == 1.875


@pytest.mark.parametrize(
    ("f", "n"),
    [
        (lambda n: n + 1, sys.maxsize),
        (lambda n: n - 9, -sys.maxsize),
        (lambda n: n * 2 + 2**30, 2**62 - 2**20),
        (lambda n: (n | sys.maxsize) + 1, 3),
        (lambda n: (-sys.maxsize - 1) // n, -1),
    ],
)
def test_a_small_step_at_the_edge_of_int64_does_not_wrap(f, n):
    assert outcome(pb.jit(f), n) in (f(n), "raises")


def test_an_int_at_the_edge_of_int64_is_still_a_tensor():
    assert pb.jit(lambda n: n.astype(pb.float64))(sys.maxsize) == float(sys.maxsize)
    for f in (lambda n: n - 1, lambda n: n * 1, lambda n: -n + 1, lambda n: (n | 1) - 1):
        assert pb.jit(f)(sys.maxsize).item() == f(sys.maxsize)


def test_an_int_that_overflows_in_a_loop_raises():
    with pytest.raises(pb.OutOfRangeError, match="int64"):
        pb.fori_loop(1, 30, lambda i, product: product * i, 1)


@pytest.mark.parametrize(
    "f",
    [
        lambda: pb.fori_loop(0, 5, lambda i, n: n + 1, sys.maxsize - 2),
        lambda: pb.while_loop(lambda n: n < 0, lambda n: n - 1, 2 - sys.maxsize),
        lambda: pb.scan(lambda n, _: (n * 2 + 1, n + 1), 2**62 - 1, length=2)[1],
        lambda: pb.scan(lambda s, _: ((s[1] * 2 + 1, s[1]), s[0] + 1), (0, 2**62 - 1), length=2)[1],
        lambda: pb.fori_loop(0, 63, lambda i, n: 2 * n + 1, 0) + 1,
    ],
)
def test_a_carry_that_steps_over_the_edge_of_int64_raises(f):
    for run in f, pb.jit(f):
        with pytest.raises(pb.OutOfRangeError, match="int64"):
            run().tolist()


@pytest.mark.parametrize(
    "through",
    [
        lambda make, n: pb.jit(make)(n) + 1,
        lambda make, n: pb.jit(lambda m: m + 1)(make(n)),
        lambda make, n: pb.checkpoint(make)(n) + 1,
        lambda make, n: pb.cond(n > 0, make, lambda n: 0, n) + 1,
    ],
)
def test_an_int_stays_checked_across_programs(through):
    def f(n):
        return through(lambda n: 2 * n + 1, n)

    for run in pb.jit(f), lambda n: f(pb.jit(lambda n: n)(n)):
        assert run(3) == 8
        with pytest.raises(pb.OutOfRangeError, match="int64"):
            run(2**62 - 1).tolist()


def test_a_carry_may_be_at_the_edge_of_int64():
    assert pb.fori_loop(0, 3, lambda i, n: n - 1, sys.maxsize) == sys.maxsize - 3
    assert pb.fori_loop(0, 63, lambda i, n: 2 * n + 1, 0) == sys.maxsize


def test_options_have_derivatives():
    x = pb.asarray([1.0, np.nan, np.inf])
    assert pb.grad(lambda v: pb.sum(pb.nan_to_num(x, nan=v, posinf=2 * v)))(5.0) == 3
    assert pb.grad(lambda c: pb.var(pb.asarray([0.0, 2.0]), correction=c))(0.0) == 0.5
    assert pb.grad(lambda c: pb.std(pb.asarray([0.0, 2.0]), ddof=c))(0.0) == 0.25


def test_stop_gradient_snapshots_an_array():
    array = np.ones(2)
    frozen = pb.stop_gradient({"a": array})
    array[0] = 5
    assert frozen["a"].tolist() == [1, 1]


@pytest.mark.parametrize("table", [np.arange(3.0), [0.0, 1.0, 2.0]], ids=["array", "list"])
def test_a_traced_index_into_a_host_table_names_the_way_out(table):
    with pytest.raises(pb.TracerError, match=r"pb\.asarray\(table\)\[i\]"):
        pb.fori_loop(0, 3, lambda i, total: total + table[i], 0.0)


@pytest.mark.parametrize("reduce", [pb.sum, pb.prod, pb.nansum, lambda x: pb.max(x, initial=0.0)])
def test_an_empty_mask_has_a_gradient_of_zero(reduce, device):
    w = pb.asarray(np.ones((2, 2)), requires_grad=True)
    reduce((pb.ones((3, 2)) @ w)[pb.zeros(3, pb.bool)] ** 2).backward()
    assert w.grad.tolist() == [[0, 0], [0, 0]]
