"""`scan`: a loop of known length, staged once however long it is."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import pullback.tree as tree
from pullback.arrays.axes import as_shape
from pullback.core.devices import following
from pullback.core.program import Program
from pullback.core.pytrees import PyTree
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, ShapeError
from pullback.ops import views
from pullback.ops.assemble import concatenate, span
from pullback.ops.call import checkpoint_op
from pullback.ops.higher_order import closed_program, without_calls
from pullback.transforms import bodies, boundary
from pullback.transforms.invariants import hoisted
from pullback.transforms.masks import cut, merge, partition
from pullback.transforms.scan_rules import loop, row_spec

_LEAST_RADIX = 4  # more levels of shorter scans would keep no fewer carries, and take longer


def _radix(length: int, checkpoints: int) -> int:
    """The length of the fewest levels of nested scans that keep about this many carries, or twice as many."""
    for levels in itertools.count(1):
        radix = bodies.integer_root(length, levels)
        if levels * radix <= 2 * checkpoints or radix <= _LEAST_RADIX:
            break
    return max(radix, 2)


def _checkpointed(
    body: Program,
    fixed: Sequence[Tensor],
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    *,
    length: int,
    reverse: bool,
    radix: int,
) -> Sequence[Tensor]:
    """As `loop`, in at most `radix` segments. Reverse mode keeps their first carries, and runs each again."""
    size = 1
    while size * radix < length:
        size *= radix
    count, left = divmod(length, size)
    nested = functools.partial(_checkpointed, body, reverse=reverse, radix=radix)

    def segments(carry: Sequence[Tensor]) -> Sequence[Tensor]:
        rows, segment = xs, body
        if size > 1:
            rows = [views.reshaped(span(x, 0, 0, count * size), (count, size, *x.shape[1:])) for x in xs]
            specs = [*(x.spec for x in (*fixed, *carry)), *map(row_spec, rows)]
            segment = closed_program(
                lambda *values: nested(*cut(values, len(fixed), len(init)), length=size), specs
            )
        step = closed_program(functools.partial(checkpoint_op, program=segment), segment.input_specs)
        carry, ys = cut(loop(step, fixed, carry, rows, length=count, reverse=reverse), len(init))
        shapes = [(count * size, *row.shape) for row in body.output_specs[len(init) :]]
        return [*carry, *map(views.reshaped, ys, shapes)]

    def remainder(carry: Sequence[Tensor]) -> Sequence[Tensor]:
        return nested(fixed, carry, [span(x, 0, length - left, length) for x in xs], length=left)

    if not left:
        return segments(init)
    if reverse:
        carry, tail = cut(remainder(init), len(init))
        carry, head = cut(segments(carry), len(init))
    else:
        carry, head = cut(segments(init), len(init))
        carry, tail = cut(remainder(carry), len(init))
    return [*carry, *(concatenate(*parts, axis=0) for parts in zip(head, tail))]


def common_length(name: str, leaves: Sequence[Tensor], length: int | None = None) -> int:
    """The size of the leaves' first axes."""
    lengths = {x.shape[0] if x.ndim else -1 for x in leaves}
    lengths |= set() if length is None else set(as_shape(f"{name}: length", (length,)))
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(
            f"{name}: the leaves of xs need first axes of one size, which is length if that is given; got "
            f"shapes {[x.shape for x in leaves]} and length={length}"
        )
    return lengths.pop()


def scan(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoints: int | None = None,
) -> tuple[PyTree, PyTree]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Gives `(carry, ys)`.

    Each may be a pytree. `length` is needed if `xs` is None. With `reverse`, the steps run from the last
    to the first. With `checkpoints`, reverse mode keeps about that many carries, and computes the rest
    again. `unroll` is accepted as in JAX and has no effect.
    """
    kept = None if checkpoints is None else bodies.as_count("scan: checkpoints", checkpoints, least=1)
    with following(tree.leaves((init, xs))):
        leaves, inputs = boundary.flatten("scan", xs)
        length = common_length("scan", leaves, length)
        outputs: Any = None

        def step(carry: PyTree, *row: Tensor) -> tuple[PyTree, list[Tensor]]:
            nonlocal outputs
            result = f(carry, inputs.unflatten(row))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise DTypeError("scan: f must return a pair (carry, y); y may be None")
            ys, outputs = boundary.flatten("scan", result[1])
            return result[0], ys

        (body, captured), initial = bodies.stage_step("scan", step, init, [*map(row_spec, leaves)])
        body, start = without_calls(body), initial.leaves
        # A carry that is passed on as it is becomes a constant.
        consts, carry, rows = cut(body.inputs, len(captured), len(start))
        moves = [var is not atom for var, atom in zip(carry, body.outputs)]
        (moving, staying), (first, constant) = partition(carry, moves), partition(start, moves)
        ends, ys = cut(body.outputs, len(start))
        body = bodies.rewired(
            body, [*consts, *staying, *moving, *rows], [*partition(ends, moves).marked, *ys]
        )
        fixed = [*captured, *constant]
        with following(captured):
            if kept is None or not length or not body.outputs:
                results = loop(body, fixed, first, leaves, length=length, reverse=bool(reverse))
            else:
                prelude, body = hoisted(body, len(fixed))
                results = _checkpointed(
                    body,
                    prelude.evaluate(*fixed),
                    first,
                    leaves,
                    length=length,
                    reverse=bool(reverse),
                    radix=_radix(length, kept),
                )
            last, stacks = cut(results, len(first))
            return initial.holding(merge(last, moves, constant)), boundary.unflatten(outputs, stacks)
