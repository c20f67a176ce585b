"""Choosing the values of a spectrum that a truncation keeps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import is_staging
from pullback.linalg.algebra import column, indices, largest, row
from pullback.linalg.arguments import as_int, as_tolerance
from pullback.linalg.ties import resolution


class Cut(NamedTuple):
    """Keep the values of largest magnitude: at most `rank`, above the tolerances, and whole multiplets."""

    rank: int
    rtol: float | None = None
    atol: float | None = None
    multiplet_rtol: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        size: int,
        rank: int | None,
        rtol: float | None,
        atol: float | None,
        multiplet_rtol: float | None,
    ) -> Cut:
        """The cut that the arguments of the function `name` ask for, in a spectrum of `size` values."""
        given = {"rtol": rtol, "atol": atol, "multiplet_rtol": multiplet_rtol}
        return cls(
            size if rank is None else min(size, as_int(name, "rank", rank, 0)),
            *(None if value is None else as_tolerance(name, key, value) for key, value in given.items()),
        )

    @property
    def is_fixed(self) -> bool:
        """Whether the number of values kept is `rank`, whatever they are."""
        return self[1:] == (None, None, None)

    def kept(self, sizes: Tensor) -> Tensor:
        """Which of the descending magnitudes `sizes` stay."""
        sizes = sizes.detach()
        position, top = indices(sizes, sizes.shape[-1]), largest(sizes)
        kept = pb.broadcast_to(position < self.rank, sizes.shape)
        if self.rtol is not None or self.atol is not None:
            kept = kept & ~(sizes <= pb.maximum((self.rtol or 0.0) * top, self.atol or 0.0))
        if self.multiplet_rtol is None or not sizes.size:
            return kept
        following = pb.concat([sizes[..., 1:], sizes[..., -1:]], axis=-1)
        apart = sizes - following > pb.maximum(self.multiplet_rtol * sizes, resolution(sizes) * top)
        ends = kept & (apart | (position == sizes.shape[-1] - 1))
        return position <= pb.max(pb.where(ends, position, -1), axis=-1, keepdims=True)

    def apply(self, values: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
        """What cuts the last axis of `values` or their vectors; the discarded weight; and the count kept."""
        kept = self.kept(abs(values))
        count = pb.sum(kept, axis=-1)
        width = self._width(count)

        def trim(x: Tensor) -> Tensor:
            mask = kept if x.ndim == kept.ndim else row(kept)
            return x[..., :width] if self.is_fixed else pb.where(mask[..., :width], x[..., :width], 0)

        return trim, pb.sum(pb.where(kept, 0, pb.square(values)), axis=-1), count

    def _width(self, count: Tensor) -> int:
        """How many values to return: the largest `count` if that can be known now, and otherwise `rank`."""
        if self.is_fixed or is_staging() or not count.size:
            return self.rank
        try:
            return int(pb.max(count))
        except pb.TracerError:  # under vmap
            return self.rank


def touching(kept: Tensor) -> Tensor:
    """The pairs of values of which at least one is `kept`."""
    return row(kept) | column(kept)
