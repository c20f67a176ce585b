"""`nn.conv` against a sum over its taps."""

import numpy as np
import pytest

import pullback as pb
from pullback.gpu import catalogue
from pullback.nn import correlation_cuda, correlation_plans  # noqa: F401
from pullback.testing import Case, assert_close, normal


def reference(x, w, stride=1, padding=0, dilation=1, groups=1):
    """The result, and a function from its cotangent to both gradients."""
    rank = w.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    margins = np.broadcast_to(padding, (rank, 2))
    inner = (..., *(slice(max(-low, 0), n + min(high, 0)) for (low, high), n in zip(margins, x.shape[2:])))
    padded = np.pad(x[inner], [(0, 0), (0, 0), *np.maximum(margins, 0)])
    lengths = (padded.shape[2:] - dilation * (np.array(w.shape[2:]) - 1) - 1) // stride + 1
    grouped = padded.reshape(len(x), groups, w.shape[1], *padded.shape[2:])
    weights = w.reshape(groups, -1, *w.shape[1:])
    taps = [
        (
            (..., *tap),
            (..., *(slice(k, k + (n - 1) * s + 1, s) for k, n, s in zip(tap * dilation, lengths, stride))),
        )
        for tap in np.ndindex(w.shape[2:])
    ]

    def flat(a):
        return a.reshape(*a.shape[:3], -1)

    def pull(ct):
        ct = ct.reshape(len(x), groups, len(w) // groups, -1)
        moved, dx, dw = np.zeros_like(grouped), np.zeros_like(x), np.zeros_like(weights)
        for tap, under in taps:
            moved[under] += (weights[tap].mT @ ct).reshape(moved[under].shape)
            dw[tap] = (ct @ flat(grouped[under]).mT).sum(0)
        kept = (slice(max(low, 0), max(low, 0) + n) for (low, _), n in zip(margins, x[inner].shape[2:]))
        dx[inner] = moved.reshape(padded.shape)[(..., *kept)]
        return dx, dw.reshape(w.shape)

    return sum(weights[tap] @ flat(grouped[under]) for tap, under in taps).reshape(len(x), -1, *lengths), pull


def row(x, w, dtypes=(pb.float64,), **options):
    def expected(x, w):
        return reference(x, w, **options)[0]

    return Case(pb.nn.conv, normal(*x), normal(*w), reference=expected, dtypes=dtypes, **options)


CASES = [
    row((2, 4, 9), (6, 2, 3), (pb.float32, pb.float64, pb.complex64, pb.int64, pb.int8), padding=1, groups=2),
    row((1, 2, 30), (2, 2, 29), (pb.float64, pb.int64)),
    row((2, 2, 7, 6), (9, 2, 3, 2), stride=(2, 3), padding=((1, 0), (2, 2)), dilation=(1, 2)),
    row((1, 2, 8), (2, 2, 3), (pb.float32,), stride=2),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


def check(x_shape, w_shape, dtype, device, **options):
    """Small whole numbers make every sum exact."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in (x_shape, w_shape))
    y, pull = reference(x, w, **options)
    ct = rng.integers(-3, 4, y.shape).astype(dtype)

    def both(x, w, ct):
        y, pull = pb.vjp(lambda x, w: pb.nn.conv(x, w, **options), x, w)
        return y, pull(ct)

    tensors = [pb.asarray(a, device=device) for a in (x, w, ct)]
    got = pb.prepare(pb.make_program(both, *tensors), device).run(*tensors)
    assert_close(got, (y, pull(ct)), 0, f"{x_shape}, {w_shape}, {options}")


@pytest.mark.parametrize(
    ("x", "w", "dtype", "options"),
    [
        ((3, 20, 30, 28), (70, 20, 3, 3), "float32", {"padding": 1}),
        ((2, 130, 7, 7), (33, 130, 3, 3), "float64", {"padding": 1}),
        ((2, 3, 41, 37), (16, 3, 7, 7), "float32", {"padding": 3, "stride": 2}),
        ((4, 6, 33, 35), (6, 1, 3, 3), "float32", {"padding": 1, "groups": 6}),
        ((1, 1, 150, 130), (1, 1, 19, 15), "float32", {"padding": 9}),
        ((1, 1, 9000), (1, 1, 1100), "float64", {"padding": 30}),
        ((1, 2, 2000), (3, 2, 3), "float32", {"stride": 70, "dilation": 400}),
        (
            (2, 20, 31, 40),
            (6, 10, 3, 5),
            "float32",
            {"padding": 2, "stride": (2, 6), "dilation": (1, 4), "groups": 2},
        ),
        ((5, 32, 9, 10), (48, 16, 1, 1), "float32", {"groups": 2}),
        ((2, 3, 32, 32), (8, 3, 8, 8), "float32", {"stride": 8}),
        ((2, 2, 9, 8, 11), (3, 2, 3, 2, 3), "float32", {"padding": 1, "dilation": (1, 3, 2)}),
    ],
    ids=str,
)
def test_layers(x, w, dtype, options, device):
    check(x, w, dtype, device, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed, device):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4, 2).tolist()
    taps, stride, dilation = rng.integers(1, [[6], [4], [3]], (3, rank))
    space = taps * dilation + rng.integers(2, [300, 40, 10][rank - 1], rank)
    batch, inputs, outputs = (int(rng.choice(sizes)) for sizes in ([1, 3], [1, 2, 11], [1, 2, 3, 7, 9, 35]))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": rng.integers(-1, 7, (rank, 2)),
        "groups": groups,
    }
    shapes = (batch, groups * inputs, *space), (groups * outputs, inputs, *taps)
    check(*shapes, ["float32", "float64"][seed % 2], device, **options)


def test_numpy_does_large_layers_where_nothing_compiles():
    x, w = normal(2, 4, 9, 8), normal(6, 2, 3, 2)
    x, w = (sample(np.random.default_rng(0), pb.float64) for sample in (x, w))
    y, pull = reference(x, w, stride=2, padding=1, groups=2)
    axes = tuple(
        pb.nn.correlation.Axis(*sizes, 2, 1, 1) for sizes in zip(x.shape[2:], w.shape[2:], y.shape[2:])
    )
    grouped = x.reshape(2, 2, 2, 9, 8)
    for other, sliding, want in (
        (w.reshape(2, 3, 2, 3, 2), True, y),
        (y.reshape(2, 2, 3, 5, 5), False, pull(y)[1]),
    ):
        got = correlation_plans._by_numpy(grouped, other, axes=axes, sliding=sliding, by_taps=True)
        assert_close(got.reshape(want.shape), want)


def test_same_padding_bias_and_batch_axes(device):
    x, w = pb.arange(1.0, 6).reshape(1, 5), pb.ones((2, 1, 2))
    assert pb.nn.conv(x, w, [0, 10], padding="same").tolist() == [[3, 5, 7, 9, 5], [13, 15, 17, 19, 15]]
    assert pb.nn.conv(x, w, padding="SAME", stride=2).tolist() == [[3, 7, 5]] * 2
    assert pb.nn.conv(pb.ones((3, 4, 1, 5)), w, padding="valid").shape == (3, 4, 2, 4)


def test_empty_axes(device):
    for x, w in (
        ((0, 2, 5), (3, 2, 2)),
        ((2, 0, 5), (3, 0, 2)),
        ((2, 2, 5), (0, 2, 2)),
        ((2, 2, 0), (3, 2, 1)),
    ):
        value, slopes = pb.value_and_grad(lambda *a: pb.nn.conv(*a).sum(), (0, 1))(pb.ones(x), pb.ones(w))
        assert float(value) == 0 and [(d.shape, bool(d.any())) for d in slopes] == [(x, False), (w, False)]
    assert pb.vmap(pb.nn.conv)(pb.ones((0, 1, 2, 5)), pb.ones((0, 3, 2, 2))).shape == (0, 1, 3, 4)


@pytest.mark.parametrize("outputs", [1, 9])
def test_a_nan_reaches_only_what_it_touches(outputs, device):
    x, w = np.ones((1, 2, 70, 61), "float32"), np.ones((outputs, 2, 3, 3), "float32")
    x[0, 0, 0, 0] = x[0, 1, -1, -1] = np.nan
    y, pull = reference(x, w)
    got, back = pb.vjp(pb.nn.conv, pb.asarray(x), pb.asarray(w))
    assert_close((got, back(pb.ones_like(got))), (y, pull(np.ones_like(y))), 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize(("outputs", "side", "dilation"), [(2, 5, 1), (2, 7, 3), (2, 40, 2), (18, 40, 1)])
def test_a_tap_that_overhangs_takes_no_part(outputs, side, dilation, bad, device):
    """The reference has a huge number for the bad one, which a zero does cancel."""
    rng, options = (
        np.random.default_rng(0),
        {"padding": dilation, "dilation": dilation, "groups": 2, "stride": (1, 2)},
    )
    shapes = (2, 4, side, side), (outputs, 2, 3, 3), (2, outputs, side, (side + 1) // 2)
    x, w, ct = (rng.integers(1, 4, shape).astype(float) for shape in shapes)
    w[-1, 1, 0, 0] = ct[1, 0, -1, 0] = 1e100
    y, pull = reference(x, w, **options)
    x, w, ct, *want = (np.where(a > 1e50, bad, a) for a in (x, w, ct, y, *pull(ct)))
    got, back = pb.vjp(lambda x, w: pb.nn.conv(x, w, **options), pb.asarray(x), pb.asarray(w))
    for found, right in zip((got, *back(pb.asarray(ct))), want):
        np.testing.assert_array_equal(found.to_device("cpu"), right)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_an_infinite_tap_in_vectors(mode, device):
    a, v = [1.0, -2.0, 3.0, 4.0], [np.inf, 1.0, 2.0]
    assert pb.convolve(a, v, mode).tolist() == np.convolve(a, v, mode).tolist()
    assert pb.correlate(v, a, mode).tolist() == np.correlate(v, a, mode).tolist()


def test_long_float32_sums_stay_accurate(device):
    x, w = pb.full((1, 1, 1 << 22), 0.1, pb.float32), pb.ones((1, 1, 3), pb.float32)
    assert_close(pb.grad(lambda w: pb.nn.conv(x, w).sum())(w), np.full(w.shape, 0.1 * (x.size - 2)), 1e-5)


def test_no_window_is_stored():
    image, blur = pb.ones((1, 512, 512), pb.float32), pb.ones((1, 1, 15, 15), pb.float32)
    slopes = pb.grad(lambda x, w: pb.sum(pb.nn.conv(x, w, padding="same") ** 2), (0, 1))
    program = pb.make_program(slopes, image, blur)
    assert max(var.spec.size for equation in program.equations for var in equation.outputs) == image.size


@pytest.mark.parametrize(
    ("w", "options", "words"),
    [
        ((2, 3, 2), {}, "channels // groups"),
        ((3, 1, 2), {"groups": 2}, "multiple of groups"),
        ((2, 2, 6), {}, "add padding"),
        ((2, 2, 2), {"stride": 0}, "positive"),
        ((2, 2, 2), {"dilation": (1, 1)}, "each of 1 axes"),
        ((2, 2, 2), {"padding": "full"}, "'same'"),
        ((2, 2, 2), {"padding": (1, 2)}, "pair"),
        ((2, 2, 2), {"bias": [1, 2, 3]}, "each of 2 outputs"),
    ],
)
def test_bad_input(w, options, words):
    with pytest.raises(pb.PullbackError, match=words):
        pb.nn.conv(pb.ones((1, 2, 5)), pb.ones(w), **options)


@pytest.mark.nvrtc
@pytest.mark.slow
def test_kernels_compile():
    catalogue.check("nn.correlation")
