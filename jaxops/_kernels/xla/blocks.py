"""A product with weights that are quantised in blocks: expanded in every call, or once."""

import jax
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._kernels.epilogue import Epilogue, finish
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Blocks, Dense
from jaxops._kernels.xla import dense


def _on_cpu(problem: Blocks) -> bool:
    return current_platform() == "cpu"


def _expanded(*stored: Plain | None, problem: Blocks) -> Plain:
    dtype = np.dtype(np.float32) if _on_cpu(problem) else problem.dtype  # what the device multiplies fast
    matrix = problem.expand(*stored, dtype=dtype, **dict(problem.options))
    return matrix if isinstance(matrix, jax.core.Tracer) else np.asarray(matrix)


def times_matrix(x: Array, matrix: Plain, epilogue: Epilogue, sizes: Array | None, problem: Blocks) -> Array:
    wide = Dense(problem.rows, problem.k, problem.n, np.dtype(np.float32 if x.dtype.itemsize < 4 else x.dtype))
    return finish(dense.apply(x.astype(matrix.dtype), matrix, (), sizes, wide), epilogue, problem.dtype)


def _times_stored(
    x: Array, stored: tuple[Array | None, ...], epilogue: Epilogue, sizes: Array | None, problem: Blocks
) -> Array:
    return times_matrix(x, _expanded(*stored, problem=problem), epilogue, sizes, problem)


KERNELS: tuple[Kernel[Blocks], ...] = (
    Kernel("packed", _times_stored, lambda *stored, problem: stored),
    Kernel("dequantized", times_matrix, _expanded, pays=_on_cpu),
)
