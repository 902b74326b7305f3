"""A matrix product as XLA's own."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Dense
from jaxops._primitives.epilogue import Epilogue, finish
from jaxops._primitives.precision import as_multiplied
from jaxops._primitives.products import sums


def prepare(weights: Plain, *, problem: Dense) -> Plain:
    is_widened = weights.dtype in (jnp.float16, jnp.bfloat16) and current_platform() == "cpu"
    return weights.astype(np.float32) if is_widened else as_multiplied(weights)  # or that would happen in every call


def apply(x: Array, weights: Plain, epilogue: Epilogue, sizes: Array | None, problem: Dense) -> Array:
    return finish(sums(x, weights.mT if problem.transposed else weights, problem.dtype), epilogue, problem.dtype)


def _prepare_columns(weights: Plain, *, problem: Dense) -> Plain:
    return as_multiplied(weights if problem.transposed else weights.T)


def _apply_columns(x: Array, weights: Array, epilogue: Epilogue, sizes: Array | None, problem: Dense) -> Array:
    return apply(x, weights, epilogue, sizes, dataclasses.replace(problem, transposed=True))


def _is_a_weight_on_a_gpu(problem: Dense) -> bool:
    """For one row and weights of [k, n], XLA may write all the products to memory before it adds them."""
    return current_platform() == "gpu" and problem.constant and not problem.batch


PLAIN: Kernel[Dense] = Kernel("plain", apply, prepare)
COLUMNS: Kernel[Dense] = Kernel("columns", _apply_columns, _prepare_columns, supports=_is_a_weight_on_a_gpu)
