"""memory_limit=, and the same slices on a cluster."""

import contextlib
import gc
import importlib
import os
import pickle
import re
import signal
import tracemalloc

import numpy as np
import pytest

import pullback as pb
from pullback.extend import ALL, Spec
from pullback.testing import Case, assert_close, normal
from pullback.transforms import cluster

pytest.importorskip("cotengra")

RING = "abi,bcj,cdk,dal,ik,jl->ij"
SHAPES = [(4, 4, 3)] * 4 + [(3, 3)] * 2


def sliced_ring(*operands, **options):
    return pb.einsum(RING, *operands, **{"memory_limit": 1200 * operands[0].dtype.itemsize} | options)


def triangle(a, b, c):
    return pb.einsum("iij,jk,kim->m", a, b, c, memory_limit=300 * a.dtype.itemsize)


TRIANGLE = normal(4, 4, 6), normal(6, 5), normal(5, 4, 2)
CASES = [
    Case(
        triangle, *TRIANGLE, reference=lambda *xs: np.einsum("iij,jk,kim->m", *xs), dtypes=dtypes, order=order
    )
    for dtypes, order in [(["complex128"], 2), ([t for t in ALL if t != "complex128"], 0)]
]


def test_cases(case, dtype, device):
    case.check(dtype, device)


def ring_operands():
    rng = np.random.default_rng(0)
    return [pb.asarray(rng.standard_normal(shape)) for shape in SHAPES]


def with_gradient(f, operands, transform=lambda g: g):
    both = pb.value_and_grad(lambda *xs: pb.sum(f(*xs) ** 2), tuple(range(len(operands))))
    return transform(both)(*operands)


def slices(*arguments, **options):
    found = re.search(r"Slices: +([\d,]+)", pb.einsum_path(*arguments, **options)[1])
    return int(found[1].replace(",", "")) if found else 1


def test_sliced_outputs_and_gradients(device):
    operands = ring_operands()
    assert slices(RING, *operands, memory_limit=1200 * 8) > 9
    assert_close(
        with_gradient(sliced_ring, operands), with_gradient(lambda *xs: pb.einsum(RING, *xs), operands)
    )


def test_slices_linearize_and_transpose(device):
    x, *others = ring_operands()

    @pb.custom_jvp
    def f(x):
        return sliced_ring(x, *others)

    f.defjvp(lambda xs, ts: (f(*xs), sliced_ring(*ts, *others)))
    value, linear = pb.linearize(lambda x: sliced_ring(x, *others), x)
    assert_close(linear(2 * x), 2 * value)
    assert_close(with_gradient(f, [x]), with_gradient(lambda x: pb.einsum(RING, x, *others), [x]))


def test_a_limit_below_the_operands_bounds_the_intermediates():
    x, path = Spec((4096, 64), "float64"), [(0, 1), (0, 1), (0, 1)]
    report = pb.einsum_path("ia,ja,ib,jb->", x, x, x, x, optimize=path, memory_limit=x.nbytes)[1]
    assert int(re.search(r"Peak memory: +([\d,]+)", report)[1].replace(",", "")) < x.nbytes


def test_a_long_axis_is_cut_into_few_pieces():
    x, path = Spec((4096, 4), "float64"), [(0, 1), (0, 1), (0, 1)]
    assert slices("ia,ja,ib,jb->", x, x, x, x, optimize=path, memory_limit=1 << 30) == 1
    assert 2 <= slices("ia,ja,ib,jb->", x, x, x, x, optimize=path, memory_limit=1 << 26) <= 32


def outer_trace(x, y, **options):
    """The trace of (x y.T)(y x.T), on a path that builds both of those matrices."""
    return pb.einsum("ia,ja,ib,jb->", x, y, x, y, optimize=[(0, 1), (0, 1), (0, 1)], **options)


def outer_trace_expected(x, y):
    value = np.sum((x.T @ x) * (y.T @ y))
    return value**2, (4 * value * x @ (y.T @ y), 4 * value * y @ (x.T @ x))


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_value_and_gradient_stay_under_the_limit(transform, device):
    rows, limit = (2048, 8 << 20) if device == "cpu" else (1 << 17, 1 << 30)  # unsliced: 32 MiB, 128 GiB
    x, y = np.random.default_rng(0).standard_normal((2, rows, 4))

    def run(where, rows=rows):
        operands = [pb.asarray(z[:rows], device=where) for z in (x, y)]
        return with_gradient(lambda *xs: outer_trace(*xs, memory_limit=limit), operands, transform)

    if device == "cpu":
        run("cpu", rows - 16)  # so that importing is not measured
        gc.collect()
        tracemalloc.start()
        try:
            result, peak = run("cpu"), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < limit
        assert_close(result, outer_trace_expected(x, y), 1e-11)
    else:
        with pb.gpu.CudaEngine.open(0, memory_limit=limit) as engine:
            assert_close(run(engine), outer_trace_expected(x, y), 1e-11)


def test_what_cannot_fit_raises_at_once(device):
    x = pb.ones((1 << 22, 2))
    with pytest.raises(MemoryError, match=r"intermediate takes .* \(128.0 TiB\).* memory_limit="):
        outer_trace(x, x)
    with pytest.raises(MemoryError, match=r"the result, .* \(128.0 TiB\).* memory_limit="):
        pb.jit(lambda x: pb.einsum("ia,ja->ij", x, x))(x)
    with pytest.raises(
        MemoryError, match=r"result alone takes 67,108,864 bytes .* memory_limit is 1,000 bytes"
    ):
        pb.einsum("ia,ia->ia", x, x, memory_limit=1000)
    with pytest.raises(pb.OutOfMemoryError, match="too large for a memory_limit of 100 bytes"):
        sliced_ring(*ring_operands(), memory_limit=100)


@contextlib.contextmanager
def local_client(workers):
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options) as local,
        local.get_client() as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with local_client(workers=2) as client:
        yield client


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_a_cluster_gives_value_and_gradient(client, transform, device):
    operands = ring_operands()
    spread = with_gradient(lambda *xs: sliced_ring(*xs, executor=client), operands, transform)
    assert spread[0].device == device
    assert_close(spread, with_gradient(lambda *xs: pb.einsum(RING, *xs), operands))


def test_a_cluster_slices_without_a_limit_and_shows_progress(client, capsys):
    x, y = np.random.default_rng(0).standard_normal((2, 128, 4))
    assert_close(outer_trace(x, y, executor=client, progress=True) ** 2, outer_trace_expected(x, y)[0])
    assert "64/64" in capsys.readouterr().err


def test_workers_share_the_work_under_the_limit(client):
    x, y = np.random.default_rng(0).standard_normal((2, 4096, 4))  # unsliced: 128 MiB
    limit = 64 << 20

    def peak():
        """On the host, and on the worker's GPU if it has one."""
        device = importlib.import_module("pullback.transforms.cluster")._device()
        on_device = 0 if device == "cpu" else device.memory_stats().peak_reserved
        return max(tracemalloc.get_traced_memory()[1], on_device)

    def jobs_fetched(dask_worker):
        keys = [key for transfer in dask_worker.transfer_incoming_log for key in transfer["keys"]]
        return [key for key in keys if "einsum-job" in str(key)]

    outer_trace(x[:64], y[:64], executor=client)  # importing is slow while memory is traced
    earlier = client.run(jobs_fetched)
    client.run(tracemalloc.start)
    try:
        result = with_gradient(lambda *xs: outer_trace(*xs, executor=client, memory_limit=limit), [x, y])
        assert max(client.run(peak).values()) < limit
    finally:
        client.run(tracemalloc.stop)
    assert_close(result, outer_trace_expected(x, y), 1e-11)
    # Forward and backward, one worker receives the operands and the other fetches them from it, once.
    assert sum(len(keys) - len(earlier[name]) for name, keys in client.run(jobs_fetched).items()) == 2


def install(client, before_task):
    """Makes each worker call `before_task(starts)` in each task. Gives the function that undoes that."""

    def patch():
        module = importlib.import_module("pullback.transforms.cluster")
        original = module._compiled

        def compiled(*key):
            return lambda tensors, starts: (before_task(starts), original(*key)(tensors, starts))[1]

        module._compiled, compiled.original = compiled, original

    def restore():
        module = importlib.import_module("pullback.transforms.cluster")
        module._compiled = getattr(module._compiled, "original", module._compiled)

    client.run(patch)
    return lambda: client.run(restore)


def test_a_worker_error_keeps_its_type(client):
    def fail(starts):
        if sum(starts) == 2:
            raise pb.OutOfMemoryError("this worker is full")

    undo = install(client, fail)
    try:
        with pytest.raises(pb.OutOfMemoryError, match="this worker is full"):
            sliced_ring(*ring_operands(), executor=client)
    finally:
        undo()


def test_a_killed_worker_changes_nothing(client, tmp_path):
    operands, note = ring_operands(), tmp_path / "killed"
    expected = sliced_ring(*operands, executor=client)

    def die_once(starts):
        if sum(starts) == 3 and not note.exists():
            note.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    undo = install(client, die_once)
    assert_close(sliced_ring(*operands, executor=client), expected, 0)
    assert note.exists()
    client.wait_for_workers(2)
    undo()


def simulate(w, x):
    final = pb.fori_loop(0, 3, lambda _, y: pb.sin(w @ y), x["start"])
    return {"final": final * x["n"], "up": final[0] > 0, "zero": -0.0 * x["n"]}


@pytest.mark.parametrize(
    ("batch_size", "transform"), [(None, lambda f: f), (4, pb.jit)], ids=["eager", "jit"]
)
def test_map_on_a_cluster_gives_value_and_gradient(client, batch_size, transform, device):
    w, starts = (pb.asarray(np.random.default_rng(0).standard_normal(shape)) for shape in ((2, 2), (10, 2)))

    def run(**options):
        def loss(w, starts):
            ys = pb.map(lambda x: simulate(w, x), {"start": starts, "n": np.arange(10)}, **options)
            return pb.sum(ys["final"] ** 2), ys

        return transform(pb.value_and_grad(loss, (0, 1), has_aux=True))(w, starts)

    spread = run(batch_size=batch_size, executor=client)
    assert_close(spread, run())
    assert pb.all(pb.signbit(spread[0][1]["zero"]))


@pytest.mark.slow
def test_map_on_a_cluster_survives_a_worker_and_keeps_errors(client, tmp_path):
    table, note = pb.linspace(0, 1, 20), tmp_path / "killed"
    gradient = pb.grad(
        lambda w: pb.sum(pb.map(lambda i: pb.sin(w * table[i]), np.arange(20), executor=client))
    )
    expected = gradient(0.3)
    with pytest.raises(pb.IndexingError, match="index 20"):
        pb.map(lambda i: table[i], np.arange(17, 21), executor=client)
    with pb.on_error("nan"):
        assert pb.isnan(pb.map(lambda i: table[i], np.array([0, 20]), executor=client)).tolist() == [
            False,
            True,
        ]
    assert pb.map(pb.sin, np.zeros((0, 2)), executor=client).shape == (0, 2)
    with pytest.raises(pb.ArgumentError, match="map: executor must be"):
        pb.map(pb.sin, np.ones(2), executor="local")

    def die_once(starts):
        if starts == [7] and not note.exists():
            note.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    undo = install(client, die_once)
    assert gradient(0.3) == expected and note.exists()
    client.wait_for_workers(2)
    undo()


@pytest.mark.slow
def test_the_number_of_workers_changes_no_bit(client):
    xs = np.random.default_rng(0).standard_normal((40, 3)).astype(np.float32)

    def results(executor):
        gradient = pb.grad(lambda w: pb.sum(pb.map(lambda x: pb.sin(w * x), xs, executor=executor)))
        return gradient(xs[0]), sliced_ring(*ring_operands(), executor=executor)

    with local_client(workers=1) as alone:
        assert_close(results(alone), results(client), 0)


def test_a_task_of_map_gets_its_own_rows_alone(client):
    def received(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    xs, before = np.random.default_rng(0).standard_normal((8, 1 << 16)), client.run(received)
    assert_close(pb.map(pb.sum, xs, executor=client), xs.sum(1))
    assert all(now - before[name] < xs[0].nbytes for name, now in client.run(received).items())


def test_a_workers_warning_reaches_the_caller(client):
    def checked(x):
        return pb.extend.guard(x, x < 0, pb.extend.Failure(pb.DegenerateSpectrumWarning, "below zero"))

    with pytest.warns(pb.DegenerateSpectrumWarning, match="below zero") as caught:
        assert pb.map(checked, np.array([1.0, -2.0, -3.0]), executor=client).tolist() == [1, -2, -3]
    assert len(caught) == 1


def test_a_transformed_function_is_a_task(client):
    table = pb.arange(3.0)
    slope = pb.jit(pb.grad(lambda x: pb.sum(table * x**2)))
    assert [float(y) for y in client.gather(client.map(slope, [1.0, 2.0]))] == [6, 12]


def test_a_workers_task_runs_on_an_engine_of_its_own(device):
    """This needs no Dask, so it runs wherever there is a GPU."""
    program, _ = pb.extend.stage_function(lambda x: [pb.sin(x), x], [pb.extend.Spec((2,), pb.float64)])
    slicing, xs = pb.extend.Slicing((6,), ((0, None),), ((0, None), (None,))), np.arange(12.0).reshape(6, 2)
    job = pickle.loads(pickle.dumps(cluster.Job(program, slicing, [xs])))
    for start in (0, 1, 2, 3):
        rows = xs[start : start + 3]
        assert_close(job.run((range(start, start + 3),)).arrays, [np.sin(rows), rows.sum(0)])
    if device != "cpu":
        assert cluster._device() == device and cluster._device() is not pb.ones(1).device


def test_many_single_precision_slices_add_up_accurately():
    program = pb.make_program(lambda x: [x], np.float32(0))
    slicing = pb.extend.Slicing((100_000,), ((0,),), ((),))
    (total,) = pb.extend.sum_slices(
        pb.full(100_000, 0.1, pb.float32), program=program, slicing=slicing, cluster=None
    )
    assert total.dtype == pb.float32 and float(total) == pytest.approx(10_000, rel=2e-7)
