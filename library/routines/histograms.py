"""Counting. With a given number of bins, or given edges, each of these works under `jit` and `vmap`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import ArrayLike, DType, as_size, is_complex, is_inexact, real_float
from pullback.routines.arguments import checked, integers, on_host, routine, tensor, vector

__all__ = ["bincount", "digitize", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]

Range = Sequence[ArrayLike] | None


def _totals(index: Tensor, weights: Tensor | None, length: int) -> Tensor:
    """The weight in each of `length` bins. An index from `length` on stands for none of them."""
    counter = pb.int32 if index.size < 2**31 else pb.int64
    bins = pb.zeros(length + 1, counter if weights is None else weights.dtype)
    totals: Tensor = bins.at[index].add(1 if weights is None else weights, mode="clip")[:length]
    return totals.astype(pb.int64) if weights is None else totals


def _weights(name: str, weights: ArrayLike, shape: tuple[int, ...]) -> Tensor | None:
    if weights is None:
        return None
    w = tensor(weights)
    if w.shape != shape:
        raise pb.ShapeError(f"{name}: needs a weight for each sample, in shape {shape}; got {w.spec}")
    return w.ravel().astype(pb.int64) if w.dtype == pb.bool else w.ravel()


def _double(x: Tensor) -> Tensor:
    return x.astype(pb.promote_types(x.dtype, pb.float64))


@routine
def bincount(
    x: ArrayLike, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each of 0, 1, 2, ... occurs in `x`, or the sum of its weights in double precision.

    With `length` the result has that size, larger values are left out, and it works under `jit`.
    """
    index = integers("bincount", "x", vector("bincount", "x", x))
    w = _weights("bincount", weights, index.shape)
    if length is None:
        try:
            largest = int(pb.max(index)) if index.size else -1
        except pb.TracerError:
            raise pb.TracerError("bincount: under jit or vmap, pass length= for the result's size") from None
        length = max(largest + 1, as_size("bincount", minlength))
    return _counted(index, w, as_size("bincount", length))


@routine
def _counted(index: Tensor, w: Tensor | None, length: int) -> Tensor:
    totals = _totals(index, None if w is None else _double(w), length)
    return checked(totals, index < 0, "bincount: x cannot be negative; subtract its minimum")


@routine
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    """The bin of each element, between edges that rise or fall. With `right`, a bin holds its upper edge."""
    values, edges = tensor(x), vector("digitize", "bins", pb.asarray(bins))
    falling = pb.any(edges[1:] < edges[:-1])
    found = pb.searchsorted(pb.where(falling, edges[::-1], edges), values, "left" if right else "right")
    unordered = falling & pb.any(edges[1:] > edges[:-1])
    return checked(pb.where(falling, edges.size - found, found), unordered, "digitize: sort the bins first")


def _even_edges(name: str, x: Tensor, count: int, range: Range, dtype: DType) -> Tensor:
    """The arithmetic is NumPy's, so that a sample on an edge falls on the same side."""
    if count < 1:
        raise pb.ArgumentError(f"{name}: needs at least one bin; got {count}")
    if range is None:
        range = (pb.min(x), pb.max(x)) if x.size else (0, 1)
    if len(range) != 2:
        raise pb.ArgumentError(f"{name}: a range is a lower and an upper end; got {range}")
    message = f"{name}: the range of the samples must be finite and rise; pass range=(low, high)"
    narrow = f"{name}: the range is too narrow; use fewer bins"
    if not any(isinstance(end, Tensor) for end in range):
        low, high = range
        if not -math.inf < low <= high < math.inf:
            raise pb.ArgumentError(message)
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        known = np.linspace(low, high, count + 1).astype(dtype)
        if (known[1:] <= known[:-1]).any():
            raise pb.ArgumentError(narrow)
        return pb.asarray(known)
    low, high = (pb.asarray(end, dtype) for end in range)
    margin = 0.5 * (low == high).astype(dtype)
    low, high = low - margin, high + margin
    edges = pb.append(pb.arange(count, dtype=dtype) * ((high - low) / count) + low, high)
    edges = checked(edges, ~(pb.isfinite(high - low) & (low <= high)), message)
    return checked(edges, edges[1:] <= edges[:-1], narrow)


def _edges(name: str, x: Tensor, bins: ArrayLike, range: Range, weighted: bool) -> Tensor:
    dtype = real_float(name, x).dtype
    if isinstance(bins, str):
        if weighted:
            raise pb.ArgumentError(f"{name}: bins={bins!r} is for samples without weights; pass a number")
        try:
            return pb.asarray(np.histogram_bin_edges(on_host(name, x), bins, range))  # type: ignore[arg-type]
        except ValueError as error:
            raise pb.ArgumentError(f"{name}: {error}") from None
    if not pb.ndim(bins):
        return _even_edges(name, x, as_size(name, bins), range, dtype)
    edges = vector(name, "bins", pb.asarray(bins))
    if edges.size < 2:
        raise pb.ShapeError(f"{name}: needs at least two edges; got {edges.size}")
    return checked(edges, edges[1:] < edges[:-1], f"{name}: the edges must rise; sort them")


def _bin_of(x: Tensor, edges: Tensor, bins: ArrayLike) -> Tensor:
    """Between even edges, a quotient is off by one at most, and costs far less than a search."""
    x, edges, count = x.detach(), edges.detach(), edges.size - 1
    if isinstance(bins, str) or pb.ndim(bins):
        return pb.minimum(pb.searchsorted(edges, x, "right"), count) - 1
    low, high = _double(edges[0]), _double(edges[-1])
    share = (_double(x) - low) / (high - low)
    guess = pb.where(share > 0, pb.minimum(share * count, count - 1), 0).astype(pb.int64)
    below, above = (pb.take(edges, guess + i, mode="clip") for i in range(2))
    return guess - (x < below) + ((x >= above) & (guess < count - 1))


def _binned(
    columns: Sequence[Tensor], edges: Sequence[Tensor], bins: Sequence[ArrayLike], weights: Tensor | None
) -> Tensor:
    shape = tuple(edge.size - 1 for edge in edges)
    index, inside = pb.zeros((), pb.int64), pb.ones((), pb.bool)
    for x, edge, given, size in zip(columns, edges, bins, shape):
        index = index * size + _bin_of(x, edge, given)
        inside = inside & (x >= edge[0]) & (x <= edge[-1])
    return _totals(pb.where(inside, index, math.prod(shape)), weights, math.prod(shape)).reshape(shape)


def _density(counts: Tensor, edges: Sequence[Tensor]) -> Tensor:
    widths = pb.meshgrid(*(_double(pb.diff(edge)) for edge in edges), indexing="ij", sparse=True)
    return functools.reduce(pb.divide, widths, counts) / pb.sum(counts)


@routine
def histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike = 10, range: Range = None, weights: ArrayLike = None
) -> Tensor:
    """The edges that `histogram` uses."""
    return _edges("histogram_bin_edges", tensor(a).ravel(), bins, range, weights is not None)


@routine
def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Range = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, Tensor]:
    """The count or the weight in each bin, and the edges. Only the last bin holds its upper edge.

    `bins` is their number, their edges or, outside `jit`, the name of one of NumPy's estimators.
    """
    x = tensor(a)
    edges = _edges("histogram", x.ravel(), bins, range, weights is not None)
    counts = _binned([x.ravel()], [edges], [bins], _weights("histogram", weights, x.shape))
    return _density(counts, [edges]) if density else counts, edges


@routine
def histogramdd(
    sample: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, list[Tensor]]:
    """`histogram` of the rows of a matrix, or of a list of coordinate vectors. The counts are floats."""
    name, points = "histogramdd", tensor(sample)
    rows = pb.atleast_2d(points if isinstance(sample, list | tuple) else points.T)
    if rows.ndim > 2 or is_complex(rows.dtype):
        raise pb.ShapeError(f"{name}: needs a real matrix with a row for each point; got {points.spec}")
    columns = list(rows if is_inexact(rows.dtype) else _double(rows))
    each = list(bins) if np.iterable(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    if not len(each) == len(ranges) == len(columns):
        raise pb.ShapeError(f"{name}: bins and range need an entry for each of {len(columns)} coordinates")
    columns = [x if r is None else _double(x) for x, r in zip(columns, ranges)]
    edges = [_edges(name, x, b, r, weights is not None) for x, b, r in zip(columns, each, ranges)]
    w = _weights(name, weights, rows.shape[1:])
    counts = _double(_binned(columns, edges, each, None if w is None else _double(w)))
    return _density(counts, edges) if density else counts, edges


@routine
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[Range] | None = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`histogramdd` of two coordinates: the counts, the edges in `x`, and those in `y`."""
    first, second = vector("histogram2d", "x", x), vector("histogram2d", "y", y)
    if first.size != second.size:
        raise pb.ShapeError(f"histogram2d: x and y must have one length; got {first.size} and {second.size}")
    each = [bins, bins] if np.iterable(bins) and len(list(bins)) != 2 else bins
    counts, edges = histogramdd([first, second], each, range, density, weights)
    return counts, edges[0], edges[1]
