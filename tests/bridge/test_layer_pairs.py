"""Any heavy node can read any other, whatever lies between them and wherever a size lies in its bucket."""

import itertools

import jax
import numpy as np
import pytest

from onnx_bridge import BridgeError, InferenceSession, to_jax
from tests.harness import assert_same, hostile_padding, onnxruntime_outputs, parse, with_weights

pytestmark = pytest.mark.unoptimised

C = 32  # channels
# Where each has its channels, and its nodes. They keep the shape, [batch, C, length] or [batch, length, C].
LAYERS = {
    "dense": ("last", "Y_m = MatMul(X, matrix)  Y = Add(Y_m, vector)"),
    "blocks": ("last", f"Y = com.microsoft.MatMulNBits <K = {C}, N = {C}, block_size = {C}> (X, nibbles, scales)"),
    "layer norm": ("last", "Y = LayerNormalization(X, vector, vector)"),
    "conv": ("first", "Y = Conv <pads = [1, 1]> (X, taps, vector)"),
    "pointwise": ("first", "Y = Conv(X, points)"),
    "depthwise": ("first", f"Y = Conv <group = {C}, pads = [1, 1]> (X, own_taps)"),
    "transposed conv": ("first", "Y = ConvTranspose <pads = [1, 1]> (X, taps)"),
    "instance norm": ("first", "Y = InstanceNormalization(X, vector, vector)"),
    "integer dense": ("last", "Y_q = QuantizeLinear(X, step, zero)  Y_s = MatMulInteger(Y_q, codes, zero)  SCALED"),
    "integer conv": ("first", "Y_q = QuantizeLinear(X, step, zero)  Y_s = ConvInteger(Y_q, code_taps, zero)  SCALED"),
}
SCALED = "Y_f = Cast <to = 1> (Y_s)  Y = Mul(Y_f, small)"
SWAP = "Y = Transpose <perm = [0, 2, 1]> (X)"
BETWEEN = [(), ("Y = LeakyRelu(X)",), ("Y = Reshape(X, same)",), (SWAP, "Y = Relu(X)", SWAP)]
CHAINS = list(itertools.product(LAYERS, BETWEEN))
ONE_CODE = 0.008  # what a tie that is rounded the other way can add to an integer layer's result


def constants(rng):
    floats = {"matrix": (C, C), "vector": C, "taps": (C, C, 3), "points": (C, C, 1), "own_taps": (C, 1, 3)}
    codes = {"codes": (C, C), "code_taps": (C, C, 1)}
    return {
        **{name: rng.standard_normal(shape, np.float32) / 4 for name, shape in floats.items()},
        **{name: rng.integers(0, 8, shape, np.uint8) for name, shape in codes.items()},
        "nibbles": rng.integers(0, 256, (C, 1, C // 2), np.uint8),
        "scales": rng.uniform(0.02, 0.05, C).astype(np.float32),
        "step": np.float32(0.03),
        "small": np.float32(0.000997),
        "zero": np.uint8(128),
        "same": np.array([0, 0, -1]),
    }


def pairs_with(producer, weights):
    """A model with a chain of its own for each reader, and each thing that can lie between."""
    lines, inputs, outputs = [], [], []
    for at, (reader, between) in enumerate(CHAINS):
        (layout, first), (wanted, last) = LAYERS[producer], LAYERS[reader]
        value = f"x{at}"  # chains that shared an input would be merged, and the producer would have many readers
        inputs.append(
            f"float[batch, {C}, length] {value}" if layout == "first" else f"float[batch, length, {C}] {value}"
        )
        for step, text in enumerate([first, *between, *[SWAP] * (layout != wanted), last]):
            lines.append(
                text.replace("SCALED", SCALED).replace("(X", f"({value}").replace("Y", value := f"v{at}_{step}")
            )
        outputs.append(value)
    return with_weights(parse(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"), **weights)


@pytest.mark.parametrize("producer", LAYERS)
def test_every_pair_of_heavy_nodes(rng, producer):
    model = pairs_with(producer, constants(rng))
    padded = InferenceSession(model, buckets={"batch": False, "length": [C]})  # as many places as channels
    exact = InferenceSession(model, buckets=False)
    for length, sessions in ((C, [padded]), (C - 1, [padded, exact])):
        x = rng.standard_normal((2, C, length), np.float32)
        feed = {each.name: x if LAYERS[producer][0] == "first" else x.mT for each in model.graph.input}
        expected = onnxruntime_outputs(model, feed)
        for session in sessions:
            with hostile_padding():
                actual = session.run(None, feed)
            for (reader, _), got, want in zip(CHAINS, actual, expected, strict=True):
                assert_same(got, want, atol=ONE_CODE if reader.startswith("integer") else 1e-4)


def test_a_dense_layer_feeds_a_convolution_under_to_jax(rng):
    model = parse(f"""g (float[batch, length, {C}] x) => (y) {{
        m = MatMul(x, matrix)  r = Relu(m)  t = Transpose <perm = [0, 2, 1]> (r)  y = Conv <pads = [1, 1]> (t, taps)
    }}""")
    model, feed = with_weights(model, **constants(rng)), {"x": rng.standard_normal((2, 40, C), np.float32)}
    for trainable in (None, []):
        fn, params = to_jax(model, trainable=trainable)
        assert_same([jax.jit(fn)(params, feed)["y"]], onnxruntime_outputs(model, feed), atol=1e-4)


CAPACITY = 4096  # large enough for elementwise nodes to run in a kernel
SCALED_ROWS = "j = Concat <axis = 1> (a, a)  m = Mul(j, s)  y = Concat <axis = 1> (m, a)"


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("shape", [("n",), ("batch", 1, "n"), ("batch", 4, "n"), ("batch", 4, 1)], ids=str)
def test_a_size_at_below_and_above_its_capacity(rng, batch, shape):
    model = parse(f"g (float[batch, 2, n] a, float[{', '.join(map(str, shape))}] s) => (y) {{ {SCALED_ROWS} }}")
    session = InferenceSession(model, buckets={"batch": [batch], "n": [CAPACITY]})
    for n in (CAPACITY, CAPACITY - 1, CAPACITY + 1):
        sizes = {"a": (batch, 2, n), "s": [{"batch": batch, "n": n}.get(size, size) for size in shape]}
        feed = {name: rng.standard_normal(each, np.float32) for name, each in sizes.items()}
        with hostile_padding():
            assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))


def test_a_constant_as_long_as_the_capacity_does_not_fit_a_shorter_axis(rng):
    model = parse(f"g (float[1, 2, n] a) => (y) {{ {SCALED_ROWS} }}")
    model = with_weights(model, s=rng.standard_normal(CAPACITY, np.float32))
    session = InferenceSession(model, buckets={"n": [CAPACITY]})
    for n in (CAPACITY - 1, CAPACITY, CAPACITY - 1):
        feed = {"a": rng.standard_normal((1, 2, n), np.float32)}
        if n == CAPACITY:
            assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))
        else:
            with pytest.raises(BridgeError, match="Mul"):
                session.run(None, feed)
