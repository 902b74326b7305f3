"""Kernels that take one row at a time. Each is given its definition by the operator that it serves."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jaxops._kernels.cpu import dense, images, library
from jaxops._kernels.cpu.call import call, ffi, is_static, like
from jaxops._kernels.epilogue import Epilogue, Step, finish, result_type
from jaxops._kernels.xla.sizes import cleared

CODES = (np.uint8, np.int8)
_SHORTEST = 16  # row; XLA is faster across shorter ones
_MANY = 2**16  # elements; XLA fuses less work with its neighbours


def suits(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return (
        bool(shape) and is_static(*shape) and shape[-1] >= _SHORTEST and dtype in dense.FLOATS and library.is_usable()
    )


def _by_rows(
    kernel: str,
    x: Array,
    result: ShapeDtypeStruct,
    epilogue: Epilogue,
    sizes: Array | None,
    operands: dict[str, Array],
    **attributes: float,
) -> Array:
    x = images.as_image(x if x.dtype in CODES else x.astype(np.float32))
    given = {"input": x, "sizes": images.image_sizes(sizes), **operands}
    y = ffi(kernel, like(x, dense.stored_type(result.dtype)), given, {"": epilogue}, **attributes)
    return y.reshape(result.shape).astype(result.dtype)


def normalize(
    x: Array,
    epilogue: Epilogue,
    sizes: Array | None,
    standardize: Callable[[Array], Array],
    *,
    epsilon: float,
    centred: bool,
) -> Array:
    """Layer or RMS normalisation along the last axis. The scale and the bias are steps of the epilogue."""
    result = like(x, result_type(x.dtype, epilogue))

    def native(x: Array, epilogue: Epilogue, sizes: Array | None) -> Array:
        operands = {}
        for name, kind in (("scale", "multiply"), ("bias", "add")):
            first = epilogue[0] if epilogue else Step("")
            if first.kind == kind and first.operand is not None and first.operand.ndim == 1:
                operands[name], epilogue = first.operand.astype(np.float32), epilogue[1:]
        return _by_rows("normalize", x, result, epilogue, sizes, operands, epsilon=float(epsilon), centred=centred)

    return call(
        native, lambda x, epilogue, sizes: finish(standardize(x), epilogue, x.dtype), result, x, epilogue, sizes
    )


def normalize_groups(
    x: Array,
    epilogue: Epilogue,
    sizes: Array | None,
    standardize: Callable[[Array, Array | None], Array],
    *,
    groups: int,
    epsilon: float,
) -> Array:
    """Group normalisation with the channels last. `standardize` takes the input and the mask of its real part."""
    result = like(x, result_type(x.dtype, epilogue))

    def native(x: Array, epilogue: Epilogue, sizes: Array | None) -> Array:
        return _by_rows("normalize_groups", x, result, epilogue, sizes, {}, groups=groups, epsilon=float(epsilon))

    def definition(x: Array, epilogue: Epilogue, sizes: Array | None) -> Array:
        real = None if sizes is None else cleared(jnp.ones((*x.shape[:-1], 1), bool), sizes)
        return finish(standardize(x, real), epilogue, x.dtype)

    return call(native, definition, result, x, epilogue, sizes)


def blend(x: Array, axis: int, indices: ArrayLike, weights: ArrayLike, definition: Callable[..., Array]) -> Array:
    """Weighted sums of the slices along `axis`, by tables of [taps, results]. `definition` takes the three arrays."""
    count, inner = jnp.shape(indices)[1], math.prod(x.shape[axis + 1 :])
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if not (
        x.dtype == np.float32 and is_static(*x.shape) and suits((count, inner), x.dtype) and math.prod(shape) >= _MANY
    ):
        return definition(x, indices, weights)

    def native(x: Array, indices: Array, weights: Array) -> Array:
        x = x.reshape(-1, x.shape[axis], inner)
        operands = {"input": x, "indices": indices.astype(np.int32), "weights": weights.astype(np.float32)}
        return ffi("blend_rows", ShapeDtypeStruct((len(x), count, inner), x.dtype), operands).reshape(shape)

    return call(native, definition, ShapeDtypeStruct(shape, x.dtype), x, jnp.asarray(indices), jnp.asarray(weights))


def softmax(x: Array, definition: Callable[[Array], Array], *, log: bool) -> Array:
    """Along the last axis."""
    return call(lambda x: _by_rows("softmax", x, like(x), (), None, {}, log=log), definition, like(x), x)


def log_softmax_terms(x: Array) -> Array:
    """[..., 2]: the two numbers that a log-softmax subtracts in turn from each row. Only for use inside `call`."""
    rows = images.as_image(x)
    return ffi("softmax", ShapeDtypeStruct((*rows.shape[:-1], 2), np.float32), {"input": rows}, terms=True).reshape(
        *x.shape[:-1], 2
    )


def elementwise(x: Array, epilogue: Epilogue, sizes: Array | None = None) -> Array:
    """The steps of an epilogue, with no product before them. Codes count as the float32 numbers that they are."""
    dtype = np.dtype(np.float32) if x.dtype in CODES else x.dtype
    result = like(x, result_type(dtype, epilogue))

    def native(x: Array, epilogue: Epilogue, sizes: Array | None) -> Array:
        return _by_rows("elementwise", x, result, epilogue, sizes, {})

    return call(native, lambda x, epilogue, sizes: finish(x, epilogue, dtype), result, x, epilogue, sizes)


def sum_places(x: Array, sizes: Array | None = None) -> Array:
    """The sum of the float32 `x` over all axes but the first and the last."""
    result = ShapeDtypeStruct((len(x), x.shape[-1]), np.float32)

    def native(x: Array, sizes: Array | None) -> Array:
        return ffi("sum_places", result, {"input": images.as_image(x), "sizes": images.image_sizes(sizes)})

    return call(native, lambda x, sizes: jnp.sum(cleared(x, sizes), range(1, x.ndim - 1)), result, x, sizes)


def value_range(x: Array, sizes: Array | None = None) -> Array:
    """The least and the greatest of zero and the float32 `x`. NaN is passed over."""
    result = ShapeDtypeStruct((2,), np.float32)

    def native(x: Array, sizes: Array | None) -> Array:
        return ffi("value_range", result, {"input": images.as_image(x), "sizes": images.image_sizes(sizes)})

    def definition(x: Array, sizes: Array | None) -> Array:
        return jnp.stack([extreme(cleared(x, sizes), initial=0) for extreme in (jnp.nanmin, jnp.nanmax)])

    return call(native, definition, result, x, sizes)
