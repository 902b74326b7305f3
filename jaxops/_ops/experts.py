"""Mixtures of experts: choosing among them, and products of rows with the matrices that they choose."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.choices import check_choice
from jaxops._core.jit import operator
from jaxops._core.operation import is_static
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import Plain, as_tensor, fill, is_padded, padded, raw, require_static, share_axis
from jaxops._core.rules import aware, batched
from jaxops._core.size_trace import active_trace
from jaxops._kernels.cpu import dense, library
from jaxops._kernels.cpu import experts as cpu
from jaxops._kernels.problems import Blocks
from jaxops._kernels.xla import experts as xla
from jaxops._ops.casting import widened_floats
from jaxops._ops.contraction import matmul
from jaxops._ops.quantization.weights import linear_weights


@functools.partial(jax.tree_util.register_dataclass, data_fields=["stored"], meta_fields=["shape", "expand", "options"])
@dataclasses.dataclass(frozen=True)
class QuantizedExperts:
    """Matrices of `shape`, [experts, K, N], each of which is `expand(*its part of stored, dtype=, **options)`."""

    stored: tuple[Array | None, ...]
    shape: tuple[int, int, int]
    expand: Callable[..., Array]
    options: tuple[tuple[str, object], ...]

    def matrix(self, expert: Array) -> Array:
        own = jax.tree.map(lambda each: jnp.asarray(each)[expert], self.stored)
        return self.expand(*own, dtype=np.dtype(np.float32), **dict(self.options))


Experts: TypeAlias = Plain | QuantizedExperts | cpu.PackedExperts


def prepare_experts(
    weights: Plain,
    scales: Plain | None = None,
    zero_points: Plain | None = None,
    *,
    bits: int = 4,
    transposed: bool = False,
) -> Experts:
    """Experts' matrices in the form that `grouped_matmul` and `mixture_of_experts` multiply by fastest.

    It is a pytree. Only NumPy arrays are packed for the CPU's kernels, so call it once, outside `jit`.

    Args:
        weights: [experts, K, N], or if `transposed` [experts, N, K]. With `scales`, uint8 codes of
            [experts, N, K * bits / 8].
        scales, zero_points, bits: as in `block_matmul`, with the experts on a first axis.

    >>> experts = jaxops.prepare_experts(np.full((2, 1, 1), 10, np.float32))
    >>> jaxops.grouped_matmul(jnp.ones((1, 1)), experts, jnp.array([[1]])).ravel()
    Array([10.], dtype=float32)
    """
    if shapes := [each.shape for each in (weights, scales) if each is not None and each.ndim != 3]:
        raise ValueError(f"weights and scales must have 3 dimensions, got the shape {shapes[0]}")
    if scales is not None:
        return _quantized_experts(weights, scales, zero_points, bits)
    matrices = weights.swapaxes(1, 2) if transposed else weights
    can_pack = isinstance(matrices, np.ndarray) and matrices.dtype in dense.FLOATS and is_static(*matrices.shape)
    return cpu.pack_floats(matrices) if can_pack and library.is_usable() else matrices  # type: ignore[arg-type]


def _quantized_experts(codes: Plain, scales: Plain, zero_points: Plain | None, bits: int) -> Experts:
    check_choice("bits", bits, (2, 4, 8))
    (count, n, _), blocks = codes.shape, scales.shape[2]
    k = codes.shape[2] * 8 // bits
    options = (("shape", (k, n)), ("bits", bits), ("block_size", k // blocks))
    is_constant = all(isinstance(each, np.ndarray) for each in (codes, scales, zero_points) if each is not None)
    if is_constant and library.is_usable() and is_static(*codes.shape) and k // blocks % 16 == 0:
        problem = Blocks((), k, n, np.dtype(np.float32), bits, k // blocks, linear_weights, options)
        return cpu.pack_blocks(codes, scales, zero_points, problem)  # type: ignore[arg-type]
    return QuantizedExperts((codes, scales, zero_points, None), (count, k, n), linear_weights, options)  # type: ignore[arg-type]


@operator(padding=aware)
def grouped_matmul(x: TensorLike, weights: Experts, groups: TensorLike, bias: ArrayLike | None = None) -> Tensor:
    """`x[m] @ weights[groups[m, s]] + bias[groups[m, s]]`, as [M, S, N]. Only the chosen matrices are read.

    Args:
        x: [M, K], or [M, S, K] for a row of its own with each choice.
        weights: [G, K, N].
        groups: [M, S]. A group outside [0, G) gives NaN.
        bias: [G, N].

    >>> jaxops.grouped_matmul(jnp.ones((2, 1)), jnp.array([[[10.0]], [[20.0]]]), jnp.array([[1], [0]])).ravel()
    Array([20., 10.], dtype=float32)
    """
    arrays = {"x": as_tensor(x), "groups": as_tensor(groups)}
    x, groups = arrays.values()
    weights = weights if isinstance(weights, (QuantizedExperts, cpu.PackedExperts)) else as_tensor(weights)  # type: ignore[assignment]
    for each, axes in ((x, [-1]), (weights, None), (bias, None)):
        require_static(each, axes)
    shape = weights.shape  # type: ignore[union-attr]
    if x.ndim not in (2, 3) or groups.ndim != 2 or len(shape) != 3 or x.shape[-1] != shape[1]:
        raise ValueError(
            f"x, weights and groups must be [M, K], [G, K, N] and [M, S], got {x.shape}, {shape} and {groups.shape}"
        )
    if bias is not None and jnp.shape(bias) != shape[::2]:
        raise ValueError(f"bias must have shape {shape[::2]}, got {jnp.shape(bias)}")
    if not jnp.issubdtype(groups.dtype, jnp.integer):
        raise ValueError(f"groups must be whole numbers, got {groups.dtype}")
    share_axis(arrays, {"x": 0, "groups": 0})
    if x.ndim == 3:
        share_axis(arrays, {"x": 1, "groups": 1})
    x, groups = arrays.values()
    nobody = shape[0] if is_padded(groups) and active_trace().skips_padding else 0
    return padded(
        _grouped(raw(x), weights, fill(groups, nobody), cast(Array | None, raw(bias))), (*groups.shape, shape[2])
    )


@operator()
def _grouped(x: Array, weights: Experts, groups: Array, bias: Array | None) -> Array:
    count, _, width = weights.shape
    if not groups.size or not count:
        return jnp.full((*groups.shape, width), jnp.nan, x.dtype)
    x = x[:, None] if x.ndim == 2 else x
    groups = jnp.where((groups >= 0) & (groups < count), groups.astype(np.int32), -1)
    if isinstance(weights, cpu.PackedExperts) and x.dtype in dense.FLOATS and library.is_usable():
        return cpu.multiply(x, weights, groups, bias, _by_blocks)
    return _by_blocks(x, weights, groups, bias)


def _by_blocks(x: Array, weights: Experts, groups: Array, bias: Array | None) -> Array:
    def times(rows: Array, group: Array) -> Array:
        return matmul(rows, (weights[group] if isinstance(weights, Plain) else weights.matrix(group)).astype(x.dtype))

    chosen = jnp.maximum(groups, 0)
    y = xla.multiply(x, chosen, weights.shape[0], times)
    return jnp.where(groups[..., None] >= 0, y if bias is None else y + bias[chosen].astype(y.dtype), jnp.nan)


@operator("k", "normalize", "jitter", padding=batched(0))
def choose_experts(
    logits: ArrayLike, k: int, *, normalize: bool = False, jitter: float | None = None
) -> tuple[Array, Array]:
    """Each token's `k` likeliest experts, and their shares of a softmax. `logits` are [tokens, experts].

    Args:
        normalize: make the chosen experts' shares add up to 1.
        jitter: use SparseMixer's shares: each comes from a softmax over the experts that were still to be chosen and
            whose logits lie within twice this fraction of its own.

    >>> jaxops.choose_experts(jnp.array([[1.0, 0.0, 1.0]]), 2, normalize=True)
    (Array([[0, 2]], dtype=int32), Array([[0.5, 0.5]], dtype=float32))
    """
    scores = widened_floats(logits)
    if scores.ndim != 2 or not 1 <= k <= scores.shape[1]:
        raise ValueError(f"logits must be [tokens, experts], with at least k={k} experts, got {scores.shape}")
    best, chosen = lax.top_k(scores, k)
    if jitter is None:
        shares = jnp.exp(best - jax.nn.logsumexp(best if normalize else scores, 1, keepdims=True))
        return chosen, shares
    own, others = best[:, :, None], scores[:, None]
    picks = jax.nn.one_hot(chosen, scores.shape[1], dtype=np.int32)
    is_rival = (jnp.cumsum(picks, 1) == picks) & (own - others <= 2 * jitter * jnp.maximum(jnp.abs(others), own))
    shares = 1 / jnp.exp(jnp.where(is_rival, others - own, -jnp.inf)).sum(2)
    return chosen, shares / shares.sum(1, keepdims=True) if normalize else shares


@operator("activation", padding=aware)
def mixture_of_experts(
    x: TensorLike,
    chosen: TensorLike,
    shares: TensorLike,
    up: Experts | tuple[Experts, Experts],
    down: Experts,
    *,
    activation: Callable[..., Array] = jax.nn.silu,
    up_bias: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    down_bias: ArrayLike | None = None,
) -> Tensor:
    """The sum, weighted by `shares`, of `activation(x @ up) @ down` for each token's chosen experts. No other is run.

    Args:
        x: [tokens, features].
        chosen, shares: [tokens, k], as `choose_experts` gives them.
        up: [experts, features, hidden]. For a gated unit it may be a pair, and `activation` then gets both products.
        down: [experts, the width that `activation` gives, features].
        activation: a function that treats each row on its own.
        up_bias, down_bias: [experts, width]; a pair if `up` is one.

    >>> up, down = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> chosen, shares = jaxops.choose_experts(jnp.zeros((1, 2)), 2)
    >>> jaxops.mixture_of_experts(jnp.ones((1, 1)), chosen, shares, up, down, activation=jax.nn.relu)
    Array([[105.]], dtype=float32)
    """
    arrays = {"x": as_tensor(x), "chosen": as_tensor(chosen), "shares": as_tensor(shares)}
    if any(each.ndim != 2 for each in arrays.values()):
        raise ValueError(f"x, chosen and shares must be matrices, got {[each.shape for each in arrays.values()]}")
    share_axis(arrays, dict.fromkeys(arrays, 0))
    share_axis(arrays, {"chosen": 1, "shares": 1})
    x, chosen, shares = arrays.values()
    require_static(chosen, [1])
    ups = up if isinstance(up, tuple) else (up,)
    biases = up_bias if isinstance(up_bias, tuple) else (up_bias,) * len(ups)
    products = [raw(grouped_matmul(x, each, chosen, bias)) for each, bias in zip(ups, biases, strict=True)]
    hidden = activation(*map(widened_floats, products)).astype(x.dtype)
    y = grouped_matmul(padded(hidden, (*chosen.shape, hidden.shape[-1])), down, chosen, down_bias)
    mixed = (widened_floats(raw(y)) * widened_floats(raw(shares))[..., None]).sum(1)
    return padded(mixed.astype(x.dtype), (x.shape[0], y.shape[2]))
