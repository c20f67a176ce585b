"""`custom_linear_solve`: any solver of `A x = b`, as an op that is linear in `b`.

From `A x = b` follows `A dx = db - dA x`, and the adjoint of the solve is the solve of the adjoint. Both are
this op again, so its rules give every order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pullback.arrays as xp
import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.dtypes import INEXACT, is_complex, is_inexact
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.core.staging import is_staging
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DTypeError, MissingRuleError
from pullback.ops import core
from pullback.ops.elementwise import add_tangents
from pullback.ops.higher_order import Flat, HigherOrderPrimitive, stage_function
from pullback.transforms import bodies, boundary
from pullback.transforms.curved_inputs import of_a_solver
from pullback.transforms.forward import jvp_flat
from pullback.transforms.linear import Tangents
from pullback.transforms.masks import Mask, cut, partition
from pullback.transforms.programs import batch_program, transpose_program

Solve = Callable[[Callable[[Any], Any], Any], Any]
System = tuple[Program, ...]  # the product and the solve. Both take (*consts, *vector)

# (*consts, *b, system, adjoint, lack) -> (*x, *aux). `adjoint` is a `System` too, or empty: `lack` says why.
linear_solve = core.add(
    HigherOrderPrimitive("linear_solve", holds=["system", "adjoint"], runs=lambda **_: None, dtypes=INEXACT)
)
linear_solve.def_infer(lambda *_, system, **__: system[1].output_specs)
linear_solve.def_decomposition(lambda *operands, system, **_: system[1].evaluate(*operands))


def _const_count(system: System) -> int:
    return len(system[0].inputs) - len(system[0].outputs)


def _solved(consts: Sequence[Tensor], b: Tangents, system: System, **params: Any) -> Tangents:
    """The solution alone, for a right side in which None is zero."""
    if all(part is None for part in b):
        return b
    with following([*consts, *b]):
        full = map(boundary.or_zeros, b, system[0].output_specs)
        return linear_solve(*consts, *full, system=system, **params)[: len(b)]


@linear_solve.def_jvp
def _jvp(
    tangents: Tangents, results: Sequence[Tensor], *operands: Tensor, system: System, **params: Any
) -> Tangents:
    count = _const_count(system)
    consts, db = operands[:count], tangents[count:]
    x, aux = cut(results, len(db))
    _, drift = jvp_flat(lambda *cs: of_a_solver(system[0]).evaluate(*cs, *x), consts, tangents[:count])
    right = [add_tangents(t, None if d is None else -d) for t, d in zip(db, drift)]
    return [*_solved(consts, right, system, **params), *[None] * len(aux)]


@linear_solve.def_transpose()
def _transpose(cotangents: Tangents, *operands: Any, system: System, adjoint: System, lack: str) -> Tangents:
    consts, b = cut(operands, _const_count(system))
    if any(isinstance(x, Spec) for x in consts):
        raise MissingRuleError(
            "custom_linear_solve is linear in b alone, but its functions close over a tangent; pass that as b"
        )
    if not adjoint:
        raise MissingRuleError(lack)
    return [*[None] * len(consts), *_solved(consts, cotangents[: len(b)], adjoint, adjoint=system, lack=lack)]


@linear_solve.def_batch
def _batch(batched: Mask, *operands: Tensor, system: System, adjoint: System, lack: str) -> Sequence[Tensor]:
    size, count = partition(operands, batched).marked[0].shape[0], _const_count(system)
    mask = (*batched[:count], *[True] * (len(operands) - count))

    def mapped(programs: System) -> System:
        return tuple(batch_program(p, mask, size, (True,) * len(p.outputs))[0] for p in programs)

    return linear_solve(
        *bodies.with_batch(operands, batched, mask, size),
        system=mapped(system),
        adjoint=mapped(adjoint),
        lack=lack,
    )


def _conjugated(f: Flat) -> Flat:
    return lambda *xs: [y.conj() for y in f(*(x.conj() for x in xs))]


def custom_linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    solve: Solve,
    transpose_solve: Solve | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, with the derivatives of the exact solution of `matvec(x) == b`, to any order.

    They are in the pytree `b` and in whatever the linear function `matvec` closes over. `solve` is never
    differentiated. Reverse mode needs `transpose_solve(vecmat, b)`, where `vecmat` is the transpose of
    `matvec`, not conjugated; or `symmetric`, which says that `solve` serves for it. With `has_aux`, both
    solvers return `(x, aux)`, and so does this.
    """
    name = "custom_linear_solve"
    with following(tree.leaves(b)):
        staged, (right, structure, _) = bodies.stage_step(name, lambda x: (matvec(x), []), b)
    product, captured = staged
    if not all(is_inexact(x.dtype) for x in right):
        raise DTypeError(f"{name}: b must hold floating or complex tensors; convert it with astype")
    specs, aux_structures = [x.spec for x in right], []

    def leaves(what: str, vector: Any) -> list[Tensor]:
        return boundary.matching(f"{name}: {what}, like b,", structure, vector, specs)

    def solution(solver: Solve, apply: Flat, *xs: Tensor) -> list[Tensor]:
        def on_trees(vector: Any) -> Any:
            return structure.unflatten(apply(*leaves("the argument of matvec", vector)))

        x, aux = boundary.split_aux(name, solver(on_trees, structure.unflatten(xs)), has_aux)
        extras, aux_structure = boundary.flatten(name, aux)
        aux_structures.append(aux_structure)
        return leaves("the solution", x) + extras

    def forward(*xs: Tensor) -> list[Tensor]:
        return solution(solve, lambda *ys: product.evaluate(*captured, *ys), *xs)

    def adjoint_product(*ys: Tensor) -> list[Tensor]:
        linear = (False,) * len(captured) + (True,) * len(ys)
        return transpose_program(product, linear).evaluate(*captured, *ys)

    def adjoint_solve(*ys: Tensor) -> Sequence[Tensor]:
        solver = transpose_solve or solve
        return _conjugated(lambda *xs: solution(solver, _conjugated(adjoint_product), *xs)[: len(ys)])(*ys)

    def differentiable() -> list[Tensor]:
        system, adjoint = [staged, stage_function(forward, specs)], []
        reason = f"{name}: reverse mode needs transpose_solve, or symmetric=True"
        if symmetric and not transpose_solve and not any(is_complex(x.dtype) for x in specs):
            adjoint = system
        elif symmetric or transpose_solve:
            try:
                adjoint = [stage_function(adjoint_product, specs), stage_function(adjoint_solve, specs)]
            except MissingRuleError as error:  # forward mode can do without
                reason = f"{name}: reverse mode must transpose matvec, which has to be linear, but {error}"
        programs, consts = bodies.sharing(*system, *adjoint)
        return list(
            linear_solve(
                *consts, *right, system=tuple(programs[:2]), adjoint=tuple(programs[2:]), lack=reason
            )
        )

    with following([*right, *captured]):
        traced = is_staging() or any(isinstance(x, Tracer) for x in (*right, *captured))
        results = differentiable() if traced else xp.stop_gradient(forward(*right))
        x, extras = cut(results, len(right))
        result = boundary.unflatten(structure, x)
        return (result, boundary.unflatten(aux_structures[0], extras)) if has_aux else result
