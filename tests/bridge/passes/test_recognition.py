"""The passes that recognise spelled-out operators: they find them, leave look-alikes, and change no answer."""

import re

import jax
import numpy as np
import pytest

import jaxops
import onnx_bridge
from onnx_bridge._api.imported import Imported
from onnx_bridge._loading.files import read_model
from onnx_bridge._ops.attention.recognised import Original
from onnx_bridge._passes import optimize
from tests.harness import assert_same, check_gradient, onnxruntime_outputs, parse, run, run_padded, with_constants

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def graph(body, feed, constants=None, opset=20):
    """A model with the output y. Each axis of an input is named after the input and its number, such as x1."""
    declared = (f"float[{', '.join(f'{name}{axis}' for axis in range(x.ndim))}] {name}" for name, x in feed.items())
    model = parse(f"g ({', '.join(declared).replace('[]', '')}) => (y) {{ {body} }}", opset)
    constants = {name: np.float32(x) if isinstance(x, float) else x for name, x in (constants or {}).items()}
    return with_constants(model, feed | constants, constants)


def kinds(model):
    imported = Imported(read_model(model), None, None).model
    optimize(imported)
    return [node.kind for node in imported.graph.nodes]


def assert_unchanged(model, feed, vary=()):
    assert_same(run_padded(model, feed, vary) if vary else run(model, feed), onnxruntime_outputs(model, feed))


X = normal(3, 5, 6)
NORM = {"two": 2.0, "one": 1.0, "eps": 0.1, "last": [-1], "middle": [1]}
CENTRE = "m = ReduceMean(x, last) d = Sub(x, m)"
ROOT = "e = Add(eps, v) r = Sqrt(e)"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{CENTRE} s = Pow(d, two) v = ReduceMean(s, last) {ROOT} y = Div(d, r)", []),
        (f"s = Mul(x, x) v = ReduceMean(s, middle) {ROOT} i = Div(one, r) y = Mul(i, x)", []),
        (
            f"{CENTRE} s = Mul(d, d) v = ReduceMean(s, middle) {ROOT} i = Reciprocal(r) y = Mul(d, i)",
            ["ReduceMean", "Sub"],
        ),
    ],
    ids=["layer", "rms", "centred on another axis"],
)
def test_normalizations(body, left):
    model, feed = graph(body, {"x": X}, NORM)
    assert kinds(model) == [*left, "jaxops::Standardize"]
    assert_unchanged(model, feed, ["x1", "x2"])


GELU = {"half": 0.5, "one": 1.0, "root": 2**0.5, "three": 3.0, "a": 0.044715, "b": 0.7978845608}
ERF = "u = Div(x, root) t = Erf(u) p = Add(t, one) q = Mul(x, p) y = Mul(q, half)"
TANH = """c = Pow(x, three) d = Mul(c, a) e = Add(x, d) u = Mul(e, b) t = Tanh(u)
    p = Add(one, t) h = Mul(x, half) y = Mul(h, p)"""


@pytest.mark.parametrize(("body", "changed"), [(ERF, {"root": 1.414}), (TANH, {"a": 0.0447})])
def test_gelu_needs_the_right_constants(body, changed):
    model, feed = graph(body, {"x": X}, GELU)
    assert kinds(model) == ["Gelu"]
    assert_unchanged(model, feed)
    assert "Gelu" not in kinds(graph(body, {"x": X}, GELU | changed)[0])


def test_gelu_keeps_the_rank_that_a_constant_gives():
    model, feed = graph(ERF, {"x": np.array(0.3, np.float32)}, GELU | {"one": np.float32([1])})
    assert "Gelu" in kinds(model)
    assert_unchanged(model, feed)


@pytest.mark.parametrize(("axis", "half"), [(2, 3), (2, 2), (1, 3)], ids=["halves", "uneven", "another axis"])
def test_rotary(axis, half):
    body = f"""low = Slice(x, zero, half, axes) high = Slice(x, half, end, axes) n = Neg(high)
        r = Concat <axis = {axis}> (n, low) a = Mul(x, c) b = Mul(s, r) y = Add(a, b)"""
    bounds = {"zero": [0], "half": [half], "end": [2**62], "axes": [axis]}
    model, feed = graph(body, {"x": X, "c": normal(5, 6), "s": normal(1, 5, 6)}, bounds)
    assert kinds(model) == ["jaxops::RotateHalves"]
    assert_unchanged(model, feed, ["x0"])


@pytest.mark.parametrize(("axis", "parts"), [(2, 2), (2, 3), (1, 2)], ids=["halves", "uneven", "a padded axis"])
def test_rotary_whose_bounds_come_from_the_shape(axis, parts):
    body = f"""shape = Shape(x) size = Gather(shape, axes) half = Div(size, parts)
        low = Slice(x, zero, half, axes) high = Slice(x, half, end, axes) n = Neg(high)
        r = Concat <axis = {axis}> (n, low) a = Mul(x, c) b = Mul(s, r) y = Add(a, b)"""
    bounds = {"zero": [0], "parts": [parts], "end": [2**62], "axes": [axis]}
    model, feed = graph(body, {"x": X, "c": normal(5, 6), "s": normal(1, 5, 6)}, bounds)
    assert kinds(model) == ["Shape", "Gather", "Div", "jaxops::RotateHalves"]
    assert_unchanged(model, feed, ["x1"] if axis == 1 else ["x0"])


def attention(axis=-1, guard=False):
    weights = "n = IsNaN(p) w = Where(n, zero, p)" if guard else "w = Identity(p)"
    return f"""a = Mul(q, c) b = Mul(c, k) s = MatMul(a, b) d = Div(s, c) e = Add(m, d)
        p = Softmax <axis = {axis}> (e) {weights} y = MatMul(w, v)"""


SCALES = {"c": 0.7, "zero": 0.0}


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("keys", [3, 5])  # which take different lowerings
def test_rows_without_a_softmax_keep_their_meaning(guard, keys):
    mask = normal(4, keys)
    mask[0], mask[1, 1], mask[2, 0] = -np.inf, np.nan, np.inf
    feed = {"q": normal(3, 2, 4, 6), "k": normal(3, 2, 6, keys), "v": normal(3, 2, keys, 4), "m": mask}
    model, feed = graph(attention(3, guard), feed, SCALES)
    assert kinds(model) == ["jaxops::Attention"]
    expected = onnxruntime_outputs(model, feed)[0]
    expected[:, :, :3] = 0 if guard else np.nan
    assert_same(run_padded(model, feed, ["q0", "q2", "k3", "v2", "m0", "m1"]), [expected])


@pytest.mark.parametrize(
    ("shapes", "axis", "vary"),
    [
        ([(4, 6), (6, 5), (5, 2), ()], 1, ["q0", "k1"]),
        ([(3, 4, 6), (6, 5), (3, 5, 2), (2, 1, 1, 5)], -1, ["q0", "v0"]),
        ([(3, 1, 4, 6), (1, 2, 6, 5), (2, 5, 2), (4, 1)], -1, ["q2"]),
        ([(3, 4, 6), (3, 6, 5), (3, 5, 2), (5,)], 1, ["q1"]),
        ([(6,), (6, 5), (5,), (4, 5)], -1, []),
        ([(1, 6), (6, 1), (5, 2), (4, 5)], -1, []),
    ],
    ids=["matrices", "batches broadcast", "heads broadcast", "softmax over queries", "vectors", "mask widens"],
)
def test_attention_broadcasts_as_the_graph_does(shapes, axis, vary):
    feed = {name: normal(*shape) for name, shape in zip("qkvm", shapes, strict=True)}
    model, feed = graph(attention(axis), feed, SCALES)
    assert kinds(model) == ["jaxops::Attention"]
    assert_unchanged(model, feed, vary)


CLEARED = """s = MatMul(q, k) t = Cast <to = 1> (s) e = Add(t, m) p = Softmax(e) u = Cast <to = 1> (p)
    z = CastLike(zero, u) dead = Greater(r, zero) w = Where(dead, z, u) y = MatMul(w, v)"""


def cleared_attention(picks):
    feed = {"q": normal(3, 2, 4, 6), "k": normal(3, 2, 6, 5), "v": normal(3, 2, 5, 2), "m": normal(4, 5), "r": picks}
    return graph(CLEARED, feed, SCALES)


@pytest.mark.parametrize(
    ("shape", "vary"), [((3, 1, 4, 1), ["q0", "q2", "r2", "k3"]), ((2, 1, 1, 1, 1), []), ((4, 5), ["r1"])]
)
def test_attention_with_cleared_weights(shape, vary):
    model, feed = cleared_attention(np.resize(np.float32([1, -1, -1]), shape))
    assert kinds(model) == ["Greater", "jaxops::Attention"]
    assert_unchanged(model, feed, vary)


def test_a_masked_row_that_is_cleared_has_gradients():
    model, feed = cleared_attention(np.float32([[1], [-1], [-1], [-1]]))
    feed["m"][0] = -np.inf
    assert_unchanged(model, feed)
    check_gradient(model, feed, ["q", "k", "v"])


LEAST = float(np.finfo(np.float32).min)
HIDDEN = "hidden = Greater(m, zero) s = MatMul(q, k)"
SPLIT = "size = Shape <start = 1> (s) wide = Concat <axis = 0> (heads, size) flat = Shape(s) r = Reshape(s, wide)"
STEPS = {
    "two biases": "a = Add(s, b) e = Add(n, a) w = Softmax(e)",
    "hidden": "d = Div(s, t) e = Where(hidden, least, d) w = Softmax(e)",
    "shown, then biased": "a = Where(hidden, s, least) e = Add(a, n) w = Softmax(e)",
    "hidden and cleared": "a = Add(s, b) e = Where(hidden, least, a) p = Softmax(e) w = Where(hidden, zero, p)",
    "split and merged": f"{SPLIT} a = Add(r, g) f = Max(a, least) e = Reshape(f, flat) w = Softmax <axis = 2> (e)",
    "split twice": f"""{SPLIT} a = Add(r, h) finer = Concat <axis = 0> (one, wide) f = Reshape(a, finer)
        c = Add(f, g) d = Max(least, c) e = Reshape(d, flat) w = Softmax(e)""",
    "merged last": f"""z = Add(s, b) {SPLIT.replace("Reshape(s", "Reshape(z")}
        e = Where(hidden, least, r) p = Softmax <axis = 3> (e) w = Reshape(p, flat)""",
}
LOOK_ALIKES = {
    "a penalty that scores outweigh": "e = Where(hidden, small, s) w = Softmax(e)",
    "divided after the bias": "a = Add(s, b) e = Div(a, t) w = Softmax(e)",
    "scaled after the bias": "a = Add(s, b) e = Mul(a, small) w = Softmax(e)",
    "a divisor for each key": "e = Div(s, n) w = Softmax(e)",
    "softmax over heads": f"{SPLIT} p = Softmax <axis = 1> (r) w = Reshape(p, flat)",
    "softmax over merged rows": "flat = Shape(s) r = Reshape(s, heads) p = Softmax(r) w = Reshape(p, flat)",
}


def stepped(body):
    feed = {"q": normal(6, 4, 7), "k": normal(6, 7, 5), "v": normal(6, 5, 2), "b": normal(6, 1, 5), "n": normal(5)}
    feed |= {"m": normal(4, 5), "h": normal(1, 2, 4, 5), "g": normal(3, 1, 4, 5), "t": np.array(1.5, np.float32)}
    feed["m"][0], feed["m"][1], feed["g"][0, 0, 2] = 1, -1, -np.inf
    feed = {name: x for name, x in feed.items() if name in "qkvm" or re.search(rf"\b{name}\b", body)}
    constants = {"zero": 0.0, "least": LEAST, "small": -2.0, "heads": [-1, 2], "one": [1]}
    return graph(f"{HIDDEN} {body} y = MatMul(w, v)", feed, constants)


@pytest.mark.parametrize("name", STEPS)
def test_steps_between_the_products_become_one_bias(name, monkeypatch):
    model, feed = stepped(STEPS[name])
    assert "jaxops::Attention" in kinds(model)
    monkeypatch.delattr(Original, "__call__")
    assert_unchanged(model, feed, ["q0", "k0", "v0", "q1", "k2", "v1"])
    check_gradient(model, feed, ["q", "k", "v"])


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_other_steps_keep_their_meaning(name):
    assert_unchanged(*stepped(LOOK_ALIKES[name]))


def test_attention_on_a_fused_product():
    body = "s = com.microsoft.FusedMatMul <alpha = 0.3, transB = 1> (q, k) p = Softmax(s) y = MatMul(p, v)"
    model, feed = graph(body, {"q": normal(2, 4, 6), "k": normal(2, 5, 6), "v": normal(2, 5, 3)})
    assert kinds(model)[-1] == "jaxops::Attention"
    assert_unchanged(model, feed, ["k1", "v1"])


def test_half_precision_attention_is_rounded_once():
    model = parse("""g (float16[8, 6] q, float16[6, 5] k, float16[5, 9] v) => (y) {
        s = MatMul(q, k) t = Cast <to = 10> (s) p = Softmax(t) w = Cast <to = 10> (p) y = MatMul(w, v) }""")
    feed = {"q": normal(8, 6), "k": normal(6, 5), "v": normal(5, 9)}
    feed = {name: x.astype(np.float16) for name, x in feed.items()}
    q, k, v = (x.astype(np.float64) for x in feed.values())
    weights = np.exp(q @ k)
    assert_same(run(model, feed), [(weights / weights.sum(1, keepdims=True) @ v).astype(np.float16)], 1e-3, 1e-6)


def test_a_cast_that_narrows_the_scores_still_rounds_them():
    body = "s = MatMul(q, k) h = Cast <to = 10> (s) t = Cast <to = 1> (h) p = Softmax(t) y = MatMul(p, v)"
    feed = {"q": np.float32([[1]]), "k": np.float32([[2048, 2048.75]]), "v": np.float32([[0], [1]])}
    assert_same(run(*graph(body, feed)), [np.float32([[0.5]])])


GROUPED = """ku = Unsqueeze(keys, axis) ke = Expand(ku, wide) kr = Reshape(ke, heads)
    vu = Unsqueeze(values, axis) ve = Expand(vu, wide) v = Reshape(ve, heads)
    kf = Reshape(kr, folded) kt = Transpose <perm = [0, 2, 1]> (kf) k = Reshape(kt, swapped)"""


@pytest.mark.parametrize(
    ("changed", "repeats"),
    [({}, False), ({"axis": [1], "wide": [1, 3, 2, 7, 4]}, True), ({"folded": [6, 4, 7]}, True)],
    ids=["adjacent copies", "tiled copies", "not a transpose"],
)
def test_repeated_heads_are_read_once(changed, repeats):
    shapes = {"axis": [2], "wide": [1, 2, 3, 7, 4], "heads": [1, 6, 7, 4], "folded": [6, 7, 4], "swapped": [1, 6, 4, 7]}
    feed = {"q": normal(1, 6, 5, 4), "keys": normal(1, 2, 7, 4), "values": normal(1, 2, 7, 4), "m": normal(5, 7)}
    model, feed = graph(GROUPED + attention(guard=True), feed, SCALES | shapes | changed)
    assert_unchanged(model, feed)
    fn, params = onnx_bridge.to_jax(model)
    assert ("6x7x4x" in jax.jit(fn).lower(params, feed).as_text()) == repeats


def test_projections_merge_unless_a_matrix_is_shared():
    body = "a = MatMul(x, u) b = MatMul(x, v) c = MatMul(x, w) d = MatMul(c, w) y = Concat <axis = 2> (b, a, d)"
    model, feed = graph(body, {"x": X}, {"u": normal(6, 2), "v": normal(6, 7), "w": normal(6, 6)})
    with jaxops.use_instructions("none"):  # our own kernels gain nothing from it
        assert kinds(model) == ["MatMul", "Split", "MatMul", "MatMul", "Concat"]
        assert_unchanged(model, feed, ["x1"])
