"""The three tree ensemble operators: reading their attributes, and finishing their scores."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops.extend import Trees, check_choice
from onnx_bridge._graph.inputs import HostValue, Tensor
from onnx_bridge._graph.limits import check_tensor_size
from onnx_bridge._graph.nodes import Attribute, Builder
from onnx_bridge._graph.registry import Attributes, op, rewrite
from onnx_bridge._graph.types import HostArray
from onnx_bridge._ops.ml.lookup import take
from onnx_bridge._ops.ml.rows import as_rows, row_by_row
from onnx_bridge._ops.ml.scores import TRANSFORMS, both_classes, class_labels, top_class, transformed
from onnx_bridge._tracing import trace

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of TreeEnsemble's codes
_LEAF = -1
_MODE_CODES = {"LEAF": _LEAF} | {
    f"BRANCH_{name}": at for at, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
}


def _column(attributes: Attributes, name: str, length: int | None = None, dtype: DTypeLike = np.int64) -> HostArray:
    """A list attribute, or the tensor that stands in for it."""
    if name in attributes and f"{name}_as_tensor" in attributes and len(attributes[name]):
        raise ValueError(f"only one of {name} and {name}_as_tensor may be set")
    values = np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()
    if length is not None and len(values) != length:
        raise ValueError(f"{name} must have {length} elements, got {len(values)}")
    return values


def _check_below(what: str, numbers: HostArray, count: int) -> None:
    if wrong := numbers[(numbers < 0) | (numbers >= count)].tolist():
        raise ValueError(f"{what} {wrong[0]} is outside the range from 0 to {count - 1}")


def _missing_is_true(attributes: Attributes, count: int) -> HostArray:
    name = "nodes_missing_value_tracks_true"
    return _column(attributes, name, count) != 0 if attributes.get(name) else np.zeros(count, bool)


def _numbered_trees(attributes: Attributes, prefix: str) -> Trees:
    """The older operators' trees, whose nodes refer to each other by tree and node number."""
    names = attributes.get("nodes_modes", ())
    for name in set(names):
        check_choice("a node's mode", name, _MODE_CODES)
    if not (count := len(names)):
        raise ValueError("it has no nodes")
    modes = np.fromiter(map(_MODE_CODES.__getitem__, names), np.int64, count)
    trees, numbers = _column(attributes, "nodes_treeids", count), _column(attributes, "nodes_nodeids", count)
    inner = modes != _LEAF
    places = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner))
    tree_ids, node_ids = np.unique(trees), np.unique(numbers)

    def key(tree: HostArray, number: HostArray) -> HostArray:
        return np.searchsorted(tree_ids, tree) * len(node_ids) + np.searchsorted(node_ids, number)

    keys, order = np.unique(key(trees, numbers), return_index=True)
    if len(keys) != count:
        raise ValueError("two nodes of one tree have the same number")

    def locate(tree: HostArray, number: HostArray) -> HostArray:
        at = order[np.minimum(np.searchsorted(keys, key(tree, number)), count - 1)]
        if (absent := (trees[at] != tree) | (numbers[at] != number)).any():
            raise ValueError(f"tree {tree[absent][0]} has no node {number[absent][0]}")
        return places[at]

    branches = Trees.Branches(
        modes[inner],
        _column(attributes, "nodes_featureids", count)[inner],
        _column(attributes, "nodes_values", count, np.float64)[inner],
        _missing_is_true(attributes, count)[inner],
        locate(trees[inner], _column(attributes, "nodes_truenodeids", count)[inner]),
        locate(trees[inner], _column(attributes, "nodes_falsenodeids", count)[inner]),
    )
    # A tree's root is the first of its nodes that is nobody's child.
    is_child = np.zeros(count, bool)
    is_child[branches.if_true] = is_child[branches.if_false] = True
    candidates = np.argsort(is_child[places], kind="stable")
    roots = places[candidates[np.unique(trees[candidates], return_index=True)[1]]]
    targets = _column(attributes, f"{prefix}_ids")
    voters = locate(*(_column(attributes, f"{prefix}_{name}", len(targets)) for name in ("treeids", "nodeids")))
    weights = _column(attributes, f"{prefix}_weights", len(targets), np.float64)
    at_leaf = voters < 0  # old converters gave weights to inner nodes too, where no walk ends
    votes = Trees.Votes(~voters[at_leaf], targets[at_leaf], weights[at_leaf])
    return Trees(branches, roots, votes, count - len(branches.modes))


def _indexed_trees(attributes: Attributes) -> Trees:
    """TreeEnsemble's trees, whose branches and leaves are listed apart."""
    modes, targets = _column(attributes, "nodes_modes"), _column(attributes, "leaf_targetids")
    count, roots = len(modes), _column(attributes, "tree_roots")
    _check_below("the root", roots, count)
    if not roots.size:
        raise ValueError("it has no trees")

    def children(side: str) -> HostArray:
        places = _column(attributes, f"nodes_{side}nodeids", count)
        is_leaf = _column(attributes, f"nodes_{side}leafs", count) != 0
        _check_below("the leaf", places[is_leaf], len(targets))
        _check_below("the node", places[~is_leaf], count)
        return np.where(is_leaf, ~places, places)

    branches = Trees.Branches(
        modes,
        _column(attributes, "nodes_featureids", count),
        _column(attributes, "nodes_splits", count, np.float64),
        _missing_is_true(attributes, count),
        children("true"),
        children("false"),
    )
    votes = Trees.Votes(np.arange(len(targets)), targets, _column(attributes, "leaf_weights", len(targets), np.float64))
    return Trees(branches, roots, votes, len(targets))


def _walk(b: Builder, x: str, trees: Trees, targets: int, aggregate: str, members: HostArray | None = None) -> str:
    if targets < 1:
        raise ValueError(f"n_targets must be positive, got {targets}")
    tables, walk = trees.lay_out(targets, aggregate, check_tensor_size, members)
    return b.add("jaxops::WalkForest", x, *map(b.constant, tables), walk=walk)


@op("jaxops::WalkForest", heavy=True, differentiable=False)
def walk_forest(x: Tensor, *tables: HostValue, walk: Callable[..., Tensor]) -> Tensor:
    return walk(as_rows(x), tables)


def _base_values(b: Builder, base: HostArray, count: int) -> str:
    if len(base) not in (0, count):
        raise ValueError(f"base_values must have {count} elements, got {len(base)}")
    return b.constant(base[None]) if base.size else ""


def _with_base(scores: Array, base: HostArray | None) -> Array:
    return scores if base is None else scores + trace.to_device(base.astype(scores.dtype))


def _transformed(scores: Array, transform: str) -> Array:
    """Unlike the other models, a forest applies LOGISTIC to a lone column too."""
    return jax.nn.sigmoid(scores) if transform == "LOGISTIC" else transformed(scores, transform)


@rewrite("ai.onnx.ml::TreeEnsemble", since=5, differentiable=False)
def tree_ensemble(
    b: Builder,
    x: str,
    *,
    n_targets: int | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **nodes: Attribute,
) -> str:
    check_choice("aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    trees = _indexed_trees(nodes)
    targets = int(trees.votes.targets.max(initial=0)) + 1 if n_targets is None else n_targets
    members = _column(nodes, "membership_values", dtype=np.float64)
    scores = _walk(b, x, trees, targets, _AGGREGATES[aggregate_function], members)
    return b.add("jaxops::ForestRegress", scores, "", x, transform=TRANSFORMS[post_transform])


@rewrite("ai.onnx.ml::TreeEnsembleRegressor", differentiable=False)
def tree_ensemble_regressor(
    b: Builder,
    x: str,
    *,
    n_targets: int | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Attribute,
) -> str:
    check_choice("aggregate_function", aggregate_function, _AGGREGATES)
    check_choice("post_transform", post_transform, TRANSFORMS)
    trees = _numbered_trees(nodes, "target")
    targets = int(trees.votes.targets.max(initial=0)) + 1 if n_targets is None else n_targets
    scores = _walk(b, x, trees, targets, aggregate_function)
    base = _base_values(b, _column(nodes, "base_values", dtype=np.float64), targets)
    return b.add("jaxops::ForestRegress", scores, base, transform=post_transform)


@op("jaxops::ForestRegress", differentiable=False)
def forest_regress(scores: Tensor, base: HostValue | None, like: Tensor | None = None, *, transform: str) -> Tensor:
    result = row_by_row(lambda rows: _transformed(_with_base(rows, base), transform), scores)
    return result.astype(np.float32 if like is None else like.dtype)


@rewrite("ai.onnx.ml::TreeEnsembleClassifier", differentiable=False)
def tree_ensemble_classifier(
    b: Builder,
    x: str,
    *,
    classlabels_int64s: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    post_transform: str = "NONE",
    **nodes: Attribute,
) -> tuple[str, str]:
    check_choice("post_transform", post_transform, TRANSFORMS)
    labels, trees = class_labels(classlabels_int64s, classlabels_strings), _numbered_trees(nodes, "class")
    votes, base = trees.votes, _column(nodes, "base_values", dtype=np.float64)
    count, deciding = len(labels), None
    if count == 2 and votes.targets.size and votes.targets.min() == votes.targets.max():
        # A binary model that scores one class. Exporters call it class 0, although it speaks for the second label.
        deciding = int(votes.targets[0])
        count = 1 if deciding == 0 and len(base) < 2 else 2
    if count == 2 and len(base) == 1:
        base = np.append(base, 0)
    chosen, scores = b.add_many(
        "jaxops::ForestClassify",
        [_walk(b, x, trees, count, "SUM"), _base_values(b, base, count)],
        2,
        deciding=deciding,
        margin=bool((votes.weights < 0).any()),
        transform=post_transform,
    )
    return take(b, chosen, labels), scores


@op("jaxops::ForestClassify", padding=row_by_row, differentiable=False)
def forest_classify(
    scores: Array, base: HostValue | None, *, deciding: int | None, margin: bool, transform: str
) -> tuple[Array, Array]:
    """`deciding` is the column that alone picks the label, as a `margin` or else as a probability.

    Where the transform makes probabilities, the label is always the most probable class.
    """
    scores = _with_base(scores, base)
    if deciding is None or (scores.shape[1] == 2 and transform in ("LOGISTIC", "SOFTMAX")):
        return top_class(scores), _transformed(scores, transform).astype(jnp.float32)
    if scores.shape[1] == 2 and transform == "SOFTMAX_ZERO":
        probabilities = transformed(scores, transform)
        return top_class(probabilities), probabilities.astype(jnp.float32)
    chosen = (scores[:, deciding] > (0 if margin or transform == "LOGISTIC" else 0.5)).astype(np.int32)
    scores = both_classes(scores, transform, margin=margin) if scores.shape[1] == 1 else transformed(scores, transform)
    return chosen, scores.astype(jnp.float32)
