"""Classification losses with class weights and ignored targets."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import also_padded, operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, match, on_device, padded, raw, valid
from jaxops._kernels.cpu import indexing, rows
from jaxops._kernels.cpu.call import call, like
from jaxops._ops.gather import gather_elements, take
from jaxops._ops.indices import as_indices, normalize_indices, signed
from jaxops._ops.softmax import log_softmax

_IGNORED = -1  # free once the targets are counted from the front


@also_padded
def nll_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """The negative log-likelihood of `targets` [batch, ...] under `log_probs` [batch, classes, ...].

    A vector of `log_probs` takes one scalar target. `weight` scales each class. `reduction` is "none", "sum" or
    "mean", which divides by the targets' total weight, and so is NaN when every target is ignored.

    A target equal to `ignore_index`, which need not be a class, adds nothing to the loss or to the gradient,
    whatever its row holds. Other negative targets count from the end, and one out of range gives NaN.

    >>> log_probs = jnp.array([[-1.0, -2.0], [jnp.nan, jnp.nan], [-3.0, -4.0]])
    >>> jaxops.nll_loss(log_probs, jnp.array([0, -100, 1]), ignore_index=-100)
    Array(2.5, dtype=float32)
    """
    return _loss(log_probs, as_indices(targets), weight, ignore_index=ignore_index, reduction=reduction, logits=False)


@also_padded
def softmax_cross_entropy(
    scores: ArrayLike,
    targets: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """`nll_loss` of the log-softmax of `scores` over its classes, with the same arguments.

    >>> round(float(jaxops.softmax_cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, 1]))), 4)
    0.6931
    """
    return _loss(scores, as_indices(targets), weight, ignore_index=ignore_index, reduction=reduction, logits=True)


def counted_targets(targets: Array, ignore_index: int | None) -> Array:
    """True where a target is not ignored."""
    targets = signed(targets)
    if ignore_index is None:
        return jnp.ones(targets.shape, bool)
    bounds = np.iinfo(targets.dtype)
    return targets != min(max(ignore_index, bounds.min), bounds.max)


def _picked(x: Array, positions: Array, axis: int) -> Array:
    return gather_elements(x, jnp.expand_dims(positions, axis), axis=axis).squeeze(axis)


def _log_probabilities(scores: Array, positions: Array, counted: Array, axis: int) -> Array:
    """The log-softmax at `positions`. The CPU's kernel never stores the rest of it."""

    def definition(scores: Array, positions: Array, counted: Array) -> Array:
        scores = jnp.where(jnp.expand_dims(counted, axis), scores, 0)
        return _picked(log_softmax(scores, axis), positions, axis)

    def native(scores: Array, positions: Array, counted: Array) -> Array:
        terms = rows.log_softmax_terms(scores)
        return _picked(scores, positions, axis) - terms[..., 0] - terms[..., 1]

    if axis < scores.ndim - 1 or not rows.suits(scores.shape, scores.dtype):
        return definition(scores, positions, counted)
    return call(native, definition, like(positions, scores.dtype), scores, positions, counted)


def _loss_rule(
    plain: Callable[..., Array],
    x: TensorLike,
    targets: TensorLike,
    weight: TensorLike | None,
    *,
    ignore_index: int | None,
    reduction: str,
    logits: bool,
) -> Tensor:
    x, targets = as_tensor(x), as_tensor(targets)
    if targets.ndim != x.ndim - 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError("the input must be floats [batch, classes, ...], and the targets [batch, ...]")
    axis = min(x.ndim - 1, 1)
    for each in range(targets.ndim):
        x, targets = match((x, each + (each > 0)), (targets, each))
    if weight is not None:
        x, weight = match((x, axis), (as_tensor(weight), 0))
    counted = counted_targets(raw(targets), ignore_index) & valid(targets)
    classes = jnp.where(counted, normalize_indices(raw(targets), on_device(x.shape[axis])), _IGNORED)
    filled = fill(x, -np.inf, [axis])
    loss = plain(filled, classes, raw(weight), ignore_index=_IGNORED, reduction=reduction, logits=logits)
    return padded(loss, targets.shape) if reduction == "none" else loss


@operator("ignore_index", "reduction", "logits", padding=_loss_rule)
def _loss(
    x: ArrayLike, targets: Array, weight: ArrayLike | None, *, ignore_index: int | None, reduction: str, logits: bool
) -> Array:
    x = jnp.asarray(x)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be none, sum or mean, got {reduction!r}")
    if x.ndim == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"expected floats with an axis of classes, got {x.dtype} of shape {x.shape}")
    axis, dtype = min(x.ndim - 1, 1), x.dtype
    classes, expected = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    if targets.shape != expected:
        raise ValueError(f"targets must have shape {expected} for an input of shape {x.shape}, got {targets.shape}")
    working = np.float32 if dtype.itemsize < 4 else dtype
    if weight is not None and np.shape(weight) != (classes,):
        raise ValueError(f"weight must have shape {(classes,)}, one for each class, got {np.shape(weight)}")

    def weighted(x: Array, targets: Array, weight: Array | None) -> tuple[Array, Array]:
        """Each target's log-probability times its weight, and that weight."""
        counted, positions = counted_targets(targets, ignore_index), normalize_indices(targets, classes)
        picked = _log_probabilities(x, positions, counted, axis) if logits else _picked(x, positions, axis)
        if weight is None:
            return jnp.where(counted, picked, 0), counted.astype(working)
        weights = jnp.where(counted, take(weight, positions, 0), 0)
        return jnp.where(counted, picked, 0) * weights, weights

    def sums(x: Array, targets: Array, weight: Array | None) -> Array:
        return jnp.stack([each.sum() for each in weighted(x, targets, weight)])

    operands = x.astype(working), targets, None if weight is None else jnp.asarray(weight, working)
    if reduction == "none":
        return (0 - weighted(*operands)[0]).astype(dtype)
    total, count = sums(*operands) if logits else indexing.sum_picks(*operands, ignore_index, sums)
    return (0 - (total / count if reduction == "mean" else total)).astype(dtype)
