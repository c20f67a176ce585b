"""Padding, repeating, blocks, windows and distinct elements, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pullback as pb
from pullback.core.dtypes import ALL, INEXACT
from pullback.ops.windows import overlap_add
from pullback.testing import Case, assert_close, normal, to_numpy

DOUBLE = ["float64"]


def row(function, *samples, **params):
    numpy = getattr(np, function.__name__)
    return Case(function, *samples, reference=lambda *xs: numpy(*xs, **params), dtypes=DOUBLE, **params)


def start(most):
    return lambda rng, dtype: np.asarray(rng.integers(0, most + 1))


def pasted(x, block, i, j):
    out = x.copy()
    out[i : i + 2, 1:2, j : j + 3] = block
    return out


def overlapped(parts):
    out = np.zeros((2, 8), parts.dtype)
    for i in range(3):
        out[:, 2 * i : 2 * i + 3] += parts[:, i]
    return out


def pooled(reducer, margins, **params):
    def reference(x):
        windows = sliding_window_view(np.pad(x, margins, constant_values=np.nan), (2, 3))[:, ::2]
        return getattr(np, f"nan{reducer}")(windows, (2, 3))

    def function(x):
        return pb.reduce_window(x, reducer, (2, 3), step=(1, 2), **params)

    return Case(function, normal(3, 6), reference=reference, dtypes=DOUBLE, order=1, name=f"pool-{reducer}")


X = normal(2, 3)
CASES = [
    *(row(pb.pad, X, pad_width=((1, 0), (8, 2)), mode=m) for m in ("edge", "reflect", "symmetric", "wrap")),
    row(pb.pad, normal(1), pad_width=2, mode="reflect"),
    row(pb.pad, X, pad_width=(1, 2)),
    row(pb.pad, X, pad_width=1, constant_values=((1, 2), (3, 4))),
    Case(
        lambda x, v: pb.pad(x, 1, constant_values=v),
        X,
        normal(),
        reference=lambda x, v: np.pad(x, 1, constant_values=v),
        dtypes=DOUBLE,
        name="pad-traced",
    ),
    row(pb.repeat, X, repeats=2, axis=0),
    row(pb.repeat, X, repeats=[2, 0, 3], axis=1),
    row(pb.repeat, X, repeats=0),
    Case(
        lambda x, i, j: pb.dynamic_slice(x, (i, 1, j - 5), (2, 1, 3)),
        normal(4, 3, 5),
        start(2),
        start(2),
        reference=lambda x, i, j: x[i : i + 2, 1:2, j : j + 3],
        dtypes=DOUBLE,
        name="dynamic_slice",
    ),
    Case(
        lambda x, block, i, j: pb.dynamic_update_slice(x, block, (i, -2, j)),
        normal(4, 3, 5),
        normal(2, 1, 3),
        start(2),
        start(2),
        reference=pasted,
        dtypes=DOUBLE,
        name="dynamic_update_slice",
    ),
    Case(
        pb.sliding_window_view,
        normal(2, 8),
        reference=lambda x: sliding_window_view(x, 3, 1)[:, ::2],
        dtypes=ALL,
        window_shape=3,
        axis=1,
        step=2,
    ),
    Case(
        pb.sliding_window_view,
        normal(7, 2, 6),
        reference=lambda x: sliding_window_view(x, (5, 2), (2, 0))[::3],
        dtypes=DOUBLE,
        window_shape=(5, 2),
        axis=(2, 0),
        step=(1, 3),
    ),
    Case(
        overlap_add,
        normal(2, 3, 3),
        reference=overlapped,
        dtypes=INEXACT,
        axes=(1,),
        lengths=(8,),
        steps=(2,),
    ),
    pooled("sum", 0),
    pooled("prod", 1, padding=1),
    pooled("min", ((0, 1), (2, 0)), padding=((0, 1), (2, 0))),
    pooled("max", (0, 1), padding="same"),
    pooled("mean", (0, 1), padding="same"),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex128"])
@pytest.mark.parametrize(("axis", "count"), [(0, 5), (1, 300), (2, 130)])
def test_many_parts_join(axis, count, dtype, device):
    rng, shape = np.random.default_rng(0), (3, 2, 8)
    shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in rng.choice([0, 1, 3, 700], count)]
    parts = [normal(*s)(rng, np.dtype(dtype)) for s in shapes]
    assert_close(pb.concat(list(map(pb.asarray, parts)), axis=axis), np.concatenate(parts, axis), 0)


def test_repeats_in_a_tensor(device):
    x, counts = pb.asarray([1.0, 2.0, 3.0]), pb.asarray([2, 0, 1])
    assert pb.repeat(x, counts).tolist() == [1, 1, 3]
    assert pb.repeat(x, counts[:1]).tolist() == [1, 1, 2, 2, 3, 3]
    assert pb.repeat(x, [2]).tolist() == [1, 1, 2, 2, 3, 3]
    assert pb.grad(lambda x: pb.sum(pb.repeat(x, counts)))(x).tolist() == [2, 0, 1]
    assert pb.jit(lambda x, n: pb.repeat(x, n, size=4))(x, counts).tolist() == [1, 1, 3, 3]
    with pytest.raises(pb.TracerError, match="size="):
        pb.jit(pb.repeat)(x, counts)
    with pytest.raises(ValueError, match="must not be negative; got -1"):
        pb.repeat(x, counts - 1).tolist()


@pytest.mark.parametrize("staged", [False, True])
def test_a_block_must_lie_inside(staged, device):
    x = pb.zeros(5)
    for f in (lambda i: pb.dynamic_slice(x, [i], [2]), lambda i: pb.dynamic_update_slice(x, x[:2], [i])):
        for bad in (4, -1, -6):
            with pytest.raises(IndexError, match=f"2 elements from index {bad} leave axis 0 of size 5"):
                (pb.jit(f) if staged else f)(bad).tolist()


def test_ties_in_a_window_share_equally(device):
    gradient = pb.grad(lambda x: pb.sum(pb.reduce_window(x, "max", (2, 2))))(pb.asarray([[1.0, 1], [0, 1]]))
    assert_close(gradient, np.array([[1, 1], [0, 1]]) / 3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "float32"), ((0, 2), "float32"), ((9,), "bool"), ((50, 60), "complex128")],
    ids=str,
)
def test_unique(shape, dtype, device):
    a = np.round(normal(*shape)(np.random.default_rng(0), np.dtype(dtype)).astype(complex))
    a = np.asarray(a if dtype == "complex128" else a.real).astype(dtype)
    x, expected = pb.asarray(a), np.unique(a, True, True, True)
    assert_close(tuple(pb.unique_all(x)), expected)
    assert_close(pb.unique(x, True, True, True), expected)
    assert_close(pb.unique_values(x), expected[0])
    assert_close(pb.unique_counts(x).counts, expected[3])
    assert_close(pb.unique_inverse(x).inverse_indices, expected[2])


def test_unique_with_nan_and_derivatives(device):
    x = pb.asarray([np.nan, 2.0, 0.0, -0.0, np.nan, 2.0])
    np.testing.assert_array_equal(to_numpy(pb.unique_values(x)), [0, 2, np.nan, np.nan])
    np.testing.assert_array_equal(to_numpy(pb.unique(x)), [0, 2, np.nan])
    assert pb.grad(lambda x: pb.sum(pb.unique_values(x)[:2]))(x).tolist() == [0, 1, 1, 0, 0, 0]
    with pytest.raises(pb.TracerError, match="unique_values depends on the values"):
        pb.jit(pb.unique_values)(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pb.pad(x, -1), pb.ArgumentError, "negative"),
        (lambda x: pb.pad(x, 1.5), pb.DTypeError, "integers"),
        (lambda x: pb.pad(x, (1, 2, 3)), pb.ShapeError, "2 pairs"),
        (lambda x: pb.pad(x, 1, "mirror"), pb.ArgumentError, "mode must be"),
        (lambda x: pb.pad(x[:0], 1, "edge"), pb.ShapeError, "no element"),
        (lambda x: pb.pad(x, 1, constant_values=[1, 2, 3]), pb.ShapeError, "constant_values"),
        (lambda x: pb.repeat(x, [1, 2], 1), pb.ShapeError, "each of 3"),
        (lambda x: pb.repeat(x, 1.5), pb.DTypeError, "integers"),
        (lambda x: pb.repeat(x, -1), pb.ArgumentError, "negative"),
        (lambda x: pb.dynamic_slice(x, [0], [1]), pb.ShapeError, "a start for each axis"),
        (lambda x: pb.dynamic_slice(x, [0, [0]], [1, 1]), pb.IndexingError, "one integer"),
        (lambda x: pb.sliding_window_view(x, 4, 1), pb.ShapeError, "does not fit"),
        (lambda x: pb.sliding_window_view(x, 2), pb.ShapeError, "a window size and a step each"),
        (lambda x: pb.sliding_window_view(x, 2, 1, step=0), pb.ArgumentError, "at least 1"),
        (lambda x: pb.reduce_window(x, "median", 2, 1), pb.ArgumentError, "reducer"),
    ],
)
def test_bad_input(call, error, message, device):
    with pytest.raises(error, match=message):
        call(pb.ones((2, 3)))
