"""The CUDA backend: its engine, and what is needed to write CUDA implementations of ops."""

from pullback.gpu.driver import devices, is_available
from pullback.gpu.engine import CudaEngine
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import STATUS, Launch, ctype, cuda_source
from pullback.gpu.raw import Kernel, session
from pullback.gpu.step import Step, scratch_layout
from pullback.gpu.vendor import data_type, host_scalar

__all__ = [
    "STATUS",
    "CudaEngine",
    "Kernel",
    "Launch",
    "Step",
    "catalogue",
    "ctype",
    "cuda_source",
    "data_type",
    "devices",
    "host_scalar",
    "is_available",
    "scratch_layout",
    "session",
]
