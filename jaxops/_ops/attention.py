"""Scaled dot-product attention."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.dispatch import Arguments, call_rule, open_parts
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import (
    align,
    as_tensor,
    on_device,
    on_device_together,
    padded,
    raw,
    require_static,
    share_axis,
)
from jaxops._core.size import Dim, Size
from jaxops._core.size_trace import active_trace
from jaxops._ops.rearranging import expand_dims
from jaxops._primitives.attention import Attention, AttentionOperands, DeadRows, ScoreStage
from jaxops._primitives.scores import Reach


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    offset: TensorLike = 0,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + bias) @ value`. A query that may see no key gives zeros.

    Args:
        query: [..., heads, queries, size]. The leading axes of all arguments broadcast.
        key: [..., groups, keys, size]. Each group serves `heads // groups` adjacent heads, without being copied.
        value: [..., groups, keys, value size].
        mask: true where a query may see a key. It broadcasts to [..., heads, queries, keys].
        bias: added to the scores, and broadcast like `mask`.
        scale: by default `1 / sqrt(size)`.
        causal: whether the query at position `p` sees only the keys up to `p`.
        offset: the position of the first query, such as the length of a cache: a scalar, or of the shape [...].
        window: `(left, right)` limits the query at `p` to the keys from `p - left` to `p + right`. None is no limit.
        softcap: turns the scores into `softcap * tanh(scores / softcap)`, before the bias.

    >>> values = jnp.array([[[2.0], [4.0]]])
    >>> jaxops.attention(jnp.zeros((1, 2, 8)), jnp.zeros((1, 2, 8)), values, causal=True)
    Array([[[2.],
            [3.]]], dtype=float32)
    """
    options = {"scale": scale, "causal": causal, "window": tuple(window), "softcap": softcap}
    return attend(query, key, value, mask=mask, bias=bias, offset=offset, **options)[0]  # type: ignore[arg-type]


def attend(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    offset: TensorLike | Dim = 0,
    lengths: TensorLike | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`attend_plain`, for arrays that may be padded."""
    given: dict[str, Any] = {"query": query, "key": key, "value": value, "mask": mask, "bias": bias}
    given |= {"offset": offset, "lengths": lengths}
    if next(open_parts(given.values()), None) is None:
        return attend_plain(**given, **options)
    return call_rule(_attention, given | {"sink": options.pop("sink", None)}, options)


def _attention(arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    """The padding rule."""
    options = dict(arguments)
    given = {
        name: as_tensor(x) for name in ("query", "key", "value", "mask", "bias") if (x := options.pop(name)) is not None
    }
    for name in ("lengths", "offset"):
        if ndim := getattr(options[name], "ndim", 0):
            given[name] = expand_dims(options.pop(name), range(ndim, ndim + 3))
        elif isinstance(options[name], Size):
            options[name] = on_device(options[name])
    if min(given[name].ndim for name in ("query", "key", "value")) < 3:
        _check([raw(given[name]).shape for name in ("query", "key", "value")], given["query"].dtype, None, None, (0, 0))
    rank = max(x.ndim for x in given.values())
    arrays = {name: x if x.ndim == rank else expand_dims(x, range(rank - x.ndim)) for name, x in given.items()}
    for name, x in arrays.items():
        require_static(x, [-3, -1] if name in ("query", "key", "value") else [-3])
    aligned, batch = align(*arrays.values(), skip=3)
    arrays = dict(zip(arrays, aligned, strict=True))
    share_axis(arrays, {"query": -2}, {"mask": -2, "bias": -2})
    share_axis(arrays, {"key": -2, "value": -2}, {"mask": -1, "bias": -1})
    query, key, value = (arrays[name] for name in ("query", "key", "value"))
    options |= {name: raw(x)[..., 0, 0, 0] if name in ("lengths", "offset") else raw(x) for name, x in arrays.items()}
    sizes = true_sizes(batch[0] if batch else 1, query.shape[-2], key.shape[-2])
    result, scores = attend_plain(**options, sizes=sizes)
    rows = (*batch, *query.shape[-3:-1])
    return padded(result, (*rows, value.shape[-1])), None if scores is None else padded(scores, (*rows, key.shape[-2]))


def true_sizes(batch: Dim, queries: Dim, keys: Dim) -> Array | None:
    """The `sizes` of `attend_plain`. Where the result's padding can be seen, it is computed like the rest."""
    if not any(isinstance(size, Size) for size in (batch, queries, keys)):
        return None
    unlimited = jnp.iinfo(jnp.int32).max
    return on_device_together((batch, queries, keys) if active_trace().skips_padding else (unlimited, unlimited, keys))


def attend_plain(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    causal: bool = False,
    offset: ArrayLike = 0,
    window: Reach = (None, None),
    softcap: float | None = None,
    sink: ArrayLike | None = None,
    dead_rows: DeadRows = "zero",
    keep: ScoreStage | None = None,
    lengths: Array | None = None,
    sizes: Array | None = None,
    cached: bool = False,
    blanks: bool = False,
) -> tuple[Array, Array | None]:
    """`attention`, and its scores at the stage `keep`.

    `sink` is, for each head, the score of a key of value zero. `lengths`, of the shape [...], counts the keys that
    each sample may see. `sizes` are the true sizes of the first leading axis, of the queries and of the keys.
    `cached` says that the keys and values lie in memory as they are given, with their heads first. With `blanks`,
    the score of a masked key is its bias alone.
    """
    q, k, v = shapes = [jnp.shape(each) for each in (query, key, value)]
    dtype = jnp.result_type(query)
    _check(shapes, dtype, mask, bias, window)
    extras = [jnp.shape(each)[:-3] for each in (mask, bias) if each is not None]
    extras += [jnp.shape(each) for each in (offset, lengths) if each is not None]
    problem = Attention(
        q,
        k,
        v,
        leading=jnp.broadcast_shapes(q[:-3], k[:-3], v[:-3], *extras),
        dtype=dtype,
        has_one_dtype=dtype == jnp.result_type(key) == jnp.result_type(value),
        scale=1 / math.sqrt(max(q[-1], 1)) if scale is None else float(scale),
        causal=bool(causal),
        reach=(window[0], 0 if causal else window[1]),
        softcap=softcap,
        dead_rows=dead_rows,
        keep=keep,
        masked=any(each is not None for each in (mask, lengths, sizes)),
        biased=bias is not None,
        has_sink=sink is not None,
        starts_at_zero=isinstance(offset, int) and offset == 0,
        cached=cached,
        blanks=blanks,
    )
    operands: list[Any] = [query, key, value, mask, bias, offset, sink, lengths]  # jit makes arrays of them
    return _attend(AttentionOperands(*operands), sizes, problem=problem)


def _check(
    shapes: list[tuple[int, ...]], dtype: jnp.dtype, mask: ArrayLike | None, bias: ArrayLike | None, window: Reach
) -> None:
    q, k, v = shapes
    if min(map(len, shapes)) < 3 or q[-1] != k[-1] or k[-3:-1] != v[-3:-1]:
        raise ValueError(
            "query, key and value must be [..., heads, queries, size], [..., groups, keys, size] and "
            f"[..., groups, keys, value size], got {q}, {k} and {v}"
        )
    if q[-3] != k[-3] and (k[-3] == 0 or q[-3] % k[-3]):
        raise ValueError(f"the query's {q[-3]} heads must be a multiple of the key's {k[-3]}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"query must be floating-point, got {dtype}")
    if mask is not None and jnp.result_type(mask) != jnp.bool_:
        raise ValueError(f"mask must be boolean, got {jnp.result_type(mask)}; pass an additive mask as bias=")
    if len(window) != 2 or any(side is not None and side < 0 for side in window):
        raise ValueError(f"window must be two sizes, each None or at least 0, got {window}")
    scores = (*q[-3:-1], k[-2])
    for name, each in (("mask", mask), ("bias", bias)):
        shape = () if each is None else jnp.shape(each)
        if any(have not in (1, want) for have, want in zip(shape[::-1], scores[::-1], strict=False)):
            raise ValueError(f"{name} must broadcast to [..., heads, queries, keys] = {scores}, got {shape}")


@operator("problem")
def _attend(operands: AttentionOperands, sizes: Array | None, *, problem: Attention) -> tuple[Array, Array | None]:
    results = problem(*operands, sizes)
    return results if problem.keep else (results, None)
