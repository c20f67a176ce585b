"""Merged kernels, views that are looked up, and the order in which large kernels walk memory."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.schedule import schedule
from pullback.extend import Spec
from pullback.gpu.emit import emit
from pullback.gpu.target import TARGET as CUDA
from pullback.testing import assert_close, normal


def kernels(f, *specs):
    return [e for e in schedule(pb.make_program(f, *specs), CUDA).equations if e.op.name == "fused"]


def stencil_and_sum(xp, x):
    y = xp.sin(x) * x[0]
    return xp.roll(y, 1, -1) + xp.roll(y, -1, -2) * y, xp.sum(y * x, axis=0) + x[1]


def stencil_and_columns(xp, x):
    y = xp.exp(x)
    return xp.roll(y, 1, 0) * y, xp.sum(y * y, axis=(0, 1)), xp.sum(y), xp.swapaxes(y, 1, 2) * 2


def scaled_stencil(xp, x):
    y = xp.exp(x) * x[0]
    near, far = y * 1.3, -y / 12
    return xp.roll(near, 1, 1) + xp.roll(near, -1, 2) + xp.roll(far, 2, 1) + xp.roll(far, -2, 2) - y


def probes(xp, x):
    y = xp.exp(x - xp.max(x.real, axis=-1, keepdims=True))
    return y, y[:, 2, ::4], y[-1, ::-5, 3], y[1, 1, 1], xp.roll(y, 1, 0)[:, 1:2, 4:6]


def flips(xp, x):
    flat = x.reshape(-1)
    return flat * sum(xp.flip(flat.reshape(n, 2, -1), 1).reshape(-1) for n in (1, 2, 3, 6, 24))


def repeats(xp, x):
    wide = xp.broadcast_to(x[:, 1:, None, ::-1], (x.shape[0], x.shape[1] - 1, 3, x.shape[2]))
    return wide.reshape(x.shape[0], -1).T * 2, xp.sum(xp.roll(wide.reshape(-1), 5) ** 2)


@pytest.mark.parametrize(
    "shape", [(4, 6, 10), (4, 66, 130), pytest.param((3, 1000, 1000), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("f", [stencil_and_sum, stencil_and_columns, scaled_stencil, probes, flips, repeats])
def test_results_are_numpys(f, shape, device):
    x = normal(*shape)(np.random.default_rng(0), np.dtype("complex128" if shape[1] == 6 else "float64"))
    compiled, wanted = pb.prepare(pb.make_program(lambda x: f(pb, x), x), device), f(np, x)
    for _ in range(4):
        assert_close(compiled.run(x), wanted)


@pytest.mark.parametrize(("f", "count"), [(stencil_and_sum, 2), (flips, 1), (probes, 2)])
def test_the_number_of_kernels(f, count):
    assert len(kernels(lambda x: f(pb, x), Spec((4, 66, 130), "float64"))) == count


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1 << 15, 1 << 20])
def test_copies_of_a_product_round_alike(size, dtype, device):
    def f(x):
        y = x * 0.7
        return pb.roll(y, 1) - y, y - pb.sum(y[:2]) / 2, y - pb.sum(y) / size

    x = np.full(size, 1 / 3, dtype)
    compiled = pb.prepare(pb.make_program(f, x), device)
    for _ in range(4):
        assert [int(pb.count_nonzero(y)) for y in compiled.run(x)[:2]] == [0, 0]


def test_the_variance_of_short_columns_is_one_kernel(device):
    x = 1e4 + normal(1001, 331)(np.random.default_rng(0), np.dtype("float64"))
    assert len(kernels(lambda x: pb.var(x, 0), x)) == 1
    assert_close(pb.prepare(pb.make_program(lambda x: pb.var(x, 0), x), device).run(x), x.var(0))


@pytest.mark.parametrize("divisor", [3.0, 12.0, 9.2, -0.7, 2 - 2.0**-52, 1 + 2.0**-52, 1e-40, 1e305, 3e-310])
def test_a_quotient_by_a_number_is_rounded_correctly(divisor, device):
    x = np.random.default_rng(0).integers(-(2**63), 2**63, 1 << 16).view(np.float64)
    x[:5] = 0, -0.0, np.inf, -np.inf, 5e-324
    with np.errstate(all="ignore"):
        wanted = x / divisor
    got = np.asarray(pb.prepare(pb.make_program(lambda x: x / divisor, x), device).run(x).to_device("cpu"))
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[:5].all()


def test_a_checkpoint_is_not_computed_again_in_the_forward_kernel():
    def loss(x, w):
        for _ in range(4):
            x = pb.checkpoint(lambda x: pb.exp(pb.sin(x)) @ w)(x * 2) @ w
        return pb.sum(x)

    first, *_ = kernels(pb.grad(loss, 1), Spec((4096, 512), "float64"), Spec((512, 512), "float64"))
    assert len(first.outputs) <= 2


def normalized_twice(xp, x):
    y = x / xp.sum(x * x) + xp.sum(x, axis=0)
    return xp.cos(y) * x / xp.max(y), xp.sum(y * y, axis=1)


@pytest.mark.nvrtc
def test_a_small_slice_is_written_by_the_kernel_that_computes_it():
    def f(x):
        y = pb.exp(x)
        return y, y[:, 2, ::4]

    (e,) = kernels(f, Spec((4, 66, 130), "complex64"))
    sizes = [atom.spec.size for atom in e.inputs + e.outputs]
    emit(e.params["region"], e.params["space"], sizes, 132).first.check("sm_90")


@pytest.mark.nvrtc
def test_large_kernels_take_turns_in_direction():
    found = kernels(lambda x: normalized_twice(pb, x), Spec((3001, 2002), "float64"))
    assert [e.params["space"].backwards for e in found] == [True, False, True]
    for e in found:
        sizes = [atom.spec.size for atom in e.inputs + e.outputs]
        emit(e.params["region"], e.params["space"], sizes, 132).first.check("sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3001, 2002), (7, 900_001), (1_000_003, 6)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_that_run_backwards(shape, dtype):
    x = np.random.default_rng(0).random(shape).astype(dtype) / shape[0]
    f, on_device = pb.jit(lambda x: normalized_twice(pb, x)), pb.asarray(x, device="cuda")
    wanted = [y.astype(dtype) for y in normalized_twice(np, x.astype(float))]
    for _ in range(4):
        assert_close(list(f(on_device)), wanted)
