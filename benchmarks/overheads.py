"""Measure what is not arithmetic on the CPU: compiling, dispatching an op, taping it, and importing.

    python overheads.py [--only NAME ...] [--contestants NAME ...] [--json out.json]

Each (measure, contestant) pair has its own process and an empty compile cache. Times are the CPU time of
that process, so a busy machine changes them little. `pullback-compiled` is pullback with
PULLBACK_CPU_COMPILE=always: by default, a small program runs op by op until it has been called often.
"""

import argparse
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


def seconds(f):
    start = time.process_time()
    f()
    return time.process_time() - start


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
MEASURES = {
    "gradient_2500_ops": (partial(long_gradient, ops=2_500), COMPILERS),
    "gradient_10000_ops": (partial(long_gradient, ops=10_000), COMPILERS),
    "300_shapes": (many_shapes, COMPILERS),
    "eager_op": (eager_op, ("torch", "pullback-eager")),
    "eager_100000_ops": (eager_chain, ("torch", "pullback-eager")),
    "prepared_call": (prepared_call, ("jax", "pullback")),
    "import": (importing, ("numpy", "pullback")),
}


def work(name, contestant):
    measure = MEASURES[name][0]
    if measure is importing:
        return measure(contestant)
    if contestant == "pullback-compiled":
        os.environ["PULLBACK_CPU_COMPILE"], contestant = "always", "pullback"
    return measure(CONTESTANTS[contestant]("cpu"))


def in_process(name, contestant, timeout):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--worker", name, contestant]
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
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES), metavar="NAME")
    parser.add_argument("--contestants", nargs="+", metavar="NAME")
    parser.add_argument("--json", type=Path, help="an existing file is updated")
    parser.add_argument("--timeout", type=float, default=170, help="per pair")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(work(*options.worker)))
    report = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in options.only:
        for contestant in MEASURES[name][1]:
            if contestant in (options.contestants or [contestant]):
                row = report.setdefault(name, {})[contestant] = in_process(name, contestant, options.timeout)
                shown = ", ".join(
                    f"{key} {x if key == 'error' else format(x, '.3g')}" for key, x in row.items()
                )
                print(f"{name:20}{contestant:19}{shown}", flush=True)
                if options.json:
                    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
