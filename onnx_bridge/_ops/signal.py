"""Fourier transforms, windows and the mel filter bank."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from onnx_bridge._graph.inputs import HostValue, Sizes, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._graph.types import device_dtype
from onnx_bridge._ops._empty_bins import stft_without_zeros
from onnx_bridge._ops._indices import check_range


@op("DFT", since=17)
def dft_17(x: Tensor, dft_length: Sizes | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    return dft(x, dft_length, np.array(axis), inverse=inverse, onesided=onesided)


@op("DFT", since=20)
def dft(
    x: Tensor, dft_length: Sizes | None = None, axis: HostValue | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    length, at = None if dft_length is None else dft_length.item(), -2 if axis is None else axis.item()
    return jaxops.dft(x, length, axis=at, inverse=bool(inverse), onesided=bool(onesided))


@op("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: HostValue,
    window: Array | None = None,
    frame_length: HostValue | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.ndim == 2:  # PyTorch exports a real signal without its last axis, and ONNX Runtime takes it
        signal = jaxops.reshape(signal, (*signal.shape, 1))
    if frame_length is not None:
        window = jnp.ones(frame_length.item(), signal.dtype) if window is None else window
        if window.shape != (frame_length.item(),):
            raise ValueError(f"frame_length is {frame_length.item()}, but the window has shape {window.shape}")
    if window is None:
        spectrum = jaxops.dft(signal, onesided=bool(onesided))
        return jaxops.reshape(spectrum, (*spectrum.shape[:-2], 1, *spectrum.shape[-2:]))
    return stft_without_zeros(signal, window, step=frame_step.item(), onesided=bool(onesided))


def _window(size: Sizes, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Tensor:
    return jaxops.cosine_window(size.item(), coefficients, periodic=bool(periodic), dtype=device_dtype(output_datatype))


@op("HannWindow", since=17, differentiable=False)
def hann_window(size: Sizes, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _window(size, [0.5, -0.5], periodic, output_datatype)


@op("HammingWindow", since=17, differentiable=False)
def hamming_window_17(size: Sizes, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _window(size, [25 / 46, -21 / 46], periodic, output_datatype)


@op("HammingWindow", since=29, differentiable=False)
def hamming_window(
    size: Sizes, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    return _window(size, [alpha, -beta], periodic, output_datatype)


@op("BlackmanWindow", since=17, differentiable=False)
def blackman_window(size: Sizes, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _window(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@op("MelWeightMatrix", since=17, differentiable=False)
def mel_weight_matrix(
    num_mel_bins: Sizes,
    dft_length: Sizes,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Tensor:
    length, edges = dft_length.item(), (lower_edge_hertz, upper_edge_hertz)
    weights = jaxops.mel_filters(num_mel_bins.item(), length, sample_rate, *edges, dtype=device_dtype(output_datatype))
    bins = jaxops.frequency_bins(jnp.stack([edge.reshape(()) for edge in edges]), length, sample_rate)
    check_range(bins, weights.shape[0], "an edge is in bin {value}, outside the {limit} bins")
    return weights
