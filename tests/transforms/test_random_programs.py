"""Seeded random programs, on which every way to run and differentiate must agree.

`PULLBACK_TEST_SEEDS=start:stop` runs other seeds. A failure prints the program's source.
"""

import math
import os

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close, normal, to_numpy

SEEDS = range(*map(int, os.environ.get("PULLBACK_TEST_SEEDS", "0:18").split(":")))
SIZES = [1, 2, 3, 4, 5, 8]
LONG = [33, 64, 257, 1000, 4099]
MAX_ELEMENTS = 150_000

UNARY = ["-{0}", "{0} * 0.5 + 1", "{0} ** 2", "xp.conj({0})", "xp.real({0})", "xp.sqrt(xp.abs({0}) ** 2 + 1)"]
BOUNDED = ["xp.sin({0})", "xp.exp({0})", "xp.tanh({0})", "xp.log({0} + 2)", "xp.cos({0})"]
BINARY = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / (xp.abs({1}) ** 2 + 1)"]


class Builder:
    """Writes a function line by line, and runs each line on NumPy arrays to learn its shape and size."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = np.dtype(
            ["float64", "complex128", "float32", "float64", "complex64", "float64"][seed % 6]
        )
        shape = [self.pick(SIZES) for _ in range(rng.integers(1, 4))]
        shape.insert(rng.integers(len(shape) + 1), self.pick(LONG if seed % 4 else SIZES))
        thinned = [size if rng.random() < 0.6 else 1 for size in shape]
        self.shapes = [shape, thinned, shape[rng.integers(len(shape)) :]]
        self.values = dict(zip(("a", "b", "c"), self.arrays(0)))
        self.lines, self.unused = [], list(self.values)
        moves = [self.unary, self.binary, self.binary, self.reduce, self.normalize, self.transpose]
        moves += [self.slice, self.reshape, self.concatenate, self.contract, self.broadcast]
        while len(self.lines) < 12:
            name = self.pick(self.unused if rng.random() < 0.7 else list(self.values))
            self.add(self.pick(moves)(name, self.values[name].shape))
        results = dict.fromkeys([*self.unused[-3:], self.pick(list(self.values)[3:])])
        self.source = "\n    ".join(["def f(a, b, c):", *self.lines, f"return {', '.join(results)},"])

    def arrays(self, seed):
        rng = np.random.default_rng(seed)
        return [normal(*shape)(rng, self.dtype) for shape in self.shapes]

    def function(self, xp):
        scope = {"xp": xp}
        exec(self.source, scope)
        return scope["f"]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def add(self, text):
        value = text and np.asarray(eval(text, {"xp": np}, self.values))
        if text and 0 < value.size <= MAX_ELEMENTS and (largest := float(np.abs(value).max())) > 0.02:
            if largest > 4:  # so that rounding errors stay comparable along the program
                text, value = f"({text}) / {math.ceil(largest)}", np.asarray(value / math.ceil(largest))
            name = f"v{len(self.lines)}x"
            self.lines.append(f"{name} = {text}")
            self.values[name] = value
            read = compile(text, "", "eval").co_names
            self.unused = [other for other in self.unused if other not in read] + [name]

    def partner(self, fits):
        names = [name for name, value in self.values.items() if fits(value.shape)]
        return self.pick(names) if names else None

    def axes(self, shape):
        return tuple(axis for axis in range(len(shape)) if self.rng.random() < 0.5)

    def unary(self, x, shape):
        return (
            self.pick(UNARY).format(x) if self.rng.random() < 0.5 else self.pick(BOUNDED).format(f"{x} / 5")
        )

    def binary(self, x, shape):
        def fits(other):
            pairs = list(zip(shape[::-1], other[::-1]))
            grown = math.prod(shape) * math.prod(other) / math.prod(map(min, pairs))
            return all(a == b or 1 in (a, b) for a, b in pairs) and grown <= MAX_ELEMENTS

        # Only an input is tested, since rounding could put a computed value on either side.
        masked = [f"xp.where(xp.real(b) > 0, {x}, 0.25)"] if fits(self.values["b"].shape) else []
        return self.pick(BINARY + masked).format(x, self.partner(fits) or x)

    def reduce(self, x, shape):
        axes, keepdims = self.axes(shape), bool(self.rng.integers(2))
        kinds = ["xp.sum({0}", "xp.mean({0}"]
        if self.dtype == np.float64:  # in single precision, near ties would move the derivative
            kinds += ["xp.max({0}", "xp.min({0}"] * (x in "abc")
        if math.prod(shape[axis] for axis in axes) <= 8:
            kinds.append("xp.prod({0} / 4 + 1")
        return f"{self.pick(kinds).format(x)}, axis={axes}, keepdims={keepdims})"

    def normalize(self, x, shape):
        return f"{x} / (1 + xp.mean(xp.abs({x}) ** 2, axis={self.axes(shape)}, keepdims=True))"

    def transpose(self, x, shape):
        return f"xp.transpose({x}, {tuple(self.rng.permutation(len(shape)).tolist())})"

    def slice(self, x, shape):
        parts = [self.pick([":", ":", "1:", ":-1", "::-1", "::2", "-1::-3", "-1", "None, :"]) for _ in shape]
        return f"{x}[{', '.join([*parts, '...'])}]"

    def reshape(self, x, shape):
        sizes = self.rng.permutation(shape).tolist() if self.rng.random() < 0.4 else list(shape)
        at = self.rng.integers(len(sizes) + 1)
        return f"xp.reshape({x}, {(*sizes[:at], math.prod(sizes[at : at + 2]), *sizes[at + 2 :])})"

    def broadcast(self, x, shape):
        return f"xp.broadcast_to({x}, {(2, *(3 if size == 1 else size for size in shape))})" * (
            len(shape) < 5
        )

    def concatenate(self, x, shape):
        if not shape:
            return None
        axis = int(self.rng.integers(len(shape)))
        rest = len(shape), shape[:axis], shape[axis + 1 :]
        others = [self.partner(lambda s: (len(s), s[:axis], s[axis + 1 :]) == rest) for _ in range(2)]
        return f"xp.concat([{', '.join([x, *others[: self.rng.integers(1, 3)]])}], axis={axis})"

    def contract(self, x, shape):
        y = self.partner(lambda other: set(other) & set(shape))
        if y is None:
            return None
        left, right, sizes = "abcdefghijkl"[: len(shape)], "", {}
        sizes.update(zip(left, shape))
        for size, fresh in zip(self.values[y].shape, "mnopqrstuvwx"):
            same = [label for label in left if sizes[label] == size and label not in right]
            right += self.pick(same) if same else fresh
            sizes[right[-1]] = size
        kept = [label for label in sizes if (label in left) != (label in right) or self.rng.random() < 0.3]
        if math.prod(sizes.values()) > 20 * MAX_ELEMENTS:
            return None
        return f"xp.einsum('{left},{right}->{''.join(self.rng.permutation(kept))}', {x}, {y})"


def inner(xs, ys):
    products = [np.conj(to_numpy(x)).astype(complex) * to_numpy(y) for x, y in zip(xs, ys)]
    return sum(p.real.sum() for p in products), math.sqrt(sum(np.vdot(p, p).real for p in products))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_to_run_a_program_agrees(seed, device, monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")  # small programs would be interpreted
    builder = Builder(seed)
    print(f"shapes {builder.shapes}, {builder.dtype}\n{builder.source}")
    tolerance = 3000 * float(np.finfo(builder.dtype).eps)
    f, (xs, ts) = builder.function(pb), (builder.arrays(i) for i in range(2))
    wide = np.promote_types(builder.dtype, "float64")
    expected = builder.function(np)(*(x.astype(wide) for x in xs))
    with pb.default_device("cpu"):
        ws = tuple(normal(*y.shape)(builder.rng, y.dtype) for y in f(*map(pb.asarray, xs)))

    def everything(xs, ts, ws):
        ys, pull = pb.vjp(f, *xs)
        return ys, pb.jvp(f, xs, ts)[1], pull(ws)

    def assert_agree(actual, expected, what):
        # The terms of a sum are of the order of 1 even where the sum is far smaller.
        for got, want in zip(pb.tree.leaves(actual), pb.tree.leaves(expected), strict=True):
            scale = float(np.abs(to_numpy(want)).max())
            assert_close(got, want, tolerance / min(scale or 1, 1), what)

    with pb.default_device("cpu"):
        eager = everything(xs, ts, ws)
    assert_agree(eager[0], expected, "eager against NumPy")
    _, pushed, pulled = compiled = pb.jit(everything)(xs, ts, ws)
    assert_agree(compiled, eager, "jit against eager on the CPU")
    if device != "cpu" and seed % 5 == 0:  # each eager op compiles a kernel
        assert_agree(everything(xs, ts, ws), eager, "eager on CUDA against the CPU")

    (left, left_size), (right, right_size) = inner(ws, pushed), inner(pulled, ts)
    assert abs(left - right) <= tolerance * (1 + left_size + right_size), "vjp is not the adjoint of jvp"

    axes = [builder.pick([0, -1]), builder.pick([0, None]), builder.pick([0, -1, None])]
    second = [x if axis is None else t for x, t, axis in zip(xs, ts, axes)]
    stacked = [x if axis is None else np.stack([x, t], axis) for x, t, axis in zip(xs, second, axes)]
    with pb.default_device("cpu"):
        looped = [pb.stack(pair) for pair in zip(eager[0], f(*map(pb.asarray, second)))]
    assert_agree(pb.jit(pb.vmap(f, axes))(*map(pb.asarray, stacked)), looped, "vmap against a loop")
