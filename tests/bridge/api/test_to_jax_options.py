"""`to_jax`'s float type, module names and frozen weights, and pickling its function."""

import operator
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxops
import onnx_bridge
from onnx_bridge import InputError, save, to_jax
from tests.harness import assert_same, classifier, onnxruntime_outputs, parse, with_weights

pytestmark = pytest.mark.unoptimised

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 3, 5, 5), np.float32)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def product_types(function, *arguments):
    """The element types that go into the products and convolutions of a lowered function."""
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    products = [
        line.rpartition(" : ")[2].partition("->")[0] for line in lines if "dot_general" in line or "convolution" in line
    ]
    return {each.rpartition("x")[2].strip(">) ") for line in products for each in line.split(", ")}


@pytest.mark.parametrize("trainable", [None, ["bias"]])
def test_bfloat16_throughout(trainable):
    fn, params = to_jax(classifier(), dtype=jnp.bfloat16, trainable=trainable)
    (expected,) = onnxruntime_outputs(classifier(), {"image": IMAGES})
    assert {weight.dtype for weight in params.values()} == {jnp.dtype(jnp.bfloat16)}
    logits = fn(params, {"image": IMAGES})["logits"]
    assert logits.dtype == jnp.bfloat16
    np.testing.assert_allclose(logits.astype(np.float32), expected, atol=0.02 * abs(expected).max())
    assert_same(fn(params, {"image": IMAGES.astype(jnp.bfloat16)})["logits"], logits, rtol=0, atol=0)
    with jaxops.use_platform("gpu"):
        assert product_types(fn, params, {"image": IMAGES}) == {"bf16"}


def test_float32_weights_get_float32_gradients_from_a_bfloat16_model():
    fn, params = to_jax(classifier(), dtype="bfloat16")
    master = jax.tree.map(lambda weight: weight.astype(np.float32), params)
    gradient = jax.eval_shape(jax.grad(lambda p: fn(p, {"image": IMAGES})["logits"].sum()), master)
    assert {each.dtype for each in gradient.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_masks_finite_and_angles_exact(dtype):
    model = parse("""g (float[2] x, int64[2] positions, int64[2] mask) => (y, z) <
        float[2] frequencies = {0.7, 0.3}, float one = {1}, float least = {-3.4028235e38}, float six = {6}, int64 trips = {2}> {
        place = Cast <to = 1> (positions)
        angle = Mul(place, frequencies)
        wave = Sin(angle)
        turned = Mul(x, wave)
        clipped = Clip(turned, "", six)
        zeros = Sub(place, place)
        y = Loop <body = b (int64 i, bool going, s) => (going, s2) { s2 = Add(s, clipped) }> (trips, "", zeros)
        shown = Cast <to = 1> (mask)
        hidden = Sub(one, shown)
        spread = Mul(hidden, x)
        bias = Mul(spread, least)
        z = Softmax(bias)
    }""")
    feed = {"x": np.float32([1, 1]), "positions": np.array([3001, 4093]), "mask": np.array([1, 0])}
    fn, params = to_jax(model, dtype=dtype)
    expected = [each.astype(dtype) for each in onnxruntime_outputs(model, feed)]
    assert_same(list(fn(params, feed).values()), expected, rtol=0.01, atol=0.01)


def test_a_float16_file_runs_in_float32():
    model = parse("""g (int64[1] x) => (y) <float16[2] w = {15360, 15360}> {
        half = Cast <to = 10> (x)
        y = Mul(half, w)
    }""")
    fn, params = to_jax(model, dtype=np.float32)
    assert_same(fn(params, {"x": np.array([100001])})["y"], np.float32([100001, 100001]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": jnp.int8}, "dtype must be bfloat16"),
        ({"dtype": "halfish"}, "dtype must be bfloat16"),
        ({"dtype": jnp.float64}, "jax_enable_x64"),
        ({"names": "module"}, "names must be 'file' or 'modules'"),
        ({"frozen": True}, "frozen must be 'constants' or 'arguments'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        to_jax(classifier(), **options)


def exported():
    """Named as PyTorch's two exporters name things."""
    model = parse("""g (float[n, 4, 1] x) => (y) {
        ["/layer1/layer1.0/conv/Conv"] a = Conv(x, "onnx::Conv_7", "onnx::Conv_8")
        b = Flatten(a)
        ["/encoder/layer.0/query/MatMul"] c = MatMul(b, "onnx::MatMul_812")
        ["/encoder/layer.0/query/MatMul_1"] d = MatMul(c, "onnx::MatMul_813")
        [node_MatMul_4] e = MatMul(d, val_5)
        [MatMul_9] f = MatMul(e, "onnx::MatMul_9")
        [Add_10] g = Add(f, "head.bias")
        y = MatMul(g, w)
    }""")
    model.graph.node[4].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'mlp', 'mlp.up', 'linear']")
    weights = {name: normal(4, 4) for name in ("onnx::MatMul_812", "onnx::MatMul_813", "val_5", "onnx::MatMul_9", "w")}
    weights |= {"onnx::Conv_7": normal(4, 4, 1), "onnx::Conv_8": normal(4), "head.bias": normal(4)}
    return with_weights(model, **weights)


def test_weights_are_named_after_their_modules_and_saved_under_the_file_s_names(tmp_path):
    model, x = exported(), normal(2, 4, 1)
    assert set(to_jax(model, names="modules")[1]) == {
        "layer1.0.conv.weight",
        "layer1.0.conv.bias",
        "encoder.layer.0.query.weight",
        "encoder.layer.0.query.weight_1",
        "mlp.up.weight",
        "head.weight",
        "head.bias",
        "w",
    }
    fn, params = to_jax(model, names="modules", trainable=lambda name: "query" in name)
    params = {name: (2 * weight).astype(jnp.bfloat16) for name, weight in params.items()}
    save(model, params, tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert [(each.name, each.data_type) for each in tuned.graph.initializer] == [
        (each.name, 1) for each in model.graph.initializer
    ]
    params = {name: weight.astype(np.float32) for name, weight in params.items()}
    assert_same([fn(params, {"x": x})["y"]], onnxruntime_outputs(tuned, {"x": x}), atol=1e-3)
    with pytest.raises(InputError, match="one weight twice"):
        save(model, params | {"onnx::MatMul_812": normal(4, 4)}, tmp_path / "twice.onnx")


def test_a_test_that_picks_nothing_warns():
    with pytest.warns(UserWarning, match='picks no weight.*onnx::MatMul_812.*names="modules"') as caught:
        assert to_jax(exported(), trainable=lambda name: "query" in name)[1] == {}
    assert caught[0].filename == __file__


def test_frozen_weights_as_arguments_stay_out_of_the_program():
    model = parse("g (float[n, 64] x) => (y) { h = MatMul(x, big)\n y = Add(h, bias) }")
    model, inputs = with_weights(model, big=normal(64, 64), bias=normal(64)), {"x": normal(2, 64)}

    def apply(fn, params):
        return fn(params, inputs)["y"]

    baked, params = to_jax(model, trainable=["bias"])
    passed, _ = to_jax(model, trainable=["bias"], frozen="arguments")
    assert (jax.tree.leaves(baked), [each.shape for each in jax.tree.leaves(passed)]) == ([], [(64, 64)])
    lowered = jax.jit(apply).lower(passed, params)
    assert len(lowered.as_text()) < 64 * 64 * 4
    compiled = lowered.compile()
    assert_same([compiled(passed, params)], onnxruntime_outputs(model, inputs))
    assert_same(compiled(jax.tree.map(jnp.zeros_like, passed), params)[0], params["bias"])


def test_the_function_reaches_another_process(tmp_path):
    scope = onnx_bridge.CustomOps()
    onnx_bridge.register_op("Relu", operator.abs, scope=scope)
    fn, params = to_jax(classifier(), trainable=["bias"], custom_ops=scope, dtype=jnp.bfloat16, frozen="arguments")
    expected = fn(params, {"image": IMAGES})["logits"]
    (tmp_path / "job").write_bytes(pickle.dumps((fn, params, {"image": IMAGES})))
    program = """
import pickle
fn, *arguments = pickle.load(open("job", "rb"))
pickle.dump(fn(*arguments), open("answer", "wb"))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same(pickle.loads((tmp_path / "answer").read_bytes())["logits"], expected, rtol=0, atol=0)
