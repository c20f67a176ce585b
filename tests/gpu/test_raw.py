"""Users' own kernels, raw sessions, and memory shared with other libraries."""

import gc

import numpy as np
import pytest

import pullback as pb
from pullback.extend import Spec
from pullback.gpu import Kernel, Launch, ctype, driver, host_scalar

pytestmark = pytest.mark.gpu

SOURCE = """
using namespace pb;
template <class T> __global__ void axpy(T a, const T* x, const T* y, T* out, int n) {
  if (thread_index() < n) out[threadIdx.x] = a * x[threadIdx.x] + y[threadIdx.x];
}
__global__ void slow_copy(const double* x, double* out) {
  for (i64 start = clock64(); clock64() - start < 100000000;) {}
  out[threadIdx.x] = x[threadIdx.x];
}
__global__ void through_shared(Array<int, 2> values, int last, int* out) {
  extern __shared__ int cells[];
  cells[last] = values[1];
  *out = block_sum(cells[last]);
}
__global__ void arithmetic(const complex128* z, complex128* out) {
  complex128 a = z[0], b = z[1];
  out[0] = a / b, out[1] = b / a, out[2] = multiply_add(conj(a), complex128(2, 3), b);
  out[3] = {magnitude(a), warp_max(threadIdx.x == 5 ? abs2(b / magnitude(b)) : 0.0)};
}
"""
AXPY, SLOW_COPY = Kernel(SOURCE, "axpy<double>"), Kernel(SOURCE, "slow_copy")


@pytest.mark.parametrize(("dtype", "a"), [("int16", -3), ("float32", 2.0**-140), ("complex128", 2j)])
def test_a_kernel_takes_tensors_and_numbers(engine, dtype, a):
    x, axpy = pb.asarray([1, 2, 3], dtype=dtype), Kernel(SOURCE, f"axpy<{ctype(dtype)}>")
    (out,) = axpy(a, x, pb.zeros_like(x), x.spec, 3, grid=1, block=32)
    assert out.device is engine and out.tolist() == [a, 2 * a, 3 * a]


def test_structs_and_large_shared_memory(engine):
    kernel, values = Kernel(SOURCE, "through_shared"), np.array([1, 2], np.int32)
    (out,) = kernel(values, 15_000, Spec((), "int32"), grid=1, block=96, shared=60_004)
    assert int(out) == 192
    with pytest.raises(pb.ArgumentError, match="shared memory"):
        kernel(values, 0, Spec((), "int32"), grid=1, block=96, shared=1 << 20)


def test_the_headers_complex_numbers_keep_their_range(engine):
    a, b = 3e200 + 4e200j, 2e200 - 1e200j
    (out,) = Kernel(SOURCE, "arithmetic")(pb.asarray([a, b]), Spec((4,), "complex128"), grid=1, block=32)
    assert out.tolist()[:3] == pytest.approx([a / b, b / a, a.conjugate() * (2 + 3j) + b], rel=1e-14)
    assert [out.tolist()[3].real, out.tolist()[3].imag] == pytest.approx([5e200, 1], rel=1e-14)


@pytest.mark.parametrize(
    ("position", "make", "error", "message"),
    [
        (0, lambda x: x, pb.DTypeError, "parameter 0 is double and takes a number"),
        (1, lambda x: pb.astype(x, "float32"), pb.DTypeError, r"const double\* and takes a matching dtype"),
        (1, lambda x: np.ones(3), pb.DTypeError, "takes a tensor; got ndarray"),
        (1, lambda x: 4096, pb.DTypeError, "takes a tensor; got int"),
        (1, lambda x: x.to_device("cpu"), pb.DeviceError, "to_device"),
        (1, lambda x: pb.asarray(x, requires_grad=True), pb.TracerError, "declare an op"),
        (3, lambda x: x, pb.DTypeError, "immutable"),
        (4, lambda x: 2**40, pb.DTypeError, "parameter 4 is int"),
    ],
)
def test_a_kernels_arguments_are_checked(engine, position, make, error, message):
    x = pb.ones(3)
    args = [2.0, x, x, x.spec, 3]
    with pytest.raises(error, match=message):
        AXPY(*args[:position], make(x), *args[position + 1 :], grid=1, block=32)
    assert AXPY(*args, grid=1, block=32)[0].tolist() == [3, 3, 3]


def test_a_session_lends_memory_handles_and_resources(engine):
    x, destroyed = pb.asarray([1.0, 2.0]), []
    with pb.gpu.session(engine) as lent:
        y, z = lent.allocate((2,), "float64"), lent.allocate((2,), "float64")
        lent.copy(y, lent.address(x), 16)
        lent.cublas.routine("scal", "float64")(2, host_scalar(10, "float64"), y, 1)
        lent.bind(Launch(SOURCE, "axpy<double>", 1, 32, (2, ..., ..., ..., 2)))(y, lent.address(x), z)
        assert lent.read(y, "float64", 2).tolist() == [10, 20]
        assert lent.resource("key", lambda: "one", destroyed.append) == lent.resource("key", lambda: "two")
        result = lent.tensor(z)
    assert result.tolist() == [21, 42]
    with pytest.raises(pb.DeviceError, match="has ended"):
        lent.address(x)
    engine.close()
    assert destroyed == ["one"]


@pytest.fixture
def cupy():
    return driver.cupy()


def test_a_consumers_stream_waits_for_ours(engine, cupy):
    (x,) = SLOW_COPY(pb.asarray([1.0, 2.0]), Spec((2,), "float64"), grid=1, block=2)
    with cupy.cuda.Stream(non_blocking=True):
        shared = cupy.from_dlpack(x)
        assert shared.get().tolist() == [1, 2] and shared.data.ptr == x.data.ptr


def test_exported_memory_outlives_its_tensor(engine, cupy):
    shared = cupy.from_dlpack(pb.asarray([1.0, 2.0]))
    gc.collect(), engine.synchronize()
    others = [pb.zeros(2) for _ in range(10)]
    engine.synchronize()
    assert shared.get().tolist() == [1, 2]
    del shared, others
    engine.free_caches()
    assert engine.memory_stats().used == 0


@pytest.mark.parametrize("copy", [None, False, True])
def test_our_stream_waits_for_the_producers(cupy, copy):
    cycles = np.int64(100_000_000)
    fill = cupy.RawKernel(
        'extern "C" __global__ void fill(double* x, long long cycles) {'
        "  for (long long start = clock64(); clock64() - start < cycles;) {} x[threadIdx.x] = 7; }",
        "fill",
    )
    pb.ones(1, device="cuda").tolist()
    with cupy.cuda.Stream(non_blocking=True):
        source = cupy.asarray(np.zeros(2))
        fill((1,), (2,), (source, cycles))
        x = pb.from_dlpack(source, copy=copy)
    assert x.tolist() == [7, 7]
    assert (x.data.ptr == source.data.ptr) == (copy is False)


def test_strided_and_misaligned_arrays_are_copied(cupy):
    values = np.arange(12.0).reshape(3, 4)
    for view in (lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a.ravel()[1:]):
        assert pb.from_dlpack(view(cupy.asarray(values))).tolist() == view(values).tolist()
        with pytest.raises(pb.ArgumentError, match="copy=False"):
            pb.from_dlpack(view(cupy.asarray(values)), copy=False)


def test_the_array_interface_goes_both_ways(engine, cupy):
    class Bare:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    (x,) = SLOW_COPY(pb.asarray([1.0, 2.0]), Spec((2,), "float64"), grid=1, block=2)
    shared = cupy.asarray(Bare(x))
    assert shared.get().tolist() == pb.asarray(Bare(shared)).tolist() == [1, 2]
