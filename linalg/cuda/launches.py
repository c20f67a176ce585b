"""The shapes of launch that the linalg kernels share. The device side is kernels/common.cuh."""

from functools import lru_cache

from pullback.gpu import Launch, cuda_source
from pullback.linalg.cuda.matrices import Matrices

WARP = 32
MAX_TILE = 64  # the largest matrix whose rows fit in registers


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def power_of_two(size: int, least: int = 1, most: int = 1 << 62) -> int:
    """The smallest one that is at least `size`, clamped."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


@lru_cache(16)
def _source(file: str) -> str:
    return cuda_source(__file__, "kernels/common.cuh", f"kernels/{file}.cu")


def kernel(
    path: str, grid: int | tuple[int, int], block: int, *args: float | Matrices, shared: int = 0
) -> Launch:
    """A launch of the kernel at `"file:name"`. Its arguments may be views and addresses."""
    file, _, name = path.partition(":")
    packed = tuple(arg.pack() if isinstance(arg, Matrices) else arg for arg in args)
    return Launch(_source(file), name, grid, block, packed, shared)


def team_kernel(path: str, items: int, threads: int, nbytes: int, *args: float | Matrices) -> Launch:
    """A launch with a `Team` of `threads`, and `nbytes` of shared memory, for each item."""
    teams = ceil_div(WARP, threads)
    return kernel(path, ceil_div(items, teams), teams * threads, *args, shared=teams * nbytes)


def tile_of(a: Matrices) -> tuple[int, int]:
    """The side of the tile that `load_tile` puts a small matrix in, and its bytes."""
    side = power_of_two(max(a.shape), least=4)
    return side, side * (side + 1) * a.dtype.itemsize


def room(shared_memory: int) -> int:
    """The dynamic shared memory that a block has beside its kernel's own shared variables."""
    return shared_memory - 4096


def fits(launch: Launch, shared_memory: int) -> bool:
    """Whether a block of a device has room for the launch."""
    return launch.shared <= room(shared_memory)
