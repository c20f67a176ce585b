"""Launches that serve every size up to a capacity. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.region import fused
from pullback.compiler.schedule import schedule
from pullback.core import dtypes as dt
from pullback.core.engine import Signature
from pullback.core.program import Atom, Program, Var
from pullback.gpu.emit import Kernels, emit
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype, cuda_source
from pullback.gpu.target import TARGET

SOURCE = cuda_source(__file__, "moves.cu")

# They are odd, so that a generated kernel moves no vectors and takes any size and alignment. Above the last,
# a kernel that is made for its size gains more than it costs.
CAPACITIES = ((1 << 12) - 1, (1 << 16) - 1, (1 << 18) - 1, (1 << 20) - 1)
_THREADS = 256
_WORDS = {dtype.itemsize: dtype for dtype in (*dt.UNSIGNED, dt.complex128)}
_PARAMETERS = {"copy_window": 10, "take": 7}


def capacity_for(size: int) -> int:
    """The least capacity that holds `size`, or else the largest."""
    for capacity in CAPACITIES:
        if size <= capacity:
            break
    return capacity


@catalogue.entry("engine.eager", samples=[(name, size, 4095) for name in _PARAMETERS for size in (1, 16)])
def move_launch(name: str, itemsize: int, capacity: int) -> Launch:
    """A kernel of `moves.cu`, whose every argument is given at the call. Its threads loop over any excess."""
    instance = f"{name}<{ctype(_WORDS[itemsize])}>"
    return Launch(SOURCE, instance, ceil_div(capacity, _THREADS), _THREADS, (...,) * _PARAMETERS[name])


class Generic(NamedTuple):
    """The fused kernels of a one-op program. The first takes its size last."""

    kernels: Kernels
    inputs: Sequence[Var]  # of the program
    reads: Sequence[Atom]  # the kernel's operands: some of the inputs, and literals


def generic_kernels(
    signature: Signature, capacity: int, multiprocessors: int, float64_rate: float
) -> Generic | None:
    """For an op on vectors of `capacity` elements and scalars; None if it is not one region."""
    op, operands, results, params, scalars = signature
    program = schedule(Program.of_op(op, operands, results, params), TARGET, scalars)
    if [(e.op, e.outputs) for e in program.equations] != [(fused, program.outputs)] or program.constants:
        return None
    (equation,) = program.equations
    sizes = [atom.spec.size for atom in equation.inputs + equation.outputs]
    kernels = emit(equation.params["region"], equation.params["space"], sizes, multiprocessors, float64_rate)
    if kernels.first.args.count(capacity) != 1:
        return None
    first = kernels.first._replace(args=tuple(... if arg == capacity else arg for arg in kernels.first.args))
    return Generic(kernels._replace(first=first), program.inputs, equation.inputs)
