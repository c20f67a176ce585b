"""The time to draw random numbers, beside JAX's for the same draw under its `jit`.

    python benchmarks/draws.py [--device cuda:0] [--size N]

The two take turns, and each is given its best time. The normal draws are checked to be the same numbers.
"""

import argparse
import os
import time

import numpy as np

import pullback as pb

DRAWS = {  # each takes a library's `random`, a key, a shape and a dtype
    "normal": lambda random, key, shape, dtype: random.normal(key, shape, dtype),
    "uniform": lambda random, key, shape, dtype: random.uniform(key, shape, dtype),
    "sum of squared normals": lambda random, key, shape, dtype: (random.normal(key, shape, dtype) ** 2).sum(),
}
CHECKED = 1 << 16  # evenly spaced draws; reading all would take far longer than drawing them


def best_times(calls, turns):
    best = [np.inf] * len(calls)
    for _ in range(turns):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def checked_calls(jax, draw, size, dtype, device):
    """What draws and waits, in pullback and in JAX."""
    ours = pb.jit(lambda key: draw(pb.random, key, (size,), dtype))
    theirs = jax.jit(lambda key: draw(jax.random, key, (size,), dtype))
    our_key, their_key = pb.random.key(0, device=device), jax.random.key(0)
    got, want = (x.ravel()[:: max(x.size // CHECKED, 1)].tolist() for x in (ours(our_key), theirs(their_key)))
    np.testing.assert_allclose(got, want, 1e-4 if dtype == "float32" else 1e-9)  # JAX's tails lose digits
    return [lambda: (ours(our_key), pb.synchronize(device)), lambda: theirs(their_key).block_until_ready()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0" if pb.gpu.is_available() else "cpu")
    parser.add_argument("--size", type=int, help="by default 2**22 on the CPU, and 2**26 on CUDA")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    size = options.size or 1 << (22 if on_cpu else 26)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_platforms", "cpu" if on_cpu else "cuda")
    jax.config.update("jax_enable_x64", True)
    print(f"{size} draws on {options.device}{'pullback, ms':>28}{'JAX, ms':>10}{'ratio':>8}")
    for name, draw in DRAWS.items():
        for dtype in ("float32", "float64"):
            ours, theirs = best_times(checked_calls(jax, draw, size, dtype, options.device), options.turns)
            print(
                f"{name:26}{dtype:10}{ours * 1e3:12.3f}{theirs * 1e3:10.3f}{theirs / ours:8.2f}", flush=True
            )


if __name__ == "__main__":
    main()
