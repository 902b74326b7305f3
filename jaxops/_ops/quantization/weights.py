"""Weights quantised in blocks, for use with float activations."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.operation import typed
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, padded, raw, require_static, static_size
from jaxops._core.rules import aware
from jaxops._core.true_sizes import with_unread_padding
from jaxops._ops.quantization.packing import Packing, unpack
from jaxops._primitives.epilogue import finish, with_bias
from jaxops._primitives.products import BlockProduct

_FLOAT4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# fmt: off
_NORMAL_FLOAT4 = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
])
# fmt: on
CODEBOOKS = {"fp4": np.concatenate([_FLOAT4, -_FLOAT4]), "nf4": _NORMAL_FLOAT4}


@operator("bits", "block_size", padding=aware)
def block_matmul(
    x: TensorLike,
    codes: ArrayLike,
    scales: ArrayLike,
    zero_points: ArrayLike | None = None,
    *,
    bits: int = 4,
    block_size: int = 32,
) -> Tensor:
    """`x`, of [..., K], times the [K, N] matrix `(codes - zero_points) * scales`, which is quantised in blocks along K.

    Args:
        codes: uint8 of [N, blocks, block_size * bits / 8], with the first code of a byte in its lowest bits.
        scales: [N, blocks].
        zero_points: floats like `scales`, or uint8 that are packed like the codes. By default, the middle code.
        bits: 2, 4 or 8.

    >>> codes = jnp.full((1, 1, 8), 0xA9, jnp.uint8)  # 1 and 2 above the middle, in turn
    >>> jaxops.block_matmul(jnp.ones((1, 16)), codes, jnp.array([[0.5]]), block_size=16)
    Array([[12.]], dtype=float32)
    """
    x, stored = as_tensor(x), [None if each is None else as_tensor(each) for each in (codes, scales, zero_points, None)]
    if bits not in (2, 4, 8) or block_size < 1 or block_size * bits % 8:
        raise ValueError(f"bits must be 2, 4 or 8, and a block must fill whole bytes, got {bits} and {block_size}")
    if not x.ndim or not jnp.issubdtype(x.dtype, jnp.floating) or jnp.result_type(stored[0]) != np.uint8:
        raise ValueError(f"x must be floats of [..., K], and codes uint8, got {x.dtype}{list(x.shape)}")
    sizes = (static_size(x, -1), static_size(as_tensor(codes), 0))
    options = {"shape": sizes, "bits": bits, "block_size": block_size}
    return matmul_in_blocks(x, stored, form="linear", sizes=sizes, options=options)


def matmul_in_blocks(
    x: Tensor,
    stored: Sequence[Tensor | None],
    bias: Array | None = None,
    *,
    form: Literal["linear", "codebook", "float"],
    sizes: tuple[int, int],
    options: Mapping[str, object],
    may_round: bool = False,
) -> Tensor:
    """`x @ weights + bias`, for a matrix of `sizes` that is quantised in blocks. Empty codes stand for zeros.

    Args:
        stored, options: the arguments of `linear_weights`, `codebook_weights` or `float_weights`, as `form` says.
        may_round: whether `x` may be rounded to 8 bits.
    """
    if not x.ndim or x.shape[-1] != sizes[0]:
        raise ValueError(f"the last axis of the input must have {sizes[0]} elements, got shape {x.shape}")
    for each, axes in ((x, [-1]), *((each, None) for each in stored)):
        require_static(each, axes)
    arrays = [None if each is None else raw(each) for each in stored]
    shape, codes = (*x.shape[:-1], sizes[1]), arrays[0]
    if codes is None or not codes.size:
        return padded(finish(jnp.zeros((*raw(x).shape[:-1], sizes[1])), with_bias(bias), x.dtype), shape)
    forms: dict[str, Callable[..., Array]] = {"linear": linear_weights, "codebook": codebook_weights}
    expand = forms.get(form, float_weights)
    _check_shapes(
        expand,
        tuple(each if each is None else typed(each.shape, each.dtype) for each in arrays),
        tuple(options.items()),
    )
    is_linear = form == "linear" and arrays[3] is None and codes.dtype == np.uint8
    operation = BlockProduct(sizes[1], expand, tuple(options.items()), is_linear, may_round)
    return with_unread_padding(operation(raw(x), bias, *arrays), shape)


@functools.lru_cache(256)  # a model's layers are alike
def _check_shapes(
    expand: Callable[..., Array],
    types: tuple[jax.ShapeDtypeStruct | None, ...],
    options: tuple[tuple[str, object], ...],
) -> None:
    jax.eval_shape(functools.partial(expand, dtype=np.dtype(np.float32), **dict(options)), *types)


def _shaped(x: Array, shape: tuple[int, ...], name: str) -> Array:
    if x.size != math.prod(shape):
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}")
    return x.reshape(shape)


def _block_parameters(
    scales: Array, zero_points: Array | None, shape: tuple[int, int], bits: int
) -> tuple[Array, Array]:
    """Both as float32 of `shape`: [columns, blocks]."""
    scales, packing = _shaped(scales, shape, "the scales").astype(jnp.float32), Packing(2**bits)
    if zero_points is None:
        zero_points = jnp.full_like(scales, 2 ** (bits - 1))
    elif zero_points.dtype == jnp.uint8:
        packed = _shaped(zero_points, (shape[0], packing.words(shape[1], 8)), "the zero points")
        zero_points = unpack(packed, packing, shape[1])
    return scales, _shaped(zero_points, shape, "the zero points").astype(jnp.float32)


@operator("shape", "bits", "block_size", "dtype")
def linear_weights(
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    groups: Array | None,
    *,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    dtype: DTypeLike,
) -> Array:
    """The [K, N] matrix `shape` whose columns are packed one after another, each in whole blocks.

    Zero points are floats, or packed like the codes, and default to the middle code. `groups` gives each row's
    block, where blocks are not consecutive.
    """
    (depth, columns), packing = shape, Packing(2**bits)
    blocks = -(-depth // block_size)
    codes = unpack(_shaped(codes, (columns, blocks, block_size * bits // 8), "the weights"), packing, block_size)
    scales, zero_points = _block_parameters(scales, zero_points, (columns, blocks), bits)
    if groups is not None and groups.shape not in ((depth,), (blocks * block_size,)):
        raise ValueError(f"the group indices must have shape {(depth,)}, got {groups.shape}")

    def by_row(values: Array) -> Array:
        if groups is None:
            return jnp.repeat(values, block_size, axis=1)[:, :depth]
        return jnp.take(values, groups[:depth], axis=1, mode="fill")

    rows = codes.reshape(columns, blocks * block_size)[:, :depth].astype(jnp.float32)
    return ((rows - by_row(zero_points)) * by_row(scales)).astype(dtype).T


@operator("shape", "codebook", "block_size", "transpose", "dtype")
def codebook_weights(
    codes: Array,
    scales: Array,
    *,
    shape: tuple[int, int],
    codebook: str,
    block_size: int,
    transpose: bool,
    dtype: DTypeLike,
) -> Array:
    """The matrix of `shape` that bitsandbytes stores flat: two codes a byte, high bits first, and a scale a block."""
    count = math.prod(shape)
    codes = _shaped(codes, ((count + 1) // 2,), "the weights")
    scales = _shaped(scales, (-(-count // block_size),), "the scales").astype(jnp.float32)
    values = jnp.asarray(CODEBOOKS[codebook], jnp.float32)[jnp.stack([codes >> 4, codes & 15], axis=-1).ravel()]
    matrix = (values[:count] * jnp.repeat(scales, block_size)[:count]).astype(dtype).reshape(shape)
    return matrix.T if transpose else matrix


@operator("shape", "bits", "block_size", "dtype")
def float_weights(
    codes: Array,
    scales: Array,
    factor: Array | None,
    *,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    dtype: DTypeLike,
) -> Array:
    """The [K, N] matrix `shape` whose columns are stored as floats of 8 bits, or of 4 with the low bits first.

    A block of each column has a scale, and `factor` is a further one for all.
    """
    depth, columns = shape
    codes = _shaped(codes, (columns, depth * bits // 8), "the weights")
    if bits == 4:
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
        codes = jnp.asarray(np.concatenate([magnitudes, -magnitudes]))[unpack(codes, Packing(16), depth)]
    scales = lax.bitcast_convert_type(scales, jnp.float8_e4m3fn) if scales.dtype == np.uint8 else scales
    scales = _shaped(scales, (columns, -(-depth // block_size)), "the scales").astype(np.float32)
    scales = scales if factor is None else scales * _shaped(factor, (), "the global scale")
    return (codes.astype(np.float32) * jnp.repeat(scales, block_size, 1)[:, :depth]).astype(dtype).T


def _gather_rule(
    plain: Callable[..., Array], codes: Array, indices: Tensor, *parameters: Array | None, axis: int, **options: int
) -> Tensor:
    axis = normalize_axis(axis, codes.ndim)
    for each in (codes, *parameters):
        require_static(each)
    y = plain(codes, fill(indices, 0), *parameters, axis=axis, **options)
    return padded(y, (*y.shape[:axis], *indices.shape, *y.shape[axis + indices.ndim :]))


@operator("axis", "block_axis", "block_size", "bits", padding=_gather_rule)
def gather_dequantized(
    codes: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    axis: int = 0,
    block_axis: int = 1,
    block_size: int,
    bits: int | None = None,
) -> Array:
    """Slices along `axis` of a table, of which nothing else is dequantised. An index out of range gives zeros.

    With `bits`, codes and zero points are packed along the last axis, and zero points default to the middle code.
    A scale of size 1 on an axis serves all of it. The other axes have one for each slice, or on `block_axis` for each
    `block_size` slices.

    >>> codes = jnp.array([[1, 2], [3, 4]], jnp.int8)
    >>> jaxops.gather_dequantized(codes, jnp.array([1]), jnp.array([[1.0], [0.5]]), block_size=2)
    Array([[1.5, 2. ]], dtype=float32)
    """
    axis, block_axis = normalize_axis(axis, codes.ndim), normalize_axis(block_axis, codes.ndim)
    if block_size < 1 or bits not in (None, 2, 4, 8):
        raise ValueError(f"block_size must be positive, and bits 2, 4, 8 or None, got {block_size} and {bits}")
    per_byte = 8 // bits if bits else 1
    shape = (*codes.shape[:-1], codes.shape[-1] * per_byte)
    blocks = tuple(-(-size // block_size) if at == block_axis else size for at, size in enumerate(shape))
    if scales.ndim != len(shape) or any(size not in (1, full) for size, full in zip(scales.shape, blocks, strict=True)):
        raise ValueError(f"the scales must have shape {blocks}, got {scales.shape}")
    if per_byte > 1 and axis == len(shape) - 1:
        raise ValueError(f"axis {axis} is packed, so it cannot be gathered")
    if zero_points is not None:
        zero_points = _shaped(zero_points, (*blocks[:-1], -(-blocks[-1] // per_byte)), "the zero points")
    if not shape[axis]:
        return jnp.zeros((*shape[:axis], *indices.shape, *shape[axis + 1 :]), scales.dtype)
    flat = jnp.where(indices < 0, indices + shape[axis], indices).ravel()

    def picked(table: Array, places: Array, length: int | None) -> Array:
        rows = jnp.take(table, places, axis, mode="clip")
        return (unpack(rows, Packing(2**bits), length) if bits and length is not None else rows).astype(jnp.float32)

    def for_each_code(table: Array, packed: bool) -> Array:
        places = flat // block_size if axis == block_axis else flat
        values = picked(table, places, blocks[-1] if packed else None)
        if axis == block_axis or values.shape[block_axis] == 1:
            return values
        return lax.slice_in_dim(jnp.repeat(values, block_size, block_axis), 0, shape[block_axis], axis=block_axis)

    middle = 2 ** (bits - 1) if bits else 0
    offsets = middle if zero_points is None else for_each_code(zero_points, per_byte > 1)
    values = (picked(codes, flat, shape[-1] if per_byte > 1 else None) - offsets) * for_each_code(scales, False)
    inside = ((flat >= 0) & (flat < shape[axis])).reshape([flat.size if at == axis else 1 for at in range(len(shape))])
    return jnp.where(inside, values, 0).astype(scales.dtype).reshape(*shape[:axis], *indices.shape, *shape[axis + 1 :])
