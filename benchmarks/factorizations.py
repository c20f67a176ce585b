"""Time the functions of `pullback.linalg` against PyTorch's, eagerly, over small, odd and large shapes.

    python factorizations.py [--device cpu] [--dtype float32] [--only NAME ...] [--shapes SHAPE ...]

Each figure is the least of several calls, which alternate between the two libraries.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import pullback as pb

CLIFF = 2  # our time over PyTorch's, beyond which a row is marked
SHAPES = {  # the batch, and the side of a matrix
    "cuda": {"small": (1, 5), "odd": (1, 131), "large": (1, 1031), "many": (4099, 7), "some": (67, 45)},
    "cpu": {"small": (1, 5), "odd": (1, 67), "large": (1, 389), "many": (1031, 7), "some": (19, 45)},
}


class Function(NamedTuple):
    """`ours(*operands)` and `theirs(*operands)`, where `operands` names arrays that `inputs` makes."""

    operands: str
    ours: Callable
    theirs: Callable


def same(name, operands="general", **options):
    ours, theirs = (getattr(module, name) for module in (pb.linalg, torch.linalg))
    return Function(operands, lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options))


FUNCTIONS = {
    **{name: same(name) for name in ("inv", "det", "slogdet", "qr", "svd", "svdvals", "eig", "eigvals")},
    **{name: same(name) for name in ("lu", "lu_factor", "matrix_rank", "cond", "matrix_norm", "vector_norm")},
    **{name: same(name, "definite") for name in ("cholesky", "eigh", "eigvalsh")},
    "solve": same("solve", "general column"),
    "solve_many": same("solve", "general definite"),
    "solve_triangular": Function(
        "definite general",
        pb.linalg.solve_triangular,
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
    ),
    "cho_solve": Function(
        "definite column",
        lambda c, b: pb.linalg.cho_solve((c, True), b),
        lambda c, b: torch.cholesky_solve(b, c),
    ),
    "qr_tall": same("qr", "tall"),
    "svd_tall": same("svd", "tall", full_matrices=False),
    "svd_ones": same("svd", "ones"),
    "eigh_ones": same("eigh", "ones"),
    "qr_ones": same("qr", "ones"),
    "pinv": same("pinv"),
    "lstsq": Function(  # gelsd gives what NumPy's lstsq does. On CUDA PyTorch has only gels, for full rank
        "tall column",
        pb.linalg.lstsq,
        lambda a, b: torch.linalg.lstsq(a, b, driver="gels" if a.is_cuda else "gelsd"),
    ),
    "matrix_power": same("matrix_power", n=5),
    "nuclear_norm": same("matrix_norm", ord="nuc"),
    "expm": Function("general", pb.linalg.expm, torch.linalg.matrix_exp),
}


def inputs(batch, n, dtype):
    rng, lead = np.random.default_rng(0), (batch,) * (batch > 1)
    general = rng.standard_normal((*lead, n, n)) / np.sqrt(n)
    arrays = {
        "general": general,
        "definite": general @ general.mT + np.eye(n),
        "column": general[..., :1],
        "tall": general[..., : n // 4 + 1],
        "ones": np.ones_like(general),
    }
    return {name: np.array(a, dtype, order="C") for name, a in arrays.items()}


def calls(function, arrays, device):
    """Our call and PyTorch's, each of which waits for its result."""
    given = [arrays[name] for name in function.operands.split()]
    ours, theirs = ([convert(a, device=device) for a in given] for convert in (pb.asarray, torch.tensor))
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return lambda: (function.ours(*ours), pb.synchronize()), lambda: (function.theirs(*theirs), wait())


def least_times(pair, seconds):
    least, until = [np.inf, np.inf], time.perf_counter() + seconds
    while True:
        for i, call in enumerate(pair):
            start = time.perf_counter()
            call()
            least[i] = min(least[i], time.perf_counter() - start)
        if time.perf_counter() > until:
            return least


def report(name, shape, ours, theirs):
    times = f"{1e3 * ours:10.3f} ms, PyTorch {1e3 * theirs:10.3f} ms {ours / theirs:6.2f}"
    print(f"{name:18}{shape:7}{times}{'  SLOW' * (ours > CLIFF * theirs)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=list(SHAPES), default="cuda")
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--only", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS), metavar="NAME")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES["cpu"], default=list(SHAPES["cpu"]))
    parser.add_argument("--seconds", type=float, default=0.1, help="timing window per row")
    options = parser.parse_args()
    for shape in options.shapes:
        arrays = inputs(*SHAPES[options.device][shape], options.dtype)
        for name in options.only:
            pair = calls(FUNCTIONS[name], arrays, options.device)
            least_times(pair, 0)
            report(name, shape, *least_times(pair, options.seconds))


if __name__ == "__main__":
    main()
