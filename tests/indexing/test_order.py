"""Sorting, searching and running totals, against NumPy."""

import numpy as np
import pytest

import pullback as pb
from pullback.core.dtypes import ALL, INEXACT, NUMBER, ORDERED
from pullback.ops import cumulative, sort
from pullback.testing import Case, assert_close, check_grads, fixed, normal, to_numpy


def row(function, *samples, dtypes=("float64",), **params):
    numpy = getattr(np, function.__name__)
    return Case(function, *samples, reference=lambda *xs: numpy(*xs, **params), dtypes=dtypes, **params)


def ascending(size):
    return lambda rng, dtype: np.sort(normal(size)(rng, dtype))


def recurrence(a, b):
    h = b.copy()
    for i in reversed(range(len(h) - 1)):
        h[i] += a[i] * h[i + 1]
    return h


X = normal(3, 6, 2)
CASES = [
    row(pb.sort, X, dtypes=ALL, axis=1),
    row(pb.sort, X, axis=None),
    row(pb.argsort, X, dtypes=ALL, axis=1, stable=True),
    row(pb.argmax, X, dtypes=ORDERED, axis=1),
    row(pb.argmin, X, dtypes=ORDERED, keepdims=True),
    row(pb.count_nonzero, X, dtypes=["int8", "complex64"], axis=(0, 2)),
    row(pb.searchsorted, ascending(9), normal(2, 3), dtypes=ORDERED),
    row(pb.searchsorted, ascending(9), normal(), dtypes=["int32"], side="right"),
    row(pb.searchsorted, ascending(0), normal(2)),
    Case(
        pb.nonzero,
        fixed([[0, 3], [1, 0]]),
        reference=lambda x: (np.array([0, 1, 0]), np.array([1, 0, 0])),
        dtypes=["bool"],
        size=3,
    ),
    *(
        Case(op, X, reference=lambda x, f=f: f(x, 1, x.dtype), dtypes=NUMBER, axis=1, reverse=False)
        for op, f in ((cumulative.cumulative_sum, np.cumsum), (cumulative.cumulative_prod, np.cumprod))
    ),
    Case(
        cumulative.recurrence,
        normal(7, 2),
        normal(7, 2),
        reference=recurrence,
        dtypes=INEXACT,
        axis=0,
        reverse=True,
    ),
    Case(sort.true_positions, fixed([False, True, True]), reference=np.flatnonzero, dtypes=["bool"], count=2),
    row(pb.cumsum, X, dtypes=["bool", "uint8", "float32"]),
    row(pb.cumprod, normal(2, 0), axis=1),
    row(pb.cumulative_sum, X, axis=-1, include_initial=True),
    row(pb.cumulative_prod, normal(5), include_initial=True),
    row(pb.diff, X, dtypes=["bool", "float64"], n=2, axis=1),
    row(pb.diff, X, n=5, prepend=0.5),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


SPECIAL = np.array([np.nan, 0.0, -0.0, np.inf, -np.inf, -np.nan, 1.0, -1.0, 5e-324])
# One tile, many tiles and a ragged end, on either side of each size at which the kernels change.
SHAPES = [
    (1, 1, 1),
    (700, 3, 1),
    (33, 32, 1),
    (9, 100, 5),
    (3, 1000, 1),
    (2, 2049, 1),
    (2, 5000, 3),
    (1, 300_001, 1),
    (2, 70, 3000),
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sort_is_stable_at_any_size(shape, dtype, device):
    rng = np.random.default_rng(0)
    a = np.round(rng.standard_normal(shape) * 300).astype(dtype)
    if a.dtype.kind == "f":
        a = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), a).astype(dtype)
    np.testing.assert_array_equal(to_numpy(pb.argsort(pb.asarray(a), 1)), np.argsort(a, 1, stable=True))
    ours, expected = to_numpy(pb.sort(pb.asarray(a), 1)), np.sort(a, 1, stable=True)
    np.testing.assert_array_equal(ours, expected)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(expected[ours == 0]))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scans_at_any_size(shape, device):
    rng = np.random.default_rng(0)
    whole = rng.integers(-9, 9, shape)
    assert_close(pb.cumsum(pb.asarray(whole), 1), np.cumsum(whole, 1))
    a, w = np.exp(0.01 * rng.standard_normal(shape)), rng.random(shape)
    y, pull = pb.vjp(lambda x: pb.cumprod(x, 1), pb.asarray(a))
    expected = np.cumprod(a, 1)
    assert_close(y, expected, 1e-10)
    assert_close(pull(pb.asarray(w))[0], np.cumsum((w * expected)[:, ::-1], 1)[:, ::-1] / a, 1e-10)


def test_descending_keeps_ties_in_order(device):
    x = pb.asarray([1.0, np.nan, 2.0, 1.0, 2.0])
    assert pb.argsort(x, descending=True).tolist() == [1, 2, 4, 0, 3]
    np.testing.assert_array_equal(to_numpy(pb.sort(x, descending=True)), [np.nan, 2, 2, 1, 1])


def test_complex_order_with_nan(device):
    a = np.array([complex(re, im) for re in (np.nan, 2, 1) for im in (np.nan, 2, 1)])
    assert pb.argsort(pb.asarray(a)).tolist() == np.argsort(a, stable=True).tolist()


def test_nan_is_found_first_and_sorted_last(device):
    x = pb.asarray([1.0, np.inf, np.nan, -np.inf, np.nan])
    assert (int(pb.argmax(x)), int(pb.argmin(x))) == (2, 2)
    for side in ("left", "right"):
        table = np.sort(SPECIAL)
        found = pb.searchsorted(pb.asarray(table), pb.asarray(SPECIAL), side)
        assert found.tolist() == np.searchsorted(table, SPECIAL, side).tolist()
    assert pb.searchsorted([3, 1, 2], 2.5, sorter=[1, 2, 0]).item() == 2


@pytest.mark.parametrize("shape", [(0,), (5,), (3, 0, 2), (40, 30, 20)], ids=str)
def test_nonzero(shape, device):
    a = np.random.default_rng(0).integers(0, 2, shape) * 0.5
    assert_close(pb.nonzero(pb.asarray(a)), np.nonzero(a))


@pytest.mark.parametrize("values", [[0, 2, 3, 4], [2, 0, 3, 0, 5], [0, 0, 0], [1.5, 2, 0]], ids=str)
def test_cumulative_prod_has_exact_derivatives_at_zeros(values, device):
    check_grads(pb.cumulative_prod, (pb.asarray(values, pb.float64),), order=3 if len(values) == 4 else 2)


def test_a_zero_ends_a_product_that_would_overflow(device):
    x = pb.asarray([3.0, 0.0] + [1e30] * 5000)
    assert pb.cumprod(x).tolist() == [3] + [0] * 5001
    assert pb.grad(lambda x: pb.sum(pb.cumprod(x)[:3]))(x).tolist() == [1, 3 + 3 * 1e30] + [0] * 5000


@pytest.mark.parametrize("shape", [(1_000_000,), (200_000, 3)], ids=str)
def test_single_precision_running_sums_do_not_drift(shape, device):
    a = np.full(shape, 0.1, np.float32)
    assert_close(pb.cumsum(pb.asarray(a), 0), np.cumsum(a, 0, np.float64), 2e-7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pb.argmax(x[:0], 0), pb.ShapeError, "no element"),
        (lambda x: pb.argmin(1j * x), pb.DTypeError, "argmin is defined for"),
        (lambda x: pb.sort(x, 2), pb.AxisError, "sort: axis 2"),
        (pb.cumulative_sum, pb.ShapeError, "give an axis"),
        (lambda x: pb.searchsorted(x, 1), pb.ShapeError, "must be a vector"),
        (lambda x: pb.searchsorted(x[0], 1, "middle"), pb.ArgumentError, "side"),
        (lambda x: pb.nonzero(x[0, 0]), pb.ShapeError, "0-d"),
        (pb.jit(pb.nonzero), pb.TracerError, "size="),
        (lambda x: pb.diff(x, -1), pb.ArgumentError, "negative"),
    ],
)
def test_bad_input(call, error, message, device):
    with pytest.raises(error, match=message):
        call(pb.ones((2, 3)))
