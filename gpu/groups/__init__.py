"""Groups of independent steps on CUDA: kernels share a launch, and library calls run side by side."""
