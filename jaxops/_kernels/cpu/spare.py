"""Arrays whose contents do not matter, and which therefore cost nothing to make. `jax.lax.empty` clears its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._kernels.cpu.call import call, ffi


def unwritten(types: Sequence[ShapeDtypeStruct], after: Sequence[Array] = ()) -> list[Array]:
    """Arrays of these `types`, which XLA does not count as being in use until it has computed those in `after`."""
    results = list(types)

    def native(*after: Array) -> list[Array]:
        return ffi("leave_unwritten", results, {f"after{at}": each for at, each in enumerate(after)})

    def definition(*_: Array) -> list[Array]:
        return [jnp.zeros(each.shape, each.dtype) for each in results]

    return call(native, definition, results, *filter(_can_be_operand, after))


def _can_be_operand(x: Array) -> bool:
    """Whether XLA's interface for kernels knows its type."""
    dtype = jax.typeof(x).dtype
    return isinstance(dtype, np.dtype) and (np.issubdtype(dtype, np.number) or dtype.kind == "b")
