"""Convolution in three dimensions, as one in two.

Each slice of the result is a sample of a batch, and its channels are those of all the slices that its window covers.
"""

import dataclasses

from jax import Array

from jaxops._core.operation import is_static
from jaxops._core.padding import Plain
from jaxops._core.true_sizes import cleared
from jaxops._kernels.cpu import conv, layout
from jaxops._kernels.interface import Kernel, best
from jaxops._kernels.problems import Conv
from jaxops._primitives.epilogue import Epilogue, reshaped_steps

_DEEPEST = 7  # taps, each of which is a copy of the input


def _flat(problem: Conv) -> Conv:
    slices = problem.batch * problem.result_shape[1] if problem.size else 0
    channels, window = problem.in_channels * problem.window.kernel[0], problem.window.along([1, 2])
    return dataclasses.replace(problem, batch=slices, size=problem.size[1:], in_channels=channels, window=window)


def _supports(problem: Conv) -> bool:
    is_volume = len(problem.size) == 3 and is_static(problem.batch, *problem.size) and problem.groups == 1
    return is_volume and problem.window.kernel[0] <= _DEEPEST and conv.NATIVE.supports(_flat(problem))


def _prepare(weights: Plain, *, problem: Conv) -> object:
    """The kernels that `_apply` chooses among all take their weights in one form."""
    flat = weights.swapaxes(1, 2).reshape(len(weights), -1, *weights.shape[3:])
    return conv.NATIVE.prepare(flat, problem=_flat(problem))


def _apply(x: Array, prepared: Array, epilogue: Epilogue, sizes: Array | None, problem: Conv) -> Array:
    flat = _flat(problem)
    slices = layout.concatenate(list(problem.window.along([0]).taps(cleared(x, sizes))), x.ndim - 1)
    images, steps = slices.reshape(flat.batch, *flat.size, -1), reshaped_steps(epilogue, flat.result_shape)
    return best(conv.UNGROUPED, flat).apply(images, prepared, steps, None, flat).reshape(problem.result_shape)


SLICES: Kernel[Conv] = Kernel("slices", _apply, _prepare, _supports, is_native=True)
