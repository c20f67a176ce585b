"""The CPU, as the compiler sees it."""

import math

from pullback.compiler.groups.limits import GroupLimits
from pullback.compiler.loops.limits import LoopLimits
from pullback.compiler.target import GateLimits, RowLimit, Target
from pullback.core.engine import BackendKind
from pullback.ops import gather

TARGET = Target(
    BackendKind.CPU,
    # LLVM's time grows faster than a kernel's length.
    max_nodes=400,
    max_ops=96,
    max_buffers=32,
    max_reductions=10,
    max_held_bytes=1 << 16,  # stays in the second-level cache beside the row
    max_parts=4,
    contiguous_rows=RowLimit(max_width=1 << 15, min_rows=8),  # one task's work, or a row for each thread
    strided_rows=RowLimit(max_points=256),  # beyond a few cache lines, sums of columns read memory in order
    fusible_forms={gather.gather: gather.gather_by_lookup},  # its index is then never stored
    small=1 << 14,  # fits the second-level cache
    large=1 << 20,  # does not fit the last one
    max_recomputed_nodes=0,  # a core has no arithmetic to spare
    min_repeating=1 << 14,  # the call of a second kernel then costs little
    gathers_freely=False,  # a vector gather loads its lanes one by one
    max_stacked=0,  # a call costs less than copying its operand
    min_transposed=math.inf,  # a fused kernel transposes in blocks by itself
    min_assembled=0,  # `memcpy` is as fast as a kernel, and needs no compiling
    gemm_rate=80,
    strided_rate=None,
    min_shared_matrix=1 << 16,  # does not fit the second-level cache
    max_gram_bytes=1 << 18,  # a few such rows and their sums stay in the caches
    gates=GateLimits(
        states=range(1 << 12, 1 << 31),
        max_side=9,  # two qutrits; the factors of a larger one's row would not fit the registers
        max_stages=32,
        min_tile=128,
        max_tile=1024,  # vectors, which fit the first-level cache
        tiles=64,
        run_bytes=512,  # enough for the prefetcher to follow
    ),
    groups=GroupLimits(
        elements=1 << 18,  # LAPACK's own threads gain little up to 512 rows
        min_members=3,
        max_members=256,
        min_pieces=16,  # their kernels would take longer to compile than to run a thousand times
        ahead_bytes=1 << 22,  # what they write should still be in the caches at its turn
    ),
    loops=LoopLimits(
        registers=8,  # longer rows do as well in vectors, and compile sooner
        lane_registers=36,  # each is a vector already, and so gains nothing from being in an array
        many_lanes=256,  # fewer do not repay the longer compilation
        unpacked=64,  # each of their elements has code of its own anyway
        elements=512,  # past these, the call of a fused kernel costs little beside its work
        lane_elements=64,
        terms=2048,  # past these, BLAS is faster
        shared_terms=1 << 12,  # likewise, with the lanes as rows
        lane_terms=512,
        local_bytes=1 << 18,  # they stay in the second-level cache
        cached_bytes=1 << 19,  # half of that cache
        row_bytes=1 << 15,  # a fused kernel reads such rows in order, where a vector would jump between them
        team=1,
        launch=math.inf,  # the limits on sizes say it all
        streams=True,  # the caches hold a line for each lane, and a transpose costs as much as a short loop
        buffers=400,
        nodes=12_000,  # about a second of LLVM
    ),
)
