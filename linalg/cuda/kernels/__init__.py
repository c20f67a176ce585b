"""CUDA sources of the linalg kernels."""
