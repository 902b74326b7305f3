"""Fourier transforms. They work on arrays that hold a complex number as two reals on their last axis.

That is how ONNX stores them, and it serves half precision too, for which JAX has no complex type.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.axes import normalize_axis
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import (
    as_tensor,
    fill,
    on_device,
    padded,
    positions,
    raw,
    refit,
    replace,
    require_static,
    reserve,
)
from jaxops._core.rules import aware
from jaxops._core.size import Dim, Size, maximum, resolved

_MOST_SHIFTS = 16  # frames that overlap more often than this are gathered


class _Default(int):
    """An axis that the caller did not give."""


_BEFORE_THE_PARTS = _Default(-2)


def dft(
    x: TensorLike,
    length: Dim | None = None,
    *,
    axis: int = _BEFORE_THE_PARTS,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The discrete Fourier transform along `axis`, by default the last one that holds samples.

    `x` has a complex type, or else its last axis holds a real value, or a real and an imaginary part. The result has
    the same form. Unlike `jnp.fft`, it takes a signal whose length is known only at run time.

    Args:
        length: of the signal, which is cut or extended with zeros. By default it is the axis's size, or
            `2 * (size - 1)` for a one-sided inverse.
        onesided: forwards, give only the first `length // 2 + 1` bins. Inversely, take those and give a real signal.

    >>> jaxops.dft(jnp.ones((4, 1)), onesided=True)[:, 0]
    Array([4., 0., 0.], dtype=float32)
    >>> jaxops.dft(jnp.array([1j, 2]))
    Array([ 2.+1.j, -2.+1.j], dtype=complex64)
    """
    if isinstance(axis, _Default):
        axis = -1 if jnp.iscomplexobj(raw(x)) else -2
    return _dft(x, length, axis=axis, inverse=inverse, onesided=onesided)


@operator("length", "axis", "inverse", "onesided", padding=aware)
def _dft(x: TensorLike, length: Dim | None, *, axis: int, inverse: bool, onesided: bool) -> Tensor:
    x = as_tensor(x)
    if is_complex := jnp.issubdtype(x.dtype, jnp.complexfloating):
        axis = normalize_axis(axis, x.ndim)
        x = padded(parted(raw(x), raw(x).real.dtype), (*x.shape, 2))
    require_static(x, range(x.ndim)[-1:])
    axis = signal_axis(x.shape, axis)
    size, data = resolved(x.shape[axis]), fill(x, 0, [axis])
    length = resolved((2 * (size - 1) if inverse and onesided else size) if length is None else length)
    if length < 1:
        raise ValueError(f"the length of a transform must be positive, got {length}")
    count, capacity = (size, data.shape[axis]) if length is size else reserve(length)
    if isinstance(count, Size):
        data = _open_dft(refit(data, replace(data.shape, axis, capacity)), on_device(count), axis, inverse, onesided)
    else:
        data = _static_dft(data, length=count, axis=axis, inverse=inverse, onesided=onesided)
    shape = replace(x.shape, axis, count // 2 + 1 if onesided and not inverse else count)[:-1]
    return padded(joined(data), shape) if is_complex else padded(data, (*shape, data.shape[-1]))


def _open_dft(x: Array, length: Array, axis: int, inverse: bool, onesided: bool) -> Array:
    signal, dtype = joined(x), jnp.result_type(x, float)
    signal = signal.astype(jnp.promote_types(signal.dtype, np.complex64))
    place = positions(x.shape[axis], axis, signal.ndim)
    if not (inverse and onesided):
        result = _chirp_dft(jnp.where(place < length, signal, 0), length, axis, inverse=inverse)
        kept = x.shape[axis] // 2 + 1 if onesided else None
        return parted(lax.slice_in_dim(result, 0, kept, axis=axis), dtype)
    # A bin that has a mirror image counts for both.
    signal = jnp.where(2 * place > length, 0, jnp.where((place == 0) | (2 * place == length), signal, 2 * signal))
    return _chirp_dft(signal, length, axis, inverse=True).real[..., None].astype(dtype)


@operator("length", "axis", "inverse", "onesided")
def _static_dft(x: Array, *, length: int, axis: int, inverse: bool, onesided: bool) -> Array:
    dtype = jnp.result_type(x, float)
    signal = joined(x)
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, axis)[..., None].astype(dtype)
    if x.shape[-1] == 1 and not inverse:  # half the work, and the symmetry of a real signal's spectrum is exact
        half = jnp.fft.rfft(signal, length, axis)
        mirrored = jnp.flip(lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis), axis).conj()
        return parted(half if onesided else jnp.concatenate([half, mirrored], axis), dtype)
    spectrum = (jnp.fft.ifft if inverse else jnp.fft.fft)(signal, length, axis)
    return parted(lax.slice_in_dim(spectrum, 0, length // 2 + 1, axis=axis) if onesided else spectrum, dtype)


def _by_frames(
    transform: Callable[..., Array], signal: TensorLike, window: TensorLike, *, step: int, onesided: bool
) -> Tensor:
    """The padding rule of `stft`. A frame that reads padding is padding itself."""
    signal = as_tensor(signal)
    require_static(signal, [-1])
    require_static(window)
    spectra = transform(raw(signal), window, step=step, onesided=onesided)
    return padded(spectra, (*_frames(signal, as_tensor(window).shape[0], step), *spectra.shape[-2:]))


@operator("step", "onesided", padding=_by_frames)
def stft(signal: ArrayLike, window: ArrayLike, *, step: int, onesided: bool = True) -> Array:
    """The `dft` of each stretch of `signal` that is as long as `window`, weighted by it, every `step` samples.

    `signal` is [..., samples, 1 or 2], and is not padded. The result is [..., frames, bins, 2].

    >>> jaxops.stft(jnp.ones((16, 1)), jnp.hanning(8), step=4).shape
    (3, 5, 2)
    """
    signal, window = jnp.asarray(signal), jnp.asarray(window)
    axis, dtype = signal_axis(signal.shape, -2), jnp.result_type(signal, float)
    if window.ndim != 1 or not window.size:
        raise ValueError(f"the window must have one dimension and not be empty, got shape {window.shape}")
    if step < 1:
        raise ValueError(f"the step must be positive, got {step}")
    frames = framed(signal.astype(jnp.promote_types(dtype, np.float32)), axis, window.size, step)
    weights = lax.broadcast_in_dim(window.astype(frames.dtype), frames.shape, [axis + 1])
    return _static_dft(frames * weights, length=window.size, axis=axis + 1, inverse=False, onesided=onesided).astype(
        dtype
    )


@operator("length", "step", padding=aware)
def frame(signal: TensorLike, length: int, *, step: int) -> Tensor:
    """The stretches of `length` samples that start every `step` samples, as `stft` cuts them.

    `signal` is [..., samples, channels]. The result is [..., frames, length, channels].

    >>> jaxops.frame(jnp.arange(5)[:, None], 3, step=2)[..., 0]
    Array([[0, 1, 2],
           [2, 3, 4]], dtype=int32)
    """
    if (x := as_tensor(signal)).ndim < 2 or min(length, step) < 1:
        raise ValueError(f"a signal needs 2 axes and a positive length and step, got {x.shape}, {length} and {step}")
    return padded(framed(raw(x), x.ndim - 2, length, step), (*_frames(x, length, step), length, x.shape[-1]))


def _frames(signal: Tensor, length: Dim, step: int) -> tuple[Dim, ...]:
    return *signal.shape[:-2], maximum((signal.shape[-2] - length) // step + 1, 0)


def signal_axis(shape: tuple[Dim, ...], axis: int) -> int:
    """`axis` counted from the front, once it is known to suit a transform."""
    if len(shape) < 2 or shape[-1] not in (1, 2):
        raise ValueError(f"a signal must have shape [..., samples, 1 or 2], got {shape}")
    if (axis := normalize_axis(axis, len(shape))) == len(shape) - 1:
        raise ValueError("the last axis holds the real and imaginary parts, so it cannot be transformed")
    return axis


def joined(x: Array) -> Array:
    """Real or complex numbers in place of the last axis."""
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def parted(x: Array, dtype: np.dtype) -> Array:
    return jnp.stack([x.real, x.imag], -1).astype(dtype)


def framed(signal: Array, axis: int, length: int, step: int) -> Array:
    count, shifts = max((signal.shape[axis] - length) // step + 1, 0), -(-length // step)
    before, after = signal.shape[:axis], signal.shape[axis + 1 :]
    if not count:
        return jnp.zeros((*before, 0, length, *after), signal.dtype)
    if shifts > _MOST_SHIFTS:
        return jnp.take(signal, step * jnp.arange(count)[:, None] + jnp.arange(length)[None], axis, mode="clip")
    rows, edges = count + shifts - 1, [(0, 0, 0)] * signal.ndim
    edges[axis] = (0, rows * step - signal.shape[axis], 0)
    steps = lax.pad(signal, jnp.zeros((), signal.dtype), edges).reshape(*before, rows, step, *after)
    return jnp.concatenate([steps[..., at : at + count, :, :] for at in range(shifts)], axis + 1)[..., :length, :]


def _chirp_dft(x: Array, length: Array, axis: int, *, inverse: bool) -> Array:
    """The transform of the first `length` elements of the complex `x`, for a traced length. The rest must be zero.

    Bluestein's identity, `2nk = n^2 + k^2 - (k - n)^2`, makes it a convolution, whose size need not be the length.
    """
    x = jnp.moveaxis(x, axis, -1)
    capacity, real, length = x.shape[-1], x.real.dtype, jnp.maximum(length, 1)
    # n^2 modulo 2 * length, as a running sum of odd numbers, because the square itself overflows 32 bits.
    odd = jnp.maximum(2 * jnp.arange(capacity, dtype=length.dtype) - 1, 0) % (2 * length)
    turns = lax.associative_scan(lambda a, b: (a + b) % (2 * length), odd).astype(real) / length.astype(real)
    chirp = lax.complex(jnp.cos(np.pi * turns), jnp.sin(np.pi * turns) * (1 if inverse else -1))
    size = 1 << (2 * capacity - 1).bit_length()
    taps = jnp.concatenate([chirp, jnp.zeros(size - 2 * capacity + 1, x.dtype), chirp[:0:-1]]).conj()
    chirp, response = (lax.broadcast_to_rank(each, x.ndim) for each in (chirp, jnp.fft.fft(taps)))
    result = jnp.fft.ifft(jnp.fft.fft(x * chirp, size) * response)[..., :capacity] * chirp
    return jnp.moveaxis(result / length.astype(x.dtype) if inverse else result, -1, axis)
