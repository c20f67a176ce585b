"""`contract` on CUDA: by cuBLAS or by one of two kernels of our own, whichever should be fastest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pullback.core.dtypes import INEXACT, DType, float64, is_complex
from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Step, scratch_layout
from pullback.gpu.gemm import bind_gemm
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops import permute
from pullback.gpu.ops.contract_kernels import BYTES, LAUNCH, Method, Problem, add_slices, stream, tiles
from pullback.gpu.vendor import LEAST_BLAS_WORKSPACE, Blas
from pullback.ops.gemm import PLAIN, Axis, Conj, Gemm, Labels, Sizes, arrange, extent, strided_axes

_GEMM_RATE = 26e6  # real multiply-adds in a microsecond
_GEMM_START = 2.5  # microseconds beyond a launch, which only aligned float64 kernels save
_TILE, _WAVES, _MIN_SIDE, _MIN_TERMS, _MIN_SLICES = 64, 1, 32, 128, 4
_MAX_TERMS = 1024  # of a slice. cuBLAS splits longer sums better itself
_UNSPLIT_TERMS = 256  # a sum no longer than this gains nothing from a split
_TINY = 1 << 12  # multiply-adds. One kernel serves all of these, so that few need compiling.


def plan(engine: CudaEngine, a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Step:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    result = a.with_shape(sizes[label] for label in labels[2])
    if not (a.size and b.size):
        return Step(lambda x, y, out, _: engine.fill(out, 0, result.nbytes), "empty sum", concurrent=True)
    axes, what = strided_axes(labels, sizes), f"{a} * {b} -> {result}"
    problem = Problem(axes, a.dtype, conj, engine.multiprocessors, engine.info.float64_rate)
    method = stream(problem)
    if extent(problem.axes) > _TINY:
        method = min(method, tiles(problem), key=lambda option: option.time)
    if a.dtype in INEXACT and method.time > 2 * LAUNCH and library_time(problem, labels, sizes) < method.time:
        return library_step(engine, a.dtype, labels, sizes, conj, what)
    return kernel_step(engine, method, result, what)


def kernel_step(engine: CudaEngine, method: Method, result: Spec, what: str) -> Step:
    launch, label = engine.bind(method.launch), f"{method.launch.name.partition('<')[0]} {what}"
    first: Callable[..., None] = (lambda a, b, out: launch(b, a, out)) if method.swapped else launch
    if method.slices == 1:
        return Step(lambda a, b, out, _: first(a, b, out), label, concurrent=True)
    second = engine.bind(add_slices(result.dtype, result.size, method.slices))

    def run(a: int, b: int, out: int, scratch: int) -> None:
        first(a, b, scratch)
        second(scratch, out)

    return Step(run, label, method.slices * result.nbytes, launches=2, concurrent=True)


def library_time(problem: Problem, labels: Labels, sizes: Sizes) -> float:
    """cuBLAS works in blocks, so narrow matrices cost as much as wide ones. Its sizes are 32-bit."""
    gemm, permutations, _ = arrange(labels, sizes, problem.conj, problem.dtype)
    if not gemm.fits_32_bits:
        return float("inf")
    blocks = extent(gemm.loops) * ceil_div(gemm.m, 32) * ceil_div(gemm.n, 32)
    if gemm.loops and gemm.k > 256:  # it does not split the sums of a batch, so a few leave the device idle
        blocks = max(blocks, 4 * problem.multiprocessors)
    block = 32 * 32 * max(gemm.k + 8, 80) if min(gemm.m, gemm.n) > 1 else 32 * 8 * max(gemm.k + 8, 90)
    work = blocks * block * (4 if is_complex(problem.dtype) else 1)
    terms = blocks * 32 * 32 * gemm.k if min(gemm.m, gemm.n) > 1 else extent(problem.axes)
    strides = [*gemm.leading, *(stride for loop in gemm.loops for stride in loop.strides)]
    quick = problem.dtype is float64 and not any(stride % 2 for stride in strides)
    passes = [size * problem.dtype.itemsize / BYTES for size in problem.sizes]
    copies = sum(LAUNCH + 2 * passes[p.tensor] for p in permutations)
    moving = sum(passes) * (1.15 if 1 < min(gemm.m, gemm.n) < 16 else 1)
    arithmetic = max(work / _GEMM_RATE, problem.arithmetic_time(terms))
    return LAUNCH + _GEMM_START * (not quick) + max(arithmetic, moving) + copies


def library_step(
    engine: CudaEngine, dtype: DType, labels: Labels, sizes: Sizes, conj: Conj, what: str
) -> Step:
    arrangement = arrange(labels, sizes, conj, dtype)
    gemm, permutations = arrangement.gemm, arrangement.permutations
    slices = slices_of_sum(gemm, engine.multiprocessors)
    multiply = _bind_sliced(engine, gemm, dtype, slices)

    def copier(step: Step) -> Callable[[int, int], object]:
        return lambda source, target: step.run(source, target, 0)

    copies = [copier(permute.plan(engine, p.source, axes=p.axes)) for p in permutations]

    def run(a: int, b: int, out: int, scratch: int) -> None:
        arrangement.run(partial(multiply, scratch + arrangement.scratch), copies, (a, b, out), scratch)

    moved = "".join(f", permuting {('a', 'b', 'the result')[p.tensor]}" for p in permutations)
    size = arrangement.scratch + (slices > 1) * (slices + 1) * gemm.m * gemm.n * dtype.itemsize
    step = Step(run, f"cublas gemm {what}{moved}", size, launches=1 + (slices > 1) + len(copies))
    return _with_own_workspace(engine.cublas, step) if slices > 1 or gemm.k <= _UNSPLIT_TERMS else step


def _with_own_workspace(blas: Blas, step: Step) -> Step:
    """The handle's workspace is all that orders two products, and only a sum that cuBLAS splits needs it."""
    (_, workspace), size = scratch_layout(step.scratch, LEAST_BLAS_WORKSPACE)

    def run(a: int, b: int, out: int, scratch: int) -> None:
        blas.apart(scratch + workspace, step.run, a, b, out, scratch)

    return step._replace(run=run, scratch=size, concurrent=True)


def slices_of_sum(gemm: Gemm, multiprocessors: int) -> int:
    """Into how many products to cut a long sum with a small result, so that large tiles fill the device."""
    if gemm.loops or min(gemm.m, gemm.n) < _MIN_SIDE or gemm.leading[2] != gemm.m:
        return 1
    tiles = ceil_div(gemm.m, _TILE) * ceil_div(gemm.n, _TILE)
    slices = min(_WAVES * multiprocessors // tiles, gemm.k // _MIN_TERMS)
    slices = 1 << slices.bit_length() - 1 if slices >= _MIN_SLICES else 1
    return slices if gemm.k <= _MAX_TERMS * slices else 1


def _bind_sliced(engine: CudaEngine, gemm: Gemm, dtype: DType, slices: int) -> Callable[..., None]:
    """A batch of equal slices, one more product for any terms left over, and then their sum."""
    if slices == 1:
        whole = bind_gemm(engine.cublas, gemm, dtype)
        return lambda _, a, b, out: whole(a, b, out)
    (ldx, ldy, _), size, item = gemm.leading, gemm.m * gemm.n, dtype.itemsize
    steps = ldx if gemm.ops[0] == PLAIN else 1, 1 if gemm.ops[1] == PLAIN else ldy
    each = gemm.k // slices // 4 * 4  # which keeps the slices aligned
    left_over = gemm.k - slices * each
    loop = Axis(slices, (each * steps[0], each * steps[1], size))
    batch = bind_gemm(engine.cublas, gemm._replace(k=each, loops=(loop,)), dtype)
    last = bind_gemm(engine.cublas, gemm._replace(k=left_over), dtype)
    skip_a, skip_b = (slices * each * step * item for step in (steps[::-1] if gemm.swapped else steps))
    total = engine.bind(add_slices(dtype, size, slices + bool(left_over)))

    def multiply(scratch: int, a: int, b: int, out: int) -> None:
        batch(a, b, scratch)
        if left_over:
            last(a + skip_a, b + skip_b, scratch + slices * size * item)
        total(scratch, out)

    return multiply
