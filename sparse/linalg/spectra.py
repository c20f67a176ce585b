"""`eigsh`, `eigs` and `svds`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import INEXACT, Failure, Spec, as_size, following, guard, is_complex, is_inexact
from pullback.sparse.arrays import as_sparse, is_any_sparse
from pullback.sparse.construction import eye_array
from pullback.sparse.linalg import refinement
from pullback.sparse.linalg.direct import spsolve
from pullback.sparse.linalg.krylov_schur import Search, finite
from pullback.sparse.linalg.operators import (
    LinearOperator,
    Map,
    Space,
    adjoint_of,
    aslinearoperator,
    is_function,
    on_space,
    square_operator,
    tensors_in,
)
from pullback.sparse.linalg.subspaces import invariant_subspace, is_skew, on_rows
from pullback.sparse.linalg.vectors import eps, noise, norm, unit_of
from pullback.sparse.ops import family

Priority = Callable[[Tensor], Tensor]

_BY_MAGNITUDE: dict[str, Priority] = {"LM": abs, "SM": lambda w: -abs(w)}
_OF_HERMITIAN: dict[str, Priority] = {**_BY_MAGNITUDE, "LA": pb.real, "SA": lambda w: -w.real}
_OF_COMPLEX: dict[str, Priority] = {
    **_BY_MAGNITUDE,
    "LR": pb.real,
    "SR": lambda w: -w.real,
    "LI": pb.imag,
    "SI": lambda w: -w.imag,
}
_OF_REAL: dict[str, Priority] = {**_OF_COMPLEX, "LI": lambda w: abs(w.imag), "SI": lambda w: -abs(w.imag)}
_RESOLVED, _ROUNDINGS = 0.01, 1000  # a singular triplet's residual is this part of its value, or is rounding
_UNRESOLVED = Failure(
    RuntimeWarning,
    "svds: some values are so far below the largest that they or their vectors are not resolved; lower k, or "
    "use pb.linalg.svd_truncated",
)
_ENDS_MEET = Failure(
    pb.DegenerateSpectrumWarning,
    "eigsh: both ends reach into one multiplet, so their vectors may not be orthogonal; use 'LA' or 'SA'",
)
_INEXACT = 1e-3  # the relative residual that a given inverse may leave, since it may be an iteration
_TIE_BREAK = 1e-3  # by which earlier entries are favoured, where several are the largest


class _Request(NamedTuple):
    name: str
    k: int
    which: str
    ncv: int | None
    maxiter: int | None
    tol: float

    def search(self, priorities: dict[str, Priority], size: int, hermitian: bool) -> Search:
        name, k = self.name, as_size(f"{self.name}: k", self.k)
        if self.which not in priorities:
            raise pb.ArgumentError(
                f"{name}: which must be one of {', '.join(priorities)}; got {self.which!r}"
            )
        directions = max(2 * k + 1, 20) if self.ncv is None else as_size(f"{name}: ncv", self.ncv)
        cycles = 10 * size if self.maxiter is None else as_size(f"{name}: maxiter", self.maxiter)
        if not (0 < k <= size and directions > k and cycles > 0 and self.tol >= 0):
            raise pb.ArgumentError(
                f"{name} needs 0 < k <= {size}, ncv > k, maxiter > 0 and tol >= 0; got {k}, {self.ncv}, "
                f"{self.maxiter} and {self.tol}"
            )
        return Search(priorities[self.which], hermitian, self.which != "SM", directions, self.tol, cycles)


def _flat(f: Map, space: Space) -> Map:
    return lambda x: f(x.reshape(space.spec.shape)).reshape(-1)


def _verified(inverse: Map, f: Map, like: Spec, complaint: str) -> Callable[[Map, Tensor], Tensor]:
    """A solver that warns if what it finds is no solution."""
    failure = Failure(RuntimeWarning, f"{complaint}, so the results are wrong; correct it, or leave it out")
    rounding = _ROUNDINGS * eps(like) * unit_of(f(noise(like, 0)))

    def solve(g: Map, y: Tensor) -> Tensor:
        x = inverse(y)
        return guard(x, norm(g(x) - y) > _INEXACT * norm(y) + rounding * norm(x), failure)

    return solve


def _inverse(name: str, f: Map, matrix: Any, given: Map | None, like: Spec, hermitian: bool) -> Map:
    """The inverse of `f`: as `given`, by factoring its `matrix` if it has one, or else by iteration."""
    if given is None and isinstance(matrix, Tensor):
        lu, pivots = pb.linalg.lu_factor(pb.stop_gradient(matrix).astype(like.dtype))
        message = f"{name}: A - sigma * M, or M, is singular; move sigma off the spectrum"
        factors = guard(lu, pb.any(pb.diagonal(lu) == 0), Failure(pb.LinAlgError, message)), pivots

    def solve(g: Map, y: Tensor) -> Tensor:
        if given:
            return given(y)
        if matrix is not None:
            return pb.linalg.lu_solve(factors, y) if isinstance(matrix, Tensor) else spsolve(matrix, y)
        method = refinement.MINRES if hermitian else refinement.restarted_gmres(min(like.size, 50))
        title, advice = f"the inverse in {name}", "pass it as OPinv or Minv, or move sigma off the spectrum"
        return refinement.solve(method, g, y, 0.0, 100 * like.size, name=title, advice=advice).x

    def transposed(g: Map, y: Tensor) -> Tensor:
        if not given and matrix is None:
            return solve(g, y)
        return adjoint_of(lambda z: solve(f, z), like)(y.conj()).conj()

    complaint = f"{name}: OPinv is not the inverse of A - sigma * M, or Minv not that of M"
    forward = _verified(given, f, like, complaint) if given else solve
    return lambda y: pb.custom_linear_solve(f, y, forward, transposed)


def _shifted_matrix(A: Any, M: Any, sigma: Any) -> Any:
    """`A - sigma * M`, if both are explicit."""
    if callable(A) or callable(M):
        return None
    if is_any_sparse(A) and (M is None or is_any_sparse(M)):
        rows = as_sparse(A).tocsr()
        return rows - sigma * (eye_array(rows.shape[0], dtype=rows.dtype) if M is None else as_sparse(M))
    a, m = (as_sparse(x).todense() if is_any_sparse(x) else x if x is None else pb.asarray(x) for x in (A, M))
    assert a is not None
    return a - sigma * (pb.eye(len(a), dtype=a.dtype) if m is None else m)


class _Pencil(NamedTuple):
    """The problem `a(x) = w m(x)` on flat vectors. `operator` has its eigenvectors."""

    a: Map
    m: Map | None
    operator: Map
    space: Space
    start: Tensor | None

    @property
    def like(self) -> Spec:
        return self.space.spec.with_shape((self.space.spec.size,))

    def columns(self, rows: Tensor) -> Any:
        """Vectors as the user has them, with a last axis that counts them."""
        if is_complex(rows.dtype) and not is_complex(self.like.dtype):
            return pb.tree.map(lambda re, im: re + 1j * im, self.columns(rows.real), self.columns(rows.imag))
        return pb.vmap(lambda x: self.space.unpack(x.reshape(self.space.spec.shape)), 0, -1)(rows)


def _pencil(name: str, A: Any, M: Any, sigma: Any, v0: Any, inverse: Any, hermitian: bool) -> _Pencil:
    held = [x for x in (M, sigma) if x is not None and not is_function(x)]
    dtypes = [x.dtype if hasattr(x, "dtype") else pb.asarray(x).dtype for x in held]
    if hermitian and sigma is not None and is_complex(dtypes[-1]):
        raise pb.DTypeError(f"{name}: sigma must be real; got {sigma}")
    apply, space = square_operator(name, A, v0, "v0", complex_valued=any(map(is_complex, dtypes)))
    a, like = _flat(apply, space), Spec((space.spec.size,), space.spec.dtype)
    m, given = (None if x is None else _flat(on_space(x, space), space) for x in (M, inverse))
    mass = m or (lambda x: x)
    if sigma is not None:
        shift = pb.asarray(sigma).astype(like.dtype)
        matrix = None if given else _shifted_matrix(A, M, shift)
        solve = _inverse(name, lambda x: a(x) - shift * mass(x), matrix, given, like, hermitian)
        first = mass
    elif m:
        matrix = None if given or callable(M) else as_sparse(M).tocsr() if is_any_sparse(M) else pb.asarray(M)
        solve, first = _inverse(name, m, matrix, given, like, hermitian), a
    else:
        solve, first = (lambda x: x), a
    return _Pencil(a, m, lambda x: solve(first(x)), space, None if v0 is None else space.pack(v0).reshape(-1))


def _phases(rows: Tensor) -> Tensor:
    """What makes the largest entry of each row real and positive."""
    weights = 1 - _TIE_BREAK * pb.arange(rows.shape[1], dtype=abs(rows[:0]).dtype) / rows.shape[1]
    return pb.sign(pb.take_along_axis(rows, pb.argmax(abs(rows) * weights, axis=1)[:, None], 1)).conj()


def _passed_on(f: Callable[..., Any], matrix: Tensor) -> Any:
    """A decomposition that gives NaN for NaN, where the iteration has reported the failure already."""
    poison = 0 * pb.sum(abs(pb.stop_gradient(matrix)))
    return [x + poison for x in f(finite(matrix))]


def _clear_of(name: str, sigma: Any, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The pairs. They warn if one is so near `sigma` that its rounding, in the inverse, drowns another."""
    if sigma is None:
        return values, rows
    distances = abs(pb.stop_gradient(values - sigma))
    drowned = pb.min(distances) < eps(values) ** 0.5 * pb.max(distances)
    message = (
        f"{name}: sigma is so near an eigenvalue that the other pairs lose digits; move it away a little"
    )
    failure = Failure(RuntimeWarning, message)
    return guard(values, drowned, failure), guard(rows, drowned, failure)


def _hermitian_pairs(request: _Request, pencil: _Pencil, sigma: Any) -> tuple[Tensor, Tensor]:
    search = request.search(_OF_HERMITIAN, pencil.like.size, hermitian=pencil.m is None)
    basis, block = invariant_subspace(
        request.name, search, pencil.operator, pencil.like, pencil.start, request.k, real=True
    )
    if pencil.m is None:
        values, rotation = _passed_on(pb.linalg.eigh, block)
        return values if sigma is None else (1 / values + sigma).astype(values.dtype), rotation.T @ basis
    stiffness, mass = (basis.conj() @ on_rows(f, basis).T for f in (pencil.a, pencil.m))
    skew = is_skew(pencil.a, pencil.like) | is_skew(pencil.m, pencil.like)
    stiffness = guard(stiffness, skew, Failure(pb.ArgumentError, "eigsh: A or M is not Hermitian; use eigs"))
    indefinite = pb.linalg.eigvalsh(finite(mass.detach()))[0] < 0
    mass = guard(mass, indefinite, Failure(pb.LinAlgError, "eigsh: M is not positive definite; use eigs"))
    whitening = pb.linalg.inv(pb.linalg.cholesky((mass + mass.mH) / 2))
    values, rotation = _passed_on(pb.linalg.eigh, whitening @ ((stiffness + stiffness.mH) / 2) @ whitening.mH)
    return values, (whitening.mH @ rotation).T @ basis


@family.composite(INEXACT)
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    rng: object = None,
) -> Any:
    """`k` eigenvalues of the Hermitian `A`, ascending, and their eigenvectors as columns.

    `which` is "LM" or "SM" for the largest or smallest magnitudes, "LA" or "SA" for the largest or smallest
    values, or "BE" for both ends. With `sigma` it speaks of `1 / (w - sigma)`, so "LM" gives the values
    nearest `sigma`. With a positive definite `M` the problem is `A x = w M x`. `OPinv` and `Minv` may give
    the inverses of `A - sigma * M` and of `M`. `ncv` is the size of the Krylov basis, `maxiter` counts
    restarts, and a `tol` of 0 is full precision.

    `A` is as for `cg`. A plain function needs `v0`, and its vectors are pytrees with one more axis, the last.
    Every member of a multiplet is found. The largest entry of each vector is real and positive. The
    start is always the same, so `rng` has no effect.
    """
    with following(tensors_in(A, M, v0, sigma)):
        pencil = _pencil("eigsh", A, M, sigma, v0, Minv if sigma is None else OPinv, hermitian=True)
        request = _Request("eigsh", k, which, ncv, maxiter, tol)
        requests = [request]
        if which == "BE":
            request._replace(which="LA", ncv=None).search(
                _OF_HERMITIAN, pencil.like.size, True
            )  # checks the whole k
            high = request._replace(k=k - k // 2, which="LA")
            requests = [request._replace(k=k // 2, which="SA"), high] if k > 1 else [high]
        values, rows = map(pb.concat, zip(*(_hermitian_pairs(r, pencil, sigma) for r in requests)))
        if len(requests) == 2:
            met = abs(values[k // 2] - values[k // 2 - 1]) <= _ROUNDINGS * eps(values) * pb.max(abs(values))
            rows = guard(rows, met, _ENDS_MEET)
        if sigma is not None:
            order = pb.argsort(values)
            values, rows = _clear_of("eigsh", sigma, values[order], rows[order])
        return (values, pencil.columns(rows * _phases(rows))) if return_eigenvectors else values


@family.composite(INEXACT)
def eigs(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    rng: object = None,
) -> Any:
    """As `eigsh`, for any square `A`. The results are complex, and come in the order that `which` ranks them.

    `which` is "LM" or "SM" for magnitudes, "LR" or "SR" for real parts, or "LI" or "SI" for imaginary parts,
    whose sign counts only if `A` is complex.
    """
    with following(tensors_in(A, M, v0, sigma)):
        pencil = _pencil("eigs", A, M, sigma, v0, Minv if sigma is None else OPinv, hermitian=False)
        priorities = _OF_COMPLEX if is_complex(pencil.like.dtype) else _OF_REAL
        search = _Request("eigs", k, which, ncv, maxiter, tol).search(priorities, pencil.like.size, False)
        basis, block = invariant_subspace("eigs", search, pencil.operator, pencil.like, pencil.start, k)
        values, rotation = _passed_on(pb.linalg.eig, block)
        order = search.best_first(values)
        values = values[order] if sigma is None else (1 / values[order] + sigma).astype(values.dtype)
        values, rows = _clear_of("eigs", sigma, values, rotation[:, order].T @ basis)
        return (values, pencil.columns(rows * _phases(rows))) if return_eigenvectors else values


@family.composite(INEXACT)
def svds(
    A: Any,
    k: int = 6,
    ncv: int | None = None,
    tol: float = 0,
    which: str = "LM",
    v0: Any = None,
    maxiter: int | None = None,
    return_singular_vectors: bool | str = True,
    solver: str = "arpack",
    rng: object = None,
) -> Any:
    """`(u, s, vh)` for the `k` largest singular values, ascending; or for the smallest, if `which` is "SM".

    It finds the subspace as `eigsh` would for `A.H @ A` or `A @ A.H`, whichever is smaller, and `v0` has that
    size. A plain function needs `v0` as an example of its argument. `return_singular_vectors` may be False
    for `s` alone, or "u" or "vh" to get None for the other. `solver` and `rng` are accepted as in SciPy and
    have no effect.
    """
    if return_singular_vectors not in (True, False, "u", "vh"):
        raise pb.ArgumentError(
            f"svds: return_singular_vectors must be a bool, 'u' or 'vh'; got {return_singular_vectors!r}"
        )
    with following(tensors_in(A, v0)):
        if is_function(A):
            if v0 is None:
                raise pb.ArgumentError(
                    "svds: a plain function does not tell its size; pass v0, or a LinearOperator"
                )
            example, unravel = pb.tree.ravel(v0)
            rows = sum(spec.size for spec in pb.make_program(A, v0).output_specs)
            operator = LinearOperator((rows, example.size), lambda x: pb.tree.ravel(A(unravel(x)))[0])
            dtypes, v0 = [operator.dtype, example.dtype], example if rows >= example.size else None
        else:
            operator = aslinearoperator(A)
            dtypes = [operator.dtype, *([] if v0 is None else [pb.asarray(v0).dtype])]
        wide, dtype = operator.shape[0] < operator.shape[1], pb.result_type(*dtypes)
        tall = operator.H if wide else operator
        like = Spec(tall.shape[1:], dtype if is_inexact(dtype) else pb.float64)
        start = None if v0 is None else pb.asarray(v0).astype(like.dtype)
        if start is not None and start.shape != like.shape:
            raise pb.ShapeError(f"svds: v0 must have the shape {like.shape}; got {start.spec}")
        search = _Request("svds", k, which, ncv, maxiter, tol * tol).search(_BY_MAGNITUDE, like.size, True)
        if which == "SM":  # the values are not negative
            search = search._replace(priority=_OF_HERMITIAN["SA"], outermost=True)
        scale = 1 / unit_of(tall.matvec(noise(like, 0)))

        def gram(x: Tensor) -> Tensor:
            return (tall.rmatvec(tall.matvec(x) * scale) * scale).astype(like.dtype)

        basis = invariant_subspace("svds", search, gram, like, start, k).basis
        u, s, rotation = _passed_on(lambda m: pb.linalg.svd(m, full_matrices=False), tall.matmat(basis.T))
        vh = rotation @ basis.conj()
        residuals = pb.linalg.vector_norm(pb.stop_gradient(tall.rmatmat(u) - vh.mH * s), axis=0)
        floor = _ROUNDINGS * eps(like) * pb.maximum(s[0], 1 / scale)
        s = guard(s, residuals > pb.maximum(max(tol, _RESOLVED) * s, floor), _UNRESOLVED)
        if not return_singular_vectors:
            return s[::-1]
        phases = _phases(vh)
        u, s, vh = (u * phases.mH)[:, ::-1], s[::-1], (vh * phases)[::-1]
        u, vh = (vh.mH, u.mH) if wide else (u, vh)
        return (
            None if return_singular_vectors == "vh" else u,
            s,
            None if return_singular_vectors == "u" else vh,
        )
