"""The factorizations and solves that need backend code, and the conventions of their results.

All map over leading axes, which every operand has in full: the public functions broadcast. Indices are
int32 and count from 0. No implementation raises or waits for a device. A failure comes back in `info`,
one int32 per matrix that is 0 for success; the other results of a failed matrix are then unspecified,
but their indices are in range. Below, `a` is m by n and k = min(m, n).
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from pullback.extend import COMPLEX, INEXACT, Family, MultiPrimitive, Primitive, Spec, complex_of, real_of

Vectors: TypeAlias = Literal["none", "reduced", "complete"]

family = Family("linalg")


def _factorization(name: str) -> MultiPrimitive:
    return family.add(MultiPrimitive(f"linalg.{name}", dtypes=INEXACT, core_ranks=(2,)))


def _each(a: Spec, *core: int, dtype: np.dtype[np.generic] | None = None) -> Spec:
    """One array of shape `core` for each matrix of `a`."""
    return Spec((*a.shape[:-2], *core), a.dtype if dtype is None else dtype)


def _indices(a: Spec, *core: int) -> Spec:
    return _each(a, *core, dtype=np.dtype(np.int32))


# (lu, pivots, permutation, info), as getrf: a[permutation] = L U, with L's unit diagonal left out of `lu`.
# Step i swapped rows i and pivots[i]. `info` is 1 + the index of the first exactly zero pivot; the factors
# are valid even then.
lu = _factorization("lu_factor")


@lu.def_infer
def _lu(a: Spec) -> tuple[Spec, ...]:
    m, n = a.shape[-2:]
    return a, _indices(a, min(m, n)), _indices(a, m), _indices(a)


# The permutation of `size` rows that the swaps of `pivots` make. A pivot out of range swaps nothing.
pivots_to_permutation = family.add(
    Primitive("linalg.pivots_to_permutation", dtypes=[np.dtype(np.int32)], core_ranks=(1,))
)


@pivots_to_permutation.def_infer
def _pivots_to_permutation(pivots: Spec, *, size: int) -> Spec:
    return pivots.with_shape((*pivots.shape[:-1], size))


# x with a x = b, or a^H x = b if `adjoint`, from the `lu` and `permutation` of a square `a`. `b` is n by r.
# A zero pivot gives infinities or NaN.
lu_solve = family.add(Primitive("linalg.lu_substitute", dtypes=INEXACT, core_ranks=(2, 1, 2)))


@lu_solve.def_infer
def _lu_solve(lu: Spec, permutation: Spec, b: Spec, *, adjoint: bool) -> Spec:
    return b


# x with op(t) x = b if `left`, else x op(t) = b. t is the `lower` or upper triangle of `a`, with ones on
# its diagonal if `unit`; the rest of `a` is never used. op(t) is t^H if `adjoint`, else t. A zero on the
# diagonal gives infinities or NaN.
triangular_solve = family.add(Primitive("linalg.triangular_solve", dtypes=INEXACT, core_ranks=(2, 2)))


@triangular_solve.def_infer
def _triangular_solve(a: Spec, b: Spec, *, left: bool, lower: bool, adjoint: bool, unit: bool) -> Spec:
    return b


# (l, info): a = l l^H, with zeros above the diagonal of `l`. Only the lower triangle of `a` and the real
# part of its diagonal are used. `info` is 1 + the index of the first pivot that is not positive, or is NaN.
cholesky = _factorization("cholesky_factor")


@cholesky.def_infer
def _cholesky(a: Spec) -> tuple[Spec, ...]:
    return a, _indices(a)


# (q, r), or (r,) if `vectors` is "none". `q` has k columns if "reduced" and m if "complete"; `r` has as
# many rows, and zeros below its real diagonal. Signs are those of geqrf's Householder reflections.
qr = _factorization("qr_factor")


@qr.def_infer
def _qr(a: Spec, *, vectors: Vectors) -> tuple[Spec, ...]:
    m, n = a.shape[-2:]
    inner = m if vectors == "complete" else min(m, n)
    r = _each(a, inner, n)
    return (r,) if vectors == "none" else (_each(a, m, inner), r)


# The results of `qr` for a[:, permutation], then `permutation`. As in geqp3, each step takes the remaining
# column of largest norm.
pivoted_qr = _factorization("pivoted_qr_factor")


@pivoted_qr.def_infer
def _pivoted_qr(a: Spec, *, vectors: Vectors) -> tuple[Spec, ...]:
    return *_qr(a, vectors=vectors), _indices(a, a.shape[-1])


# (lu, rows, columns): a[rows][:, columns] = L U, packed as by `lu`. Each step takes the remaining entry of
# largest |re| + |im|, the first in C order at a tie. Once that is zero, the rest of `lu` stays zero.
full_pivot_lu = _factorization("full_pivot_lu_factor")


@full_pivot_lu.def_infer
def _full_pivot_lu(a: Spec) -> tuple[Spec, ...]:
    return a, _indices(a, a.shape[-2]), _indices(a, a.shape[-1])


# In the three spectral decompositions, the phase of each vector is arbitrary, and `info` is nonzero if an
# entry that is used is not finite, or if the iteration did not converge.

# (w, v, info), or (w, info) without `vectors`: a = v diag(w) v^H, with `w` real and ascending. Only the
# lower triangle of `a` and the real part of its diagonal are used.
eigh = _factorization("eigh_factor")


@eigh.def_infer
def _eigh(a: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    w = _each(a, a.shape[-1], dtype=real_of(a.dtype))
    return (w, a, _indices(a)) if vectors else (w, _indices(a))


# (u, s, vh, info), or (s, info) if `vectors` is "none": a = u[:, :k] diag(s) vh[:k], with `s` descending.
# `u` and `vh` are square if "complete", and orthonormal at any rank.
svd = _factorization("svd_factor")


@svd.def_infer
def _svd(a: Spec, *, vectors: Vectors) -> tuple[Spec, ...]:
    m, n = a.shape[-2:]
    k = min(m, n)
    s = _each(a, k, dtype=real_of(a.dtype))
    if vectors == "none":
        return s, _indices(a)
    columns, rows = (m, n) if vectors == "complete" else (k, k)
    return _each(a, m, columns), s, _each(a, rows, n), _indices(a)


# (w, v, info), or (w, info) without `vectors`: a v = v diag(w). Both are always complex, the columns of
# `v` have unit norm, and the order is arbitrary.
eig = _factorization("eig_factor")


@eig.def_infer
def _eig(a: Spec, *, vectors: bool) -> tuple[Spec, ...]:
    v = a.with_dtype(complex_of(a.dtype))
    w = _each(v, a.shape[-1])
    return (w, v, _indices(a)) if vectors else (w, _indices(a))


# (t, z, info): a = z t z^H, with `t` upper triangular and `z` unitary. `a` is complex, with entries of at
# most about 1. `info` is nonzero if the iteration did not converge.
schur = family.add(MultiPrimitive("linalg.schur_factor", dtypes=COMPLEX, core_ranks=(2,)))
schur.def_infer(lambda a: (a, a, _indices(a)))


# (x, info): x with a x = b, where ab[upper + i - j, j] = a[i, j], and `ab` has lower + upper + 1 rows. Its
# corners are never used, and `b` is not empty. `info` is nonzero if a pivot is exactly zero, and may be if
# its reciprocal is out of range.
banded_solve = family.add(MultiPrimitive("linalg.banded_solve", dtypes=INEXACT, core_ranks=(2, 2)))
banded_solve.def_infer(lambda ab, b, *, lower: (b, _indices(b)))


BACKEND_OPS = tuple(family.ops)  # the ops that other modules add are decomposed into these
for _op in BACKEND_OPS:
    _op.groupable = True
