"""Your own CUDA C++ and library calls on tensors, without declaring an op. Nothing here is differentiated."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pullback.core.caching import BoundedCache
from pullback.core.devices import Device, common_engine, resolve
from pullback.core.dtypes import DTypeLike
from pullback.core.eager import is_eager
from pullback.core.spec import Spec
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DeviceError, DTypeError, TracerError
from pullback.gpu.engine import CudaEngine
from pullback.gpu.kernels.launch import Launch, check_count, encode_all, spelling
from pullback.gpu.kernels.nvrtc import Parameter
from pullback.gpu.pool import Buffer

Sizes = int | tuple[int, ...]


class Kernel:
    """The kernel `name`, such as `"scale<float>"`, of the CUDA C++ in `source`. It compiles at first use."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self._bound: BoundedCache[Hashable, Callable[..., None]] = BoundedCache(64)

    def __call__(self, *args: Any, grid: Sizes, block: Sizes, shared: int = 0) -> tuple[Tensor, ...]:
        """Queues the kernel with one argument for each parameter, and gives the tensors that it writes.

        A pointer to const takes a tensor. Any other pointer takes a `Spec`, for which a new tensor is
        allocated. Numbers are converted to their parameter's type.
        """
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        engine = _cuda_engine(self.name, common_engine(self.name, tensors) or state.engine or "cuda")
        launch = Launch(self.source, self.name, grid, block, (...,) * len(args), shared)
        return engine.guarded(self._run)(engine, launch, args)

    def _run(self, engine: CudaEngine, launch: Launch, args: Sequence[Any]) -> tuple[Tensor, ...]:
        key = engine, launch.dimensions(), launch.shared
        parameters = engine.launcher.load(self.source, self.name).parameters
        check_count(self.name, parameters, len(args))
        values, results = list(args), []
        for position, (parameter, arg) in enumerate(zip(parameters, args)):
            if parameter.pointer or isinstance(arg, Tensor | Spec):
                _check_buffer(f"{self.name}: parameter {position}", parameter, arg)
                if parameter.writable:
                    results.append(Tensor(engine.pool.allocate(arg.nbytes), arg, engine))
                values[position] = _address(self.name, engine, results[-1] if parameter.writable else arg)
        encoded = encode_all(self.name, parameters, values)
        run = self._bound.get(key) or self._bound.put(key, engine.bind(launch))
        run(*[e if p.kind == "V" and not p.pointer else v for p, v, e in zip(parameters, values, encoded)])
        return tuple(results)


def _check_buffer(where: str, parameter: Parameter, arg: Any) -> None:
    if not parameter.pointer:
        wanted = "a number"
    elif parameter.writable and not isinstance(arg, Spec):
        wanted = "the Spec of a new tensor, since tensors are immutable (to pass one in, declare it const)"
    elif not parameter.writable and not isinstance(arg, Tensor):
        wanted = "a tensor"
    elif parameter.kind == "V" or (parameter.kind, parameter.size) == (arg.dtype.kind, arg.dtype.itemsize):
        return
    else:
        wanted = "a matching dtype"
    given = arg.spec if isinstance(arg, Tensor) else arg if isinstance(arg, Spec) else type(arg).__name__
    raise DTypeError(f"{where} is {spelling(parameter)} and takes {wanted}; got {given}")


class Session:
    """An engine, on loan for a `with` block.

    Besides its own methods it has the engine's `stream`, `copy`, `fill`, `read`, `bind`, `cublas`,
    `cusolver`, `cufft` and `resource`.
    """

    _LENT = ("stream", "copy", "fill", "read", "bind", "cublas", "cusolver", "cufft", "resource")

    def __init__(self, engine: CudaEngine) -> None:
        self._lender: CudaEngine | None = engine
        self._read: list[Tensor] = []
        self._allocated: dict[int, tuple[Buffer, Spec]] = {}

    def address(self, x: Tensor) -> int:
        """The address of a tensor's elements, in C order. They must not be written."""
        self._read.append(x)
        return _address("session", self._engine(), x)

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> int:
        """The address of uninitialized memory, which lasts to the end of the block."""
        engine, spec = self._engine(), Spec(shape, dtype)
        buffer = engine.guarded(engine.pool.allocate)(max(spec.nbytes, 1))
        self._allocated[buffer.ptr] = buffer, spec
        return int(buffer.ptr)

    def tensor(self, address: int) -> Tensor:
        """Makes memory from `allocate` a tensor. It must not be written afterwards."""
        engine = self._engine()
        if address not in self._allocated:
            raise ArgumentError(f"session.tensor: {address!r} is not an address from this session's allocate")
        return Tensor(*self._allocated[address], engine)

    def __getattr__(self, name: str) -> Any:
        if name not in self._LENT:
            raise AttributeError(f"a session has no {name!r}")
        return getattr(self._engine(), name)

    def _engine(self) -> CudaEngine:
        if self._lender is None:
            raise DeviceError("this session has ended; use it only inside its with block")
        return self._lender

    def _end(self) -> None:
        self._lender, self._read, self._allocated = None, [], {}


@contextmanager
def session(device: Device = "cuda") -> Iterator[Session]:
    """Lends an engine to the block, which has it to itself. Queue all work on the session's `stream`."""
    engine = _cuda_engine("session", device)
    lent = Session(engine)
    with engine.queue.entered():
        try:
            yield lent
        finally:
            lent._end()


def _cuda_engine(name: str, device: Device) -> CudaEngine:
    engine = resolve(device)
    if not isinstance(engine, CudaEngine):
        raise DeviceError(f"{name} needs a CUDA device, not {engine}; move tensors with x.to_device('cuda')")
    return engine


def _address(name: str, engine: CudaEngine, x: Tensor) -> int:
    if not isinstance(x, Tensor):
        raise DTypeError(f"{name}: only a tensor has an address; convert the {type(x).__name__} with asarray")
    if not is_eager([x]):
        raise TracerError(
            f"{name} works on values, not under a transform or on a tensor that requires a gradient; "
            "declare an op with pullback.extend, or detach the tensor"
        )
    if x.engine is not engine:
        raise DeviceError(f"{name}: the tensor is not on this engine of {engine}; move it with to_device")
    return int(x.data.ptr)
