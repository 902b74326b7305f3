"""Whole layers with 8-bit weights, run as the float layers on the numbers that the codes stand for."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops.extend import control, fill, on_device, over_time, padded, raw, require_static
from onnx_bridge._graph.inputs import PlainWeight, Tensor, Weight
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, require_inputs, rewrite
from onnx_bridge._ops._recurrence import activations_by_direction, run_directions
from onnx_bridge._tracing import trace


@rewrite("com.microsoft::QAttention", differentiable=False)
def attention(
    b: Builder,
    x: str,
    w: str,
    bias: str,
    x_scale: str,
    w_scale: str,
    mask_index: str = "",
    x_zero: str = "",
    w_zero: str = "",
    past: str = "",
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[str]:
    x, w = b.add("DequantizeLinear", x, x_scale, x_zero), b.add("DequantizeLinear", w, w_scale, w_zero, axis=1)
    options = {"mask_filter_value": mask_filter_value, "scale": scale, "unidirectional": unidirectional}
    inputs = [x, w, bias, mask_index, past]
    return b.add_many("com.microsoft::Attention", inputs, output_count, num_heads=num_heads, **options)


@rewrite("com.microsoft::QEmbedLayerNormalization", differentiable=False)
def embed_layer_normalization(b: Builder, *inputs: str, epsilon: float = 1e-12) -> list[str]:
    """Its inputs: two kinds of id, five tables, a mask, the tables' scales, and their zero points."""
    if len(inputs) != 18:
        raise ValueError(f"it takes 18 inputs, got {len(inputs)}")
    triples = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    tables = [b.add("DequantizeLinear", *triple) if triple[0] else "" for triple in triples]
    return b.add_many("com.microsoft::EmbedLayerNormalization", [*inputs[:2], *tables, inputs[7]], 2, epsilon=epsilon)


@rewrite("com.microsoft::DynamicQuantizeLSTM", differentiable=False)
def dynamic_quantize_lstm(
    b: Builder,
    x: str,
    w: str,
    r: str,
    bias: str = "",
    lengths: str = "",
    initial_h: str = "",
    initial_c: str = "",
    p: str = "",
    w_scale: str = "",
    w_zero: str = "",
    r_scale: str = "",
    r_zero: str = "",
    *,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[str]:
    require_inputs(W_scale=w_scale, W_zero_point=w_zero, R_scale=r_scale, R_zero_point=r_zero)
    w, r = b.add("jaxops::DequantizeGates", w, w_scale, w_zero), b.add("jaxops::DequantizeGates", r, r_scale, r_zero)
    return b.add_many(
        "jaxops::RoundingLSTM",
        [x, w, r, bias, lengths, initial_h, initial_c, p],
        3,
        activations=(activations, activation_alpha, activation_beta),
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        couple_gates=bool(input_forget),
    )


@op("jaxops::DequantizeGates", frozen_inputs=["scale"], differentiable=False)
def dequantize_gates(codes: Array, scale: Array, zero_point: Array) -> Array:
    """Codes of shape [directions, inputs, gates] as the weights of an LSTM, [directions, gates, inputs]."""
    if codes.ndim != 3 or any(each.shape not in (codes.shape[:1], codes.shape[::2]) for each in (scale, zero_point)):
        raise ValueError("weights have 3 dimensions, and scales and zero points for each direction or for each gate")
    scale, zero_point = (each.reshape(len(codes), -1, 1).astype(jnp.float32) for each in (scale, zero_point))
    return (codes.swapaxes(1, 2).astype(jnp.float32) - zero_point) * scale


def _rounded(x: Array) -> Array:
    return jaxops.dequantize(*jaxops.dynamic_quantize(x))


@op("jaxops::RoundingLSTM", heavy=True, differentiable=False)
def rounding_lstm(
    x: Tensor,
    w: Weight,
    r: Weight,
    b: Weight | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: PlainWeight | None,
    *,
    activations: tuple[tuple[str, ...], tuple[float, ...], tuple[float, ...]],
    direction: str,
    hidden_size: int | None,
    clip: float | None,
    couple_gates: bool,
) -> tuple[Tensor, ...]:
    """An LSTM that rounds its input, and at each step its hidden state, to 8 bits over the whole batch."""
    functions = activations_by_direction(activations[0], ["Sigmoid", "Tanh", "Tanh"], *activations[1:], direction)
    if x.ndim != 3:
        raise ValueError(f"the input must have 3 dimensions, got shape {x.shape}")
    require_static(x, [2])
    if lengths is None:  # rows of padding then have length 0, which keeps them out of the range
        lengths = padded(jnp.full(raw(x).shape[1], on_device(x.shape[0])), x.shape[1:2])

    def cell(
        at: int, x: Tensor, weights: Sequence[Array], *states: Tensor | None, lengths: Tensor | None, reverse: bool
    ) -> tuple[Tensor, ...]:
        layer = functools.partial(run, at, weights)
        return over_time(layer, x, initial_hidden=states[0], initial_cell=states[1], lengths=lengths, reverse=reverse)

    def run(
        at: int, weights: Sequence[Array], data: Array, *, lengths: Array, reverse: bool, **states: Array | None
    ) -> tuple[Array, ...]:
        initial = states["initial_hidden"], states["initial_cell"]
        options: dict[str, object] = {"activations": functions[at], "clip": clip, "couple_gates": couple_gates}
        options["peepholes"] = None if p is None else trace.to_device(p)[at]
        times, ends = jnp.arange(len(data))[:, None, None], lengths[None, :, None]

        def ordered(sequence: Array) -> Array:
            """Reversed rows all start at the first step, since rows that share a step share a range."""
            mirrored = jnp.where(times < ends, ends - 1 - times, times)
            return jnp.take_along_axis(sequence, mirrored, 0) if reverse else sequence

        def step(state: tuple[Array, ...], inputs: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
            (previous, *kept), (rows, live) = state, inputs
            _, *new = jaxops.lstm(
                rows[None], *weights, initial_hidden=_rounded(previous), initial_cell=kept[1], **options
            )
            output = jnp.where(live, new[0], 0)
            return (output, *(jnp.where(live, *pair) for pair in zip(new, kept, strict=True))), output

        blank = jnp.zeros((data.shape[1], len(weights[1])), data.dtype)
        start = [blank if each is None else jnp.where(ends[0] > 0, each, 0) for each in initial]
        data = ordered(_rounded(jnp.where(times < jnp.max(lengths, initial=0), data, 0)))
        (_, *last), outputs = control.scan(step, (start[0], *start), (data, times < ends))
        return ordered(outputs), *last

    x = padded(fill(x, 0), x.shape)
    return run_directions(cell, 4, x, [w, r, b, p], lengths, [initial_h, initial_c], direction, hidden_size, 0)
