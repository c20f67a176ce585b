"""The CPU engine."""

from pullback.compiler.region import fused
from pullback.core.engine import BackendKind
from pullback.core.registry import lazy
from pullback.ops import core

core.implement(fused, BackendKind.CPU, lazy("pullback.cpu.fused:plan"))
core.native(fused, lazy("pullback.cpu.fused:routine"))
