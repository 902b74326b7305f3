"""How much is compiled: nothing to load quantised weights, and no more than linearly much for long lists."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx_bridge import InferenceSession
from tests.harness import assert_same, compilations, parse, run, run_padded, single, with_constants

BLOCKS = {"axis": 1, "block_size": 2}


def folded_without_compiling(model, feed):
    with compilations() as events:
        session = InferenceSession(with_constants(model, feed)[0])
    assert not events
    assert not session._environment.model.graph.nodes
    return session.run(None, {})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, jnp.int4, np.int32])
@pytest.mark.parametrize(("shape", "attributes"), [((), {}), ((4,), {"axis": -2}), ((4, 3), BLOCKS)])
def test_dequantising_weights(rng, dtype, shape, attributes):
    bounds = jnp.iinfo(dtype)
    codes, zero = (rng.integers(bounds.min, bounds.max, each).astype(dtype) for each in ((4, 5), shape))
    scale = rng.uniform(0.1, 2, shape).astype(np.float16 if dtype is np.uint8 else np.float32)
    model, feed = single("DequantizeLinear", codes, scale, zero, **attributes)
    assert_same(folded_without_compiling(model, feed), run(model, feed), 0, 0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, jnp.uint4, None])
@pytest.mark.parametrize(("shape", "attributes"), [((), {}), ((4,), {"axis": 0}), ((4, 3), BLOCKS)])
def test_quantising_weights(rng, dtype, shape, attributes):
    x = rng.integers(-20, 20, (4, 5)).astype(np.float32) / 4  # with ties
    x[0, :3] = np.nan, np.inf, -1e9
    zero = dtype and rng.integers(0, 8, shape).astype(dtype)
    model, feed = single("QuantizeLinear", x, rng.choice(np.float32([0.5, 0.3]), shape), zero, **attributes)
    assert_same(folded_without_compiling(model, feed), run(model, feed))


def test_clipping_codes():
    model, feed = single("Clip", np.int8([-128, 0, 127]), np.int8(-8), np.int8(7))
    assert_same(folded_without_compiling(model, feed), [np.int8([-8, 0, 7])])


def compiled_lines(action):
    """The length of all the optimised programs that `action` compiles."""
    lines, compile_ = [], jax.stages.Lowered.compile

    def counting(*args, **options):
        compiled = compile_(*args, **options)
        lines.append(compiled.as_text().count("\n"))
        return compiled

    with mock.patch.object(jax.stages.Lowered, "compile", counting):
        action()
    assert lines
    return sum(lines)


def test_a_concat_of_varying_lengths_grows_linearly(rng):
    def lines(count):
        pieces = [rng.standard_normal((2, rng.integers(0, 20))).astype(np.float32) for _ in range(count)]
        model, feed = single("Concat", *pieces, axis=1)
        return compiled_lines(lambda: assert_same(run_padded(model, feed), [np.concatenate(pieces, 1)], 0, 0))

    assert lines(60) < 4 * lines(15)


def test_a_sequence_map_compiles_the_same_for_any_length():
    model = parse("""g (float[n, 3] x, float[3] w) => (y) {
        s = SplitToSequence <keepdims = 0> (x)
        v = Neg(w)
        t = SequenceMap <body = b (float[3] e, float[3] f) => (float[3] r) { r = Add(e, f) }> (s, v)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (t)
    }""")

    def lines(count):
        x, w = np.arange(3 * count, dtype=np.float32).reshape(-1, 3), np.float32([1, 2, 3])
        return compiled_lines(lambda: assert_same(run(model, {"x": x, "w": w}), [x - w]))

    assert lines(200) < 1.1 * lines(20)
