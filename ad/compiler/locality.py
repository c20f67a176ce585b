"""Helping the last-level cache to carry values from one large kernel to the next.

What a step touched last is what the cache still holds, so the next kernel starts at that end. And a value
that the next large step does not read is marked, so that it does not push out one that it does.
"""

from __future__ import annotations

from pullback.compiler.region import fused
from pullback.compiler.storage import reshape_roots
from pullback.core.program import Atom, Equation, Program
from pullback.ops import views


def _traffic(equation: Equation) -> int:
    return sum(atom.spec.nbytes for atom in {*equation.inputs, *equation.outputs})


def for_the_cache(program: Program, cache: float) -> Program:
    """The fused program, with a direction and with marks for each kernel that outgrows `cache` bytes."""
    equations = list(program.equations)
    large = [i for i, e in enumerate(equations) if e.op is not views.reshape and _traffic(e) > cache / 2]
    if len(large) < 2:
        return program
    roots = reshape_roots(equations)
    # The place among the large steps where each value is next read. The caller may read any of its own.
    next_use: dict[Atom, int] = {roots.get(atom, atom): len(large) for atom in program.outputs}
    backwards = False  # other ops run forwards, and so does whatever follows the program
    for place, i in reversed(list(enumerate(large))):
        op, inputs, outputs, params = equations[i]
        atoms = [roots.get(atom, atom) for atom in (*inputs, *outputs)]
        follows_other = place > 0 and equations[large[place - 1]].op is not fused
        backwards = op is fused and (follows_other or not backwards)
        if op is fused and _traffic(equations[i]) > cache:
            far = [number for number, atom in enumerate(atoms) if next_use.get(atom) != place + 1]
            space = params["space"]._replace(backwards=backwards, passing=tuple(far))
            equations[i] = Equation(op, inputs, outputs, params | {"space": space})
        next_use.update(dict.fromkeys(atoms[: len(inputs)], place))
    return Program(program.inputs, program.constants, equations, program.outputs)
