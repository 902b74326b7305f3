"""ONNX Runtime's linear attention and causal convolution, which have more layouts than the standard ones."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops.extend import (
    Dim,
    check_choice,
    elementwise,
    mapped,
    on_device,
    padded,
    pieces,
    raw,
    require_static,
    static_size,
    with_unit_axes,
)
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.registry import op, require_inputs
from onnx_bridge._ops.attention import stateful
from onnx_bridge._ops.attention.heads import cast, pack, permuted, require_rank, unpack
from onnx_bridge._ops.microsoft.limited import limited_op


def _unit_rows(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _newest(states: Tensor | None, state_window: int) -> Tensor | None:
    """With a window, the states after the last few tokens lie along a first axis."""
    if states is None or not state_window:
        return states
    require_static(states, [0])
    return padded(raw(states)[-1], states.shape[1:])


def _last_few(x: Array, axis: int, end: Dim, count: int) -> Array:
    """The `count` elements before `end`, along a new first axis. Those before the start are zero."""
    x = jnp.moveaxis(x, axis, 0)
    return lax.dynamic_slice_in_dim(jnp.pad(x, [(count, 0)] + [(0, 0)] * (x.ndim - 1)), on_device(end), count)


@op("com.microsoft::LinearAttention", heavy=True)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    stateful.check_rule(update_rule, decay, beta)
    query = unpack(query, q_num_heads)
    y, last, *every = jaxops.linear_attention(
        query,
        unpack(key, static_size(key, -1) // max(static_size(query, -1), 1)),
        unpack(value, kv_num_heads),
        _newest(past_state, state_window),
        decay=None if decay is None else unpack(decay, kv_num_heads),
        rate=beta,
        scale=scale or None,
        keep_states=state_window > 0,
    )
    if every:
        last = padded(_last_few(raw(every[0]), 1, y.shape[1], state_window), (state_window, *last.shape))
    return pack(y), last


@limited_op(
    "CausalConvWithState",
    only={"ndim": 1, "state_update_capacity": 0, "state_channels_last": -1}
    | dict.fromkeys(("state_length", "input_channel_offset", "input_channels"), 0),
    renamed={"channels_last": "time_first"},
)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    time_first: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    channels, past = x.shape[2:], _newest(past_state, state_window)

    def inner(each: Tensor) -> Tensor:
        flat = jaxops.reshape(each, (*each.shape[:2], math.prod(channels))) if time_first else each
        return permuted(flat, 0, 2, 1) if time_first else flat

    def outer(each: Tensor) -> Tensor:
        if not time_first:
            return each
        each = permuted(each, *range(each.ndim - 2), each.ndim - 1, each.ndim - 2)
        return jaxops.reshape(each, (*each.shape[:-1], *channels))

    x, past = inner(x), None if past is None else inner(past)
    y, state = stateful.causal_conv_with_state(x, weight, bias, past, activation=activation, dilation=dilation)
    if state_window:
        before = jnp.zeros_like(raw(state)) if past is None else raw(past)[: len(raw(state))]
        joined, time = jnp.concatenate([before, raw(x)[: len(before)]], 2), raw(x).shape[2]
        every = joined[:, :, 1 + np.arange(time)[:, None] + np.arange(static_size(state, 2))]
        state = padded(_last_few(every, 2, x.shape[2], state_window), (state_window, *state.shape))
    return outer(y), outer(state)


@limited_op(
    "GatedDeltaNet",
    only={"state_update_capacity": 0},
    without={3: "cu_seqlens", 9: "capture_count", 10: "state_update_active"},
    heavy=True,
)
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    *,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    stateful.check_rule(update_rule, decay, beta)
    check_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    if initial_state is None:
        raise ValueError("without cu_seqlens, input 'initial_state' is required")
    require_rank(initial_state, "initial_state", 4)
    batch, (heads, value_size, key_size) = initial_state.shape[0], (static_size(initial_state, at) for at in (1, 2, 3))
    if key is None:
        width = (static_size(query, -1) - heads * value_size) // 2
        parts = pieces(query, query.ndim - 1, [width, width, heads * value_size])
        query, key, value = map(unpack, parts, (width // key_size, width // key_size, heads))
    require_inputs(value=value)
    assert value is not None
    leading = query.shape[:-2]

    def by_sample(x: Tensor) -> Tensor:
        x = cast(x, np.float32)
        return x if len(leading) == 2 else jaxops.reshape(x, (batch, leading[0] // batch, *x.shape[1:]))

    def unit(x: Tensor) -> Tensor:
        return mapped(_unit_rows, x) if qk_l2_norm else x

    if decay is not None:
        decay = by_sample(decay)
        decay = with_unit_axes(decay, 3) if decay.ndim == 3 else decay
        if gate_activation != "none":
            require_inputs(a_log=a_log, dt_bias=dt_bias)
            assert a_log is not None and dt_bias is not None
            speed, shift = (each.reshape(heads, -1) for each in (a_log, dt_bias))
            moved, speed = raw(decay) + shift, jnp.exp(speed)
            is_bounded = gate_activation in ("sigmoid", "kda")
            gate = gate_lower_bound * jax.nn.sigmoid(speed * moved) if is_bounded else -speed * jax.nn.softplus(moved)
            decay = padded(gate, (*decay.shape[:3], gate.shape[3]))
    if beta is not None:
        beta = elementwise(jax.nn.sigmoid, by_sample(beta)) if beta_activation == "sigmoid" else by_sample(beta)
    operands = unit(by_sample(query)), unit(by_sample(key)), by_sample(value), permuted(initial_state, 0, 1, 3, 2)
    y, state = jaxops.linear_attention(*operands, decay=decay, rate=beta, scale=scale or None)
    return cast(jaxops.reshape(y, (*leading, *y.shape[2:])), query.dtype), permuted(state, 0, 1, 3, 2)
