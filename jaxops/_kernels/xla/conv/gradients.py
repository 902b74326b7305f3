"""The cotangent of a convolution's weights. Its kernels take the result's cotangent in the weights' place."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Conv
from jaxops._primitives.convolutions import WeightGradient
from jaxops._primitives.epilogue import Epilogue


def _direct(x: Array, cotangent: Array, epilogue: Epilogue, sizes: None, problem: Conv) -> Array:
    return WeightGradient(problem.window, problem.groups).define(x, cotangent)


def _by_taps(x: Array, cotangent: Array, epilogue: Epilogue, sizes: None, problem: Conv) -> Array:
    """On a CPU, XLA's grouped convolution is up to a hundred times slower."""
    groups, inputs = problem.groups, problem.in_channels // problem.groups
    outputs = cotangent.reshape(-1, groups, problem.out_channels // groups)

    def of_tap(tap: Array) -> Array:
        places = tap.reshape(-1, groups, inputs)
        if inputs == 1:
            return (outputs * places).sum(0)[..., None]
        return jnp.einsum("pgo,pgi->goi", outputs, places, precision=lax.Precision.HIGHEST)

    gradient = jnp.stack(list(map(of_tap, problem.window.taps(x))), 2)
    return gradient.reshape(problem.out_channels, *problem.window.kernel, inputs)


KERNELS: tuple[Kernel[Conv], ...] = (
    Kernel("direct", _direct),
    Kernel("shifted", _by_taps, supports=lambda problem: problem.groups > 1),
)
