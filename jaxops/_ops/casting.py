"""Conversions between element types by ONNX's rules, with the same bits on every device."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.arithmetic import rounded
from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.rules import same_shape

ROUND_MODES = ("up", "down", "nearest")
_E8M0_BIAS, _E8M0_NAN = 127, 255


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def widened(x: ArrayLike, *, floats_only: bool = False) -> Array:
    """`x` in the type to calculate in: float32 for every narrower float, else its own, unless `floats_only`."""
    if floats_only and not is_float(dtype := jnp.result_type(x)):
        raise ValueError(f"expected a floating-point array, got {dtype}")
    x = jnp.asarray(x)
    return x.astype(jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def widened_floats(x: ArrayLike) -> Array:
    """`widened`, for operators that have no meaning on integers."""
    return widened(x, floats_only=True)


def bit_width(dtype: DTypeLike) -> int:
    dtype = np.dtype(dtype)  # type: ignore[arg-type]
    if dtype.kind in "bc":
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo if jnp.issubdtype(dtype, jnp.integer) else ml_dtypes.finfo)(dtype).bits)


@operator("dtype", "saturate", "round_mode", padding=same_shape)
def cast(x: ArrayLike, dtype: DTypeLike, *, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` as `dtype`, with the same bits on every device. Floats round once, to nearest with ties to even.

    Integers wrap. A float is truncated to an integer. Where that does not fit, it wraps for 8 and 16 bits, as in
    ONNX Runtime, is zero for fewer, as in `ml_dtypes`, and saturates for more.

    `saturate` makes values beyond a float8 type's range its largest, not infinity or NaN; float4 has no other
    choice. `round_mode` is "up", "down" or "nearest", and applies to float8_e8m0fnu alone.

    >>> jaxops.cast(jnp.array([0.3, 1000.0]), jnp.float8_e4m3fn)
    Array([0.3125, 448], dtype=float8_e4m3fn)
    """
    x, dtype = jnp.asarray(x), jax.dtypes.canonicalize_dtype(dtype)
    check_choice("round_mode", round_mode, ROUND_MODES)
    if x.dtype == dtype:
        return x
    if x.dtype == bool and is_float(dtype) and dtype.itemsize > 1:
        return rounded(x.astype(dtype))  # or XLA makes a product with it a select, and infinity times zero is zero
    x = widened(x)
    if dtype == jnp.float8_e8m0fnu:
        return _to_power_of_two(_as_float(x), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize < 4:
        return _to_narrow_float(_as_float(x), dtype, saturate)
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        if is_float(x.dtype) and bit_width(dtype) < 8:
            x = jnp.where((x > int(jnp.iinfo(dtype).min) - 1) & (x < int(jnp.iinfo(dtype).max) + 1), x, 0)
        x = x.astype(jnp.int32)  # XLA would saturate a float, where NumPy and ONNX Runtime wrap
    return x.astype(dtype)


@operator("dtype", padding=same_shape)
def bitcast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """The bits of `x` as another type of the same width. Booleans and complex numbers may be on either side.

    >>> jaxops.bitcast(jnp.array([1.0]), jnp.int32)
    Array([1065353216], dtype=int32)
    """
    x, dtype = jnp.asarray(x), jnp.dtype(dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"the bits of {dtype} need JAX's jax_enable_x64 option")
    if bit_width(x.dtype) != bit_width(dtype):
        raise ValueError(f"{x.dtype} has {bit_width(x.dtype)} bits, but {dtype} has {bit_width(dtype)}")
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c":
        return lax.bitcast_convert_type(jnp.stack([x.real, x.imag], -1), dtype)
    if dtype.kind == "c":
        parts = lax.bitcast_convert_type(x, jnp.float32)
        return lax.complex(parts[..., 0], parts[..., 1])
    if dtype.kind == "b":
        return lax.bitcast_convert_type(x, jnp.uint8) != 0
    return lax.bitcast_convert_type(x.astype(jnp.uint8) if x.dtype == bool else x, dtype)


@operator("dtype", padding=same_shape)
def round_to(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`x` in float32, at the nearest value of a narrower float type, also one that XLA cannot hold, such as float6.

    Values beyond the type's range become its largest. NaN becomes zero in a type without NaN. The gradient passes
    straight through the rounding.

    >>> jaxops.round_to(jnp.array([1.4, 1000.0]), jnp.float4_e2m1fn)
    Array([1.5, 6. ], dtype=float32)
    """
    dtype = jnp.dtype(dtype)
    if not is_float(dtype) or dtype.itemsize > 2 or dtype == jnp.float8_e8m0fnu:
        raise ValueError(f"dtype must be a signed float type of at most 16 bits, got {dtype}")
    x, largest = _rounded(_as_float(widened(x)), dtype), float(ml_dtypes.finfo(dtype).max)
    return (_clamped(x, largest) if bit_width(dtype) < 8 else jnp.clip(x, -largest, largest)).astype(jnp.float32)


def _as_float(x: Array) -> Array:
    if is_float(x.dtype):
        return x
    return x.astype(jnp.float32 if x.dtype.itemsize < 4 else jax.dtypes.canonicalize_dtype(jnp.float64))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: np.dtype) -> Array:
    """`x`, still in its own type, at the nearest value that has `dtype`'s precision.

    XLA may drop a conversion that is followed by its inverse, and it rounds float64 twice on the way down.
    """
    wide, narrow = jnp.finfo(x.dtype), ml_dtypes.finfo(dtype)
    if wide.minexp == narrow.minexp:
        return lax.reduce_precision(x, narrow.nexp, narrow.nmant)
    bias = wide.maxexp - 1
    exponent = jnp.clip((_bits(jnp.abs(x)) >> wide.nmant) - bias, narrow.minexp, narrow.maxexp) - narrow.nmant
    step, inverse = (lax.bitcast_convert_type((bias + each) << wide.nmant, x.dtype) for each in (exponent, -exponent))
    return jnp.round(x * inverse) * step


@_rounded.defjvp
def _rounded_jvp(dtype: np.dtype, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _rounded(primals[0], dtype), tangents[0]


def _to_narrow_float(x: Array, dtype: np.dtype, saturate: bool) -> Array:
    x, largest = _rounded(x, dtype), float(ml_dtypes.finfo(dtype).max)
    if bit_width(dtype) < 8:
        return _clamped(x, largest).astype(dtype)
    if saturate and bit_width(dtype) == 8:
        return jnp.clip(x, -largest, largest).astype(dtype)
    return jnp.where(jnp.abs(x) > largest, jnp.copysign(jnp.inf, x), x).astype(dtype)


def _clamped(x: Array, largest: float) -> Array:
    """For types with neither infinity nor NaN. NaN becomes the zero of the other sign, as in `ml_dtypes`."""
    return jnp.where(jnp.isnan(x), jnp.where(jnp.signbit(x), 0.0, -0.0), jnp.clip(x, -largest, largest))


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """To float8_e8m0fnu, by the bits of `x`: its smallest value is a subnormal float32, which arithmetic flushes."""
    wide = jnp.finfo(x.dtype)
    bits = _bits(x) & jnp.iinfo(_bits(x).dtype).max
    one, offset = 1 << wide.nmant, wide.maxexp - 1 - _E8M0_BIAS
    code = ((bits + {"down": 0, "nearest": one // 2, "up": one - 1}[round_mode]) >> wide.nmant) - offset
    smallest, largest = (int(np.array(2.0**power, x.dtype).view(bits.dtype)) for power in (-_E8M0_BIAS, _E8M0_BIAS))
    if x.dtype == jnp.float32 and round_mode == "nearest":
        code = jnp.where(bits < smallest * 3 // 2, 0, code)
    code = jnp.where(bits <= smallest, 0, jnp.minimum(code, _E8M0_NAN - 1))
    invalid = jnp.isnan(x) if saturate else (bits < smallest) | (bits > largest)
    return lax.bitcast_convert_type(jnp.where(invalid, _E8M0_NAN, code).astype(jnp.uint8), jnp.float8_e8m0fnu)
