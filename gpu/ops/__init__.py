"""The core's ops on CUDA. Each plan and decomposition is loaded at its first use."""

from functools import partial

from pullback.compiler.groups.ops import copies, grouped
from pullback.compiler.loops.op import loop_kernel
from pullback.compiler.region import fused as _fused
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp, Rule
from pullback.core.registry import Family, lazy
from pullback.ops import (
    assemble,
    control as _control,
    cumulative as _cumulative,
    gather,
    order,
    pooling,
    reduce,
    running,
    sort as _sort,
    views,
    windows,
)
from pullback.ops.callback import callback_op
from pullback.ops.contract import contract_op
from pullback.ops.gates import gate_chain
from pullback.ops.gram import gram_product


def _at(path: str, *leading: object) -> Rule:
    return partial(lazy(f"{__name__}.{path}"), *leading)


_ATOMIC = gather.scatter_add, gather.scatter_min, gather.scatter_max

_PLANS: dict[AnyOp, str] = {
    assemble.concatenate: "concatenate:plan",
    assemble.update_slice: "fused:plan_update",
    _cumulative.cumulative_sum: "cumulative:plan_sum",
    _cumulative.cumulative_prod: "cumulative:plan_product",
    _cumulative.recurrence: "cumulative:plan_recurrence",
    gather.scatter_set: "scatter:plan_set",
    gather.scatter_add: "scatter:plan_add",
    gather.scatter_min: "scatter:plan_min",
    gather.scatter_max: "scatter:plan_max",
    order.argsort: "sort:plan_argsort",
    _sort.sort: "sort:plan_sort",
    _sort.searchsorted: "sort:plan_search",
    pooling.pool: "pooling:plan_pool",
    pooling.pool_winners: "pooling:plan_winners",
    pooling.pool_pick: "pooling:plan_pick",
    pooling.pool_share: "pooling:plan_share",
    running.running_extreme: "cumulative:plan_extreme",
    running.whole_product: "product:plan",
    _control.scan_op: "scan:plan",
    _control.while_op: "control:plan_while",
    _control.cond_op: "control:plan_cond",
    callback_op: "callback:plan",
    contract_op: "contract:plan",
    gate_chain: "gates:plan",
    gram_product: "gram:plan",
    views.transpose: "permute:plan",
    _fused: "fused:plan",
}
_DECOMPOSITIONS: dict[AnyOp, Rule] = {
    gather.gather: gather.gather_by_lookup,
    gather.scatter_set: _at("decompositions:set_in_order"),
    **{op: _at("decompositions:for_atomics", op) for op in _ATOMIC},
    reduce.reduce_prod: _at("decompositions:product"),
    order.argsort: _at("decompositions:argsort_along_rows"),
    _sort.sort: _at("decompositions:sort_along_rows"),
    running.running_extreme: _at("decompositions:complex_by_pairs"),
    _sort.argmax: _at("decompositions:first_largest"),
    _sort.argmin: _at("decompositions:first_smallest"),
    windows.windows: windows.windows_by_lookup,
    windows.overlap_add: windows.overlap_by_lookup,
}


def implement_core(core: Family) -> None:
    """Give the core's ops their CUDA implementations."""
    for op, path in _PLANS.items():
        core.implement(op, BackendKind.CUDA, lazy(f"{__name__}.{path}"))
    core.implement(grouped, BackendKind.CUDA, lazy("pullback.gpu.groups.steps:plan_group"))
    core.implement(copies, BackendKind.CUDA, lazy("pullback.gpu.groups.steps:plan_copies"))
    core.implement(loop_kernel, BackendKind.CUDA, lazy("pullback.gpu.loops.step:plan"))
    for op, decomposition in _DECOMPOSITIONS.items():
        core.decompose(op, BackendKind.CUDA, decomposition)
