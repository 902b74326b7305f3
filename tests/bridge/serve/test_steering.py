"""Shapes and control flow that follow from other shapes, from an iteration's number, or from values read back."""

import jax
import numpy as np
import pytest

import onnx_bridge
from tests.harness import assert_same, compilations, onnxruntime_outputs, parse

pytestmark = pytest.mark.unoptimised


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


SLICING_LOOP = """g (float[3, 4] x) => (float[%s] y) <int64 n = {3}, int64[1] zero = {0}, int64[1] one = {1}> {
    y = Loop(n, ""%s) <body = b (int64 i, bool c%s) => (bool d, float[?, ?] e) {
        d = Identity(c)
        start = Unsqueeze(i, zero)
        end = Add(start, one)
        row = Slice(x, start, end, zero)
        e = %s
    }>
}"""
STATIC_UNDER_JIT = {
    "a power of a size": """g (float[3, 12] x) => (float[?, ?] y) <float half = {0.5}, int64[1] two = {2}> {
        size = Size(x)
        real = Cast <to = 1> (size)
        root = Pow(real, half)
        side = Cast <to = 7> (root)
        shape = Expand(side, two)
        y = Reshape(x, shape)
    }""",
    "a range made with NonZero": """g (float[3, 4] x) => (float[?, ?] y) {
        shape = Shape <start = 1> (x)
        ones = ConstantOfShape <value = int64[1] {1}> (shape)
        positions = NonZero(ones)
        real = Cast <to = 1> (positions)
        y = Add(x, real)
    }""",
    "a constant behind a rounding": """g (float[3, 4] x) => (float[?, ?] y) <float[2] scale = {2.1, 0.45}> {
        shape = Shape(x)
        real = Cast <to = 1> (shape)
        scaled = Mul(real, scale)
        rounded = Round(scaled)
        target = Cast <to = 7> (rounded)
        y = Reshape(x, target)
    }""",
    "a branch on the shortest side": """g (float[3, 4] x) => (float[?, ?] y) <int64 three = {3}> {
        shape = Shape(x)
        least = ReduceMin <keepdims = 0> (shape)
        is_three = Equal(least, three)
        y = If(is_three) <then_branch = a () => (float[?, ?] p) { p = Transpose(x) },
                          else_branch = b () => (float[?, ?] q) { q = Neg(x) }>
    }""",
    "a shape in a sequence": """g (float[3, 4] x) => (float[?, ?] y) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)
        sizes = SplitToSequence(shape)
        rows = SequenceAt(sizes, zero)
        columns = SequenceAt(sizes, one)
        swapped = SequenceConstruct(columns, rows)
        target = ConcatFromSequence <axis = 0> (swapped)
        y = Reshape(x, target)
    }""",
    "a shape from a loop": """g (float[3, 4] x) => (float[?, ?] y) <int64 one = {1}, int64 two = {2}> {
        shape = Shape(x)
        target = Loop(two, "") <body = b (int64 i, bool c) => (bool d, int64 size) {
            d = Identity(c)
            other = Sub(one, i)
            size = Gather(shape, other)
        }>
        y = Reshape(x, target)
    }""",
    "a slice of each iteration, broadcast": SLICING_LOOP % ("3, 4", ", x", ", float[3, 4] sum", "Add(sum, row)"),
    "a slice of each iteration, stacked": SLICING_LOOP % ("3, 1, 4", "", "", "Neg(row)"),
}


@pytest.mark.parametrize("text", STATIC_UNDER_JIT.values(), ids=STATIC_UNDER_JIT)
def test_to_jax_needs_no_hint_for_what_shapes_decide(text):
    model = parse(text)
    feed = {"x": ramp(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim))}
    fn, params = onnx_bridge.to_jax(model)
    assert not params
    assert_same([jax.jit(fn)(params, feed)["y"]], onnxruntime_outputs(model, feed))


def test_a_size_found_inside_a_branch_is_refused_by_name():
    model = parse("""g (float[n] x, bool c) => (int64[1, k] y) {
        y = If(c) <then_branch = a () => (int64[1, k] p) { [first] p = NonZero(x) },
                   else_branch = b () => (int64[1, k] q) { r = Relu(x) [second] q = NonZero(r) }>
    }""")
    fn, params = onnx_bridge.to_jax(model, capacities={"first": 4, "second": 4})
    with pytest.raises(onnx_bridge.InputError, match=r"computed inside it, at node '(first|second)'.*static_inputs"):
        fn(params, {"x": ramp(4), "c": np.array(True)})


def test_static_inputs_are_tensors():
    model = parse("g (optional(float[2]) maybe) => (bool y) { y = OptionalHasElement(maybe) }")
    with pytest.raises(onnx_bridge.InputError, match="'maybe' is optional"):
        onnx_bridge.to_jax(model, static_inputs={"maybe": None})


def test_a_scan_exports_with_a_symbolic_length():
    model = parse("""g (float[n, 2] x, float[2] start) => (float[2] total, float[n, 2] sums) {
        total, sums = Scan(start, x) <num_scan_inputs = 1,
            body = b (float[2] sum, float[2] row) => (float[2] next, float[2] out) {
                next = Add(sum, row)
                out = Identity(next)
            }>
    }""")
    fn, params = onnx_bridge.to_jax(model)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    exported = jax.export.export(jax.jit(fn))(params, {"x": rows, "start": ramp(2)})
    for length in (1, 5):
        outputs = exported.call(params, {"x": ramp(length, 2), "start": ramp(2)})
        assert_same(outputs["sums"], ramp(length, 2).cumsum(0) + ramp(2))


def test_one_piece_of_a_split_is_read_back_and_the_other_used_later():
    model = parse("""g (float[n, m] x) => (float[k] y) <int64[1] zero = {0}, int64[1] five = {5}> {
        shape = Shape(x)
        rest = Mod <fmod = 1> (shape, five)
        length, end = Split <num_outputs = 2> (rest)
        zeros = ConstantOfShape(length)
        y = Slice(zeros, zero, end)
    }""")
    session = onnx_bridge.InferenceSession(model)
    for feed in ({"x": ramp(4, 3)}, {"x": ramp(8, 7)}):
        assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        (
            """g (int64[2] lengths) => (float[k] y) <float zero = {0}, float one = {1}> {
                longest = ReduceMax <keepdims = 0> (lengths)
                limit = Cast <to = 1> (longest)
                y = Range(zero, limit, one)
            }""",
            lambda step: {"lengths": np.array([1, 20 + step])},
        ),
        (
            """g (seq(float[3]) xs) => (seq(float[3]) y) {
                y = SequenceMap(xs) <body = b (float[3] x) => (float[3] e) { e = Neg(x) }>
            }""",
            lambda step: {"xs": [ramp(3) + at for at in range(step + 1)]},
        ),
    ],
    ids=["a float range", "a longer sequence"],
)
def test_new_values_compile_nothing(text, feed):
    model = parse(text)
    session = onnx_bridge.InferenceSession(model)
    for step in range(2):
        session.run(None, feed(step))
    with compilations() as compiled:
        for step in range(2, 6):
            assert_same(session.run(None, feed(step)), onnxruntime_outputs(model, feed(step)))
    assert not compiled


@pytest.mark.parametrize(
    ("split", "join"),
    [
        ("<axis = -1> (shifted, ones)", "<axis = 1>"),
        ("<axis = 1, keepdims = 0> (shifted)", "<axis = -1, new_axis = 1>"),
    ],
)
def test_a_loop_over_pieces_leaves_the_stages_around_it_padded(split, join):
    model = parse(f"""g (float[2, n] x) => (float[2, n] y) {{
        shifted = Sin(x)
        length = Shape <start = 1> (x)
        ones = ConstantOfShape <value = int64[1] {{1}}> (length)
        pieces = SplitToSequence {split}
        count = SequenceLength(pieces)
        empty = SequenceEmpty()
        results = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[]) done) => (bool d, seq(float[]) more) {{
            d = Identity(c)
            piece = SequenceAt(pieces, i)
            result = Neg(piece)
            more = SequenceInsert(done, result)
        }}>
        joined = ConcatFromSequence {join} (results)
        y = Exp(joined)
    }}""")
    session = onnx_bridge.InferenceSession(model)
    for length in (17, 18):
        session.run(None, {"x": ramp(2, length)})
    with compilations() as compiled:
        for length in (19, 21, 20):
            assert_same(session.run(None, {"x": ramp(2, length)}), [np.exp(-np.sin(ramp(2, length)))])
    assert not compiled
