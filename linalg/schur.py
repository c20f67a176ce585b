"""Sylvester's equation, and roots, logarithms and eigenvectors of any matrix, in its Schur basis.

The basis is held fixed. In it the matrix is triangular, though its tangent is not. So each op here reads the
upper triangle for its value, and has the derivatives of the function of whole matrices.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    COMPLEX,
    Failure,
    Spec,
    add_tangents,
    broadcast_shapes,
    complex_of,
    guard,
    is_complex,
)
from pullback.linalg import primitives
from pullback.linalg.algebra import (
    column,
    diagonal_of,
    eps,
    identity,
    indices,
    largest,
    nonzero,
    offsets,
    power_of_two_near,
    row,
)
from pullback.linalg.arguments import ArrayLike, checked, inexact, matrices
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.exponential import define_frechet
from pullback.linalg.solvers import substitute
from pullback.linalg.spectra import converged, paired
from pullback.linalg.ties import degenerate, own_rounding, resolution

_sylvester = rule_op(
    "upper_sylvester", 2, 2, 2, dtypes=COMPLEX
)  # (t, s, c, of_root): the x with t x + x s = c
_root = rule_op("upper_sqrtm", 2, dtypes=COMPLEX)
_logarithm = rule_op("upper_logm", 2, dtypes=COMPLEX)

# log(1 + x) is the integral of x / (1 + c x) over c from 0 to 1. Within this norm of x, the error of Gauss's
# rule shrinks by 190 with each node, and so is below rounding.
_NEAR_ONE, _NODES = 0.25, 8
_NULL_ROOT = 32  # times the root of the precision: the root of an eigenvalue that is only rounding
_SHARED = 8  # roundings of a matrix's entries, within which its eigenvalue is that of another
_NEARLY_SHARED = Failure(
    RuntimeWarning,
    "solve_sylvester: a nearly shares an eigenvalue with -b, so x has few correct digits or none; shift a",
)
_DEFECTIVE = "is defective at or near a zero or negative eigenvalue"


class _Schur(NamedTuple):
    """`a = unit z t z^H`, where only `t` has a derivative."""

    t: Tensor
    z: Tensor
    unit: Tensor

    @classmethod
    def of(cls, name: str, a: Tensor) -> _Schur:
        unit = power_of_two_near(largest(a, (-2, -1)))
        a = (a / unit).astype(complex_of(a.dtype))
        t, z, info = primitives.schur(a.detach())
        t, z = converged(name, t, z, info | ~pb.all(pb.isfinite(a), axis=(-2, -1)))
        return cls(t + z.mH @ (a - a.detach()) @ z, z, unit)

    def principal(self, a: Tensor) -> tuple[Tensor, Tensor]:
        """`t` with its values off the edge of the branch cut, and which of them are zero within rounding.

        Those become positive. A negative value whose imaginary part is only rounding lies above the cut.
        """
        w = diagonal_of(self.t.detach())
        noise = own_rounding(a.detach() / self.unit, self.z, w, self.z)
        null, on_cut = abs(w) <= noise, (w.real < 0) & (abs(w.imag) <= noise)
        moved = pb.where(null, abs(w) + noise * (eps(w) / resolution(w)), pb.where(on_cut, w.real, w))
        return pb.where(offsets(a) == 0, self.t - row(w) + row(moved), self.t), null

    def reach(self, a: Tensor) -> Tensor:
        """The size of the entries of `a` that make up each eigenvalue."""
        return paired(abs(self.z), abs(a.detach()) @ abs(self.z))

    def restored(self, name: str, x: Tensor, like: Tensor) -> Tensor:
        """`z x z^H`, which must be real if `like` is."""
        result = self.z @ x @ self.z.mH
        if is_complex(like.dtype):
            return result
        unreal = largest(result.imag, (-2, -1)) > math.sqrt(eps(x)) * pb.maximum(largest(result, (-2, -1)), 1)
        problem = "has a negative eigenvalue, so the result is not real; pass a complex matrix, as in a + 0j"
        return checked(result.real, unreal[..., 0, 0], name, problem)


@_sylvester.def_decomposition
def _sylvester_value(t: Tensor, s: Tensor, c: Tensor, *, of_root: bool) -> Tensor:
    """Bartels and Stewart's substitution: column j of x solves (t + s[j, j]) x[:, j] = what is left of c.

    An entry whose pivot is zero is taken to be zero. For the root of a singular matrix, that keeps the rank.
    """
    huge = float(np.finfo(c.dtype).max) ** 0.4  # beside operands of about 1; a division may square it
    if not c.size:
        return c

    def solve_column(left: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        pivots = column(diagonal_of(t)) + column(column(diagonal_of(s)[..., j]))
        shifted = pb.where(offsets(t) == 0, pb.where(pivots == 0, huge, pivots), t)
        x = substitute(shifted, column(left[..., j]), lower=False)
        return left - x * row(s[..., j, :]), x[..., 0]

    return pb.moveaxis(pb.scan(solve_column, c, pb.arange(s.shape[-1]))[1], 0, -1)


@_sylvester.def_jvp
def _sylvester_jvp(
    tangents: Tangents, x: Tensor, t: Tensor, s: Tensor, c: Tensor, *, of_root: bool
) -> Tensor:
    """t x + x s = c, so t dx + dx s = dc - dt x - x ds."""
    dt, ds, dc = tangents
    drift = add_tangents(dc, None if dt is None else -(dt @ x), None if ds is None else -(x @ ds))
    assert drift is not None
    if of_root and dt is not None:
        w = abs(diagonal_of(t.detach()))
        message = "sqrtm: a second derivative at a singular matrix may be wrong, unless hermitian=True"
        drift = guard(drift, row(w <= _NULL_ROOT * math.sqrt(eps(w)) * largest(w)), degenerate(message))
    return _sylvester(t, s, drift, of_root=of_root)


@_sylvester.def_transpose(2)
def _sylvester_transpose(ct: Tensor, t: Tensor, s: Tensor, c: Spec, *, of_root: bool) -> Tensor:
    return _sylvester(s, t, ct.mH, of_root=of_root).mH  # t^H y + y s^H = ct is s y^H + y^H t = ct^H


@_root.def_decomposition
def _root_value(t: Tensor) -> Tensor:
    """The roots of the two diagonal blocks, as one batch, and from them the block above."""
    n = t.shape[-1]
    if n < 2:
        return pb.sqrt(t)
    half = (n + 1) // 2
    if n % 2:
        t = pb.pad(t, [*[(0, 0)] * (t.ndim - 2), (0, 1), (0, 1)])
        t = t + (offsets(t) == 0) * (pb.arange(n + 1) == n)
    first, second = pb.unstack(_root_value(pb.stack([t[..., :half, :half], t[..., half:, half:]])))
    top = pb.concat([first, _sylvester(first, second, t[..., :half, half:], of_root=True)], axis=-1)
    return pb.concat([top, pb.concat([pb.zeros_like(first), second], axis=-1)], axis=-2)[..., :n, :n]


@_logarithm.def_decomposition
def _logarithm_value(t: Tensor) -> Tensor:
    """Take square roots until the matrix is near the identity. Each halves the logarithm."""
    if not t.size:
        return t
    eye = identity(t)

    def is_far(state: tuple[Tensor, Tensor]) -> Tensor:
        distance = pb.sum(abs(state[0] - eye), axis=-2)
        return pb.any((distance > _NEAR_ONE) & pb.isfinite(distance)) & pb.isfinite(state[1])

    start = t, pb.ones((), t.real.dtype)
    near, factor = pb.while_loop(is_far, lambda state: (_root(state[0]), 2 * state[1]), start)
    x = near - eye
    nodes, weights = (part.tolist() for part in np.polynomial.legendre.leggauss(_NODES))
    terms = (w / 2 * substitute(eye + (c + 1) / 2 * x, x, lower=False) for c, w in zip(nodes, weights))
    return pb.where(offsets(t) == 0, pb.log(row(diagonal_of(t))), factor * add_tangents(*terms))


_sylvester.def_infer(lambda t, s, c, *, of_root: c)
_root.def_infer(lambda t: t)
_root.def_jvp(lambda tangents, x, t: _sylvester(x, x, tangents[0], of_root=True))  # from x x = t
define_frechet(_logarithm, rule_op("upper_logm_frechet", 2, 2, dtypes=COMPLEX))


def eig_by_schur(a: Tensor, vectors: bool) -> tuple[Tensor, ...]:
    """The results of `primitives.eig`. Vector j is z x, where (t - w[j]) x = 0 and x ends with a 1 at j."""
    unit = power_of_two_near(largest(a, (-2, -1)))
    t, z, info = primitives.schur((a / unit).astype(complex_of(a.dtype)))
    w, place = diagonal_of(t), indices(a, a.shape[-1])

    def solve_column(_: None, j: Tensor) -> tuple[None, Tensor]:
        gap, least = w - column(w[..., j]), eps(w) * nonzero(largest(w))
        pivots = pb.where(place < j, pb.where(abs(gap) < least, least, gap), 1)
        end = pb.broadcast_to(column(place == j).astype(t.dtype), (*w.shape, 1))
        return None, substitute(pb.where(offsets(t) == 0, row(pivots), t), end, lower=False)[..., 0]

    results = [w * unit[..., 0]]
    if vectors:
        x = pb.moveaxis(pb.scan(solve_column, None, place)[1], 0, -1)
        v = z @ (x / largest(x, -2))
        results.append(v / pb.sqrt(row(paired(v, v).real)))
    finite = pb.all(pb.isfinite(results[-1] if vectors else t), axis=(-2, -1))
    return *results, info | ~finite | ~pb.all(pb.isfinite(a), axis=(-2, -1))


def _has_no_root(form: _Schur, t: Tensor, root: Tensor) -> Tensor:
    """Whether `root` is far from squaring to `t`. In this basis its terms may cancel by luck."""
    root, t = (form.z @ x.detach() @ form.z.mH for x in (root, t))
    return ~(largest(root @ root - t, (-2, -1)) <= math.sqrt(eps(t)) * largest(t, (-2, -1)))[..., 0, 0]


def principal_root(a: Tensor, name: str = "sqrtm") -> Tensor:
    """The square root whose eigenvalues have real parts that are not negative."""
    form = _Schur.of(name, a)
    t, _ = form.principal(a)
    root = _root(t)
    root = checked(root, _has_no_root(form, t, root), name, f"{_DEFECTIVE}, and has no accurate root")
    return form.restored(name, root, a) * pb.sqrt(form.unit)


def principal_logarithm(a: Tensor) -> Tensor:
    """The logarithm whose eigenvalues have imaginary parts in (-pi, pi]."""
    form = _Schur.of("logm", a)
    t, null = form.principal(a)
    t = checked(t, pb.any(null, axis=-1), "logm", "is singular, and has no logarithm")
    failed = pb.any(diagonal_of(t).real < 0, axis=-1) & _has_no_root(form, t, _root(t.detach()))
    t = checked(t, failed, "logm", f"{_DEFECTIVE}, and has no accurate logarithm")
    return form.restored("logm", _logarithm(t), a) + pb.log(form.unit) * identity(a)


@public
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Tensor:
    """The `x` with `a @ x + x @ b = q`. Batches broadcast."""
    name = "solve_sylvester"
    a, b, q = inexact(name, a, b, q)
    a, b, q = matrices(name, a, square=True), matrices(name, b, square=True), matrices(name, q)
    if q.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise pb.ShapeError(f"{name}: q must have a's rows and b's columns; got {a.spec}, {b.spec}, {q.spec}")
    left, right = _Schur.of(name, a), _Schur.of(name, b)
    unit = pb.maximum(left.unit, right.unit)
    operands = left.t * (left.unit / unit), right.t * (right.unit / unit), left.z.mH @ (q / unit) @ right.z
    batch = broadcast_shapes(name, *(x.shape[:-2] for x in operands))
    t, s, c = (pb.broadcast_to(x, batch + x.shape[-2:]) for x in operands)
    mine, theirs = column(diagonal_of(t.detach())), row(diagonal_of(s.detach()))
    noise = (column(left.reach(a)) + row(right.reach(b))) / unit
    x = left.z @ _sylvester(t, s, c, of_root=False) @ right.z.mH
    # Far from a normal matrix, rounding parts equal eigenvalues. Then q drowns in the terms that make it up.
    terms = abs(a / unit).detach() @ abs(x.detach()) + abs(x.detach()) @ abs(b / unit).detach()
    size = largest((q / unit).detach(), (-2, -1))
    shared = (abs(mine + theirs) <= _SHARED * eps(t) * noise) | (_SHARED * eps(t) * terms > size)
    singular = pb.any(shared, axis=(-2, -1))
    x = guard(x, (eps(t) ** 0.75 * terms > size) & ~singular[..., None, None], _NEARLY_SHARED)
    x = checked(x, singular, name, "a shares an eigenvalue with -b, so x is not unique")
    return x if is_complex(q.dtype) else x.real
