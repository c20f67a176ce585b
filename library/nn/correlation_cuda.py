"""`slide` and `overlap` on CUDA: the choice of a kernel of correlation.cu, compiled for each shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import DType, Spec, is_float
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.nn.correlation import Axes, Axis, Geometry, interleaved

_KERNELS = cuda_source(__file__, "correlation.cu")
_THREADS = 128
_FEW_OUTPUTS = 8  # with fewer, most of a tile would be empty
_FULL_DEVICE = 512  # blocks that run at once on a large GPU
_LEAST_STEPS = 8  # of a part of a sum, to repay the writing of its tile
_FEW_PARTS = 3  # a sum that would be split into no more has a block for each multiprocessor already
_STAGE_BYTES = 22 * 1024  # two stages must fit the 48 KiB of static shared memory
# Partial sums may take a sixteenth of the operands' memory, or a MiB. But each turn at a slot takes time, and
# with weights that are larger than that, too much.
_SPARE_SHARE, _SPARE_ELEMENTS, _MOST_TURNS = 16, 1 << 18, 8
_LONGEST_RUN = 256  # strips that a thread adds in a row, so that float32 stays accurate


def _ceil_div(size: int, part: int) -> int:
    return -(-size // part)


class _Places(NamedTuple):
    """Where results go among `size` elements: the base and the stride of each digit of a row or a channel."""

    size: int = 0
    origin: int = 0
    row: Sequence[tuple[int, int]] = ()
    channel: Sequence[tuple[int, int]] = ()

    @classmethod
    def within(cls, x: Spec, phases: Sequence[tuple[int, int]]) -> _Places:
        strides = [math.prod(x.shape[i + 1 :]) for i in range(x.ndim)]
        rows = [(x.shape[i], strides[i]) for i in (0, *range(3, x.ndim, 2))]
        within = [(stop - start, stride) for (start, stop), stride in zip(phases, strides[4::2])]
        origin = sum(start * stride for (start, _), stride in zip(phases, strides[4::2]))
        return cls(x.size, origin, rows, [(x.shape[1] * x.shape[2], strides[2]), *within])

    def definitions(self) -> Iterator[str]:
        yield f"constexpr bool INTERLEAVED = {str(self.size > 0).lower()};"
        for name, digits, origin in ("row", self.row, self.origin), ("channel", self.channel, 0):
            steps = "".join(
                f"sum += i % {base} * {stride}, i /= {base}; " for base, stride in reversed(digits)
            )
            yield f"Index {name}_offset(Unsigned i) {{ Index sum = {origin}; {steps}return sum; }}"


_DENSE = _Places()


def _source(shape: Geometry, dtype: DType, parts: int, places: _Places) -> str:
    """The kernels, after the constants that they need."""
    padded = math.prod(max(axis.size, axis.reach(axis.positions)) + abs(axis.low) for axis in shape.axes)
    images = shape.batch * shape.groups
    sizes = (
        images * shape.inputs * padded,
        parts * images * shape.outputs * shape.positions,
        parts * shape.weights,
        places.size,
    )
    index = "int" if max(sizes) < 2**30 else "long long"  # an unused place may lie well past the end
    lines = [
        f"using T = {ctype(dtype)}; using Index = {index}; using Unsigned = unsigned {index};",
        f"constexpr int RANK = {len(shape.axes)}, BLOCKS = {16 // dtype.itemsize};",
        "constexpr Index BATCH = {}, GROUPS = {}, INPUTS = {}, OUTPUTS = {};".format(*shape[:4]),
    ]
    columns = dict(zip(Axis._fields, zip(*shape.axes)))
    columns["padded"] = tuple(int(axis.low > 0 or axis.high > 0) for axis in shape.axes)
    for name, values in columns.items():
        choices = "".join(f"a == {a} ? {value} : " for a, value in enumerate(values))
        lines.append(f"constexpr Index {name}(int a) {{ return {choices}1; }}")
    return "\n".join([*lines, *places.definitions(), _KERNELS])


class _Choice(NamedTuple):
    """A kernel that splits a sum of `size` results into `parts`, with `blocks` for each.

    It leaves the results of each part or, if it is given a number of `slots`, adds them into that many.
    """

    name: str
    blocks: int
    parts: int
    size: int
    slots: int | None = None

    @property
    def stored(self) -> int:
        return self.slots or self.parts

    def launches(self, shape: Geometry, dtype: DType, places: _Places = _DENSE) -> list[Launch]:
        source, warps = _source(shape, dtype, self.parts, places), max(1, min(self.stored // 8, 16))
        first = Launch(
            source, self.name, self.blocks * self.parts, _THREADS, (...,) * (4 if self.slots else 3)
        )
        adder = f"add_parts<{self.stored}, {warps}, {self.size}>"
        total = Launch(source, adder, _ceil_div(self.size, 32), (32, warps), (..., ...))
        return [first, total] if self.stored > 1 else [first]


def _parts(blocks: int, steps: int) -> int:
    """Into how many parts to split a sum of that many steps, so that the blocks fill the device."""
    return max(1, min(_FULL_DEVICE // blocks, steps // _LEAST_STEPS))


def _side(size: int, choices: tuple[int, ...]) -> int:
    """The side of a tile that covers `size` at the least cost. Loads make a tile as dear as 32 more rows."""
    return min(choices, key=lambda side: _ceil_div(size, side) * (side + 32))


class _Strips(NamedTuple):
    """The arguments of `Strips`, and how many strips and combs there are."""

    axis: int
    positions: int
    taps: int
    strips: int
    combs: int

    def __str__(self) -> str:
        return f"{self.axis}, {self.positions}, {self.taps}"


def _strips(shape: Geometry) -> _Strips:
    """Threads lie along the last axis, so a strip runs down the one before it, if that has taps to share."""
    at = max(len(shape.axes) - 2, 0)
    at = at if shape.axes[at].taps > 1 else len(shape.axes) - 1
    axis, rows = shape.axes[at], shape.batch * shape.positions
    longest = 16 if shape.outputs <= 2 else 8  # the sums must fit the registers
    taps = _ceil_div(axis.taps, _ceil_div(axis.taps, longest))
    positions = 1
    if axis.dilation == 1 and axis.stride < min(taps, 3):
        plenty = rows * shape.groups >= 4 * _FULL_DEVICE * _THREADS and shape.outputs <= 2
        positions = min(axis.positions, 8 if plenty and at < len(shape.axes) - 1 else 4)
    strips = rows // axis.positions * _ceil_div(axis.positions, positions)
    combs = shape.inputs * shape.taps // axis.taps * _ceil_div(axis.taps, taps)
    return _Strips(at, positions, taps, strips, combs)


def _for_slide(shape: Geometry, dtype: DType, may_split: bool = True) -> _Choice:
    rows, terms = shape.batch * shape.positions, shape.inputs * shape.taps
    size = rows * shape.groups * shape.outputs
    if shape.outputs < _FEW_OUTPUTS:
        cut = _strips(shape)
        return _Choice(f"slide_strips<{cut}>", _ceil_div(cut.strips * shape.groups, _THREADS), 1, size)
    columns = _side(shape.outputs, (16, 32, 64))
    whole = shape.taps * max(1, 9 // shape.taps) if shape.taps > 1 else 8  # whole channels in each step
    depth = whole if whole * (_THREADS + columns + 8) * dtype.itemsize <= _STAGE_BYTES else 8
    blocks = _ceil_div(rows, _THREADS) * _ceil_div(shape.outputs, columns) * shape.groups
    parts = _parts(blocks, _ceil_div(terms, depth)) if may_split else 1
    return _Choice(f"slide_tiles<{columns}, {depth}, {parts}>", blocks, parts, size)


def _for_overlap(shape: Geometry) -> _Choice:
    if shape.outputs < _FEW_OUTPUTS:
        cut = _strips(shape)
        blocks, steps = cut.combs * shape.groups, _ceil_div(cut.strips, _THREADS)
        parts = max(min(4 * _FULL_DEVICE // blocks, steps // 4), _ceil_div(steps, _LONGEST_RUN))
        return _Choice(f"overlap_strips<{cut}, {parts}>", blocks, parts, shape.weights)
    terms, depth = shape.inputs * shape.taps, 8
    rows, columns = _side(terms, (32, 64, 128)), _side(shape.outputs, (16, 32, 64))
    blocks = _ceil_div(terms, rows) * _ceil_div(shape.outputs, columns) * shape.groups
    parts = _parts(blocks, _ceil_div(shape.batch * shape.positions, depth))
    operands = shape.batch * shape.groups * (shape.inputs * shape.elements + shape.outputs * shape.positions)
    room = max(operands // _SPARE_SHARE, _SPARE_ELEMENTS) // shape.weights
    slots = _ceil_div(parts, min(_ceil_div(parts, room), _MOST_TURNS)) if room else parts
    return _Choice(
        f"overlap_tiles<{rows}, {columns}, {depth}, {parts}, {slots}>", blocks, parts, shape.weights, slots
    )


def _mending(shape: Geometry, dtype: DType, sliding: bool, places: _Places = _DENSE) -> list[Launch]:
    """The launch that sums again what an overhanging tap made NaN, if one can."""
    if not (is_float(dtype) and shape.mending(sliding)):
        return []
    channels = shape.groups * shape.outputs
    shares = (
        _ceil_div(_FULL_DEVICE // 4, channels) if sliding else 1
    )  # few, since nearly always they end at once
    name = f"mend<{str(sliding).lower()}, {shares}>"
    return [Launch(_source(shape, dtype, 1, places), name, channels * shares, _THREADS, (..., ..., ...))]


_SAMPLES = [
    (Geometry(batch, 2, 3, outputs, (Axis(9, 3, 9, low=1), Axis(40, 3, 19, stride=2))), dtype)
    for batch, outputs, dtype in [
        (2, 2, pb.float32),
        (2, 40, pb.float32),
        (1 << 22, 2, pb.int64),
        (1 << 22, 40, pb.float64),
    ]
]


@catalogue.entry("nn.correlation", samples=_SAMPLES)
def launches(shape: Geometry, dtype: DType) -> list[Launch]:
    """Those of both ops."""
    mending = _mending(shape, dtype, True) + _mending(shape, dtype, False)
    return (
        _for_slide(shape, dtype).launches(shape, dtype) + _for_overlap(shape).launches(shape, dtype) + mending
    )


def _step(engine: CudaEngine, shape: Geometry, dtype: DType, sliding: bool, places: _Places = _DENSE) -> Step:
    choice = _for_slide(shape, dtype, places is _DENSE) if sliding else _for_overlap(shape)
    first, *adding = map(engine.bind, choice.launches(shape, dtype, places))
    mending = [engine.bind(launch) for launch in _mending(shape, dtype, sliding, places)]
    turn_bytes = 4 * (1 + choice.blocks * choice.stored) if choice.stored < choice.parts else 0
    (_, turns), total = scratch_layout(choice.stored * choice.size * dtype.itemsize * len(adding), turn_bytes)

    def run(x: int, other: int, result: int, scratch: int) -> None:
        engine.fill(scratch + turns, 0, turn_bytes)
        first(x, other, scratch if adding else result, *[scratch + turns] * bool(choice.slots))
        for add in adding:
            add(scratch, result)
        for mend in mending:
            mend(x, other, result)

    return Step(run, choice.name, total, launches=1 + len(adding + mending), concurrent=True)


def plan_slide(engine: CudaEngine, x: Spec, w: Spec, *, axes: Axes) -> Step:
    return _step(engine, Geometry.of(x, w.shape[1], axes), x.dtype, True)


def plan_overlap(engine: CudaEngine, x: Spec, y: Spec, *, axes: Axes) -> Step:
    return _step(engine, Geometry.of(x, y.shape[2], axes), x.dtype, False)


def interleave_by_copy(x: Tensor, y: Tensor, w: Tensor, *, axes: Axes, phases: Any) -> Any:
    """For what one kernel of `slide`, with its sums whole, would do slowly."""
    is_split = _for_slide(Geometry.of(y.spec, w.shape[1], axes), x.dtype).parts > _FEW_PARTS
    return (
        interleaved(x, y, w, axes=axes, phases=phases) if is_split or axes[-1].is_lopsided else NotImplemented
    )


def plan_interleave(
    engine: CudaEngine, x: Spec, y: Spec, w: Spec, *, axes: Axes, phases: Sequence[tuple[int, int]]
) -> Step:
    slide = _step(engine, Geometry.of(y, w.shape[1], axes), x.dtype, True, _Places.within(x, phases))

    def run(x_at: int, y_at: int, w_at: int, result: int, scratch: int) -> None:
        engine.copy(result, x_at, x.nbytes)
        slide.run(y_at, w_at, result, scratch)

    return slide._replace(run=run, overwrites=0)
