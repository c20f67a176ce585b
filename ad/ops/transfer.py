"""Moving a tensor between engines, differentiably."""

from __future__ import annotations

from typing import Any

from pullback.core.engine import Engine
from pullback.core.failure import user_line
from pullback.core.memory import Memory
from pullback.core.primitive import Primitive
from pullback.core.staging import Staged, is_staging
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DeviceError
from pullback.ops.origins import Origin


class _Transfer(Primitive):
    """An op to the transforms alone: no program holds it, and no backend implements it."""

    def __call__(self, *operands: Tensor, **params: Any) -> Tensor:
        (x,), engine = operands, params["engine"]
        if x.engine is engine or (isinstance(x, Staged) and x.engine is None):
            return x
        if isinstance(x, Staged):
            raise DeviceError(
                f"{user_line()}: to_device({engine.name!r}) inside a staged function; a program runs on one "
                "device, so move tensors before or after the call"
            )
        if isinstance(x, Tracer):
            y: Tensor = x._trace.process(self, operands, params)
            keeps_trail = x.engine is None and type(x.form) is Origin  # which then goes with any device
            return y.with_form(x.form) if keeps_trail and isinstance(y, Tracer) else y
        return Tensor(
            engine.upload(x.engine.download(x.data, x.spec) if x.engine else x.data), x.spec, engine
        )


transfer = _Transfer("to_device")
transfer.def_infer(lambda x, *, engine: x)
transfer.def_jvp(lambda t, y, x, *, engine: transfer(t[0], engine=engine))
transfer.def_batch(lambda _, x, *, engine: transfer(x, engine=engine))


@transfer.def_vjp
def _vjp(active: object, x: Tensor, *, engine: Engine) -> tuple[Tensor, Any]:
    source = x.engine
    return transfer(x, engine=engine), lambda ct: [transfer(ct, engine=source) if source else ct]


def place(x: Tensor, engine: Memory) -> Tensor:
    """`x`, on `engine` if it has no device yet. A staged function leaves that to its program."""
    return x if x.engine or is_staging() else transfer(x, engine=engine)
