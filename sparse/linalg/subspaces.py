"""The invariant subspace of the wanted eigenvalues, with every copy of each, and its derivatives.

For an orthonormal basis `U` with `A U = U B`, and `P` the projector beside it, the derivative that has
`dU = P dU` solves `P (A dU - dU B) = -P dA U`. That needs no other eigenpair. What happens within the
subspace, at ties too, is left to the dense decomposition of `B`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Failure, Spec, complex_of, guard, guard_iteration, is_complex
from pullback.sparse.linalg import refinement
from pullback.sparse.linalg.krylov_schur import Pairs, Search, finite, krylov_schur, outside, ritz_pairs
from pullback.sparse.linalg.lanczos import best_pair
from pullback.sparse.linalg.operators import Map, adjoint_of, by_parts
from pullback.sparse.linalg.vectors import eps, length, noise, norm, real_dot, unit_of

_TIED = 256  # roundings of the largest eigenvalue, within which two are one
_DIRECTIONS = 40  # of the GMRES in a derivative
_SMALL = 48  # vectors up to this size have the dense decomposition


class Subspace(NamedTuple):
    basis: Tensor  # orthonormal rows
    block: Tensor  # the operator in that basis


def on_rows(f: Callable[..., Tensor], *rows: Tensor) -> Tensor:
    return f(*(x[0] for x in rows))[None] if len(rows[0]) == 1 else pb.vmap(f)(*rows)


def _orthonormal(rows: Tensor) -> tuple[Tensor, Tensor]:
    q, r = pb.linalg.qr(finite(rows).T)
    return q.T, r


def _is_tied(search: Search, values: Tensor, other: Tensor, radius: Tensor) -> Tensor:
    return abs(values - other) <= _TIED * eps(values) * radius + search.tol * abs(values)


def _runner_up(search: Search, apply: Map, found: Pairs, seed: Tensor | int) -> Pairs:
    """The best pair beside those found. A Krylov space holds one copy of each value, so it starts anew."""
    locked, triangle = (found.vectors, None) if search.hermitian else _orthonormal(found.vectors)
    other = best_pair(search, apply, noise(locked[0], seed), locked, pb.min(search.priority(found.values)))
    if triangle is None:
        return other
    # That is a Schur vector. The eigenvector has parts along the others too.
    z = other.vectors[0]
    drift = pb.linalg.pinv(triangle) @ finite(locked.conj() @ apply(z))
    tied = _is_tied(search, found.values, other.values, found.radius)
    x = z + pb.where(tied, 0, drift / (other.values - found.values)) @ found.vectors
    return other._replace(vectors=(x / length(x))[None])


def _with_every_copy(search: Search, apply: Map, found: Pairs) -> tuple[Pairs, Tensor]:
    """Swaps in what was missed, until the best value that is left out is no better. Gives that too."""

    def swap(state: tuple[Pairs, Tensor, Tensor, Tensor]) -> tuple[Pairs, Tensor, Tensor, Tensor]:
        found, _, _, rounds = state
        other, ranks = _runner_up(search, apply, found, rounds + 3), search.priority(found.values)
        margin = _TIED * eps(found.values) * found.radius + search.tol * abs(other.values[0])
        better = other.settled & (search.priority(other.values[0]) > pb.min(ranks) + margin)
        worst = better & (pb.arange(len(ranks)) == pb.argmin(ranks))
        values, vectors = (
            pb.where(worst, other.values, found.values),
            pb.where(worst[:, None], other.vectors, found.vectors),
        )
        residual = pb.where(other.settled, found.residual, other.residual)
        after = Pairs(
            values, vectors, residual, found.radius, pb.maximum(found.cycles, other.cycles), other.settled
        )
        return after, other.values[0], better, rounds + 1

    start = found, found.values[0], found.settled, 0
    found, left_out, unfinished, _ = pb.while_loop(
        lambda s: s[2] & (s[3] <= 2 * len(s[0].values)), swap, start
    )
    return found._replace(settled=found.settled & ~unfinished), left_out


def _eigenpairs(search: Search, apply: Map, start: Tensor, count: int) -> tuple[Pairs, Tensor | None]:
    """The wanted pairs, and the best value that is left out if that is known."""
    if start.size <= max(_SMALL, count + search.directions + 1):
        matrix = pb.vmap(apply)(pb.eye(start.size, dtype=start.dtype)).T
        values, vectors = ritz_pairs(search, matrix)
        zero = 0 * pb.sum(abs(matrix))
        found = Pairs(values[:count], vectors.T[:count], zero, pb.max(abs(values)), pb.asarray(1), zero == 0)
        return found, values[count] if count < start.size else values[0] + pb.inf
    if count == 1:
        return best_pair(search, apply, start), None
    return _with_every_copy(search, apply, krylov_schur(search, apply, start, count))


def _sylvester(
    name: str, search: Search, apply: Map, basis: Tensor, block: Tensor, shift: Tensor, right: Tensor
) -> Tensor:
    """The rows `z` for which `P (A z - block @ z) == right`, one eigenvalue of `block` at a time."""
    method = (
        refinement.MINRES
        if search.hermitian
        else refinement.restarted_gmres(min(_DIRECTIONS, basis.shape[1]))
    )
    dtype = right.dtype
    if search.hermitian:
        values, vectors = pb.diagonal(block).real, None  # a Hermitian block is diagonal where it is evaluated
    else:
        values, vectors = pb.linalg.eig(finite(block))
        right, apply = pb.linalg.solve(vectors, right), by_parts(apply, dtype)

    def solved(value: Tensor, b: Tensor) -> Tensor:
        def shifted(z: Tensor) -> Tensor:
            beside = outside(basis, z)
            return outside(basis, apply(beside) - value * beside) + (z - beside)

        advice = "an eigenvalue that is left out lies too near, so change k, or pass sigma"
        steps, title = 20 * b.size + 1000, f"the derivative of {name}"
        stalled = method._replace(stalled=advice)
        return refinement.solve(stalled, shifted, b, eps(b) ** 0.75, steps, name=title, advice=advice).x

    z = on_rows(solved, values + shift, right)
    z = z if vectors is None else vectors @ z
    return z if is_complex(dtype) else z.real


def _with_derivatives(
    name: str, search: Search, apply: Map, space: Subspace, found: Pairs, left_out: Tensor | None
) -> Subspace:
    like = Spec(space.basis.shape[1:], space.basis.dtype)
    converted, consts = pb.closure_convert(apply, space.basis[0])
    split = Failure(
        pb.DegenerateSpectrumWarning,
        f"{name}: k cuts through a multiplet, so the derivative may be wrong along directions that split it. "
        "Raise k to keep the whole multiplet",
    )

    @pb.custom_jvp
    def attached(space: Subspace, found: Pairs, left_out: Tensor | None, consts: list[Tensor]) -> Subspace:
        return space

    @attached.defjvp
    def rule(primals: Any, tangents: Any) -> tuple[Subspace, Subspace]:
        (_, found, left_out, consts), (basis, block) = primals, attached(*primals)

        def operator(x: Tensor) -> Tensor:
            return converted(x, *consts)  # type: ignore[no-any-return]

        def fixed(x: Tensor) -> Tensor:
            return converted(x, *pb.stop_gradient(consts))  # type: ignore[no-any-return]

        def beside(rows: Tensor) -> Tensor:
            return rows - (rows @ basis.mH) @ basis

        def sylvester(z: Tensor) -> Tensor:
            part = beside(z)
            return beside(on_rows(operator, part) - block.T @ part) + (z - part)

        if left_out is None:
            left_out = _runner_up(search, by_parts(fixed, like.dtype), found, 3).values[0]
        cut = pb.any(_is_tied(search, found.values, left_out, found.radius))
        # Where a multiplet is cut the system is singular, and a small shift keeps its solution finite.
        shift = pb.where(cut, eps(block) ** 0.4 * found.radius, 0)

        def solve(_: Map, y: Tensor) -> Tensor:
            return _sylvester(name, search, operator, basis, block.T, shift, y)

        def transposed(_: Map, y: Tensor) -> Tensor:
            adjoint = operator if search.hermitian else adjoint_of(operator, like)
            return _sylvester(name, search, adjoint, basis, block.conj(), shift, y.conj()).conj()

        _, drift = pb.jvp(lambda cs: on_rows(lambda x: converted(x, *cs), basis), (consts,), (tangents[3],))
        drift = guard(drift, cut, split)
        if basis.shape[0] == basis.shape[1]:
            turn = pb.zeros_like(basis)
        else:
            turn = beside(pb.custom_linear_solve(sylvester, -beside(drift), solve, transposed))
        change = basis.conj() @ (drift if search.hermitian else drift + on_rows(operator, turn)).T
        return Subspace(basis, block), Subspace(
            turn, (change + change.mH) / 2 if search.hermitian else change
        )

    return attached(space, found, left_out, consts)


def is_skew(f: Map, like: Spec) -> Tensor:
    """Whether a pair of vectors shows that `f` is not Hermitian."""
    u, v = noise(like, 0), noise(like, 1)
    fu, fv = pb.stop_gradient((f(u), f(v)))
    skew: Tensor = abs(pb.vdot(v, fu) - pb.vdot(fv, u)) > eps(like) ** 0.5 * norm(fu)
    return skew


def invariant_subspace(
    name: str, search: Search, operator: Map, like: Spec, v0: Tensor | None, count: int, real: bool = False
) -> Subspace:
    """The subspace of the best `count` eigenvalues of an operator on flat vectors.

    Its basis is complex, unless the operator is real, and is Hermitian or has `real` eigenvalues.
    """
    unit = unit_of(operator(noise(like, 0)))
    work = like if search.hermitian else like.with_dtype(complex_of(like.dtype))

    def scaled(x: Tensor) -> Tensor:
        return operator(x) * (1 / unit)

    apply = by_parts(lambda x: pb.stop_gradient(scaled(x)), like.dtype)
    skew = is_skew(apply, like) if search.hermitian else pb.asarray(False)
    start = noise(work, 2)
    if v0 is not None:  # a little noise, in case it is orthogonal to what is wanted
        v0 = pb.stop_gradient(v0)
        start = pb.where(pb.any(v0 != 0), v0 / norm(v0), 0) + start * (
            max(search.tol, eps(like)) ** (1 / 3) / length(start)
        )
    found, left_out = _eigenpairs(
        search._replace(max_cycles=pb.where(skew, 1, search.max_cycles)), apply, start, count
    )

    # The recurrence's own residual holds only for an operator that is linear and exact.
    images = on_rows(apply, found.vectors)
    errors = images - found.values[:, None] * found.vectors
    residual = pb.sqrt(pb.max(on_rows(real_dot, errors, errors))) / pb.where(
        found.radius > 0, found.radius, 1
    )
    wrong = ~(residual <= 10 * (eps(like) ** 0.5 + search.tol))
    where = "after {steps} restarts, with a relative residual of {residual}"
    faults = [
        (~(residual < pb.inf), f"{name} met NaN or infinity; check the operator and v0"),
        (~found.settled, f"{name} did not converge {where}; raise maxiter, ncv or tol, or pass sigma"),
        (
            wrong,
            f"{name} ended {where}; the operator must be linear and have k independent eigenvectors, and "
            "any sigma must be clear of the eigenvalues",
        ),
    ]
    if search.hermitian:
        basis, block = found.vectors, pb.diag(finite(found.values)).astype(like.dtype)
    else:
        basis = _orthonormal(found.vectors)[0]
        if real and not is_complex(like.dtype):
            basis = pb.linalg.svd(pb.concat([basis.real, basis.imag]), full_matrices=False).Vh[:count]
        block = finite(basis.conj() @ on_rows(apply, basis).T)
    space = _with_derivatives(
        name, search, by_parts(scaled, like.dtype), Subspace(basis, block), found, left_out
    )
    space = guard_iteration(
        space, [(skew, f"{name}: the operator is not Hermitian; use eigs")], 0, residual, pb.ArgumentError
    )
    basis, block = guard_iteration(
        space, [(bad & ~skew, text) for bad, text in faults], found.cycles, residual
    )
    return Subspace(basis, block * unit)
