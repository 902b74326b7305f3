"""Depthwise layers of wide images that have their channels first."""

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._kernels.cpu import conv, dense, images
from jaxops._kernels.cpu.call import ffi
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Conv
from jaxops._primitives.epilogue import Epilogue

_WIDE = 48  # places in a row; narrower ones leave too many lanes idle


def _supports(problem: Conv) -> bool:
    """Whether a layer with the channels first is depthwise, and is better computed as it lies."""
    is_depthwise = problem.in_channels == problem.groups == problem.out_channels and not problem.transposed
    suits = is_depthwise and problem.dtype == np.float32 and conv.fits(problem)
    return suits and problem.size[-1] >= _WIDE and problem.window.strides[-1] == 1


def _apply(x: Array, weights: Array, epilogue: Epilogue, sizes: None, problem: Conv) -> Array:
    """Its input and its result have the channels first. Its epilogue is the bias or nothing."""
    batch, *size, channels = problem.result_shape
    planes = dense.rounded(x, problem.dtype).reshape(-1, *x.shape[2:], 1)
    operands = {
        "input": images.as_image(planes),
        "weights": dense.rounded(weights, problem.dtype).reshape(channels, -1),
        "bias": epilogue[0].operand if epilogue else None,
    }
    stored = ShapeDtypeStruct(images.image_shape((len(planes), *size, 1)), np.float32)
    y = ffi("convolve_planes", stored, operands, window=images.window_numbers(problem.window))
    return y.reshape(batch, channels, *size)


PLANES: Kernel[Conv] = Kernel("planes", _apply, supports=_supports, is_native=True)
