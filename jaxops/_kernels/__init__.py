"""The ways to compute a workload: in plain JAX for every device (`xla`), and our own kernels (`cpu`, `cuda`).

`kinds` lists them all, under the names that schedules use.
"""
