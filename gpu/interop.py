"""Sharing device memory with other libraries: DLPack and the CUDA array interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pullback.core.spec import Spec
from pullback.errors import ArgumentError, DeviceError
from pullback.gpu.driver import cupy

if TYPE_CHECKING:
    from pullback.gpu.engine import CudaEngine
    from pullback.gpu.pool import Buffer

_DEFAULT_STREAM = 1  # in DLPack, as in CUDA


class _Loan:
    """Lives for as long as the borrower of some memory uses it."""


def export(engine: CudaEngine, data: Buffer, spec: Spec, options: dict[str, Any]) -> Any:
    """A DLPack capsule. The consumer's stream waits for the work queued so far."""
    cuda = cupy().cuda

    def reclaim(_data: Buffer = data) -> None:
        # The consumer may have dropped its array with reads still queued. Its own stream may be gone by
        # now, but the default one, which PyTorch and CuPy use, waits for all blocking streams.
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, _DEFAULT_STREAM)
        cuda.runtime.streamWaitEvent(engine.stream, event.ptr)

    array = _view(_borrow(engine, data.ptr, spec, reclaim), spec)
    with engine.queue.cupy_stream:
        capsule = array.__dlpack__(**options)
    if options.get("copy"):
        engine.queue.drain()  # CuPy made the copy on our stream, in memory that it may reuse on another
    engine.pace()
    return capsule


def adopt(engine: CudaEngine, source: Any, copy: bool | None) -> tuple[Buffer, Spec]:
    """Another library's array, as a snapshot unless `copy` is False."""
    if hasattr(source, "__dlpack__"):
        array = cupy().from_dlpack(source.__dlpack__(stream=engine.stream))
    else:
        array = cupy().asarray(source)  # waits for the stream that the interface names
    spec = Spec(array.shape, array.dtype)
    if spec.size and array.device.id != engine.index:
        raise DeviceError(f"from_dlpack: the array is on cuda:{array.device.id}, not on {engine}")
    if copy is False and spec.size:
        if not array.flags.c_contiguous or array.data.ptr % 16:
            raise ArgumentError(
                "from_dlpack: copy=False needs a C-contiguous array that is aligned to 16 bytes; "
                "leave copy out"
            )
        engine.pace()
        return _borrow(engine, array.data.ptr, spec, lambda: array), spec
    data = engine.pool.allocate(spec.nbytes)
    if array.flags.c_contiguous:
        engine.copy(data.ptr, array.data.ptr, spec.nbytes)
    else:
        with engine.queue.cupy_stream:
            cupy().copyto(_view(data, spec), array)
    engine.queue.drain()  # from here on the source may be written or freed
    return data, spec


def _borrow(engine: CudaEngine, address: int, spec: Spec, give_back: Any) -> Buffer:
    """A buffer at `address`. `give_back` is held, and then called, once it is no longer in use."""
    cuda, loan = cupy().cuda, _Loan()
    engine.release_with(loan, give_back)
    return cuda.MemoryPointer(cuda.UnownedMemory(address, spec.nbytes, loan, engine.index), 0)


def _view(data: Buffer, spec: Spec) -> Any:
    return cupy().ndarray(spec.shape, spec.dtype, data)
