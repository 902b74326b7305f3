"""The LSTM that computes with codes."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import control
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, on_device, padded, raw
from jaxops._core.rules import aware
from jaxops._ops.quantization.linear import dequantize, dynamic_quantize
from jaxops._ops.recurrent import Activation, lstm, over_time


@operator("reverse", "activations", "clip", "couple_gates", padding=aware)
def rounding_lstm(
    x: TensorLike,
    weights: ArrayLike,
    recurrent_weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    initial_hidden: TensorLike | None = None,
    initial_cell: TensorLike | None = None,
    peepholes: ArrayLike | None = None,
    lengths: TensorLike | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (jax.nn.sigmoid, jnp.tanh, jnp.tanh),
    clip: float | None = None,
    couple_gates: bool = False,
) -> tuple[Tensor, ...]:
    """`lstm`, which rounds its input, and at each step its hidden state, to 8 bits over the whole batch.

    That is what a dynamically quantised layer computes. The weights are the floats that its codes stand for.

    >>> jaxops.rounding_lstm(jnp.ones((5, 2, 3)), jnp.ones((3, 16)), jnp.ones((4, 16)))[0].shape
    (5, 2, 4)
    """
    x = as_tensor(x)
    if lengths is None and x.ndim == 3:  # rows of padding then have length 0, which keeps them out of the range
        lengths = padded(jnp.full(raw(x).shape[1], on_device(x.shape[0])), x.shape[1:2])
    options = {"initial_hidden": initial_hidden, "initial_cell": initial_cell, "peepholes": peepholes, "clip": clip}
    cell = functools.partial(_rounding_lstm, reverse=reverse, activations=activations, couple_gates=couple_gates)
    return over_time(cell, padded(fill(x, 0), x.shape), weights, recurrent_weights, bias, lengths=lengths, **options)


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
