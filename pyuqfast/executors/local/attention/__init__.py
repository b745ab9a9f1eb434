"""Attention over the token tree: one plan, and the kernels that follow it."""
