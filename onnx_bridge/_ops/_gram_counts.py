"""Counting n-grams by walking a trie from every position at once."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.extend import control, fill, padded
from onnx_bridge._graph.inputs import Tensor


def count_grams(
    x: Tensor, trie: Sequence[Array], *, unknown: int, longest: int, skips: int, halvings: int, width: int, binary: bool
) -> Tensor:
    """The `width` counts for a vector of words, or for each row of a matrix.

    Args:
        trie: four vectors with an entry for each node: where its children start, its last word, and the column and
            amount that it adds. Node `w` is the single word `w`. Siblings are adjacent and sorted.
        unknown: the node after the last word. It is a dead end, and stands for words outside the vocabulary.
        longest: the number of words in the longest n-gram.
        skips: how many words may lie between two of an n-gram.
        halvings: the steps that a binary search among siblings needs.
        binary: whether an n-gram counts once, however often it occurs.
    """
    starts, last_words, columns, amounts = trie
    words = jnp.atleast_2d(fill(x, unknown))
    rows, length = words.shape

    def child(nodes: Array, wanted: Array) -> Array:
        def halve(bounds: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], None]:
            low, high = bounds
            middle = (low + high) >> 1
            beyond = (low < high) & (last_words[middle] < wanted)
            return (jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)), None

        end = starts[nodes + 1]
        (found, _), _ = control.scan(halve, (starts[nodes], end), jnp.arange(halvings))
        return jnp.where((found < end) & (last_words[found] == wanted), found, unknown)

    reached = [words]
    if longest > 1 and words.size:
        strides = lax.iota(np.int32, min(skips + 1, length))[:, None] + 1
        nodes = jnp.broadcast_to(words[:, None], (rows, len(strides), length))
        for step in range(1, longest):
            ahead = lax.iota(np.int32, length)[None] + step * strides
            nodes = child(nodes, words.at[:, ahead].get(mode="fill", fill_value=unknown))
            reached.append(nodes.reshape(rows, -1))
    hits = jnp.concatenate(reached, 1)
    # A node that is no n-gram of the pool has a column beyond the last, and is dropped.
    cells = jnp.zeros((rows, width), np.float32).at[lax.iota(np.int32, rows)[:, None], columns[hits]]
    counts = (cells.set if binary else cells.add)(amounts[hits], mode="drop")
    return padded(counts, (x.shape[0], width)) if x.ndim == 2 else counts[0]
