import numpy as np
import pytest

import jaxops

STUMP = jaxops.Tree([1, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, 10, 20])


def random_tree(rng, splits):
    left, right = [-1], [-1]
    for _ in range(splits):
        leaf = rng.choice(np.flatnonzero(np.array(left) < 0))
        left[leaf], right[leaf] = len(left), len(left) + 1
        left, right = left + [-1, -1], right + [-1, -1]
    count = len(left)
    features, thresholds = rng.integers(3, size=count), rng.integers(-2, 3, count) / 2
    return jaxops.Tree(features, thresholds, left, right, rng.standard_normal((count, 2)), rng.random(count) < 0.5)


def leaf_values(tree, row):
    node = 0
    while tree.left[node] >= 0:
        value = row[tree.features[node]]
        goes_left = tree.missing_goes_left[node] if np.isnan(value) else value <= tree.thresholds[node]
        node = (tree.left if goes_left else tree.right)[node]
    return tree.values[node]


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_a_forest_agrees_with_walking_each_tree(rng, aggregate):
    trees = [random_tree(rng, splits) for splits in (0, 1, 5, 12)]
    x = rng.choice(np.float32([-1, -0.5, 0, 0.25, 1, np.nan]), (40, 3))
    expected = getattr(np, aggregate)([[leaf_values(tree, row) for row in x] for tree in trees], 0)
    np.testing.assert_allclose(jaxops.tree_ensemble(x, jaxops.Forest(trees, aggregate=aggregate)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([], "at least one tree"),
        ([STUMP._replace(thresholds=[0.5])], "tree 0 must have one entry for each node"),
        ([STUMP, STUMP._replace(right=[3, -1, -1])], "in tree 1, the child 3 is outside"),
        ([STUMP._replace(left=[0, -1, -1])], "cycle"),
        ([STUMP, STUMP._replace(values=np.ones((3, 2)))], "same number of targets"),
    ],
)
def test_malformed_trees_are_refused(trees, message):
    with pytest.raises(ValueError, match=message):
        jaxops.Forest(trees)
