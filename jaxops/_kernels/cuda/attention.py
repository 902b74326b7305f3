"""Attention without a matrix of scores, in float32 too, which cuDNN's does not take.

One program serves a tile of one head's queries. It reads the keys a tile at a time, and rescales what it has summed
whenever a row's largest score grows. It skips the tiles that no query may see, so a cache costs only what it holds.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, ShapeDtypeStruct, lax

from jaxops._core.operation import is_static
from jaxops._kernels.cpu.call import call
from jaxops._kernels.cuda.launching import (
    FLOATS,
    MOST_PROGRAMS,
    Tiling,
    in_whole_tiles,
    is_usable,
    launch,
    tile_for,
    times_transpose,
)
from jaxops._kernels.interface import Kernel, never
from jaxops._primitives.attention import Attention, AttentionOperands, Results, real_keys, zero_without_keys
from jaxops._primitives.epilogue import Epilogue
from jaxops._primitives.precision import contraction_operands

# With the largest heads in float32, the queries and two stages of keys and values then take 96 KB of shared memory.
_QUERIES, _KEYS, _LARGEST_HEAD = 64, 32, 128
_FAR = 2**30  # a reach without a limit, that sums of places still hold


def _supports(problem: Attention) -> bool:
    q, k, v = problem.query, problem.key, problem.value
    if not is_usable() or problem.has_sink or problem.keep or not is_static(*q, *k, *v):
        return False
    if not (problem.has_one_dtype and problem.dtype in FLOATS and len(q) == len(k) == len(v) == 4):
        return False
    return problem.leading == q[:1] == k[:1] == v[:1] and max(q[3], v[3]) <= _LARGEST_HEAD and q[0] <= MOST_PROGRAMS


def _kernel(
    query: Ref,
    key: Ref,
    value: Ref,
    offset: Ref,
    length: Ref,
    mask: Ref | None,
    bias: Ref | None,
    result: Ref,
    *,
    problem: Attention,
    precision: lax.Precision,
) -> None:
    from jax.experimental.pallas import program_id

    rows, keys, q = query.shape[0], length[...], query[...]
    first_row = program_id(0) * rows + offset[...]  # as a place among the keys
    left, right = (_FAR if each is None else min(each, _FAR) for each in problem.reach)

    def step(tile: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (top, total, sums), part = state, jax.ds(tile * _KEYS, _KEYS)
        scores = times_transpose(q, key[part, :], precision) * problem.scale
        scores = problem.softcap * jnp.tanh(scores / problem.softcap) if problem.softcap else scores
        if mask is not None and problem.blanks:
            scores = jnp.where(mask[:, part] != 0, scores, np.float32(0))
        scores = scores if bias is None else scores + bias[:, part].astype(np.float32)
        row, column = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (0, 1))
        column += tile * _KEYS
        behind = first_row + row - column
        is_seen = (column < keys) & (behind <= left) & (behind >= -right)
        is_seen = is_seen if mask is None or problem.blanks else is_seen & (mask[:, part] != 0)
        scores = jnp.where(is_seen, scores, np.float32(-np.inf))
        new_top = jnp.maximum(top, scores.max(1))
        weights, shrink = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        v = value[part, :]
        v = jnp.where(lax.broadcasted_iota(np.int32, v.shape, 0) + tile * _KEYS < keys, v, jnp.zeros_like(v))
        found = lax.dot(weights.astype(v.dtype), v, precision=precision, preferred_element_type=np.float32)
        return new_top, total * shrink + weights.sum(1), sums * shrink[:, None] + found

    bounds = jnp.maximum(first_row - left, 0), jnp.minimum(first_row + (rows + right), keys) + (_KEYS - 1)
    lowest = jnp.full(rows, np.finfo(np.float32).min, np.float32)
    start = lowest, jnp.zeros(rows, np.float32), jnp.zeros(result.shape, np.float32)
    _, total, sums = lax.fori_loop(
        lax.div(bounds[0], np.int32(_KEYS)), lax.div(bounds[1], np.int32(_KEYS)), step, start
    )
    y = sums / (total if problem.dead_rows == "nan" else jnp.where(total == 0, np.float32(1), total))[:, None]
    y = jnp.where(jnp.isnan(total)[:, None], np.float32(0), y) if problem.dead_rows == "clear" else y
    result[...] = y.astype(result.dtype)


def _like_scores(x: Array, rows: int, keys: int) -> tuple[Array, Tiling]:
    """A mask or a bias. It stays as small as it came, but for the axis of the keys."""
    x = lax.broadcast_to_rank(x, 4)
    batch, heads, queries = (int(size > 1) for size in x.shape[:3])
    rows = rows if queries else 1
    x = in_whole_tiles(jnp.broadcast_to(x, (*x.shape[:3], keys)), rows, _KEYS)
    return x, Tiling((None, None, rows, x.shape[3]), lambda i, b, h: (b * batch, h * heads, i * queries, 0))


def _fused(x: AttentionOperands, sizes: Array | None, problem: Attention) -> Array:
    (batch, heads, queries, size), (_, groups, keys, width) = problem.query, problem.value
    lengths = keys if (real := real_keys(x, sizes)) is None else jnp.minimum(real, keys)
    (q, k, v), precision = contraction_operands(x.query, x.key, x.value)
    rows, depth, columns = tile_for(queries, _QUERIES), tile_for(size, _LARGEST_HEAD), tile_for(width, _LARGEST_HEAD)
    q, k, v = in_whole_tiles(q, rows, depth), in_whole_tiles(k, _KEYS, depth), in_whole_tiles(v, _KEYS, columns)

    def own(i: Array, b: Array, h: Array) -> tuple[Array | int, ...]:
        return b, h, i, 0

    def shared(i: Array, b: Array, h: Array) -> tuple[Array | int, ...]:
        return b, lax.div(h, np.int32(heads // groups)), 0, 0

    operands = [
        (q, Tiling((None, None, rows, depth), own)),
        *((each, Tiling((None, None, *each.shape[2:]), shared)) for each in (k, v)),
        *((jnp.full(batch, each, np.int32), Tiling((None,), lambda i, b, h: (b,))) for each in (x.offset, lengths)),
        None if x.mask is None else _like_scores(x.mask.astype(np.int8), rows, keys),
        None if x.bias is None else _like_scores(x.bias.astype(np.float32), rows, keys),
    ]
    result = ShapeDtypeStruct((*q.shape[:3], columns), problem.dtype), Tiling((None, None, rows, columns), own)
    kernel = functools.partial(_kernel, problem=problem, precision=precision)
    y = launch(kernel, (q.shape[2] // rows, batch, heads), operands, result)
    return zero_without_keys(y[:, :, :queries, :width], sizes, problem)


def _apply(x: AttentionOperands, _: None, epilogue: Epilogue, sizes: Array | None, problem: Attention) -> Results:
    result = ShapeDtypeStruct((*problem.query[:-1], problem.value[-1]), problem.dtype)
    return call(
        lambda x, sizes: _fused(x, sizes, problem), lambda x, sizes: problem.define(*x, sizes)[0], result, x, sizes
    ), None


PALLAS: Kernel[Attention] = Kernel("pallas", _apply, supports=_supports, pays=never)
