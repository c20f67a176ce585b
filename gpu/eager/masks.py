"""What a mask selects, for masks of any size: one launch counts, and one moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.core.spec import spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype, cuda_source
from pullback.gpu.pool import Buffer

SOURCE = cuda_source(__file__, "masks.cu")
_WARPS, _STRETCH = 8, 512  # as in the source
_MAX_BLOCKS = 1024  # they fill a device, and each sums the counts of those before it
_WORDS = {dtype.itemsize: ctype(dtype) for dtype in (*dt.UNSIGNED, dt.complex128)}
_COUNT, _POSITIONS = "count_true", "compact<i64, true>"


@catalogue.entry("engine.masks", samples=[(_COUNT, 1), (_POSITIONS, 4), ("compact<complex128, false>", 2)])
def mask_launch(name: str, blocks: int) -> Launch:
    """A kernel of `masks.cu`, whose every argument is given at the call."""
    return Launch(SOURCE, name, blocks, 32 * _WARPS, (...,) * (5 if name == _COUNT else 8))


class _Counted(NamedTuple):
    mask: Tensor
    blocks: int
    chunk: int  # elements for each warp
    counts: Buffer  # of each block, then of each warp

    def addresses(self) -> tuple[int, int, int]:
        return self.mask.data.ptr, self.counts.ptr, self.counts.ptr + 8 * self.blocks


class Masks:
    """Its methods take tensors of one engine, and masks that are not empty."""

    def __init__(self, engine: CudaDevice) -> None:
        self._engine = engine
        self._bound: dict[tuple[str, int], Callable[..., None]] = {}
        self._counted, self._compacted = engine.guarded(self._count), engine.guarded(self._compact)

    def elements(self, x: Tensor, mask: Tensor) -> Tensor:
        """`x[mask]`, for a mask with as many elements. This waits for the device."""
        counted, name = self._counted(mask), f"compact<{_WORDS[x.itemsize]}, false>"
        return self._compacted(name, counted, x.data.ptr, self._total(counted), x.dtype)

    def positions(self, mask: Tensor, count: int | None = None) -> Tensor:
        """The flat positions of the true elements. Without their `count`, this waits for the device."""
        counted = self._counted(mask)
        return self._compacted(
            _POSITIONS, counted, 0, self._total(counted) if count is None else count, dt.int64
        )

    def _launch(self, name: str, blocks: int) -> Callable[..., None]:
        key = name, blocks
        return self._bound.get(key) or self._bound.setdefault(key, self._engine.bind(mask_launch(*key)))

    def _count(self, mask: Tensor) -> _Counted:
        stretches = ceil_div(mask.size, _WARPS * _STRETCH)
        blocks = min(1 << (stretches - 1).bit_length(), _MAX_BLOCKS)
        counts = self._engine.pool.allocate(8 * blocks * (1 + _WARPS))
        counted = _Counted(mask, blocks, ceil_div(stretches, blocks) * _STRETCH, counts)
        self._launch(_COUNT, blocks)(*counted.addresses(), mask.size, counted.chunk)
        return counted

    def _total(self, counted: _Counted) -> int:
        return int(self._engine.download(counted.counts, spec_of((counted.blocks,), dt.int64)).sum())

    def _compact(self, name: str, counted: _Counted, source: int, count: int, dtype: dt.DType) -> Tensor:
        spec = spec_of((count,), dtype)
        result = self._engine.pool.allocate(spec.nbytes)
        if count:
            sizes = counted.mask.size, counted.chunk, count
            self._launch(name, counted.blocks)(*counted.addresses(), source, result.ptr, *sizes)
        return Tensor(result, spec, self._engine)
