"""The layers that stand in for attention with a state of fixed size."""

import jax

import jaxops
from jaxops.extend import check_choice, elementwise, widened
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops.attention.heads import pack, require_rank, unpack

# Whether each rule takes a decay, and whether it takes a beta.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def check_rule(update_rule: str, decay: Tensor | None, beta: Tensor | None) -> None:
    check_choice("update_rule", update_rule, _RULES)
    for name, x, needed in zip(("decay", "beta"), (decay, beta), _RULES[update_rule], strict=True):
        if (x is not None) != needed:
            raise ValueError(f"the rule {update_rule!r} {'needs' if needed else 'does not take'} {name}")


@op("LinearAttention", since=27, heavy=True)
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
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    output_count: int,
) -> tuple[Tensor, ...]:
    check_rule(update_rule, decay, beta)
    heads = v_num_heads or kv_num_heads
    if kv_num_heads < 1 or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError(f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads cannot be grouped")
    y, *states = jaxops.linear_attention(
        *map(unpack, (query, key, value), (q_num_heads, kv_num_heads, heads)),
        past_state,
        decay=None if decay is None else unpack(decay, heads),
        rate=beta,
        scale=scale or None,
        keep_states=output_count > 2,
    )
    return pack(y), *states


@op("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, ...]:
    return convolved(x, weight, bias, past_state, activation, dilation)


def convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    activation: str,
    dilation: int,
    keep_states: bool = False,
) -> tuple[Tensor, ...]:
    """`jaxops.causal_conv` and an activation, which are rounded to the type of `x` once."""
    check_choice("activation", activation, ("none", "silu", "swish"))
    require_rank(weight, "weight", 3)
    if weight.shape[1] != 1:
        raise ValueError(f"weight must be [channels, 1, k], got {weight.shape}")
    wide = elementwise(widened, x, floats_only=True)
    y, *states = jaxops.causal_conv(wide, weight[:, 0], bias, past, dilation=dilation, keep_states=keep_states)
    y = y if activation == "none" else elementwise(jax.nn.silu, y)
    return tuple(each.astype(x.dtype) for each in (y, *states))
