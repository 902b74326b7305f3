import math

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx_bridge
from tests.bridge.side_by_side import every_axis, side_by_side
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    parse,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan]
UNARY = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "Reciprocal", "Sqrt")},
    **{name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Neg": np.negative,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
}
ACTIVATIONS = [
    *((name, "x") for name in ("Relu", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Softsign", "Mish")),
    *((name, "x", {"alpha": 0.7}) for name in ("LeakyRelu", "Elu", "Celu", "Selu", "HardSigmoid")),
    *(("Gelu", "x", {"approximate": each}) for each in ("none", "tanh")),
    ("Swish", "x", {"alpha": 1.5}),
]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-13), (np.float32, 4e-6), (ml_dtypes.bfloat16, 8e-3)])
def test_unary_functions_keep_their_relative_precision(rng, dtype, rtol):
    sizes = np.concatenate([10 ** rng.uniform(-12, 1.8, 200), [1.5, 0.41, 0.999, 1e30]])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(dtype)
    actual = run_padded(*side_by_side([(name, "x") for name in UNARY], 29, x=x), ["x[0]"])
    for (name, function), got in zip(UNARY.items(), actual, strict=True):
        assert got.dtype == dtype
        expected = function(x.astype(np.float64)).astype(dtype).astype(np.float64)
        np.testing.assert_allclose(got.astype(np.float64), expected, rtol, err_msg=name)


def test_activations(rng):
    x = np.float32([*rng.normal(0, 3, 50), 0, 100, -100])
    nodes = [*ACTIVATIONS, ("ThresholdedRelu", "x", {"alpha": 0.3}), ("Shrink", "x", {"bias": 0.2, "lambd": 1.0})]
    model, feed = side_by_side(nodes, 24, x=np.append(x, np.float32("nan")))
    actual = run_padded(model, feed, ["x[0]"])
    assert_same([y[:-1] for y in actual], onnxruntime_outputs(model, {"x": x}))
    assert np.isnan([y[-1] for y in actual[: len(ACTIVATIONS)]]).all()


def test_gated_activations_do_not_broadcast(rng):
    a, b = rng.normal(size=(2, 3, 5)).astype(np.float32)
    nodes = [("SwiGLU", "a b", {"alpha": 0.5}), ("GeGLU", "a b"), ("GeGLU", "a b", {"approximate": "tanh"})]
    model, feed = side_by_side(nodes, 29, a=a, b=b)
    assert_same(run_padded(model, feed, every_axis(feed, "a", "b")), reference_outputs(model, feed))
    with pytest.raises(onnx_bridge.BridgeError, match=r"same shape, got \[3, 5\] and \[1, 5\]"):
        run(model, {"a": a, "b": b[:1]})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64])
def test_binary_operators_broadcast(rng, dtype):
    if np.issubdtype(dtype, np.floating):
        a, b = np.array(SPECIAL, dtype)[:, None], np.array([SPECIAL, SPECIAL[::-1]], dtype)[:, None]
        own = {"Div": np.divide, "Pow": np.power, "Sum": np.add, "Mean": lambda a, b: (a + b) / dtype(2)}
    else:
        a, b = (
            rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) | 1 for shape in ((7, 1), (2, 1, 5))
        )
        own = {"Div": lambda a, b: (a - np.fmod(a, b)) // b, "BitwiseAnd": np.bitwise_and, "BitwiseXor": np.bitwise_xor}
    own |= {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum, "Mod": np.mod}
    own |= {"Equal": np.equal, "Less": np.less, "GreaterOrEqual": np.greater_equal}
    model, feed = side_by_side([*((name, "a b") for name in own), ("Mod", "a b", {"fmod": 1})], 28, a=a, b=b)
    expected = [function(a, b) for function in (*own.values(), np.fmod)]
    assert_same(run_padded(model, feed, every_axis(feed, "a", "b")), expected)


@pytest.mark.parametrize("constant", [[], ["x0"], ["x1"]])
def test_division_by_a_scalar_is_correctly_rounded(constant):
    multiples = np.arange(20, dtype=np.float32)
    model, feed = single("Div", multiples * 41, np.float32(41))
    assert_same(run(*with_constants(model, feed, constant)), [multiples], 0, 0)


def test_constant_exponents_agree_with_the_general_power():
    exponents = {f"e{at}": np.float32([each]) for at, each in enumerate([0, 1, 2, 3, 4, -1, 0.5, -0.5, 1.5, -2])}
    x = np.float32([*SPECIAL, 1e-9, 1e15])
    model, feed = side_by_side([("Pow", f"x {name}") for name in exponents], x=x, **exponents)
    expected = [x ** np.full_like(x, each) for each in exponents.values()]  # NumPy turns a lone 0.5 into sqrt
    check(model, feed, expected, weights=exponents, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int64([3, -3, -1, 1, 2, 0, 0]), np.int64([39, 39, -3, -4, -1, 64, 0]), [3**39, -(3**39), -1, 1, 0, 0, 1]),
        (np.int64([3, 10, 2, -1]), np.float32([39, 0.5, -1, 1001]), [3**39, 3, 0, -1]),
        (np.int32([-2, 5]), np.uint8([3, 0]), [-8, 1]),
        (np.float32([-1, -2]), np.int64([2**40 + 1, -2]), [-1, 0.25]),
        (np.float16([4, 1.001]), np.float64([0.5, 0]), [2, 1]),
    ],
)
def test_power_with_integers_and_mixed_types(base, exponent, expected):
    assert_same(run_padded(*single("Pow", base, exponent), ["x0[0]", "x1[0]"]), [np.array(expected, base.dtype)], 0, 0)


def test_shifts_beyond_the_width_leave_the_sign():
    nodes = [("BitShift", "x by", {"direction": each}) for each in ("LEFT", "RIGHT")]
    model, feed = side_by_side(nodes, 28, x=np.int8([[-3], [65]]), by=np.int8([1, 8, -1]))
    check(model, feed, [np.int8([[-6, 0, 0], [-126, 0, 0]]), np.int8([[-2, -1, -1], [32, 0, 0]])])


def test_clip():
    x, largest = np.float32([-np.inf, -1, 0.5, 7, np.inf, np.nan]), np.finfo(np.float32).max
    nodes = [("Clip", "x low high"), ("Clip", "x high low"), ("Clip", "x  high"), ("Clip", "x low")]
    expected = [np.clip(x, 0, 6), np.where(np.isnan(x), x, 0), np.clip(x, -largest, 6), np.clip(x, 0, largest)]
    check(*side_by_side(nodes, x=x, low=np.float32(0), high=np.float32(6)), expected, weights=["low", "high"])
    check(*single("Clip", np.int64([2**60 + 1, 2**60 + 5]), None, 2**60 + 3), [np.int64([2**60 + 1, 2**60 + 3])])
    check(*single("Clip", np.float16([-1, 9]), min=0.0, max=6.0, opset=6), [np.float16([0, 6])])


def test_broadcasting_before_opset_7(rng):
    x, vector = rng.normal(size=(3, 3, 3)).astype(np.float32), np.float32([1, 2, 3])
    nodes = [("Sub", "x v", {"broadcast": 1, "axis": 0}), ("Less", "x v", {"broadcast": 1, "axis": 1})]
    model, feed = side_by_side([*nodes, ("Mul", "x v", {"broadcast": 1}), ("PRelu", "x v")], 6, x=x, v=vector)
    expected = [x - vector[:, None, None], x < vector[:, None], x * vector, np.where(x < 0, x * vector[:, None], x)]
    assert_same(run_padded(model, feed, every_axis(feed, "x", "v")), expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [np.float32(1), np.int32(1)], {}, "same type, got float32 and int32"),
        ("Max", [np.int64(1), np.int64(1), np.int32(1)], {}, "same type, got int64 and int32"),
        ("Where", [True, np.float32(1), np.float16(1)], {}, "same type"),
        ("Where", [1, 2, 3], {}, "takes booleans, got int64"),
        ("MatMul", [np.ones(2, np.float32), np.ones(2)], {}, "same type"),
        ("Sqrt", [4], {}, "takes floating-point numbers"),
        ("Gelu", [1.0], {"approximate": "fast"}, "one of none, tanh"),
        ("Mod", [1, 2], {"fmod": 2}, "0 or 1"),
        ("Clip", [[1, 2], [0, 0]], {}, "must be scalars"),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_bad_input_is_refused(op_type, inputs, attributes, message, constant):
    model, feed = single(op_type, *inputs, **attributes)
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*with_constants(model, feed, None if constant else ()))


def test_a_waiting_transpose_passes_through(rng):
    model = parse("""g (float[a, b, c] x, float[c, 1] scale) => (y, index) <float two = {2}> {
        moved = Transpose <perm = [0, 2, 1]> (x)
        squared = Pow(moved, two)
        scaled = Mul(squared, scale)
        clipped = Clip(scaled, , two)
        wide = Cast <to = 11> (clipped)
        axis = Constant <value_int = 1> ()
        running = CumSum(wide, axis)
        shares = Softmax(running)
        axes = Constant <value_ints = [1]> ()
        y = ReduceMean(shares, axes)
        index = ArgMin <axis = 1> (scaled)
    }""")
    feed = {"x": rng.normal(size=(2, 3, 5)).astype(np.float32), "scale": rng.normal(size=(5, 1)).astype(np.float32)}
    assert_same(run_padded(model, feed, ["a", "b", "c"]), onnxruntime_outputs(model, feed))


def test_gradients_and_other_platforms(rng):
    x, positive = np.float32([-1.7, -0.4, 0.2, 0.9, 2.2]), np.float32([0.3, 0.6, 0.45, 0.8, 0.5])
    unary = [(name, "p") for name in UNARY if name not in ("Acosh", "Round")] + [("Tanh", "x")]
    binary = [(name, "x p") for name in ("Add", "Mul", "Div", "Max", "Mean", "PRelu", "Mod", "SwiGLU", "GeGLU")]
    binary.append(("Pow", "p x"))
    for nodes in (unary, ACTIVATIONS, binary):
        check_gradient(*side_by_side(nodes, 29, x=x, p=positive), step=2e-3)
    check_lowers(*side_by_side([*unary, *ACTIVATIONS, *binary], 29, x=x, p=positive))


def test_gradients_stay_finite_far_out():
    model, feed = side_by_side(
        [*ACTIVATIONS, ("Softplus", "x"), ("Sigmoid", "x"), ("Tanh", "x")], 24, x=np.float32([-1e4, 0, 1e4])
    )
    fn, params = onnx_bridge.to_jax(model)
    gradient = jax.jit(jax.grad(lambda feed: sum(y.sum() for y in fn(params, feed).values())))(feed)
    assert np.isfinite(gradient["x"]).all()


def test_fused_activations(rng):
    nodes = [("Gelu", "x"), ("BiasGelu", "x b"), ("FastGelu", "x"), ("FastGelu", "x b"), ("QuickGelu", "x")]
    x, bias = rng.normal(size=(3, 5)).astype(np.float32), rng.normal(size=5).astype(np.float32)
    model, feed = side_by_side([*nodes, ("QuickGelu", "x", {"alpha": 0.5})], domain="com.microsoft", x=x, b=bias)
    assert_same(run_padded(*with_constants(model, feed, ["b"]), ["x[0]"]), onnxruntime_outputs(model, feed))
