"""Shape arithmetic has a second implementation, in NumPy. Wherever that answers, it must agree with the device."""

import numpy as np
import pytest
from onnx import helper

from onnx_bridge._graph.nodes import Node, Origin
from onnx_bridge._graph.registry import find_operator
from onnx_bridge._tracing.host import run_on_host
from tests.bridge.side_by_side import side_by_side
from tests.harness import assert_same, padded_session, parse, run

pytestmark = pytest.mark.unoptimised

TYPES = [np.bool_, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64]
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]


def extremes(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if np.issubdtype(dtype, np.integer):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([each for each in (low, low + 1, -7, -1, 0, 1, 2, 7, 41, high - 1, high) if each >= low], dtype)
    high = np.finfo(dtype).max
    return np.array(
        [-np.inf, -high, -7.5, -1, -0.0, 0, 0.1, 2.5, 41, 82, 1 + 2**-11 + 2**-30, high, np.inf, np.nan], dtype
    )


def compare(nodes, **feed):
    """Returns the operators that the host declined."""
    model, feed = side_by_side(nodes, 28, **feed)
    declined = set()
    for (kind, names, *attributes), on_device in zip(nodes, run(model, feed), strict=True):
        node = Node(find_operator(kind), names.split(), ["y"], dict(*attributes), Origin("node", kind, 28))
        on_host = run_on_host(node, [feed[name] for name in node.inputs])
        if on_host is NotImplemented:
            declined.add((kind, names))
            continue
        if on_device.dtype.kind == "f":  # XLA flushes subnormal results
            smallest = np.finfo(on_device.dtype).smallest_normal
            on_host, on_device = (np.where(np.abs(y) < smallest, 0, y) for y in (on_host, on_device))
        assert on_host.dtype == on_device.dtype, (kind, names, attributes)
        np.testing.assert_array_equal(on_host, on_device, f"{kind}({names}) {attributes}")
    return declined


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64, np.float16, np.float32])
def test_arithmetic(dtype):
    b = extremes(dtype)
    nodes = [(kind, "a b") for kind in ("Add", "Sub", "Mul", "Max", "Min", "Div", "Mod", *COMPARISONS)]
    nodes += [("Div", "a nonzero"), ("Mod", "a nonzero"), ("Abs", "a"), ("Neg", "a"), ("Where", "mask a b")]
    floats = np.issubdtype(dtype, np.floating)
    nodes += [(kind, "a") for kind in ("Floor", "Ceil", "Sqrt", "Reciprocal") if floats]
    nodes += [("ReduceProd", "b")] * (dtype is np.int64)
    nodes += [(kind, "b") for kind in ("ReduceMax", "ReduceMin") if dtype in (np.int64, np.float32)]
    nodes += [("Clip", names) for names in ("b", "b low", "b low high", "b high low")]
    others = {"nonzero": b[b != 0], "mask": np.arange(b.size) % 2 == 0, "low": b[2], "high": b[-3]}
    declined = compare(nodes, a=b[:, None], b=b, **others)
    assert declined <= {("Mod", "a b"), ("Mod", "a nonzero") if floats else ("Div", "a b")}


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.uint64, np.float32, np.float64])
def test_casts(dtype):
    x = extremes(dtype)
    codes = [helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in TYPES]
    nodes = [("Cast", name, {"to": to}) for name in ("x", "tame") for to in codes]
    assert compare(nodes, x=x, tame=x[(x >= 0) & (x < 100)]) <= {("Cast", "x")}


def test_logic():
    assert not compare([("And", "a b"), ("Or", "a b"), ("Not", "a")], a=[[False], [True]], b=[False, True])


def test_arithmetic_on_run_time_sizes():
    model = parse("""g (float[n] x) => (quotient, remainder, scaled)
    <int64 ten = {10}, int64 by = {-3}, float d = {41}> {
        n = Size(x)
        signed = Sub(n, ten)
        quotient = Div(signed, by)
        remainder = Mod(signed, by)
        real = Cast <to = 1> (n)
        ratio = Div(real, d)
        scaled = Cast <to = 7> (ratio)
    }""")
    session = padded_session(model, ["n"])
    for n in (2, 5, 10, 14, 41, 47, 82):
        expected = [np.int64(each) for each in (int((n - 10) / -3), (n - 10) % -3, n // 41)]
        assert_same(session.run(None, {"x": np.zeros(n, np.float32)}), expected)


def test_the_extremes_of_a_shape_need_no_cut():
    model = parse("""g (float[h, w] x) => (y) <float[1] longest = {12}> {
        shape = Shape(x)
        short = ReduceMin(shape)
        real = Cast <to = 1> (shape)
        long = ReduceMax(real)
        inverse = Reciprocal(long)
        scale = Mul(inverse, longest)
        times = Cast <to = 7> (scale)
        sizes = Concat <axis = 0> (short, times)
        y = ConstantOfShape(sizes)
    }""")
    session = padded_session(model, ["h", "w"])
    for h, w in [(3, 5), (5, 2), (4, 4)]:
        assert session.run(None, {"x": np.zeros((h, w), np.float32)})[0].shape == (min(h, w), 12 // max(h, w))
    assert "cut because" not in session.explain()
    assert "exact:" not in session.explain()
