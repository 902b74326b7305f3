"""A product with weights that are quantised in blocks: expanded in every call, or once, or in registers only."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Blocks, Dense
from jaxops._kernels.xla import dense
from jaxops._primitives.epilogue import Epilogue, finish
from jaxops._primitives.precision import accumulator

Stored: TypeAlias = tuple[Array | None, ...]
_FEW_ROWS = 8  # each expands the weights again, which up to here costs a GPU less than writing and reading them once


def _on_cpu(problem: Blocks) -> bool:
    return current_platform() == "cpu"


def as_stored(*stored: Plain | None, problem: Blocks) -> tuple[Plain | None, ...]:
    """Kernels that share this function share one copy of the weights."""
    return stored


def expanded(*stored: Plain | None, problem: Blocks) -> Plain:
    dtype = np.dtype(np.float32) if _on_cpu(problem) else problem.dtype  # what the device multiplies fast
    matrix = problem.expand(*stored, dtype=dtype, **dict(problem.options))
    return matrix if isinstance(matrix, jax.core.Tracer) else np.asarray(matrix)


def sums(x: Array, matrix: Plain, problem: Blocks) -> Array:
    """The product, in float32 at least."""
    wide = Dense(problem.rows, problem.k, problem.n, accumulator(x.dtype))
    return dense.apply(x.astype(matrix.dtype), matrix, (), None, wide)


def times_matrix(x: Array, matrix: Plain, epilogue: Epilogue, sizes: Array | None, problem: Blocks) -> Array:
    return finish(sums(x, matrix, problem), epilogue, problem.dtype)


def _times_stored(x: Array, stored: Stored, epilogue: Epilogue, sizes: Array | None, problem: Blocks) -> Array:
    return times_matrix(x, expanded(*stored, problem=problem), epilogue, sizes, problem)


def _reduced(x: Array, stored: Stored, epilogue: Epilogue, sizes: Array | None, problem: Blocks) -> Array:
    """XLA fuses the expansion into a sum of products, and not into a matrix product."""
    rows = x.astype(accumulator(x.dtype)).reshape(math.prod(problem.rows), 1, problem.k)
    columns = jnp.asarray(expanded(*stored, problem=problem)).T.astype(rows.dtype)[None]
    return finish(jnp.sum(rows * columns, -1).reshape(*problem.rows, problem.n), epilogue, problem.dtype)


def _has_few_rows(problem: Blocks) -> bool:
    return current_platform() == "gpu" and isinstance(rows := math.prod(problem.rows), int) and rows <= _FEW_ROWS


KERNELS: tuple[Kernel[Blocks], ...] = (
    Kernel("packed", _times_stored, as_stored),
    Kernel("reduced", _reduced, as_stored, supports=_has_few_rows),
    Kernel("dequantized", times_matrix, expanded, pays=_on_cpu),
)
