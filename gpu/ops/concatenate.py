"""Joining many tensors on CUDA, with one launch for each hundred or so."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source

SOURCE = cuda_source(__file__, "concatenate.cu")
_PARTS = 128  # whose addresses and offsets fit in a kernel's parameters
_ADDRESSES = struct.Struct(f"{_PARTS}Q")


@catalogue.entry("core.concatenate", samples=[([Spec((3, n), "int8")] * 5, 1) for n in (3, 32)])
def concatenate_launches(xs: Sequence[Spec], axis: int) -> list[Launch]:
    """A launch for each group of parts. It moves the widest unit, up to 16 bytes, that divides every row."""
    rows = math.prod(xs[0].shape[:axis])
    unit = math.gcd(16, *(x.nbytes // rows for x in xs))
    starts = list(itertools.accumulate((x.nbytes // rows // unit for x in xs), initial=0))
    counter = "unsigned" if rows * starts[-1] < 2**32 else "i64"
    name = f"concatenate<{'Pack<int, 4>' if unit == 16 else ctype(f'u{unit}')}, {counter}, {_PARTS}>"
    launches = []
    for first in range(0, len(xs), _PARTS):
        edges = np.array(starts[first : first + _PARTS + 1], np.int64)
        blocks = min(1 + int(np.diff(edges).max()) * rows // 1024, 1024)
        args = (..., ..., np.resize(edges, _PARTS + 1), rows, starts[-1])
        launches.append(Launch(SOURCE, name, (blocks, len(edges) - 1), 256, args))
    return launches


def plan(engine: CudaEngine, *xs: Spec, axis: int) -> Step:
    launches, filler = list(map(engine.bind, concatenate_launches(xs, axis))), (0,) * _PARTS

    def run(*addresses: int) -> None:
        parts = addresses[:-2] + filler
        for i, launch in enumerate(launches):
            launch(_ADDRESSES.pack(*parts[i * _PARTS : (i + 1) * _PARTS]), addresses[-2])

    return Step(run, f"concatenate {len(xs)} parts", launches=len(launches), concurrent=True)
