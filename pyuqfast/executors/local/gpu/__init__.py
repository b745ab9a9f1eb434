"""The route on a CUDA GPU: Triton kernels, CUDA graphs, and the checks that admit them."""
