"""The core's ops on the CPU: the plan of each, and its native code. Each is loaded at its first use."""

from functools import partial

import numpy as np

from pullback.compiler.groups.ops import copies, grouped
from pullback.compiler.loops.op import loop_kernel
from pullback.compiler.region import fused
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp, Rule
from pullback.core.registry import Family, lazy
from pullback.ops import assemble, control, cumulative, gather, order, reduce, sort, views, windows
from pullback.ops.contract import contract_op
from pullback.ops.gates import gate_chain
from pullback.ops.gram import gram_product
from pullback.ops.running import running_extreme


def _at(path: str, *leading: object) -> Rule:
    return partial(lazy(f"pullback.cpu.{path}"), *leading)


def _by(decomposition: Rule) -> Rule:
    """Native code for an op that a decomposition turns into fused kernels."""
    return _at("segment:decomposed", decomposition)


_SCATTERS = (
    gather.scatter_set,
    gather.scatter_add,
    gather.scatter_multiply,
    gather.scatter_min,
    gather.scatter_max,
)
_FUSED = reduce.reduce_sum, reduce.reduce_max, reduce.reduce_min

# The plan, and then the native code, unless fused kernels compute the op.
_CODE: dict[AnyOp, tuple[Rule, Rule | None]] = {
    fused: (_at("fused:plan"), _at("fused:routine")),
    grouped: (_at("groups:plan"), _at("groups:routine")),
    copies: (_at("copies:plan"), _at("copies:routine")),
    loop_kernel: (_at("loops.routine:plan"), _at("loops.routine:routine")),
    contract_op: (_at("blas:plan"), _at("products:contract")),
    gate_chain: (_at("plans.products:by_contractions", gate_chain), _at("gates:routine")),
    gram_product: (_at("plans.products:by_contractions", gram_product), _at("gram:routine")),
    control.scan_op: (_at("plans.control:scan"), _at("control:scan")),
    control.while_op: (_at("plans.control:while_loop"), _at("control:while_loop")),
    control.cond_op: (_at("plans.control:cond"), _at("control:cond")),
    views.reshape: (_at("plans.views:reshape"), None),
    views.transpose: (_at("plans.views:transpose"), None),
    views.broadcast: (_at("plans.views:broadcast"), None),
    views.slice_: (_at("plans.views:slice_"), None),
    views.iota: (_at("plans.views:iota"), None),
    views.lookup: (_at("plans.views:lookup"), None),
    assemble.unslice: (_at("plans.moves:unslice"), _at("moves:unslice")),
    assemble.update_slice: (_at("plans.moves:update_slice"), _at("moves:update_slice")),
    assemble.concatenate: (_at("plans.moves:concatenate"), _at("moves:concatenate")),
    gather.gather: (_at("plans.moves:gather"), _by(gather.gather_by_lookup)),
    **{op: (_at("plans.moves:scatter", op), _at("scatters:scatter", op)) for op in _SCATTERS},
    **{op: (_at("plans.sums:reduction", op.ufunc), None) for op in _FUSED},
    reduce.reduce_prod: (_at("plans.sums:reduction", np.multiply), _at("running:product")),
    cumulative.cumulative_sum: (_at("plans.sums:cumulative", np.add), _at("running:cumulative_sum")),
    cumulative.cumulative_prod: (_at("plans.sums:cumulative", np.multiply), _at("running:cumulative_prod")),
    cumulative.recurrence: (_at("plans.sums:recurrence"), _at("running:recurrence")),
    running_extreme: (_at("plans.sums:extreme"), _at("running:extreme")),
    order.argsort: (_at("plans.order:argsort"), _at("order:argsort")),
    sort.sort: (_at("plans.order:sort"), _at("order:sort")),
    sort.searchsorted: (_at("plans.order:searchsorted"), _at("order:searchsorted")),
    sort.argmax: (_at("plans.order:argmax"), _by(sort.first_maximum)),
    sort.argmin: (_at("plans.order:argmin"), _by(sort.first_minimum)),
    sort.true_positions: (_at("plans.order:true_positions"), _by(sort.counted_positions)),
    windows.windows: (_at("plans.windows:windows"), _by(windows.windows_by_lookup)),
    windows.overlap_add: (_at("plans.windows:overlap_add"), _by(windows.overlap_by_lookup)),
}


def implement_core(core: Family) -> None:
    """Give the core's ops their CPU implementations."""
    for op, (plan, native) in _CODE.items():
        core.implement(op, BackendKind.CPU, plan)
        if native:
            core.native(op, native)
