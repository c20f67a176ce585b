"""Reading a NumPy index: a static slice, and then index arrays and masks into what it leaves."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from pullback.arrays.fusing import fusing
from pullback.arrays.promotion import convert, unplaced
from pullback.core import dtypes as dt
from pullback.core.devices import common_engine, resolve
from pullback.core.eager import EAGER, is_eager
from pullback.core.failure import Failure, user_line
from pullback.core.spec import Spec, broadcast_shapes
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, IndexingError, ShapeError, TracerError
from pullback.ops import scalar, views
from pullback.ops.guard import guard
from pullback.ops.reduce import reduce_max, reduce_sum
from pullback.ops.sort import true_positions

Indices = Tensor | dt.Array  # an array is known on the host, where it is checked at once


def as_indices(name: str, x: Tensor, value: Any) -> Indices:
    """Integers or a mask to index `x` with. Lists go to any device; a NumPy array counts as on the CPU."""
    if isinstance(value, np.ndarray) and value.ndim:
        common_engine(name, (x, Tensor(value, x.spec, resolve("cpu"))))
    elif isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        value = unplaced(value)
    if not isinstance(value, Tensor):
        try:
            value = np.asarray(value, dt.int64 if _is_empty_sequence(value) else None)
        except ValueError:
            raise IndexingError(
                f"{name}: a nested list of indices must not be ragged; got {value!r}"
            ) from None
    if value.dtype.kind not in "biu":
        raise IndexingError(
            f"{name}: an index must be an integer, a slice, ..., None, or an array of integers or "
            f"booleans; got {value.dtype} values"
        )
    if not isinstance(value, Tensor) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    return value  # type: ignore[no-any-return]


def _is_empty_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) and not np.size(value)


def as_tensor(indices: Indices) -> Tensor:
    """A tensor of the same values. Those of an array are copied, and go to any device."""
    if isinstance(indices, Tensor):
        return indices
    return Tensor(np.array(indices, order="C"), Spec(indices.shape, indices.dtype), None)


def known(x: Tensor, use: str) -> Tensor:
    """The plain tensor under `x`, on whose values the shape of a result depends."""
    try:
        return x.concrete(use)
    except TracerError:
        x._trace.check_open()
        raise TracerError(
            f"{user_line()}: the shape of the result of {use} depends on the values of a {x.spec}, which are "
            "not known under jit, vmap, scan, while_loop, cond or checkpoint. Keep the shape fixed, with "
            "pb.where(mask, a, b), x.at[mask].set(scalar), or the size= argument of nonzero and repeat"
        ) from None


@fusing(on_cpu=False)
def _count(mask: Tensor) -> Tensor:
    return reduce_sum(convert(mask, dt.int64), axes=(0,), keepdims=False)


def positions_of(mask: Indices, use: str) -> Indices:
    """The flat positions of the nonzero elements of `mask`. This waits for the device."""
    if not isinstance(mask, Tensor):
        return np.flatnonzero(mask)
    mask = known(mask, use)
    with setting("trace", EAGER):  # a mask that jit only captures has its values now
        mask = views.reshaped(convert(mask, dt.bool_), (mask.size,))
        count = int(_count(mask))
        return true_positions(mask, count=count)


class Check(NamedTuple):
    """Which of the `given` indices are `bad`, for a guard on what they read or write."""

    bad: Tensor
    given: Tensor
    failure: Failure

    def apply(self, values: Tensor, trailing: int = 0) -> Tensor:
        """Guard `values`, whose last `trailing` axes come after those of the indices."""
        shape = (*self.bad.shape, *(1,) * trailing) if self.bad.ndim else ()
        return guard(values, views.reshaped(self.bad, shape), self.failure, views.reshaped(self.given, shape))

    def overall(self, places: Tensor) -> Check:
        """A check that fails at `places` if any index is bad, and names one of those."""
        axes = tuple(range(self.bad.ndim))
        named = scalar.where(self.bad, self.given, views.literal(np.iinfo(np.int64).min, dt.int64))
        bad, given = (reduce_max(x, axes=axes, keepdims=False) for x in (self.bad, named))
        return Check(bad & places, views.broadcasted(given, places.shape), self.failure)


def out_of_range(name: str, axis: int, size: int) -> Failure:
    return Failure(IndexingError, f"{name}: index {{detail}} is out of range for axis {axis} of size {size}")


def _are_plain(indices: dt.Array, size: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < size)


def counted_from_front(indices: Indices, size: int, failure: Failure) -> tuple[Tensor, list[Check]]:
    """int64 indices into an axis of `size`, and the check that is still owed if they are not on the host."""
    if not isinstance(indices, Tensor):
        if not _are_plain(indices, size):
            if (bad := (indices < -size) | (indices >= size)).any():
                failure.report(int(indices[bad][0]))
            indices = indices.astype(dt.int64) % size
        return as_tensor(indices.astype(dt.int64, copy=False)), []
    if is_eager([indices]) and isinstance(indices.data, np.ndarray) and _are_plain(indices.data, size):
        return convert(indices, dt.int64), []
    if indices.size and not size:
        raise IndexingError(failure.message.replace("index {detail}", "every index"))
    given = convert(indices, dt.int64)
    wrapped = scalar.where(given < 0, given + size, given) if dt.is_signed(indices.dtype) else given
    return wrapped, [Check(convert(wrapped, dt.uint64) >= size, given, failure)]


# What an index out of range does, by JAX's names too: raise, take the nearer end, or name no element.
_MODES = {
    None: "raise",
    "raise": "raise",
    "promise_in_bounds": "raise",
    "clip": "clip",
    "drop": "skip",
    "fill": "skip",
}


def as_mode(name: str, mode: str | None) -> str:
    if mode not in _MODES:
        raise ArgumentError(f"{name}: mode must be one of {', '.join(map(repr, _MODES))}; got {mode!r}")
    return _MODES[mode]


class Pick(NamedTuple):
    """An index array, or a mask over several axes."""

    indices: Indices
    axis: int  # of the tensor
    size: int  # of the axes that it covers, together


class Selection:
    """An index into a tensor.

    `view` gives the static slice, in the shape `(*before, *picked, *after)`, where `picked` are the axes
    that `picks` cover. NumPy's result is the same with the broadcast shape of the picks for `picked`.
    """

    def __init__(self, name: str, x: Tensor, index: Any, mode: str | None = None) -> None:
        self.name, self.x, self.mode = name, x, as_mode(name, mode)
        self.picks: list[Pick] = []
        parts = [self._part(part) for part in (index if isinstance(index, tuple) else (index,))]
        if self.mode != "raise":  # only tensors may be out of range
            parts = [as_tensor(np.asarray(p)) if isinstance(p, int | np.ndarray) else p for p in parts]
        elif _are_one_position(parts):  # slicing first would copy a whole row or column to reach one element
            parts = [np.asarray(p) if type(p) is int and p.bit_length() < 64 else p for p in parts]
        spare = x.ndim - sum(map(_axes_covered, parts))
        ellipses = sum(part is ... for part in parts)
        if spare < 0 or ellipses > 1:
            raise IndexingError(
                f"{name}: {x.spec} takes at most {x.ndim} indices and one '...'; "
                f"got {x.ndim - spare} and {ellipses}"
            )
        ranges: list[range] = []
        shape: list[int] = []
        picked: list[int] = []
        advanced: list[int] = []  # among index arrays, NumPy counts an integer as one
        for number, part in enumerate(parts if ellipses else [*parts, ...]):
            axis = len(ranges)
            if part is None:
                shape.append(1)
            elif part is ...:
                ranges += map(range, x.shape[axis : axis + spare])
                shape += x.shape[axis : axis + spare]
            elif type(part) is slice:
                ranges.append(self._range(part, x.shape[axis]))
                shape.append(len(ranges[-1]))
            elif type(part) is int:
                if not -(size := x.shape[axis]) <= part < size:
                    out_of_range(name, axis, size).report(part)
                ranges.append(range(part % size, part % size + 1))
                advanced.append(number)
            else:
                sizes = x.shape[axis : axis + _axes_covered(part)]
                if dt.is_bool(part.dtype) and part.shape != sizes:
                    raise IndexingError(
                        f"{name}: a mask of shape {part.shape} does not match the sizes {sizes} of {x.spec} "
                        f"from axis {axis}"
                    )
                ranges += map(range, sizes)
                picked.append(len(shape))
                shape.append(math.prod(sizes))
                self.picks.append(Pick(part, axis, shape[-1]))
                advanced.append(number)
        self.counts = tuple(map(len, ranges))
        self.whole = ranges == list(map(range, x.shape))
        self.window = {
            "starts": tuple([r.start if r else 0 for r in ranges]),
            "steps": tuple([r.step if len(r) > 1 else 1 for r in ranges]),
        }
        self.shape, self.order = tuple(shape), list(range(len(shape)))
        if picked:
            first = picked[0] if advanced[-1] - advanced[0] < len(advanced) else 0
            rest = [axis for axis in self.order if axis not in picked]
            self.order = [*rest[:first], *picked, *rest[first:]]
            self.before = tuple(shape[axis] for axis in rest[:first])
            self.after = tuple(shape[axis] for axis in rest[first:])

    def _part(self, part: Any) -> Any:
        if part is None or part is ... or type(part) in (int, slice):
            return part
        if not isinstance(part, Tensor | np.ndarray | bool | np.bool_) and hasattr(part, "__index__"):
            return int(operator.index(part))
        return as_indices(self.name, self.x, part)

    def _range(self, part: slice, size: int) -> range:
        try:
            return range(size)[part]
        except TracerError:
            raise TracerError(
                f"{user_line()}: the bounds of a slice fix the shape of the result, so cannot be traced; "
                "use pb.dynamic_slice or pb.dynamic_update_slice, or make them static"
            ) from None
        except TypeError:
            raise DTypeError(f"{self.name}: a slice needs integers or None; got {part}") from None
        except ValueError:
            raise ArgumentError(f"{self.name}: the step of a slice cannot be 0") from None

    def view(self) -> Tensor:
        x = self.x if self.whole else views.slice_(self.x, shape=self.counts, **self.window)
        return views.transposed(views.reshaped(x, self.shape), self.order)

    def flat_index(self) -> tuple[Tensor, list[Check], bool]:
        """The picks as positions in the flattened `picked` axes; their checks; and whether all differ."""
        columns, checks, masks = [], [], 0
        for indices, axis, size in self.picks:
            if dt.is_bool(indices.dtype):
                columns.append(as_tensor(positions_of(indices, "indexing with a mask")))
                masks += 1
            else:
                column, owed = counted_from_front(indices, size, out_of_range(self.name, axis, size))
                if owed and self.mode != "raise":
                    column = scalar.minimum.lifted(scalar.maximum.lifted(column, 0), size - 1)
                columns.append(column)
                checks += owed if self.mode != "clip" else []
        try:
            broadcast_shapes(self.name, *(column.shape for column in columns))
        except ShapeError as error:
            raise IndexingError(str(error).replace("shapes", "index arrays of shapes", 1)) from None
        flat = columns[0]
        for column, pick in zip(columns[1:], self.picks[1:]):
            flat = flat * pick.size + column
        return flat, checks, masks == len(columns) or flat.size < 2

    def table(self) -> Tensor:
        """`view` with three axes: `before`, `picked` and `after`, each flattened."""
        size = math.prod(pick.size for pick in self.picks)
        return views.reshaped(self.view(), (math.prod(self.before), size, math.prod(self.after)))


def _are_one_position(parts: list[Any]) -> bool:
    """Whether integers and arrays of them, at least one of those, stand side by side, as in `x[i, 0]`."""
    arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray)]
    if not arrays or any(dt.is_bool(part.dtype) for part in arrays):
        return False
    places = [i for i, part in enumerate(parts) if isinstance(part, int | Tensor | np.ndarray)]
    return places[-1] - places[0] < len(places)


def _axes_covered(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return 1 if type(part) in (int, slice) or not dt.is_bool(part.dtype) else int(part.ndim)
