import numpy as np
import pytest

from tests.harness import check, check_gradient, check_lowers, parse, reference_outputs, single

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 4, 5, 3)).astype(np.float32)
CHANNELS = [X[0, :, 0, 0], X[1, :, 0, 0]]
VARY = ["x0[0]", "x0[2]", "x0[3]"]


@pytest.mark.parametrize(
    ("op_type", "weights", "options"),
    [
        ("LayerNormalization", [X[0, 0], X[1, 1]], {"axis": 2, "outputs": 3}),
        ("SimplifiedLayerNormalization", [X[0, 0, 0]], {"opset": 14, "axis": -1, "epsilon": 0.1}),
        ("RMSNormalization", [X[0, 0]], {"opset": 23, "axis": -2}),
        ("InstanceNormalization", CHANNELS, {"epsilon": 0.01}),
        ("GroupNormalization", CHANNELS, {"num_groups": 2}),
        ("LpNormalization", [], {"axis": 2, "p": 1}),
        ("MeanVarianceNormalization", [], {}),
    ],
)
def test_statistics_are_over_the_true_size(op_type, weights, options):
    check(*single(op_type, X, *weights, **options), vary=VARY[: 2 if "Simplified" in op_type else 3], atol=1e-4)


def test_group_normalization_18_scales_whole_groups():
    scale, bias = np.float32([2, 3]), np.float32([1, -1])
    expected = reference_outputs(*single("GroupNormalization", X, scale.repeat(2), bias.repeat(2), num_groups=2))
    check(*single("GroupNormalization", X, scale, bias, num_groups=2, opset=18), expected)


def test_channels_last_input():
    model = parse("""g (float[n, h, w, 3] x, float[3] s) => (y) {
        first = Transpose <perm = [0, 3, 1, 2]> (x)
        each = InstanceNormalization(first, s, s)
        y = GroupNormalization <num_groups = 1> (each, s, s)
    }""")
    check(model, {"x": X, "s": X[0, 0, 0]}, vary=["w"], weights=["s"])


def test_a_zero_vector_has_a_zero_direction():
    check(*single("LpNormalization", np.float32([[0, 0], [3, 4]])), [np.float32([[0, 0], [0.6, 0.8]])])


def test_float16_statistics_are_taken_in_float32():
    x = np.float16([[60000, -60000]])
    check(*single("LayerNormalization", x, np.ones(2, np.float16)), [np.float16([[1, -1]])])


def test_gradients_and_other_platforms():
    model, feed = single("GroupNormalization", X, *CHANNELS, num_groups=2)
    check_gradient(model, feed)
    check_lowers(model, feed)
