"""Built-in ops keep a loop in native code, and give there what they give eagerly."""

import re

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, normal

BODIES = {
    "sort": lambda x: pb.sort(x, axis=0) + pb.sort(x, axis=1),
    "argsort": lambda x: pb.argsort(pb.round(x), axis=0) + pb.argsort(x > 0, axis=1),
    "searchsorted": lambda x: sum(pb.searchsorted(pb.sort(x[0]), x, side=s) for s in ("left", "right")),
    "argmax": lambda x: x + pb.argmax(x, axis=0) - pb.argmin(x, axis=1, keepdims=True),
    "windows": pb.grad(lambda x: pb.sum(pb.sliding_window_view(x, (2, 3)) ** 3)),
    "products": lambda x: pb.grad(lambda x: pb.sum(abs(pb.cumprod(x + 1j, axis=1))))(x) + pb.prod(x, axis=0),
    "scatters": lambda x: abs(
        (x + 1j).at[pb.asarray([1, 1, 3]), 2:].multiply(2j).at[:, pb.asarray([0, 0])].add(1)
    ),
    "real transforms": lambda x: pb.fft.irfft2(1j * pb.fft.rfft2(x), x.shape),
    "prime transforms": lambda x: (
        pb.fft.fft(x[:, :7]).real.sum() + pb.fft.irfft(pb.fft.rfft(x[0], 11), 12) + x
    ),
}


def looped(name):
    return lambda xs: pb.scan(lambda _, x: (None, BODIES[name](x)), None, xs)[1]


@pytest.mark.parametrize("name", BODIES)
def test_a_loop_stays_native(name):
    xs = np.random.default_rng(0).standard_normal((3, 10, 12))
    if "sort" in name or name == "argmax":
        xs[1, 0, :5], xs[1, 3:6, 1] = [np.nan, 0.0, -0.0, np.inf, np.nan], [np.nan, -np.inf, np.nan]
    compiled = pb.prepare(pb.make_program(looped(name), xs))
    assert "python" not in compiled.explain()
    assert_close(compiled.run(xs), pb.stack([BODIES[name](pb.asarray(x)) for x in xs]))


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("float32", "int16", "uint64", "bool")),
    ],
)
def test_sorts_of_any_length_are_stable(dtype):
    def sorts(x):
        return [sort(x, axis=axis) for sort in (pb.sort, pb.argsort) for axis in (0, 1)]

    for shape in (16, 17), (3, 70_001), (3000, 20):
        x = np.round(3 * np.random.default_rng(0).standard_normal(shape))  # with zeros of both signs
        x = np.where(x == 4, np.nan, x).astype(dtype) if "float" in dtype else x.astype(int).astype(dtype)
        compiled = pb.prepare(pb.make_program(sorts, x))
        assert "python" not in compiled.explain()
        expected = [sort(x, axis, "stable") for sort in (np.sort, np.argsort) for axis in (0, 1)]
        for got, want in zip(map(np.asarray, compiled.run(x)), expected, strict=True):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(d, marks=pytest.mark.slow) for d in ("complex128", "int8"))]
)
def test_running_totals_along_any_axis(dtype):
    def totals(x):
        found = [f(x, axis=1) for f in (pb.cumsum, pb.cumprod, pb.prod)]
        if x.dtype == pb.int8:
            return found
        return found, pb.grad(lambda x: pb.sum(abs(pb.cumsum(x, axis=1) + pb.cumprod(x, axis=1))))(x)

    for shape in (1, 50), (7, 9), (3, 20, 3), (2, 9, 37), (5, 6, 2049), (4001, 30):
        x = pb.asarray(normal(*shape)(np.random.default_rng(0), np.dtype(dtype)))
        assert_close(pb.jit(totals)(x), totals(x))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_argsort_of_keys_that_differ_in_their_last_bits(dtype):
    steps = np.random.default_rng(0).integers(-40, 40, 5000)
    x, info = (1 + steps * 2.0**-52, np.finfo(dtype)) if dtype == "float64" else (steps, np.iinfo(dtype))
    x[[7, 70]] = info.max, info.min
    np.testing.assert_array_equal(pb.jit(pb.argsort)(x), np.argsort(x, kind="stable"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "name"), [("float32", "add"), ("float64", "set"), ("int16", "max"), ("float64", "multiply")]
)
def test_updates_of_whole_rows(dtype, name):
    rng = np.random.default_rng(0)
    for rows, count, width in (50, 3000, 70), (90_000, 3000, 17):
        x, new = (pb.asarray(normal(n, width)(rng, np.dtype(dtype))) for n in (rows, count))
        index = pb.asarray(rng.integers(50, size=count))

        def update(x, index, new):
            return getattr(x.at[index], name)(new)

        assert_close(pb.jit(update)(x, index, new), update(x, index, new))


def test_explain_names_the_op_that_forces_python():
    def f(xs):
        return pb.scan(lambda _, x: (None, pb.sin(pb.pure_callback(np.sort, x, x))), None, xs)[1]

    text = pb.prepare(pb.make_program(f, np.zeros((3, 10)))).explain()
    assert re.search(r"python call scan, because of \(python call .*pure_callback of sort\)", text)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float64", "uint64", "int8", "bool"))],
)
def test_running_extremes_are_one_kernel(dtype):
    def extremes(x):
        return pb.cummax(x, 1), pb.cummin(x, 1, reverse=True)

    for shape in (1, 300, 1), (7, 30, 3), (2, 30, 1100):
        x = np.random.default_rng(0).integers(-9, 10, shape)
        x = np.where(x == 4, np.nan, x).astype(dtype) if "float" in dtype else (x * (x % 2)).astype(dtype)
        compiled = pb.prepare(pb.make_program(extremes, x))
        assert compiled.explain().count("kernel") == 2
        want = np.maximum.accumulate(x, 1), np.minimum.accumulate(x[:, ::-1], 1)[:, ::-1]
        for got in compiled.run(x), extremes(pb.asarray(x)):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("size", [2, 4, 5, 6, 31])
def test_a_single_precision_product_passes_through_any_range(size):
    x = np.random.default_rng(0).uniform(0.5, 1, (5, size))
    half = size // 2
    x[:, : 2 * half] *= 2.0 ** (120 * np.resize([1, 1, 1, -1, -1, -1] if half > 2 else [1, -1], 2 * half))
    x = x.astype("float32")
    got = pb.prepare(pb.make_program(lambda x: pb.prod(x, 1), x)).run(x)
    np.testing.assert_allclose(got, x.prod(1, float), 1e-7)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("complex64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("row", [(), (3,), (70,)])
def test_many_single_precision_updates_of_a_small_table_do_not_drift(row, dtype):
    x, index, new = np.ones((5, *row), dtype), np.arange(8000) % 4, np.full((8000, *row), 0.1, dtype)
    compiled = pb.prepare(pb.make_program(lambda x, i, u: x.at[i].add(u), x, index, new))
    got = np.asarray(compiled.run(x, index, new))
    np.testing.assert_allclose(got[:4], 201, 1e-7)
    np.testing.assert_array_equal(got[4], 1)
