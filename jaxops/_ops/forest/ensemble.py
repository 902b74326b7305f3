"""Forests from trees in the form in which scikit-learn keeps them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxops._core.choices import check_choice
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor
from jaxops._ops.forest.layout import LEQ, Trees, check_range
from jaxops._ops.forest.walk import SlotFormat, Slots, pack_slots, walk_forest

_AGGREGATES = {"sum": "SUM", "mean": "AVERAGE", "min": "MIN", "max": "MAX"}


class Tree(NamedTuple):
    """A decision tree, with one entry for each node in every array. Node 0 is the root.

    A row goes to the left child if `row[feature] <= threshold`. A leaf has a negative number as its left child.

    Attributes:
        values: [nodes] or [nodes, targets]. Only those of the leaves are read.
        missing_goes_left: whether NaN goes to the left child, for all nodes or for each.
    """

    features: ArrayLike
    thresholds: ArrayLike
    left: ArrayLike
    right: ArrayLike
    values: ArrayLike
    missing_goes_left: ArrayLike = False


class Forest:
    """Trees laid out for `tree_ensemble`. `aggregate` combines the leaves: "sum", "mean", "min" or "max"."""

    def __init__(self, trees: Sequence[Tree], *, aggregate: str = "sum") -> None:
        check_choice("aggregate", aggregate, _AGGREGATES)
        if not trees:
            raise ValueError("a forest needs at least one tree")
        checked = [_checked(tree, at) for at, tree in enumerate(trees)]
        if len(widths := {tree[4].shape[1] for tree in checked}) > 1:
            raise ValueError(f"all trees must have the same number of targets, got {sorted(widths)}")
        features, thresholds, left, right, values, missing = map(np.concatenate, zip(*checked, strict=True))
        sizes = [len(tree[0]) for tree in checked]
        starts, inner = np.cumsum(sizes) - sizes, left >= 0
        places = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner, dtype=np.int64))
        children = [places[(each + np.repeat(starts, sizes))[inner]] for each in (left, right)]
        branches = Trees.Branches(
            np.full(inner.sum(), LEQ), features[inner], thresholds[inner], missing[inner], *children
        )
        leaves, targets = values[~inner].shape
        voters, voted = np.indices((leaves, targets)).reshape(2, -1)
        votes = Trees.Votes(voters, voted, values[~inner].ravel())
        listed = Trees(branches, places[starts], votes, leaves)
        self._tables, self._walk = listed.lay_out(targets, _AGGREGATES[aggregate], lambda *_: None)
        self._packed: dict[SlotFormat, Slots] = {}

    def _slots(self, packing: SlotFormat) -> Slots:
        if packing not in self._packed:
            walk = self._walk
            slots = pack_slots(
                *self._tables, **packing._asdict(), has_equality=walk.has_equality, test_bits=walk.test_bits
            )
            with jax.ensure_compile_time_eval():
                self._packed[packing] = jax.tree.map(jnp.asarray, slots)
        return self._packed[packing]


def tree_ensemble(x: TensorLike, forest: Forest) -> Tensor:
    """The scores, [rows, targets], that `forest` gives the rows of `x`, [rows, features].

    Each comparison is exact, also where `x` has fewer digits than a threshold. The scores are float32, or float64
    if `x` is.

    >>> stump = jaxops.Tree(features=[1, 0, 0], thresholds=[0.5, 0, 0], left=[1, -1, -1], right=[2, -1, -1],
    ...                     values=[0, 10, 20])
    >>> jaxops.tree_ensemble(jnp.array([[9.0, 0.5], [9.0, 0.6]]), jaxops.Forest([stump, stump]))
    Array([[20.], [40.]], dtype=float32)
    """
    x = as_tensor(x)
    if x.ndim != 2:
        raise ValueError(f"x must have the shape [rows, features], got {x.shape}")
    return walk_forest(x, forest._slots(SlotFormat.for_input(x.dtype)), walk=forest._walk)


def _checked(tree: Tree, number: int) -> tuple[np.ndarray, ...]:
    features, left, right = (np.asarray(each, np.int64) for each in (tree.features, tree.left, tree.right))
    thresholds, values = np.asarray(tree.thresholds, np.float64), np.asarray(tree.values, np.float64)
    missing, count = np.asarray(tree.missing_goes_left, bool), left.size
    shapes = [each.shape for each in (features, thresholds, left, right)] + [
        values.shape[:1],
        missing.shape or (count,),
    ]
    if not values.size or set(shapes) != {(count,)}:
        raise ValueError(f"the arrays of tree {number} must have one entry for each node, got the shapes {shapes}")
    check_range(f"in tree {number}, the child", np.append(left[left >= 0], right[left >= 0]), count)
    return features, thresholds, left, right, values.reshape(count, -1), np.broadcast_to(missing, count)
