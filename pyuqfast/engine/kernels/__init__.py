"""Attention and the draw: how the C++, CUDA and Triton kernels are called, and their twins."""
