"""One adapter per contestant: `xp`, to_device, to_host, value_and_grad, jit, sync and peak_bytes.

`value_and_grad(f, n)` differentiates f's first n arguments and returns (value, gradients).
Complex gradients are compared in PyTorch's convention (steepest ascent); an adapter whose
library returns the conjugate of that sets `conjugate_gradients`.
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np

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


def namespace(module, solve_lower, linalg=None, **renamed):
    """`module`'s NumPy-style functions, with `renamed` and `linalg` replacing some."""

    def pick(source, names, given):
        return {n: given.get(n) or getattr(source, n, None) for n in names}

    return SimpleNamespace(
        **pick(module, NAMES, renamed),
        linalg=SimpleNamespace(**pick(module.linalg, LINALG, linalg or {})),
        fft=getattr(module, "fft", None),
        solve_lower=solve_lower,
    )


class Adapter:
    eager = True
    conjugate_gradients = False

    def jit(self, f):
        return f


class Torch(Adapter):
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

    def linalg_overrides(self):
        return {}

    def to_device(self, a):
        return self.torch.tensor(a, device=self.device)

    def to_host(self, x):
        return x.detach().resolve_conj().cpu().numpy()

    def value_and_grad(self, f, n):
        def run(*args):
            for a in args[:n]:
                a.requires_grad = True
            value = f(*args)
            return value.detach(), self.torch.autograd.grad(value, args[:n])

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


class JaxEager(Adapter):
    conjugate_gradients = True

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

    def to_device(self, a):
        return self.jax.device_put(a)

    def to_host(self, x):
        return np.asarray(x)

    def value_and_grad(self, f, n):
        return self.jax.value_and_grad(f, argnums=tuple(range(n)))

    def sync(self, out):
        self.jax.block_until_ready(out)

    def peak_bytes(self):
        return self.jax.devices()[0].memory_stats()["peak_bytes_in_use"]


class Jax(JaxEager):
    eager = False

    def jit(self, f):
        return self.jax.jit(f)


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

    def to_device(self, a):
        return self.pb.asarray(a, device=self.device)

    def to_host(self, x):
        return np.asarray(x.to_device("cpu"))

    def value_and_grad(self, f, n):
        return self.pb.value_and_grad(f, argnums=tuple(range(n)))

    def sync(self, out):
        self.pb.synchronize()

    def peak_bytes(self):
        workspace = (32 << 20) * ("nvmath.bindings.cublas" in sys.modules)  # PyTorch's pool holds its own
        return self.pb.zeros(1, device=self.device).device.memory_stats().peak_reserved + workspace


class Pullback(PullbackEager):
    eager = False

    def jit(self, f):
        return self.pb.jit(f)


CONTESTANTS = {
    "torch": Torch,
    "torch-compile": TorchCompile,
    "torch-graph": TorchGraph,
    "jax": Jax,
    "jax-polar": JaxPolar,
    "jax-eager": JaxEager,
    "pullback": Pullback,
    "pullback-eager": PullbackEager,
}
