"""The max-plus semiring as a family of pullback ops."""

from pullback_tropical.contraction import contract
from pullback_tropical.product import family, matmul

__all__ = ["contract", "family", "matmul"]
