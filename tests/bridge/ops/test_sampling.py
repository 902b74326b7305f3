"""Without a seed a session draws afresh, so each bound on a statistic is six standard deviations wide."""

import math

import jax
import numpy as np
import pytest
from onnx import TensorProto as T

import onnx_bridge
from tests.bridge.side_by_side import side_by_side
from tests.harness import assert_same, check_gradient, check_lowers, parse, run, run_padded, single

COUNT = 40000


def assert_frequency(events, chance):
    assert abs(events.mean() - chance) <= 6 * math.sqrt(chance * (1 - chance) / events.size)


def test_distributions():
    nodes = [
        ("RandomNormalLike", "p", {"mean": 2.0, "scale": 3.0, "dtype": T.DOUBLE, "seed": 3.0}),
        ("RandomUniformLike", "p", {"low": -1.0, "high": 3.0, "dtype": T.FLOAT16}),
        ("Bernoulli", "p", {"dtype": T.BOOL}),
        ("Multinomial", "logits", {"sample_size": COUNT}),
    ]
    chances, classes = np.float32([0, 0.2, 1]), np.float32([[0.1, 0.6, 0, 0.3, 0], [0, 0, 0.5, 0.25, 0.25]])
    with np.errstate(divide="ignore"):
        model, feed = side_by_side(nodes, p=np.tile(chances, (COUNT, 1)), logits=np.log(classes) + 200)
    results = run_padded(model, feed, ["p[0]", "p[1]", "logits[0]", "logits[1]"])
    assert [y.dtype for y in results] == [np.float64, np.float16, bool, np.int32]
    normal, uniform, coins, drawn = results
    for z in (-2, 0, 1):
        assert_frequency(normal < 2 + 3 * z, (1 + math.erf(z / math.sqrt(2))) / 2)
    assert_frequency((normal[:, 0] < 2) == (normal[:, 1] < 2), 0.5)
    assert uniform.min() >= -1 and uniform.max() < 3
    assert_frequency(uniform < 0, 0.25)
    for column, chance in zip(coins.T, chances, strict=True):
        assert_frequency(column, chance)
    for (row, chosen), chance in np.ndenumerate(classes):
        assert_frequency(drawn[row] == chosen, chance)


def test_only_a_seed_repeats():
    session = onnx_bridge.InferenceSession(
        parse("""g () => (a, b, c, d) {
            a = RandomUniform <shape = [2, 8]> ()
            b = RandomUniform <shape = [2, 8]> ()
            c = RandomNormal <shape = [2, 8], seed = 1.0> ()
            d = RandomNormal <shape = [2, 8], seed = 1.5> ()
        }""")
    )
    first, second = session.run(None, {}), session.run(None, {})
    assert_same(first[2:], second[2:], 0, 0)
    assert len({y.tobytes() for y in (*first, *second)}) == 6


def test_padding_does_not_change_a_seeded_draw(rng):
    nodes = [("Bernoulli", "x", {"seed": 7.0})]
    nodes += [("Multinomial", "logits", {"seed": 7.0, "sample_size": 9})]
    x = rng.uniform(size=(3, 5, 6)).astype(np.float32)
    model, feed = side_by_side(nodes, x=x, logits=x[0])
    assert_same(run_padded(model, feed, ["x[0]", "x[1]", "x[2]", "logits[0]"]), run(model, feed))


def test_dropout_chosen_at_run_time():
    x = np.full(COUNT, 3, np.float32)
    model, feed = single("Dropout", x, np.float32(0.25), True, outputs=2)
    session = onnx_bridge.InferenceSession(model)
    y, mask = session.run(None, feed)
    assert_frequency(mask, 0.75)
    assert_same(y, np.float32(4) * mask)
    assert_same(session.run(None, {**feed, "x2": np.array(False)}), [x, np.ones(COUNT, bool)], 0, 0)
    with pytest.raises(onnx_bridge.BridgeError, match="ratio must be"):
        session.run(None, {**feed, "x1": np.array(1, np.float32)})


@pytest.mark.parametrize(
    ("opset", "attributes", "mask"),
    [(6, {"is_test": 1}, np.float32), (7, {"ratio": 0.3}, np.float32), (10, {}, bool), (22, {}, bool)],
)
def test_inference_dropout_needs_no_key(opset, attributes, mask):
    x = np.float32([1, -2, 3])
    model, feed = single("Dropout", x, outputs=2, opset=opset, **attributes)
    assert_same(run_padded(model, feed, ["x0[0]"]), [x, np.ones(3, mask)])
    fn, params = onnx_bridge.to_jax(model)
    assert_same(fn(params, feed)["y0"], x)


def test_keys_gradients_and_other_platforms(rng):
    x = rng.uniform(size=(4, 8)).astype(np.float32)
    check_gradient(*single("Dropout", x, None, True, seed=1))
    kinds = ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
    check_lowers(*side_by_side([(kind, "x") for kind in kinds], x=x))
    fn, params = onnx_bridge.to_jax(single("RandomUniformLike", x)[0])
    draw = jax.jit(lambda seed: fn(params, {"x0": x}, key=jax.random.key(seed))["y0"])
    assert (draw(0) == draw(0)).all() and (draw(0) != draw(1)).all()
