"""The tables that spectrograms are made with: windows, and mel filters."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, mapped, on_device, padded, raw, reserve
from jaxops._core.rules import aware
from jaxops._core.size import Dim


def _widest() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@operator("size", "coefficients", "periodic", "dtype", padding=aware)
def cosine_window(
    size: Dim, coefficients: Sequence[float] = (0.5, -0.5), *, periodic: bool = True, dtype: DTypeLike = np.float32
) -> Tensor:
    """A window of `size` samples: the sum of `coefficients[k] * cos(k * angle)`, where the angle goes once round.

    The default is Hann's. Hamming's has `(0.54, -0.46)`, and Blackman's `(0.42, -0.5, 0.08)`. A `periodic` window,
    which suits `stft`, ends one step short of the full turn. Otherwise it is symmetric, as NumPy's are.

    >>> jaxops.cosine_window(4).round(3)
    Array([0. , 0.5, 1. , 0.5], dtype=float32)
    """
    length, capacity = reserve(size)
    period = on_device(length if periodic else length - 1, _widest())
    angle = exact_divide(jnp.arange(capacity, dtype=_widest()), period) * math.tau
    window = sum(coefficient * jnp.cos(at * angle) for at, coefficient in enumerate(coefficients))
    return padded(jnp.asarray(window).astype(dtype), [length])


@operator("bands", "length", "dtype", padding=aware)
def mel_filters(
    bands: Dim, length: Dim, sample_rate: ArrayLike, low: ArrayLike, high: ArrayLike, *, dtype: DTypeLike = np.float32
) -> Tensor:
    """[length // 2 + 1, bands]: the matrix that takes a one-sided spectrum of `length` samples to the mel scale.

    The filters are triangles of height 1, evenly spaced on HTK's mel scale from `low` towards `high` hertz. As in
    ONNX, their corners lie on whole bins, and the last corner one step short of `high`. librosa's differ in both.

    >>> jaxops.mel_filters(2, 16, 8000, 0, 4000).T
    Array([[1. , 0.5, 0. , 0. , 0. , 0. , 0. , 0. , 0. ],
           [0. , 0.5, 1. , 0.5, 0. , 0. , 0. , 0. , 0. ]], dtype=float32)
    """
    real = _widest()
    (bands, columns), (bins, rows) = reserve(bands), reserve(length // 2 + 1)
    lower, upper = (jnp.asarray(each).reshape(()).astype(real) for each in (low, high))
    # Equal steps in mel are equal ratios of 700 + hertz.
    growth = jnp.log((700 + upper) / (700 + lower)) / on_device(bands + 2, real)
    hertz = lower + (700 + lower) * jnp.expm1(growth * jnp.arange(columns + 2, dtype=real))
    corners = raw(frequency_bins(hertz, length, sample_rate))[None]
    left, peak, right = corners[:, :-2], corners[:, 1:-1], corners[:, 2:]
    place = jnp.arange(rows, dtype=real)[:, None]
    slope = jnp.where(place < peak, (place - left) / (peak - left), (right - place) / (right - peak))
    weights = jnp.where(place == peak, 1, jnp.where((left < place) & (place < right), slope, 0))
    return padded(weights.astype(dtype), (bins, bands))


@operator("length", padding=aware)
def frequency_bins(hertz: TensorLike, length: Dim, sample_rate: ArrayLike) -> Tensor:
    """The bin of a spectrum of `length` samples in which `mel_filters` puts each frequency, as a float.

    >>> jaxops.frequency_bins(jnp.array([0, 1000, 4000]), 16, 8000)
    Array([0., 2., 8.], dtype=float32)
    """
    rate, steps = jnp.asarray(sample_rate).reshape(()).astype(_widest()), on_device(length + 1, _widest())
    return mapped(lambda x: jnp.floor(exact_divide(steps * x.astype(_widest()), rate)), as_tensor(hertz))
