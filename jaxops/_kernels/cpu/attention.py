"""Attention without a matrix of scores."""

import math
from typing import get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxops._kernels.cpu import dense, library
from jaxops._kernels.cpu.call import call, ffi, is_static
from jaxops._kernels.epilogue import Epilogue
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Attention, AttentionOperands, DeadRows
from jaxops._kernels.xla import attention as xla

_FARTHEST = 2**30 - 1


def _supports(problem: Attention) -> bool:
    is_plain = problem.keep is None and problem.has_one_dtype and problem.dtype in dense.FLOATS
    return (
        is_plain and library.is_usable() and is_static(*problem.query, *problem.key, *problem.value, *problem.leading)
    )


def _apply(
    x: AttentionOperands, _: None, epilogue: Epilogue, sizes: Array | None, problem: Attention
) -> tuple[Array, None]:
    (heads, queries), keys, leading = problem.query[-3:-1], problem.key[-2], problem.leading
    batch, result = math.prod(leading), ShapeDtypeStruct((*leading, heads, queries, problem.value[-1]), problem.dtype)
    # Projections give [batch, places, heads, size], so asking for that cancels the caller's transposes. The keys of a
    # single query come from a cache too.
    keys_first = queries > 1 and not problem.cached

    def flat(each: Array, columns: int = 0) -> Array:
        each = lax.broadcast_to_rank(jnp.asarray(each).astype(np.float32), len(leading) + 3)
        own = (*each.shape[-3:-1], columns or each.shape[-1])
        return jnp.broadcast_to(
            each, (*(leading if math.prod(each.shape[:-3]) > 1 else each.shape[:-3]), *own)
        ).reshape(-1, *own)

    def per_sample(each: Array | None) -> Array | None:
        return None if each is None else jnp.broadcast_to(jnp.asarray(each).astype(np.int32), leading).reshape(batch)

    def native(query: Array, key: Array, value: Array, x: AttentionOperands, sizes: Array | None) -> Array:
        left, right = (-1 if side is None else min(side, _FARTHEST) for side in problem.reach)
        operands: dict[str, Array | None] = {"query": query, "key": key, "value": value}
        operands |= {name: flat(each, keys) for name, each in (("bias", x.bias), ("mask", x.mask)) if each is not None}
        operands |= {
            "offsets": per_sample(x.offset if max(left, right) >= 0 else None),
            "lengths": per_sample(x.lengths),
            "sinks": None if x.sink is None else jnp.broadcast_to(x.sink.astype(np.float32).ravel(), heads),
        }
        if sizes is not None and len(leading) != 1:
            sizes = sizes.at[0].set(batch)
        return ffi(
            "attention",
            ShapeDtypeStruct((batch, 1, queries, heads * stored.shape[-1]), np.float32),  # or XLA may copy it
            operands | {"sizes": sizes},
            keys_first=keys_first,
            scale=problem.scale,
            softcap=float(problem.softcap or 0),
            dead_rows=get_args(DeadRows).index(problem.dead_rows),
            blanks=problem.blanks,
            left=left,
            right=right,
        ).reshape(stored.shape)

    def definition(query: Array, key: Array, value: Array, x: AttentionOperands, sizes: Array | None) -> Array:
        given = {"query": query.swapaxes(1, 2), "key": placed(key), "value": placed(value)}
        given = {
            name: each.reshape(*(leading if len(each) > 1 else ()), *each.shape[1:]).astype(problem.dtype)
            for name, each in given.items()
        }
        y = jnp.broadcast_to(xla.define(x._replace(**given), sizes, problem), result.shape)
        return y.reshape(batch, *result.shape[-3:]).swapaxes(1, 2).astype(np.float32)

    def placed(each: Array) -> Array:
        return each.swapaxes(1, 2) if keys_first else each

    stored = ShapeDtypeStruct((batch, queries, heads, result.shape[-1]), np.float32)
    query, key, value = (flat(dense.rounded(each, problem.dtype)) for each in x[:3])
    others = x._replace(query=None, key=None, value=None)  # type: ignore[arg-type]
    y = call(native, definition, stored, query.swapaxes(1, 2), placed(key), placed(value), others, sizes)
    return y.swapaxes(1, 2).reshape(result.shape).astype(problem.dtype), None


NATIVE: Kernel[Attention] = Kernel("native", _apply, supports=_supports, is_native=True)
