"""`jit`, `bucketed` and `ragged_map`: any JAX function, padded and then taken through the lowering pass."""

from jaxops._jit import methods  # noqa: F401  it declares some of `Padded`'s
