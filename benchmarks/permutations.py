"""The bandwidth of axis permutations on CUDA, as a share of the driver's own copy's in the same run.

python benchmarks/permutations.py
"""

import math
import time

import numpy as np

import pullback as pb

NBYTES = 1 << 28
DTYPES = ("int8", "int16", "float32", "float64", "complex128")
SIDES = {"a matrix": 8192, "an odd matrix": 8191, "sides of 48": 48, "sides of 7": 7, "sides of 2": 2}


def seconds(f, x):
    for count in (3, 20):  # the first round compiles and warms up
        start = time.perf_counter()
        for _ in range(count):
            f(x)
        pb.synchronize()
    return (time.perf_counter() - start) / count


def copy(x):
    with pb.gpu.session() as lent:
        lent.copy(lent.allocate(x.shape, x.dtype), lent.address(x), x.nbytes)


def share(side, dtype):
    """The least, over the reversed order and two random ones."""
    size, rng = NBYTES // np.dtype(dtype).itemsize, np.random.default_rng(0)
    sides = (side,) * (math.ceil(math.log(size, side) - 0.5) - 1)
    x = pb.ones((size // math.prod(sides) + side % 2, *sides), dtype, device="cuda")
    orders = {tuple(range(x.ndim))[::-1], *(tuple(rng.permutation(x.ndim).tolist()) for _ in range(2))}
    orders.discard(tuple(range(x.ndim)))
    moves = [lambda x, axes=axes: x.transpose(axes).ravel() for axes in orders]  # alone, it would be put off
    return seconds(copy, x) / max(seconds(move, x) for move in moves)


def main():
    print(f"| | {' | '.join(DTYPES)} |\n|{'---|' * (1 + len(DTYPES))}")
    for name, side in SIDES.items():
        print(f"| {name} | {' | '.join(f'{share(side, dtype):.0%}' for dtype in DTYPES)} |")


if __name__ == "__main__":
    main()
