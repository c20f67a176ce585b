"""One adapter per contestant: `xp`, to_device, to_host, value_and_grad, jit, sync and peak_bytes.

For whole applications there are also scan, grad, jvp, vmap, and the truncated decompositions.

`value_and_grad(f, n)` differentiates f's first n arguments and returns (value, gradients).
Complex gradients are compared in PyTorch's convention (steepest ascent); an adapter whose
library returns the conjugate of that sets `conjugate_gradients`.
"""

import gc
from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy_adapter import Scipy

NAMES = [
    "exp",
    "log",
    "tanh",
    "sqrt",
    "abs",
    "conj",
    "real",
    "sum",
    "max",
    "mean",
    "matmul",
    "einsum",
    "reshape",
    "permute_dims",
]
LINALG = ["solve", "cholesky", "eigh", "svd", "qr", "slogdet", "diagonal"]

BROADENING = 1e-12  # the peers' spectral rules replace 1/x by x / (x**2 + (BROADENING * largest)**2)


def mapped(f, tree):
    if isinstance(tree, (list, tuple)):
        return type(tree)(mapped(f, part) for part in tree)
    return None if tree is None else f(tree)


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, (list, tuple)) else [tree]


class Overlay(SimpleNamespace):
    """Some names, in front of those of the module `behind`."""

    def __getattr__(self, name):
        return getattr(self.behind, name)


def namespace(module, solve_lower, linalg=None, **renamed):
    """`module`'s NumPy-style functions, with `renamed` and `linalg` replacing some."""

    def pick(source, names, given):
        return {n: given.get(n) or getattr(source, n, None) for n in names}

    return Overlay(
        behind=module,
        **pick(module, NAMES, renamed),
        linalg=Overlay(behind=module.linalg, **pick(module.linalg, LINALG, linalg or {})),
        fft=getattr(module, "fft", None),
        solve_lower=solve_lower,
    )


class Adapter:
    eager = True
    conjugate_gradients = False

    def jit(self, f):
        return f

    def unstack(self, a):
        return self.xp.unstack(a)

    def einsum(self, subscripts, a, b):
        return self.xp.einsum(subscripts, a, b)

    def perm(self, a, *axes):
        return self.xp.permute_dims(a, axes)

    def norm(self, a):
        return self.xp.linalg.norm(a.reshape(-1))

    def eigh(self, a):
        return self.xp.linalg.eigh(a)


class Peer(Adapter):
    """PyTorch and JAX truncate full decompositions, with the broadened rules that iPEPS codes carry."""

    def eigh_top(self, a, k):
        w, v = self.with_rule(lambda a: tuple(self.xp.linalg.eigh(a)), self.eigh_backward)(a)
        keep = self.xp.argsort(-abs(w))[:k]
        return w[keep], v[:, keep]

    def svd_top(self, a, k):
        u, s, vh = self.with_rule(
            lambda a: tuple(self.xp.linalg.svd(a, full_matrices=False)), self.svd_backward
        )(a)
        return u[:, :k], s[:k], vh[:k]

    def inverse(self, gap, scale):
        return gap / (gap * gap + (BROADENING * scale) ** 2)

    def eigh_backward(self, w, v, dw, dv):
        return v @ (self.xp.diag(dw) + self.inverse(w[None, :] - w[:, None], abs(w).max()) * (v.T @ dv)) @ v.T

    def svd_backward(self, u, s, vh, du, ds, dvh):  # real and square
        f, g = self.inverse(s[None, :] - s[:, None], s[0]), self.inverse(s[None, :] + s[:, None], s[0])
        x, y = u.T @ du, vh @ dvh.T
        return u @ ((f + g) * (x - x.T) / 2 + (f - g) * (y - y.T) / 2 + self.xp.diag(ds)) @ vh


class Torch(Peer):
    def __init__(self, device):
        import torch

        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        self.torch, self.device, self.version = torch, device, torch.__version__
        self.xp = namespace(
            torch,
            solve_lower=lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
            linalg=self.linalg_overrides(),
            max=lambda x, axis, keepdims: torch.amax(x, axis, keepdims),
            permute_dims=torch.permute,
        )
        self.grad, self.jvp, self.vmap = torch.func.grad, torch.func.jvp, torch.func.vmap

    def unstack(self, a):
        return a.unbind(0)

    def scan(self, f, carry, xs=None, length=None):
        """A Python loop. xs and each y are None, an array or a tuple of arrays."""
        if xs is None:
            steps = [None] * length
        else:
            steps = zip(*mapped(self.unstack, xs)) if type(xs) is tuple else self.unstack(xs)
        ys = []
        for x in steps:
            carry, y = f(carry, x)
            ys.append(y)
        if type(ys[0]) is tuple:
            return carry, tuple(self.xp.stack(column) for column in zip(*ys))
        return carry, None if ys[0] is None else self.xp.stack(ys)

    def with_rule(self, forward, backward):
        class Rule(self.torch.autograd.Function):
            @staticmethod
            def forward(context, a):
                context.save_for_backward(*(out := forward(a)))
                return out

            @staticmethod
            def backward(context, *cotangents):
                return backward(*context.saved_tensors, *cotangents)

        return Rule.apply

    def linalg_overrides(self):
        return {}

    def to_device(self, a):
        return self.torch.tensor(a, device=self.device)

    def to_host(self, x):
        return x.detach().resolve_conj().cpu().numpy()

    def value_and_grad(self, f, n=1):
        def run(*args):
            params = leaves(args[:n])
            for a in params:
                a.requires_grad = True
            value = f(*args)
            return value.detach(), self.torch.autograd.grad(value, params, materialize_grads=True)

        return run

    def sync(self, out):
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def peak_bytes(self):
        return self.torch.cuda.max_memory_reserved()


class TorchCompile(Torch):
    """Forward and backward in one graph, as JAX has them; Inductor's default mode."""

    eager = False

    def value_and_grad(self, f, n):
        both = self.torch.func.grad_and_value(f, argnums=tuple(range(n)))

        def run(*args):
            grads, value = both(*args)
            return value, grads

        return run

    def jit(self, f):
        return self.torch.compile(f, dynamic=False)


class TorchGraph(Torch):
    """Eager kernels replayed from a CUDA graph. Inputs and outputs stay in place (no copies)."""

    eager = False

    def linalg_overrides(self):
        linalg = self.torch.linalg  # the _ex forms skip the host's read of `info`
        return {
            "solve": lambda a, b: linalg.solve_ex(a, b)[0],
            "cholesky": lambda a: linalg.cholesky_ex(a)[0],
        }

    def jit(self, f):
        cuda, graph, out = self.torch.cuda, None, None

        def run(*args):
            nonlocal graph, out
            if graph is None:
                graph, stream = cuda.CUDAGraph(), cuda.Stream()
                with cuda.stream(stream):
                    f(*args)
                cuda.synchronize()
                with cuda.graph(graph, stream=stream):
                    out = f(*args)
            graph.replay()
            return out

        return run


class JaxEager(Peer):
    conjugate_gradients = True
    unroll = 1

    def __init__(self, device):
        import jax
        import jax.scipy.linalg

        jax.config.update("jax_platforms", device)
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        self.jax, self.version = jax, jax.__version__
        self.xp = namespace(
            jax.numpy, solve_lower=lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True)
        )
        self.grad, self.jvp, self.vmap, self.random = jax.grad, jax.jvp, jax.vmap, jax.random

    def scan(self, f, carry, xs=None, length=None):
        return self.jax.lax.scan(f, carry, xs, length=length, unroll=self.unroll)

    def with_rule(self, forward, backward):
        rule = self.jax.custom_vjp(forward)
        rule.defvjp(lambda a: (forward(a),) * 2, lambda out, cotangents: (backward(*out, *cotangents),))
        return rule

    def to_device(self, a):
        return self.jax.device_put(a)

    def to_host(self, x):
        return np.asarray(x)

    def value_and_grad(self, f, n=1):
        return self.jax.value_and_grad(f, argnums=tuple(range(n)))

    def sync(self, out):
        self.jax.block_until_ready(out)

    def peak_bytes(self):
        return self.jax.devices()[0].memory_stats()["peak_bytes_in_use"]


class Jax(JaxEager):
    eager = False

    def jit(self, f):
        return self.jax.jit(f)


class JaxUnrolled(Jax):
    unroll = 8


class JaxPolar(Jax):
    """JAX with its opt-in polar algorithm for the SVD. It is reported beside the peers, not among them."""

    def __init__(self, device):
        super().__init__(device)
        linalg = self.jax.lax.linalg
        self.xp.linalg.svd = partial(linalg.svd, algorithm=linalg.SvdAlgorithm.POLAR)


class PullbackEager(Adapter):
    def __init__(self, device):
        import pullback as pb

        self.pb, self.version = pb, pb.__version__
        self.device = "cuda:0" if device == "cuda" else "cpu"
        self.xp = namespace(pb, solve_lower=lambda a, b: pb.linalg.solve_triangular(a, b, lower=True))
        self.grad, self.jvp, self.vmap, self.scan = pb.grad, pb.jvp, pb.vmap, pb.scan
        self.random = pb.random

    def eigh_top(self, a, k):
        return self.pb.linalg.eigh_truncated(a, k)[:2]

    def svd_top(self, a, k):
        return self.pb.linalg.svd_truncated(a, k)[:3]

    def to_device(self, a):
        return self.pb.asarray(a, device=self.device)

    def to_host(self, x):
        return np.asarray(x.to_device("cpu"))

    def value_and_grad(self, f, n=1):
        return self.pb.value_and_grad(f, argnums=tuple(range(n)))

    def sync(self, out):
        self.pb.synchronize()

    def peak_bytes(self):
        from pullback.gpu.vendor import Blas

        # cuBLAS's workspaces lie outside our pool, and inside PyTorch's.
        workspaces = sum(each.workspace_bytes for each in gc.get_objects() if type(each) is Blas)
        return self.pb.zeros(1, device=self.device).device.memory_stats().peak_reserved + workspaces


class Pullback(PullbackEager):
    eager = False

    def jit(self, f):
        return self.pb.jit(f)


CONTESTANTS = {
    "torch": Torch,
    "torch-compile": TorchCompile,
    "torch-graph": TorchGraph,
    "jax": Jax,
    "jax-unrolled": JaxUnrolled,
    "jax-polar": JaxPolar,
    "jax-eager": JaxEager,
    "scipy": Scipy,
    "pullback": Pullback,
    "pullback-eager": PullbackEager,
}
