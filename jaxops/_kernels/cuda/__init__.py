"""Pallas kernels for NVIDIA's GPUs. None has run on its device, so only a schedule chooses one."""
