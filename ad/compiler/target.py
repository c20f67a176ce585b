"""What the compiler knows of a backend. Each backend fills in one record, with its reasons."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pullback.compiler.groups.limits import GroupLimits
from pullback.compiler.loops.limits import LoopLimits
from pullback.core.dtypes import DType
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp, Rule


class RowLimit(NamedTuple):
    """When a kernel has parallel work enough although each row stays with one thread block, or core."""

    max_points: int = 0
    max_width: int = 0
    min_rows: float = float("inf")

    def allows(self, rows: int, width: int) -> bool:
        return rows * width <= self.max_points or width <= self.max_width or rows >= self.min_rows


class GateLimits(NamedTuple):
    """When small operators on one large state share a pass over it. Sizes count elements."""

    states: range  # the sizes of state that pay, and that the kernel can index
    max_side: int  # of an operator, as a matrix
    max_stages: int
    min_tile: int
    max_tile: int
    tiles: int  # enough to keep every worker busy
    run_bytes: int  # that must be consecutive in a tile, for memory to move at full speed


class Target(NamedTuple):
    """Limits and costs. Sizes count elements, unless their name says otherwise."""

    kind: BackendKind  # chooses the registry's cells, and the scalar templates of elementwise ops

    # What one kernel may hold.
    max_nodes: int  # after ops are expanded into templates
    max_ops: int  # besides views
    max_buffers: int
    max_reductions: int
    max_held_bytes: int  # of a row's column sums, which a kernel holds while it reduces that row
    max_parts: int  # of a concatenation; each element of the result looks into every part
    contiguous_rows: RowLimit
    strided_rows: RowLimit
    fusible_forms: Mapping[AnyOp, Rule]  # of ops that the registry leaves whole, for running op by op

    # What pays.
    small: int  # below this, starting a kernel costs more than its memory traffic
    large: int  # from this on, a kernel's time is that of its memory traffic
    max_recomputed_nodes: int  # of a large value that several kernels compute again, so that none stores it
    min_repeating: int  # points from which a kernel reads a stored value sooner than compute it for many rows
    gathers_freely: bool  # whether an access at a computed position costs no more than any other
    max_stacked: int  # of the operands of independent calls that become one call
    min_transposed: float  # from this on, a transpose that must be stored is left to its own kernel
    min_assembled: int  # likewise for a concatenation, or a slice that is written

    # Products, in multiply-adds that take as long as moving one element.
    gemm_rate: float
    strided_rate: float | None  # of a kernel that takes any strides, if there is one

    loops: LoopLimits  # on those that are one kernel
    groups: GroupLimits = GroupLimits()  # of independent small steps, which run together

    min_looped_product: float = float("inf")  # a result from which a loop of GEMMs is as fast as one
    cache: float = float("inf")  # bytes in the last level, if kernels can steer what it keeps
    # Where the backend fuses products into additions, templates for a product that it leaves alone.
    rounded_products: Mapping[DType, str] = {}

    # Products whose time is that of their memory traffic.
    min_shared_matrix: int = 1 << 20  # from this on, two products with vectors gain by reading it once
    min_fused_matrix: float = float("inf")  # from this on, fused kernels do best at its products with vectors
    max_gram_bytes: int = 0  # of a row, if the backend has a kernel for `gram_product`
    gates: GateLimits | None = None  # if it has one for `gate_chain`

    def suits_rows(self, rows: int, width: int, strided: bool) -> bool:
        """Whether a kernel may reduce within rows of this width."""
        return (self.strided_rows if strided else self.contiguous_rows).allows(rows, width)
