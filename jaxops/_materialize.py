"""Making XLA store an array, where it would otherwise compute it again for each of its readers."""

import jax
from jax import Array, lax

from jaxops._settings import current_platform

_BARRIER_STOPS_CPU_FUSION = jax.__version_info__ >= (0, 12)


@jax.jit
def _passed_through(x: Array) -> Array:
    return x


def materialized(x: Array) -> Array:
    """`x`, with nothing that makes it fused into what reads it."""
    if _BARRIER_STOPS_CPU_FUSION or current_platform() != "cpu":
        return lax.optimization_barrier(x)
    # Older CPU compilers fuse through a barrier, but not through a call. Only they import this experimental module.
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(_passed_through(x), inlineable="false")
