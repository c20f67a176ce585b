"""The part of a CUDA engine that knows no programs: memory, transfers, kernels and vendor handles."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from pullback.core.dtypes import Array, DTypeLike
from pullback.core.engine import BackendKind, Engine
from pullback.core.spec import Spec
from pullback.errors import ArgumentError, BackendUnavailableError
from pullback.gpu import driver, graphs, interop, libraries
from pullback.gpu.kernels.addresses import pointer_array_launch
from pullback.gpu.kernels.launch import Launch
from pullback.gpu.launcher import Launcher
from pullback.gpu.pool import Buffer, MemoryStats
from pullback.gpu.queue import Queue
from pullback.gpu.residents import Resident
from pullback.gpu.step import Step
from pullback.gpu.transfers import ON_DEVICE
from pullback.gpu.vendor import Blas, Solver

T = TypeVar("T")

_MAX_SHARED_MEMORY = 97  # cudaDevAttrMaxSharedMemoryPerBlockOptin


class CudaDevice(Engine):
    """A stream on one GPU, with its memory pool, vendor handles and kernels. Threads may share it."""

    kind = BackendKind.CUDA

    def __init__(self, index: int, memory_limit: int | None) -> None:
        self.index, self.info = index, driver.describe(index)
        self.name, self.architecture = self.info.device, self.info.architecture
        self.multiprocessors = self.info.multiprocessors
        self._runtime = driver.cupy().cuda.runtime
        self.shared_memory: int = self._runtime.deviceGetAttribute(_MAX_SHARED_MEMORY, index)
        self.queue = queue = Queue(index, memory_limit)
        self.stream, self.pool = queue.stream, queue.pool
        self.guarded, self.pace, self.release_with = queue.guarded, queue.pace, queue.release_with
        self.launcher = Launcher(queue, self.architecture, self.shared_memory)
        self._resources: dict[Hashable, tuple[Any, Callable[[Any], object] | None]] = {}
        self._upload, self._download = self.guarded(self._write), self.guarded(self._read)
        self._synchronize = self.guarded(self._drain)

    @classmethod
    def open(cls, device: int | str = 0, *, memory_limit: int | None = None) -> Self:
        """A new engine on a device, given as `0` or `"cuda:0"`. Its pool stays in `memory_limit` bytes."""
        number = "0" if device == "cuda" else str(device).removeprefix("cuda:")
        if not number.isdecimal():
            raise ArgumentError(f"CudaEngine.open: device must be an index or 'cuda:N'; got {device!r}")
        _check_limit(memory_limit)
        if int(number) >= (count := driver.device_count()):
            names = ", ".join(f"cuda:{index}" for index in range(count))
            raise BackendUnavailableError(f"there is no cuda:{number}; this machine has {names}")
        driver.check_architecture(driver.describe(int(number)), driver.release())
        return cls(int(number), memory_limit)

    def private(self) -> Self:
        return self.open(self.index)

    def close(self) -> None:
        """Waits for queued work and frees the engine's resources. Its tensors can no longer be used."""

        def destroy_resources() -> None:
            while self._resources:
                resource, destroy = self._resources.popitem()[1]
                if destroy:
                    destroy(resource)

        self.queue.close(destroy_resources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Memory

    def memory_stats(self) -> MemoryStats:
        """What the pool holds."""
        return self.pool.stats()

    def set_memory_limit(self, nbytes: int | None) -> None:
        """From now on the pool does not grow past `nbytes`. None lifts the limit."""
        _check_limit(nbytes)
        self.pool.limit = nbytes
        self.free_caches()

    def free_caches(self) -> None:
        """Gives the driver back the memory that no tensor or prepared program needs."""
        self.queue.free_caches()

    # What the core asks of an engine

    def upload(self, array: Array) -> Buffer:
        return self._upload(array)

    def download(self, data: Buffer, spec: Spec) -> Array:
        return self._download(data, spec)

    def synchronize(self) -> None:
        if not self.queue.closed:
            self._synchronize()

    def poll(self) -> None:
        if self.queue.failures.is_waiting:
            self.synchronize()

    def to_dlpack(self, data: Buffer, spec: Spec, **options: Any) -> Any:
        return self.guarded(interop.export)(self.queue, data, spec, options)

    def from_dlpack(self, source: Any, copy: bool | None) -> tuple[Buffer, Spec]:
        """Also takes an object that has only `__cuda_array_interface__`. Copies unless `copy` is False."""
        return self.guarded(interop.adopt)(self.queue, source, copy)

    def _write(self, array: Array) -> Buffer:
        data = self.pool.allocate(array.nbytes)
        if array.nbytes:
            self.queue.transfers.write(data.ptr, array)
        return data

    def _read(self, data: Buffer, spec: Spec) -> Array:
        array = self.read(data.ptr, spec.dtype, spec.size).reshape(spec.shape)
        self._drain()
        return array

    def _drain(self) -> None:
        self.queue.drain()
        self.queue.failures.report()

    # For plans

    def bind(self, launch: Launch) -> Callable[..., None]:
        """A function that queues the launch, given its `...` arguments. Compiling starts at once."""
        return self.launcher.bind(launch)

    def kernel_step(self, launch: Launch, label: str | None = None) -> Step:
        """The step of one launch whose `...` arguments are the op's inputs and then its outputs."""
        return Step(self.launcher.bind(launch, ignored=1), label or launch.name, concurrent=True)

    def pointer_array(self, count: int, stride: int) -> Callable[[int, int], None]:
        """`fill(table, base)`, which writes `count` addresses, `stride` bytes apart from `base` on."""
        return self.bind(pointer_array_launch(count, stride))

    def resource(
        self, key: Hashable, create: Callable[[], T], destroy: Callable[[T], Any] | None = None
    ) -> T:
        """The engine's one `create()` for `key`, which `close` passes to `destroy`."""
        with self.queue.entered():
            if key not in self._resources:
                self._resources[key] = create(), destroy
            return self._resources[key][0]  # type: ignore[no-any-return]

    def resident(self, value: T, remake: Callable[[], T]) -> Resident[T]:
        """A holder for something costly on the host, which lets it go if it turns out not to recur."""
        with self.queue.entered():
            return Resident(self.resource(f"newcomers of {type(value)}", deque), value, remake)

    @property
    def cublas(self) -> Blas:
        """cuBLAS on this engine's stream, loaded at first use."""
        return self.resource(Blas, lambda: Blas(self.stream), Blas.close)

    @property
    def cusolver(self) -> Solver:
        """cuSOLVER on this engine's stream, loaded at first use."""
        return self.resource(Solver, lambda: Solver(self.stream), Solver.close)

    @property
    def cufft(self) -> Any:
        """`nvmath.bindings.cufft`, loaded at first use."""
        return self.resource(libraries, lambda: libraries.bindings("cufft", "cufft"))

    # For running steps

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Queues a copy between device addresses."""
        if nbytes and destination != source:
            self._runtime.memcpyAsync(destination, source, nbytes, ON_DEVICE, self.stream)

    def fill(self, destination: int, byte: int, nbytes: int) -> None:
        """Queues a fill of device memory with one byte."""
        if nbytes:
            self._runtime.memsetAsync(destination, byte, nbytes, self.stream)

    def read(self, address: int, dtype: DTypeLike, count: int = 1) -> Array:
        """Waits for the stream, and gives `count` values. A step that calls this is not capturable."""
        if not count:
            return np.empty(0, dtype)
        return self.queue.transfers.read(address, count * np.dtype(dtype).itemsize).view(dtype)

    def overlap(self, works: Sequence[graphs.Work], width: int) -> None:
        """Queues independent works. In a graph, `width` of them run at a time."""
        graphs.queue_branches(
            self.queue, works, lambda: [{i - width} if i >= width else set() for i in range(len(works))]
        )

    def capture(self, work: graphs.Work) -> graphs.Work:
        """Records what `work` queues, and gives the function that replays it on the same addresses."""
        return graphs.capture(self.queue, work)


def _check_limit(nbytes: int | None) -> None:
    if nbytes is not None and not (isinstance(nbytes, int | np.integer) and nbytes >= 0):
        raise ArgumentError(f"a memory limit is a whole number of bytes, or None; got {nbytes!r}")
