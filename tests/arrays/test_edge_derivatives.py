"""Derivatives at the edges, each kind of edge over every op that it touches.

`derivative` takes the first and second derivatives in every nesting of modes, eagerly or as one program.
"""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import pullback as pb
from pullback import nn, special
from pullback.ops.elementwise import Elementwise
from pullback.testing import assert_close, to_numpy

INF, NAN = math.inf, math.nan


@pytest.fixture(params=[lambda f: f, pb.jit], ids=["eager", "jit"])
def run(request, device):
    return request.param


def forward(f):
    return lambda x: pb.jvp(f, (x,), (pb.ones_like(x),))[1]


def reverse(f):
    def slope(x):
        y, pull = pb.vjp(f, x)
        return pull(pb.ones_like(y))[0]

    return slope


def nestings(f, order, modes=(forward, reverse)):
    """A function that gives the derivative of `f` of that order, once for each nesting of modes."""
    functions = [f]
    for _ in range(order):
        functions = [mode(g) for g in functions for mode in modes]
    return lambda x: [g(x) for g in functions]


def assert_all(results, want, rtol=1e-13, what=""):
    for nesting, got in enumerate(results):
        got = to_numpy(got)
        np.testing.assert_allclose(
            got, np.broadcast_to(want, got.shape), rtol, 0, err_msg=f"{what} {nesting}"
        )


def jacobians(f, order):
    return nestings(f, order, (pb.jacfwd, pb.jacrev))


ACTIVATIONS = str.split(
    """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid
    silu soft_sign softplus sparse_plus sparse_sigmoid squareplus"""
)
WILD = [0.0, 1, -1, INF, -INF, NAN, 1e300]


# Zero stays zero


def every_elementwise_op(dtype):
    """Each registered op of `dtype` that needs no parameter, as a function of one tensor."""
    for op in pb.extend.registry.primitives():
        ours = op.name.partition(".")[0] in (op.name, "special") and "cast" not in op.name
        if ours and isinstance(op, Elementwise) and dtype in op.dtypes and not op.operand_dtypes:
            yield op


PARAMS = {
    "special.polygamma": {"n": 1},
    "special.gaussian": {"scale": -1.0},
    "special.polynomial": {"coefficients": (1.0, 2.0, 3.0)},
}


def applied(op, x):
    if op.name in PARAMS:
        return op(x, **PARAMS[op.name])
    if op.name == "special.multiply_add":
        return op(x, pb.roll(x, 2), x)
    binary = getattr(op.numpy, "nin", 0) == 2 or op.name in ("zmul", "zdiv", "pow", "complex")
    return op(x, pb.roll(x, 2)) + op(x, x) if binary else op(x)


@pytest.mark.parametrize("dtype", [pb.float64, pb.complex128], ids=str)
def test_a_zero_tangent_or_cotangent_stays_zero_through_every_elementwise_op(dtype, run):
    def slopes(x, zero):
        found = {}
        for op in every_elementwise_op(dtype):
            if (y := applied(op, x)).dtype.kind in "fc":
                tangent = pb.jvp(lambda x, op=op: applied(op, x), (x,), (zero,))[1]
                seed = zero.astype(y.dtype)
                found[op.name] = tangent, pb.vjp(lambda x, op=op: applied(op, x), x)[1](seed)[0]
        return found

    x = pb.asarray(WILD, dtype)
    found = run(slopes)(x, pb.zeros_like(x))
    assert len(found) > 25
    assert not [name for name, pair in found.items() if any(to_numpy(y).any() for y in pair)]


REDUCTIONS = [
    pb.sum,
    pb.prod,
    pb.max,
    pb.min,
    pb.mean,
    pb.var,
    pb.std,
    pb.sum_of_squares,
    pb.nanmean,
    nn.logsumexp,
]
ROW_FUNCTIONS = [nn.softmax, nn.log_softmax, nn.layer_norm, nn.rms_norm]


def test_the_untaken_side_of_where_leaks_nothing(run):
    rows = np.array(
        [[1.0, 2, 4], [0, INF, 1], [NAN, 1, 1], [-INF, -INF, -INF], [0, 0, 0], [INF, -INF, 1e300]]
    )
    functions = [lambda x, f=f: f(x, -1, keepdims=True) for f in REDUCTIONS] + ROW_FUNCTIONS
    functions += [getattr(nn, name) for name in ACTIVATIONS] + [pb.sinc, special.entr, special.logit]

    def slopes(x, taken):
        masked = [lambda x, f=f: pb.where(taken, f(x), 3 * x) for f in functions]
        return [nestings(g, 1)(x) for g in masked]

    for index, results in enumerate(run(slopes)(pb.asarray(rows), pb.asarray(np.arange(6)[:, None] == 0))):
        assert_all([y[1:] for y in results], 3, what=f"function {index}")


def test_zero_times_a_partial_keeps_second_derivatives(run):
    x = pb.asarray([0.0])
    assert_all(run(nestings(lambda x: pb.square(pb.sin(x)), 2))(x), 2)
    assert_all(run(nestings(lambda x: pb.where(x > 0, pb.sqrt(x), x * x), 2))(x), 2)
    assert_all(run(nestings(lambda x: pb.sqrt(x) ** 2, 1))(x), 1)


# Kinks and masks


@pytest.mark.filterwarnings("ignore::pullback.DerivativeWarning")
@pytest.mark.parametrize("dtype", [pb.float32, pb.complex128], ids=str)
def test_kinks_have_derivative_zero(dtype, run):
    zero, flat = pb.zeros(3, dtype), pb.full(3, 0.1, dtype)
    kinks = [(pb.abs, zero), (pb.std, zero), (pb.std, flat), (pb.angle, zero), (pb.sign, zero)]
    if dtype is pb.float32:
        kinks += [(lambda x: pb.hypot(x, x), zero), (nn.relu, zero), (special.i0e, zero)]
    for f, x in kinks:
        assert_all(run(nestings(f, 1))(x), 0, what=f.__name__)
        assert all(np.isfinite(to_numpy(y)).all() for y in run(nestings(f, 2))(x)), f.__name__


def test_ties_share_equally(run):
    x = pb.asarray([2.0, 1, 2, 2])
    for f, want in [
        (pb.max, [1 / 3, 0, 1 / 3, 1 / 3]),
        (pb.nanmax, [1 / 3, 0, 1 / 3, 1 / 3]),
        (lambda x: pb.min(-x), [-1 / 3, 0, -1 / 3, -1 / 3]),
        *(
            (lambda x, f=f: f(x[0], x[2]), [0.5, 0, 0.5, 0])
            for f in (pb.maximum, pb.minimum, pb.fmax, pb.fmin)
        ),
    ]:
        assert_all(run(jacobians(f, 1))(x), want)


def test_fully_masked_rows(run):
    x = pb.asarray([[-INF, -INF], [0, -INF]])
    for f, value, slope in [
        (nn.softmax, [[0, 0], [1, 0]], 0),
        (lambda x: nn.softmax(pb.nan_to_num(x), where=x > -INF), [[0, 0], [1, 0]], 0),
        (lambda x: nn.logsumexp(x, 1), [-INF, 0], [[[0, 0], [0, 0]], [[0, 0], [1, 0]]]),
        (lambda x: nn.logmeanexp(x, 1, x > -INF), [-INF, 0], [[[0, 0], [0, 0]], [[0, 0], [1, 0]]]),
        (lambda x: pb.logaddexp(x[:, 0], x[:, 1]), [-INF, 0], [[[0, 0], [0, 0]], [[0, 0], [1, 0]]]),
        (lambda x: pb.exp(nn.log_softmax(x)), [[0, 0], [1, 0]], 0),
        (lambda x: nn.cross_entropy(x, pb.exp(x.detach())), [0, 0], 0),
    ]:
        values, slopes, curves = run(lambda x, f=f: (f(x), jacobians(f, 1)(x), jacobians(f, 2)(x)))(x)
        assert_all([values], value)
        assert_all(slopes, slope)
        assert_all(curves, 0)


AT_ZERO = [
    (nn.softplus, 0.5, 0.25),
    (nn.log_sigmoid, 0.5, -0.25),
    (nn.sigmoid, 0.25, 0),
    (nn.silu, 0.5, 0.5),
    (nn.gelu, 0.5, math.sqrt(2 / math.pi)),
    (lambda x: nn.gelu(x, approximate=True), 0.5, math.sqrt(2 / math.pi)),
    (nn.mish, 0.6, 0.64),
    (nn.squareplus, 0.5, 0.25),
    (nn.soft_sign, 1, 0),
    (nn.celu, 1, 1),
    (pb.tanh, 1, 0),
    (pb.sinc, 0, -(math.pi**2) / 3),
    (lambda x: nn.binary_cross_entropy(x, 1), -0.5, 0.25),
    (special.i1, 0.5, 0),
    (special.i0, 0, 0.5),
]


def test_smooth_functions_are_exact_at_zero(run):
    results = run(lambda x: [(nestings(f, 1)(x), nestings(f, 2)(x)) for f, _, _ in AT_ZERO])(pb.zeros(1))
    for (f, slope, curve), (slopes, curves) in zip(AT_ZERO, results):
        assert_all(slopes, slope, what=f.__name__)
        assert_all(curves, curve, what=f.__name__)


# Polynomials at zeros


@pytest.mark.parametrize("values", [[2.0, 0, 3, 5, 7], [0.0, 0, 3, 5, 7], [0.0, 0, 0, 5, 7]], ids=str)
def test_prod_is_exact_at_zeros(values, run):
    def without(*indices):
        distinct = len(set(indices)) == len(indices)
        return distinct * math.prod(v for i, v in enumerate(values) if i not in indices)

    slopes, curves = run(lambda x: (jacobians(pb.prod, 1)(x), jacobians(pb.prod, 2)(x)))(pb.asarray(values))
    assert_all(slopes, [without(i) for i in range(5)])
    assert_all(curves, [[without(i, j) for j in range(5)] for i in range(5)])


@pytest.mark.parametrize(
    "spell", [int, float, pb.asarray, lambda n: pb.asarray(float(n))], ids=["int", "float", "ints", "floats"]
)
@pytest.mark.parametrize("dtype", [pb.float64, pb.complex128], ids=str)
def test_whole_powers_are_exact_at_every_order(spell, dtype, run):
    def derivatives(x):
        found = {}
        for n in (0, 1, 2, 3, 5):
            f = lambda x, n=n: x ** spell(n)  # noqa: E731
            for order in range(1, 5):
                f = (forward, reverse)[(n + order) % 2](f) if dtype is pb.float64 else forward(f)
                found[n, order] = f(x)
        return found

    points = np.array([0.0, -2.0])
    for (n, order), got in run(derivatives)(pb.asarray(points, dtype)).items():
        assert_all([got], math.perm(n, order) * points ** max(n - order, 0), what=f"{n=} {order=}")


# Range


def range_rows(big):
    """Functions, points where a plain formula overflows or underflows, and the values and slopes there."""
    small, edge = 1 / big, math.log(big)
    return [
        (lambda x: big / x, big, 1, -small),
        (lambda x: small / x, small, 1, -big),
        (lambda x: pb.real(x * (1 + 1j) / (big + 1j * big)), big, 1, small),
        (lambda x: pb.real((big + 1j * big) / (x * (1 + 1j))), big, 1, -small),
        (lambda x: pb.abs(x * (0.6 + 0.8j)), big, big, 1),
        (lambda x: pb.abs(x * (0.6 + 0.8j)), small, small, 1),
        (lambda x: pb.hypot(0.6 * x, 0.8 * x), big, big, 1),
        (lambda x: pb.atan2(x, big), big, math.pi / 4, small / 2),
        (lambda x: pb.atan2(x, small), small, math.pi / 4, big / 2),
        (pb.asinh, big, edge + math.log(2), small),
        (pb.acosh, big, edge + math.log(2), small),
        (pb.tanh, edge / 2, 1, 4 * small),
        (pb.expm1, -edge, -1, small),
        (lambda x: pb.logaddexp(x, big), big, big, 0.5),
        (nn.sigmoid, edge, 1, small),
        (nn.sigmoid, -edge, small, small),
        (nn.softplus, -edge, small, small),
        (nn.softplus, big, big, 1),
        (nn.log_sigmoid, edge, -small, small),
        (nn.silu, -edge, -edge * small, (1 - edge) * small),
        (nn.mish, -edge, -edge * small, (1 - edge) * small),
        (nn.elu, -edge, -1, small),
        (
            nn.gelu,
            -10,
            -10 * scipy.special.ndtr(-10),
            scipy.special.ndtr(-10) - 10 * math.exp(-50) / math.sqrt(2 * math.pi),
        ),
        (nn.soft_sign, big**0.5, 1, small),
        (nn.squareplus, -(big**0.5), big**-0.5, small),
        *(
            (f, big, big, 1)
            for f in (nn.silu, nn.mish, nn.gelu, lambda x: nn.gelu(x, True), nn.elu, nn.squareplus)
        ),
        *((f, -big, 0, 0) for f in (nn.silu, nn.mish, nn.gelu, lambda x: nn.gelu(x, True), nn.hard_silu)),
        (lambda x: pb.std(pb.stack([x, -x]), 0), big, big, 1),
        (lambda x: pb.std(pb.stack([x, -x]), 0), small, small, 1),
        (lambda x: nn.logsumexp(pb.stack([x, -x]), 0), big, big, 1),
        (lambda x: nn.log_softmax(pb.stack([x, 0 * x]), 0)[1], big, -big, -1),
        (lambda x: nn.softmax(pb.stack([x, 0 * x]), 0)[1], edge, small, -small),
        (lambda x: nn.rms_norm(pb.stack([x, 0 * x + big]), axis=0)[0], big, 1, small / 2),
        (lambda x: nn.rms_norm(pb.stack([x, 0 * x + small]), axis=0, eps=0)[0], small, 1, big / 2),
        (
            lambda x: nn.layer_norm(pb.stack([x - big, 0 * x + big, 0 * x - big]), axis=0)[0],
            big,
            0,
            math.sqrt(2 / 3) * small,
        ),
    ]


@pytest.mark.parametrize(("dtype", "big"), [("float32", 2.0**110), ("float64", 2.0**900)])
def test_nothing_overflows_when_the_answer_fits(dtype, big, run):
    rows = range_rows(big)
    points = [pb.asarray([row[1]], dtype) for row in rows]
    results = run(lambda xs: [(f(x), nestings(f, 1)(x)) for x, (f, *_) in zip(xs, rows)])(points)
    rtol = 8 * math.log(big) * np.finfo(dtype).eps  # `exp` magnifies the rounding of its argument
    for index, ((_, _, value, slope), (got, slopes)) in enumerate(zip(rows, results)):
        assert_all([got], value, rtol, f"value {index}")
        assert_all(slopes, slope, rtol, f"slope {index}")


def test_activations_have_their_limits_at_infinity(run):
    def results(x):
        return {name: [(f := getattr(nn, name))(x), *nestings(f, 1)(x)] for name in ACTIVATIONS}

    limits, far = run(results)(pb.asarray([-INF, INF])), results(pb.asarray([-1e200, 1e200]))
    for name in ACTIVATIONS:
        got, want = (np.array([y.tolist() for y in ys[name]]) for ys in (limits, far))
        want = np.where(abs(want) > 1e100, np.copysign(INF, want), want)
        np.testing.assert_allclose(got, want, 1e-15, 1e-100, err_msg=name)


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 2.0**22), ("float64", 2.0**51)])
def test_spread_survives_a_large_mean(dtype, mean, run):
    offsets = np.random.default_rng(0).integers(0, 4, (2, 301)).astype(dtype)
    weights = pb.asarray(offsets[::-1] ** 2)
    for f in (lambda x: pb.var(x, 1), lambda x: pb.std(x, 1), lambda x: nn.layer_norm(x) * weights):
        both = lambda x, f=f: (f(x), reverse(f)(x))  # noqa: E731
        assert_close(run(both)(pb.asarray(offsets + mean)), both(pb.asarray(offsets)))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_single_precision_sums_do_not_drift(axis, run):
    x = pb.asarray(np.full((1 << 18, 3) if axis == 0 else (3, 1 << 18), 0.1, np.float32))
    assert_all(
        run(lambda x: [pb.mean(x, axis), pb.mean(x.T, None if axis is None else 1 - axis)])(x), 0.1, 1e-6
    )
    assert_all([run(pb.grad(lambda b: pb.sum(x * b)))(pb.ones((), pb.float32))], 0.1 * x.size, 1e-6)


# Scale

OVER_AN_AXIS = {
    **{f.__name__: lambda xp, x, axis, f=f: getattr(xp, f.__name__)(x, axis) for f in REDUCTIONS[:7]},
    "flip": lambda xp, x, axis: xp.flip(x, axis),
    "roll": lambda xp, x, axis: xp.roll(x, 1, axis),
    "concat": lambda xp, x, axis: xp.concat([x, xp.sin(x)], axis),
    "moveaxis": lambda xp, x, axis: xp.moveaxis(x, axis, 1) * 2,
    "tile": lambda xp, x, axis: xp.tile(x, 2) if xp is pb else np.concat([x, x], -1),
    "tril": lambda xp, x, axis: xp.tril(x),
    "trace": lambda xp, x, axis: xp.trace(x, 0, 0, -1),
    "where": lambda xp, x, axis: xp.where(x > 1, x / (1 + x), xp.clip(x, 0, 0.5)),
    "softmax": lambda xp, x, axis: (
        nn.softmax(x, axis) if xp is pb else np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    ),
    "logsumexp": lambda xp, x, axis: nn.logsumexp(x, axis) if xp is pb else np.log(np.exp(x).sum(axis)),
    "layer_norm": lambda xp, x, axis: (
        nn.layer_norm(x, axis=axis, eps=1.0)
        if xp is pb
        else (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1)
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the mean of nothing
@pytest.mark.parametrize("name", OVER_AN_AXIS)
def test_empty_axes(name, run):
    for shape, axis in itertools.product([(0, 3), (2, 0)], [0, 1]):
        if name not in ("max", "min") or shape[axis]:
            f = lambda x, axis=axis: OVER_AN_AXIS[name](pb, x, axis)  # noqa: E731
            y, (tangent, cotangent) = run(lambda x, f=f: (f(x), nestings(f, 1)(x)))(pb.ones(shape))
            assert_close(y, OVER_AN_AXIS[name](np, np.ones(shape), axis))
            assert (tangent.shape, cotangent.shape) == (y.shape, shape)


@pytest.mark.parametrize("name", OVER_AN_AXIS)
def test_rank_64(name, run):
    a = np.random.default_rng(0).uniform(0.1, 2, (2, 3, 4))

    def results(x):
        f = lambda x: OVER_AN_AXIS[name](pb, x, -1)  # noqa: E731
        return [pb.squeeze(y) for y in (f(x), *nestings(lambda x: f(x * x) ** 2, 1)(x))]  # none is zero

    high = pb.asarray(a.reshape(2, *[1] * 61, 3, 4))
    if name == "moveaxis":
        assert OVER_AN_AXIS[name](pb, high, -1).shape == (2, 4, *[1] * 61, 3)
    assert_close(run(results)(high), results(pb.asarray(a)))
    assert_close(results(pb.asarray(a))[0], OVER_AN_AXIS[name](np, a, -1))
