"""One small matrix through SciPy's wrappers, since its script would take longer to write than to run.

These are for the factorizations of tensor networks, whose shapes change with every truncation. Each gives
its primitive's results without `info`, or None for a matrix that needs more than the plain call.
"""

from __future__ import annotations

import numpy as np

from pullback.extend import native
from pullback.linalg.cpu.drivers import eigh_workspace, svd_workspace
from pullback.linalg.cpu.helpers import Array
from pullback.linalg.primitives import Vectors

Fortran = native.Fortran


def svd(a: Array, vectors: Vectors) -> list[Array] | None:
    """It gives the same bits as the driver."""
    if not np.isfinite(a).all():
        return None
    wanted = vectors != "none"
    length = svd_workspace(a.shape[0], a.shape[1], wanted)
    u, s, vh, info = Fortran.GESDD.function(a.dtype)(a, wanted, vectors == "complete", length)
    return None if info else [u.copy("C"), s, vh.copy("C")] if wanted else [s]


def eigh(a: Array) -> list[Array] | None:
    if a.shape[0] != a.shape[1] or not np.isfinite(a).all():
        return None
    w, v, info = Fortran.SYEVD.function(a.dtype)(a, lower=True, lwork=eigh_workspace(len(a), vectors=True))
    return None if info else [w, v.copy("C")]


def reduced_qr(a: Array) -> list[Array]:
    k = min(a.shape)
    reflected, t, _ = Fortran.GEQRT.function(a.dtype)(k, a)
    q = Fortran.ORGQR.function(a.dtype)(reflected[:, :k], t.diagonal())[0]
    return [q.copy("C"), np.triu(reflected[:k])]
