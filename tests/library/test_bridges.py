"""Our functions inside PyTorch and JAX."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import pullback as pb
from pullback import sin
from pullback.testing import assert_close

RNG = np.random.default_rng(0)
Z, W = RNG.standard_normal((2, 3, 6)).view(complex)[:, :, :3]
X = RNG.standard_normal(3)


def mixed(xp, p, scale=2, *, name):
    """Complex and not holomorphic, with a pytree in and out, an integer result and static arguments."""
    assert name == "given"
    y = xp.sin(p["z"]) @ p["z"].conj() * p["x"] * scale
    return {"y": y, "rest": (xp.sum(xp.exp(p["x"]) * p["i"]), xp.argmax(p["x"]))}


def ours(*args, **kwargs):
    return mixed(pb, *args, **kwargs)


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def in_torch(torch, device, f):
    def flat(z, x):
        found = f({"z": z, "x": x, "i": torch.arange(3, device=device)}, 3, name="given")
        assert found["rest"][1].dtype == torch.int64 and found["y"].device == z.device
        return found["y"], found["rest"][0]

    return flat


def host(tree):
    return pb.tree.map(lambda x: x.numpy(force=True), tree)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: pb.jit(f, static_argnames="name")], ids=["eager", "jit"]
)
def test_torch_derivatives(wrap, torch, device):
    z, x, w = (torch.tensor(a, device=device, requires_grad=True) for a in (Z, X, W))

    def derivatives(f):
        f = in_torch(torch, device, f)

        def loss(z, x):
            y, total = f(z.mT.conj(), x)  # neither contiguous nor resolved
            return ((y * w).real ** 2).sum() + total

        value = loss(z, x)
        first = torch.autograd.grad(value, (z, x), retain_graph=True)
        again = torch.autograd.grad(value, (z, x), create_graph=True)
        second = torch.autograd.grad((again[0] * w).imag.sum() + again[1][0], (z, x))
        batch = torch.stack([x, 2 * x], 1).detach()
        mapped = torch.func.vmap(torch.func.grad(loss, 1), (None, 1))(z.detach(), batch)
        with torch.autograd.forward_ad.dual_level():
            dual = f(torch.autograd.forward_ad.make_dual(z.detach(), w.detach()), x.detach())[0]
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return host(
            (value, first, again, second, mapped, tangent, torch.func.hessian(lambda x: loss(z, x))(x))
        )

    assert_close(
        derivatives(pb.interop.to_torch(wrap(ours))), derivatives(lambda *a, **k: mixed(torch, *a, **k))
    )


def test_torch_may_write_in_place(torch, device):
    x = torch.ones(4, device=device, requires_grad=True)
    y, same = pb.interop.to_torch(lambda x: (pb.exp(x), x))(x)
    y.mul_(3), same.mul_(2)
    (y + same).sum().backward()
    assert x.tolist() == [1] * 4
    assert_close(host(x.grad), np.full(4, 3 * np.e + 2))
    x = x * 1
    y = pb.interop.to_torch(pb.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_torch_frees_the_tape_in_backward(torch, device):
    kept = []

    def f(x):
        factor = pb.full(3, 2.0, x.dtype)
        kept.append(weakref.ref(factor))
        return x * factor

    loss = pb.interop.to_torch(f)(torch.ones(3, device=device, requires_grad=True)).sum()
    assert kept[0]() is not None
    loss.backward()
    gc.collect()
    assert len(kept) == 1 and kept[0]() is None


@pytest.mark.parametrize("mode", ["plain", "recorded", "torch.func"])
def test_torch_never_drops_the_gradient_of_a_closure(mode, torch):
    w, x = torch.tensor([1.0, 2.0], requires_grad=True), torch.ones(2, requires_grad=mode == "recorded")

    def call(f):
        bridged = pb.interop.to_torch(f)
        return torch.func.vjp(bridged, x)[0] if mode == "torch.func" else bridged(x)

    for read in lambda: pb.asarray(w), lambda: pb.asarray(2 * w), lambda: pb.from_dlpack(w):
        with pytest.raises(pb.TracerError, match=r"to_torch.*as an argument"):
            call(lambda x, read=read: x * read())
    assert call(lambda x: x * pb.asarray(w.detach())).tolist() == [1, 2]
    with torch.no_grad():
        assert pb.interop.to_torch(lambda x: x * pb.asarray(w))(x).tolist() == [1, 2]
    assert torch.autograd.grad(call(lambda x: (x, 3 * w))[1].sum(), w)[0].tolist() == [3, 3]


def test_torch_never_drops_the_tangent_of_a_closure(torch):
    x, forward_ad = torch.ones(2), torch.autograd.forward_ad

    def by_duals(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent

    def product(read):
        return lambda w: pb.interop.to_torch(lambda y: y * pb.asarray(read(w)))(w)

    for tangent in by_duals, lambda f: torch.func.jvp(f, (x,), (x,))[1]:
        for read in lambda w: w, lambda w: torch.cat([w[:1], w[1:]]):
            with pytest.raises(pb.TracerError, match=r"to_torch.*as an argument"):
                tangent(product(read))
        assert tangent(product(lambda w: 2 * x)).tolist() == [2, 2]
        assert tangent(product(lambda w: w.detach())).tolist() == [1, 1]


def test_a_swapped_svd_has_a_gradient_at_ties(torch, device):
    svd = pb.interop.to_torch(lambda a: pb.linalg.svd_truncated(a, 2)[:3])
    a = torch.diag(torch.tensor([2.0, 2, 1, 0, 0], dtype=torch.float64, device=device)).requires_grad_()
    u, _, _ = svd(a)
    (u @ u.mT)[0, 2].backward()
    expected = np.zeros((5, 5))
    expected[2, 0], expected[0, 2] = 2 / 3, 1 / 3
    assert_close(host(a.grad), expected)


def test_torch_hears_of_a_failure_by_the_next_call(torch, device):
    inverse = pb.interop.to_torch(pb.linalg.inv)
    with pytest.raises(pb.LinAlgError, match="singular"):
        inverse(torch.zeros(2, 2, device=device)).cpu()
        inverse(torch.eye(2, device=device))


@pytest.mark.slow
def test_a_torch_function_pickles_and_compiles(torch):
    sine, x = pickle.loads(pickle.dumps(pb.interop.to_torch(pb.jit(sin)))), torch.ones(2)
    assert torch.allclose(torch.compile(lambda x: 2 * sine(x), backend="eager")(x), 2 * x.sin())
    with pytest.raises(pb.MissingRuleError, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(sine, x, vectorize=True)


def test_torch_odd_operands(torch, device):
    double = pb.interop.to_torch(lambda x: 2 * x)
    line = torch.arange(9.0, device=device)
    for x in line[1:], line[3], line[:0], line[:1].expand(2, 3), line[::2], line.long():
        assert torch.equal(double(x), 2 * x)
    with pytest.raises(pb.DTypeError, match="float16"):
        double(line.half())


@pytest.mark.gpu
@pytest.mark.parametrize("side", [False, True])
def test_torch_shares_memory_and_orders_streams(side):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    seen = []

    def addresses(x):
        y = x + 1
        seen.extend(z.__cuda_array_interface__["data"][0] for z in (x, y))
        return y

    x = torch.zeros(1 << 22, device="cuda")
    assert [x.data_ptr(), pb.interop.to_torch(addresses)(x).data_ptr()] == seen
    f, sums = pb.interop.to_torch(pb.jit(lambda x: pb.cumsum(x * 0)[::-1] + x + 1)), []
    torch.cuda.synchronize()
    before = pb.zeros(1, device="cuda").device.memory_stats().used
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
        for _ in range(24):
            torch.cuda._sleep(1_000_000)  # so that whatever does not wait reads too early
            y = f(x.add_(1))
            torch.cuda._sleep(1_000_000)
            sums.append(y.mean())
            del y
            for _ in range(3):  # these would overwrite `y`, if it were freed before it is read
                pb.full(x.numel(), -1.0, pb.float32, device="cuda")
        assert torch.stack(sums).tolist() == list(range(2, 26))
    assert pb.zeros(1, device="cuda").device.memory_stats().used - before < 12 * x.nbytes


@pytest.fixture
def jax(device):
    jax = pytest.importorskip("jax")
    pytest.importorskip("jax.experimental.buffer_callback")
    if device != "cpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    with jax.enable_x64(), jax.default_device(jax.devices(device.partition(":")[0])[0]):
        yield jax


def test_jax_derivatives(jax, device):
    def derivatives(f):
        def loss(z, x):
            found = f({"z": z, "x": x, "i": jax.numpy.arange(3)}, 3, name="given")
            return ((found["y"] * W).real ** 2).sum() + found["rest"][0] * (1 + found["rest"][1])

        def all_of(z, x):
            batch = jax.numpy.stack([x, 2 * x], 1)
            return (
                jax.jvp(loss, (z, x), (W, X)),
                jax.vmap(jax.grad(loss, 1), (None, 1))(z, batch),
                jax.grad(lambda z: jax.vmap(loss, (None, 1))(z, batch).sum())(z),
                jax.hessian(loss, 1)(z, x),
                jax.grad(lambda z: (jax.grad(loss)(z, x) * W).imag.sum())(z),
            )

        return jax.tree.map(np.asarray, (jax.grad(loss, (0, 1))(Z, X), jax.jit(all_of)(Z, X)))

    assert_close(derivatives(pb.interop.to_jax(ours)), derivatives(lambda *a, **k: mixed(jax.numpy, *a, **k)))


def test_jax_in_32_bits_and_in_a_scan(jax, device):
    traces = []

    def step(x, rate):
        traces.append(x.dtype)
        return x * rate + pb.arange(3.0)

    f = pb.interop.to_jax(step)
    with jax.enable_x64(False):
        x = jax.numpy.ones(3)
        assert f(x, 2.0).tolist() == [2, 3, 4] and f(x, 2.0).dtype == np.float32
        count = len(traces)
        assert f(x, 3.0).tolist() == [3, 4, 5] and len(traces) == count
        slope = jax.grad(lambda x: jax.lax.scan(lambda x, _: (f(x, 2.0), None), x, length=5)[0].sum())
        assert slope(x).tolist() == [32] * 3
        clipped = pb.custom_vjp(lambda x: 2 * x)
        clipped.defvjp(lambda x: (2 * x, None), lambda _, ct: (pb.clip(ct, -0.5, 0.5),))
        assert jax.grad(pb.interop.to_jax(clipped))(1.0) == 0.5
        assert jax.vmap(jax.grad(pb.interop.to_jax(clipped)))(x).tolist() == [0.5] * 3
    assert pb.interop.to_jax(pb.multiply)(x, 2.0).dtype == np.float32


@pytest.mark.slow
def test_a_jax_function_pickles(jax):
    assert jax.jit(jax.grad(pickle.loads(pickle.dumps(pb.interop.to_jax(sin)))))(0.0) == 1


def test_jax_reports_our_errors(jax, device):
    with pytest.raises(Exception, match="singular"):
        pb.interop.to_jax(pb.linalg.inv)(jax.numpy.zeros((2, 2))).block_until_ready()
    with pytest.raises(pb.DTypeError, match="bfloat16"):
        pb.interop.to_jax(pb.sin)(jax.numpy.ones(2, "bfloat16"))
    with pytest.raises(pb.DTypeError, match=r"to_jax.*hashable.*set"):
        pb.interop.to_jax(lambda x, names: x)(1.0, {"a"})
