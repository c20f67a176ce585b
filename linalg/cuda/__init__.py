"""The linalg primitives on CUDA: our own kernels for small matrices, cuSOLVER and cuBLAS for the rest."""

from pullback.extend import BackendKind, MultiPrimitive, Primitive, lazy
from pullback.linalg import primitives

_PLANS: dict[Primitive | MultiPrimitive, str] = {
    primitives.lu: "lu:plan_lu",
    primitives.pivots_to_permutation: "lu:plan_permutation",
    primitives.full_pivot_lu: "lu:plan_full_pivot_lu",
    primitives.lu_solve: "substitution:plan_lu_solve",
    primitives.triangular_solve: "substitution:plan_triangular_solve",
    primitives.cholesky: "cholesky:plan_cholesky",
    primitives.qr: "qr:plan_qr",
    primitives.pivoted_qr: "qr:plan_pivoted_qr",
    primitives.eigh: "eigh:plan_eigh",
    primitives.svd: "svd:plan_svd",
    primitives.eig: "eig:plan_eig",
}

for _op, _path in _PLANS.items():
    primitives.family.implement(_op, BackendKind.CUDA, lazy(f"{__name__}.{_path}"))
