"""The fft family, against `numpy.fft`."""

import gc
import itertools

import numpy as np
import pytest

import pullback as pb
from pullback.extend import ALL, FLOAT, INEXACT, Spec
from pullback.fft import cuda
from pullback.fft.ops import family
from pullback.testing import Case, assert_close, normal, ops_in, to_numpy


def row(name, *samples, dtypes=INEXACT, **params):
    reference = getattr(np.fft, name)
    return Case(
        getattr(pb.fft, name),
        *samples,
        reference=lambda *xs: reference(*xs, **params),
        dtypes=dtypes,
        order=2 if name in ("fft", "rfft", "irfft") else 1,  # the others use the same primitives
        **params,
    )


X = normal(3, 4, 5)
CASES = [
    row("fft", X, n=7),
    row("ifft", X, n=3, axis=1, norm="ortho"),
    row("fft2", X),
    row("ifft2", X, axes=(2, 0), norm="forward"),
    row("fftn", X, s=(2, 6), axes=(0, 1)),
    row("ifftn", X),
    row("rfft", X, dtypes=FLOAT, axis=1),
    row("irfft", X),
    row("rfft2", X, dtypes=FLOAT),
    row("irfft2", X, s=(3, 7), axes=(0, 1)),
    row("rfftn", X, dtypes=FLOAT, axes=(2, 1, 0)),
    row("irfftn", X),
    row("hfft", X, n=5),
    row("ihfft", X, dtypes=FLOAT),
    row("fftshift", X, dtypes=ALL, axes=(1, 2)),
    row("ifftshift", X, dtypes=ALL),
    *(
        Case(
            lambda name=name, n=n, dtype=dtype: getattr(pb.fft, name)(n, d=0.1, dtype=dtype),
            reference=lambda name=name, n=n: getattr(np.fft, name)(n, 0.1),
            dtypes=[dtype],
            order=0,
            name=name,
        )
        for name in ("fftfreq", "rfftfreq")
        for n, dtype in zip((6, 7), FLOAT)
    ),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


def test_every_op_has_a_case():
    assert {op.name for op in family.ops} | {name for name, _ in family.composites} <= ops_in(CASES)


def check_value_and_adjoint(name, shape, **params):
    rng = np.random.default_rng(0)
    a = normal(*shape)(rng, pb.float64 if name.startswith(("rfft", "ihfft")) else pb.complex128)
    y, pull = pb.vjp(lambda x: getattr(pb.fft, name)(x, **params), pb.asarray(a))
    assert_close(y, getattr(np.fft, name)(a, **params), what=str(params))
    w = normal(*y.shape)(rng, y.dtype)
    back = to_numpy(pull(pb.asarray(w))[0])
    assert np.vdot(back, a).real == pytest.approx(np.vdot(w, to_numpy(y)).real, abs=1e-10), params


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_every_length_and_norm(name, device):
    for n, norm in itertools.product([1, 2, 3, 4, 5, 8, 11], [None, "ortho", "forward"]):
        check_value_and_adjoint(name, (2, 4), n=n, norm=norm)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_any_axes_in_any_order(name, device):
    shape = (3, 2, 4, 2, 5)
    for axes in [(0,), (1, 0), (2, 3), (4, 2), (4, 3, 2), (2, 3, 4), (3, 0, 4, 1), (0, 1, 2, 3, 4)]:
        check_value_and_adjoint(name, shape, axes=axes)
    for s in [(1, 4), (4, 1), (1, 1), (-1, 6), (5, 3)]:
        check_value_and_adjoint(name, shape, s=s, axes=(4, 2))
    check_value_and_adjoint(name, (3, 1, 4, 1), axes=(0, 1, 2))


@pytest.mark.parametrize("shape", [(3, 1009), (2, 96, 130), (1 << 17,)], ids=str)
def test_large_single_precision(shape, device):
    a = normal(*shape)(np.random.default_rng(0), pb.float32)
    x = pb.asarray(a)
    half = pb.fft.rfftn(x)
    before = to_numpy(half).copy()
    back = pb.fft.irfftn(half, shape)
    assert (half.dtype, back.dtype) == (pb.complex64, pb.float32)
    assert_close((half, back), (np.fft.rfftn(a.astype(float)), a))
    assert_close((x, half), (a, before), 0)


def test_edges(device):
    assert pb.fft.fft(pb.zeros((0, 4))).shape == (0, 4)
    assert pb.fft.rfft(pb.zeros((2, 0)), 4).tolist() == [[0] * 3] * 2
    assert pb.fft.fft(pb.asarray([1, 2], pb.int8)).dtype == pb.complex128
    assert pb.fft.fftn(pb.ones(2), axes=()).tolist() == [1, 1]
    tall = np.arange(6.0).reshape(3, *[1] * 62, 2)
    assert_close(pb.fft.fftn(pb.asarray(tall)).reshape(3, 2), np.fft.fftn(tall.reshape(3, 2)))


def test_repeated_calls_of_a_program_are_independent(device):
    f = pb.jit(lambda x: pb.fft.irfft2(pb.fft.rfft2(x) * 2, x.shape) + pb.fft.ifft(pb.fft.fft(x)).real)
    inputs = np.random.default_rng(0).standard_normal((8, 12, 37))
    assert_close([f(pb.asarray(a)) for a in inputs], list(3 * inputs))


@pytest.mark.parametrize(
    ("shape", "axes", "counts"),
    [
        ((3, 7, 512, 512), (2, 3), [7, 7, 7]),
        ((19, 512, 512), (1, 2), [7, 7, 5]),
        ((8, 512, 512), (1, 2), [8]),
        ((19, 1 << 18), (1,), [19]),
        ((3, 2048, 2048), (1, 2), [3]),
        ((512, 512, 19), (0, 1), [1]),
    ],
)
def test_a_batch_of_several_passes_goes_through_the_cache_in_chunks(shape, axes, counts):
    assert cuda.chunks(Spec(shape, pb.complex64), axes) == counts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axes"), [((19, 512, 512), (1, 2)), ((5, 41, 101, 105), (2, 3)), ((71, 31, 33, 35), (1, 2, 3))]
)
@pytest.mark.parametrize("name", ["fftn", "ifftn"])
@pytest.mark.parametrize("in_place", [False, True])
def test_chunks_give_the_whole_transform(name, shape, axes, in_place):
    negated = pb.negative if in_place else lambda x: x  # a temporary, which the transform may overwrite
    transform = pb.jit(lambda x: negated(getattr(pb.fft, name)(negated(x), axes=axes)))
    assert len(cuda.chunks(Spec(shape, pb.complex64), axes)) > 1
    x = normal(*shape)(np.random.default_rng(0), pb.complex64)
    expected = getattr(np.fft, name)(x, axes=axes)
    for scale in range(1, 5):
        assert_close(transform(scale * pb.asarray(x, device="cuda:0")), scale * expected)


@pytest.mark.gpu
def test_plans_are_shared_and_go_with_their_steps():
    with pb.gpu.CudaEngine.open(0) as engine:
        x = pb.ones(48, pb.complex64, device=engine)
        steps = [engine.step(pb.make_program(f, x)) for f in (pb.fft.fft, pb.fft.ifft)]
        plans = engine.resource(cuda.Plan, dict)
        assert len(plans) == 1
        del steps
        gc.collect()
        assert not plans


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pb.fft.fft(x, 0), pb.ShapeError, "fft: each length must be at least 1"),
        (lambda x: pb.fft.fft(x, -1), pb.ShapeError, "at least 1"),
        (lambda x: pb.fft.irfft(x[:, :1]), pb.ShapeError, "at least 1"),
        (lambda x: pb.fft.fft(x, axis=2), pb.AxisError, "axis 2"),
        (lambda x: pb.fft.fftn(x, axes=(0, -2)), pb.AxisError, "twice"),
        (lambda x: pb.fft.fftn(x, (2, 2), (0,)), pb.ShapeError, "one length"),
        (lambda x: pb.fft.rfftn(x, axes=()), pb.ShapeError, "at least one axis"),
        (lambda x: pb.fft.ifft(x, norm="unit"), pb.ArgumentError, "norm must be"),
        (lambda x: pb.fft.rfft(1j * x), pb.DTypeError, "real input"),
        (lambda x: pb.fft.fftfreq(0), pb.ShapeError, "at least 1"),
        (lambda x: pb.fft.rfftfreq(4, dtype=pb.int32), pb.DTypeError, "float32 or float64"),
    ],
)
def test_bad_input(call, error, message, device):
    with pytest.raises(error, match=message):
        call(pb.ones((2, 3)))
