"""`x[index]`."""

from __future__ import annotations

from typing import Any

from pullback.core.tensor import Tensor
from pullback.errors import IndexingError
from pullback.ops import views


def getitem(x: Tensor, index: Any) -> Tensor:
    parts = list(index) if isinstance(index, tuple) else [index]
    fill = [slice(None)] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = fill
    ranges, shape, sizes = [], [], iter(x.shape)
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        try:
            picked = range(next(sizes))[part]
        except (IndexError, StopIteration):
            raise IndexingError(f"index {index} is out of range for {x.spec}") from None
        ranges.append(picked if isinstance(picked, range) else range(picked, picked + 1))
        shape += [len(picked)] if isinstance(picked, range) else []
    if [range(size) for size in x.shape] != ranges:
        starts, steps = tuple(r.start for r in ranges), tuple(r.step for r in ranges)
        x = views.slice_(x, starts=starts, steps=steps, shape=tuple(map(len, ranges)))
    return views.reshaped(x, shape)
