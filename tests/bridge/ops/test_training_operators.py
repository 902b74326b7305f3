import numpy as np
import pytest

from onnx_bridge import BridgeError, to_jax
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    parse,
    reference_outputs,
    run,
    run_padded,
    single,
)

RNG = np.random.default_rng(0)
X, W, OTHER = (RNG.normal(size=shape).astype(np.float32) for shape in [(5, 3), (3, 2), (3, 2)])
OPTIMIZERS = [
    ("Adagrad", 1, {"decay_factor": 0.2, "epsilon": 0.01}),
    ("Adam", 2, {"alpha": 0.8, "beta": 0.95, "epsilon": 0.01, "norm_coefficient_post": 0.1}),
    ("Momentum", 1, {"alpha": 0.8, "beta": 0.6, "mode": "standard"}),
]


def optimizer(op_type, states, attributes, step):
    rng = np.random.default_rng(step)
    tensors = [rng.uniform(0.5, 1, shape).astype(np.float32) for _ in range(2 + states) for shape in [(3, 2), (5,)]]
    options = {"outputs": 2 + 2 * states, "domain": "ai.onnx.preview.training", "norm_coefficient": 0.3}
    return single(op_type, np.float32(0.1), step, *tensors, **options, **attributes)


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_optimizers(case, step):
    model, feed = optimizer(*case, step)
    assert_same(run_padded(model, feed, ["x2[0]", "x3[0]"]), reference_outputs(model, feed))


def test_an_update_is_differentiable_and_lowers():
    check_gradient(*optimizer(*OPTIMIZERS[1], 2))
    check_lowers(*optimizer(*OPTIMIZERS[1], 2))


def with_gradient(inputs, attributes, outputs="g"):
    declared = ", ".join(f"float[?, ?] {name}" for name in outputs.split(", "))
    return parse(f"""
        g (float[N, 3] x, float[3, 2] w, float[3, 2] other) => ({declared}) {{
            h = MatMul(x, w)
            t = Transpose(h)
            y = Mul(t, t)
            {outputs} = ai.onnx.preview.training.Gradient <{attributes}> ({inputs})
        }}""")


FEED = {"x": X, "w": W, "other": OTHER}


@pytest.mark.parametrize(
    ("inputs", "attributes", "outputs", "expected"),
    [
        ("w, x", 'xs=["w", "x"], y="y"', "g, dx", [2 * X.T @ X @ W, 2 * X @ W @ W.T]),
        ("other, x", 'xs=["w"], zs=["x"], y="y"', "g", [2 * X.T @ X @ OTHER]),
        ("x, other", 'xs=["x"], zs=["w"], y="y"', "g", [2 * X @ OTHER @ OTHER.T]),
        ("h", 'xs=["h"], y="y"', "g", [2 * X @ W]),
    ],
)
def test_gradient(inputs, attributes, outputs, expected):
    model = with_gradient(inputs, attributes, outputs)
    check(model, FEED, expected, weights=["w"])
    assert_same(run_padded(model, FEED), expected)


def test_gradient_through_a_branch():
    model = parse("""
        g (float[2] x, float[2] at, bool square) => (float[2] slope) {
            y = If (square) <
                then_branch = a () => (float[2] p) { p = Mul(x, x) },
                else_branch = b () => (float[2] q) { q = Add(x, x) }
            >
            slope = ai.onnx.preview.training.Gradient <xs=["x"], zs=["square"], y="y"> (at, square)
        }""")
    feed = {"x": np.float32([1, 1]), "at": np.float32([3, 4]), "square": np.array(True)}
    check(model, feed, [np.float32([6, 8])], weights=["x"])


def test_gradient_of_a_gradient():
    model = parse("""
        g (float x) => (float second) {
            square = Mul(x, x)
            cube = Mul(square, x)
            first = ai.onnx.preview.training.Gradient <xs=["x"], y="cube"> (x)
            second = ai.onnx.preview.training.Gradient <xs=["x"], y="first"> (x)
        }""")
    check(model, {"x": np.float32(2)}, [np.float32(12)])
    fn, params = to_jax(model)
    assert fn(params, {"x": np.float32(3)})["second"] == 18


@pytest.mark.parametrize(
    ("attributes", "message"),
    [('xs=["v"], y="y"', "no value named 'v'"), ('xs=["w"], y="z"', "'z' must"), ('xs=["w", "x"], y="y"', "got 1")],
)
def test_gradient_names_what_is_missing(attributes, message):
    with pytest.raises(BridgeError, match=message):
        run(with_gradient("w", attributes), FEED)
