"""Random vectors and matrices."""

from __future__ import annotations

import math
from typing import Literal

import pullback as pb
from pullback import ArgumentError, ShapeError, Tensor, linalg
from pullback.extend import COMPLEX, FLOAT, INEXACT, ArrayLike, DType, as_size, beside, promote
from pullback.random.continuous import normal
from pullback.random.family import DTypeLike, ShapeLike, as_dtype, as_key, family, result_shape

__all__ = ["multivariate_normal", "orthogonal", "unitary"]


def _factor(cov: Tensor, method: str) -> Tensor:
    """A matrix whose product with its transpose is `cov`."""
    if method == "cholesky":
        return linalg.cholesky(cov)
    if method == "svd":
        vectors, values, rows = linalg.svd(cov)
        # The two vectors of a negative eigenvalue are opposite. Small ones pass, as rounding.
        negative = values * pb.sum((vectors.mT - rows) ** 2, axis=-1) / 4
        values = pb.where(negative > math.sqrt(pb.finfo(cov).eps) * values[..., :1], math.nan, values)
    elif method == "eigh":
        values, vectors = linalg.eigh(cov)
        rounding = cov.shape[-1] * pb.finfo(cov).eps * values[..., -1:]
        values = pb.where((values < 0) & (values > -rounding), 0, values)
    else:
        raise ArgumentError(
            f"multivariate_normal: method must be 'cholesky', 'eigh' or 'svd'; got {method!r}"
        )
    factor: Tensor = vectors * pb.sqrt(values)[..., None, :]
    return factor


@family.composite(FLOAT)
def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    method: Literal["cholesky", "eigh", "svd"] = "cholesky",
) -> Tensor:
    """Normal vectors, along a last axis after `shape`. A singular `cov` needs `"eigh"` or `"svd"`."""
    name = "multivariate_normal"
    key = as_key(name, key)
    mean, cov = promote(name, beside(mean, key), beside(cov, key), dtypes=FLOAT)
    dtype = as_dtype(name, dtype, default=mean.dtype)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(
            f"{name}: needs a mean (..., n) and a cov (..., n, n); got {mean.spec} and {cov.spec}"
        )
    noise = normal(key, (*result_shape(name, shape, mean.shape[:-1], cov.shape[:-2]), mean.shape[-1]), dtype)
    vectors: Tensor = mean + pb.einsum("...ij,...j->...i", _factor(cov, method), noise)
    return vectors.astype(dtype)


def _haar(name: str, key: ArrayLike, n: int, m: int | None, shape: ShapeLike, dtype: DType) -> Tensor:
    """F. Mezzadri, "How to generate random matrices from the classical compact groups"."""
    rows, columns = as_size(name, n), as_size(name, n if m is None else m)
    sizes = (*result_shape(name, shape), max(rows, columns), min(rows, columns))
    q, r = linalg.qr(normal(as_key(name, key), sizes, dtype))
    matrix: Tensor = q * pb.sign(linalg.diagonal(r))[..., None, :]
    return matrix.mT if rows < columns else matrix


@family.composite(INEXACT)
def orthogonal(
    key: ArrayLike, n: int, shape: ShapeLike = (), dtype: DTypeLike = None, m: int | None = None
) -> Tensor:
    """Orthogonal `n` by `n` matrices under the Haar measure, or `n` by `m` parts of them."""
    return _haar("orthogonal", key, n, m, shape, as_dtype("orthogonal", dtype, INEXACT))


@family.composite(COMPLEX)
def unitary(
    key: ArrayLike, n: int, shape: ShapeLike = (), dtype: DTypeLike = None, m: int | None = None
) -> Tensor:
    """Unitary `n` by `n` matrices under the Haar measure, or `n` by `m` parts of them."""
    return _haar("unitary", key, n, m, shape, as_dtype("unitary", dtype, COMPLEX, pb.complex128))
