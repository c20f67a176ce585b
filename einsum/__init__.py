"""Einstein summation and tensor networks. `pullback.einsum` itself names the function."""

from pullback.einsum.family import family as family
from pullback.einsum.functions import einsum, einsum_path, ncon

__all__ = ["einsum", "einsum_path", "ncon"]
