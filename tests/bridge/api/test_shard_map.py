"""Everything that loops or branches works under `jax.shard_map` with its default checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from onnx_bridge import to_jax
from tests.harness import assert_same, classifier, parse

pytestmark = pytest.mark.unoptimised

RNG = np.random.default_rng(0)
ROWS = RNG.standard_normal((4, 3), np.float32)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def check_mapped(function, shared, x, *, gradient=True):
    """`function(shared, x)` on two devices, each with half of `x`, gives what it does on each half in turn."""
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))

    def in_turn(shared, x):
        halves = jax.lax.map(lambda half: function(shared, half), x.reshape(2, -1, *x.shape[1:]))
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), halves)

    def results(run):
        def loss(shared, x):
            outputs = run(shared, x)
            return sum(jnp.sum(y**2) for y in jax.tree.leaves(outputs) if y.dtype.kind == "f"), outputs

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True) if gradient else run)

    with jax.set_mesh(mesh):
        actual = results(mapped)(shared, jax.device_put(x, P("data")))
    assert_same(jax.tree.leaves(actual), jax.tree.leaves(results(in_turn)(shared, x)), rtol=1e-3, atol=1e-4)


def check_model(model, x=ROWS, *, gradient=True, **options):
    fn, params = to_jax(model, **options)
    check_mapped(lambda params, x: fn(params, {model.graph.input[0].name: x}), params, x, gradient=gradient)


def test_recurrent_layers():
    def layers(weights, x):
        runs = zip((jaxops.rnn, jaxops.gru, jaxops.lstm), weights, strict=True)
        return [layer(x.swapaxes(0, 1), *pair)[1] for layer, pair in runs]

    check_mapped(layers, [(normal(3, 4 * gates), normal(4, 4 * gates)) for gates in (1, 3, 4)], normal(4, 5, 3))


def test_regions_and_suppression():
    boxes = np.float32([[0, 0, 3, 3], [0, 0, 3, 3.2], [2, 2, 4, 4]])

    def detect(boxes, x):
        pooled = jaxops.roi_align(x, boxes, jnp.zeros(3, int), output_size=(2, 2))
        kept = jaxops.non_max_suppression(boxes, pooled.mean((1, 2, 3)))
        return pooled, jnp.where(kept.mask(), kept.data, -1)

    check_mapped(detect, boxes, normal(2, 2, 5, 5))


def test_a_model_whose_layers_have_kernels_of_our_own():
    check_model(classifier(), normal(4, 3, 5, 5))
    check_model(classifier(), normal(4, 3, 5, 5), trainable=["bias"])  # the other weights are packed


CONTROL = """g (float[n, 3] x) => (y) <float[3] w = {1, 2, 3}, int64 trips = {3}, float zero = {0}, float limit = {40}> {
    size = Shape(x)
    zeros = ConstantOfShape(size)
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    chosen = If <then_branch = t () => (a) { a = Mul(x, w) }, else_branch = e () => (b) { b = Identity(zeros) }> (positive)
    y, late = Loop <body = b (int64 i, bool going, s, r) => (more, s2, r2) {
        s2 = Add(s, r)
        r2 = Add(chosen, x)
        %s
    }> (%s, "", zeros, zeros)
}"""


def test_a_branch_and_a_counted_loop():
    check_model(parse(CONTROL % ("more = Identity(going)", "trips")))


def test_a_loop_that_ends_at_another_step_on_each_device():
    ends = "size2 = ReduceL1 <keepdims = 0> (s2)\nmore = Less(size2, limit)"
    check_model(parse(CONTROL % (ends, '""')), gradient=False)
    check_model(parse(CONTROL % (ends, "trips")))


@pytest.mark.parametrize(
    "node",
    [
        """y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [1, 0, 0], nodes_values = [0.0, 0.0, 0.0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [3.0, 5.0]> (x)""",
        """label, y = ai.onnx.ml.SVMClassifier <classlabels_ints = [0, 1], vectors_per_class = [1, 1], rho = [0.1],
            support_vectors = [1.0, 0.0, 2.0, 0.0, 1.0, 1.0], coefficients = [1.0, -1.0], prob_a = [-1.0], prob_b = [0.0]> (x)""",
        "whole = Cast <to = 6> (x)\npower = Abs(whole)\nthree = Constant <value = int32 {3}> ()\ny = Pow(three, power)",
    ],
    ids=["trees", "svm", "power"],
)
def test_other_operators_that_loop(node):
    check_model(parse(f"g (float[n, 3] x) => (y) {{ {node} }}"), gradient=False)
