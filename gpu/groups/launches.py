"""Launches of copies and products that merge whatever their sizes. Nothing here needs a device."""

from __future__ import annotations

from pullback.compiler.groups.ops import Piece
from pullback.core.dtypes import DType, as_dtype
from pullback.core.spec import Spec
from pullback.gpu.groups.merging import as_row, merged, stand_in
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype, cuda_source
from pullback.gpu.ops import contract_kernels
from pullback.gpu.ops.walk import Digit, pack_walk, points, whole
from pullback.ops.gemm import Axis, Conj, Labels, by_role, extent, strided_axes

_SOURCE = cuda_source(__file__, "../ops/walk.cuh", "copies.cu")
_THREADS, _EACH = 256, 4  # of a block that copies, and the loads that each has in flight

_SIDE, _WARPS = 2, 4  # a block takes a square of that many times 8 rows, and its warps share out the sum
# Past these, a product does better with a launch that suits it.
_MAX_TILES, _MAX_TERMS = 1024, 1024
_MAX_LOADED = 1 << 24  # bytes, which the second-level cache gives in the time of a call of cuBLAS


def copy_launch(piece: Piece, dtype: DType, source: int, target: int) -> Launch:
    reach = sum(size * abs(stride) for size, stride in zip(piece.shape, piece.source_strides))
    wrap = 1 << (32 if reach < 1 << 30 else 64)
    axes = zip(piece.shape, piece.source_strides, piece.target_strides)
    digits = [Digit(size, (read % wrap, written)) for size, read, written in axes]
    (types, walk), size = pack_walk([digits[::-1]], reach), points(digits)
    # The source may be too large for an offset from a stand-in.
    places = source, target + piece.target_start * dtype.itemsize, piece.source_start
    name, args = f"copy_piece<{ctype(dtype)}, {_EACH}, {types}>", (walk, size, *piece.flips, piece.adds_zero)
    return Launch(_SOURCE, name, ceil_div(size, _THREADS * _EACH), _THREADS, (*places, *args))


def product_launch(a: Spec, b: Spec, places: tuple[int, ...], *, labels: Labels, conj: Conj) -> Launch | None:
    """`contract_tiles` with one shape of block for all sizes, or None if that is far from the best."""
    axes = strided_axes(labels, dict(zip(labels[0] + labels[1], a.shape + b.shape)))

    def innermost(axis: Axis) -> int:
        return min(stride for stride in axis.strides if stride)

    batch, rows, columns, inner = by_role(sorted(axes, key=innermost))
    count, m, n, k = map(extent, (batch, rows, columns, inner))
    down, along = ceil_div(m, 8 * _SIDE), ceil_div(n, 8 * _SIDE)
    tiles = count * down * along
    if tiles > _MAX_TILES or k > _MAX_TERMS or tiles * k * 16 * _SIDE * a.dtype.itemsize > _MAX_LOADED:
        return None
    origins = [Digit(along, (0, 0, 0), 1), Digit(down, (0, 0, 0), along), *whole(batch)]
    types, walk = pack_walk(
        [origins, *map(whole, (rows, columns, inner))], max(a.size, b.size, count * m * n)
    )
    down_rows = not columns or bool(rows and rows[0].strides[2] < columns[0].strides[2])
    sizes = m, n, k, 4 * ceil_div(k, 4 * _WARPS), tiles, count * m * n
    return Launch(
        contract_kernels.SOURCE,
        f"contract_tiles<{ctype(a.dtype)}, {_SIDE}, {_SIDE}, {types}>",
        tiles,
        (32, 1, _WARPS),
        (*places, walk, *sizes, down_rows, *conj),
        _WARPS * 64 * _SIDE**2 * a.dtype.itemsize,
    )


@catalogue.entry("groups", samples=[("float32",), ("complex128",)])
def _merged_launches(name: str) -> list[Launch]:
    """A copy, then one launch for many copies, and one for many products."""
    dtype, places = as_dtype(name), tuple(map(stand_in, range(3)))
    matrix, piece = Spec((9, 9), dtype), Piece(0, (9, 9), 0, (1, 9), 0, (9, 1))
    product = product_launch(matrix, matrix, places, labels=((0, 1), (1, 2), (0, 2)), conj=(False, False))
    copy = copy_launch(piece, dtype, *places[:2])
    return [copy, *(merged([as_row(one)] * 2).launch for one in (copy, product) if one)]
