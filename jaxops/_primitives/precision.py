"""The types in which products multiply and add, under `use_precision`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform, current_precision


def contraction_operands(*operands: ArrayLike) -> tuple[list[Array], lax.Precision]:
    """The operands as they should be multiplied, and the `precision=` to pass with them."""
    dtype = jnp.result_type(*operands)
    arrays = [jnp.asarray(operand, dtype) for operand in operands]
    precision = current_precision()
    if dtype == jnp.float32 and precision in ("bfloat16", "float16"):
        arrays = [array.astype(precision) for array in arrays]
    if arrays[0].dtype in (jnp.float16, jnp.bfloat16):
        if current_platform() != "cpu":
            return arrays, lax.Precision.DEFAULT
        arrays = [array.astype(jnp.float32) for array in arrays]  # the CPU's fast kernels are float32
    return arrays, lax.Precision.HIGH if precision == "tf32" else lax.Precision.HIGHEST


def as_multiplied(weights: Plain) -> Plain:
    """A constant as an accelerator multiplies it, which would otherwise read twice the bytes and round them."""
    is_rounded = weights.dtype == np.float32 and current_precision() in ("bfloat16", "float16")
    if not (is_rounded and isinstance(weights, np.ndarray) and current_platform() != "cpu"):
        return weights
    with np.errstate(over="ignore"):
        return weights.astype(current_precision())


def accumulator(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
