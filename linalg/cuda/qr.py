"""QR by Householder reflections, with and without pivoting."""

from pullback.extend import real_of
from pullback.gpu import Launch, catalogue
from pullback.linalg import primitives
from pullback.linalg.cuda.copies import Part, by_columns, copy, set_identity
from pullback.linalg.cuda.launches import MAX_TILE, WARP, fits, kernel, power_of_two, team_kernel
from pullback.linalg.cuda.lu import follow_swaps
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe, planner
from pullback.linalg.primitives import Vectors

_MAX_SMALL_ROWS = 128
_MAX_CHAIN_WORK = 1 << 29  # rows times columns squared; above it, the vendor's blocked updates win

_SAMPLES = [sample("float32", 9), sample("complex128", 9)]


def _column_threads(a: Matrices) -> int:
    return power_of_two(a.rows // 8, WARP, 512)


@catalogue.entry("linalg.small_qr", samples=[(a, a, a, 0) for a in _SAMPLES])
def small_qr(a: Matrices, q: Matrices, r: Matrices, permutation: int) -> Launch:
    """QR with a thread to a column. It pivots unless `permutation` is null."""
    threads, pitch = power_of_two(max(a.columns, q.columns), least=4), a.rows | 1
    nbytes = pitch * (a.columns + q.columns) * a.dtype.itemsize
    args = a, q, r, permutation, threads, pitch
    return team_kernel(f"householder:small_qr<{a.ctype}>", a.count, threads, nbytes, *args)


@catalogue.entry("linalg.chained_qr", samples=[(a.T, 0, 0) for a in _SAMPLES])
def chained_qr(a: Matrices, tau: int, counters: int) -> Launch:
    """geqrf with a block to a column."""
    name, nbytes = f"householder:chained_qr<{a.ctype}>", a.rows * a.dtype.itemsize
    return kernel(name, a.count * a.columns, _column_threads(a), a, tau, counters, shared=nbytes)


@catalogue.entry("linalg.form_q", samples=[(a.T, 0, a) for a in _SAMPLES])
def form_q(a: Matrices, tau: int, q: Matrices) -> Launch:
    """orgqr with a block to a column."""
    name, nbytes = f"householder:form_q<{a.ctype}>", a.rows * a.dtype.itemsize
    return kernel(name, q.count * q.columns, _column_threads(a), a, tau, q, shared=nbytes)


@catalogue.entry("linalg.pivoted_qr", samples=[(a.T, 0, 0, 0) for a in _SAMPLES])
def pivoted_steps(a: Matrices, tau: int, norms: int, permutation: int) -> list[Launch]:
    """geqp3 in two launches a column. It measures the columns afresh at each step, so their norms are exact."""
    measure, clear = (f"householder:{name}<{a.ctype}>" for name in ("reflect_and_measure", "pivot_and_clear"))
    threads, launches = _column_threads(a), []
    for k in range(min(a.rows + 1, a.columns)):
        launches.append(kernel(measure, a.count * (a.columns - k), threads, a, tau, norms, k))
        if k < a.rows:
            launches.append(kernel(clear, a.count, threads, a, tau, norms, permutation, k))
    return launches


@planner(primitives.qr)
def plan_qr(recipe: Recipe, a: Matrices, *results: Matrices, vectors: Vectors) -> None:
    _factor(recipe, a, a[:, :0] if vectors == "none" else results[0], results[-1], None)


@planner(primitives.pivoted_qr)
def plan_pivoted_qr(recipe: Recipe, a: Matrices, *results: Matrices, vectors: Vectors) -> None:
    _factor(recipe, a, a[:, :0] if vectors == "none" else results[0], results[-2], results[-1])


def _factor(recipe: Recipe, a: Matrices, q: Matrices, r: Matrices, permutation: Matrices | None) -> None:
    """`q` has no columns if it is not wanted."""
    if a.size and a.rows <= _MAX_SMALL_ROWS and max(a.columns, q.columns) <= MAX_TILE:
        launch = small_qr(a, q, r, permutation.address if permutation else 0)
        if fits(launch, recipe.engine.shared_memory):
            return recipe.launch(launch)
    if permutation and permutation.size:
        recipe.launch(follow_swaps(permutation))
    if not a.size:
        return set_identity(recipe, q)

    work, tau = by_columns(recipe, a), recipe.temporary(a.dtype, a.count, 1, min(a.shape))
    if permutation:
        norms = recipe.temporary(real_of(a.dtype), a.count, 1, a.columns)
        for launch in pivoted_steps(work, tau.address, norms.address, permutation.address):
            recipe.launch(launch)
    elif _suits_own_kernels(recipe, work, a.columns):
        recipe.launch(chained_qr(work, tau.address, recipe.zeros(4 * (1 + a.count))))
    else:
        _geqrf(recipe, work, tau)
    recipe.launch(copy(work, r, Part.UPPER))
    if q.size and _suits_own_kernels(recipe, work, q.columns):
        recipe.launch(form_q(work, tau.address, q))
    elif q.size:
        _orgqr(recipe, work, tau, q)


def _suits_own_kernels(recipe: Recipe, a: Matrices, columns: int) -> bool:
    """Whether to give a block to each of so many columns, and pass each reflection through them."""
    work = a.rows * min(a.shape) * columns
    return work <= _MAX_CHAIN_WORK and fits(chained_qr(a, 0, 0), recipe.engine.shared_memory)


def _geqrf(recipe: Recipe, a: Matrices, tau: Matrices) -> None:
    (m, n), solver = a.shape, recipe.engine.cusolver
    length = solver.routine("geqrf_buffer_size", a.dtype)(m, n, 0, m)
    work = recipe.reserve(length * a.dtype.itemsize), length, recipe.reserve(4)
    for one, its_tau in zip(a, tau):
        recipe.call("cusolver geqrf", solver.routine("geqrf", a.dtype), m, n, one, m, its_tau, *work)


def _orgqr(recipe: Recipe, a: Matrices, tau: Matrices, q: Matrices) -> None:
    (m, n), k, solver = q.shape, tau.columns, recipe.engine.cusolver
    formed = a[:, :n]
    if n > a.columns:
        formed = recipe.temporary(a.dtype, a.count, m, n)
        recipe.launch(copy(a, formed))
    length = solver.routine("orgqr_buffer_size", a.dtype)(m, n, k, 0, m, 0)
    work = recipe.reserve(length * a.dtype.itemsize), length, recipe.reserve(4)
    for one, its_tau in zip(formed, tau):
        recipe.call("cusolver orgqr", solver.routine("orgqr", a.dtype), m, n, k, one, m, its_tau, *work)
    recipe.launch(copy(formed, q))
