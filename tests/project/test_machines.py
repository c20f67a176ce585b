"""Other machines than the one at hand: more cores, another BLAS, no LLVM, another CUDA, several GPUs."""

import ctypes
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.cpu import fortran, threads
from pullback.gpu.vendor import Solver

pytestmark = pytest.mark.versions


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


WITHOUT_LLVM = """
import sys; sys.modules["llvmlite"] = None
import numpy as np, pullback as pb

rng = np.random.default_rng(0)
stack, image = pb.asarray(rng.random((64, 4, 4)) + 4 * np.eye(4)), pb.asarray(rng.random((600, 600)))
matrix = pb.sparse.diags_array([1.0, 3.0, 1.0], offsets=[-1, 0, 1], shape=(600, 600))
programs = [
    (lambda a: pb.linalg.svdvals(a) + pb.linalg.eigvalsh(a + a.mT) + pb.linalg.qr(a).R[..., 0], stack),
    (lambda a: pb.linalg.solve(a, a.mT) + pb.linalg.cholesky(a @ a.mT) * pb.linalg.det(a).mean(), stack),
    (lambda a: pb.scan(lambda c, x: (pb.sin(c + x), c), a[0], a)[1], stack),
    (lambda x: pb.nn.softmax(pb.special.erf(x)) * abs(pb.fft.fft(x)) + pb.cumsum(pb.sort(x), 0).T, image),
    (lambda x: pb.signal.convolve2d(x, x[:3, :3], mode="same") + matrix @ x, image),
    (lambda x: x * pb.random.normal(pb.random.key(0), x.shape), image),
]
for f, x in programs:
    gradient = pb.grad(lambda x: pb.sum(f(x) ** 2))
    staged = pb.jit(gradient)
    for _ in range(3):
        np.testing.assert_allclose(staged(x), gradient(x), rtol=1e-6, atol=1e-6)
print("done")
"""


@pytest.mark.slow
def test_with_compiling_off_no_llvm_loads():
    assert python(WITHOUT_LLVM, PULLBACK_CPU_COMPILE="never") == "done"


@pytest.mark.parametrize(("asked", "expected"), [("", 64), ("200", 64), ("8,2", 8)])
def test_no_more_threads_call_blas_than_its_table_holds(asked, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(384), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads.thread_count.__wrapped__() == expected


@pytest.mark.llvm
def test_a_worker_sees_the_limit_on_blas():
    """With whichever BLAS SciPy has, if threadpoolctl knows it."""
    found = pytest.importorskip("threadpoolctl").ThreadpoolController
    controls = fortran.thread_controls()
    if not found().select(user_api="blas").info():
        pytest.skip("this BLAS has no setting for the whole process")
    get, put = (
        ctypes.CFUNCTYPE(ctypes.c_int)(controls[0]),
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(controls[1]),
    )
    before, seen = get(), []
    try:
        put(1)
        worker = threading.Thread(target=lambda: seen.extend(found().select(user_api="blas").info()))
        worker.start()
        worker.join()
    finally:
        put(before)
    assert 1 in [library["num_threads"] for library in seen]
    assert get() == before


@pytest.mark.parametrize("integer", [ctypes.c_int32, ctypes.c_int64])
def test_a_blas_with_wide_integers_is_refused(integer, monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(integer)] * 3)
    def ilaver(major, minor, patch):
        major[0], minor[0], patch[0] = 3, 12, 0

    address = ctypes.cast(ilaver, ctypes.c_void_p).value
    monkeypatch.setattr(fortran, "_address", lambda name: address)
    monkeypatch.setattr(fortran, "_integer_bytes", fortran._integer_bytes.__wrapped__)
    if integer is ctypes.c_int32:
        assert fortran.fortran_routine.__wrapped__("gemm", pb.float64) == address
    else:
        with pytest.raises(pb.BackendUnavailableError, match=r"64-bit integers.*PULLBACK_CPU_COMPILE=never"):
            fortran.fortran_routine.__wrapped__("gemm", pb.float64)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_an_eager_sum_of_many_floats_stays_accurate(dtype, monkeypatch):
    """NumPy before 2.3 sums pairwise only within each of its buffers."""
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "never")
    terms = np.full(1 << 24, 0.1, dtype)
    assert complex(pb.sum(pb.asarray(terms, copy=False))) == pytest.approx(
        len(terms) * complex(terms[0]), 1e-6
    )


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("nvmath"), reason="needs nvmath-python")
def test_the_check_of_cuda_12_knows_every_vendor_call():
    path = Path(__file__).parents[2] / "scripts/check_cuda12.py"
    found = python(f"import runpy; print(runpy.run_path({str(path)!r})['symbols']())")
    assert all(name in found for name in ("cublasDcopy", "cusolverDnXsyevBatched"))


@pytest.mark.gpu
def test_the_batched_eigensolver_gets_a_zeroed_workspace(monkeypatch):
    """cuSOLVER 11.7.1 is reported to need that."""
    routine, dirty = Solver.routine, []

    def checked(solver, name, dtype=None):
        def call(*args):
            address, nbytes = args[10:12]
            dirty.append(engine.read(address, np.uint8, nbytes).any())
            routine(solver, name, dtype)(*args)

        return call if name == "xsyev_batched" else routine(solver, name, dtype)

    monkeypatch.setattr(Solver, "routine", checked)
    monkeypatch.setattr("pullback.linalg.cuda.tridiagonal.suits", lambda *_: False)  # as for a large batch
    a = np.random.default_rng(0).random((3, 80, 80))
    with pb.gpu.CudaEngine.open(0) as engine:
        for _ in range(3):  # later calls get memory that earlier ones have used
            found = pb.linalg.eigvalsh(pb.asarray(a, device=engine)).to_device("cpu")
            np.testing.assert_allclose(found, np.linalg.eigvalsh(a), atol=1e-11)
    assert dirty == [False] * 3


@pytest.mark.gpu
def test_a_new_thread_keeps_its_current_device():
    runtime, seen = pytest.importorskip("cupy").cuda.runtime, []

    def work(device):
        seen.append((float(pb.sum(pb.ones(3, device=device))), runtime.getDevice()))

    for info in pb.gpu.devices():
        thread = threading.Thread(target=work, args=[info.device])
        thread.start()
        thread.join()
    assert seen == [(3, 0)] * len(pb.gpu.devices())
