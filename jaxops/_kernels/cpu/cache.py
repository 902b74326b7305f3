"""A decoder's rotary embedding and the update of its caches, in one pass that touches only the new rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._core.operation import is_static
from jaxops._kernels.cpu import library
from jaxops._kernels.cpu.call import call, ffi, like
from jaxops._kernels.xla.cache import Rows


class Tokens(NamedTuple):
    """New tokens as [batch, tokens, heads, size], and the caches. Without `key` and `value`, `query` has all three."""

    query: Array
    key: Array | None
    value: Array | None
    keys: Array
    values: Array
    cos: Array | None
    sin: Array | None
    rows: Rows

    @property
    def heads(self) -> int:
        return self.query.shape[2] - 2 * self.keys.shape[1] * (self.key is None)


Advanced: TypeAlias = tuple[Array, Array, Array]  # the rotated queries, and both caches


def suits(step: Tokens) -> bool:
    arrays = [each for each in step[:-1] if each is not None]
    is_plain = all(each.dtype == np.float32 and is_static(*each.shape) for each in arrays)
    return is_plain and step.keys.shape == step.values.shape and library.is_usable()


def advance(
    step: Tokens, sizes: Array | None, definition: Callable[[Tokens], Advanced], *, interleaved: bool, clears: bool
) -> Advanced:
    """`sizes` are the true sizes of the batch and the tokens."""
    batch, tokens, _, size = step.query.shape
    results = (ShapeDtypeStruct((batch, tokens, step.heads, size), np.float32), like(step.keys), like(step.values))

    def native(step: Tokens, sizes: Array | None) -> Advanced:
        operands: dict[str, Any] = step._asdict() | step.rows._asdict() | {"rows": None, "sizes": sizes}
        for name in ("cos", "sin") if step.cos is not None else ():
            operands[name] = jnp.broadcast_to(operands[name], (batch, tokens, operands[name].shape[-1]))
        in_place = {"keys": 1, "values": 2}
        return ffi("append_to_caches", results, operands, in_place=in_place, interleaved=interleaved, clears=clears)

    return call(native, lambda step, sizes: definition(step), results, step, sizes)
