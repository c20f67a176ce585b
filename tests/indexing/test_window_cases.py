"""Running extremes, long products and pooling, in every dtype that they are defined for."""

import numpy as np

import pullback as pb
from pullback.core.dtypes import INEXACT, ORDERED
from pullback.ops.running import whole_product
from pullback.testing import Case, normal


def small(rng, dtype):
    """Phases that stay away from the cut of the logarithm."""
    return normal(6, 3)(rng, dtype) / 4


def pooled(x):
    return pb.reduce_window(x, "max", (2, 2), (1, 2), step=2)


CASES = [
    Case(pb.cummax, normal(6, 3), reference=np.maximum.accumulate, dtypes=ORDERED),
    Case(pb.cumlogsumexp, small, reference=lambda x: np.log(np.cumsum(np.exp(x), 0)), dtypes=INEXACT),
    Case(pb.prod, normal(2, 10), reference=lambda x: x.prod(1), axis=1, dtypes=INEXACT),
    Case(
        whole_product, normal(2, 10), reference=lambda x: x.prod(1)[:, None], axis=1, dtypes=INEXACT, order=0
    ),
    Case(pooled, normal(2, 4, 6), reference=lambda x: x.reshape(2, 2, 2, 3, 2).max((2, 4)), dtypes=ORDERED),
]


def test_case(case, dtype, device):
    case.check(dtype, device)
