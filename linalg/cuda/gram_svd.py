"""The SVD of a large matrix that is not wide, as fast as an eigendecomposition and at full accuracy.

As in one-sided Jacobi, B = A V is turned by unitary matrices until its columns are orthogonal to rounding,
each relative to its own norm. So the result is backward stable however those matrices are found. They come
from the Gram matrix of B, which is computed afresh each round, in one of three ways:

- Its eigenvectors. They resolve the singular values down to about the root of the precision. Later rounds
  take only the trailing block that is still unresolved, whose own largest value then sets the scale.
- The eigenvectors of small windows on its diagonal, by Jacobi's method, for ties and near ties.
- The exponential of all the small angles at once, which converges quadratically and needs only gemm.

A matrix whose columns are orthogonal already needs none of them. If a sample of its columns is dependent, the
rank may be that low, and the first turn is by reflections that gather the matrix in the leading window.
If all that does not settle, or syevd fails, cuSOLVER's gesvd supplies the last turn.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pullback.extend import real_of
from pullback.gpu import Launch, catalogue, data_type
from pullback.linalg.cuda import cholesky, householder, tridiagonal
from pullback.linalg.cuda.blas import multiply
from pullback.linalg.cuda.builder import StepBuilder
from pullback.linalg.cuda.checks import check_unitary
from pullback.linalg.cuda.copies import copy, flip_columns, set_identity
from pullback.linalg.cuda.eigh import eigh_problem, jacobi_eigh
from pullback.linalg.cuda.launches import kernel
from pullback.linalg.cuda.matrices import Location, Matrices, sample
from pullback.linalg.cuda.spectral import workspaces

_WINDOW = 32
_MIN_SAMPLED = 4 * _WINDOW  # columns, below which the eigenvectors cost no more than reflections do
_MAX_ROUNDS = 48
_MAX_DEGREE = 18  # of the exponential's series, which is enough for a norm of 1

_SAMPLES = [sample(dtype, 99, count=1).T for dtype in ("float32", "complex128")]


class Findings(NamedTuple):
    """As in kernels/gram_svd.cu."""

    coupled: int
    steep: int
    spread: int
    unsettled: int
    vanishing: int
    live: int
    norm: float
    deficient: int  # not the kernel's: whether the sampled columns are dependent


_FINDINGS = np.dtype([(name, "f4" if name == "norm" else "i4") for name in Findings._fields])
_SURVEY_BYTES = _FINDINGS.itemsize - 4


@catalogue.entry("linalg.survey", samples=[(a, a, 0, 1e-7, 99, 1) for a in _SAMPLES])
def survey(
    gram: Matrices, angles: Matrices, found: int, tolerance: float, leading: int, damping: int
) -> Launch:
    """Finds how far the columns are from orthogonal, and the small angles that would mend that."""
    args = gram, angles, found, tolerance, _WINDOW // 2, leading, damping
    return kernel(f"gram_svd:survey<{gram.ctype}>", gram.columns, 128, *args)


@catalogue.entry("linalg.isolate", samples=[(a, a, 0) for a in _SAMPLES])
def isolate(gram: Matrices, out: Matrices, start: int) -> Launch:
    """The identity, with a trailing block of the Gram matrix in its corner."""
    return kernel(f"gram_svd:isolate<{gram.ctype}>", gram.columns, 128, gram, out, start)


@catalogue.entry("linalg.extract", samples=[(a, a, a, 0, a) for a in _SAMPLES])
def extract(gram: Matrices, stack: Matrices, u: Matrices, s: int, vh: Matrices) -> Launch:
    """Sorts and normalizes orthogonal columns into an SVD."""
    return kernel(f"gram_svd:extract<{gram.ctype}>", gram.columns, 256, gram, stack, u, s, vh)


def factor(builder: StepBuilder, a: Matrices, u: Matrices, s: Matrices, vh: Matrices, info: Matrices) -> None:
    """Decomposes well scaled matrices one by one. `u` and `vh` are empty if they are not wanted."""
    solver = _Solver(builder, *(next(iter(x)) for x in (a, u, vh)))
    for views in zip(a, u, s, vh, info):
        builder.call("cusolver syevd, cublas gemm", solver.run, *views, builder.scratch, capturable=False)


class _Solver:
    """The stages of the method, and the loop that picks among them."""

    def __init__(self, builder: StepBuilder, a: Matrices, u: Matrices, vh: Matrices) -> None:
        (m, n), dtype, stage = a.shape, a.dtype, builder.stage
        a, u, vh = (replace(x, address=Location(slot)) for slot, x in enumerate((a, u, vh)))
        self._engine, self._n, self._u = builder.engine, n, u
        self._epsilon = float(np.finfo(dtype).eps)
        self._stack = builder.temporary(dtype, 1, m + vh.rows, n)
        self._b = self._stack[:m, :]
        self._gram, self._turn = (builder.temporary(dtype, 1, n, n) for _ in range(2))
        self._values = builder.temporary(real_of(dtype), 1, 1, n)
        self._found = builder.reserve(_FINDINGS.itemsize)
        self._begin = stage(self._write_begin, a, Location(1))
        self._syevd = stage(self._write_syevd, *map(Location, range(4)))
        self._own_eigh = stage(self._write_own_eigh) if tridiagonal.suits(builder, self._turn) else None
        self._windows = [stage(self._write_windows, start) for start in (0, _WINDOW // 2)]
        self._extract = stage(StepBuilder.launch, extract(self._gram, self._stack, u, Location(0), vh))
        self._complete, self._complete_few = (stage(self._write_complete, u, k) for k in (n, min(n, _WINDOW)))
        self._gather = stage(self._write_gather) if n >= _MIN_SAMPLED else None

        # The stages above need neither of these, so their workspaces may lie on top of them.
        self._spare, self._angles = (builder.temporary(dtype, 1, rows, n) for rows in (m + vh.rows, n))
        self._check = stage(check_unitary, self._turn, self._angles, Location(0))
        self._advance = stage(self._write_advance)
        self._survey = stage(self._write_survey, 2 * math.sqrt(m) * self._epsilon, Location(0), Location(1))
        self._terms = [stage(self._write_term, k) for k in range(1, _MAX_DEGREE + 1)]
        self._last_terms = [stage(set_identity, self._partial_sum(k)) for k in (0, 1)]
        self._gesvd = stage(self._write_gesvd, Location(0))

    def run(self, a: int, u: int, s: int, vh: int, info: int, scratch: int) -> None:
        """Decomposes one matrix."""
        self._begin(a, info, scratch)
        found = self._orthogonalize(info, scratch)
        if not found:
            self._gesvd(info, scratch)
            self._advance(scratch)
        self._extract(s, u, vh, scratch)
        if not found or found.vanishing or self._u.columns > self._n:
            (self._complete_few if found and found.live <= _WINDOW else self._complete)(0, u, scratch)

    def _orthogonalize(self, info: int, scratch: int) -> Findings | None:
        """The findings once the columns are orthogonal, or None if they would not become so."""
        found = self._look(self._n, 1, scratch)
        if not found.coupled:
            return found
        if found.deficient and self._gather:
            for stage in (self._gather, self._advance, self._windows[0], self._advance):
                stage(scratch)
        elif not self._diagonalize(0, info, scratch):
            return None
        offsets, streak = itertools.cycle(self._windows), 0
        for _ in range(_MAX_ROUNDS):
            found = self._look(self._n, 1, scratch)
            if not found.coupled:
                return found
            streak = streak + 1 if found.steep and not found.spread and streak < 2 else 0
            if streak:
                next(offsets)(scratch)
                self._advance(scratch)
            elif found.spread:
                start = self._n - found.unsettled
                if start:  # what the trailing columns hold of the leading ones would drown them
                    self._turn_by_angles(self._look(start, 1, scratch).norm, start, scratch)
                if not self._diagonalize(start, info, scratch):
                    return None
            else:
                self._turn_by_angles(found.norm, self._n, scratch)
        return None

    def _look(self, leading: int, damping: int, scratch: int) -> Findings:
        self._survey(leading, damping, scratch)
        return Findings(*self._engine.read(scratch + int(self._found), _FINDINGS)[0].tolist())

    def _diagonalize(self, start: int, info: int, scratch: int) -> bool:
        """Turns the columns from `start` on by their eigenvectors, unless those are not to be had."""
        corner = scratch + int(self._turn[start:, start:].address)
        if self._own_eigh and not start:
            self._own_eigh(scratch)
        else:
            self._syevd(start, self._n - start, corner, info, scratch)
        self._check(info, scratch)
        if self._engine.read(info, np.int32)[0]:
            return False
        self._advance(scratch)
        return True

    def _turn_by_angles(self, norm: float, leading: int, scratch: int) -> None:
        if norm > 1:
            norm = self._look(leading, math.ceil(norm), scratch).norm
        errors = (norm ** (k + 1) / math.factorial(k + 1) for k in range(1, _MAX_DEGREE))
        degree = 1 + sum(error > self._epsilon / 4 for error in errors)
        for stage in (self._last_terms[degree % 2], *self._terms[degree - 1 :: -1], self._advance):
            stage(scratch)

    @property
    def _sample(self) -> Matrices:
        """A window's worth of columns, evenly spaced."""
        return replace(self._b, columns=_WINDOW, pitch=self._b.pitch * (self._n // _WINDOW))

    def _write_begin(self, stage: StepBuilder, a: Matrices, info: Location) -> None:
        stage.clear(info, 4)
        stage.launch(copy(a, self._b))
        set_identity(stage, self._stack[a.rows :, :])
        multiply(stage, self._b.H, self._b, self._gram, alpha=-1)
        if self._n >= _MIN_SAMPLED:
            gram, factor = (stage.temporary(a.dtype, 1, _WINDOW, _WINDOW) for _ in range(2))
            multiply(stage, self._sample.H, self._sample, gram)
            stage.launch(cholesky.small_cholesky(gram.T, factor.T, self._found + _SURVEY_BYTES))

    def _write_gather(self, stage: StepBuilder) -> None:
        """The turn whose first columns span the rows of B, as far as the sample spans its columns."""
        basis, rows, ignored = (
            stage.temporary(self._b.dtype, 1, height, _WINDOW) for height in (self._b.rows, self._n, _WINDOW)
        )
        householder.factor(stage, self._sample, basis, ignored)
        multiply(stage, self._b.H, basis, rows)
        householder.factor(stage, rows, self._turn, ignored)

    def _write_advance(self, stage: StepBuilder) -> None:
        multiply(stage, self._stack, self._turn, self._spare)
        stage.launch(copy(self._spare, self._stack))
        multiply(stage, self._b.H, self._b, self._gram, alpha=-1)

    def _write_survey(self, stage: StepBuilder, tolerance: float, leading: int, damping: int) -> None:
        stage.clear(self._found, _SURVEY_BYTES)
        stage.launch(survey(self._gram, self._angles, self._found, tolerance, leading, damping))

    def _write_syevd(self, stage: StepBuilder, start: int, size: int, corner: int, info: int) -> None:
        solver, n = stage.engine.cusolver, self._n

        def problem(size: int, corner: int) -> tuple[int, ...]:
            return eigh_problem(stage, self._turn.dtype, True, size, corner, n, self._values.address)

        space = workspaces(stage, solver.routine("xsyevd_buffer_size"), *problem(n, 0))
        stage.launch(isolate(self._gram, self._turn, start))
        stage.call("cusolver syevd", solver.routine("xsyevd"), *problem(size, corner), *space, info)

    def _write_own_eigh(self, stage: StepBuilder) -> None:
        stage.launch(isolate(self._gram, self._turn, 0))
        tridiagonal.eigh(stage, self._turn, self._values.address, self._turn)

    def _write_windows(self, stage: StepBuilder, start: int) -> None:
        set_identity(stage, self._turn)
        ignored = stage.reserve(4 * self._n)  # a turn need only be unitary
        for gram, turn in zip(*(_windows(x[start:, start:]) for x in (self._gram, self._turn))):
            if gram.size:
                stage.launch(jacobi_eigh(gram, self._values.address, turn, ignored))

    def _partial_sum(self, k: int) -> Matrices:
        """Where Horner's rule keeps the exponential's series from its k-th term on."""
        return self._spare[: self._n, :] if k % 2 else self._turn

    def _write_term(self, stage: StepBuilder, k: int) -> None:
        set_identity(stage, self._partial_sum(k - 1))
        multiply(stage, self._angles, self._partial_sum(k), self._partial_sum(k - 1), alpha=1 / k, beta=1)

    def _write_gesvd(self, stage: StepBuilder, info: int) -> None:
        solver, (m, n), vh = stage.engine.cusolver, self._b.shape, self._angles
        kind, values = data_type(vh.dtype), (data_type(self._values.dtype), self._values)
        b, u = (kind, self._spare, self._spare.pitch), (kind, 0, m)
        problem = solver.params, ord("N"), ord("S"), m, n, *b, *values, *u, kind, vh, n, kind
        space = workspaces(stage, solver.routine("xgesvd_buffer_size"), *problem)
        stage.launch(copy(self._stack, self._spare))
        stage.call("cusolver gesvd", solver.routine("xgesvd"), *problem, *space, info)
        stage.launch(copy(vh.H, self._turn))

    def _write_complete(self, stage: StepBuilder, u: Matrices, live: int) -> None:
        """Replaces `u` by the Q of its `live` columns, which fills in those that are zero or missing."""
        if u.size:
            householder.factor(stage, u[:, :live], u, self._turn[:live, :live])
            stage.launch(flip_columns(u[:, :live], self._turn, -1))


def _windows(a: Matrices) -> tuple[Matrices, Matrices]:
    """The whole windows on the diagonal of a matrix, as a batch, and the one that is left over."""
    count, window = a.rows // _WINDOW, a[:_WINDOW, :_WINDOW]
    whole = replace(window, count=count, stride=_WINDOW * (a.pitch + 1))
    return whole, a[count * _WINDOW :, count * _WINDOW :]
