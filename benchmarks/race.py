"""Race value + gradient of each workload across the contestants in adapters.py.

    python race.py --device cuda --problems DIR --json out.json [--only NAME ...] [--contestants NAME ...]

The workloads are the single operations of workloads.py or, with `--applications`, the whole programs
in applications/. `--only` takes names of either kind.

Each (workload, contestant) pair has its own process and empty compile caches. `--jobs`
processes start together (import, upload, differentiate and compile one trivial function);
then they are measured one at a time while the others wait. So `first_call_s` is this
workload's cold compile and library load, without the framework's start-up. `median_ms` is
host wall time per call, synchronized after every call; `pipelined_ms` is the mean over a
burst of calls with one synchronization at its end. `peak_bytes` is the most that the
contestant's memory pool and cuBLAS workspace took (for JAX, the most in use); on the CPU it is
how far the process's resident memory rose, compilers included. The last call's results are checked
against those of the first contestant that ran; the exit status is 1 if any disagree. An existing
--json file is updated, so a long race can be split over several commands. Host-bound times
differ a lot between machines of the same kind: take ratios within one run only.

With `--together` the first calls overlap too. That is far quicker, but `first_call_s` is then rough.
"""

import argparse
import json
import os
import resource
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
from adapters import CONTESTANTS, leaves, mapped
from applications import APPLICATIONS
from report import PEERS, ratio
from workloads import PER_OP, WORKLOADS

SAMPLES = 2048  # elements of each result that are compared, besides its norm
APPLICATION_TOLERANCE = 1e-6  # long programs amplify rounding
PATIENCE = 1.5  # seconds of timing, after which three calls are enough
SLOW = 0.3  # seconds a call, past which an eager contestant is timed by two


class Entry(NamedTuple):
    """A workload, made ready for one contestant."""

    f: Callable
    args: list
    results: Callable  # from what `f` returns to the NumPy arrays that are compared
    facts: Callable  # from the median in milliseconds to more columns of the report


def norm(a):
    """BLAS's, which does not underflow: a large network's gradient may be 1e-170."""
    return scipy.linalg.norm(np.asarray(a, np.result_type(np.asarray(a), np.float64)), check_finite=False)


def fingerprint(a):
    flat = np.ravel(a)
    picked = flat[np.random.default_rng(0).integers(flat.size, size=min(flat.size, SAMPLES))]
    return {"norm": float(norm(flat)), "sample": np.concatenate([picked.real, picked.imag]).tolist()}


def relative_error(results, references):
    errors = []
    for got, want in zip(results, references, strict=True):
        difference = np.subtract(got["sample"], want["sample"])
        errors.append(norm(difference) / norm(want["sample"]))
        errors.append(abs(got["norm"] - want["norm"]) / want["norm"])
    return float(np.max(errors))  # NaN propagates, and fails the check


def build(adapter, case):
    """The function to time, and the list in which it leaves the times of its forward passes."""
    forward = []

    def plain(*xs):
        return case.loss(adapter.xp, *xs)

    def clocked(*xs):  # the forward pass's host time, with or without a tape
        start = time.perf_counter()
        value = plain(*xs)
        forward.append(time.perf_counter() - start)
        return value

    f = clocked if case.ops else plain
    return adapter.jit(adapter.value_and_grad(f, len(case.params)) if case.grad else f), forward


def gradients(adapter, grads):
    arrays = map(adapter.to_host, leaves(grads))
    return [g.conj() if adapter.conjugate_gradients else g for g in arrays]


def operation(adapter, case):
    f, forward = build(adapter, case)

    def results(out):
        value, grads = out if case.grad else (out, ())
        return [adapter.to_host(value), *gradients(adapter, grads)]

    def facts(median):
        row = {"tolerance": case.tolerance, "min_bytes": case.min_bytes, "flops": case.flops}
        if case.ops:
            row["forward_us_per_op"] = statistics.median(forward) * 1e6 / case.ops
            row["total_us_per_op"] = median * 1e3 / case.ops
        return row

    return Entry(f, [adapter.to_device(a) for a in case.params + case.consts], results, facts)


def application(adapter, f, args):
    def results(out):  # the gradient is one vector, since some of its parts may be zero
        value, *rest = leaves(out)
        return [adapter.to_host(value), np.concatenate([g.ravel() for g in gradients(adapter, rest)])]

    args = mapped(lambda a: adapter.to_device(np.array(a, order="C")), args)
    return Entry(adapter.jit(f), args, results, lambda _: {"tolerance": APPLICATION_TOLERANCE})


def resident_peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed(adapter, entry):
    start = time.perf_counter()
    out = entry.f(*entry.args)
    adapter.sync(out)
    return time.perf_counter() - start, out


def repeated(adapter, entry, seconds):
    """The times of single calls, and the mean over a burst, in milliseconds; and the last result."""
    f, args, call = entry.f, entry.args, partial(timed, adapter, entry)
    warm_until = time.perf_counter() + seconds / 4
    warming, outs = zip(call(), call())
    if adapter.eager and min(warming) > SLOW:  # it has nothing to warm, nor to overlap
        return [1e3 * elapsed for elapsed in warming], 1e3 * min(warming), outs[-1]
    del outs
    while time.perf_counter() < warm_until:
        call()
    times, until = [], time.perf_counter() + seconds
    while len(times) < (7 if sum(times) < 1e3 * PATIENCE else 3) or time.perf_counter() < until:
        elapsed, out = call()
        times.append(elapsed * 1e3)
    burst = 1 if min(times) > 1e3 * SLOW else min(len(times), 100)
    start = time.perf_counter()
    for _ in range(burst):
        out = f(*args)
    adapter.sync(out)
    return times, (time.perf_counter() - start) * 1e3 / burst, out


def measure(adapter, entry, seconds, first=None):
    """`first` is the time of the first call, if that has been made."""
    first = first or timed(adapter, entry)[0]
    times, pipelined, out = repeated(adapter, entry, seconds)
    p10, median, p90 = np.percentile(times, [10, 50, 90])
    row = {"median_ms": median, "p10_ms": p10, "p90_ms": p90, "calls": len(times)}
    row |= {"pipelined_ms": pipelined, "first_call_s": first, "version": adapter.version}
    return row | entry.facts(median) | {"results": [fingerprint(a) for a in entry.results(out)]}


def work(options):
    """The child: answer once when ready, wait for a line, answer with the measurement."""
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    workload, contestant = options.worker
    try:
        try:
            adapter = CONTESTANTS[contestant](options.device)
            if workload in APPLICATIONS:
                entry = application(adapter, *APPLICATIONS[workload].build(adapter, options.device))
            else:
                case = WORKLOADS[workload](np.random.default_rng(0), options.device == "cuda")
                entry = operation(adapter, case)
        except ImportError as error:
            print(json.dumps({"skipped": str(error)}), file=channel)
            return
        trivial = adapter.jit(adapter.value_and_grad(lambda x: adapter.xp.sum(x * x), 1))
        adapter.sync((trivial(adapter.to_device(np.ones(3))), entry.args))
        before = resident_peak()
        first = timed(adapter, entry)[0] if options.together else None
        print("{}", file=channel)
        if sys.stdin.readline():
            row = measure(adapter, entry, options.seconds, first) | {"first_call_rough": options.together}
            row["peak_bytes"] = adapter.peak_bytes() if options.device == "cuda" else resident_peak() - before
            print(json.dumps(row), file=channel)
    except Exception as error:
        cause = error.__context__ or error  # a failed capture hides its cause
        print(json.dumps({"error": f"{type(cause).__name__}: {cause}"[:400]}), file=channel)


class Worker:
    def __init__(self, workload, contestant, options, scratch):
        self.workload, self.contestant = workload, contestant
        home = Path(tempfile.mkdtemp(dir=scratch))
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "XDG_CACHE_HOME")
        env = os.environ | {name: str(home / name) for name in caches}
        env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NVIDIA_TF32_OVERRIDE": "0"}
        env.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        command = [sys.executable, __file__, "--worker", workload, contestant]
        command += ["--device", options.device, "--seconds", str(options.seconds)]
        command += ["--together"] * options.together
        self.log = home / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, text=True, process_group=0,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            )  # fmt: skip

    def answer(self, timeout):
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            return {"error": f"no answer in {timeout} s"}
        line = self.process.stdout.readline()
        return json.loads(line) if line else {"error": "died: " + self.log.read_text()[-400:]}

    def run(self, timeout):
        print(file=self.process.stdin, flush=True)
        return self.answer(timeout)

    def stop(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # its own group: it and its compilers
            self.process.wait()


def enters(workload, contestant, device):
    if contestant == "torch-graph" and device != "cuda":
        return False
    if program := APPLICATIONS.get(workload):  # torch.compile would unroll their loops, for many minutes
        return contestant in ("pullback", *program.peers) or (contestant == "jax-unrolled" and program.loop)
    if contestant == "scipy":  # it has no derivatives
        return False
    if workload in PER_OP:
        return CONTESTANTS[contestant].eager
    if contestant == "jax-polar":
        return device == "cuda" and workload.startswith("truncated_svd")
    return contestant not in ("jax-eager", "jax-unrolled")


def describe(row):
    if "median_ms" not in row:
        return " ".join(f"{key}: {text.splitlines()[0][:110]}" for key, text in row.items())
    text = f"{row['median_ms']:10.4f} ms  pipelined {row['pipelined_ms']:9.4f} ms"
    text += f"  first {row['first_call_s']:6.2f} s" if "first_call_s" in row else ""
    text += " (rough)" if row.get("first_call_rough") else ""
    text += f"  peak {row['peak_bytes'] / 2**20:6.0f} MiB" if "peak_bytes" in row else ""
    text += f"  err {row['relative_error']:.0e}" + ("" if row["agrees"] else " DISAGREES")
    if "total_us_per_op" in row:
        text += f"  us/op: forward {row['forward_us_per_op']:.2f}, all {row['total_us_per_op']:.2f}"
    return text


def machine(device):
    if device == "cpu":
        return f"{os.cpu_count()} CPU cores"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip()


def race(options):
    report = {"machine": machine(options.device), "workloads": {}}
    if options.json and options.json.exists():
        earlier = json.loads(options.json.read_text())
        if earlier["machine"] != report["machine"]:
            sys.exit(f"{options.json} was measured on {earlier['machine']}; name another file")
        report = earlier
    pairs = [(w, c) for w in options.only for c in options.contestants if enters(w, c, options.device)]
    references, agreed = {}, True
    for start in range(0, len(pairs), options.jobs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            workers = [Worker(*pair, options, scratch) for pair in pairs[start : start + options.jobs]]
            try:
                failures = [worker.answer(options.timeout) for worker in workers]
                for worker, failure in zip(workers, failures):
                    row = failure or worker.run(options.timeout)
                    worker.stop()
                    if results := row.pop("results", None):
                        name, wanted = references.setdefault(worker.workload, (worker.contestant, results))
                        error = relative_error(results, wanted)
                        row |= {"reference": name, "relative_error": error}
                        row["agrees"] = error <= row["tolerance"]
                        agreed &= row["agrees"]
                    report["workloads"].setdefault(worker.workload, {})[worker.contestant] = row
                    print(f"{worker.workload:20}{worker.contestant:15}{describe(row)}", flush=True)
                    if options.json:
                        options.json.write_text(json.dumps(report, indent=1) + "\n")
            finally:
                for worker in workers:
                    worker.stop()
    for name in options.only:
        rows = report["workloads"].get(name, {})
        agreeing = {contestant for contestant, row in rows.items() if row.get("agrees")}
        if name not in PER_OP and "pullback" in agreeing and agreeing & {*PEERS}:
            print(f"{name:20}{ratio(rows, 'median_ms'):7.2f} times as fast as the best peer")
    return 0 if agreed else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *APPLICATIONS], metavar="NAME")
    parser.add_argument("--applications", action="store_true", help="race the whole programs")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--json", type=Path, help="where results go; report.py turns them into a table")
    parser.add_argument("--seconds", type=float, default=0.5, help="timing window per pair")
    parser.add_argument("--timeout", type=float, default=240, help="per pair: start, then run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes started together")
    parser.add_argument("--together", action="store_true", help="they make their first calls together too")
    parser.add_argument("--problems", help="the folder of public einsum problems, which mera reads")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.only = options.only or list(APPLICATIONS if options.applications else WORKLOADS)
    if options.problems:
        os.environ["PULLBACK_BENCH_PROBLEMS"] = options.problems  # the workers inherit it
    return work(options) if options.worker else race(options)


if __name__ == "__main__":
    sys.exit(main())
