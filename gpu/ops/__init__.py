"""The core's ops on CUDA."""

from pullback.compiler.region import fused
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp
from pullback.core.registry import Family, lazy
from pullback.ops import (
    assemble,
    control as _control,
    cumulative as _cumulative,
    gather,
    sort as _sort,
    views,
)
from pullback.ops.contract import contract_op

_PLANS: dict[AnyOp, str] = {
    assemble.concatenate: "concatenate:plan",
    _cumulative.cumulative_sum: "cumulative:plan_sum",
    _cumulative.cumulative_prod: "cumulative:plan_product",
    _cumulative.recurrence: "cumulative:plan_recurrence",
    gather.scatter_set: "scatter:plan_set",
    gather.scatter_add: "scatter:plan_add",
    gather.scatter_min: "scatter:plan_min",
    gather.scatter_max: "scatter:plan_max",
    _sort.argsort: "sort:plan_argsort",
    _sort.searchsorted: "sort:plan_search",
    _control.scan_op: "control:plan_scan",
    _control.while_op: "control:plan_while",
    _control.cond_op: "control:plan_cond",
    contract_op: "contract:plan",
    views.transpose: "permute:plan",
    fused: "fused:plan",
}


def implement_core(core: Family) -> None:
    """Give the core's ops their CUDA implementations, each loaded at its first use."""
    for op, path in _PLANS.items():
        core.implement(op, BackendKind.CUDA, lazy(f"{__name__}.{path}"))
