import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

import onnx_bridge
from tests.bridge.side_by_side import side_by_side
from tests.harness import assert_same, check, check_gradient, check_lowers, parse, run, run_padded, single

FLOAT8 = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ]
NARROW = [T.FLOAT16, T.BFLOAT16, *FLOAT8, T.FLOAT4E2M1, T.FLOAT6E2M3, T.FLOAT6E3M2]
dtype_of = helper.tensor_dtype_to_np_dtype
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")


def every_value(code):
    dtype = np.dtype(dtype_of(code))
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


def ascending(code):
    values = np.unique(np.abs(every_value(code).astype(np.float64)))
    return values[np.isfinite(values)]


def assert_identical(actual, expected):
    """Equal values and equal signs of zero."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@pytest.mark.parametrize(
    ("source", "to"), [(np.float32, to) for to in NARROW] + [(np.float64, to) for to in NARROW[:3]]
)
def test_every_tie_goes_to_even_and_its_neighbours_to_the_nearest(source, to):
    grid = ascending(to)
    grid = grid[128:] if to == T.BFLOAT16 else grid  # its subnormals are float32's, which XLA flushes
    ties = ((grid[:-1] + grid[1:]) / 2).astype(source)
    x = np.concatenate([np.nextafter(ties, source(0)), ties, np.nextafter(ties, source(np.inf))])
    expected = np.concatenate([grid[:-1], grid[(np.arange(ties.size) + 1) // 2 * 2], grid[1:]])
    (actual,) = run(*single("Cast", np.stack([x, -x]), to=to, opset=28))
    assert_identical(actual, np.stack([expected, -expected]).astype(dtype_of(to)))


def test_every_narrow_value_widens_exactly():
    feed = {f"x{code}": every_value(code) for code in [*NARROW[2:], T.FLOAT8E8M0]}
    model, feed = side_by_side([("Cast", name, {"to": T.FLOAT}) for name in feed], 28, **feed)
    for actual, x in zip(run(model, feed), feed.values(), strict=True):
        assert_identical(actual, x.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
def test_values_beyond_the_range(saturate):
    x = np.float32(
        [np.inf, -np.inf, np.nan, 3.4e38, -1e6, 65519, 65520, 61439, 61440, 464, 465, 247, 248, -0.0, -1e-30]
    )
    model, feed = side_by_side([("Cast", "x", {"to": to, "saturate": saturate}) for to in NARROW], 28, x=x)
    for actual, to in zip(run(model, feed), NARROW, strict=True):
        largest = ascending(to)[-1] if saturate and to in FLOAT8 else np.inf
        assert_identical(actual, np.clip(x, -largest, largest).astype(dtype_of(to)))


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_powers_of_two(source):
    x = np.array([1, 1.25, 1.5, 2.0**-127, 1.25 * 2.0**-127, 2.0**127, 0, 2.0**-130, 3e38, np.inf, np.nan], source)
    inside = {
        "up": [127, 128, 128, 0, 1, 254],
        "down": [127, 127, 127, 0, 0, 254],
        "nearest": [127, 127, 128, 0, 0, 254],
    }
    outside = {0: [255] * 5, 1: [0, 0, 254, 254, 255]}
    options = [{"to": T.FLOAT8E8M0, "round_mode": mode, "saturate": each} for mode in inside for each in outside]
    actual = run(*side_by_side([("Cast", "x", each) for each in options], 25, x=x))
    expected = [inside[each["round_mode"]] + outside[each["saturate"]] for each in options]
    assert [codes.view(np.uint8).tolist() for codes in actual] == expected


def test_integers_wrap_and_floats_truncate():
    whole, real = np.array([2**40 + 200, -9, 17, 0, 2**63 - 1]), np.float32([-1.9, -0.5, 0.5, 1.9, 0])
    cases = [("whole", to) for to in (T.INT2, T.UINT2, T.INT4, T.UINT4, T.INT8, T.UINT16, T.INT32, T.UINT64, T.BOOL)]
    cases += [("real", to) for to in (T.INT2, T.INT4, T.INT8, T.INT64, T.BOOL)] + [("whole", T.FLOAT16)]
    model, feed = side_by_side([("Cast", name, {"to": to}) for name, to in cases], 25, whole=whole, real=real)
    expected = [feed[name].astype(dtype_of(to)) for name, to in cases]
    assert_same(run_padded(model, feed, ["whole[0]", "real[0]"]), expected, 0, 0)


@pytest.mark.parametrize("to", [T.FLOAT16, T.BFLOAT16, T.FLOAT8E4M3FN, T.FLOAT6E2M3, T.INT4, T.BOOL])
def test_a_round_trip_is_not_simplified_away(to):
    model = parse(f"g (float[n] x) => (y) {{ narrow = Cast <to = {to}> (x) y = CastLike(narrow, x) }}", 28)
    x = np.float32([0.1, -3.14159, 0, 1e-6, 5.001])
    assert_same(run(model, {"x": x}), [x.astype(dtype_of(to)).astype(np.float32)], 0, 0)


def test_cast_like_ignores_the_shape_of_its_second_input():
    x = np.float32([[1.5, -2.5, 3]] * 2)
    check(*single("CastLike", x, np.zeros(7, np.int16)), [x.astype(np.int16)], vary=["x0[1]", "x1[0]"])


def test_bit_cast(rng):
    feed = {
        "a": rng.normal(size=(2, 3)).astype(np.float32),
        "b": rng.normal(size=6).astype(np.float32).view(np.complex64),
        "c": rng.normal(size=6).astype(np.float32).view(np.int64),
        "d": np.array([True, False]),
        "e": np.uint8([0, 1]),
        "f": np.arange(16).astype(ml_dtypes.uint4),
    }
    targets = [T.INT32, T.UINT64, T.COMPLEX64, T.INT8, T.BOOL, T.FLOAT4E2M1]
    pairs = list(zip(feed, targets, strict=True))
    model, feed = side_by_side([("BitCast", name, {"to": to}) for name, to in pairs], 26, **feed)
    assert_same(run_padded(model, feed, ["a[1]", "c[0]"]), [feed[name].view(dtype_of(to)) for name, to in pairs], 0, 0)
    with pytest.raises(onnx_bridge.BridgeError, match="float32 has 32 bits, but int16 has 16"):
        run(*single("BitCast", feed["a"], to=T.INT16, opset=26))


def test_gradients_and_other_platforms(rng):
    x = rng.normal(size=8).astype(np.float32)
    check_gradient(*single("Cast", x, to=T.FLOAT16), step=0.5)
    check_lowers(*side_by_side([("Cast", "x", {"to": to}) for to in [*NARROW[:7], T.FLOAT8E8M0, T.INT4]], 25, x=x))
    fn, params = onnx_bridge.to_jax(single("Cast", x, to=T.INT64)[0])
    assert_same(jax.jit(fn)(params, {"x0": x})["y0"], x.astype(np.int32))
