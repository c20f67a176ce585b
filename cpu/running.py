"""Native code for running sums, products and extremes, and for linear recurrences."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pullback.core.dtypes import DType, float32, is_complex, real_of
from pullback.core.spec import Shape, Spec
from pullback.cpu import functions
from pullback.cpu.assembler import Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.numbers import elements, is_zero, times
from pullback.cpu.segment import decomposed
from pullback.cpu.threads import thread_count
from pullback.cpu.walks import share
from pullback.ops import scalar
from pullback.ops.cumulative import widened
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import ordered_product
from pullback.ops.running import by_pairs

_SIDE_BY_SIDE = 4  # lines, since each step of one waits about that many cycles for the step before
_GROUP = 4  # factors in single precision, whose product is always in range in double
_STRIP = 1024  # neighbouring lines, whose totals stay in the first-level cache


def _recur(total: Value, factor: Value, term: Value, *, lanes: bool) -> Value:
    if lanes:
        return ((total == 0) | (factor == 0)).select(term, factor * total + term)
    return (is_zero(total) | is_zero(factor)).select(term, times(factor, total) + term)


class _Variant(NamedTuple):
    """What a kernel's code depends on."""

    dtype: DType
    kind: str  # "sum", "product", "maximum", "minimum" or "recurrence"
    width: int  # the lines that advance together
    keeps: bool  # every total, and not just the last
    groups: bool  # neighbouring factors, before they join the total

    def advance(self, total: Value, *terms: Value) -> Value:
        real = not is_complex(self.dtype)
        steps: dict[str, Callable[..., Value]] = {
            "sum": operator.add,
            "product": operator.mul if real else times,
            "maximum": functions.maximum,
            "minimum": functions.minimum,
            "recurrence": partial(_recur, lanes=real),
        }
        return steps[self.kind](total, *terms)


def _arrays(given: Pointer, variant: _Variant) -> tuple[Sequence[Pointer], Pointer]:
    *operands, out = (
        elements(given[8 + i], variant.dtype) for i in range(2 + (variant.kind == "recurrence"))
    )
    return operands, out


def _write_lines(b: Builder, given: Pointer, task: Value, thread: Value, variant: _Variant) -> None:
    """Lines that lie apart, with their totals in registers. Past the last line, they repeat it."""
    lines, per_task, size, after, first, step = (given[i] for i in range(6))
    (operands, out), wide = _arrays(given, variant), real_of(widened(variant.dtype))
    with b.loop(*share(task, per_task, lines), variant.width, once=True) as leading:
        numbers = [(leading + k).intrinsic("smin", lines - 1) for k in range(variant.width)]
        starts = [(line // after * size + first) * after + line % after for line in numbers]
        totals = [b.variable(operands[-1][start].astype(wide)) for start in starts]
        for start in starts if variant.keeps else ():
            out[start] = operands[-1][start]
        rest = size - (size - 1) % _GROUP if variant.groups else 1
        if variant.groups:
            with b.loop(1, rest, _GROUP) as j:
                for start, total in zip(starts, totals):
                    total.value *= (operands[0] + (start + j)).load(_GROUP).astype(wide).fold(operator.mul)
        with b.loop(rest, size) as j:
            for start, total in zip(starts, totals):
                place = start + j * (step * after)
                total.value = variant.advance(total.value, *(x[place].astype(wide) for x in operands))
                if variant.keeps:
                    out[place] = total.value.astype(out.dtype)
        for line, total in () if variant.keeps else zip(numbers, totals):
            out[line] = total.value.astype(out.dtype)


def _write_strips(b: Builder, given: Pointer, task: Value, thread: Value, variant: _Variant) -> None:
    """Neighbouring lines, in the lanes of vectors. A strip's last vector goes back over some."""
    count, per_task, size, after, first, step, scratch, per_thread = (given[i] for i in range(8))
    (operands, out), lanes, strips = _arrays(given, variant), variant.width, (after + (_STRIP - 1)) // _STRIP
    totals = elements(scratch + thread * per_thread, widened(variant.dtype))
    parts = lanes * totals.lanes
    with b.loop(*share(task, per_task, count), once=True) as number:
        plane, (start, stop) = number // strips, share(number % strips, b.value(_STRIP), after)
        start = start.intrinsic("smin", after - lanes)
        with b.loop(0, size, once=True) as j, b.loop(start, stop, lanes, once=True) as k:
            column, cell = k.intrinsic("smin", stop - lanes), totals + (k - start)
            place = (plane * size + first + j * step) * after + column
            terms = [(x + place).load(parts).astype(totals.dtype) for x in operands]
            cell.store(total := (j == 0).select(terms[-1], variant.advance(cell.load(parts), *terms)))
            if variant.keeps:
                (out + place).store(total.astype(out.dtype))
            else:
                with b.when(j == size - 1):
                    (out + (plane * after + column)).store(total.astype(out.dtype))


def _running(kind: str, *operands: Spec, axis: int, reverse: bool, keeps: bool = True) -> Routine:
    x = operands[-1]
    size, after, wide = x.shape[axis], math.prod(x.shape[axis + 1 :]), widened(x.dtype)
    lines, lanes = x.size // size, 1 if is_complex(wide) else vector_lanes(wide)
    if after >= max(lanes, 2 * _SIDE_BY_SIDE):
        write, width, count, unit = _write_strips, lanes, lines // after * -(-after // _STRIP), 1
    else:
        width = unit = _SIDE_BY_SIDE if lines > 1 else 1
        write, count = _write_lines, lines
    per_task = -(-count // unit // task_count(2 * x.size)) * unit
    per_thread = aligned((_STRIP + lanes) * wide.itemsize) * (write is _write_strips)
    sizes = count, per_task, size, after, *((size - 1, -1) if reverse else (0, 1))

    def emit(code: Assembler, *addresses: Address) -> None:
        *arrays, scratch = addresses
        variant = _Variant(
            x.dtype, kind, width, keeps, groups=not keeps and after == 1 and x.dtype is float32
        )
        code.launch(write, (variant,), -(-count // per_task), *sizes, scratch, per_thread, *arrays)

    label = f"kernel {'cumulative ' * (keeps and kind != 'recurrence')}{kind}"
    return Routine(label, emit, per_thread * thread_count())


cumulative_sum, cumulative_prod, recurrence = (
    partial(_running, kind) for kind in ("sum", "product", "recurrence")
)


def extreme(x: Spec, *, axis: int, reverse: bool, by: Elementwise) -> Routine | None:
    if by is scalar.logaddexp:
        return decomposed(by_pairs, x, axis=axis, reverse=reverse, by=by)
    return _running("maximum" if by is scalar.maximum else "minimum", x, axis=axis, reverse=reverse)


def product(x: Spec, *, axes: Shape, keepdims: bool) -> Routine | None:
    """In order, so that it overflows only if a running product does."""
    size = math.prod(x.shape[axis] for axis in axes)
    if size <= 1 or axes != tuple(range(axes[0], axes[-1] + 1)):
        return decomposed(ordered_product, x, axes=axes, keepdims=keepdims)
    merged = x.with_shape((math.prod(x.shape[: axes[0]]), size, math.prod(x.shape[axes[-1] + 1 :])))
    return _running("product", merged, axis=1, reverse=False, keeps=False)
