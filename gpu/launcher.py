"""Turns a `Launch` into a function that costs little more than the driver's own call."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from pullback.core.caching import BoundedCache
from pullback.core.failure import Failure
from pullback.errors import ArgumentError
from pullback.gpu import driver
from pullback.gpu.driver import cupy
from pullback.gpu.graphs import has_conditionals
from pullback.gpu.kernels import nvrtc
from pullback.gpu.kernels.launch import STATUS, Launch, encode, encode_all, struct_code
from pullback.gpu.queue import Queue

_STATIC_SHARED, _MAX_DYNAMIC_SHARED = 1, 8  # of CUfunction_attribute
_MAY_OVERLAP = 6  # of CUlaunchAttributeID: programmatic stream serialization
_OVERLAPS_FROM = 90  # the first architecture that has it


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute, whose value has 64 bytes."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("dimensions", ctypes.c_uint * 6),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


def _overlapping(launch: Launch, stream: int) -> LaunchConfig:
    attribute = ctypes.pointer(_Attribute(_MAY_OVERLAP, (1,)))
    return LaunchConfig(launch.dimensions(), launch.shared, stream, attribute, 1)


class Function:
    """A kernel that is loaded on the device."""

    def __init__(self, queue: Queue, cubin: nvrtc.Cubin, shared_memory: int) -> None:
        api = cupy().cuda.driver
        module = api.moduleLoadData(cubin.image)
        queue.release_with(self, partial(api.moduleUnload, module))
        self.handle: int = api.moduleGetFunction(module, cubin.symbol)
        self.parameters = cubin.parameters
        self.max_shared = shared_memory - api.funcGetAttribute(_STATIC_SHARED, self.handle)
        api.funcSetAttribute(self.handle, _MAX_DYNAMIC_SHARED, self.max_shared)


class Launcher:
    """Binds launches to one engine's stream, and keeps their kernels loaded."""

    def __init__(self, queue: Queue, architecture: str, shared_memory: int) -> None:
        self._queue, self._architecture, self._shared_memory = queue, architecture, shared_memory
        self._functions: BoundedCache[tuple[str, str], Function] = BoundedCache(1024)
        # Any driver with conditional nodes can also record such launches.
        self._overlaps = int(architecture.removeprefix("sm_")) >= _OVERLAPS_FROM and has_conditionals()

    def load(self, source: str, name: str) -> Function:
        """The kernel, once it has compiled."""
        function = self._functions.get((source, name))
        if function is None:
            cubin = nvrtc.start(source, name, self._architecture).result()
            function = self._functions.put((source, name), Function(self._queue, cubin, self._shared_memory))
        return function

    def bind(self, launch: Launch, ignored: int = 0) -> Callable[..., None]:
        """A function of the launch's `...` arguments, and of `ignored` addresses after them."""
        shared, queue, stream = launch.shared, self._queue, self._queue.stream
        overlaps = launch.overlaps and self._overlaps
        grid_x, grid_y, grid_z, block_x, block_y, block_z = launch.dimensions()
        launch_kernel = cupy().cuda.driver.launchKernel
        if (launch.source, launch.name) not in self._functions:
            nvrtc.start(launch.source, launch.name, self._architecture)
        handle = table = 0
        pack: Any = None
        held: object = None  # what `handle` and `table` point into

        def run(*args: Any) -> None:
            nonlocal handle, table, pack, held
            if not handle:  # waiting for the compiler only now lets a program's kernels compile together
                function = self.load(launch.source, launch.name)
                pack, pointers = self._prepare(launch, function, ignored)
                handle, table, held = function.handle, ctypes.addressof(pointers), (function, pointers)
            pack(*args)
            if overlaps and queue.capturing:  # outside a graph, the host is the slower side anyway
                config = ctypes.byref(_overlapping(launch, stream))
                driver.call("cuLaunchKernelEx", config, ctypes.c_void_p(handle), ctypes.c_void_p(table), None)
                return
            launch_kernel(handle, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream, table, 0)

        return run

    def _prepare(self, launch: Launch, function: Function, ignored: int) -> tuple[Callable[..., None], Any]:
        """What writes a call's arguments, and the driver's table of pointers to all the arguments."""
        if launch.shared > function.max_shared:
            raise ArgumentError(
                f"{launch.name}: {launch.shared} bytes of shared memory were asked for; "
                f"this device has {function.max_shared} left for a block"
            )
        pointers = (ctypes.c_void_p * len(launch.args))()
        fixed = encode_all(launch.name, function.parameters, [self.resolve(a, pointers) for a in launch.args])
        varying = [parameter for parameter, data in zip(function.parameters, fixed) if data is None]
        codes = [*map(struct_code, varying), *"Q" * ignored]
        layout = struct.Struct("=" + "".join(codes))

        # The varying arguments come first and side by side, so that one call writes them all.
        content = b"".join([bytes(layout.size), *filter(None, fixed)])
        buffer = ctypes.create_string_buffer(content)
        base = ctypes.addressof(buffer)
        of_varying = itertools.accumulate((struct.calcsize(code) for code in codes), initial=base)
        of_fixed = itertools.accumulate(map(len, filter(None, fixed)), initial=base + layout.size)
        pointers[:] = [next(of_varying if data is None else of_fixed) for data in fixed]

        pack = partial(layout.pack_into, buffer, 0)
        complexes = [(i, p) for i, p in enumerate(varying) if p.kind == "c" and not p.pointer]
        if not complexes:
            return pack, pointers

        def pack_complex(*args: Any) -> None:
            values = list(args)
            for position, parameter in complexes:
                values[position] = encode(parameter, values[position])
            pack(*values)

        return pack_complex, pointers

    def resolve(self, arg: Any, owner: object) -> Any:
        """The number that a kernel gets for a `Failure` or `STATUS`. A failure's lasts as long as `owner`."""
        failures = self._queue.failures
        if isinstance(arg, Failure):
            code = failures.add(arg)
            self._queue.release_with(owner, partial(failures.forget, code))
            return code
        return failures.address if arg is STATUS else arg
