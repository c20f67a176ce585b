"""The terms of a product of two sparse arrays: each entry of the left one meets a row of the right one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.sparse import patterns
from pullback.sparse.parsing import Parts

_MOST_TERMS = 1 << 24  # for which room is made when the patterns are unknown


class Terms(NamedTuple):
    """Entries at these coordinates, which add up."""

    data: Tensor
    rows: Any
    columns: Any


def _coordinates(a: Parts) -> list[Any]:
    rows, columns = (np.array(x.tolist(), np.int64) for x in (a.rows, a.columns))
    if a.layout == "csc":
        return _coordinates(a.transposed())[::-1]
    if a.layout == "csr":
        rows = np.repeat(np.arange(a.shape[0]), np.diff(rows))
    return [rows, columns[: len(rows)]]


def terms_on_host(a: Parts, b: Parts) -> Terms:
    """With coordinates in NumPy's arrays, so that a program holds no sort. Traced patterns raise."""
    (rows, inner), (lines, columns) = _coordinates(a), _coordinates(b)
    order = np.argsort(lines, kind="stable")
    first, last = (np.searchsorted(lines[order], inner, side) for side in ("left", "right"))
    source = np.repeat(np.arange(len(rows)), last - first)
    partner = order[(last - np.cumsum(last - first))[source] + np.arange(len(source))]
    return Terms(a.data[pb.asarray(source)] * b.data[pb.asarray(partner)], rows[source], columns[partner])


def terms_on_device(a: Parts, b: Parts) -> Terms:
    """For coordinates times compressed rows without duplicates. If their number is unknown, zeros follow."""
    ends = b.rows.astype(pb.int64)[1:][a.columns]
    starts = pb.cumulative_sum(pb.diff(b.rows.astype(pb.int64))[a.columns], include_initial=True)
    try:
        count = int(starts[-1])
    except pb.TracerError:
        count = a.data.size * min(b.data.size, b.shape[1])
        if count > _MOST_TERMS:
            raise pb.TracerError(
                f"a product of two sparse arrays whose patterns are traced needs room for {count:,} terms; "
                "close over the arrays and pass their data to with_data, or apply them in turn, as in "
                "a @ (b @ x)"
            ) from None
    source, term = patterns.expanded(starts, count), pb.arange(count)
    partner = pb.clip((ends - starts[1:])[source] + term, 0, b.data.size - 1)
    used = term < starts[-1]
    left, right = (pb.where(used, x, pb.zeros_like(x)) for x in (a.data[source], b.data[partner]))
    return Terms(left * right, a.rows[source], b.columns[partner])
