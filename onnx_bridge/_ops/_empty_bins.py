"""What an STFT gives where the true value is zero.

Exported vocoders take a phase as `atan(imaginary / real)`, and choose between pi and -pi by the imaginary part's sign.
Where a part is zero, as in the first bin or in a stretch of constant signal, they therefore depend on ONNX Runtime's
error. That is not random: nearly all of it comes from rounding the angles of its twiddle factors to float32, which
makes it a fixed linear map. Parts that are lost in rounding here get that map's values, far below one rounding.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.extend import padded, raw
from onnx_bridge._graph.inputs import Tensor

_LONGEST_FRAME = 64  # the map is a matrix; longer frames, which are read for their magnitudes, only avoid 0 / 0
_ROUNDINGS = 4  # of a frame's peak, below which a part is noise
_FAINT = 2.0**-12


def stft_without_zeros(signal: Tensor, window: Array, *, step: int, onesided: bool) -> Tensor:
    """`stft`, with its empty bins filled. Its gradient is unchanged."""
    spectra = jaxops.stft(signal, window, step=step, onesided=onesided)
    return padded(_filled(raw(spectra), raw(signal), window, step), spectra.shape)


def _filled(spectra: Array, signal: Array, window: Array, step: int) -> Array:
    values = lax.stop_gradient(spectra)
    rounding = jnp.abs(values).max((-2, -1), keepdims=True) * jnp.finfo(values.dtype).eps
    filled = values
    if signal.dtype == np.float32 and signal.shape[-1] == 1 and window.size <= _LONGEST_FRAME:
        frames = raw(jaxops.frame(signal, window.size, step=step))[..., 0]
        frames = lax.stop_gradient(frames * lax.broadcast_to_rank(window, frames.ndim))
        rounded = jnp.tensordot(frames, _rounded_dft(window.size)[:, : values.shape[-2]], 1, precision="highest")
        filled = jnp.where(jnp.abs(values) < _ROUNDINGS * rounding, rounded * _FAINT, values)
    floor = rounding * lax.broadcast_to_rank(jnp.asarray([_FAINT, 0], values.dtype), values.ndim)
    filled = jnp.where((filled == 0).all(-1, keepdims=True), floor, filled)
    return jnp.where(filled == values, spectra, filled + (spectra - values))


@functools.cache
def _rounded_dft(length: int) -> np.ndarray:
    """[samples, bins, 2]: the radix-2 transform, or Bluestein's for other lengths, with angles in float32."""
    if length.bit_count() == 1:
        matrix = _radix_two(length)
    else:
        size, place = 1 << (2 * length - 2).bit_length(), np.arange(length, dtype=np.float32)
        transform, chirp = _radix_two(size), _turn(-np.float32(np.pi) * place * place / np.float32(length))
        taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
        backwards = transform[:, -np.arange(length)] / size
        matrix = (chirp[:, None] * transform[:length] * (taps @ transform)) @ backwards * chirp
    return np.stack([matrix.real, matrix.imag], -1).astype(np.float32)


def _radix_two(size: int) -> np.ndarray:
    if size == 1:
        return np.ones((1, 1), complex)
    half = np.tile(_radix_two(size // 2), 2)
    twiddles = _turn(np.arange(size, dtype=np.float32) * np.float32(-2 * np.pi / size))
    return np.stack([half, half * twiddles], 1).reshape(size, size)


def _turn(angles: np.ndarray) -> np.ndarray:
    return np.exp(1j * angles.astype(np.float64)).astype(np.complex64).astype(complex)
