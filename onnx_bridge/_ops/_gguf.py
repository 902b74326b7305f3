"""Decoding GGUF's block formats, all blocks at once.

A decoder takes the blocks' bytes as an int32 matrix, one block a row, and gives one row of float32 for each.
`gguf_codebooks.npz` holds the lattice points of the IQ formats, as ONNX's DequantizePacked defines them. They
originate in GGML (MIT licence, copyright 2023-2026 the ggml authors).
"""

import functools
import math
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.extend import operator

Decoder = Callable[[Array], Array]


class Format(NamedTuple):
    elements: int
    block_bytes: int
    decode: Decoder


FORMATS: dict[str, Format] = {}

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
# Twice the float4 values, against half the scales: so the largest MXFP4 scale stays finite.
_TWICE_FLOAT4 = np.array([sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)], np.float32)


def _format(elements: int, block_bytes: int) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        FORMATS[decode.__name__.lstrip("_")] = Format(elements, block_bytes, decode)
        return decode

    return register


@operator("name", "shape")
def decode_gguf(payload: Array, name: str, shape: tuple[int, ...]) -> Array:
    """The float32 tensor of `shape` that the bytes of `payload` hold in the format `name`, such as "q4_0"."""
    elements, block_bytes, decode = FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ValueError(f"the shape must have no negative size, and end in a multiple of {elements}, got {shape}")
    blocks = math.prod(shape) // elements
    if (payload.dtype, payload.shape) != (jnp.uint8, (blocks * block_bytes,)):
        raise ValueError(
            f"a {name} tensor of shape {shape} is a vector of {blocks * block_bytes} bytes, "
            f"got {payload.dtype} of shape {payload.shape}"
        )
    if not blocks:
        return jnp.zeros(shape, jnp.float32)
    return decode(payload.reshape(blocks, block_bytes).astype(jnp.int32)).reshape(shape)


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _words(data: Array, size: int) -> Array:
    """Little-endian integers of `size` bytes."""
    return functools.reduce(jnp.bitwise_or, (data[:, at::size] << 8 * at for at in range(size)))


def _as_half(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _half(blocks: Array, at: int) -> Array:
    return _as_half(_words(blocks[:, at : at + 2], 2))


def _signed(data: Array) -> Array:
    return (data ^ 128) - 128


def _fields(data: Array, bits: int, *, run: int = 1, count: int | None = None) -> Array:
    """Fields of `bits` bits: the lowest of each of `run` elements, then their next, and so on to the next run.

    Each element has `count` fields, by default as many as fill a byte.
    """
    shifts = bits * np.arange(count or 8 // bits, dtype=np.int32).reshape(1, 1, -1, 1)
    return _flat(data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)


def _stretched(values: Array, like: Array) -> Array:
    """One value for each sub-block as one for each of its elements."""
    return jnp.repeat(values, like.shape[1] // values.shape[1], axis=1)


def _times(scales: Array, codes: Array) -> Array:
    return _stretched(scales, codes) * codes.astype(jnp.float32)


def _product(block_scale: Array, sub_scales: Array, codes: Array) -> Array:
    return _times(_times(block_scale, sub_scales), codes)


def _lookup(table: np.ndarray, indices: Array) -> Array:
    return _flat(jnp.asarray(table, jnp.float32)[indices])


@functools.cache
def _codebook(name: str) -> np.ndarray:
    with resources.files(__package__).joinpath("gguf_codebooks.npz").open("rb") as file, np.load(file) as tables:
        return tables[name]


@_format(128, 18)
def _q1_0(b: Array) -> Array:
    return _times(_half(b, 0), 2 * _fields(b[:, 2:], 1) - 1)


@_format(64, 18)
def _q2_0(b: Array) -> Array:
    return _times(_half(b, 0), _fields(b[:, 2:], 2) - 1)


@_format(32, 18)
def _q4_0(b: Array) -> Array:
    return _times(_half(b, 0), _fields(b[:, 2:], 4, run=16) - 8)


@_format(32, 20)
def _q4_1(b: Array) -> Array:
    return _times(_half(b, 0), _fields(b[:, 4:], 4, run=16)) + _half(b, 2)


def _five_bits(data: Array) -> Array:
    return _fields(data[:, :4], 1) << 4 | _fields(data[:, 4:], 4, run=16)


@_format(32, 22)
def _q5_0(b: Array) -> Array:
    return _times(_half(b, 0), _five_bits(b[:, 2:]) - 16)


@_format(32, 24)
def _q5_1(b: Array) -> Array:
    return _times(_half(b, 0), _five_bits(b[:, 4:])) + _half(b, 2)


@_format(32, 34)
def _q8_0(b: Array) -> Array:
    return _times(_half(b, 0), _signed(b[:, 2:]))


@_format(32, 36)
def _q8_1(b: Array) -> Array:
    return _times(_half(b, 0), _signed(b[:, 4:]))


def _with_minimums(header: Array, scales: Array, minimums: Array, codes: Array) -> Array:
    return _product(_half(header, 0), scales, codes) - _stretched(_times(_half(header, 2), minimums), codes)


@_format(256, 84)
def _q2_k(b: Array) -> Array:
    return _with_minimums(b[:, 80:], b[:, :16] & 15, b[:, :16] >> 4, _fields(b[:, 16:80], 2, run=32))


@_format(256, 110)
def _q3_k(b: Array) -> Array:
    scales = _fields(b[:, 104:108], 2, run=4) << 4 | _fields(b[:, 96:104], 4, run=8)
    codes = _fields(b[:, :32], 1, run=32) << 2 | _fields(b[:, 32:96], 2, run=32)
    return _product(_half(b, 108), scales - 32, codes - 4)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Four of the eight scales lie whole in a byte. The others have their top bits above those, as do minimums."""

    def gathered(high: Array, low: Array) -> Array:
        return jnp.concatenate([high & 63, high >> 6 << 4 | low], axis=1)

    return _with_minimums(b, gathered(b[:, 4:8], b[:, 12:16] & 15), gathered(b[:, 8:12], b[:, 12:16] >> 4), codes)


@_format(256, 144)
def _q4_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 16:], 4, run=32))


@_format(256, 176)
def _q5_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 16:48], 1, run=32) << 4 | _fields(b[:, 48:], 4, run=32))


@_format(256, 210)
def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, 128:192], 2, run=32) << 4 | _fields(b[:, :128], 4, run=64)
    return _product(_half(b, 208), _signed(b[:, 192:208]), codes - 32)


@_format(256, 292)
def _q8_k(b: Array) -> Array:
    return _times(lax.bitcast_convert_type(_words(b[:, :4], 4), jnp.float32), _signed(b[:, 4:260]))


@_format(32, 18)
def _iq4_nl(b: Array) -> Array:
    return _times(_half(b, 0), _lookup(_NONLINEAR, _fields(b[:, 2:], 4, run=16)))


@_format(256, 136)
def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 2:4], 2) << 4 | _fields(b[:, 4:8], 4)
    return _product(_half(b, 0), scales - 32, _lookup(_NONLINEAR, _fields(b[:, 8:], 4, run=16)))


def _signed_points(block_scale: Array, scales: Array, codebook: str, indices: Array, signs: Array) -> Array:
    """Lattice points under odd sub-block scales. A set bit of the bytes `signs` negates its element."""
    return _product(block_scale, 2 * scales + 1, _lookup(_codebook(codebook), indices) * _sign(_fields(signs, 1)))


def _sign(negative: Array) -> Array:
    return (1 - 2 * negative).astype(jnp.float32)


def _with_parity(signs: Array) -> Array:
    """Seven signs and the eighth, which makes the negative ones even in number."""
    return (lax.population_count(signs) & 1) << 7 | signs


def _xxs(block_scale: Array, codebook: str, indices: Array, words: Array) -> Array:
    return _signed_points(block_scale, words >> 28 & 15, codebook, indices, _with_parity(_fields(words, 7, count=4)))


@_format(256, 66)
def _iq2_xxs(b: Array) -> Array:
    words = _words(b[:, 2:], 4)
    return _xxs(_half(b, 0) / 8, "iq2_xxs", _fields(words[:, ::2], 8, count=4), words[:, 1::2])


@_format(256, 98)
def _iq3_xxs(b: Array) -> Array:
    return _xxs(_half(b, 0) / 4, "iq3_xxs", b[:, 2:66], _words(b[:, 66:], 4))


@_format(256, 74)
def _iq2_xs(b: Array) -> Array:
    words = _words(b[:, 2:66], 2)
    return _signed_points(_half(b, 0) / 8, _fields(b[:, 66:], 4), "iq2_xs", words & 511, _with_parity(words >> 9))


@_format(256, 82)
def _iq2_s(b: Array) -> Array:
    indices = _fields(b[:, 66:74], 2) << 8 | b[:, 2:34]
    return _signed_points(_half(b, 0) / 8, _fields(b[:, 74:], 4), "iq2_s", indices, b[:, 34:66])


@_format(256, 110)
def _iq3_s(b: Array) -> Array:
    indices = _fields(b[:, 66:74], 1) << 8 | b[:, 2:66]
    return _signed_points(_half(b, 0), _fields(b[:, 106:], 4), "iq3_s", indices, b[:, 74:106])


def _nudged_points(block_scale: Array, scales: Array, indices: Array, downward: Array) -> Array:
    points = _lookup(_codebook("iq1_s"), indices)
    return _product(block_scale, 2 * scales + 1, points + _stretched(_sign(downward) / 8, points))


@_format(256, 50)
def _iq1_s(b: Array) -> Array:
    words = _words(b[:, 34:], 2)
    return _nudged_points(_half(b, 0), words >> 12 & 7, _fields(words, 3, count=4) << 8 | b[:, 2:34], words >> 15)


@_format(256, 56)
def _iq1_m(b: Array) -> Array:
    words, high = _words(b[:, 48:], 2), _fields(b[:, 32:48], 4)
    block_scale = _as_half(sum((words[:, at : at + 1] >> 12 << 4 * at for at in range(1, 4)), words[:, :1] >> 12))
    return _nudged_points(block_scale, _fields(words, 3, count=4), (high & 7) << 8 | b[:, :32], high >> 3)


@_format(256, 54)
def _tq1_0(b: Array) -> Array:
    def digits(fractions: Array, count: int) -> Array:
        """The first ternary digits of bytes, read as fractions of 256."""
        return _flat((fractions[:, None] * 3 ** np.arange(count, dtype=np.int32)[None, :, None] & 255) * 3 >> 8)

    codes = jnp.concatenate([digits(b[:, :32], 5), digits(b[:, 32:48], 5), digits(b[:, 48:52], 4)], axis=1)
    return _times(_half(b, 52), codes - 1)


@_format(256, 66)
def _tq2_0(b: Array) -> Array:
    return _times(_half(b, 64), _fields(b[:, :64], 2, run=32) - 1)


@_format(32, 17)
def _mxfp4(b: Array) -> Array:
    scale = _lookup(2.0 ** np.arange(-128, 128), b[:, :1])
    return _times(scale, _lookup(_TWICE_FLOAT4, _fields(b[:, 1:], 4, run=16)))


@_format(64, 36)
def _nvfp4(b: Array) -> Array:
    # Scales are float8 without its sign or its NaN: byte 127 gives 0, and byte 255 the next value after 448.
    finite = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    scales = _lookup(np.concatenate([finite, [0], finite, [480]]) / 2, b[:, :4])
    return _times(scales, _lookup(_TWICE_FLOAT4, _fields(b[:, 4:], 4, run=8)))
