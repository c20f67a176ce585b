"""Textbook factorizations, generated so that each lane of a vector works on its own small matrix.

Every function takes the builder, the op's operands and results, scratch memory, sizes and options.
The operands are copies, and may be overwritten.
No lane's result depends on its neighbours. See Golub and Van Loan, Matrix Computations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from pullback.extend import native, real_of
from pullback.linalg.cpu.numbers import Batch, Index, Matrix, Number, Sum

Builder = native.Builder
Value = native.Value

_SWEEPS = 40  # Jacobi's method needs about 8


@contextmanager
def _elements(b: Builder, x: Matrix) -> Iterator[tuple[Value, Value]]:
    with b.loop(0, x.rows, once=True) as i, b.loop(0, x.columns, once=True) as j:
        yield i, j


def filled(b: Builder, x: Matrix, element: Callable[[Value, Value], Number | Value]) -> Matrix:
    """`x`, with `element(i, j)` in each place."""
    with _elements(b, x) as (i, j):
        x[i, j] = element(i, j)
    return x


def _whole(b: Builder, like: Batch, value: Index = 0) -> native.Variable:
    return b.variable(b.value(value).spread(like.lanes))


def _flag(info: native.Variable, failed: Value, step: Value) -> None:
    info.value = (failed & (info.value == 0)).select(step + 1, info.value)


def _swap_rows(b: Builder, k: Value, chosen: Value, *matrices: Matrix) -> None:
    """Row `k` with a later one, which each lane chooses."""
    with b.loop(k + 1, matrices[0].rows) as i, b.when((swaps := chosen == i).any()):
        for y in matrices:
            with b.loop(0, y.columns, once=True) as j:
                y[k, j], y[i, j] = y[i, j].where(swaps, y[k, j]), y[k, j].where(swaps, y[i, j])


def _eliminate(b: Builder, x: Matrix, k: Value) -> None:
    """Put the multipliers below the pivot `k`, and reduce the rest. A zero pivot changes nothing."""
    pivot = x[k, k].where(x[k, k].size() != 0, 1)
    with b.loop(k + 1, x.rows) as i:
        x[i, k] = factor = x[i, k] / pivot
        with b.loop(k + 1, x.columns) as j:
            x[i, j] = x[i, j].plus(-factor, x[k, j])


def lu(
    b: Builder,
    a: Batch,
    packed: Batch,
    pivots: Batch,
    permutation: Batch,
    status: Batch,
    _: Batch,
    m: Value,
    n: Value,
) -> None:
    x, info = filled(b, Matrix(packed, m, n), lambda i, j: a.at(i * n + j)), _whole(b, a)
    order = filled(b, Matrix(permutation, m, 1), lambda i, _: i)
    with b.loop(0, m.intrinsic("smin", n), once=True) as k:
        best, row = b.variable(x[k, k].size()), _whole(b, a, k)
        with b.loop(k + 1, m) as i:
            larger = (size := x[i, k].size()) > best.value
            row.value, best.value = larger.select(i, row.value), larger.select(size, best.value)
        pivots.put(k, row.value)
        _swap_rows(b, k, row.value, x, order)
        _flag(info, best.value == 0, k)
        _eliminate(b, x, k)
    status.put(0, info.value)


def full_pivot_lu(
    b: Builder, a: Batch, packed: Batch, rows: Batch, columns: Batch, _: Batch, m: Value, n: Value
) -> None:
    x = filled(b, Matrix(packed, m, n), lambda i, j: a.at(i * n + j))
    orders = [filled(b, Matrix(order, size, 1), lambda i, _: i) for order, size in ((rows, m), (columns, n))]
    with b.loop(0, m.intrinsic("smin", n), once=True) as k:
        best, row, column = b.variable(x[k, k].size()), _whole(b, a, k), _whole(b, a, k)
        with b.loop(k, m, once=True) as i, b.loop(k, n, once=True) as j:
            size = x[i, j].size()
            larger = (size > best.value) | ((size != size) & (best.value == best.value))
            for variable, value in ((row, i), (column, j), (best, size)):
                variable.value = larger.select(value, variable.value)
        _swap_rows(b, k, row.value, x, orders[0])
        _swap_rows(b, k, column.value, x.T, orders[1])
        _eliminate(b, x, k)


def substitute(b: Builder, t: Matrix, x: Matrix, lower: bool, conj: bool, unit: bool) -> None:
    """Solve in place with the `lower` or upper triangle of `t`, or of its conjugate."""
    n = x.rows
    with b.loop(0, n, once=True) as step:
        j = step if lower else n - 1 - step
        if not unit:
            pivot = t[j, j].conj(conj)
            with b.loop(0, x.columns, once=True) as c:
                x[j, c] = x[j, c] / pivot
        with b.loop(*((j + 1, n) if lower else (0, j))) as i:
            factor = -t[i, j].conj(conj)
            with b.loop(0, x.columns, once=True) as c:
                x[i, c] = x[i, c].plus(factor, x[j, c])


def lu_substitute(
    b: Builder,
    packed: Batch,
    permutation: Batch,
    rhs: Batch,
    out: Batch,
    work: Batch,
    n: Value,
    r: Value,
    adjoint: bool,
) -> None:
    def place(i: Value, j: Value, permuted: bool) -> Value:
        row = permutation.at(i).real.astype(i.dtype).intrinsic("umin", n - 1) if permuted else i
        return row * r + j

    x = filled(b, Matrix(work, n, r), lambda i, j: rhs.at(place(i, j, not adjoint)))
    t = Matrix(packed, n, n)
    for lower in (True, False):
        substitute(b, t.T if adjoint else t, x, lower, adjoint, unit=lower != adjoint)
    with _elements(b, x) as (i, j):
        out.put(place(i, j, adjoint), x[i, j])


def triangular_solve(
    b: Builder, a: Batch, rhs: Batch, out: Batch, work: Batch, m: Value, n: Value, *options: bool
) -> None:
    left, lower, adjoint, unit = options

    def place(i: Value, j: Value) -> Value:
        return i * n + j if left else j * n + i  # x t = b is t^T x^T = b^T

    x = filled(b, Matrix(work, *((m, n) if left else (n, m))), lambda i, j: rhs.at(place(i, j)))
    t, transposed = Matrix(a, x.rows, x.rows), adjoint == left
    substitute(b, t.T if transposed else t, x, lower != transposed, adjoint, unit)
    with _elements(b, x) as (i, j):
        out.put(place(i, j), x[i, j])


def cholesky(b: Builder, a: Batch, out: Batch, status: Batch, _: Batch, n: Value, __: Value) -> None:
    x, info = Matrix(out, n, n), _whole(b, a)
    with b.loop(0, n, once=True) as j:
        with b.loop(j, n, once=True) as i:
            total = Sum(entry := a.at(i * n + j))
            with b.loop(0, j) as k:
                total.add(x[i, k], x[j, k].conj())
            x[i, j] = entry - total.value
        pivot = x[j, j].real
        _flag(info, ~((pivot > 0) & (pivot < math.inf)), j)
        with b.loop(0, n, once=True) as i:
            root = pivot.intrinsic("sqrt")
            x[i, j] = (x[i, j].where(i > j, 0) / root).where(i != j, x[j, j].like(root))
    status.put(0, info.value)


def scale_of(b: Builder, x: Matrix, rows: tuple[Index, Index], columns: tuple[Index, Index]) -> Value:
    """A power of two near the largest entry of a block, or NaN if one is not finite."""
    zero = b.value(0, real_of(x.cells.dtype)).spread(x.cells.lanes)
    largest, poison, info = b.variable(zero), b.variable(zero), np.finfo(zero.dtype)
    with b.loop(*rows) as i, b.loop(*columns) as j:
        for part in x[i, j].parts:
            largest.value = (abs(part) > largest.value).select(abs(part), largest.value)
            poison.value = part.intrinsic("fmuladd", 0, poison.value)
    power = (largest.value.view(np.dtype(f"i{info.bits // 8}")) & -(1 << info.nmant)).view(zero.dtype)
    return (power == 0).select(float(info.tiny), power) + poison.value


def _reflect(b: Builder, x: Matrix, k: Value, tau: Number, target: Matrix, first: Value) -> None:
    """Apply `1 - tau v v^H` to columns of `target`. `v` is 1 and then what lies below `x[k, k]`."""
    with b.loop(first, target.columns) as j:
        total = Sum(tau)
        with b.loop(k + 1, x.rows) as i:
            total.add(x[i, k].conj(), target[i, j])
        weight = -(tau * (total.value + target[k, j]))
        target[k, j] += weight
        with b.loop(k + 1, x.rows) as i:
            target[i, j] = target[i, j].plus(weight, x[i, k])


def r_of_qr(
    b: Builder, a: Batch, r: Batch, work: Batch, m: Value, n: Value, inner: Value
) -> tuple[Matrix, Matrix]:
    """Householder's reflections, with the signs of LAPACK's larfg."""
    x, taus = Matrix(a, m, n), Matrix(work, n, 1)
    with b.loop(0, m.intrinsic("smin", n), once=True) as k:
        scale = scale_of(b, x, (k, m), (k, k + 1))
        alpha = x[k, k] / scale
        rest = b.variable((alpha - alpha.like(alpha.real)).square())
        with b.loop(k + 1, m) as i:
            rest.value += (x[i, k] / scale).square()
        needed, norm = (
            rest.value != 0,
            alpha.real.intrinsic("fmuladd", alpha.real, rest.value).intrinsic("sqrt"),
        )
        beta = alpha.like(-norm.intrinsic("copysign", alpha.real))
        taus[k, 0] = tau = ((beta - alpha) / beta.real).where(needed, 0)
        with b.loop(k + 1, m) as i:
            x[i, k] = (x[i, k] / scale / (alpha - beta)).where(needed, 0)
        x[k, k] = (beta * scale).where(needed, x[k, k])
        _reflect(b, x, k, tau.conj(), x, k + 1)
    with b.loop(0, inner, once=True) as i, b.loop(0, n, once=True) as j:
        r.put(i * n + j, x[i, j].where(i <= j, 0))
    return x, taus


def qr(b: Builder, a: Batch, q: Batch, r: Batch, work: Batch, m: Value, n: Value, inner: Value) -> None:
    x, taus = r_of_qr(b, a, r, work, m, n, inner)
    basis = filled(b, Matrix(q, m, inner), lambda i, j: i == j)
    with b.loop(m.intrinsic("smin", n) - 1, -1, -1) as k:
        _reflect(b, x, k, taus[k, 0], basis, k)


# Jacobi's methods


def _normalized(b: Builder, x: Matrix) -> Value:
    """Bring the largest entry near 1, and give the factor that was taken out."""
    scale = scale_of(b, x, (0, x.rows), (0, x.columns))
    filled(b, x, lambda i, j: x[i, j] * (1 / scale))
    return scale


def _sweeps(b: Builder, like: Batch, n: Value, visit: Callable[[Value, Value], Value]) -> Value:
    """Visit each pair of columns, until no lane rotates any. Gives the lanes that still did at the limit."""
    still = b.value(False, np.dtype(bool)).spread(like.lanes)
    moved, sweep = b.variable(still), b.variable(0)
    with b.repeat() as proceed:
        moved.value = still
        with b.loop(0, n) as p, b.loop(p + 1, n) as q:
            moved.value |= visit(p, q)
        sweep.value += 1
        proceed(moved.value.any() & (sweep.value < _SWEEPS))
    return moved.value


def _rotate(
    b: Builder, x: Matrix, rows: Index, p: Value, q: Value, gap: Value, g: Number, active: Value
) -> Value:
    """Rotate two columns so as to clear `g`, their Gram matrix's corner. Gives how far its diagonal moves."""
    half = 0.5 * gap
    t = 1 / (half + half.intrinsic("fmuladd", half, g.square()).intrinsic("sqrt").intrinsic("copysign", half))
    t = active.select(t, 0)
    c = 1 / (t * t).intrinsic("fmuladd", g.square(), 1).intrinsic("sqrt")
    s = g * (t * c)
    with b.loop(0, rows, once=True) as i:
        first, second = x[i, p], x[i, q]
        x[i, p], x[i, q] = (first * c).plus(-s.conj(), second), (second * c).plus(s, first)
    return t * g.square()


def _rank(b: Builder, like: Batch, n: Value, j: Value, key: Callable[[Value], Value]) -> Value:
    """Where item `j` goes in ascending order."""
    place, mine = _whole(b, like), key(j)
    with b.loop(0, n, once=True) as i:
        place.value += ((key(i) < mine) | ((key(i) == mine) & (i < j))).astype(j.dtype)
    return place.value


def eigh(b: Builder, a: Batch, w: Batch, v: Batch | None, status: Batch, work: Batch, n: Value) -> None:
    def entry(i: Value, j: Value) -> Number:
        z = a.at(i.intrinsic("smax", j) * n + i.intrinsic("smin", j))
        return z.where(i > j, z.conj().where(i < j, z.like(z.real)))

    x = filled(b, Matrix(work, n, n), entry)
    scale, negligible = _normalized(b, x), float(np.finfo(real_of(a.dtype)).eps / 8) ** 2
    if v:  # the vectors are further rows, so one loop rotates both
        basis = filled(b, Matrix(x.rest, n, n), lambda i, j: i == j)

    def visit(p: Value, q: Value) -> Value:
        g, first, second = x[p, q], x[p, p].real, x[q, q].real
        with b.when((active := g.square() > negligible).any()):
            shift = _rotate(b, x, 2 * n if v else n, p, q, second - first, g, active)
            with b.loop(0, n, once=True) as i:
                x[p, i], x[q, i] = x[i, p].conj(), x[i, q].conj()
            x[p, p], x[q, q] = first - shift, second + shift
            x[p, q], x[q, p] = g.where(~active, 0), g.conj().where(~active, 0)
        return active

    status.put(0, _sweeps(b, a, n, visit) | (scale != scale))
    with b.loop(0, n, once=True) as j:
        place = _rank(b, a, n, j, lambda i: x[i, i].real)
        w.put(place, x[j, j].real * scale)
        if v:
            with b.loop(0, n, once=True) as i:
                v.put(i * n + place, basis[i, j])


def eigenvalues(b: Builder, a: Batch, w: Batch, status: Batch, work: Batch, n: Value) -> None:
    eigh(b, a, w, None, status, work, n)


def svd(
    b: Builder,
    a: Batch,
    u: Batch | None,
    s: Batch,
    vh: Batch | None,
    status: Batch,
    work: Batch,
    m: Value,
    n: Value,
    wide: bool,
) -> None:
    """Rotates the columns of `a`, or of its adjoint if `wide`, until they are orthogonal."""
    rows, k = (n, m) if wide else (m, n)
    x = filled(b, Matrix(work, rows, k), lambda i, j: a.at(j * n + i if wide else i * n + j).conj(wide))
    scale, info = _normalized(b, x), np.finfo(real_of(a.dtype))
    basis = Matrix(x.rest, k, k)
    if u:
        filled(b, basis, lambda i, j: i == j)
    # A column whose square is below this is rounding noise, or too small to multiply by another's.
    least = max(float(info.eps) ** 2, 4 * math.sqrt(info.tiny) / float(info.eps))
    tolerance = rows.astype(scale.dtype) * float(info.eps) ** 2

    def gram(p: Value, q: Value) -> tuple[Value, Value, Number]:
        totals = [Sum(x[0, p]) for _ in range(3)]
        with b.loop(0, rows, once=True) as i:
            column = {0: x[i, p], 1: x[i, q]}
            for total, (left, right) in zip(totals, ((0, 0), (1, 1), (0, 1))):
                total.add(column[left].conj(), column[right])
        return totals[0].value.real, totals[1].value.real, totals[2].value

    def visit(p: Value, q: Value) -> Value:
        first, second, g = gram(p, q)
        active = (g.square() > tolerance * first * second) & (first > least) & (second > least)
        with b.when(active.any()):
            _rotate(b, x, rows + k if u else rows, p, q, second - first, g, active)
        return active

    hard, norms = b.variable(_sweeps(b, a, k, visit)), Matrix(basis.rest, k, 1)
    with b.loop(0, k, once=True) as j:
        square = gram(j, j)[0]
        norms[j, 0] = square.intrinsic("sqrt")
        hard.value |= ~(square > least)
    status.put(0, hard.value)
    with b.loop(0, k, once=True) as j:
        place, norm = _rank(b, a, k, j, lambda i: -norms[i, 0].real), norms[j, 0].real
        s.put(place, norm * scale)
        if u and vh:
            left, right = (basis, x) if wide else (x, basis)
            with b.loop(0, m, once=True) as i:
                u.put(i * k + place, left[i, j] if wide else left[i, j] / norm)
            with b.loop(0, n, once=True) as i:
                vh.put(place * n + i, (right[i, j] / norm if wide else right[i, j]).conj())


def singular_values(
    b: Builder, a: Batch, s: Batch, status: Batch, work: Batch, m: Value, n: Value, wide: bool
) -> None:
    svd(b, a, None, s, None, status, work, m, n, wide)
