"""`jaxops.jit`: any JAX function, through the lowering pass."""
