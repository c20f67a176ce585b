"""A kernel launch as plain data, which can be planned and checked without a device."""

import enum
import math
import operator
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pullback.core.dtypes import ALL, DTypeLike, traits
from pullback.core.failure import Failure
from pullback.errors import ArgumentError, DTypeError
from pullback.gpu.kernels import nvrtc
from pullback.gpu.kernels.nvrtc import Parameter


class _Placeholder(enum.Enum):
    STATUS = enum.auto()


STATUS = _Placeholder.STATUS
"""As an argument of a `Launch`, the address that `pb_fail` takes."""

# A kernel's parameters are described by NumPy's kind and size.
_DTYPES = {dtype.str[1:]: dtype for dtype in ALL}
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def ctype(dtype: DTypeLike) -> str:
    """The C++ type of a dtype's elements."""
    return traits(dtype).c_name


def cuda_source(beside: str, *names: str) -> str:
    """The text of the files `names`, in order, in the folder of the module whose `__file__` is `beside`."""
    paths = [Path(beside).parent / name for name in names]
    return "".join(f'#line 1 "{path.name}"\n{path.read_text("utf-8")}\n' for path in paths)


class Launch(NamedTuple):
    """One launch of the kernel `name`, a C++ expression such as `"scale<float>"`, from `source`.

    `args` has an entry for each parameter: a number, which is converted to the parameter's type; an array
    or bytes, for a struct; `STATUS` or a `Failure`, for `pb_fail`; or `...`, for a value that each call
    supplies. `shared` is the dynamic shared memory in bytes. In a graph, a kernel that `overlaps` may start
    before the ones that it follows have ended: each thread calls `pb::await_earlier()` before it touches
    memory, and no pointer is `__restrict__`, since the compiler may move such a load ahead of that call.
    """

    source: str
    name: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    args: tuple[Any, ...]
    shared: int = 0
    overlaps: bool = False

    def dimensions(self) -> tuple[int, ...]:
        """The three sizes of the grid, then of the block. Raises if no device could launch them."""
        grid, block = self._sizes("grid", self.grid, _MAX_GRID), self._sizes("block", self.block, _MAX_BLOCK)
        if math.prod(block) > _MAX_THREADS:
            raise ArgumentError(f"{self.name}: a block has at most {_MAX_THREADS} threads; got {self.block}")
        return grid + block

    def check(self, architecture: str = "sm_90") -> None:
        """Compiles the kernel, and checks the launch against it. Needs no device."""
        self.dimensions()
        args = [0 if arg is STATUS or isinstance(arg, Failure) else arg for arg in self.args]
        encode_all(self.name, nvrtc.start(self.source, self.name, architecture).result().parameters, args)

    def _sizes(self, what: str, given: Any, limits: tuple[int, ...]) -> tuple[int, ...]:
        sizes = given if isinstance(given, tuple) else (given,)
        whole = all(isinstance(size, int | np.integer) for size in sizes)
        if not (whole and len(sizes) <= 3 and all(0 < size <= most for size, most in zip(sizes, limits))):
            raise ArgumentError(
                f"{self.name}: the {what} is up to three positive integers, at most {limits}; got {given}"
            )
        return (*map(operator.index, sizes), 1, 1, 1)[:3]


def spelling(parameter: Parameter) -> str:
    """A parameter's type, for messages."""
    dtype = _DTYPES.get(f"{parameter.kind}{parameter.size}")
    name = f"a struct of {parameter.size} bytes" if dtype is None else ctype(dtype)
    if not parameter.pointer:
        return name
    return f"{'' if parameter.writable else 'const '}{'void' if parameter.kind == 'V' else name}*"


def struct_code(parameter: Parameter) -> str:
    """How the `struct` module packs an argument. Complex numbers and structs go as bytes."""
    if parameter.pointer:
        return "Q"
    if parameter.kind in "Vc":
        return f"{parameter.size}s"
    code = _DTYPES[f"{parameter.kind}{parameter.size}"].char
    return {"l": "q", "L": "Q"}.get(code, code) if parameter.size == 8 else code  # a long has 4 bytes there


def encode(parameter: Parameter, value: Any) -> bytes:
    """The bytes that the kernel receives for `value`."""
    code = struct_code(parameter)
    if not code.endswith("s"):
        if code == "?" and value not in (0, 1):
            raise ValueError("it is neither true nor false")
        return struct.pack(f"={code}", value)
    if parameter.kind == "c":
        return np.array(complex(value), f"c{parameter.size}").tobytes()
    data = memoryview(value).tobytes()
    if len(data) != parameter.size:
        raise ValueError(f"it has {len(data)} bytes")
    return data


def encode_all(name: str, parameters: tuple[Parameter, ...], args: list[Any]) -> list[bytes | None]:
    """The bytes of each argument; None for `...`."""
    check_count(name, parameters, len(args))
    encoded = []
    for position, (parameter, value) in enumerate(zip(parameters, args)):
        try:
            encoded.append(None if value is ... else encode(parameter, value))
        except (struct.error, TypeError, ValueError, OverflowError) as error:
            raise DTypeError(
                f"{name}: parameter {position} is {spelling(parameter)}, and cannot take {value!r}: {error}"
            ) from None
    return encoded


def check_count(name: str, parameters: tuple[Parameter, ...], count: int) -> None:
    """Raises unless there is an argument for each parameter."""
    if count != len(parameters):
        types = ", ".join(map(spelling, parameters))
        raise ArgumentError(f"{name} takes {len(parameters)} arguments ({types}); got {count}")
