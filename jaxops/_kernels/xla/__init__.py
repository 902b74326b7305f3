"""Kernels in JAX. They run on every device, and serve wherever our own do not."""
