"""The public functions."""

from __future__ import annotations

from typing import Any

import pullback as pb
from pullback.einsum.contraction import Contraction
from pullback.einsum.family import family
from pullback.einsum.notation import parse, split_arguments
from pullback.einsum.paths import find_path, optimize_key
from pullback.extend import ALL, promote


@family.composite(ALL)
def einsum(*arguments: Any, optimize: Any = "auto") -> pb.Tensor:
    """Einstein summation."""
    subscripts, operands = split_arguments("einsum", arguments)
    tensors = promote("einsum", *operands)
    network, shape = parse(subscripts, [x.shape for x in tensors])
    run = Contraction(network, find_path(network, optimize_key(optimize)))
    return pb.reshape(run(*map(pb.reshape, tensors, map(network.shape, network.terms)))[0], shape)
