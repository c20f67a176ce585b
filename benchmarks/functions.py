"""Look for cliffs: time the public functions on small, odd and large operands, beside PyTorch.

    python benchmarks/functions.py [--device cuda] [--only REGEX] [--top N] [--early]

Both run eagerly, in this process, on the same numbers. The group `cliffs` is also timed under `jit`, and
in JAX. The worst ratios come first. The exit status is 1 if a result disagrees.

The CPU compiles eager work only once that would have paid, which takes a small operand some thousand calls.
`--early` times the calls before that.
"""

import argparse
import functools
import math
import os
import re
import sys
import time
from typing import NamedTuple

import torch
from function_cases import GROUPS

import pullback as pb

LARGE = {"cpu": 1 << 20, "cuda": 1 << 24}  # the elements of a large operand
TOLERANCE = 1e-3  # in norm. A long running sum in single precision loses nearly this much in the peers
WARM_CALLS = {"cpu": 36, "cuda": 14}  # by when a recurring call has its program, and graphs replay
HOT_CALLS, HOT_SECONDS = 6000, 0.5  # by the first of which the CPU has compiled that program
OURS = "pullback", "jit"


class Row(NamedTuple):
    ratio: float  # of pullback's eager time to the best peer's
    title: str
    seconds: dict[str, float]


@functools.cache
def made(operand, position, device):
    """Random numbers in PyTorch, other ones for each `position` among a case's operands."""
    shape, kind, dtype = operand.shape, operand.kind, getattr(torch, operand.dtype)
    torch.manual_seed(position)
    if kind == "index":
        return torch.randint(operand.bound, shape, dtype=dtype, device=device)
    if kind == "unit":
        return torch.rand(shape, dtype=dtype, device=device).clip(1e-3, 1 - 1e-3)
    if kind == "distinct":  # the libraries share a gradient among ties in different ways
        return (torch.randperm(math.prod(shape), device=device) / math.prod(shape)).to(dtype).reshape(shape)
    x = torch.randn(shape, dtype=dtype, device=device)
    if kind == "regular":  # near the identity, since a random matrix's determinant overflows
        return torch.eye(len(x), dtype=dtype, device=device) + x / len(x)
    return x.sort().values if kind == "sorted" else x


def load_jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def contestants(case, device):
    """For each name, a call and what waits for its result."""
    given = [made(operand, position, device) for position, operand in enumerate(case.operands)]
    ours, wait = [pb.from_dlpack(x, copy=False) for x in given], lambda _: pb.synchronize(device)
    found = {
        "torch": (
            functools.partial(case.torch, *given),
            lambda _: torch.get_device_module(device).synchronize(),
        ),
        "pullback": (functools.partial(case.ours, *ours), wait),
    }
    if case.jax:
        jax = load_jax()
        theirs = jax.jit(functools.partial(case.jax, jax))
        found["jit"] = functools.partial(pb.jit(case.ours), *ours), wait
        found["jax"] = functools.partial(theirs, *map(jax.numpy.from_dlpack, given)), jax.block_until_ready
    return found


def agrees(got, want):
    """A verdict that stays on the device, so that nothing waits for it."""
    got = torch.from_dlpack(got)
    if got.shape != want.shape or not (want.is_floating_point() or want.is_complex()):
        return got.shape == want.shape and (got == want).all()
    return (got - want).norm() <= TOLERANCE * want.norm()


def warmed(case, device):
    """The contestants, compiled and warm; and for each, whether its results agree with PyTorch's."""
    found, results = contestants(case, device), {}
    for name, (call, _) in found.items():
        for _ in range(WARM_CALLS[device] if name in OURS else 1):
            out = call()
        results[name] = list(out) if isinstance(out, tuple) else [out]
    want = results.pop("torch")
    return found, {
        name: [agrees(*sides) for sides in zip(got, want, strict=True)] for name, got in results.items()
    }


def heat(call):
    end = time.thread_time() + HOT_SECONDS
    for _ in range(HOT_CALLS):
        if time.thread_time() < end:
            call()


def seconds(call, wait, budget):
    """The time of a call, in a run of as many as fit the budget."""

    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            out = call()
        wait(out)
        return (time.perf_counter() - start) / count

    best = min(run(1), run(1))
    for _ in range(2):
        if best < budget:
            best = min(best, run(math.ceil(budget / 2 / best)))
    return best


def timed(title, found, budget):
    times = {name: seconds(*entry, budget) for name, entry in found.items()}
    return Row(times["pullback"] / min(t for name, t in times.items() if name not in OURS), title, times)


def selected(device, only=""):
    titled = ((f"{group.__name__}: {case}", case) for group in GROUPS for case in group(LARGE[device]))
    return [(title, case) for title, case in titled if re.search(only, title)]


def show(rows):
    names = (*OURS, "torch", "jax")
    print("ratio" + "".join(f"{name:>10}" for name in names) + "  (microseconds)")
    for ratio, title, times in rows:
        cells = (f"{1e6 * times[name]:10.1f}" if name in times else " " * 10 for name in names)
        print(f"{ratio:5.2f}{''.join(cells)}  {title}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=list(LARGE))
    parser.add_argument("--only", default="", help="a regular expression for the rows' titles")
    parser.add_argument("--top", type=int, help="how many rows to print")
    parser.add_argument("--seconds", type=float, default=0.005, help="for each contestant in each case")
    parser.add_argument("--early", action="store_true", help="do not wait for the CPU to compile")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = False
    rows, wrong = [], []
    for title, case in selected(options.device, options.only):
        found, verdicts = warmed(case, options.device)
        if options.device == "cpu" and not options.early:
            heat(found["pullback"][0])
        rows.append(timed(title, found, options.seconds))
        wrong += [
            f"{title}: {name} disagrees with PyTorch" for name, each in verdicts.items() if not all(each)
        ]
    show(sorted(rows, key=lambda row: -row.ratio)[: options.top])
    return "\n".join(wrong) or None


if __name__ == "__main__":
    sys.exit(main())
