"""The memory that `checkpoint` saves in a deep network's gradient, and the time that it costs.

    python benchmarks/checkpoint.py [--device cuda:0] [--rows N]

Memory is measured: the peak of `tracemalloc` on the CPU, and what the pool of a new engine grew to on CUDA.
Each variant has a process of its own, since compiled programs would reuse each other's scratch memory.
"""

import argparse
import multiprocessing
import time
import tracemalloc

import numpy as np

import pullback as pb

BLOCKS, LAYERS, WIDTH = 16, 8, 64


def block(x, w):
    for _ in range(LAYERS):
        x = x + 0.1 * pb.tanh(x @ w)
    return x


def unrolled(step):
    def loss(ws, x):
        for w in ws:
            x = step(x, w)
        return pb.sum(x * x)

    return pb.grad(loss)


def scanned(step):
    return pb.grad(lambda ws, x: pb.sum(pb.scan(lambda x, w: (step(x, w), None), x, ws)[0] ** 2))


VARIANTS = {
    "eager": unrolled,
    "jit": lambda step: pb.jit(unrolled(step)),
    "jit of scan": lambda step: pb.jit(scanned(step)),
}


def measure(name, saves, device, arrays):
    """The gradient, the peak bytes of its first call, and the best time of later ones."""
    f = VARIANTS[name](pb.checkpoint(block) if saves else block)
    engine = pb.CpuEngine() if device == "cpu" else pb.gpu.CudaEngine.open(device)
    args = [pb.asarray(array, device=engine) for array in arrays]
    tracemalloc.start()
    gradient = np.asarray(f(*args).to_device("cpu"))
    peak = tracemalloc.get_traced_memory()[1] if device == "cpu" else engine.memory_stats().peak_reserved
    tracemalloc.stop()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        f(*args)
        pb.synchronize(engine)
        times.append(time.perf_counter() - start)
    return gradient, peak, min(times)


def in_new_process(*args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=4096)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(BLOCKS, WIDTH, WIDTH)) / WIDTH**0.5, rng.normal(size=(options.rows, WIDTH))
    print(f"{BLOCKS} blocks of {LAYERS} layers, {options.rows} x {WIDTH} float64, on {options.device}")
    print(f"{'':12} {'plain MB':>14} {'ms':>8} {'checkpoint MB':>14} {'ms':>8}")
    for name in VARIANTS:
        plain, saving = (in_new_process(name, saves, options.device, arrays) for saves in (False, True))
        np.testing.assert_allclose(saving[0], plain[0], atol=1e-9 * np.abs(plain[0]).max())
        cells = (f"{peak / 1e6:14.0f} {seconds * 1e3:8.1f}" for _, peak, seconds in (plain, saving))
        print(f"{name:12}", *cells)


if __name__ == "__main__":
    main()
