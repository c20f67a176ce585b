"""Pooling on CUDA: a kernel of pooling.cu, compiled for each shape of an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source
from pullback.gpu.kernels.launch import ceil_div
from pullback.ops.pooling import Axes, Pooled, bits_for, lowest

_KERNELS = cuda_source(__file__, "pooling.cu")
_THREADS = 256


def _merged(axes: Axes) -> list[Pooled]:
    """The axes after the leading plain ones, with plain neighbours as one."""
    merged: list[Pooled] = []
    for axis in axes:
        if axis != Pooled.plain(axis.size):
            merged.append(axis)
        elif merged and merged[-1] == Pooled.plain(merged[-1].size):
            merged[-1] = Pooled.plain(merged[-1].size * axis.size)
        elif merged and axis.size > 1:
            merged.append(axis)
    return merged


def _source(axes: Axes, dtype: np.dtype[np.generic]) -> str:
    reach = math.prod(axis.size + axis.low + axis.windows * axis.step + axis.taps for axis in _merged(axes))
    images = math.prod(a.size for a in axes) // math.prod(a.size for a in _merged(axes))
    index = "int" if images * reach < 2**31 else "long long"
    lines = [
        f"using T = {ctype(dtype)}; using Bits = {ctype(bits_for(axes))};",
        f"using Index = {index}; using Unsigned = unsigned {index};",
        f"constexpr int RANK = {len(_merged(axes))};",
    ]
    for name, values in zip(Pooled._fields, zip(*_merged(axes))):
        choices = "".join(f"a == {a} ? {value} : " for a, value in enumerate(values))
        lines.append(f"constexpr Index {name}(int a) {{ return {choices}1; }}")
    return "\n".join([*lines, _KERNELS])


_SAMPLE = Pooled.plain(5), Pooled(9, 3, 5, 2, 1), Pooled(8, 2, 4, 2, 0)


@catalogue.entry(
    "core.pool",
    samples=[(name, [Spec((5, 9, 8), "float32")], _SAMPLE) for name in ("pool", "winners", "pick", "share")],
)
def pool_launch(
    kernel: str, operands: Sequence[Spec], axes: Axes, largest: bool = True, mean: bool = True
) -> Launch:
    """A thread for each window or, to share, for each step."""
    count = math.prod(ceil_div(axis.size, axis.step) if kernel == "share" else axis.windows for axis in axes)
    values, given = operands[0], len(operands) > 1
    args: Sequence[object] = ..., ... if given else 0, ..., count
    if kernel in ("pool", "winners"):
        args = ..., ..., count, lowest(values.dtype, largest)
        kernel = f"pool<{str(largest).lower()}, {'false, T' if kernel == 'pool' else 'true, Bits'}>"
    else:
        kernel = f"{kernel}<{str(given).lower()}, {str(mean).lower()}>"
    return Launch(_source(axes, values.dtype), kernel, ceil_div(count, _THREADS), _THREADS, tuple(args))


def _plan(kernel: str, engine: CudaEngine, *operands: Spec, axes: Axes, **options: bool) -> Step:
    return engine.kernel_step(pool_launch(kernel, operands, axes, **options), f"{kernel} of {operands[0]}")


plan_pool, plan_winners, plan_pick, plan_share = (
    partial(_plan, name) for name in ("pool", "winners", "pick", "share")
)
