"""Attention through a matrix of scores, and through cuDNN."""

import functools

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxops._core.settings import current_platform
from jaxops._kernels.cpu.call import call
from jaxops._kernels.epilogue import Epilogue
from jaxops._kernels.interface import Kernel, best, never
from jaxops._kernels.problems import Attention, AttentionOperands, DeadRows
from jaxops._kernels.xla.attention import cudnn
from jaxops._kernels.xla.attention.scores import grouped_product, masked, same_rank, scaled_scores, within

Results = tuple[Array, Array | None]
_STEP = 16


def real_keys(x: AttentionOperands, sizes: Array | None) -> Array | None:
    """How many keys each sample has, unless all have them all."""
    ends = [each.astype(jnp.int32) for each in (x.lengths, None if sizes is None else sizes[2]) if each is not None]
    return functools.reduce(jnp.minimum, same_rank(*ends)) if ends else None


def _with_one_mask(x: AttentionOperands, sizes: Array | None, problem: Attention) -> AttentionOperands:
    """The operands, with everything that hides a key in `mask`, and with zeros for the keys and values of padding."""
    keys = problem.key[-2]
    masks = [within(problem.reach, x.offset, problem.query[-2], keys, x.mask)]
    places = lax.broadcasted_iota(jnp.int32, (1, 1, keys), 2)
    if (end := real_keys(x, sizes)) is not None:
        masks.append(is_real := jnp.less(*same_rank(places, end[..., None, None, None])))
        # A weight of zero hides no NaN in a value. One in a key would reach gradients, and kernels that add a mask.
        rows, key, value = same_rank(is_real.mT, x.key, x.value)
        key, value = jnp.where(rows, key, 0), jnp.where(rows, value, 0)
        x = x._replace(key=key, value=value)
    present = [each for each in masks if each is not None]
    return x._replace(mask=functools.reduce(jnp.logical_and, same_rank(*present)) if present else None)


def zero_without_keys(result: Array, sizes: Array | None, problem: Attention) -> Array:
    return jnp.where(sizes[2] == 0, 0, result) if sizes is not None and problem.dead_rows == "nan" else result


def _gains_from_rounding(problem: Attention) -> bool:
    """Weights in half precision lose digits. That pays only where the keys fill a step of the tensor cores."""
    return current_platform() != "cpu" and not (isinstance(keys := problem.key[-2], int) and keys < _STEP)


def _by_scores(
    x: AttentionOperands, _: None, epilogue: Epilogue, sizes: Array | None, problem: Attention, *, divides_last: bool
) -> Results:
    shown, x = (x.mask, x._replace(mask=None)) if problem.blanks else (None, x)
    x, softcap, stages = _with_one_mask(x, sizes, problem), problem.softcap, {}
    scores = stages["product"] = scaled_scores(x.query, x.key, problem.scale)
    scores = stages["capped"] = softcap * jnp.tanh(scores / softcap) if softcap else scores
    if shown is not None:
        shown, scores = same_rank(jnp.asarray(shown), scores)
        scores = jnp.where(shown, scores, 0)
    scores = stages["masked"] = masked(scores, x.mask, x.bias)
    weights, total = _exponentials(scores, x.sink, problem.dead_rows)
    operand = x.value.dtype if _gains_from_rounding(problem) else weights.dtype
    if divides_last:
        result = jnp.divide(*same_rank(grouped_product(weights.astype(operand), x.value), total))
    else:
        weights = stages["weights"] = weights / total
        result = grouped_product(weights.astype(operand), x.value)
    if problem.dead_rows == "clear":  # on the result, which is smaller than the weights, and keeps their passes fused
        is_alive, result = same_rank(~jnp.isnan(total), result)
        result = jnp.where(is_alive, result, 0)
    result = zero_without_keys(result, sizes, problem).astype(problem.dtype)
    return result, None if problem.keep is None else stages[problem.keep].astype(problem.dtype)


def _exponentials(scores: Array, sink: Array | None, dead_rows: DeadRows) -> tuple[Array, Array]:
    """The numerators of the softmax, and its denominators."""
    top = jnp.max(lax.stop_gradient(scores), -1, keepdims=True, initial=-jnp.inf)
    if sink is not None:
        sink = lax.broadcast_to_rank(sink.astype(scores.dtype).reshape(-1, 1, 1), scores.ndim)
        top = jnp.maximum(top, lax.stop_gradient(sink))
    # A GPU fuses a whole softmax into one kernel, unless a select lies between a reduction and its broadcast.
    top = top if dead_rows == "nan" else jnp.maximum(top, jnp.finfo(top.dtype).min)
    weights = jnp.exp(scores - top)
    total = jnp.sum(weights, -1, keepdims=True)
    total = total if sink is None else total + jnp.exp(sink - top)
    return weights, jnp.maximum(total, 0.5)  # it is at least 1, unless the row sees no key


def _has_many_keys(problem: Attention) -> bool:
    """Whether there are more weights to divide than results. A GPU divides them in the softmax's own kernel."""
    return current_platform() != "gpu" and (not isinstance(keys := problem.key[-2], int) or keys > problem.value[-1])


def _hides_only_a_triangle(problem: Attention) -> bool:
    is_triangle = problem.causal and problem.starts_at_zero and problem.reach == (None, 0)
    return not (problem.masked or problem.biased) and (is_triangle or problem.reach == (None, None))


def _suits_cudnn(problem: Attention) -> bool:
    special = problem.softcap or problem.has_sink or problem.keep or problem.blanks or problem.dead_rows == "clear"
    if special or not problem.has_one_dtype or problem.leading != problem.query[:-3]:
        return False
    shapes = [problem.query, problem.key, problem.value]
    return cudnn.suits(shapes, problem.dtype)


def _by_cudnn(x: AttentionOperands, _: None, epilogue: Epilogue, sizes: Array | None, problem: Attention) -> Results:
    def fused(x: AttentionOperands, sizes: Array | None) -> Array:
        if _hides_only_a_triangle(problem):
            return cudnn.apply(x.query, x.key, x.value, bias=None, scale=problem.scale, causal=problem.causal)
        x = _with_one_mask(x, sizes, problem)
        result = cudnn.apply_masked(x.query, x.key, x.value, x.mask, x.bias, problem.scale, problem.dead_rows)
        return zero_without_keys(result, sizes, problem)

    result = ShapeDtypeStruct((*problem.query[:-1], problem.value[-1]), problem.dtype)
    return call(fused, lambda x, sizes: define(x, sizes, problem), result, x, sizes), None


KERNELS: tuple[Kernel[Attention], ...] = (
    Kernel("plain", functools.partial(_by_scores, divides_last=False)),
    Kernel(
        "deferred",
        functools.partial(_by_scores, divides_last=True),
        supports=lambda problem: problem.keep != "weights",
        pays=_has_many_keys,
    ),
    Kernel("cudnn", _by_cudnn, supports=_suits_cudnn, pays=never),  # it has not run on its device yet
)


def define(x: AttentionOperands, sizes: Array | None, problem: Attention) -> Array:
    return best(KERNELS, problem).apply(x, None, (), sizes, problem)[0]
