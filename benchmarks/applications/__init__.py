"""Whole programs, in float64, each written once against an adapter `L`.

A builder `build(L, **sizes)` gives `(f, args)`, where `args` are lists and tuples of NumPy arrays. `f(*args)`
gives a value and a gradient or, for a program with no gradient, a vector of results.
"""

import importlib
from typing import NamedTuple


class Application(NamedTuple):
    """A builder, as `module.function` in this folder, and its sizes on each device."""

    builder: str
    cuda: dict
    cpu: dict
    loop: bool = False  # whether it is a long scan, so that JAX enters with an unrolled one too
    peers: tuple[str, ...] = ("torch", "torch-graph", "jax")

    def build(self, adapter, device):
        module, function = self.builder.split(".")
        builder = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return builder(adapter, **getattr(self, device))


_UNGRAPHED = ("torch", "jax")  # PyTorch waits for the device in these factorizations, which no graph can hold

APPLICATIONS = {
    "ipeps_3": Application(
        "quantum.ipeps",
        cuda={"D": 3, "chi": 48, "steps": 20},
        cpu={"D": 3, "chi": 24, "steps": 10},
        peers=_UNGRAPHED,
    ),
    "ipeps_4": Application(
        "quantum.ipeps",
        cuda={"D": 4, "chi": 64, "steps": 20},
        cpu={"D": 4, "chi": 32, "steps": 4},
        peers=_UNGRAPHED,
    ),
    "dmrg": Application(
        "quantum.dmrg",
        cuda={"sites": 16, "chi": 256, "krylov": 12},
        cpu={"sites": 10, "chi": 64, "krylov": 8},
        peers=_UNGRAPHED,
    ),
    "trg": Application(
        "quantum.trg", cuda={"chi": 32, "steps": 8}, cpu={"chi": 16, "steps": 8}, peers=_UNGRAPHED
    ),
    "vqe": Application("quantum.vqe", cuda={"qubits": 20, "layers": 8}, cpu={"qubits": 14, "layers": 6}),
    "vmc": Application(
        "quantum.vmc",
        cuda={"spins": 64, "hidden": 128, "chains": 4096, "moves": 128, "cg": 50},
        cpu={"spins": 24, "hidden": 32, "chains": 512, "moves": 48, "cg": 30},
    ),
    "ode": Application("simulations.ode", cuda={"steps": 1000}, cpu={"steps": 1000}, loop=True),
    "ode_vmap": Application(
        "simulations.ode_vmap", cuda={"n": 4096, "steps": 1000}, cpu={"n": 256, "steps": 400}, loop=True
    ),
    "kalman": Application(
        "simulations.kalman",
        cuda={"n": 8, "m": 4, "steps": 1000},
        cpu={"n": 8, "m": 4, "steps": 500},
        loop=True,
    ),
    "wave": Application(
        "simulations.wave",
        cuda={"shots": 4, "n": 256, "steps": 500},
        cpu={"shots": 2, "n": 96, "steps": 200},
        loop=True,
    ),
    "spectral": Application(
        "simulations.spectral",
        cuda={"n": 256, "steps": 100, "dt": 0.002},
        cpu={"n": 64, "steps": 40, "dt": 0.005},
        loop=True,
    ),
    "md": Application(
        "simulations.md", cuda={"side": 8, "steps": 100}, cpu={"side": 5, "steps": 30}, loop=True
    ),
    "pinn": Application("simulations.pinn", cuda={"n": 16384, "width": 128}, cpu={"n": 2048, "width": 64}),
    "u1_corner": Application(
        "symmetric.corner",
        cuda={"bond": [2, 2, 2], "environment": [5, 14, 22, 14, 5]},
        cpu={"bond": [1, 2, 1], "environment": [3, 8, 12, 8, 3]},
        peers=_UNGRAPHED,
    ),
    "u1_chain": Application(
        "symmetric.chain",
        cuda={"bond": [4, 17, 48, 96, 128, 96, 48, 17, 4], "sites": 20},
        cpu={"bond": [2, 9, 24, 40, 24, 9, 2], "sites": 10},
    ),
    "ipeps_6": Application(
        "quantum.ipeps",
        cuda={"D": 6, "chi": 128, "steps": 10},
        cpu={"D": 6, "chi": 24, "steps": 2},
        peers=("jax",),  # PyTorch calls the same eigensolver, and is slower around it
    ),
    "hmc": Application(
        "sampling.hmc",
        cuda={"chains": 4096, "sites": 8, "draws": 200, "leaps": 8},
        cpu={"chains": 512, "sites": 8, "draws": 100, "leaps": 8},
        loop=True,
        peers=("jax",),  # PyTorch has no such keys
    ),
    "scalar_scan": Application(
        "simulations.scalar_scan",
        cuda={"steps": 100_000},
        cpu={"steps": 100_000},
        loop=True,
        peers=("jax",),  # PyTorch's loop of that length takes seconds
    ),
    "lorenz": Application("solvers.lorenz", cuda={"n": 65536}, cpu={"n": 1024}, peers=("jax",)),
    "poisson": Application("solvers.poisson", cuda={"n": 1024}, cpu={"n": 256}, peers=("jax",)),
    "heisenberg": Application("solvers.heisenberg", cuda={"sites": 22}, cpu={"sites": 16}, peers=("scipy",)),
    "heisenberg_gradient": Application(
        "solvers.heisenberg",
        cuda={"sites": 22, "gradient": True},
        cpu={"sites": 16, "gradient": True},
        peers=(),
    ),
    "sparse_products": Application(
        "solvers.sparse_products",
        cuda={"side": 2048, "rows": 500_000},
        cpu={"side": 512, "rows": 30_000},
        peers=("scipy",),
    ),
}
