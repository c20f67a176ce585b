"""Einstein summation and tensor networks. `pullback.einsum` itself names the function."""

from pullback.einsum.family import family as family
from pullback.einsum.functions import einsum

__all__ = ["einsum"]
