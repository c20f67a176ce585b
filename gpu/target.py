"""CUDA, as the compiler sees it. The costs were measured on an H100."""

import math

from pullback.compiler.groups.limits import GroupLimits
from pullback.compiler.loops.limits import LoopLimits
from pullback.compiler.target import GateLimits, RowLimit, Target
from pullback.core.dtypes import float32, float64
from pullback.core.engine import BackendKind

TARGET = Target(
    BackendKind.CUDA,
    # NVRTC's time grows faster than a kernel's length.
    max_nodes=400,
    max_ops=128,
    max_buffers=32,
    max_reductions=10,
    max_held_bytes=1 << 16,  # a quarter of a multiprocessor's registers
    max_parts=4,
    # A row fits one block's registers, or there are rows for every multiprocessor.
    contiguous_rows=RowLimit(max_width=8192, min_rows=128),
    strided_rows=RowLimit(max_width=1024, min_rows=1024),  # here a block takes several rows
    fusible_forms={},  # no program runs op by op, so decompositions give them
    small=1 << 14,
    large=1 << 20,
    max_recomputed_nodes=24,  # what the wait for one load hides
    min_repeating=1 << 20,  # a smaller kernel has idle lanes, and a launch costs more
    gathers_freely=True,  # every thread has an address of its own anyway
    max_stacked=1 << 18,  # a thread each still leaves room on the device
    min_transposed=1 << 14,  # a tiled kernel reads and writes whole cache lines
    min_assembled=1 << 14,  # its kernel moves 16 bytes at a time, and reads each element once
    gemm_rate=80,
    strided_rate=37,
    min_looped_product=1 << 22,  # its blocks fill the device, though cuBLAS splits no sum of a batch
    min_fused_matrix=1 << 20,  # they load 16 bytes at a time
    max_gram_bytes=1 << 20,  # half the registers of a cluster of 16 blocks hold two rows
    gates=GateLimits(
        states=range(1 << 12, 1 << 30),
        max_side=9,  # two qutrits. Tensor cores do better with larger ones
        max_stages=16,  # a kernel's parameters hold these, and as many that keep the state
        min_tile=512,
        max_tile=2048,  # four such blocks fit the shared memory of a multiprocessor
        tiles=512,
        run_bytes=64,  # what one access to memory moves
    ),
    groups=GroupLimits(
        elements=1 << 20,  # a factorization of up to 1,024 rows leaves most of the device idle
        min_members=4,  # fewer do as well as branches of a graph, where a node costs a microsecond
        max_members=256,
        min_pieces=16,
        ahead_bytes=1 << 25,  # they stay in the second-level cache
    ),
    loops=LoopLimits(
        registers=16,  # a thread has 255 words, for a dozen such values in double precision
        lane_registers=36,  # what spills is coalesced, and costs less than a warp for each lane
        many_lanes=2048,  # with a warp each, these fill the device
        unpacked=64,  # each of their elements has code of its own anyway
        elements=4096,  # a block takes about as long over these as a launch costs
        lane_elements=4096,
        terms=1 << 16,  # and over these
        shared_terms=1 << 21,  # from here on cuBLAS gains more, with the lanes as rows, than its launch costs
        lane_terms=512,  # smaller products are bound by memory in cuBLAS too
        local_bytes=63 << 10,  # every device offers a block 64 KiB of shared memory
        cached_bytes=1 << 24,  # about half of the second-level cache
        row_bytes=math.inf,  # all lanes run at once, and so read a row together
        team=256,
        launch=200,  # 1.6 microseconds in a graph, against 4 to 12 nanoseconds
        streams=False,  # the accesses of a warp must coalesce
        buffers=400,  # a kernel's parameters may take 4 KiB
        nodes=12_000,  # about two seconds of NVRTC
    ),
    cache=32 << 20,  # of the second level's 50 MB, since its two halves hold some lines twice
    rounded_products={float32: "__fmul_rn({0}, {1})", float64: "__dmul_rn({0}, {1})"},
)
