"""Sizes at which CUDA changes algorithm: the radix sort, scans in one pass, masks, and sums of rows."""

import numpy as np
import pytest

import pullback as pb

pytestmark = pytest.mark.gpu


def eager_and_replayed(f, *arrays):
    given, compiled = [pb.asarray(a, device="cuda") for a in arrays], pb.jit(f)
    return [np.asarray(y.to_device("cpu")) for y in (f(*given), [compiled(*given) for _ in range(5)][-1])]


def keys(kind, shape):
    rng = np.random.default_rng(0)
    if kind == "one value":
        return np.full(shape, 3)
    if kind == "low bytes":
        return rng.integers(0, 70_000, shape)
    if kind == "high bytes":
        return rng.integers(1, 99, shape).astype(np.float32)
    if np.dtype(kind).kind != "f":
        return rng.integers(-(2**62), 2**62, shape).astype(kind)
    x = rng.normal(size=shape).astype(kind)
    for special in 0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf:
        x[rng.random(shape) < 0.01] = special
    return x


@pytest.mark.parametrize(
    ("kind", "shape", "axis"),
    [
        *((kind, (300_001,), 0) for kind in ("float32", "float64", "int8", "uint16", "int32", "int64")),
        *((kind, (300_001,), 0) for kind in ("one value", "low bytes", "high bytes")),
        ("float32", (17, 20_011), 1),
        ("int16", (100_003, 3), 0),
        ("float32", (4_200_001,), 0),
    ],
)
def test_sorts_are_stable_and_keep_every_bit(kind, shape, axis):
    x = keys(kind, shape)
    order = np.argsort(x, axis, kind="stable")
    for got in eager_and_replayed(lambda x: pb.argsort(x, axis), x):
        np.testing.assert_array_equal(got, order)
    for got in eager_and_replayed(lambda x: pb.sort(x, axis), x):
        assert got.tobytes() == np.take_along_axis(x, order, axis).tobytes()


@pytest.mark.parametrize("dtype", ["int32", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(5, 3000), (3, 4096 * 32), (1, 4096 * 1025 + 7)])
def test_running_sums_in_both_directions(shape, dtype):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)
    for got in eager_and_replayed(lambda x: pb.cumsum(x, 1, dtype), x):
        np.testing.assert_array_equal(got, x.cumsum(1))
    if dtype != "int32":
        for got in eager_and_replayed(lambda x: pb.vjp(lambda x: pb.cumsum(x, 1), x)[1](x)[0], x):
            np.testing.assert_array_equal(got, x[:, ::-1].cumsum(1)[:, ::-1])


def test_a_running_sum_is_the_same_in_every_run():
    x = pb.asarray(np.random.default_rng(0).normal(size=5_000_000), device="cuda")
    first = pb.cumsum(x)
    assert all(pb.array_equal(pb.cumsum(x), first) for _ in range(10))


def test_a_running_product_and_its_gradient():
    x = np.random.default_rng(0).uniform(0.999, 1.001, 200_003)
    products = x.cumprod()
    for got in eager_and_replayed(pb.cumprod, x):
        np.testing.assert_allclose(got, products, 1e-11)
    for got in eager_and_replayed(pb.grad(lambda x: pb.cumprod(x).sum()), x):
        np.testing.assert_allclose(got, products[::-1].cumsum()[::-1] / x, 1e-10)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("shape", [(1,), (15,), (4097,), (70, 1001), (5_000_011,)])
def test_masks(shape, share):
    rng = np.random.default_rng(0)
    mask = rng.random(shape) < share
    for dtype in "int8", "float32", "complex128":
        x = rng.integers(-99, 99, shape).astype(dtype)
        for index in mask, mask.reshape(len(mask), -1)[:, 0]:
            got = pb.asarray(x, device="cuda")[pb.asarray(index, device="cuda")]
            np.testing.assert_array_equal(got.to_device("cpu"), x[index])
    for got, want in zip(pb.nonzero(pb.asarray(mask, device="cuda")), np.nonzero(mask), strict=True):
        np.testing.assert_array_equal(got.to_device("cpu"), want)


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((1, 1, 64), 40_000, "float32"),
        ((2, 70_000, 64), 100_000, "float32"),
        ((2, 999, 65), 1025, "float32"),
        ((3, 200, 67), 129, "complex64"),
    ],
)
def test_sorted_rows_are_added_without_drift_and_alike_in_every_run(shape, count, dtype):
    rng = np.random.default_rng(0)
    x, rows = (rng.random(size).astype(dtype) for size in (shape, (shape[0], count, shape[2])))
    index, want = rng.integers(-shape[1], shape[1], count), x.astype(np.result_type(dtype, float))
    np.add.at(want, (slice(None), index), rows)
    eager, replayed = eager_and_replayed(lambda x, i, rows: x.at[:, i].add(rows), x, index, rows)
    np.testing.assert_allclose(eager, want, 3e-7)
    np.testing.assert_array_equal(replayed, eager)


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32", "complex64"])
@pytest.mark.parametrize(("shape", "count"), [((2,), 200), ((3000,), 3_000_001), ((50, 3), 70_001)])
def test_many_updates_crowd_into_a_small_table(shape, count, dtype):
    rng = np.random.default_rng(0)
    index, updates = rng.integers(1, shape[0], count), rng.integers(0, 9, (count, *shape[1:])).astype(dtype)
    x = -np.zeros(shape, dtype)
    want = x.copy()
    np.add.at(want, index, updates)
    for got in eager_and_replayed(lambda x, i, updates: x.at[i].add(updates), x, index, updates):
        np.testing.assert_array_equal(got, want)
        assert got[0].tobytes() == x[0].tobytes()


@pytest.mark.parametrize(("width", "dtype"), [(64, "float32"), (65, "float32"), (64, "complex64")])
def test_rows_that_are_spread_thinly_but_for_a_few_places(width, dtype):
    """Multiples of 1, or of the least subnormal, add exactly. The tenths at the hot places would drift."""
    rng = np.random.default_rng(0)
    index = np.where(rng.random(100_000) < 0.5, rng.integers(0, 3, 100_000), rng.integers(3, 5000, 100_000))
    rows = rng.integers(1, 9, (len(index), width)) * np.where(index % 7, 1, 2.0**-149)[:, None]
    rows = np.where(index[:, None] < 3, 0.1, rows).astype(dtype)
    want = np.zeros((5000, width), np.result_type(dtype, float))
    np.add.at(want, index, rows)
    for got in eager_and_replayed(
        lambda x, i, rows: x.at[i].add(rows), np.zeros(want.shape, dtype), index, rows
    ):
        np.testing.assert_allclose(got, want, 1e-7)
