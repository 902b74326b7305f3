"""Convolution and its transpose. Each module has `fits`, `prepare` and `apply`, for a channels-last input."""

from collections.abc import Callable
from types import ModuleType

from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform
from jaxops._core.true_sizes import cleared
from jaxops._kernels.interface import Kernel, always, best, never
from jaxops._kernels.problems import Conv
from jaxops._kernels.xla.conv import dilated, direct, direct_nchw, matmul, shifted, subpixel
from jaxops._primitives.epilogue import Epilogue, finish
from jaxops._primitives.precision import as_multiplied


def _kernel(name: str, module: ModuleType, pays: Callable[[Conv], bool]) -> Kernel[Conv]:
    def prepare(weights: Plain, *, problem: Conv) -> Plain:
        return as_multiplied(module.prepare(weights.astype(problem.dtype), problem.groups))

    def apply(x: Array, prepared: Array, epilogue: Epilogue, sizes: Array | None, problem: Conv) -> Array:
        return finish(module.apply(cleared(x, sizes), prepared, problem), epilogue, problem.dtype)

    return Kernel(name, apply, prepare, module.fits, pays)


def _on_cpu(problem: Conv) -> bool:
    return current_platform() == "cpu"


def _is_a_product(problem: Conv) -> bool:
    """On a CPU, XLA's grouped convolution is up to a hundred times slower than a product."""
    return _on_cpu(problem) and (problem.groups > 1 or problem.taps == 1 or matmul.is_blocked(problem))


KERNELS = (
    _kernel("direct", direct, always),
    _kernel("direct_nchw", direct_nchw, never),
    _kernel("matmul", matmul, _is_a_product),
    _kernel("shifted", shifted, lambda problem: _on_cpu(problem) and problem.groups > 1),
)


def _prepare_subpixel(weights: Plain, *, problem: Conv) -> object:
    inner = subpixel.inner_problem(problem)
    weights = subpixel.inner_weights(weights, problem.groups, problem.window.strides)
    return best(KERNELS, inner).prepare(weights, problem=inner)


def _apply_subpixel(x: Array, prepared: Array, epilogue: Epilogue, sizes: Array | None, problem: Conv) -> Array:
    inner = subpixel.inner_problem(problem)
    y = subpixel.interleave(best(KERNELS, inner).apply(x, prepared, (), sizes, inner), problem)
    return finish(y, epilogue, problem.dtype)


TRANSPOSED_KERNELS = (
    _kernel("direct", dilated, always),
    Kernel("subpixel", _apply_subpixel, _prepare_subpixel, subpixel.fits, _on_cpu),
)
