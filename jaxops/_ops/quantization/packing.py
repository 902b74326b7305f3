"""Small unsigned codes stored in words, least significant bit first."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, padded, raw, replace, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim, equal, resolved
from jaxops._core.windows import Length


@dataclasses.dataclass(frozen=True)
class Packing:
    """Each `group_size` codes are the digits of one number in base `radix`, stored in as few bits as hold it."""

    radix: int
    group_size: int = 1

    def __post_init__(self) -> None:
        if not (2 <= self.radix <= 256 and 1 <= self.group_size < 63 and self.radix**self.group_size < 2**63):
            raise ValueError(
                "radix must be from 2 to 256, and radix ** group_size from 2 to 2 ** 63 - 1, "
                f"got {self.radix} and {self.group_size}"
            )

    @property
    def width(self) -> int:
        """The bits that a group takes."""
        return (self.radix**self.group_size - 1).bit_length()

    def words(self, count: Length, word_bits: int) -> Length:
        """The words that `count` codes take."""
        return ((count + self.group_size - 1) // self.group_size * self.width + word_bits - 1) // word_bits

    def capacity(self, words: int, word_bits: int) -> int:
        """The most codes that `words` hold."""
        return words * word_bits // self.width * self.group_size

    def group_dtype(self) -> np.dtype:
        dtype = np.dtype(np.uint32 if self.width <= 32 else np.uint64)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(f"a group takes {self.width} bits; turn on JAX's jax_enable_x64 option")
        return dtype


@operator("bits", "radix", "group_size", "dtype", "axis", padding=aware)
def pack_codes(
    codes: TensorLike,
    *,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    dtype: DTypeLike = jnp.uint8,
    axis: int = -1,
) -> Tensor:
    """Store uint8 `codes` of `bits` each in words of uint8 or uint32, along `axis`. The first takes the lowest bits.

    In place of `bits`, give `radix` and `group_size`: that many codes are then the digits of one stored number.
    Five ternary codes so take one byte.

    >>> jaxops.pack_codes(jnp.array([1, 2, 3], jnp.uint8), bits=4)
    Array([33,  3], dtype=uint8)
    """
    codes, form = as_tensor(codes), _packing(bits, radix, group_size)
    if codes.dtype != np.uint8 or jnp.dtype(dtype) not in (np.uint8, np.uint32):
        raise ValueError(f"it packs uint8 into uint8 or uint32, got {codes.dtype} and {jnp.dtype(dtype)}")
    return pack(codes, form, dtype=dtype, axis=normalize_axis(axis, codes.ndim))


@operator("count", "bits", "radix", "group_size", "axis", padding=aware)
def unpack_codes(
    words: TensorLike,
    count: Dim,
    *,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    axis: int = -1,
) -> Tensor:
    """The `count` codes from which `pack_codes` made `words` with the same options, as uint8.

    >>> jaxops.unpack_codes(jnp.array([33, 3], jnp.uint8), 3, bits=4)
    Array([1, 2, 3], dtype=uint8)
    """
    words, form, count = as_tensor(words), _packing(bits, radix, group_size), resolved(count)
    if words.dtype not in (np.uint8, np.uint32):
        raise ValueError(f"words must be uint8 or uint32, got {words.dtype}")
    axis = normalize_axis(axis, words.ndim)
    if not equal(needed := form.words(count, 8 * words.dtype.itemsize), words.shape[axis]):
        raise ValueError(f"{count} codes take {needed} words, but axis {axis} has {words.shape[axis]}")
    return unpack(words, form, count, axis=axis)


def _packing(bits: int | None, radix: int | None, group_size: int | None) -> Packing:
    if bits is None and radix is not None and group_size is not None:
        return Packing(radix, group_size)
    if bits is None or radix is not None or group_size is not None:
        raise ValueError("it needs either bits, or both radix and group_size")
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be from 1 to 8, got {bits}")
    return Packing(2**bits)


def _places(radix: int, count: int, like: Array) -> np.ndarray:
    return np.array([radix**at for at in range(count)], like.dtype).reshape((1,) * like.ndim + (count,))


def _digits(numbers: Array, radix: int, count: int) -> Array:
    """Each number along the last axis replaced by its first `count` digits."""
    if count == 1:
        return numbers
    if radix & (radix - 1):
        digits = numbers[..., None] // _places(radix, count, numbers) % radix
    else:
        shifts = np.log2(_places(radix, count, numbers).astype(float)).astype(numbers.dtype)
        digits = (numbers[..., None] >> shifts) & (radix - 1)
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _numbers(digits: Array, radix: int, count: int, dtype: DTypeLike) -> Array:
    """The inverse of `_digits`. Zeros complete the last number."""
    digits = digits.astype(dtype)
    length = -(-digits.shape[-1] // count)
    extended = jnp.pad(digits, [(0, 0)] * (digits.ndim - 1) + [(0, length * count - digits.shape[-1])])
    return (extended.reshape(*digits.shape[:-1], length, count) * _places(radix, count, digits)).sum(-1, dtype=dtype)


def _common_bits(packing: Packing, word_bits: int) -> int:
    """The longest run of bits that never straddles a group or a word."""
    return int(np.gcd.reduce([packing.width, word_bits, 8]))


def _pack_rule(plain: Callable[..., Array], codes: Tensor, packing: Packing, *, dtype: DTypeLike, axis: int) -> Tensor:
    words = plain(fill(codes, 0, [axis]), packing, dtype=dtype, axis=axis)
    return padded(words, replace(codes.shape, axis, packing.words(codes.shape[axis], jnp.iinfo(dtype).bits)))


@operator("packing", "dtype", "axis", padding=_pack_rule)
def pack(codes: Array, packing: Packing, *, dtype: DTypeLike = jnp.uint8, axis: int = -1) -> Array:
    """Each row of `codes` along `axis` in words of the unsigned type `dtype`."""
    axis, word_bits = normalize_axis(axis, codes.ndim), jnp.iinfo(dtype).bits
    run = _common_bits(packing, word_bits)
    groups = _numbers(jnp.moveaxis(codes, axis, -1), packing.radix, packing.group_size, packing.group_dtype())
    return jnp.moveaxis(
        _numbers(_digits(groups, 2**run, packing.width // run), 2**run, word_bits // run, dtype), -1, axis
    )


def _unpack_rule(plain: Callable[..., Array], words: Tensor, packing: Packing, count: Dim, *, axis: int) -> Tensor:
    count, capacity = reserve(count, packing.capacity(raw(words).shape[axis], jnp.iinfo(words.dtype).bits))
    return padded(plain(raw(words), packing, capacity, axis=axis), replace(words.shape, axis, count))


@operator("packing", "count", "axis", padding=_unpack_rule)
def unpack(words: Array, packing: Packing, count: int, *, axis: int = -1) -> Array:
    """The first `count` codes of each row along `axis`, as uint8."""
    axis, word_bits = normalize_axis(axis, words.ndim), jnp.iinfo(words.dtype).bits
    run = _common_bits(packing, word_bits)
    groups = _digits(jnp.moveaxis(words, axis, -1), 2**run, word_bits // run)
    if run != packing.width:
        groups = _numbers(groups, 2**run, packing.width // run, packing.group_dtype())
    codes = _digits(groups, packing.radix, packing.group_size)
    return jnp.moveaxis(codes[..., :count].astype(jnp.uint8), -1, axis)
