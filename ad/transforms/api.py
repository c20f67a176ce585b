"""The transforms that `pullback` exports."""

import pullback.transforms.curved_inputs  # noqa: F401 - it gives ops their rules for roots
from pullback.transforms.batching import vmap
from pullback.transforms.branching import cond, switch
from pullback.transforms.callbacks import pure_callback
from pullback.transforms.checkpoint import checkpoint
from pullback.transforms.custom import custom_jvp, custom_vjp
from pullback.transforms.forward import jvp
from pullback.transforms.jacobians import hessian, hvp, jacfwd, jacrev
from pullback.transforms.jit import jit
from pullback.transforms.linearize import linearize
from pullback.transforms.loops import fori_loop, while_loop
from pullback.transforms.mapping import associative_scan, map
from pullback.transforms.prepared import make_program, prepare
from pullback.transforms.reverse import (
    grad,
    no_grad,
    value_and_grad,
    vjp,
)
from pullback.transforms.scan import scan

__all__ = [
    "associative_scan",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "make_program",
    "map",
    "no_grad",
    "prepare",
    "pure_callback",
    "scan",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
