"""`gate_chain` on CUDA."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence

from pullback.core.dtypes import as_dtype
from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops.walk import Digit, pack_walk
from pullback.ops.gates import Kind, Stage, Tile, Wire
from pullback.ops.gemm import Axis, extent

SOURCE = cuda_source(__file__, "walk.cuh", "gates.cu")
# As in gates.cu.
_THREADS, _STAGES, _SHARES = 128, 32, 2
_STAGE, _PLACES = struct.Struct("=4H13I"), struct.Struct(f"={_STAGES}Q")
_NO_WIRE = 1, 0, 0, 0, 0, 0


def _packed(stages: Sequence[Stage], tile: Tile) -> bytes:
    def fields(wire: Wire) -> tuple[int, ...]:
        packed = tile.stride(wire)
        return wire.size, packed, ceil_div(1 << 31, packed), wire.stride, wire.of_t, wire.of_s

    slots, parts = Counter[Kind](), []
    for stage in stages:
        inner, outer, *_ = *map(fields, stage.wires), _NO_WIRE, _NO_WIRE
        parts.append(_STAGE.pack(stage.kind, stage.size, *stage.conj, slots[stage.kind], *inner, *outer))
        slots[stage.kind] += stage.size**2
    return b"".join(parts).ljust(_STAGES * _STAGE.size, b"\0")


def _slots(stages: Sequence[Stage], kind: Kind) -> int:
    return sum(stage.size**2 for stage in stages if stage.kind is kind)


def _places(addresses: Sequence[int]) -> bytes:
    return _PLACES.pack(*addresses, *[0] * (_STAGES - len(addresses)))


_SAMPLE = (
    Spec((1 << 16,), as_dtype("complex128")),
    (Stage(Kind.OVERLAP, (Wire(4, 8, 4, 1),)), Stage(Kind.APPLY, (Wire(2, 1, 2, 1),)), Stage(Kind.KEEP)),
    Tile((Axis(512, (1,)),), (Axis(128, (512,)),)),
)


@catalogue.entry("gate_chain", samples=[_SAMPLE])
def chain_launches(state: Spec, stages: Sequence[Stage], tile: Tile) -> list[Launch]:
    """Takes each tile of a state through small operators, and then adds up the overlaps, if there are any."""
    dtype, count, tiles = ctype(state.dtype), extent(tile.inside), extent(tile.outside)
    groups = [[Digit(size, (stride, 0)) for size, (stride,) in axes] for axes in tile]
    types, walk = pack_walk(groups, state.size)
    sizes, gates = sum({1 << stage.size for stage in stages if stage.wires}), _slots(stages, Kind.APPLY)
    args = (..., ..., ..., _packed(stages, tile), len(stages), walk, count, gates)
    shared = (count + gates) * state.dtype.itemsize + 4 * count
    launches = [Launch(SOURCE, f"gate_chain<{dtype}, {sizes}, {types}>", tiles, _THREADS, args, shared)]
    if overlaps := [stage for stage in stages if stage.kind is Kind.OVERLAP]:
        grid, args_after = (
            (max(stage.size**2 for stage in overlaps), len(overlaps)),
            (_packed(overlaps, tile), tiles),
        )
        launches.append(Launch(SOURCE, f"add_overlaps<{dtype}>", grid, 256, (..., ..., *args_after)))
    return [launch._replace(overlaps=True) for launch in launches]


def plan(
    engine: CudaEngine,
    state: Spec,
    *operands: Spec,
    stages: Sequence[Stage],
    tile: Tile,
    results: Sequence[Spec],
) -> Step:
    launches = list(map(engine.bind, chain_launches(state, stages, tile)))

    def run(x: int, *others: int) -> None:
        given, made, scratch = iter(others), iter(others[len(operands) :]), others[-1]
        places, overlaps = [], []
        for stage in stages:
            places.append(next(made if stage.kind is Kind.KEEP else given))
            if stage.kind is Kind.OVERLAP:
                overlaps.append(next(made))
        launches[0](x, _places(places), scratch)
        if overlaps:
            launches[1](scratch, _places(overlaps))

    scratch = _slots(stages, Kind.OVERLAP) * _SHARES * extent(tile.outside) * state.dtype.itemsize
    label = f"gate_chain of {len(operands)} on {state}"
    return Step(run, label, scratch, launches=len(launches), concurrent=True)
