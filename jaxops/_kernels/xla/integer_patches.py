"""Integer convolution as one product of 8-bit matrices, the input's patches and the weights.

An accelerator multiplies those on its tensor cores. cuDNN has no convolution that gives XLA the exact sums.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._core.true_sizes import cleared
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import MOST_TAPS, Codes, Conv, Dense
from jaxops._kernels.xla import integer_matmul
from jaxops._kernels.xla.conv import matmul
from jaxops._primitives.epilogue import Epilogue


def _as_product(problem: Conv, rows: tuple[int, ...]) -> Dense:
    return Dense(rows, problem.taps * problem.in_channels, problem.out_channels, np.dtype(np.int8))


def _prepare(w: Plain, zero_point: Plain | None, *, problem: Conv) -> integer_matmul.Factor:
    return integer_matmul.prepare(matmul.prepare(w, 1), zero_point, problem=_as_product(problem, ()))


def _apply(x: Codes, weights: integer_matmul.Factor, epilogue: Epilogue, sizes: Array | None, problem: Conv) -> Array:
    zero = 0 if x.zero_point is None else x.zero_point.reshape(())
    patches = jnp.concatenate(list(problem.window.taps(cleared(x.codes, sizes, zero), zero)), -1)
    product = _as_product(problem, patches.shape[:-1])
    return integer_matmul.apply(Codes(patches, x.zero_point), weights, epilogue, None, product)


INT8: Kernel[Conv] = Kernel(
    "int8",
    _apply,
    _prepare,
    supports=lambda problem: problem.groups == 1 and problem.taps <= MOST_TAPS,
    pays=lambda problem: current_platform() != "cpu",
)
