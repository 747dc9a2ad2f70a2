"""Triton kernels. Import them only where a GPU, or Triton's interpreter, will run them."""
