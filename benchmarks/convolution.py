"""A float32 convolution with both gradients, beside PyTorch and JAX at the same precision (no TF32).

python benchmarks/convolution.py --device cuda

Each peer gets the better of channels first and last. Memory is what a call takes beyond its operands.
The exit status is 1 if a layer takes over 1.5 times as long as the fastest peer, or a tenth more memory
than the leanest.
"""

import argparse
import math
import os
import re
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pullback as pb

MOST_TIME, MOST_MEMORY = 1.5, 1.1
ROUNDS = 4  # the contestants take turns, so that a slow spell of the machine meets them all
MIB = 1 << 20


class Layer(NamedTuple):
    x: tuple[int, ...]  # with the batch that a GPU gets; the CPU gets an eighth
    w: tuple[int, ...]
    stride: int = 1

    @property
    def options(self):
        groups = self.x[1] // self.w[1]
        return {"stride": self.stride, "padding": self.w[-1] // 2, "groups": groups}


LAYERS = {
    "blur 15x15": Layer((1, 1, 512, 512), (1, 1, 15, 15)),
    "3x3, 64 channels": Layer((32, 64, 56, 56), (64, 64, 3, 3)),
    "3x3, 256 channels": Layer((32, 256, 14, 14), (256, 256, 3, 3)),
    "3x3, stride 2": Layer((32, 64, 56, 56), (128, 64, 3, 3), 2),
    "7x7 on 3 channels": Layer((32, 3, 224, 224), (64, 3, 7, 7), 2),
    "1x1": Layer((32, 256, 28, 28), (128, 256, 1, 1)),
    "depthwise 3x3": Layer((32, 128, 56, 56), (128, 1, 3, 3)),
    "1-D, 9 taps": Layer((32, 32, 4096), (32, 32, 9)),
    "3-D, 3x3x3": Layer((8, 16, 32, 32, 32), (16, 16, 3, 3, 3)),
}


class Entry(NamedTuple):
    """A contestant, ready to run. `results` puts what `call` gives on the host, channels first."""

    call: Callable
    wait: Callable
    results: Callable
    memory: float


def pullback_entries(layer, device, *arrays):
    def both(x, w, ct):
        y, pull = pb.vjp(lambda x, w: pb.nn.conv(x, w, **layer.options), x, w)
        return y, *pull(ct)

    tensors = [pb.asarray(a, device=device) for a in arrays]
    prepared = pb.prepare(pb.make_program(both, *tensors), device)
    memory = int(re.search(r"peak memory:? ([\d,]+)", prepared.explain())[1].replace(",", ""))
    yield Entry(
        lambda: prepared.run(*tensors),
        lambda _: pb.synchronize(device),
        lambda out: [np.asarray(y.to_device("cpu")) for y in out],
        memory,
    )


def torch_entries(layer, device, *arrays):
    import torch

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    rank = len(layer.w) - 2
    conv = getattr(torch.nn.functional, f"conv{rank}d")
    last = {2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(rank, [])
    for layout in [torch.contiguous_format, *last]:
        x, w, ct = (torch.tensor(a, device=device).contiguous(memory_format=layout) for a in arrays)
        x.requires_grad_(), w.requires_grad_()

        def call(x=x, w=w, ct=ct):
            y = conv(x, w, **layer.options)
            return y.detach(), *torch.autograd.grad(y, (x, w), ct)

        memory, wait = math.inf, lambda _: None  # PyTorch counts no memory on the CPU
        if device != "cpu":
            call()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call()
            memory, wait = torch.cuda.max_memory_allocated() - before, lambda _: torch.cuda.synchronize()
        yield Entry(call, wait, lambda out: [y.cpu().numpy() for y in out], memory)


def jax_entries(layer, device, *arrays):
    import jax

    rank, options = len(layer.w) - 2, layer.options
    space = "DHW"[-rank:]
    for channels, names in (1, (f"NC{space}", f"OI{space}")), (-1, (f"N{space}C", f"O{space}I")):

        def both(x, w, ct, names=names):
            def conv(x, w):
                return jax.lax.conv_general_dilated(
                    x,
                    w,
                    [layer.stride] * rank,
                    [(options["padding"],) * 2] * rank,
                    dimension_numbers=(*names, names[0]),
                    feature_group_count=options["groups"],
                    precision="highest",
                )

            y, pull = jax.vjp(conv, x, w)
            return y, *pull(ct)

        given = [jax.device_put(np.moveaxis(a, 1, channels), jax.devices(device)[0]) for a in arrays]
        compiled = jax.jit(both).lower(*given).compile()
        sizes = compiled.memory_analysis()
        yield Entry(
            lambda f=compiled, given=given: f(*given),
            jax.block_until_ready,
            lambda out, channels=channels: [np.moveaxis(np.asarray(y), channels, 1) for y in out],
            sizes.temp_size_in_bytes + sizes.output_size_in_bytes,
        )


CONTESTANTS = {"pullback": pullback_entries, "torch": torch_entries, "jax": jax_entries}


def seconds(entry, budget, calls):
    """The least time of a call, over runs of that many `calls`."""
    for _ in range(min(calls, 3)):
        entry.wait(entry.call())
    best, end = math.inf, time.perf_counter() + budget
    while best == math.inf or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            out = entry.call()
        entry.wait(out)
        best = min(best, (time.perf_counter() - start) / calls)
    return best


def checked_entries(layer, device, peers):
    """The entries of all the contestants, with their names, once they are known to agree."""
    rng, batch = np.random.default_rng(0), max(layer.x[0] // 8, 1) if device == "cpu" else layer.x[0]
    y = (batch, layer.w[0], *(-(-n // layer.stride) for n in layer.x[2:]))
    arrays = [rng.random(shape, np.float32) - 0.5 for shape in ((batch, *layer.x[1:]), layer.w, y)]
    entries, ours = [], None
    for name in ("pullback", *peers):
        for entry in CONTESTANTS[name](layer, device, *arrays):
            results = entry.results(entry.call())
            ours = ours or results
            for got, want in zip(results, ours):
                assert np.abs(got - want).max() <= 1e-3 * np.abs(want).max(), f"{name} disagrees on {layer}"
            entries.append((name, entry))
    return entries


def report(title, entries, budget, calls):
    """Prints a row with each contestant's least time and least memory. Gives whether a target is missed."""
    times, sizes = {}, {}
    for _ in range(ROUNDS):
        for name, entry in entries:
            times[name] = min(seconds(entry, budget / ROUNDS, calls), times.get(name, math.inf))
            sizes[name] = min(entry.memory, sizes.get(name, math.inf))
    cells = " | ".join(f"{1e3 * times[name]:.3g} ({sizes[name] / MIB:.1f})" for name in times)
    ratio = times.pop("pullback") / min(times.values())
    print(f"| {title} | {cells.replace(' (inf)', '')} | {ratio:.2f} |", flush=True)
    return ratio > MOST_TIME or sizes.pop("pullback") > MOST_MEMORY * min(sizes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peers", nargs="+", default=["torch", "jax"], choices=["torch", "jax"])
    parser.add_argument("--only", default="", help="a regular expression for the layers' names")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each entry")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    names, missed = ("pullback", *options.peers), False
    print(f"| ms (MiB) | {' | '.join(names)} | time over the best peer's |\n|{'---|' * (len(names) + 2)}")
    for title, layer in LAYERS.items():
        if re.search(options.only, title):
            entries = checked_entries(layer, options.device, options.peers)
            missed |= report(title, entries, options.seconds, 1 if options.device == "cpu" else 10)
    return missed


if __name__ == "__main__":
    sys.exit(main())
