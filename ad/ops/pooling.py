"""Extremes and sums of small windows. Derivatives keep a bit for each tap, and neither `x` nor a window."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.assemble import update_slice

_MAX_TAPS = 64  # the bits of the widest integer


class Pooled(NamedTuple):
    """The windows along one axis of `size` elements. Tap `k` of window `p` is at `p * step + k - low`."""

    size: int
    taps: int
    windows: int
    step: int
    low: int

    @classmethod
    def plain(cls, size: int) -> Pooled:
        return cls(size, 1, size, 1, 0)

    @property
    def has_empty_window(self) -> bool:
        return self.low >= self.taps or (self.windows - 1) * self.step >= self.low + self.size


Axes = tuple[Pooled, ...]  # one for each axis of the tensor

# (x, axes, largest). What overhangs takes no part.
pool = core.add(Primitive("pool", dtypes=dt.ORDERED))
# (x, axes, largest): a bit for each tap that holds its window's extreme, in C order. With a NaN, all do.
pool_winners = core.add(Primitive("pool_winners", dtypes=dt.FLOAT))
# (x, winners, axes, mean): the sum of each window's winners, or their mean. Without that operand, all win.
pool_pick = core.add(Primitive("pool_pick", dtypes=dt.FLOAT))
# (y, winners, axes, mean): the adjoint, in which the winners get, or share, their window's element of `y`.
pool_share = core.add(Primitive("pool_share", dtypes=dt.FLOAT))


def tap_count(axes: Axes) -> int:
    return math.prod(axis.taps for axis in axes)


def is_small(axes: Axes) -> bool:
    """Whether these ops take such windows. Code is written out for each tap, and each element of a step."""
    fits = all(axis.size and axis.windows > 0 for axis in axes)
    return fits and 1 < tap_count(axes) <= _MAX_TAPS and math.prod(axis.step for axis in axes) <= _MAX_TAPS


def _windows(axes: Axes) -> Shape:
    return tuple(axis.windows for axis in axes)


def bits_for(axes: Axes) -> dt.DType:
    return dt.as_dtype(np.min_scalar_type((1 << tap_count(axes)) - 1))


pool.def_infer(lambda x, *, axes, largest: x.with_shape(_windows(axes)))
pool_winners.def_infer(lambda x, *, axes, largest: Spec(_windows(axes), bits_for(axes)))
pool_pick.def_infer(lambda x, *winners, axes, mean: x.with_shape(_windows(axes)))
pool_share.def_infer(lambda y, *winners, axes, mean: y.with_shape(tuple(axis.size for axis in axes)))

pool.def_jvp(
    lambda t, y, x, *, axes, largest: pool_pick(
        t[0], pool_winners(x, axes=axes, largest=largest), axes=axes, mean=True
    )
)
pool_pick.def_transpose(0)(lambda ct, x, *winners, **params: pool_share(ct, *winners, **params))
pool_share.def_transpose(0)(lambda ct, y, *winners, **params: pool_pick(ct, *winners, **params))


def _batch(op: Primitive, batched: list[bool], *operands: Tensor, axes: Axes, **params: bool) -> Tensor:
    given = views.batch_all(batched, operands)
    return op(*given, axes=(Pooled.plain(len(given[0])), *axes), **params)


for _op in pool, pool_winners, pool_pick, pool_share:
    _op.def_batch(functools.partial(_batch, _op))


def lowest(dtype: dt.DType, largest: bool) -> bool | float:
    """What loses to every element."""
    if dt.is_integer(dtype):
        return int(np.iinfo(dtype).min if largest else np.iinfo(dtype).max)
    return not largest if dt.is_bool(dtype) else -math.inf if largest else math.inf


def _padded_shape(axes: Axes) -> Shape:
    return tuple(max(a.low + a.size, (a.windows - 1) * a.step + a.taps) for a in axes)


def _inside(axes: Axes) -> dict[str, Shape]:
    """The slice of the padded shape that the elements fill."""
    return {"starts": tuple(axis.low for axis in axes), "steps": (1,) * len(axes)}


def _taps(x: Tensor, axes: Axes, fill: bool | float) -> list[Tensor]:
    """Each tap of all the windows."""
    if x.shape != _padded_shape(axes):
        x = update_slice(
            views.broadcasted(views.literal(fill, x.dtype), _padded_shape(axes)), x, **_inside(axes)
        )
    steps, taps = tuple(axis.step for axis in axes), itertools.product(*(range(axis.taps) for axis in axes))
    return [views.slice_(x, shape=_windows(axes), starts=tap, steps=steps) for tap in taps]


@pool.def_small
@pool.def_decomposition
def _extreme(x: Tensor, *, axes: Axes, largest: bool) -> Tensor:
    taps = _taps(x, axes, lowest(x.dtype, largest))
    return functools.reduce(scalar.maximum if largest else scalar.minimum, taps)


@pool_winners.def_small
@pool_winners.def_decomposition
def _winners(x: Tensor, *, axes: Axes, largest: bool) -> Tensor:
    y, dtype = pool(x, axes=axes, largest=largest), bits_for(axes)
    taps, loses = _taps(x, axes, lowest(x.dtype, largest)), operator.lt if largest else operator.gt
    bits = [
        scalar.where(~loses(tap, y) & is_real, views.literal(1 << i, dtype), views.literal(0, dtype))
        for i, (tap, is_real) in enumerate(zip(taps, _flags((), axes)))
    ]
    return functools.reduce(operator.or_, bits)


def _flags(winners: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """For each tap, where it wins."""
    if winners:
        return [winners[0] & views.literal(1 << i, winners[0].dtype) != 0 for i in range(tap_count(axes))]
    alike = tuple(Pooled.plain(1) if axis == Pooled.plain(axis.size) else axis for axis in axes)
    return _taps(views.broadcasted(views.literal(True, dt.bool_), tuple(a.size for a in alike)), alike, False)


def _over_ties(y: Tensor, flags: list[Tensor]) -> Tensor:
    count = functools.reduce(operator.add, [flag.astype(dt.uint8) for flag in flags])
    return y / scalar.maximum(count, views.literal(1, dt.uint8)).astype(y.dtype)


@pool_pick.def_small
@pool_pick.def_decomposition
def _pick(x: Tensor, *winners: Tensor, axes: Axes, mean: bool) -> Tensor:
    flags, zero = _flags(winners, axes), views.literal(0, x.dtype)
    terms = [scalar.where(flag, tap, zero) if winners else tap for flag, tap in zip(flags, _taps(x, axes, 0))]
    total: Tensor = functools.reduce(operator.add, terms)
    return _over_ties(total, flags) if mean else total


@pool_share.def_small
@pool_share.def_decomposition
def _share(y: Tensor, *winners: Tensor, axes: Axes, mean: bool) -> Tensor:
    """The elements `q * step + e` of the padded tensor, for one `e`, meet the same taps of nearby windows."""
    flags, zero = _flags(winners, axes), views.literal(0, y.dtype)
    share = _over_ties(y, flags) if mean else y
    steps, ones = tuple(axis.step for axis in axes), (1,) * len(axes)
    cells = tuple(-(-size // step) for size, step in zip(_padded_shape(axes), steps))
    phases: dict[Shape, list[Tensor]] = {}
    for flag, tap in zip(flags, itertools.product(*(range(axis.taps) for axis in axes))):
        shift, phase = zip(*map(divmod, tap, steps))
        term = scalar.where(flag, share, zero) if winners else share
        term = update_slice(views.broadcasted(zero, cells), term, starts=shift, steps=ones)
        phases.setdefault(phase, []).append(term)
    padded = views.broadcasted(zero, tuple(map(operator.mul, cells, steps)))
    for phase, terms in phases.items():
        padded = update_slice(padded, functools.reduce(operator.add, terms), starts=phase, steps=steps)
    return views.slice_(padded, shape=tuple(axis.size for axis in axes), **_inside(axes))
