"""`cummax`, `cummin` and `cumlogsumexp`, long products, and the first extreme."""

import numpy as np
import pytest

import pullback as pb
from pullback.gpu.ops.decompositions import first_largest, first_smallest
from pullback.testing import Case, normal

UFUNCS = {"cummax": np.maximum, "cummin": np.minimum, "cumlogsumexp": np.logaddexp}


def accumulated(name, x, axis, reverse=False):
    return (
        np.flip(accumulated(name, np.flip(x, axis), axis), axis)
        if reverse
        else UFUNCS[name].accumulate(x, axis)
    )


CASES = [
    Case(
        getattr(pb, name),
        normal(2, 5),
        reference=lambda x, n=name, r=reverse: accumulated(n, x, 1, r),
        dtypes=[pb.float64],
        axis=1,
        reverse=reverse,
    )
    for name, reverse in (("cummin", True), ("cumlogsumexp", False))
]


@pytest.mark.slow
def test_case(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.parametrize(("shape", "axis"), [((3, 37), 1), ((70_001,), 0), ((900, 9), 0)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cummax", "int8"),
        ("cummax", "float32"),
        ("cummin", "uint64"),
        ("cummin", "bool"),
        ("cumlogsumexp", "float32"),
    ],
)
def test_long_lines(name, dtype, shape, axis, device):
    x = np.random.default_rng(0).integers(-120, -1, shape).astype(dtype)
    if dtype == "float32":
        x.flat[[0, 1, -40, -20, -9]] = -np.inf, -np.inf, np.inf, np.inf, np.nan
    got = getattr(pb, name)(pb.asarray(x, device=device), axis).to_device("cpu")
    with np.errstate(invalid="ignore"):
        want = accumulated(name, x.astype(float) if dtype == "float32" else x, axis)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, want, atol=3e-6) if dtype == "float32" else np.testing.assert_array_equal(
        got, want
    )


def test_ties_share_and_masked_elements_get_nothing(device):
    assert pb.allclose(
        pb.grad(lambda x: pb.cummax(x)[3])(pb.asarray([1.0, 0, 1, 1, 2])), pb.asarray([1, 0, 1, 1, 0]) / 3
    )
    slope = pb.grad(lambda x: pb.cumlogsumexp(x)[1:].sum())(pb.asarray([-np.inf, -np.inf, 1e300, 1e300]))
    assert slope.tolist() == [0, 0, 1.5, 0.5]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize(("shape", "axes"), [((5000, 4), 0), ((3, 9000), 1), ((4, 3, 130), (0, 2))])
def test_a_product_whose_running_values_all_fit(shape, axes, dtype, device):
    """Large and small factors alternate, so every other one alone would overflow."""
    rng, along = np.random.default_rng(0), np.max(axes)
    x = rng.uniform(0.99, 1.01, shape).astype(dtype)
    scales = 2.0 ** (100 * (-1) ** np.indices(shape)[along])
    got = pb.prod(pb.asarray((x * scales).astype(dtype), device=device), axes).to_device("cpu")
    np.testing.assert_allclose(got, np.prod(x, axes, np.result_type(dtype, float)), 1e-5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "uint32", "float32"])
def test_the_first_extreme_in_one_reduction(dtype, device):
    rng = np.random.default_rng(0)
    values = (
        [-np.inf, -1.5, -0.0, 0.0, 1e-45, np.inf, np.nan, -np.nan]
        if dtype == "float32"
        else [-(2**31), -1, 0, 2**31 - 1]
    )
    x = rng.choice(values, (3, 200)).astype(dtype)
    x = np.repeat(x, 100, axis=0)
    for search, want in (first_largest, x.argmax(0)), (first_smallest, x.argmin(0)):
        with pb.default_device(device):
            np.testing.assert_array_equal(search(pb.asarray(x), axis=0).to_device("cpu"), want)
