"""Makes `+ - * /` on two plain tensors skip promotion and dispatch, which take a third of a small op."""

from pullback.core.eager import shortcut
from pullback.core.tensor import Tensor
from pullback.ops import scalar

_OPERATORS = {"add": scalar.add, "sub": scalar.subtract, "mul": scalar.multiply, "truediv": scalar.divide}

for _name, _op in _OPERATORS.items():
    setattr(Tensor, f"__{_name}__", shortcut(_op, getattr(Tensor, f"__{_name}__")))
