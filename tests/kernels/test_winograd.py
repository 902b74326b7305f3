"""Winograd's method leaves no trace of what lies outside a window, and ordinary layers still use it."""

import jax
import numpy as np
import pytest

import jaxops
import onnx_bridge
from jaxops.extend import cpu
from tests.harness import onnxruntime_outputs, run, run_padded, single, with_constants
from tests.kernels.cases import needs_kernels

pytestmark = pytest.mark.unoptimised

# The kernel and the image. With 8 x 12, the tiles are of two places.
SHAPES = [((3, 3), (24, 26)), ((3, 3), (8, 12)), ((3,), (300,)), ((7,), (300,)), ((9,), (300,))]
IN, OUT = 16, 40


def layer(x, w, causal=False):
    halves = [size // 2 for size in w.shape[2:]]
    return single("Conv", x, w, pads=[2 * each for each in halves] + [0] * len(halves) if causal else halves * 2)


def every_way(model, feed):
    """With constant weights, padded, and with the weights as traced arguments."""
    yield run(*with_constants(model, feed, ["x1"]))[0]
    yield run_padded(*with_constants(model, feed, ["x1"]))[0]
    fn, params = onnx_bridge.to_jax(model)
    yield jax.jit(fn)(params, feed)["y0"]


def assert_errors_stay_in_their_windows(x, w, **options):
    (expected,) = onnxruntime_outputs(*layer(x, w, **options))
    (sizes,) = onnxruntime_outputs(*layer(np.abs(x), np.abs(w), **options))
    for y in every_way(*layer(x, w, **options)):
        assert (np.abs(y - expected) <= 2e-5 * sizes).all()


def learned(rng, kernel):
    return rng.standard_normal((OUT, IN, *kernel), np.float32) / 12


@pytest.mark.parametrize(("kernel", "size"), SHAPES)
@pytest.mark.parametrize("outlier", [1e5, -3e38])
def test_an_outlier_spoils_no_other_window(rng, kernel, size, outlier):
    x = rng.standard_normal((1, IN, *size), np.float32)
    x[(0, 5, *rng.integers(size))] = outlier
    assert_errors_stay_in_their_windows(x, learned(rng, kernel))


@pytest.mark.parametrize("start", range(100, 104))
def test_a_causal_layer_does_not_read_the_future(rng, start):
    x = rng.standard_normal((1, IN, 300), np.float32)
    x[..., start:] *= 1e9
    assert_errors_stay_in_their_windows(x, learned(rng, (7,)), causal=True)


@pytest.mark.parametrize(("kernel", "size"), SHAPES)
def test_a_window_of_zeros_gives_zero(rng, kernel, size):
    x = rng.standard_normal((1, IN, *size), np.float32)
    x[..., size[-1] // 2 - 1 :] = 0
    assert_errors_stay_in_their_windows(x, learned(rng, kernel))


@pytest.mark.parametrize(("kernel", "size"), [SHAPES[0], SHAPES[3]])
@pytest.mark.parametrize("kind", ["one sign", "whole numbers", "few magnitudes", "mostly zeros", "learned", "dead"])
def test_only_hand_made_filters_get_the_plain_sums(rng, kernel, size, kind):
    """One such filter among learned ones is enough. The two ways round differently, which tells them apart."""
    x, w = rng.standard_normal((1, IN, *size), np.float32), learned(rng, kernel)
    w[-3] = {
        "one sign": np.abs(w[-3]),
        "whole numbers": np.round(60 * w[-3]),
        "few magnitudes": rng.choice([-2, -1, 1, 2], w[-3].shape) / 3,
        "mostly zeros": w[-3] * (np.arange(IN) == 2).reshape(-1, *[1] * len(kernel)),
        "learned": w[-3],
        "dead": 0,
    }[kind]
    is_plain = kind not in ("learned", "dead") or not cpu.uses_own_kernels
    model, feed = layer(x, w)
    for arguments in [with_constants(model, feed, ["x1"]), *[(model, feed)] * (len(kernel) == 2)]:
        (y,) = run(*arguments)
        (plain,) = run(*arguments, schedule=lambda workload: "native" if "native" in workload.candidates else None)
        np.testing.assert_allclose(y, plain, atol=1e-3)
        assert np.array_equal(y[:, :-3], plain[:, :-3]) == is_plain


def test_a_dilated_mask_is_exact(rng):
    mask = (rng.random((1, IN, 32, 32)) < 0.004).astype(np.float32)
    model, feed = layer(mask, np.ones((OUT, IN, 3, 3), np.float32))
    (expected,) = onnxruntime_outputs(model, feed)
    for y in (*every_way(model, feed), jaxops.conv(*feed.values(), pads=1)):
        np.testing.assert_array_equal(y, expected)


@needs_kernels
def test_the_slices_of_a_volume_use_it_too():
    """`explain()` names only the kernel that cuts the slices."""
    x, w = np.ones((1, 8, 5, 10, 9), np.float32), np.ones((16, 8, 3, 3, 3), np.float32)
    assert 'kernel = "winograd"' in jax.jit(lambda x, w: jaxops.conv(x, w, pads=1)).lower(x, w).as_text()
