"""Linear quantisation: a real number stands for `(code - zero_point) * scale`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, match, raw, require_static
from jaxops._core.rules import aware, elementwise
from jaxops._core.true_sizes import TrueSizes, true_sizes, with_unread_padding
from jaxops._lower.deferred import lowered
from jaxops._ops.casting import cast
from jaxops._primitives.epilogue import activation
from jaxops._primitives.statistics import ValueRange


def spread(parameter: ArrayLike, shape: tuple[int, ...], axis: int, block_size: int | None, name: str) -> Array:
    """A scale or zero point, shaped to broadcast against a tensor of `shape`."""
    parameter = jnp.asarray(parameter)
    if block_size is not None and block_size < 1:
        raise ValueError(f"block_size must be positive, got {block_size}")
    if parameter.size == 1:
        return parameter.squeeze()
    axis = normalize_axis(axis, len(shape))
    if block_size is None:
        if parameter.shape != (shape[axis],):
            raise ValueError(
                f"{name} must be one number, or {shape[axis]} for axis {axis} of {shape}, got shape {parameter.shape}"
            )
        return parameter.reshape([size if at == axis else 1 for at, size in enumerate(shape)])
    expected = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    if parameter.shape != expected:
        raise ValueError(
            f"{name} must have shape {expected} for blocks of {block_size} on axis {axis} of {shape}, "
            f"got {parameter.shape}"
        )
    return lax.slice_in_dim(jnp.repeat(parameter, min(block_size, shape[axis]), axis), 0, shape[axis], axis=axis)


def quotient(x: Array, scale: Array, precision: DTypeLike) -> Array:
    """`x / scale`, correctly rounded to the float type `precision`, in a type of at least 32 bits."""
    working = jnp.float64 if precision == jnp.float64 else jnp.float32

    def rounded(value: Array) -> Array:
        # XLA may drop a conversion to half precision and back, but not this.
        return value if precision == working else lax.reduce_precision(value, 8, jnp.finfo(precision).nmant)

    return rounded(exact_divide(rounded(x.astype(working)), rounded(scale.astype(working))))


def shifted(steps: Array, zero_point: Array | None) -> Array:
    """`steps + zero_point`. A zero point of 0 keeps the sign of a zero, which float codes can hold."""
    return steps if zero_point is None else jnp.where(zero_point == 0, steps, steps + zero_point)


def encode(steps: Array, zero_point: Array | None, dtype: DTypeLike, *, saturate: bool = True) -> Array:
    """The codes that lie `steps`, a float, above `zero_point`."""
    zero_point = None if zero_point is None else zero_point.astype(steps.dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return cast(shifted(steps, zero_point), dtype, saturate=saturate)
    if not jnp.issubdtype(dtype, jnp.integer) or (bounds := jnp.iinfo(dtype)).bits > 16:
        raise ValueError(f"codes must be floats, or integers of at most 16 bits, got {jnp.dtype(dtype)}")
    if bounds.bits == 8 and steps.dtype == jnp.float32:
        zero_point = jnp.zeros((), steps.dtype) if zero_point is None else zero_point
        return activation(steps, "quantize", int(bounds.min), int(bounds.max), operand=zero_point)
    # Rounding comes first: an odd zero point would turn a tie the other way.
    codes = jnp.round(steps) if zero_point is None else jnp.round(steps) + zero_point
    codes = jnp.minimum(jnp.where(codes > bounds.min, codes, bounds.min), bounds.max)
    return codes.astype(jnp.int32).astype(dtype)


def _is_single(parameter: TensorLike | None) -> bool:
    """Whether a scale or zero point is one number for the whole tensor, or absent."""
    return all(
        isinstance(size, int) and size == 1
        for size in (
            parameter.shape if isinstance(parameter, Padded) else jnp.shape(0 if parameter is None else parameter)
        )
    )


def _with_parameters(
    function: Callable[..., Array], *given: TensorLike | None, axis: int, block_size: int | None, **options: object
) -> Tensor:
    """The padding rule for a tensor, a scale and a zero point: an axis that they share gets one size and capacity."""
    values: list[Any] = [None if each is None else as_tensor(each) for each in given]
    capacities = None
    while capacities != raw(values[0]).shape:  # a later match may narrow an axis that the scale shares
        capacities = raw(values[0]).shape
        for at in (at for at in (1, 2) if not _is_single(values[at])):
            along = normalize_axis(axis, len(capacities))
            if block_size and values[at].ndim == len(capacities):
                require_static(values[0], [along])
                require_static(values[at], [along])
                shared = [(each, each) for each in range(len(capacities)) if each != along]
            else:
                shared = [(along, 0)] if values[at].ndim == 1 else []
            for own, other in shared:
                values[0], values[at] = match((values[0], own), (values[at], other))
    return with_unread_padding(
        function(*map(raw, values), axis=axis, block_size=block_size, **options), values[0].shape
    )


@operator("dtype", "axis", "block_size", "saturate", "precision", padding=_with_parameters)
def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    axis: int = -1,
    block_size: int | None = None,
    saturate: bool = True,
    precision: DTypeLike | None = None,
) -> Array:
    """`round(x / scale) + zero_point`, with ties to even, clipped to the range of `dtype`.

    `scale` and `zero_point` are each one number, or a vector along `axis`. With `block_size` they have the shape
    of `x`, but one element for each block of that many along `axis`.

    `dtype` is an integer type of at most 16 bits, where NaN gives the least code, or a float8 or float4 type. It
    defaults to the type of `zero_point` if that is an array, else to uint8. Without `saturate`, a value too large
    for a float8 type becomes infinity or NaN. The gradient of integer codes is zero.

    The quotient is rounded to the float type `precision`, by default that of `x` and `scale` together.

    >>> jaxops.quantize(jnp.array([-1.0, 0.25, 0.75, 99.0]), 0.5, jnp.int8(1))
    Array([ -1,   1,   3, 127], dtype=int8)
    """
    x = jnp.asarray(x)
    scale = spread(scale, x.shape, axis, block_size, "scale")
    if dtype is None:
        dtype = jnp.uint8 if zero_point is None or jnp.asarray(zero_point).weak_type else jnp.asarray(zero_point).dtype
    offset = None if zero_point is None else spread(zero_point, x.shape, axis, block_size, "zero_point")
    precision = jnp.result_type(x, scale, float) if precision is None else precision
    return encode(quotient(x, scale, precision), offset, dtype, saturate=saturate)


@operator("dtype", "axis", "block_size", padding=_with_parameters)
def dequantize(
    codes: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    axis: int = -1,
    block_size: int | None = None,
) -> Array:
    """`(codes - zero_point) * scale`, as the float type `dtype`, by default that of `scale`.

    `scale`, `zero_point`, `axis` and `block_size` mean what they do in `quantize`.

    >>> jaxops.dequantize(jnp.array([[0, 255]], jnp.uint8), jnp.array([0.5, 2.0]), 128)
    Array([[-64., 254.]], dtype=float32)
    """
    codes = jnp.asarray(codes)
    scale = spread(scale, codes.shape, axis, block_size, "scale")
    if dtype is None:
        dtype = scale.dtype if jnp.issubdtype(scale.dtype, jnp.floating) and scale.dtype.itemsize > 1 else jnp.float32
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"the result must have a float type, got {jnp.dtype(dtype)}")
    working = jnp.promote_types(dtype, jnp.float32)
    if zero_point is not None:
        zero_point = spread(zero_point, codes.shape, axis, block_size, "zero_point")
        exact: DTypeLike = jnp.int32 if codes.dtype == zero_point.dtype == jnp.int32 else working
        codes = codes.astype(exact) - zero_point.astype(exact)
    return (codes.astype(working) * scale.astype(working)).astype(dtype)


@operator(padding=aware)
def dynamic_quantize(x: TensorLike) -> tuple[Tensor, Array, Array]:
    """Quantise to uint8 over the range that holds all of `x` and zero. Returns codes, scale and zero point.

    The scale is float32, and 1 if `x` is all zeros or empty. NaN does not count towards the range, and gets code 0.

    >>> jaxops.dynamic_quantize(jnp.array([-10.0, 0.0, 500.0]))
    (Array([  0,   5, 255], dtype=uint8), Array(2., dtype=float32), Array(5, dtype=uint8))
    """
    x = as_tensor(x).astype(jnp.float32)
    sizes = true_sizes(x.shape)
    codes, scale, zero_point = _over_its_range(raw(x) if sizes else fill(x, 0), sizes)  # the range holds 0 in any case
    return with_unread_padding(codes, x.shape), scale, zero_point


@operator()
@lowered
def _over_its_range(x: Array, sizes: TrueSizes) -> tuple[Array, Array, Array]:
    low, high = ValueRange()(x, *sizes)
    scale = jnp.where(low == high, 1, exact_divide(high - low, 255))
    zero_point = encode(exact_divide(-low, scale), None, jnp.uint8)
    return encode(exact_divide(x, scale), zero_point, jnp.uint8), scale, zero_point


@operator("alpha", padding=elementwise)
def rescale(
    sums: ArrayLike,
    a_scale: ArrayLike,
    b_scale: ArrayLike,
    y_scale: ArrayLike | None = None,
    y_zero_point: ArrayLike | None = None,
    *,
    alpha: float = 1,
) -> Array:
    """The real numbers `alpha * sums * a_scale * b_scale`, for the sums of `quantized_matmul` or `quantized_conv`.

    Given `y_scale`, it gives their codes, in the type of `y_zero_point` or else uint8. All arrays broadcast together.

    >>> jaxops.rescale(jnp.array([10, 4000]), 0.5, 0.5, 2.0, jnp.int8(3))
    Array([  4, 127], dtype=int8)
    """
    rank = max(jnp.ndim(each) for each in (sums, a_scale, b_scale, y_scale, y_zero_point) if each is not None)

    def real(x: ArrayLike) -> Array:
        x = jnp.asarray(x, jnp.float32)
        return lax.broadcast_to_rank(x, rank) if x.ndim else x

    step = (real(a_scale) if alpha == 1 else alpha * real(a_scale)) * real(b_scale)
    if y_scale is None:
        return (real(sums) * step).astype(jnp.result_type(a_scale, float))
    steps = real(sums) * exact_divide(step, real(y_scale))
    if y_zero_point is None:
        return encode(steps, None, jnp.uint8)
    offset = jnp.asarray(y_zero_point)
    return encode(steps, real(offset), jnp.uint8 if offset.weak_type else offset.dtype)
