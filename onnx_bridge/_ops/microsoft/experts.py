"""MoE and QMoE: a mixture of experts, with float or quantised weights."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import check_choice, equal
from onnx_bridge._graph.inputs import Frozen, PlainWeight, Tensor
from onnx_bridge._graph.registry import op, require_inputs
from onnx_bridge._graph.types import HostArray
from onnx_bridge._ops.attention.heads import require_rank
from onnx_bridge._ops.microsoft.limited import limited_op
from onnx_bridge._tracing import trace

Experts: TypeAlias = Any  # the pytree that `jaxops.prepare_experts` gives

_GELU = functools.partial(jax.nn.gelu, approximate=True)
_ACTIVATIONS = {"relu": jax.nn.relu, "gelu": _GELU, "geglu": _GELU, "silu": jax.nn.silu, "identity": jnp.asarray}
_ACTIVATIONS["relu2"] = lambda x: jnp.square(jax.nn.relu(x))
_JITTER = 0.01  # ONNX Runtime's SparseMixer has no attribute for it
_SCALES = ("fc1_global_scale", "fc2_global_scale", "fc1_act_scale", "fc2_act_scale")


@dataclasses.dataclass(frozen=True)
class _Activation:
    """Its fields are the operators' attributes. Called with two products, the second multiplies the result."""

    activation_type: str
    activation_alpha: float
    activation_beta: float
    swiglu_fusion: int
    swiglu_limit: float
    swiglu_limit_after_activation: int

    def __call__(self, gate: Array, linear: Array | None = None) -> Array:
        if linear is None and self.activation_type in ("swiglu", "geglu"):
            gate, linear = jnp.split(gate, 2, -1) if self.swiglu_fusion == 2 else (gate[..., ::2], gate[..., 1::2])
        if self.activation_type != "swiglu" or linear is None:
            return _ACTIVATIONS[self.activation_type](gate) * (1 if linear is None else linear)  # type: ignore[operator]
        limit = self.swiglu_limit
        gate = gate if self.swiglu_limit_after_activation else jnp.minimum(gate, limit)
        opened = gate * jax.nn.sigmoid(self.activation_alpha * gate)
        opened = jnp.minimum(opened, limit) if self.swiglu_limit_after_activation else opened
        return opened * (jnp.clip(linear, -limit, limit) + self.activation_beta)


def _mixture(
    x: Tensor,
    logits: Tensor,
    weights: Sequence[Experts | None],
    biases: Sequence[Tensor | None],
    activation: _Activation,
    routing: tuple[int, int, int],
    given_shares: Tensor | None = None,
) -> Tensor:
    """`weights` and `biases` are of fc1, fc2 and fc3. `routing` is k, and whether to normalise and use SparseMixer."""
    check_choice("activation_type", activation.activation_type, ["swiglu", *_ACTIVATIONS])
    require_rank(x, "input", 2, 3)
    require_rank(logits, "router_probs", 2)
    (k, normalize, is_sparse), rows = routing, jaxops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    if logits.shape[1] != (count := weights[0].shape[0]):  # type: ignore[union-attr]
        raise ValueError(f"router_probs must have a column for each of {count} experts, got the shape {logits.shape}")
    chosen, shares = jaxops.choose_experts(logits, k, normalize=bool(normalize), jitter=_JITTER if is_sparse else None)
    if given_shares is not None:
        if given_shares.ndim != 2 or not equal(given_shares.shape[0], logits.shape[0]):
            raise ValueError(f"router_weights must have the shape {logits.shape}, got {given_shares.shape}")
        picked = jaxops.gather_elements(given_shares.astype(np.float32), chosen, axis=1)
        total = jaxops.reduce_sum(picked, 1, keepdims=True)
        shares = picked / jaxops.where(total == 0, 1, total) if normalize else picked
    up, up_bias = (weights[0], biases[0]) if weights[2] is None else (tuple(weights[::2]), tuple(biases[::2]))
    y = jaxops.mixture_of_experts(
        rows, chosen, shares, up, weights[1], activation=activation, up_bias=up_bias, down_bias=biases[1]
    )
    return jaxops.reshape(y, x.shape)


@op("com.microsoft::MoE", heavy=True)
def mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1: PlainWeight,
    fc1_bias: Tensor | None = None,
    fc2: PlainWeight | None = None,
    fc2_bias: Tensor | None = None,
    fc3: PlainWeight | None = None,
    fc3_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    require_inputs(fc2_experts_weights=fc2)
    for each in (fc1, fc2, fc3):
        if each is not None:
            require_rank(each, "the experts' weights", 3)  # type: ignore[arg-type]
    weights = [
        None if each is None else trace.prepare(jaxops.prepare_experts, each, transposed=True)
        for each in (fc1, fc2, fc3)
    ]
    limits = swiglu_fusion, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, activation_alpha, activation_beta, *limits)
    routing = k, normalize_routing_weights, use_sparse_mixer
    return _mixture(x, router_probs, weights, (fc1_bias, fc2_bias, fc3_bias), activation, routing)


@limited_op(
    "QMoE",
    only={"quant_type": "int"},
    idle=["accuracy_level"],  # float32 is accurate enough for every level
    without=dict(enumerate([*_SCALES, "fc1_act_block_scale", "fc2_act_block_scale"], 15)),
    heavy=True,
)
def quantized_mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1: PlainWeight,
    fc1_scales: Frozen[PlainWeight | None] = None,
    fc1_bias: Tensor | None = None,
    fc2: PlainWeight | None = None,
    fc2_scales: Frozen[PlainWeight | None] = None,
    fc2_bias: Tensor | None = None,
    fc3: PlainWeight | None = None,
    fc3_scales: Frozen[PlainWeight | None] = None,
    fc3_bias: Tensor | None = None,
    fc1_zero_points: PlainWeight | None = None,
    fc2_zero_points: PlainWeight | None = None,
    fc3_zero_points: PlainWeight | None = None,
    router_weights: Tensor | None = None,
    *,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # the scales' shape says the same
    weights_prepacked: int = -1,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    require_inputs(fc2_experts_weights=fc2)
    weights: list[Experts | None] = []
    for codes, scales, zero_points, own_bits in (
        (fc1, fc1_scales, fc1_zero_points, fc1_expert_weight_bits),
        (fc2, fc2_scales, fc2_zero_points, fc2_expert_weight_bits),
        (fc3, fc3_scales, fc3_zero_points, fc3_expert_weight_bits),
    ):
        if codes is None:
            weights.append(None)
            continue
        require_inputs(scales=scales)
        assert scales is not None
        if (bits := own_bits or expert_weight_bits) not in (2, 4, 8):
            raise ValueError(f"the experts' weights must have 2, 4 or 8 bits, got {bits}")
        if weights_prepacked == 1 or codes.ndim != 3 or codes.shape[:2] != scales.shape[:2]:
            raise ValueError(
                f"the weights must be [experts, N, K * bits / 8] for scales of {scales.shape}, got {codes.shape}. "
                "If they are prepacked for a GPU kernel, export them with qmoe_weights_prepacked=0"
            )
        weights.append(trace.prepare(_prepared, codes, scales, zero_points, bits=bits))
    limits = swiglu_fusion, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, activation_alpha, activation_beta, *limits)
    routing = k, normalize_routing_weights, use_sparse_mixer
    return _mixture(x, router_probs, weights, (fc1_bias, fc2_bias, fc3_bias), activation, routing, router_weights)


def _prepared(codes: HostArray, scales: HostArray, zero_points: HostArray | None, *, bits: int) -> Experts:
    """Without blocks, each column has one scale, and the zero points are packed along the columns."""
    count, columns, width = codes.shape
    if zero_points is not None and zero_points.ndim == 2:
        digits = zero_points[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
        zero_points = digits.reshape(count, -1, 1)[:, :columns].astype(np.float32)
    scales = scales.reshape(count, columns, -1)
    if not scales.shape[2] or width % scales.shape[2]:
        raise ValueError(f"{scales.shape[2]} blocks do not divide a column of {width * 8 // bits} weights")
    return jaxops.prepare_experts(codes, scales, zero_points, bits=bits)
