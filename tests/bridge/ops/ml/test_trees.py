import jax
import numpy as np
import pytest
from onnx import numpy_helper

from jaxops._ops import row_blocks
from onnx_bridge import BridgeError, InferenceSession, to_jax
from tests.harness import assert_same, check, check_lowers, onnxruntime_outputs, run, run_padded, single

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Inputs and thresholds come from the same few values, so that ties are common.
VALUES = np.array([-np.inf, -2, -1e-45, -0.0, 0, 1e-45, 1, 2.5, np.inf, np.nan], np.float32)
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [1.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
ONE_OR_TWO = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
SIDES = np.array([[0], [2]], np.float32)


def tree_model(kind, x, **attributes):
    outputs, version = 1 + kind.endswith("Classifier"), 5 if kind == "TreeEnsemble" else 3
    return single(kind, x, outputs=outputs, domain="ai.onnx.ml", domain_version=version, **attributes)


def random_trees(rng, prefix, targets_of, *, trees=6, modes=MODES, least_weight=-1):
    nodes, votes = [], []

    def grow(tree, number, depth):
        if depth == 0 or rng.random() < 0.15:
            nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
            votes.extend((tree, number, target, rng.uniform(least_weight, 1)) for target in targets_of(tree))
            return
        test = int(rng.integers(4)), str(rng.choice(modes)), float(rng.choice(VALUES))
        nodes.append((tree, number, *test, 2 * number + 1, 2 * number + 2, int(rng.integers(2))))
        grow(tree, 2 * number + 1, depth - 1)
        grow(tree, 2 * number + 2, depth - 1)

    for tree in range(trees):
        grow(tree, 0, 5)
    names = [*STUMP, "nodes_missing_value_tracks_true"]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


def compare(model, feed):
    assert_same(run_padded(model, feed, ["x0[0]"]), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("seed", "dtype", "targets_of", "aggregate", "transform"),
    [
        (0, np.float32, lambda tree: range(3), "SUM", "NONE"),
        (1, np.float64, lambda tree: [tree % 3], "AVERAGE", "SOFTMAX"),
        (2, np.float32, lambda tree: [min(tree % 4, 1)], "MIN", "SOFTMAX_ZERO"),
        (3, np.float32, lambda tree: [0, 2], "MAX", "LOGISTIC"),
        (4, np.float32, lambda tree: [0], "SUM", "NONE"),
    ],
)
def test_regressor(seed, dtype, targets_of, aggregate, transform):
    rng = np.random.default_rng(seed)
    nodes, x = random_trees(rng, "target", targets_of), rng.choice(VALUES, (90, 4)).astype(dtype)
    options = {"aggregate_function": aggregate, "post_transform": transform}
    compare(*tree_model("TreeEnsembleRegressor", x, n_targets=3, **options, **nodes))


@pytest.mark.parametrize(
    ("labels", "targets_of", "least_weight", "options"),
    [
        ([5, 7], lambda tree: [0], -1, {"post_transform": "LOGISTIC", "base_values": [0.3]}),
        ([5, 7], lambda tree: [0], -1, {}),
        (["no", "yes"], lambda tree: [0], 0, {}),
        ([5, 7], lambda tree: [1], -1, {}),
        (["c", "a", "b"], range, 0, {"base_values": [0.1, 0.2, 0.9]}),
        ([9, 3, 2**40], lambda tree: [tree % 3], -1, {"post_transform": "SOFTMAX"}),
    ],
)
def test_classifier(labels, targets_of, least_weight, options):
    rng = np.random.default_rng(1)
    nodes = random_trees(rng, "class", targets_of, trees=len(labels), modes=MODES[:2], least_weight=least_weight)
    options = {**options, "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s": labels}
    compare(*tree_model("TreeEnsembleClassifier", rng.integers(-3, 4, (40, 4)), **nodes, **options))


def test_two_scored_classes_give_the_top_label():
    votes = {"class_treeids": [0] * 4, "class_nodeids": [1, 1, 2, 2], "class_ids": [0, 1, 0, 1]}
    weights = [0.75, 0.25, 0.25, 0.75]
    case = tree_model(
        "TreeEnsembleClassifier", SIDES, **STUMP, **votes, class_weights=weights, classlabels_int64s=[5, 7]
    )
    assert_same(run(*case), [np.array([5, 7]), np.float32(weights).reshape(2, 2)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float64_thresholds_compare_exactly(dtype):
    thresholds = [0.1, 0.7, 1.0, 1e300, -1e-300]
    tests = [(mode, threshold) for mode in MODES for threshold in thresholds]
    centres = np.array([0.1, 0.7, 1, 0, np.inf], dtype)
    x = np.concatenate([centres, *(np.nextafter(centres, dtype(side)) for side in (-np.inf, np.inf))])[:, None]
    nodes = {name: values * len(tests) for name, values in (STUMP | ONE_OR_TWO).items() if name != "nodes_values"}
    nodes |= {
        "nodes_treeids": np.repeat(range(len(tests)), 3).tolist(),
        "nodes_modes": [name for mode, _ in tests for name in (mode, "LEAF", "LEAF")],
        "nodes_values_as_tensor": numpy_helper.from_array(np.repeat([threshold for _, threshold in tests], 3)),
    }
    nodes["target_treeids"] = nodes["target_ids"] = np.repeat(range(len(tests)), 2).tolist()
    comparisons = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
    passed = np.concatenate([each(x.astype(np.float64), np.array(thresholds)) for each in comparisons], 1)
    check(*tree_model("TreeEnsembleRegressor", x, n_targets=len(tests), **nodes), [np.float32(2 - passed)])


def indexed_trees(dtype, sets):
    """A tree for each set, whose own target gets 1 for a member and 2 otherwise."""
    count = len(sets)
    return {
        "n_targets": count,
        "tree_roots": list(range(count)),
        "nodes_modes": numpy_helper.from_array(np.full(count, 6, np.uint8)),
        "nodes_splits": numpy_helper.from_array(np.zeros(count, dtype)),
        "nodes_featureids": [0] * count,
        "nodes_missing_value_tracks_true": [at % 2 for at in range(count)],
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "nodes_truenodeids": list(range(0, 2 * count, 2)),
        "nodes_falsenodeids": list(range(1, 2 * count, 2)),
        "leaf_targetids": np.repeat(range(count), 2).tolist(),
        "leaf_weights": numpy_helper.from_array(np.tile([1, 2], count).astype(dtype)),
        "membership_values": numpy_helper.from_array(np.concatenate([[*each, np.nan] for each in sets]).astype(dtype)),
    }


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_set_membership(dtype):
    rng = np.random.default_rng(0)
    sets = [rng.integers(-10, 10, size) for size in (1, 2, 0, 3, 7, 16, 0, 1)]
    x = np.append(np.arange(-11, 11, 0.5), np.nan).astype(dtype)[:, None]
    inside = np.concatenate([np.isin(x, each) | (np.isnan(x) & (at % 2 == 1)) for at, each in enumerate(sets)], 1)
    model, feed = tree_model("TreeEnsemble", x, **indexed_trees(dtype, sets))
    assert_same(run_padded(model, feed, ["x0[0]"]), [(2 - inside).astype(dtype)])


def test_shared_nodes_are_not_copied():
    depth = 60
    nodes = {
        "nodes_treeids": [0] * (depth + 1),
        "nodes_nodeids": list(range(depth + 1)),
        "nodes_featureids": [0] * (depth + 1),
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"],
        "nodes_values": [1.0] * (depth + 1),
    }
    nodes["nodes_truenodeids"] = nodes["nodes_falsenodeids"] = list(range(1, depth + 2))
    votes = {
        "target_treeids": [0, 0],
        "target_nodeids": [depth] * 2,
        "target_ids": [0, 0],
        "target_weights": [1.0, 2.0],
    }
    model, feed = tree_model("TreeEnsembleRegressor", SIDES, n_targets=1, base_values=[0.5], **nodes, **votes)
    assert_same(run(model, feed), [np.float32([[3.5], [3.5]])])


def test_a_forest_of_one_leaf():
    nodes = {name: values[1:2] for name, values in STUMP.items()} | {k: v[:1] for k, v in ONE_OR_TWO.items()}
    assert_same(run(*tree_model("TreeEnsembleRegressor", SIDES, n_targets=1, **nodes)), [np.float32([[1], [1]])])


@pytest.mark.parametrize("shape", [(0, 4), (4,), (50, 4)])
def test_any_number_of_rows(shape, monkeypatch):
    monkeypatch.setattr(row_blocks, "_CPU_BLOCK", 1)
    rng = np.random.default_rng(0)
    nodes = random_trees(rng, "target", lambda tree: [0, 1])
    model, feed = tree_model("TreeEnsembleRegressor", rng.choice(VALUES, shape), n_targets=2, **nodes)
    matrix = tree_model("TreeEnsembleRegressor", np.atleast_2d(feed["x0"]), n_targets=2, **nodes)
    assert_same(run_padded(model, feed), onnxruntime_outputs(*matrix))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_nodeids": [0, 1, 1]}, "same number"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_featureids": [3, 0, 0]}, "read 4 features, got 1"),
        ({"nodes_values": [1.0]}, "nodes_values must have 3 elements"),
        ({"nodes_modes": ["ABOUT", "LEAF", "LEAF"]}, "ABOUT"),
        ({"target_ids": [0, 1]}, "target 1"),
        ({"post_transform": "CUBE"}, "CUBE"),
    ],
)
def test_damaged_trees_are_refused(change, message):
    model, feed = tree_model("TreeEnsembleRegressor", SIDES, n_targets=1, **(STUMP | ONE_OR_TWO | change))
    with pytest.raises(BridgeError, match=message):
        InferenceSession(model).run(None, feed)


def test_to_jax_maps_over_rows_without_64_bit_mode():
    rng = np.random.default_rng(2)
    nodes, x = random_trees(rng, "target", lambda tree: [tree % 2]), rng.choice(VALUES, (20, 4))
    model, feed = tree_model("TreeEnsembleRegressor", x, n_targets=2, base_values=[0.1, 0.2], **nodes)
    fn, params = to_jax(model)
    mapped = jax.jit(jax.vmap(lambda row: fn(params, {"x0": row[None]})["y0"][0]))
    assert_same([mapped(x)], onnxruntime_outputs(model, feed))


def test_lowers():
    check_lowers(*tree_model("TreeEnsemble", SIDES, **indexed_trees(np.float32, [[1, 2, 3], [0]])))


def test_logistic_applies_to_a_single_target():
    model, feed = tree_model("TreeEnsembleRegressor", SIDES, **STUMP, **ONE_OR_TWO, post_transform="LOGISTIC")
    assert_same(run(model, feed), [1 / (1 + np.exp(-np.float32([[1], [2]])))])


@pytest.mark.parametrize(
    ("scored", "transform", "base"),
    [(0, "LOGISTIC", [0.0]), (0, "LOGISTIC", [-0.5]), (1, "LOGISTIC", [0.0]), (1, "SOFTMAX", [0.3, 0.0])],
)
def test_a_binary_label_is_the_more_probable_class(scored, transform, base):
    votes = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [scored] * 2, "class_weights": [0.2, 0.4]}
    options = {"classlabels_int64s": [0, 1], "post_transform": transform, "base_values": base}
    labels, probabilities = run(*tree_model("TreeEnsembleClassifier", SIDES, **STUMP, **votes, **options))
    assert labels.tolist() == probabilities.argmax(1).tolist()
