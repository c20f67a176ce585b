"""The two ops behind every convolution. Neither stores a window, and each is the other's transpose.

With `i = p * stride + k * dilation - low` along each spatial axis, and no term where that is beyond the
ends of `x`:

    slide:   y[b, g, o, p] = sum over c and k of x[b, g, c, i] * w[g, o, c, k]
    overlap: w[g, o, c, k] = sum over b and p of x[b, g, c, i] * y[b, g, o, p]

The axes are the batch, the groups, the input and output channels, the positions and the taps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind, Primitive, Spec, batch_all, lazy
from pullback.nn.family import family

Shape = tuple[int, ...]
DTYPES = (pb.float32, pb.float64, pb.int64)
_LOPSIDED = 8  # each op is vectorised along the positions, so with this many more taps the two swap roles


class Axis(NamedTuple):
    """How the taps move along one spatial axis of `size` elements."""

    size: int
    taps: int
    positions: int
    stride: int = 1
    dilation: int = 1
    low: int = 0  # zeros before the first element; a negative number skips elements

    def swapped(self) -> Axis:
        """The same sum, with the taps as the positions."""
        return Axis(self.size, self.positions, self.taps, self.dilation, self.stride, self.low)

    def reach(self, positions: int) -> int:
        """How many elements lie under that many positions."""
        return (positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def period(self) -> int:
        """How far apart the taps are that meet one element."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def high(self) -> int:
        """The zeros after the last element."""
        return self.reach(self.positions) - self.low - self.size

    @property
    def is_lopsided(self) -> bool:
        return self.taps > _LOPSIDED * self.positions > 0

    @property
    def is_plain(self) -> bool:
        """Whether each position reads its own element and no other."""
        return self.taps == self.stride == 1 and self.low == self.high == 0


Axes = tuple[Axis, ...]


class Role(NamedTuple):
    """The batch, which `x` shares with `y`, or the input channels, which it shares with `w`."""

    size: int
    in_x: int  # its stride there
    in_other: int  # and in that other tensor
    per_output: int  # the stride of an output channel in the other tensor


class Mending(NamedTuple):
    """Either op, as a sum over `summed` and the taps of `axes`, for each of `kept` and the positions.

    The fast kernels multiply by zero where a tap overhangs, which gives NaN if the factor is not finite. So
    if an output channel's part of `w` is not finite, each NaN of its result is summed again, term by term.
    """

    kept: Role
    summed: Role
    axes: Axes


class Geometry(NamedTuple):
    """All the sizes of one of the ops."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    axes: Axes

    @classmethod
    def of(cls, x: Spec, outputs: int, axes: Axes) -> Geometry:
        """Kernels run along the last axis, so plain neighbours are merged, and plain ones of size 1 go."""
        merged: list[Axis] = []
        for axis in axes:
            if merged and axis.is_plain and (axis.size == 1 or merged[-1].is_plain):
                last = merged[-1]
                merged[-1] = last._replace(size=last.size * axis.size, positions=last.positions * axis.size)
            else:
                merged.append(axis)
        return cls(x.shape[0], x.shape[1], x.shape[2], outputs, tuple(merged))

    @property
    def elements(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def positions(self) -> int:
        return math.prod(axis.positions for axis in self.axes)

    @property
    def weights(self) -> int:
        return self.groups * self.outputs * self.inputs * self.taps

    @property
    def work(self) -> int:
        """In multiply-adds."""
        return self.batch * self.positions * self.weights

    def mending(self, sliding: bool) -> Mending | None:
        """For `slide`, or else for `overlap`. None if nothing overhangs."""
        if not any(axis.low > 0 or axis.high > 0 for axis in self.axes):
            return None
        images = Role(
            self.batch,
            self.groups * self.inputs * self.elements,
            self.groups * self.outputs * self.positions,
            self.positions,
        )
        channels = Role(self.inputs, self.elements, self.taps, self.inputs * self.taps)
        if sliding:
            return Mending(images, channels, self.axes)
        return Mending(channels, images, tuple(axis.swapped() for axis in self.axes))


slide_op = family.add(Primitive("nn.slide", dtypes=DTYPES))  # (x, w, axes)
overlap_op = family.add(Primitive("nn.overlap", dtypes=DTYPES))  # (x, y, axes)


@slide_op.def_infer
def _slide_spec(x: Spec, w: Spec, *, axes: Axes) -> Spec:
    return x.with_shape((*x.shape[:2], w.shape[1], *(axis.positions for axis in axes)))


@overlap_op.def_infer
def _overlap_spec(x: Spec, y: Spec, *, axes: Axes) -> Spec:
    return x.with_shape((*y.shape[1:3], x.shape[2], *(axis.taps for axis in axes)))


def _leading(x: Tensor, *order: int) -> Tensor:
    return x.transpose((*order, *range(len(order), x.ndim)))


def _zeros(like: Tensor, spec: Spec) -> Tensor:
    return pb.zeros_like(like, shape=spec.shape)


def slide(x: Tensor, w: Tensor, axes: Axes) -> Tensor:
    if not (x.size and w.size):
        return _zeros(x, _slide_spec(x.spec, w.spec, axes=axes))
    if axes[-1].is_lopsided:
        swapped = tuple(axis.swapped() for axis in axes)
        return _leading(overlap_op(_leading(x, 2, 1, 0), _leading(w, 2, 0, 1), axes=swapped), 2, 0, 1)
    return slide_op(x, w, axes=axes)


def overlap(x: Tensor, y: Tensor, axes: Axes) -> Tensor:
    if not (x.size and y.size):
        return _zeros(x, _overlap_spec(x.spec, y.spec, axes=axes))
    if axes[-1].is_lopsided:
        swapped = tuple(axis.swapped() for axis in axes)
        return _leading(slide_op(_leading(x, 2, 1, 0), _leading(y, 1, 2, 0), axes=swapped), 1, 2, 0)
    return overlap_op(x, y, axes=axes)


def _split(x: Tensor, axis: int, *sizes: int) -> Tensor:
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _merged(x: Tensor, axis: int) -> Tensor:
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _lengthened(x: Tensor, axis: int, zeros: int) -> Tensor:
    return pb.pad(x, [(0, zeros * (i == axis)) for i in range(x.ndim)]) if zeros else x


class _Phases(NamedTuple):
    """Along one axis, the elements `q * stride + e`, for each `e` of `elements`.

    Each meets only every `period`-th tap, from its own one of `taps`, so it is a `slide` with no stride.
    These phases all have the same one, `back`, and so can share it as further channels.
    """

    elements: slice
    taps: slice
    back: Axis


def _phases(axis: Axis) -> list[_Phases]:
    size, taps, positions, stride, dilation, low = axis

    firsts = {(tap * dilation - low) % stride: tap for tap in range(min(axis.period, taps))}  # by element
    gap = dilation * axis.period // stride

    def kind(element: int) -> tuple[Axis, int]:
        first = firsts[element]
        shift, count = (element + low - first * dilation) // stride, len(range(first, taps, axis.period))
        return Axis(positions, count, -(-size // stride), 1, gap, (count - 1) * gap - shift), first - element

    found: list[_Phases] = []
    for element in sorted(firsts):
        start = element
        if found and found[-1].elements.stop == element and kind(element - 1) == kind(element):
            start = found.pop().elements.start
        found.append(
            _Phases(slice(start, element + 1), slice(firsts[start], firsts[element] + 1), kind(element)[0])
        )
    return found


# (x, y, w, axes, phases): `x`, whose axes are a step and a phase for each of `axes`, with `slide(y, w)` at
# those ranges of phases, which are the last digits of its channels. CUDA writes there without a copy.
interleave_op = family.add(Primitive("nn.interleave", dtypes=(pb.float32, pb.float64)))  # of derivatives
interleave_op.def_infer(lambda x, y, w, *, axes, phases: x)


@interleave_op.def_decomposition
def interleaved(x: Tensor, y: Tensor, w: Tensor, *, axes: Axes, phases: tuple[Shape, ...]) -> Tensor:
    widths, rank = [stop - start for start, stop in phases], len(axes)
    part = slide(y, w, axes).reshape((*x.shape[:3], *widths, *x.shape[3::2]))
    part = pb.moveaxis(part, range(3, 3 + rank), range(4, 4 + 2 * rank, 2))
    places = (..., *(s for ends in phases for s in (slice(None), slice(*ends))))
    return part if part.shape == x.shape else x.at[places].set(part)


def spread(y: Tensor, w: Tensor, axes: Axes) -> Tensor:
    """The transpose of `slide` in `x`: slides over `y` with the taps reversed, interleaved."""
    front, rank = (*y.shape[:2], w.shape[2]), len(axes)
    for i, axis in reversed(list(enumerate(axes, 3))):  # each axis becomes a step and a phase
        w = _split(_lengthened(w, i, -axis.taps % axis.period), i, -(-axis.taps // axis.period), axis.period)
    steps = [-(-axis.size // axis.stride) for axis in axes]
    x = pb.zeros_like(y, shape=(*front, *(n for q, axis in zip(steps, axes) for n in (q, axis.stride))))
    step_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    for group in itertools.product(*map(_phases, axes)):
        chosen = w[(..., *(s for each in group for s in (slice(each.back.taps - 1, None, -1), each.taps)))]
        widths, counts = [chosen.shape[i] for i in phase_axes], [chosen.shape[i] for i in step_axes]
        chosen = chosen.transpose((0, 2, *phase_axes, 1, *step_axes))
        chosen = chosen.reshape((front[1], front[2] * math.prod(widths), y.shape[2], *counts))
        phases = tuple((each.elements.start, each.elements.stop) for each in group)
        place = interleave_op if y.size and w.size and math.prod(x.shape[4::2]) > 1 else interleaved
        x = place(x, y, chosen, axes=tuple(each.back for each in group), phases=phases)
    x = x.reshape((*front, *(q * axis.stride for q, axis in zip(steps, axes))))
    return x[(..., *(slice(axis.size) for axis in axes))]


slide_op.def_transpose(0)(lambda ct, x, w, *, axes: spread(ct, w, axes))
slide_op.def_transpose(1)(lambda ct, x, w, *, axes: overlap(x, ct, axes))
overlap_op.def_transpose(0)(lambda ct, x, y, *, axes: spread(y, ct, axes))
overlap_op.def_transpose(1)(lambda ct, x, y, *, axes: slide(x, ct, axes))


def _batching(op: Primitive, places: dict[tuple[bool, ...], tuple[int, int, int]]) -> Callable[..., Tensor]:
    """The mapped axis joins one that the op has: `places` gives it in each operand, and in the result."""

    def rule(batched: Sequence[bool], *operands: Tensor, axes: Axes) -> Tensor:
        *inputs, output = places[tuple(batched)]
        count = len(operands[batched.index(True)])
        if not count:
            spec = op.infer(
                [x.spec.with_shape(x.shape[1:]) for x in batch_all(batched, operands)], {"axes": axes}
            )
            return _zeros(operands[0], spec[0].with_shape((0, *spec[0].shape)))
        joined = (
            _merged(pb.moveaxis(x, 0, at), at) if b else x for x, b, at in zip(operands, batched, inputs)
        )
        result = op(*joined, axes=axes)
        return pb.moveaxis(_split(result, output, count, result.shape[output] // count), output, 0)

    return rule


slide_op.def_batch(
    _batching(slide_op, {(True, False): (0, 0, 0), (False, True): (0, 1, 2), (True, True): (1, 0, 1)})
)
overlap_op.def_batch(
    _batching(overlap_op, {(True, False): (2, 0, 2), (False, True): (0, 2, 1), (True, True): (1, 1, 0)})
)

family.decompose(interleave_op, BackendKind.CUDA, lazy("pullback.nn.correlation_cuda:interleave_by_copy"))
family.implement(interleave_op, BackendKind.CUDA, lazy("pullback.nn.correlation_cuda:plan_interleave"))
for _op, _name in (slide_op, "slide"), (overlap_op, "overlap"):
    family.implement(_op, BackendKind.CPU, lazy(f"pullback.nn.correlation_plans:plan_{_name}"))
    family.native(_op, lazy(f"pullback.nn.correlation_cpu:{_name}_routine"))
    family.implement(_op, BackendKind.CUDA, lazy(f"pullback.nn.correlation_cuda:plan_{_name}"))
