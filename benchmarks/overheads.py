"""Measure what is not arithmetic: compiling, dispatching an op, taping it, and importing.

    python overheads.py [--only NAME ...] [--contestants NAME ...] [--json out.json] [--device cuda]

Each (measure, contestant) pair has its own process and an empty compile cache. Times are the CPU time of
that process, so a busy machine changes them little. `pullback-compiled` is pullback with
PULLBACK_CPU_COMPILE=always: by default, a small program runs op by op until it has been called often.
With `--device`, only the eager measures run, and times are wall-clock and include waiting for the device.
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from adapters import CONTESTANTS


def seconds(f, clock=time.process_time):
    start = clock()
    f()
    return clock() - start


def microseconds(f, calls, per=1):
    """For one of `per` ops in a call: the best of nine bursts."""

    def burst():
        for _ in range(calls):
            f()

    return min(seconds(burst) for _ in range(9)) / calls / per * 1e6


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def small(adapter, size=16):
    return adapter.to_device(np.linspace(0.1, 1, size, dtype=np.float32))


def long_chain(xp, ops, x, y):
    for i in range(ops // 4):
        x = xp.tanh(x * y + (0.1 + i * 1e-6)) - y
    return xp.sum(x)


def warmed(adapter):
    """The adapter, with its framework's start-up behind it."""
    adapter.sync(adapter.jit(adapter.value_and_grad(lambda x: adapter.xp.sum(x * x), 1))(small(adapter, 3)))
    return adapter


def long_gradient(adapter, ops):
    f = warmed(adapter).jit(adapter.value_and_grad(partial(long_chain, adapter.xp, ops), 2))
    x, y = small(adapter), small(adapter)
    first, *later = (seconds(lambda: adapter.sync(f(x, y))) for _ in range(20))
    return {"first call s": first, "slowest later call s": max(later), "last call ms": later[-1] * 1e3}


def many_shapes(adapter):
    xp = warmed(adapter).xp

    def loss(x):
        e = xp.exp(x - xp.max(x, axis=1, keepdims=True))
        return xp.sum(x * e / xp.sum(e, axis=1, keepdims=True))

    f, before = adapter.jit(adapter.value_and_grad(loss, 1)), peak_megabytes()
    inputs = (adapter.to_device(np.ones((8, size), np.float32)) for size in range(2, 302))
    total = sum(seconds(lambda x=x: adapter.sync(f(x))) for x in inputs)
    return {"total s": total, "added MB": peak_megabytes() - before}


def eager_op(adapter):
    xp, y, ops, row = adapter.xp, adapter.to_device(np.ones(16, np.float32)), 200, {}
    steps = {"x+y": lambda x: x + y, "x*y": lambda x: x * y, "x*0.99": lambda x: x * 0.99, "tanh": xp.tanh}
    for name, step in steps.items():

        def loss(x, step=step):
            for _ in range(ops):
                x = step(x)
            return xp.sum(x)

        row[f"{name} us"] = microseconds(partial(loss, small(adapter)), 10, ops)
        row[f"{name} with gradient us"] = microseconds(
            partial(adapter.value_and_grad(loss, 1), small(adapter)), 3, ops
        )
    return row


def per_item(adapter, f, bursts):
    """Microseconds for `f(item)`, in the best of the bursts but the first, which compiles the kernels."""

    def run(items):
        for item in items:
            y = f(item)
        adapter.sync(y)

    clock = time.process_time if adapter.device == "cpu" else time.perf_counter
    run(bursts[0])
    gc.collect()  # or what the imports left behind is collected in some burst
    return min(seconds(partial(run, items), clock) / len(items) for items in bursts[1:]) * 1e6


def small_ops(adapter):
    """A view alone may put its copy off, so each is timed with an op that reads it too."""
    x = adapter.to_device(np.ones((8, 8), np.float32))
    steps = {
        "x+x": lambda x: x + x,
        "sum": lambda x: x.sum(),
        "sum(0)": lambda x: x.sum(0),
        "reshape": lambda x: x.reshape(4, 16),
        "T": lambda x: x.T,
        "x[2]": lambda x: x[2],
        "x[2:6]": lambda x: x[2:6],
        "x[:,2:6]": lambda x: x[:, 2:6],
        "x@x": lambda x: x @ x,
        "x[2:6]*2": lambda x: x[2:6] * 2.0,
        "x.T@x": lambda x: x.T @ x,
    }
    return {f"{name} us": per_item(adapter, step, [[x] * 500] * 8) for name, step in steps.items()}


def new_offsets(adapter):
    """No offset, length or count occurs twice."""
    xp, values = adapter.xp, np.random.default_rng(0).permutation(20_000) / 20_000
    x, rows = adapter.to_device(values), adapter.to_device(np.ones((2000, 16)))
    fresh = [range(5000 + 300 * burst, 5300 + 300 * burst) for burst in range(6)]
    masks = [[x < (n + 5000) / 20_000 for n in burst[:100]] for burst in fresh]
    return {
        "x[i] us": per_item(adapter, lambda i: x[i], fresh),
        "x[i:i+32] us": per_item(adapter, lambda i: x[i : i + 32], fresh),
        "x[i:i+32]*2 us": per_item(adapter, lambda i: x[i : i + 32] * 2.0, fresh),
        "x[:n].sum() us": per_item(adapter, lambda n: x[:n].sum(), fresh),
        "exp(x[mask]).sum() us": per_item(adapter, lambda mask: xp.exp(x[mask]).sum(), masks),
        "sum of a row us": per_item(adapter, lambda x: [row.sum() for row in x][-1], [[rows]] * 4)
        / len(rows),
    }


def new_shapes(adapter):
    """No shape occurs twice."""

    def bursts():
        sizes = [range(100 + burst, 300, 5) for burst in range(5)]
        return [[[adapter.to_device(np.ones(s)) for s in ((n, 40), 40)] for n in burst] for burst in sizes]

    steps = {
        "x+v": lambda x, v: x + v,
        "sum(0)": lambda x, v: x.sum(0),
        "sum(1)": lambda x, v: x.sum(1),
        "x@v": lambda x, v: x @ v,
        "x.T@x": lambda x, v: x.T @ x,
    }
    return {f"{name} us": per_item(adapter, lambda xs, f=f: f(*xs), bursts()) for name, f in steps.items()}


def rk4_gradient(adapter):
    xp, steps, h = adapter.xp, 100, 0.01

    def loss(y, rates):
        def slope(y):
            prey, hunters = y[0], y[1]
            return xp.stack([prey * (rates[0] - rates[1] * hunters), hunters * (rates[2] * prey - rates[3])])

        for _ in range(steps):
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
        return xp.sum(y**2)

    arguments = [adapter.to_device(np.array(values)) for values in ([1.0, 0.5], [1.5, 1.0, 1.0, 3.0])]
    f = adapter.value_and_grad(loss, 2)
    return {"step us": per_item(adapter, lambda _: f(*arguments), [[None]] * 8) / steps}


def tebd_sweep(adapter):
    """Two-site updates of a matrix product state, each with bond dimensions that no other has."""
    xp, rng = adapter.xp, np.random.default_rng(0)
    gate = adapter.to_device(rng.normal(size=(2, 2, 2, 2)))

    def update(sites):
        a, b = sites
        left, right = a.shape[0], b.shape[2]
        pair = xp.tensordot(xp.tensordot(a, b, 1), gate, ([1, 2], [2, 3]))
        pair = adapter.perm(pair, 0, 2, 3, 1).reshape(2 * left, 2 * right)
        u, s, vh = xp.linalg.svd(pair, full_matrices=False)
        keep = min(left, right)
        s = s[:keep] / xp.sqrt(xp.sum(s[:keep] ** 2))
        return u[:, :keep].reshape(left, 2, keep), (s[:, None] * vh[:keep]).reshape(keep, 2, right)

    def sites(left, bond, right):
        return [adapter.to_device(rng.normal(size=shape)) for shape in ((left, 2, bond), (bond, 2, right))]

    sweep = [sites(left, (left + right) // 2, right) for left in range(4, 24, 2) for right in range(4, 24)]
    cold = per_item(adapter, update, [[sites(3, 3, 3)], sweep])
    return {"cold us": cold, "warm us": per_item(adapter, update, [sweep] * 6)}


def eager_chain(adapter):
    x, y = small(adapter), small(adapter)
    adapter.value_and_grad(partial(long_chain, adapter.xp, 8), 2)(x, y)
    f, before = adapter.value_and_grad(partial(long_chain, adapter.xp, 100_000), 2), peak_megabytes()
    return {"total s": seconds(lambda: f(x, y)), "added MB": peak_megabytes() - before}


def prepared_call(adapter):
    def f(x, y):
        return x * y + x

    x, y, jitted = small(adapter), small(adapter), adapter.jit(f)
    if hasattr(adapter, "pb"):
        prepared = adapter.pb.prepare(adapter.pb.make_program(f, x, y)).run
    else:
        prepared = jitted.lower(x, y).compile()
    return {
        name: microseconds(partial(g, x, y), 3000)
        for name, g in (("jit us", jitted), ("prepared us", prepared))
    }


def importing(module):
    """With bytecode cached, as it is in an installed package."""
    script = f"import time; start = time.process_time(); import {module}; print(time.process_time() - start)"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {
            "PYTHONPYCACHEPREFIX": cache,
            "PYTHONDONTWRITEBYTECODE": "",
            "OMP_NUM_THREADS": "1",
        }
        times = [float(subprocess.check_output([sys.executable, "-c", script], env=env)) for _ in range(10)]
    return {"import ms": min(times) * 1e3}


COMPILERS = ("jax", "pullback", "pullback-compiled")
EAGER = ("torch", "pullback-eager")
ON_ANY_DEVICE = ("small_ops", "new_offsets", "new_shapes", "rk4_gradient", "tebd_sweep")
MEASURES = {
    "gradient_2500_ops": (partial(long_gradient, ops=2_500), COMPILERS),
    "gradient_10000_ops": (partial(long_gradient, ops=10_000), COMPILERS),
    "300_shapes": (many_shapes, COMPILERS),
    "eager_op": (eager_op, EAGER),
    "small_ops": (small_ops, EAGER),
    "new_offsets": (new_offsets, EAGER),
    "new_shapes": (new_shapes, EAGER),
    "rk4_gradient": (rk4_gradient, EAGER),
    "tebd_sweep": (tebd_sweep, EAGER),
    "eager_100000_ops": (eager_chain, EAGER),
    "prepared_call": (prepared_call, ("jax", "pullback")),
    "import": (importing, ("numpy", "pullback")),
}


def work(name, contestant, device):
    measure = MEASURES[name][0]
    if measure is importing:
        return measure(contestant)
    if contestant == "pullback-compiled":
        os.environ["PULLBACK_CPU_COMPILE"], contestant = "always", "pullback"
    return measure(CONTESTANTS[contestant](device))


def in_process(name, contestant, device, timeout):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--worker", name, contestant, "--device", device]
        env = os.environ | {"PULLBACK_CACHE_DIR": cache}
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"no answer in {timeout} s"}
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MEASURES, metavar="NAME")
    parser.add_argument("--contestants", nargs="+", metavar="NAME")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, help="an existing file is updated")
    parser.add_argument("--timeout", type=float, default=170, help="per pair")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(work(*options.worker, options.device)))
    report = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in options.only or (MEASURES if options.device == "cpu" else ON_ANY_DEVICE):
        for contestant in MEASURES[name][1]:
            if contestant in (options.contestants or [contestant]):
                row = report.setdefault(name, {})[contestant] = in_process(
                    name, contestant, options.device, options.timeout
                )
                shown = ", ".join(
                    f"{key} {x if key == 'error' else format(x, '.3g')}" for key, x in row.items()
                )
                print(f"{name:20}{contestant:19}{shown}", flush=True)
                if options.json:
                    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
