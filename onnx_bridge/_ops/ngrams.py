"""TfIdfVectorizer: its pool of n-grams becomes a trie at load."""

import itertools
from collections.abc import Mapping

import numpy as np
from jax import Array

from jaxops.extend import check_choice
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.types import HostArray
from onnx_bridge._ops._gram_counts import count_grams
from onnx_bridge._ops.ml.lookup import find

Gram = tuple[int, ...]


def _trie(outputs: Mapping[Gram, int], words: int) -> tuple[HostArray, HostArray, HostArray]:
    """The `starts` and `last_words` that `count_grams` takes, and each node's value in `outputs` or else -1."""
    longer = {gram[:length] for gram in outputs for length in range(2, len(gram) + 1)}
    nodes = [(word,) for word in range(words + 1)] + sorted(longer, key=lambda gram: (len(gram), gram))
    numbers = dict(zip(nodes, itertools.count()))
    parents = [numbers[gram[:-1]] for gram in nodes[words + 1 :]]
    starts = words + 1 + np.searchsorted(parents, np.arange(len(nodes) + 1))
    last_words, values = [gram[-1] for gram in nodes], [outputs.get(gram, -1) for gram in nodes]
    return starts.astype(np.int32), np.array(last_words, np.int32), np.array(values)


@rewrite("TfIdfVectorizer", since=9, differentiable=False)
def tf_idf_vectorizer(
    b: Builder,
    x: str,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> str:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if bool(pool_int64s) == bool(pool_strings):
        raise ValueError("exactly one of pool_int64s and pool_strings must be set")
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError(f"there are no n-grams of {min_gram_length} to {max_gram_length} with {max_skip_count} skips")
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    vocabulary, words = np.unique(pool, return_inverse=True)
    grams: list[Gram] = []
    for length, (start, stop) in enumerate(itertools.pairwise((*ngram_counts, len(pool))), 1):
        if not 0 <= start <= stop or (stop - start) % length:
            raise ValueError(f"ngram_counts {ngram_counts} do not divide a pool of {len(pool)} into whole n-grams")
        grams += map(tuple, words[start:stop].reshape(-1, length).tolist())
    if not grams or len(ngram_indexes) != len(grams) or len(weights) not in (0, len(grams)):
        raise ValueError(f"it has {len(grams)} n-grams, {len(ngram_indexes)} ngram_indexes and {len(weights)} weights")
    if min(ngram_indexes) < 0 or (width := max(ngram_indexes) + 1) >= 2**31:
        raise ValueError(f"ngram_indexes must be columns, got {min(ngram_indexes)} to {max(ngram_indexes)}")
    outputs = {gram: at for at, gram in enumerate(grams) if min_gram_length <= len(gram) <= max_gram_length}
    starts, last_words, in_pool = _trie(outputs, len(vocabulary))
    columns = np.array([*ngram_indexes, width], np.int32)[in_pool]
    amounts = np.array(weights if weights and mode != "TF" else [1] * len(grams), np.float32)[in_pool]
    return b.add(
        "jaxops::CountGrams",
        find(b, x, vocabulary),
        *map(b.constant, (starts, last_words, columns, amounts)),
        unknown=len(vocabulary),
        longest=max(map(len, outputs), default=1),
        skips=max_skip_count,
        halvings=int(np.diff(starts).max()).bit_length(),
        width=width,
        binary=mode == "IDF",
    )


@op("jaxops::CountGrams", differentiable=False)
def counted_grams(
    x: Tensor,
    starts: Array,
    last_words: Array,
    columns: Array,
    amounts: Array,
    *,
    unknown: int,
    longest: int,
    skips: int,
    halvings: int,
    width: int,
    binary: bool,
) -> Tensor:
    if x.ndim > 2:
        raise ValueError(f"the input must have the shape [C] or [N, C], got {list(x.shape)}")
    trie = starts, last_words, columns, amounts
    return count_grams(
        x, trie, unknown=unknown, longest=longest, skips=skips, halvings=halvings, width=width, binary=binary
    )
