"""The LSTM that computes with codes."""

import jax.numpy as jnp
from jax import Array

from jaxops._core import control
from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded, raw
from jaxops._ops.quantization.linear import dequantize, dynamic_quantize
from jaxops._ops.recurrent import lstm, over_time


def rounding_lstm(x: Tensor, *weights: Array, lengths: Tensor | None, **options: object) -> tuple[Tensor, ...]:
    """`lstm`, which rounds its input, and at each step its hidden state, to 8 bits over the whole batch."""
    if lengths is None:  # rows of padding then have length 0, which keeps them out of the range
        lengths = padded(jnp.full(raw(x).shape[1], on_device(x.shape[0])), x.shape[1:2])
    return over_time(_rounding_lstm, padded(fill(x, 0), x.shape), *weights, lengths=lengths, **options)


def _rounded(x: Array) -> Array:
    return dequantize(*dynamic_quantize(x))


def _rounding_lstm(
    x: Array,
    *weights: Array,
    lengths: Array,
    reverse: bool,
    initial_hidden: Array | None,
    initial_cell: Array | None,
    **options: object,
) -> tuple[Array, ...]:
    times, ends = jnp.arange(len(x))[:, None, None], lengths[None, :, None]

    def ordered(sequence: Array) -> Array:
        """Reversed rows all start at the first step, since rows that share a step share a range."""
        mirrored = jnp.where(times < ends, ends - 1 - times, times)
        return jnp.take_along_axis(sequence, mirrored, 0) if reverse else sequence

    def step(state: tuple[Array, ...], inputs: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
        (previous, *kept), (rows, live) = state, inputs
        _, *new = lstm(rows[None], *weights, initial_hidden=_rounded(previous), initial_cell=kept[1], **options)
        output = jnp.where(live, new[0], 0)
        return (output, *(jnp.where(live, *pair) for pair in zip(new, kept, strict=True))), output

    blank = jnp.zeros((x.shape[1], len(weights[1])), x.dtype)
    start = [blank if each is None else jnp.where(ends[0] > 0, each, 0) for each in (initial_hidden, initial_cell)]
    x = ordered(_rounded(jnp.where(times < jnp.max(lengths, initial=0), x, 0)))
    (_, *last), outputs = control.scan(step, (start[0], *start), (x, times < ends))
    return ordered(outputs), *last
