"""A product with 4-bit weights, which are expanded a tile at a time and never reach memory.

A byte holds the codes of two neighbouring rows. So the input's even and odd columns are taken apart, and one meets
the low halves of the bytes and the other the high halves. No code has to move.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, ShapeDtypeStruct, lax

from jaxops._core.operation import is_static
from jaxops._kernels.cpu.call import call
from jaxops._kernels.cuda.launching import (
    FLOATS,
    LEAST_TILE,
    MOST_PROGRAMS,
    Tiling,
    in_whole_tiles,
    is_usable,
    launch,
    tile_for,
    times_transpose,
)
from jaxops._kernels.interface import Kernel, never
from jaxops._kernels.problems import Blocks
from jaxops._kernels.xla import blocks as xla
from jaxops._primitives.epilogue import Epilogue, finish
from jaxops._primitives.precision import contraction_operands

_ROWS, _COLUMNS, _DEPTH = 64, 64, 128  # of the largest tile


def _blocks(problem: Blocks) -> tuple[int, int]:
    """How many blocks a column has, and how many of them make one tile."""
    count = -(-problem.k // problem.block_size)
    return count, math.gcd(count, _DEPTH // problem.block_size)


def _supports(problem: Blocks) -> bool:
    if not is_usable() or not is_static(*problem.rows, problem.k, problem.n):
        return False
    if not (problem.is_linear and problem.bits == 4 and problem.dtype in FLOATS) or _DEPTH % problem.block_size:
        return False
    is_tiled = problem.n % LEAST_TILE == 0 and _blocks(problem)[1] * problem.block_size >= 2 * LEAST_TILE
    return is_tiled and problem.n // LEAST_TILE <= MOST_PROGRAMS


def _kernel(
    even: Ref,
    odd: Ref,
    codes: Ref,
    scales: Ref,
    zeros: Ref | None,
    result: Ref,
    *,
    problem: Blocks,
    precision: lax.Precision,
) -> None:
    count, together = _blocks(problem)
    depth = together * problem.block_size // 2

    def step(tile: Array, sums: Array) -> Array:
        blocks, columns = jax.ds(tile * together, together), jax.ds(tile * depth, depth)
        both, scale = codes[:, blocks, :].astype(np.int32), scales[:, blocks].astype(np.float32)[:, :, None]
        zero = np.float32(8) if zeros is None else zeros[:, blocks][:, :, None]
        for x, half in ((even, both & 15), (odd, both >> 4)):
            weights = ((half.astype(np.float32) - zero) * scale).astype(x.dtype).reshape(-1, depth)
            sums += times_transpose(x[:, columns], weights, precision)
        return sums

    result[...] = lax.fori_loop(np.int32(0), np.int32(count // together), step, jnp.zeros(result.shape, np.float32))


def _zero_points(stored: Array, n: int, count: int) -> Array:
    """Floats of [n, blocks], from those or from codes that are packed as the weights are."""
    if stored.dtype == np.uint8:
        stored = jnp.stack([stored & 15, stored >> 4], -1)
    return stored.reshape(n, -1)[:, :count].astype(np.float32)


def _product(x: Array, stored: xla.Stored, problem: Blocks) -> Array:
    (codes, scales, zeros, _), (count, _), m, n = stored, _blocks(problem), math.prod(problem.rows), problem.n
    assert codes is not None and scales is not None
    (x,), precision = contraction_operands(x)
    rows, columns, depth = tile_for(m, _ROWS), math.gcd(n, _COLUMNS), count * problem.block_size
    x = in_whole_tiles(x.reshape(m, problem.k), rows, depth)
    by_row, by_column = Tiling((rows, depth // 2), lambda i, j: (i, 0)), Tiling((columns, count), lambda i, j: (j, 0))
    operands = [
        (x[:, ::2], by_row),
        (x[:, 1::2], by_row),
        (codes.reshape(n, count, -1), Tiling((columns, count, problem.block_size // 2), lambda i, j: (j, 0, 0))),
        (scales.reshape(n, count), by_column),
        None if zeros is None else (_zero_points(zeros, n, count), by_column),
    ]
    result = ShapeDtypeStruct((len(x), n), np.float32), Tiling((rows, columns), lambda i, j: (i, j))
    kernel = functools.partial(_kernel, problem=problem, precision=precision)
    return launch(kernel, (len(x) // rows, n // columns), operands, result)[:m].reshape(*problem.rows, n)


def _apply(x: Array, stored: xla.Stored, epilogue: Epilogue, sizes: Array | None, problem: Blocks) -> Array:
    def fused(x: Array, stored: xla.Stored) -> Array:
        return _product(x, stored, problem)

    def definition(x: Array, stored: xla.Stored) -> Array:
        return xla.sums(x, xla.expanded(*stored, problem=problem), problem)

    sums = call(fused, definition, ShapeDtypeStruct((*problem.rows, problem.n), np.float32), x, stored)
    return finish(sums, epilogue, problem.dtype)


PALLAS: Kernel[Blocks] = Kernel("pallas", _apply, xla.as_stored, _supports, never)
