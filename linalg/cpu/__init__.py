"""The linalg primitives on the CPU: generated code for many small matrices, and LAPACK for the rest."""

from functools import partial

from pullback.extend import BackendKind, lazy
from pullback.linalg.primitives import BACKEND_OPS, family

for _op in BACKEND_OPS:
    family.implement(_op, BackendKind.CPU, partial(lazy(f"{__name__}.plans:plan"), _op))
    family.native(_op, partial(lazy(f"{__name__}.plans:routine"), _op))
