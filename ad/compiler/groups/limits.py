"""When a backend gains by running independent steps together."""

from __future__ import annotations

from typing import NamedTuple, Protocol

MAX_BUFFERS = 1 << 14  # of one step, so that a backend may count them in 16 bits


class GroupLimits(NamedTuple):
    """Part of a `Target`. With the defaults nothing is grouped."""

    elements: int = 0  # of each operand and result of a member; a larger step has parallel work enough
    min_members: int = 2  # of a group of products, copies or fused kernels; two factorizations always pay
    max_members: int = 2
    min_pieces: int = 0  # of independent copies, for one table to take the place of their own kernels
    ahead_bytes: int = 0  # of the results of steps that run before their turn, which bounds the extra memory


class GroupTarget(Protocol):
    """What the passes of this package read of a `Target`, which itself imports this module."""

    @property
    def groups(self) -> GroupLimits: ...

    @property
    def max_parts(self) -> int: ...
