"""The GPU back end: Triton kernels and library calls, chosen for each shape by measurement."""
