"""The core's ops on CUDA."""

from pullback.compiler.region import fused
from pullback.core.engine import BackendKind
from pullback.core.registry import Family, lazy

_PLANS = {
    fused: "fused:plan",
}


def implement_core(core: Family) -> None:
    """Give the core's ops their CUDA implementations, each loaded at its first use."""
    for op, path in _PLANS.items():
        core.implement(op, BackendKind.CUDA, lazy(f"{__name__}.{path}"))
