"""What an op's CUDA plan returns."""

from collections.abc import Callable
from typing import NamedTuple

from pullback.compiler.storage import Overwrites

ALIGNMENT = 256  # what cuBLAS asks of a workspace


class Step(NamedTuple):
    """Work that `run(*input_addresses, *output_addresses, scratch_address)` queues on the engine's stream.

    Operands are dense, in C order, and aligned to 16 bytes. `run` allocates nothing and writes only its
    outputs and its `scratch` bytes. A replayed graph repeats the work without calling `run`, so a step
    that reads the device from the host, or whose library call cannot be recorded, is not `capturable`.
    `launches` is a rough count of its kernels. A `concurrent` step uses no handle's workspace or other shared
    state, so it may overlap other steps. If it `overwrites` an operand, given by its number, its first
    output may have that operand's address.
    """

    run: Callable[..., object]
    label: str
    scratch: int = 0
    capturable: bool = True
    launches: int = 1
    concurrent: bool = False
    overwrites: Overwrites = None


def scratch_layout(*sizes: int) -> tuple[list[int], int]:
    """Aligned offsets for parts of these sizes in bytes, and their total size."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += -(-size // ALIGNMENT) * ALIGNMENT
    return offsets, total
