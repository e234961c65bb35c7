"""The Triton kernels and the helpers they share. docs/kernels.md is the guide."""
