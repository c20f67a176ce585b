"""Fused kernels against NumPy, over the shapes that pick each tiling; and how many kernels there are."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.schedule import schedule
from pullback.extend import Spec
from pullback.gpu.emit import emit
from pullback.gpu.emit.tiling import choose
from pullback.gpu.target import TARGET
from pullback.testing import assert_close, normal


def softmax(xp, x, axis):
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


def normalized(xp, x, axis):
    centred = x - xp.mean(x, axis=axis, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=axis, keepdims=True) + 1e-5)


FUNCTIONS = {
    "softmax_rows": lambda xp, x, w: softmax(xp, x, 1) * w,
    "softmax_columns": lambda xp, x, w: softmax(xp, x, 0) * w,
    "norm_and_sums": lambda xp, x, w: (
        (y := normalized(xp, x, 1) * w),
        xp.sum(y * x, axis=0),
        xp.max(y, axis=1),
        xp.sum(y * y),
        xp.sum(xp.max(x, axis=1) ** 2),
    ),
    "sums": lambda xp, x, w: (xp.sum(x * x, axis=0), xp.min(x + w, axis=0), xp.sum(x * x, axis=1), xp.max(x)),
    "turned": lambda xp, x, w: (x.T * w[:, None] + 1, xp.sum(x.T**2, axis=1), xp.sum(x.T**2, axis=0)),
    "windows": lambda xp, x, w: (x[1:, ::-1] - x[:-1] * w, xp.concatenate([x[:, ::2], 2 * x], axis=1)),
    "flat": lambda xp, x, w: (xp.tanh(x).reshape(-1) * 2, xp.sum(xp.abs(x) * 0.3)),
}
SHAPES = [
    (3, 5),
    (700, 3),
    (130, 36),
    (67, 1001),
    (1100, 1024),
    (5, 4096),
    (131, 20000),
    (40000, 12),
    (2, 600001),
]


def sample(shape, dtype):
    rng = np.random.default_rng(0)
    return normal(*shape)(rng, np.dtype(dtype)), normal(shape[-1])(rng, np.dtype(dtype))


def widened(arrays):
    return [a.astype(np.promote_types(a.dtype, np.float64)) for a in arrays]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_numpy(name, shape, dtype, device):
    f, arrays = FUNCTIONS[name], sample(shape, dtype)
    assert_close(pb.jit(lambda *xs: f(pb, *xs))(*map(pb.asarray, arrays)), f(np, *widened(arrays)))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int16"])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("shape", [(4, 5, 6), (33, 300, 8), (9, 70, 260)], ids=str)
def test_centring_over_any_axes(shape, axes, dtype, device):
    def f(xp, x, w):
        total = xp.sum(x * w, axis=axes, keepdims=True)
        return total, x - total

    arrays = sample(shape, dtype)
    expected = f(np, *(arrays if dtype == "int16" else widened(arrays)))
    assert_close(pb.jit(lambda *xs: f(pb, *xs))(*map(pb.asarray, arrays)), expected)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_single_precision_sums_do_not_drift(axis, device):
    x = pb.asarray(np.full((1 << 21, 2) if axis == 0 else (2, 1 << 21), 0.1, np.float32))
    expected = float(np.float32(0.1)) * (x.size if axis is None else 1 << 21)
    for total in (pb.sum(x, axis=axis), pb.jit(lambda x: pb.sum(x, axis=axis))(x)):
        assert_close(total, np.full(total.shape, expected), 1e-6)


def test_a_product_minus_its_maximum_is_exactly_zero(device):
    x = pb.asarray(sample((64, 100), "float32")[0])
    shifted = pb.jit(lambda x: (y := x * 1.2345e20) - pb.max(y, axis=1, keepdims=True))(x)
    assert pb.max(shifted, axis=1).tolist() == [0.0] * 64


def test_rewrites_keep_special_values(device):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -3.0], np.float32)

    def f(x):
        return x * 1, x * 0, x + 0, x - x, x / 4, x / 3, -(-x), x**3, x**1.0, 0 - x  # noqa: B002

    with np.errstate(all="ignore"):
        for got, want in zip(pb.jit(f)(pb.asarray(x)), f(x)):
            got = np.asarray(got.to_device("cpu"))
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want))


def test_a_library_op_sees_the_shape_of_a_reshaped_operand(device):
    x = np.arange(12.0).reshape(3, 4)
    assert_close(
        pb.jit(lambda x: pb.cumsum(x.reshape(2, 6), axis=0))(x), np.cumsum(x.reshape(2, 6), axis=0), 0
    )


def kernels(f, *specs):
    return schedule(pb.make_program(f, *specs), TARGET).equations


@pytest.mark.parametrize("rowwise", [softmax, normalized])
def test_value_and_gradient_of_a_rowwise_function_is_one_kernel(rowwise):
    def loss(x, scale, bias):
        return pb.sum(pb.sin(rowwise(pb, x, -1) * scale + bias))

    specs = Spec((8, 500, 1000), "float32"), Spec((1000,), "float32"), Spec((1000,), "float32")
    assert [e.op.name for e in kernels(pb.value_and_grad(loss, (0, 1, 2)), *specs)] == ["fused"]


def test_a_softmax_over_a_middle_axis_is_one_kernel():
    f = pb.value_and_grad(lambda x: pb.sum(pb.sin(softmax(pb, x, 1))))
    assert len(kernels(f, Spec((64, 300, 512), "float32"))) == 1


def test_long_rows_are_computed_again_rather_than_stored():
    x = Spec((32, 500_000), "float32")
    equations = kernels(pb.value_and_grad(lambda x, w: pb.sum(w * softmax(pb, x, 1))), x, x)
    assert [var.spec for e in equations for var in e.outputs if var.spec.size > 32] == [x]


@pytest.mark.parametrize("rowwise", [softmax, normalized])
@pytest.mark.parametrize(("shape", "axis"), [((3, 400_001), 1), ((40, 32768), 1), ((5000, 260), 0)])
def test_gradients_over_long_rows(rowwise, shape, axis, device):
    x, w = sample(shape, "float64")
    f = pb.value_and_grad(lambda x, w: pb.sum(rowwise(pb, x, axis) * x * w), (0, 1))
    with pb.default_device("cpu"):
        expected = f(x, w)
    assert_close(pb.jit(f)(pb.asarray(x), pb.asarray(w)), expected, 1e-10)


@pytest.mark.parametrize("inner", [lambda x: x * 1.2345e20, lambda x: x / 0.7 + 3, pb.exp])
def test_the_maximum_of_a_long_row_finds_its_element(inner, device):
    x = pb.asarray(sample((3, 400_001), "float32")[0])
    gradient = pb.jit(pb.grad(lambda x: pb.sum(pb.max(inner(x), axis=1))))(x)
    assert pb.count_nonzero(gradient, axis=1).tolist() == [1, 1, 1]


def test_a_long_chain_reuses_its_kernels():
    def chain(x):
        for _ in range(1000):
            x = pb.sin(x) * 1.01
        return pb.sum(x)

    equations = kernels(pb.grad(chain), Spec((16,), "float64"))
    assert len({e.params["region"] for e in equations}) < 12 < len(equations)


def launches(name, shape, dtype, *rate):
    specs = Spec(shape, dtype), Spec(shape[-1:], dtype)
    for equation in kernels(lambda *xs: FUNCTIONS[name](pb, *xs), *specs):
        if equation.op.name == "fused":
            sizes = [atom.spec.size for atom in equation.inputs + equation.outputs]
            first, _, second = emit(equation.params["region"], equation.params["space"], sizes, 132, *rate)
            yield from filter(None, (first, second))


def tiling_of(f, *specs):
    (equation,) = kernels(f, *specs)
    return choose(equation.params["region"], equation.params["space"], 132)


def test_a_row_sum_of_many_operands_loads_no_more_than_fits_the_registers():
    tiling = tiling_of(lambda *xs: pb.sum(sum(xs), axis=1), *[Spec((65536, 128), "float64")] * 10)
    assert 10 * 2 * tiling.elements <= 80


def test_the_column_sums_of_a_narrow_matrix_fill_the_device():
    assert math.prod(tiling_of(lambda x: pb.sum(x * x, axis=0), Spec((4096, 128), "float64")).grid) >= 132


def test_a_new_length_compiles_nothing_new():
    sources = {k.source for n in range(5000, 9000, 37) for k in launches("norm_and_sums", (n, 96), "float32")}
    assert len(sources) <= 3


@pytest.mark.nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_generated_cuda_compiles(name, architecture):
    found = [*launches(name, (131, 20000), "float32"), *launches(name, (1 << 22, 1001), "float64")]
    found += launches(name, (40000, 12), "float32", 1 / 64)
    assert any("using I = long long" in launch.source for launch in found)
    for launch in found:
        launch.check(architecture)  # raises if it does not compile, or its arguments do not fit


EDGES = [
    0.0,
    -0.0,
    1e-45,
    -3e-39,
    2e-38,
    1e-20,
    0.59,
    -0.61,
    1.0,
    -3.0,
    7.0,
    45.0,
    1e20,
    1e38,
    -3e38,
    np.inf,
    np.nan,
]


@pytest.mark.parametrize(
    ("f", "ulps"),
    [
        (lambda a, b: a / b, 1),
        (lambda a, b: pb.sqrt(a) + 0 * pb.isnan(b), 1),
        (lambda a, _: pb.log(a), 4),  # NumPy's own is off by nearly that
        (pb.extend.multiply_tangent, 0),
        (pb.extend.divide_tangent, 2),
        (lambda a, b: pb.where(pb.extend.multiply_tangent(a, b) + 1 > 0, a, b), 0),
    ],
)
def test_large_kernels_keep_special_values(f, ulps, device):
    pairs = np.array(np.meshgrid(EDGES, EDGES), np.float32).reshape(2, -1)
    a, b = np.random.default_rng(0).standard_normal((2, 1 << 19), np.float32)
    a[::1000][: pairs.shape[1]], b[::1000][: pairs.shape[1]] = pairs  # each alone in its vector
    got = np.asarray(pb.jit(f)(a, b).to_device("cpu"))
    want = np.asarray(f(pb.asarray(a, device="cpu"), pb.asarray(b, device="cpu")))
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want))
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    np.testing.assert_array_max_ulp(got[finite], want[finite], ulps)


@pytest.mark.gpu
def test_the_single_precision_logarithm_is_within_one_place():
    x = (
        np.r_[np.arange(1, 0x7F800000, 1999), np.arange(0x3F7F0000, 0x3F810000)]
        .astype(np.int32)
        .view(np.float32)
    )
    y = pb.jit(pb.log)(pb.asarray(x, device="cuda")).to_device("cpu")
    np.testing.assert_array_max_ulp(np.asarray(y), np.log(x.astype(float)).astype(np.float32), 1)


def test_single_precision_tanh_and_its_derivative_hold_into_the_tails(device):
    x = np.concatenate([np.linspace(-50, 50, 100001), np.geomspace(1e-40, 1, 1000)]).astype(np.float32)
    y, slope = pb.jit(lambda x: pb.jvp(pb.tanh, (x,), (pb.ones_like(x),)))(x)
    wide = x.astype(np.float64)
    np.testing.assert_array_max_ulp(np.asarray(y.to_device("cpu")), np.tanh(wide).astype(np.float32), 4)
    # Its condition number is 2|x|.
    error = np.abs(np.asarray(slope.to_device("cpu")) - np.cosh(wide) ** -2)
    assert np.all(error <= 1.2e-7 * (5 + 2 * np.abs(wide)) * np.cosh(wide) ** -2 + 1e-44)
