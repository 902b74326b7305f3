"""Key/value caches of a fixed capacity: appending to one, and a decoder's attention over one."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.arithmetic import exact_divide
from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, fill, on_device, padded, raw, refit, replace, require_static, share_axis
from jaxops._core.rules import aware
from jaxops._kernels.cpu import cache as cpu
from jaxops._kernels.xla.cache import Rows, append
from jaxops._ops.attention import attend_plain, true_sizes
from jaxops._ops.rotary import rotary_embedding
from jaxops._primitives.attention import ScoreStage


@operator(padding=aware)
def cache_append(cache: TensorLike, new: TensorLike, start: TensorLike) -> Tensor:
    """`cache`, with the rows `new` from the row `start` on. Those that do not fit are dropped.

    Only those rows are written where the cache is donated to a `jit`, or is carried by a `lax.scan`.

    Args:
        cache: [batch, heads, capacity, size].
        new: [batch, heads, tokens, size].
        start: a scalar, or one for each sample.

    >>> jaxops.cache_append(jnp.zeros((1, 1, 4, 1)), jnp.ones((1, 1, 2, 1)), 1).ravel()
    Array([0., 1., 1., 0.], dtype=float32)
    """
    arrays = {"cache": as_tensor(cache), "new": as_tensor(new)}
    cache, new = arrays.values()
    for each in (cache, new):
        require_static(each, range(1, each.ndim, 2))
    if (cache.ndim, new.ndim) != (4, 4) or cache.shape[1::2] != new.shape[1::2]:
        raise ValueError(
            "cache and new must be [batch, heads, capacity, size] and [batch, heads, tokens, size], "
            f"got {cache.shape} and {new.shape}"
        )
    arrays["start"] = _vector(start, "start")
    share_axis(arrays, {"cache": 0, "new": 0}, {"start": 0})
    cache, new, starts = arrays.values()
    rows = Rows(*(_for_each(each, len(raw(cache))) for each in (raw(starts), on_device(new.shape[2]))))
    return padded(_append(raw(cache), raw(new).astype(cache.dtype), rows), cache.shape)


_append = operator("clears")(append)


def cached_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    cache: tuple[TensorLike, TensorLike],
    start: TensorLike,
    *,
    angles: tuple[TensorLike, TensorLike] | None = None,
    interleaved: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink: ArrayLike | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One step of a decoder: append the new keys and values to the cache, and attend causally to what it then holds.

    Returns the result, in the shape of `query`, and the new cache. On a CPU the step costs only what the cache
    holds, whatever its capacity. Tokens that do not fit the cache give NaN.

    Args:
        query: [batch, tokens, heads, size].
        key, value: [batch, tokens, groups, size]. Each group serves `heads // groups` adjacent heads.
        cache: the keys and the values, each [batch, groups, capacity, size].
        start: how many tokens the cache holds: a scalar, or one for each sample.
        angles: cosines and sines of [batch or 1, tokens, pairs], for `rotary_embedding` of `query` and `key`.
        interleaved: as in `rotary_embedding`.
        window: each token sees this many, itself included.
        scale, softcap: as in `attention`.
        sink: for each head, the score of a further key whose value is zero.

    >>> x, cache = jnp.ones((1, 1, 1, 2)), (jnp.zeros((1, 1, 8, 2)),) * 2
    >>> y, cache = jaxops.cached_attention(x, 0 * x, 2 * x, cache, 0)
    >>> y, cache = jaxops.cached_attention(x, 0 * x, 4 * x, cache, 1)
    >>> y.ravel()
    Array([3., 3.], dtype=float32)
    """
    decoding = Decoding(interleaved=interleaved, window=window, scale=scale, softcap=softcap, marks_overflow=True)
    cos, sin = angles or (None, None)
    y, keys, values, _ = decoding(query, key, value, *cache, start, cos=cos, sin=sin, sink=sink)
    return y, (keys, values)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """A decoder's step, with all the options of `cached_attention` and some more.

    Attributes:
        evicts: whether the cache keeps only the latest tokens, from its first row on. When it is full, it drops all
            but those that the window needs.
        clears: whether zeros must follow the cache's tokens, which takes a pass over all of it.
        bits: the width of the cache's codes, if it is quantised. Those of 4 bits are stored plus 8, two in a byte.
        keep: the stage at which to return the scores.
    """

    interleaved: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    causal: bool = True
    evicts: bool = False
    clears: bool = False
    marks_overflow: bool = False
    bits: int | None = None
    keep: ScoreStage | None = None

    def __call__(self, *arrays: TensorLike | None, **extras: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """`decode`, with these options."""
        return decode(*arrays, **extras, options=self)


class _Extras(NamedTuple):
    lengths: Array | None
    bias: Array | None
    sink: Array | None
    scales: tuple[Array, Array] | None
    sizes: Array | None


@operator("options", padding=aware)
def decode(
    query: TensorLike,
    key: TensorLike | None,
    value: TensorLike | None,
    keys: TensorLike,
    values: TensorLike,
    start: TensorLike,
    *,
    count: TensorLike | None = None,
    lengths: TensorLike | None = None,
    cos: TensorLike | None = None,
    sin: TensorLike | None = None,
    bias: TensorLike | None = None,
    sink: ArrayLike | None = None,
    scales: tuple[Array, Array] | None = None,
    options: Decoding,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`cached_attention` in full: the result, both caches and any scores.

    Args:
        key, value: None if `query` has their heads after its own.
        count: how many of each sample's tokens enter the cache. By default, all.
        lengths: how many tokens each sample may see. By default, `start + count`.
        bias: [batch or 1, heads or 1, tokens or 1, positions].
        scales: of the codes of the keys and of the values. They broadcast against the caches.
    """
    given = {"query": query, "key": key, "value": value, "keys": keys, "values": values, "cos": cos, "sin": sin}
    x: dict[str, Any] = {name: None if each is None else as_tensor(each) for name, each in given.items()}
    _check(x, options)
    vectors = {"start": start, "count": count, "lengths": lengths}
    x |= {name: None if each is None else _vector(each, name) for name, each in vectors.items()}
    x["bias"] = None if bias is None else as_tensor(bias)
    share_axis(x, dict.fromkeys(("query", "key", "value"), 1), {"cos": 1, "sin": 1, "bias": 2})
    share_axis(x, {"keys": 2, "values": 2})
    per_sample, shared = ("query", "key", "value", "keys", "values"), (*vectors, "cos", "sin", "bias")
    share_axis(x, dict.fromkeys(per_sample, 0), dict.fromkeys(shared, 0))
    (batch, tokens, *_), capacity = x["query"].shape, x["keys"].shape[2]
    rows = Rows(fill(x["start"], 0), on_device(tokens) if count is None else fill(x["count"], 0))
    step = cpu.Tokens(*(raw(x[name]) for name in given), rows)  # type: ignore[call-arg]
    sizes = true_sizes(batch, tokens, raw(x["keys"]).shape[2] if not options.marks_overflow else capacity)
    extras = _Extras(fill(x["lengths"], 0), raw(x["bias"]), None if sink is None else jnp.asarray(sink), scales, sizes)
    y, keys, values, scores = _decode(step, extras, options=options)
    caches = (padded(each, x[name].shape) for name, each in (("keys", keys), ("values", values)))
    kept = None if scores is None else padded(scores, (batch, scores.shape[1], tokens, scores.shape[3]))
    return padded(y, (batch, tokens, *y.shape[2:])), *caches, kept  # type: ignore[return-value]


def _vector(x: TensorLike, name: str) -> Tensor:
    if (x := as_tensor(x)).ndim > 1 or not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must be a whole number, or one for each sample, got {x.dtype}{list(x.shape)}")
    return x if x.ndim else raw(x).reshape(1)


def _for_each(x: Array, batch: int) -> Array:
    return jnp.broadcast_to(x.astype(np.int32), (batch,))


def _check(x: dict[str, Any], options: Decoding) -> None:
    query, keys = x["query"], x["keys"]
    shapes = {name: each.shape for name, each in x.items() if each is not None}
    if any(len(shape) != (3 if name in ("cos", "sin") else 4) for name, shape in shapes.items()):
        raise ValueError(f"the tokens and the caches must have 4 dimensions, and the angles 3, got {shapes}")
    for name in shapes:
        require_static(x[name], {"keys": [1, 3], "values": [1, 3], "cos": [2], "sin": [2]}.get(name, [2, 3]))
    groups, size = keys.shape[1], query.shape[3]
    heads = query.shape[2] - 2 * groups * (x["key"] is None)
    stored = (groups, size // 2 if options.bits == 4 else size)
    if any(x[name].shape[1::2] != stored for name in ("keys", "values")) or any(
        shapes[name][2:] != (groups, size) for name in ("key", "value") if name in shapes
    ):
        raise ValueError(f"the caches must be [batch, groups, capacity, {stored[1]}] for the new tokens, got {shapes}")
    if min(heads, groups) < 1 or heads % groups:
        raise ValueError(f"the query's {heads} heads must be a multiple of the cache's {groups}")
    if "cos" in shapes and 2 * shapes["cos"][2] > size:
        raise ValueError(f"a head of {size} features cannot turn by {shapes['cos'][2]} angles")
    if options.window is not None and options.window < 1:
        raise ValueError(f"window must be at least 1, got {options.window}")
    if options.evicts:
        require_static(keys, [2])
        if options.window is None or keys.shape[2] < options.window:
            raise ValueError(f"a cache that evicts must hold its window of {options.window}, got {keys.shape[2]} rows")


@operator("options", padding=None)  # so alike layers are traced once
def _decode(step: cpu.Tokens, extras: _Extras, *, options: Decoding) -> tuple[Array, Array, Array, Array | None]:
    (batch, tokens, *_), capacity = step.query.shape, step.keys.shape[2]
    starts, counts = (_for_each(each, batch) for each in step.rows[:2])
    ends = starts + counts
    lengths = ends if extras.lengths is None else _for_each(extras.lengths, batch)
    origins, evicted, is_staged = jnp.zeros_like(starts), None, options.evicts and tokens > 1
    if options.evicts:  # `origins` are the positions of the caches' first rows
        origins, last_origins = (_first_kept(each, capacity, options.window or 1) for each in (starts, ends))
        evicted = last_origins - origins
    if is_staged:  # the first tokens still see what the last ones evict
        longer = replace(step.keys.shape, 2, capacity + tokens)
        step = step._replace(keys=refit(step.keys, longer), values=refit(step.values, longer))
    elif evicted is not None:
        origins += evicted
    step = step._replace(rows=Rows(starts - origins, counts, None if is_staged else evicted))
    query, keys, values = _advance(step, extras, options)
    bias, key_capacity, sizes = extras.bias, keys.shape[2], extras.sizes
    if bias is not None:
        columns = origins[:, None, None, None] + lax.broadcasted_iota(np.int32, (1, 1, 1, key_capacity), 3)
        moved = jnp.take_along_axis(bias, columns, 3, mode="clip") if options.evicts else bias
        bias = refit(moved, replace(moved.shape, 3, key_capacity))
    read = [keys, values]
    if extras.scales is not None:
        read = [
            _decoded(each, scale, options.bits, query.dtype) for each, scale in zip(read, extras.scales, strict=True)
        ]
    y, scores = attend_plain(
        query.swapaxes(1, 2),
        *read,
        bias=bias,
        scale=options.scale,
        causal=options.causal,
        offset=starts - origins,
        window=(None if options.window is None else options.window - 1, None),
        softcap=options.softcap,
        sink=extras.sink,
        keep=options.keep,
        lengths=lengths - origins,
        sizes=sizes.at[2].set(key_capacity) if is_staged and sizes is not None else sizes,
        cached=True,
    )
    if is_staged:
        keep = jax.vmap(lambda cache, first: lax.dynamic_slice_in_dim(jnp.roll(cache, -first, 1), 0, capacity, 1))
        keys, values = keep(keys, evicted), keep(values, evicted)
    if options.marks_overflow:
        places = starts[:, None, None, None] + lax.broadcasted_iota(np.int32, (1, 1, tokens, 1), 2)
        fits = (places >= 0) & (places < (capacity if sizes is None else sizes[2]))
        y = jnp.where(fits | (places >= ends[:, None, None, None]), y, jnp.nan)
    return y.swapaxes(1, 2), keys, values, scores


def _first_kept(total: Array, capacity: int, window: int) -> Array:
    """The position of the oldest token that a cache which evicts holds, once it has seen `total`."""
    at_once = capacity - window + 1
    return (jnp.maximum(total - capacity, 0) + at_once - 1) // at_once * at_once


def _advance(step: cpu.Tokens, extras: _Extras, options: Decoding) -> cpu.Advanced:
    """Rotate the new tokens, and append them."""

    def definition(step: cpu.Tokens) -> cpu.Advanced:
        query, key, value = step[:3]
        if key is None or value is None:
            query, key, value = jnp.split(query, [step.heads, step.heads + step.keys.shape[1]], 2)
        if step.cos is not None and step.sin is not None:
            angles = step.cos[:, :, None], step.sin[:, :, None]
            query, key = (rotary_embedding(each, *angles, interleaved=options.interleaved) for each in (query, key))
        caches = []
        for cache, new, scale in zip(step[3:5], (key, value), extras.scales or (None, None), strict=True):
            new = new.swapaxes(1, 2)
            new = new.astype(cache.dtype) if scale is None else _encoded(new, scale, options.bits, cache.dtype)
            caches.append(append(cache, new, step.rows, clears=options.clears))
        return query, caches[0], caches[1]

    if extras.scales is not None or not cpu.suits(step):
        return definition(step)
    return cpu.advance(step, extras.sizes, definition, interleaved=options.interleaved, clears=options.clears)


def _encoded(x: Array, scale: Array, bits: int | None, dtype: np.dtype) -> Array:
    steps = exact_divide(x.astype(np.float32), scale)
    if jnp.issubdtype(dtype, jnp.floating):
        most = float(jnp.finfo(dtype).max)
        return jnp.clip(steps, -most, most).astype(dtype)
    half = 2 ** ((bits or 8) - 1)
    codes = jnp.clip(jnp.round(steps), -half, half - 1).astype(np.int32)
    return (codes[..., ::2] + 8 | codes[..., 1::2] + 8 << 4 if bits == 4 else codes).astype(dtype)


def _decoded(codes: Array, scale: Array, bits: int | None, dtype: np.dtype) -> Array:
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4 & 15], -1).reshape(*codes.shape[:-1], -1).astype(np.int8) - 8
    elif codes.dtype == np.uint8:
        codes = codes.astype(np.int8)
    return (codes.astype(np.float32) * scale).astype(dtype)
