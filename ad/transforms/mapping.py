"""`map` and `associative_scan`: work along an axis whose parts do not wait for each other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pullback.arrays as xp
import pullback.tree as tree
from pullback.arrays.axes import as_axis
from pullback.core.devices import following
from pullback.core.pytrees import PyTree
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import views
from pullback.ops.assemble import resized, span
from pullback.ops.higher_order import stage_function
from pullback.transforms import bodies, boundary
from pullback.transforms.batching import vmap
from pullback.transforms.cluster import Cluster
from pullback.transforms.scan import common_length, scan
from pullback.transforms.slices import sum_slices
from pullback.transforms.slicing import Slicing


def map(
    f: Callable[[PyTree], PyTree],
    xs: PyTree,
    *,
    batch_size: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> PyTree:
    """`f` of each `x` along the first axis of the pytree `xs`, stacked.

    Unlike `vmap`, it works on one example at a time, or on `batch_size` of them, and so needs less memory.
    `executor`, a Dask client, spreads them over its cluster, forward and backward, with a bar if `progress`
    is set.
    """
    size = None if batch_size is None else bodies.as_count("map: batch_size", batch_size, least=0)
    each = (
        _in_turn
        if executor is None
        else functools.partial(_on_cluster, Cluster("map", executor, bool(progress)))
    )
    with following(tree.leaves(xs)):
        leaves, structure = boundary.flatten("map", xs)
        length, xs = common_length("map", leaves), structure.unflatten(leaves)
        if size is None or not length:
            return each(f, xs)

        def in_batches(start: int, stop: int, size: int) -> PyTree:
            count = (stop - start) // size
            batches = tree.map(lambda x: span(x, 0, start, stop).reshape(count, size, *x.shape[1:]), xs)
            ys = each(vmap(f), batches) if count > 1 or executor is not None else vmap(vmap(f))(batches)
            return tree.map(lambda y: y.reshape(stop - start, *y.shape[2:]), ys)

        size = min(size or length, length)
        left = length % size
        ys = in_batches(0, length - left, size)
        return (
            tree.map(lambda *parts: xp.concat(parts), ys, in_batches(length - left, length, left))
            if left
            else ys
        )


def _in_turn(f: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def _on_cluster(cluster: Cluster, f: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    leaves, inputs = tree.flatten(xs)
    outputs: Any = None

    def flat(*rows: Tensor) -> list[Tensor]:
        nonlocal outputs
        ys, outputs = boundary.flatten("map", f(inputs.unflatten(rows)))
        return ys

    program, captured = stage_function(flat, [x.spec.with_shape(x.shape[1:]) for x in leaves])
    count, program = len(program.outputs), bodies.with_an_output(program)
    whole = [(None,) * x.ndim for x in captured]
    by_row = [
        (0, *(None,) * row.ndim) for row in (*program.input_specs[len(captured) :], *program.output_specs)
    ]
    slicing = Slicing((len(leaves[0]),), (*whole, *by_row[: len(leaves)]), tuple(by_row[len(leaves) :]))
    with following(captured):
        ys = sum_slices(*captured, *leaves, program=program, slicing=slicing, cluster=cluster)
        return boundary.unflatten(outputs, ys[:count])


def associative_scan(
    fn: Callable[[PyTree, PyTree], PyTree], elems: PyTree, reverse: bool = False, axis: int = 0
) -> PyTree:
    """The running combinations `a, fn(a, b), fn(fn(a, b), c), ...` along an axis of the pytree `elems`.

    `fn` must be associative, and work on many pairs along that axis at once. It is called about
    `2 log2(n)` times, on `2 n` pairs in all. With `reverse`, the combinations run from the end.
    """
    name = "associative_scan"
    with following(tree.leaves(elems)):
        leaves, structure = boundary.flatten(name, elems)
        axes = [as_axis(name, axis, x.ndim) for x in leaves]
        if len({x.shape[along] for x, along in zip(leaves, axes)}) != 1:
            shapes = [x.shape for x in leaves]
            raise ShapeError(f"{name}: the leaves of elems need one size along axis {axis}; got {shapes}")

        def part(xs: Sequence[Tensor], start: int, stop: int, step: int = 1) -> list[Tensor]:
            return [span(x, along, start, stop, step) for x, along in zip(xs, axes)]

        def combined(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
            result = fn(structure.unflatten(left), structure.unflatten(right))
            return boundary.matching(f"{name}: the result of fn", structure, result, [x.spec for x in right])

        def running(xs: Sequence[Tensor], length: int) -> Sequence[Tensor]:
            """Neighbours are combined, which gives the odd places by recursion, and those give the even."""
            if length < 2:
                return xs
            half = length // 2
            odd = running(combined(part(xs, 0, 2 * half, 2), part(xs, 1, length, 2)), half)
            even = part(xs, 0, 1)
            if length > 2:
                later = combined(part(odd, 0, (length - 1) // 2), part(xs, 2, length, 2))
                even = [xp.concat(pair, axis=along) for *pair, along in zip(even, later, axes)]
            return [_interleaved(*triple) for triple in zip(even, odd, axes)]

        def ordered(xs: Sequence[Tensor]) -> Sequence[Tensor]:
            return [xp.flip(x, along) for x, along in zip(xs, axes)] if reverse else xs

        return boundary.unflatten(structure, ordered(running(ordered(leaves), leaves[0].shape[axes[0]])))


def _interleaved(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    count = odd.shape[axis]
    pairs = xp.stack([span(even, axis, 0, count), odd], axis=axis + 1)
    paired = views.reshaped(pairs, resized(odd.shape, axis, 2 * count))
    return (
        paired
        if even.shape[axis] == count
        else xp.concat([paired, span(even, axis, count, count + 1)], axis=axis)
    )
