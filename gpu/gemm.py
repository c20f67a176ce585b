"""A `Gemm` as a call of cuBLAS."""

from collections.abc import Callable

from pullback.core.dtypes import DType
from pullback.gpu.vendor import Blas, host_scalar
from pullback.ops.gemm import Gemm


def bind_gemm(blas: Blas, gemm: Gemm, dtype: DType) -> Callable[[int, int, int], None]:
    """In cuBLAS's default mode, which never rounds to TF32."""
    head = (*gemm.ops, gemm.m, gemm.n, gemm.k, host_scalar(1, dtype))
    (ldx, ldy, ldc), zero, swapped = gemm.leading, host_scalar(0, dtype), gemm.swapped
    single = blas.routine("gemm", dtype)
    batched = blas.routine("gemm_strided_batched", dtype)
    count, (sx, sy, sc) = gemm.loops[0] if gemm.loops else (1, (0, 0, 0))

    def multiply(a: int, b: int, out: int) -> None:
        x, y = (b, a) if swapped else (a, b)
        if count == 1:
            single(*head, x, ldx, y, ldy, zero, out, ldc)
        else:
            batched(*head, x, ldx, sx, y, ldy, sy, zero, out, ldc, sc, count)

    return multiply
