"""Solve, einsum and softmax together, and what bad input to them does."""

import numpy as np
import pytest
import scipy.special

import pullback as pb
from pullback.testing import assert_close, check_grads

RNG = np.random.default_rng(0)
ARRAYS = RNG.standard_normal((6, 6)) + 4 * np.eye(6), RNG.standard_normal((6, 3)), RNG.random((6, 6))


def loss(a, b, w):
    x = pb.linalg.solve(a, b)
    return pb.sum(w * pb.nn.softmax(pb.einsum("ik,jk->ij", x, x), axis=-1))


def test_every_way_to_differentiate_agrees(device):
    a, b, w = (pb.asarray(v, device=device) for v in ARRAYS)
    value, (da, db) = pb.jit(pb.value_and_grad(loss, argnums=(0, 1)))(a, b, w)
    x = np.linalg.solve(*ARRAYS[:2])
    assert_close(value, np.sum(ARRAYS[2] * scipy.special.softmax(x @ x.T, axis=-1)))
    check_grads(loss, (a, b, w))
    assert_close((da, db), pb.grad(loss, (0, 1))(a, b, w))

    leaf = pb.asarray(a, requires_grad=True)
    loss(leaf, b, w).backward()
    assert_close(leaf.grad, da)
    assert leaf.grad.device == da.device == device

    program = pb.make_program(pb.grad(loss), *ARRAYS)
    assert str(program).count("lu_factor(") == 1
    assert_close(pb.prepare(program, device).run(a, b, w), da)


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_bad_input_raises_and_the_next_call_works(wrap, device):
    f, (a, b, w) = wrap(pb.grad(loss)), (pb.asarray(v) for v in ARRAYS)
    expected = f(a, b, w)
    with pytest.raises(pb.ShapeError, match="solve"):
        f(a, b[:5], w)
    with pytest.raises(np.linalg.LinAlgError, match="solve"):
        f(0 * a, b, w).tolist()
    with pb.on_error("nan"):
        assert pb.all(pb.isnan(f(0 * a, b, w)))
    assert_close(f(a, b, w), expected, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_transfers_are_explicit(wrap):
    x = pb.asarray(ARRAYS[0], device="cuda")
    for other in (pb.asarray(ARRAYS[0]), ARRAYS[0]):
        with pytest.raises(pb.DeviceError, match="to_device"):
            wrap(lambda x, y: x * y)(x, other)
        with pytest.raises(pb.DeviceError, match="to_device"):
            wrap(lambda x, other=other: x * other)(x)
    with pytest.raises(pb.DeviceError, match="to_device"):
        np.asarray(x)
    assert wrap(lambda x, s: x * s * np.float64(2))(x, 0.5).device == "cuda:0"


@pytest.mark.gpu
def test_new_tensors_follow_the_arguments_of_a_transform():
    def f(x):
        return pb.sum(x * pb.arange(3.0) + pb.asarray([1.0, 2, 3]) * pb.ones(3))

    x = pb.ones(3, device="cuda")
    for gradient in (pb.grad(f)(x), pb.jit(pb.grad(f))(x), pb.vmap(pb.grad(f))(x[None])[0]):
        assert (gradient.device, gradient.tolist()) == ("cuda:0", [0, 1, 2])
    assert pb.grad(lambda s: pb.sum(s * x))(2.0).tolist() == 3


@pytest.mark.gpu
def test_gradients_flow_back_through_a_transfer():
    x = pb.asarray([1.0, 2.0], requires_grad=True)
    pb.sum(x.to_device("cuda") ** 2).to_device("cpu").backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [2, 4])


def test_an_unknown_device_is_an_error():
    with pytest.raises(pb.DeviceError, match="'cuda:N'"):
        pb.asarray(1.0, device="gpu")


def test_a_missing_gpu_says_what_is_missing():
    with pytest.raises(pb.BackendUnavailableError, match=r"cuda:99|CuPy|driver|device"):
        pb.asarray(1.0, device="cuda:99")
    assert float(pb.asarray(1.0) + 1) == 2


def test_jit_tells_dict_keys_of_equal_value_apart():
    f = pb.jit(lambda d: {key: x * key for key, x in d.items()})
    x = pb.asarray(3)
    results = [f({key: x}) for key in (1, 1.0, True, 1, 1.0)]
    assert [(type(key), y.dtype) for result in results for key, y in result.items()] == [
        (int, pb.int64),
        (float, pb.float64),
        (bool, pb.int64),
        (int, pb.int64),
        (float, pb.float64),
    ]


def test_jit_takes_its_options_as_a_decorator():
    @pb.jit(static_argnums=1)
    def head(x, n):
        return x[:n]

    assert head(pb.arange(5), 2).tolist() == [0, 1]


@pytest.mark.parametrize("extremum", [pb.max, pb.min])
def test_a_nan_extremum_does_not_give_a_clean_gradient(extremum, device):
    assert pb.all(pb.isnan(pb.grad(lambda x: extremum(x) ** 2)(pb.asarray([1.0, np.nan]))))
