"""Each primitive as calls of BLAS and LAPACK, for eager and compiled code alike.

A driver takes a script, one matrix of each operand and result, and the op's parameters. A vector comes as one
row. `primitives.py` says what the results mean.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from pullback.extend import is_complex, native, real_of
from pullback.linalg.cpu import helpers
from pullback.linalg.cpu.helpers import PANEL
from pullback.linalg.cpu.script import Argument, Block, Script
from pullback.linalg.primitives import Vectors

Fortran = native.Fortran

_REFLECTIONS = 32  # that are applied together
# The sides of an LU at which LAPACK's threads gain little, and go on spinning afterwards.
_SHARED_LU = range(4 * PANEL, 24 * PANEL + 1)
# The same for eigenvectors and singular vectors. One of our threads divides and conquers, and others form the
# reduction's unitary matrices meanwhile.
_SHARED_SPECTRUM = range(96, 323)
_MAX_LENGTH = np.iinfo(np.int32).max


def _workspace(s: Script, like: Block, length: int) -> tuple[Block, int]:
    return s.matrix(like.dtype, min(length, _MAX_LENGTH)), min(length, _MAX_LENGTH)


def _reals(s: Script, a: Block, length: int) -> list[Block]:
    """The workspace that only the complex version of a routine takes."""
    return [s.matrix(real_of(a.dtype), length)] if is_complex(a.dtype) else []


def lu(s: Script, a: Block, packed: Block, pivots: Block, permutation: Block, info: Block) -> None:
    """By panels of columns, of which there is one unless threads share them.

    At each stage, every later panel takes in the one that was just factored, and the first is factored next.
    """
    m, n = a.shape
    width = PANEL if s.shared and m == n and n in _SHARED_LU else n
    panels, work = [slice(j, min(j + width, n)) for j in range(0, n, width)], s.matrix(a.dtype, m, width)

    def take_in(done: slice, columns: slice) -> None:
        """BLAS sees the transposes."""
        top, below = packed[done, columns].T, packed[done.stop :, columns].T
        s.help(helpers.swap_rows, packed[:, columns], pivots, numbers=(done.start, done.stop))
        s.call(Fortran.TRSM, *"RUNU", *top.shape, 1.0, packed[done, done], n, top, n)
        factors = top, n, packed[done.stop :, done], n
        s.call(Fortran.GEMM, *"NN", *below.shape, width, -1.0, *factors, 1.0, below, n)

    def factor(source: Block, panel: slice) -> None:
        rest = work[panel.start :, : panel.stop - panel.start]
        s.copy(rest, source[panel.start :, panel])
        s.call(Fortran.GETRF, *rest.shape, rest, m, pivots[:, panel], info)
        s.help(helpers.add, pivots[:, panel], numbers=(panel.start - 1,))
        s.copy(packed[panel.start :, panel], rest)

    factor(a, panels[0])
    for columns in panels[1:]:
        s.task()
        s.copy(packed[:, columns], a[:, columns])
    for i, panel in enumerate(panels[1:], 1):
        s.stage()
        take_in(panels[i - 1], panel)
        factor(packed, panel)
        for columns in panels[i + 1 :]:
            s.task()
            take_in(panels[i - 1], columns)
    if width < n:  # each panel catches up with the swaps that came after it
        s.stage()
        for panel in panels[:-1]:
            s.task()
            s.help(helpers.swap_rows, packed[:, panel], pivots, numbers=(panel.stop, n))
        s.stage()
    s.help(helpers.follow_swaps, pivots, permutation)
    s.help(helpers.find_extreme, packed.diagonal, info)
    with s.when(info):
        s.help(helpers.eliminate, a, packed, pivots, permutation, info)
    s.help(helpers.find_zero, packed.diagonal, info)


def full_pivot_lu(s: Script, a: Block, packed: Block, rows: Block, columns: Block) -> None:
    """LAPACK's getc2 perturbs small pivots, and is square only."""
    s.help(helpers.eliminate_fully, a, packed, rows, columns)


def pivots_to_permutation(s: Script, pivots: Block, permutation: Block, *, size: int) -> None:
    s.help(helpers.follow_swaps, pivots, permutation)


def _substitute(s: Script, t: Block, x: Block, lower: bool, conj: bool, unit: bool) -> None:
    """Overwrites `x` with its solution by a triangle of `t`, or of its conjugate, however they lie."""
    (n, r), conj = x.shape, conj and is_complex(t.dtype)
    # trsm copies the triangle into panels first, which for one vector costs more than the solve.
    by_vector = r == 1 and not (conj and t.by_columns)
    left = by_vector or (x.by_columns and r > 1)
    if conj and t.by_columns == left:  # BLAS conjugates only what it transposes
        flipped = s.matrix(t.dtype, n, n).T if t.by_columns else s.matrix(t.dtype, n, n)
        s.copy(flipped, t)
        t = flipped
    letters = "UL"[lower == t.by_columns], "N" if t.by_columns == left else "TC"[conj], "NU"[unit]
    if by_vector:
        return s.call(Fortran.TRSV, *letters, n, *t.fortran, x, x.steps[0])
    shares = (s.shared and native.blas_shares(r, n * n * r)) or [r]
    if len(shares) > 1:
        s.stage()
    for start in range(0, r, shares[0]):
        if start:
            s.task()
        seen = x[:, start : start + shares[0]]
        sizes = seen.shape if left else seen.shape[::-1]
        s.call(Fortran.TRSM, "RL"[left], *letters, *sizes, 1.0, *t.fortran, seen, x.steps[left])
    if len(shares) > 1:
        s.stage()


def triangular_solve(
    s: Script, a: Block, b: Block, out: Block, *, left: bool, lower: bool, adjoint: bool, unit: bool
) -> None:
    t, lower = (a.T, not lower) if adjoint == left else (a, lower)
    x = out if left else out.T  # x t = b is t^T x^T = b^T
    s.copy(out, b)
    _substitute(s, t, x, lower, adjoint, unit)
    if not unit:
        s.help(helpers.find_extreme, t.diagonal, extreme := s.matrix(s.integer, 1))
        with s.when(extreme):
            s.copy(out, b)
            s.help(helpers.substitution(lower, adjoint, unit), t, x)


def lu_solve(s: Script, packed: Block, permutation: Block, b: Block, out: Block, *, adjoint: bool) -> None:
    t, x = (packed.T, s.matrix(b.dtype, *b.shape[::-1]).T) if adjoint else (packed, out)

    def load() -> None:
        return s.copy(x, b) if adjoint else s.help(helpers.gather_rows, x, b, permutation)

    load()
    for lower in (True, False):
        _substitute(s, t, x, lower, adjoint, unit=lower != adjoint)
    s.help(helpers.find_extreme, t.diagonal, extreme := s.matrix(s.integer, 1))
    with s.when(extreme):
        load()
        for lower in (True, False):
            s.help(helpers.substitution(lower, adjoint, lower != adjoint), t, x)
    if adjoint:
        s.help(helpers.scatter_rows, out, x, permutation)


def banded_solve(s: Script, ab: Block, b: Block, out: Block, info: Block, *, lower: int) -> None:
    (bands, n), r, x = ab.shape, b.shape[1], s.by_columns(b)
    if bands == 3 and lower == 1 and n > 1:
        rows = s.by_columns(ab.T).T
        s.call(Fortran.GTSV, n, r, rows[2:, :], rows[1:, :], rows[:, 1:], x, n, info)
    else:
        work, swaps = s.matrix(ab.dtype, lower + bands, n), s.matrix(s.integer, n)
        s.copy(work[lower:, :], ab)
        s.call(Fortran.GBSV, n, lower, bands - 1 - lower, r, *work.fortran, swaps, x, n, info)
        with s.when(info, nonzero=False):
            s.help(helpers.find_extreme, work[bands - 1 : bands, :], info)
    s.copy(out, x)


def cholesky(s: Script, a: Block, out: Block, info: Block) -> None:
    s.copy(out, a)
    s.clear_below(out.T)
    s.call(Fortran.POTRF, "U", a.shape[0], *out.fortran, info)
    s.help(helpers.fail_earlier, out.diagonal, info)  # OpenBLAS takes NaN for a positive pivot


def _take_r(s: Script, r: Block, reflected: Block) -> None:
    s.copy(r, reflected[: r.shape[0], :])
    s.clear_below(r)


def qr(s: Script, a: Block, *results: Block, vectors: Vectors) -> None:
    """geqrt factors each panel recursively, where geqrf goes column by column."""
    (m, n), k, inner, x = a.shape, min(a.shape), results[-1].shape[0], s.by_columns(a)
    width = min(k, _REFLECTIONS)
    t, work = s.matrix(a.dtype, width, k), s.matrix(a.dtype, width * max(n, inner))
    s.call(Fortran.GEQRT, m, n, width, x, m, t, width, work, s.matrix(s.integer, 1))
    _take_r(s, results[-1], x)
    if vectors == "none":
        return
    q = s.matrix(a.dtype, m, inner)
    s.call(Fortran.LASET, "A", m, inner, 0.0, 1.0, q, m)
    for j in reversed(range(0, k, width)):
        sizes = m - j, inner - j, min(k - j, width)
        s.call(Fortran.LARFB, *"LNFC", *sizes, x[j:, j:], m, t[:, j:], width, q[j:, j:], m, work, inner)
    s.copy(results[0], q)


def pivoted_qr(s: Script, a: Block, *results: Block, vectors: Vectors) -> None:
    (m, n), k, (r, order) = a.shape, min(a.shape), results[-2:]
    inner, tau, ignored = r.shape[0], s.matrix(a.dtype, k), s.matrix(s.integer, 1)
    x, work = s.matrix(a.dtype, m, max(n, inner)), _workspace(s, a, (PANEL + 2) * (max(n, inner) + 1))
    s.copy(x[:, :n], a)
    zeros = replace(order, dtype=np.dtype(f"f{order.dtype.itemsize}"))  # they leave every column free to move
    s.call(Fortran.LASET, "A", n, 1, 0.0, 0.0, zeros, n)
    s.call(Fortran.GEQP3, m, n, x, m, order, tau, *work, *_reals(s, a, 2 * n), ignored)
    s.help(helpers.add, order, numbers=(-1,))
    _take_r(s, r, x[:, :n])
    if vectors != "none":
        s.call(Fortran.ORGQR, m, inner, k, x, m, tau, *work, ignored)
        s.copy(results[0], x[:, :inner])


# LAPACK may hang on a matrix that is not finite, so the spectral drivers fail it unseen.


def _is_shared(s: Script, a: Block) -> bool:
    return (
        s.shared and a.shape[0] == a.shape[1] and a.shape[0] in _SHARED_SPECTRUM and native.thread_count() > 1
    )


def _made_safe(s: Script, x: Block, info: Block) -> Block:
    """Brings `x` into range, or clears it if it has failed. Gives the real factor that was taken out."""
    with s.when(info):
        s.call(Fortran.LASET, "A", *x.shape, 0.0, 0.0, *x.fortran)
    s.help(helpers.into_range, x.T, unit := s.matrix(real_of(x.dtype), 1))
    return unit


def _multiply(s: Script, *products: tuple[Block, Block, Block]) -> None:
    """For each `(out, left, right)`, all square, out = left right. Only `out` is in C order."""
    n = products[0][0].shape[0]
    share = (native.blas_shares(n, n**3) or [n])[0]
    s.stage()
    for (out, left, right), start in itertools.product(products, range(0, n, share)):
        s.task()
        rows = out[start : start + share, :].T
        s.call(Fortran.GEMM, *"TT", *rows.shape, n, 1.0, right, n, left[start:, :], n, 0.0, rows, n)
    s.stage()


def _shared_eigh(s: Script, x: Block, w: Block, v: Block, info: Block, *spaces: Block | int) -> None:
    """The steps of syevd."""
    n = x.shape[0]
    unit, e, tau, z = (
        _made_safe(s, x, info),
        s.matrix(w.dtype, n),
        s.matrix(x.dtype, n),
        s.matrix(x.dtype, n, n),
    )
    panels, status, ignored = _workspace(s, x, PANEL * n), s.matrix(s.integer, 1), s.matrix(s.integer, 1)
    s.call(Fortran.SYTRD, "L", n, x, n, w, e, tau, *panels, ignored)
    s.stage()
    s.call(Fortran.STEDC, "I", n, w, e, z, n, *spaces, status, dtype=x.dtype)
    s.task()
    s.call(Fortran.ORGTR, "L", n, x, n, tau, *panels, ignored)
    _multiply(s, (v, x, z))
    s.call(Fortran.SCAL, n, unit, w, 1)
    with s.when(status):
        s.help(helpers.add, info, numbers=(1,))


def eigh_workspace(n: int, vectors: bool) -> int:
    """LAPACK's least, and room for panels."""
    return 2 * n * n * vectors + (PANEL + 8) * n + 8


def eigh(s: Script, a: Block, w: Block, *rest: Block, vectors: bool) -> None:
    n, x, info = a.shape[0], s.by_columns(a), rest[-1]
    s.clear_below(x.T)  # what is not used need not be finite
    if is_complex(a.dtype):
        s.call(Fortran.LASET, "A", 1, n, 0.0, 0.0, x.diagonal.part(1), 2 * (n + 1))
    s.help(helpers.screen, x.T, info)
    length = eigh_workspace(n, vectors)
    work, integers = _workspace(s, a, length), (s.matrix(s.integer, 5 * n + 3), 5 * n + 3)
    reals = _workspace(s, w, length) if is_complex(a.dtype) else ()
    if vectors and _is_shared(s, a):
        return _shared_eigh(s, x, w, rest[0], info, *work, *reals, *integers)
    with s.when(info, nonzero=False):
        s.call(Fortran.SYEVD, "NV"[vectors], "L", n, x, n, w, *work, *reals, *integers, info)
    if vectors:
        s.copy(rest[0], x)


def _shared_svd(s: Script, a: Block, u: Block, values: Block, vh: Block, info: Block) -> Block:
    """The steps of gesdd for a real square matrix. Gives the flag of their failure."""
    n, q = a.shape[0], s.by_columns(a)
    unit, (e, left_tau, right_tau) = _made_safe(s, q, info), (s.matrix(a.dtype, n) for _ in range(3))
    p, left, right = (s.matrix(a.dtype, n, n) for _ in range(3))
    panels, status, unused = _workspace(s, a, 2 * PANEL * n), s.matrix(s.integer, 1), s.matrix(s.integer, 1)
    spaces = s.matrix(a.dtype, 3 * n * n + 4 * n), s.matrix(s.integer, 8 * n)
    s.call(Fortran.GEBRD, n, n, q, n, values, e, left_tau, right_tau, *panels, unused)
    s.stage()
    s.call(Fortran.BDSDC, *"UI", n, values, e, left, n, right, n, unused, unused, *spaces, status)
    s.task()
    s.copy(p, q)
    s.call(Fortran.ORGBR, "Q", n, n, n, q, n, left_tau, *panels, unused)
    s.call(Fortran.ORGBR, "P", n, n, n, p, n, right_tau, *panels, unused)
    _multiply(s, (u, q, left), (vh, right, p))
    s.call(Fortran.SCAL, n, unit, values, 1)
    return status


def svd_workspace(m: int, n: int, wanted: bool) -> int:
    return (5 * min(m, n) ** 2 + m * n) * wanted + (PANEL + 16) * (m + n)


def svd(s: Script, a: Block, *results: Block, vectors: Vectors) -> None:
    (m, n), k, info, wanted = a.shape, min(a.shape), results[-1], vectors != "none"
    bases = [results[0], results[2]] if wanted else [a[:1, :1]] * 2
    x, u, vh = (s.matrix(a.dtype, *like.shape) for like in (a, *bases))
    length = svd_workspace(m, n, wanted)
    spaces: tuple[Argument, ...] = *_workspace(s, a, length), *_reals(s, a, 2 * length)
    problem: tuple[Argument, ...] = m, n, x, m, results[wanted], *u.fortran, *vh.fortran, *spaces
    job = {"none": "N", "reduced": "S", "complete": "A"}[vectors]

    def attempt(routine: native.Fortran, *arguments: Argument) -> None:
        s.copy(x, a)
        s.call(routine, *arguments, info)
        if wanted:
            s.copy(bases[0], u)
            s.copy(bases[1], vh)

    s.help(helpers.screen, a, info)
    if wanted and not is_complex(a.dtype) and _is_shared(s, a):
        failed = _shared_svd(s, a, *results)
    else:
        with s.when(info, nonzero=False):
            attempt(Fortran.GESDD, job, *problem, s.matrix(s.integer, 8 * k))
        failed = info
    with s.when(failed):  # divide and conquer fails on some matrices that the QR iteration does not
        s.help(helpers.screen, a, info)
        with s.when(info, nonzero=False):
            attempt(Fortran.GESVD, job, job, *problem)


def svd_if_flagged(s: Script, a: Block, *results: Block, vectors: Vectors) -> None:
    """For the matrices that Jacobi's method has left flagged, which are those of low rank."""
    with s.when(results[-1]):
        svd(s, a, *results, vectors=vectors)


def eig(s: Script, a: Block, w: Block, *rest: Block, vectors: bool) -> None:
    n, x, info, real = a.shape[0], s.by_columns(a), rest[-1], not is_complex(a.dtype)
    parts = [s.matrix(a.dtype, n).T for _ in range(2)] if real else [w]
    unit, v = s.matrix(w.dtype, 1), s.matrix(a.dtype, *((n, n) if vectors else (1, 1)))
    spaces: tuple[Argument, ...] = *_workspace(s, a, 2 * PANEL * (n + 2 * PANEL)), *_reals(s, a, 2 * n)
    s.help(helpers.screen, a, info)
    with s.when(info, nonzero=False):
        s.help(helpers.into_range, x.T, unit)
        s.call(Fortran.GEEV, "N", "NV"[vectors], n, x, n, *parts, v, 1, *v.fortran, *spaces, info)
        if real:
            s.copy(w.part(0), parts[0])
            s.copy(w.part(1), parts[1])
        if vectors and real:
            s.help(helpers.pair_up, rest[0], v, parts[1])
        elif vectors:
            s.copy(rest[0], v)
        s.call(Fortran.SCAL, n, unit, w, 1)


def schur(s: Script, a: Block, t: Block, z: Block, info: Block) -> None:
    n, x, unused = a.shape[0], s.by_columns(a), s.matrix(s.integer, 1)
    w, basis = s.matrix(a.dtype, n), s.matrix(a.dtype, n, n)
    spaces: tuple[Argument, ...] = *_workspace(s, a, PANEL * n), *_reals(s, a, n), unused
    s.help(helpers.screen, a, info)
    with s.when(info, nonzero=False):
        s.call(Fortran.GEES, *"VN", 0, n, x, n, unused, w, basis, n, *spaces, info)
    s.copy(t, x)
    s.copy(z, basis)
