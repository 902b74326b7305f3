"""The 32-bit MurmurHash3, of numbers on the device and of byte strings on the host."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxops._core.jit import operator
from jaxops._core.padded import Padded, Tensor, TensorLike
from jaxops._core.rules import same_shape

Words = TypeVar("Words", Array, NDArray[np.uint32])


def murmur_hash(x: TensorLike | Sequence[str | bytes], seed: int = 0) -> Tensor | NDArray[np.uint32]:
    """The 32-bit MurmurHash3 of each element, as uint32. It is the hash of scikit-learn's `FeatureHasher`.

    Numbers of 32 or 64 bits are hashed on the device. Strings are hashed as UTF-8 on the host, and give a NumPy array.

    >>> jaxops.murmur_hash(["hello"])
    array([613153351], dtype=uint32)
    """
    if isinstance(x, (Array, Padded)):
        return _hash_numbers(x, seed=seed)
    if (values := np.asarray(x)).dtype.kind in "OSU":
        keys = [each.encode() if isinstance(each, str) else each for each in np.asarray(x, object).flat]
        return _hash_bytes(keys, seed).reshape(values.shape)
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise ValueError(f"hashing {values.dtype} needs JAX's jax_enable_x64 option, without which its width is lost")
    return _hash_numbers(values, seed=seed)


@operator("seed", padding=same_shape)
def _hash_numbers(x: Array, *, seed: int) -> Array:
    """The hash of each element's little-endian bytes, as uint32."""
    if x.dtype.kind not in "iuf" or x.dtype.itemsize not in (4, 8):
        raise ValueError(f"it hashes strings, and numbers of 32 or 64 bits, got {x.dtype}")
    words = lax.bitcast_convert_type(x, np.uint32).reshape(*x.shape, x.dtype.itemsize // 4)
    state = lax.full(x.shape, np.uint32(seed % 2**32))
    for at in range(words.shape[-1]):
        state = _absorbed(state, words[..., at])
    return _finished(state ^ np.uint32(x.dtype.itemsize))


def _hash_bytes(keys: Sequence[bytes], seed: int) -> NDArray[np.uint32]:
    """The hash of each key. All advance together, a word at a time."""
    lengths = np.array([len(key) for key in keys], np.int64)
    word_counts = lengths // 4
    # After its whole words, each key has one more for the rest, filled up with zeros.
    words = np.frombuffer(b"".join(key + bytes(4 - len(key) % 4) for key in keys), "<u4")
    starts = np.cumsum(word_counts + 1) - (word_counts + 1)
    state, going = np.full(len(keys), seed % 2**32, np.uint32), np.arange(len(keys))
    for at in range(word_counts.max(initial=0)):
        going = going[word_counts[going] > at]
        state[going] = _absorbed(state[going], words[starts[going] + at])
    return _finished(state ^ _scrambled(words[starts + word_counts]) ^ lengths.astype(np.uint32))


def _rotated(x: Words, bits: int) -> Words:
    return (x << np.uint32(bits)) | (x >> np.uint32(32 - bits))


def _scrambled(word: Words) -> Words:
    return _rotated(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _absorbed(state: Words, word: Words) -> Words:
    return _rotated(state ^ _scrambled(word), 13) * np.uint32(5) + np.uint32(0xE6546B64)


def _finished(state: Words) -> Words:
    state = (state ^ (state >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return state ^ (state >> np.uint32(16))
