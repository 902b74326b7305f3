import numpy as np
import pytest

import onnx_bridge
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

COMPLEX = np.random.default_rng(0).standard_normal((2, 43, 2)).astype(np.float32)
REAL = COMPLEX[..., :1].copy()
WINDOW = np.hanning(20).astype(np.float32)


@pytest.mark.parametrize(
    ("x", "length", "attributes"),
    [
        (REAL, None, {"onesided": 1}),
        (REAL, 50, {}),
        (COMPLEX, None, {"inverse": 1}),
        (COMPLEX, None, {"inverse": 1, "onesided": 1}),
    ],
)
def test_dft(x, length, attributes):
    model, feed = single("DFT", x, length, **attributes)
    model, feed = with_constants(model, feed, set(feed) - {"x0"})
    assert_same(run_padded(model, feed, ["x0[0]", "x0[1]"]), reference_outputs(model, feed), atol=1e-4)


def test_dft_17_takes_axis_1_and_keeps_double_precision():
    x = COMPLEX.reshape(1, 2, 43, 2).astype(np.float64)
    assert_same(run(*single("DFT", x, opset=17)), [np.stack([x[:, 0] + x[:, 1], x[:, 0] - x[:, 1]], 1)], 1e-12, 1e-12)


@pytest.mark.parametrize(
    ("x", "others", "onesided"), [(REAL, [6, WINDOW], 1), (COMPLEX, [1, None, 20], 0), (REAL, [9, WINDOW[5:9], 4], 0)]
)
def test_stft(x, others, onesided):
    model, feed = single("STFT", x, *others, onesided=onesided)
    model, feed = with_constants(model, feed, set(feed) - {"x0"})
    assert_same(run_padded(model, feed, ["x0[0]", "x0[1]"]), reference_outputs(model, feed))


@pytest.mark.parametrize(("kind", "periodic"), [("HannWindow", 1), ("HammingWindow", 0), ("BlackmanWindow", 0)])
def test_windows(kind, periodic):
    model, feed = single(kind, 11, periodic=periodic)
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))
    assert_same(run_padded(model, feed), onnxruntime_outputs(model, feed))


def test_mel_bands_narrower_than_a_bin():
    model, feed = single("MelWeightMatrix", 80, 400, 16000, np.float32(0), np.float32(8000))
    check(model, feed)
    assert_same(run_padded(model, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("DFT", REAL, None, -1), "last axis"),
        (("DFT", REAL, 0), "must be positive"),
        (("STFT", REAL, 0, WINDOW), "must be positive"),
        (("STFT", REAL, 2, WINDOW, 16), "frame_length is 16"),
        (("MelWeightMatrix", 8, 16, 8000, np.float32(0), np.float32(9000)), "outside the 9 bins"),
    ],
)
def test_bad_input(node, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*single(*node))


def test_gradient_and_other_platforms():
    model, feed = single("STFT", REAL, 6, WINDOW)
    check_gradient(model, feed)
    check_lowers(model, feed, static=["x1"])


@np.errstate(divide="ignore")
def test_the_phase_of_a_constant_signal_is_defined():
    (y,) = run(*single("STFT", np.ones((1, 32, 1), np.float32), 4, None, 8))
    assert_same(y[0, 0], np.float32([[8, 0]] + [[0, 0]] * 4), atol=1e-8)
    assert np.isfinite(np.arctan(y[..., 1] / y[..., 0])).all()
    (y,) = run(*single("STFT", np.ones((1, 300, 1), np.float32), 4, None, 128))
    assert np.isfinite(np.arctan(y[..., 1] / y[..., 0])).all()


@pytest.mark.parametrize("length", [12, 16, 20, 30])
def test_phases_that_hang_on_rounding_are_those_of_onnxruntime(length):
    rng = np.random.default_rng(length)
    signal = np.concatenate([rng.normal(size=8).repeat(100), rng.normal(size=800)]).astype(np.float32)[None, :, None]
    window = np.hanning(length + 1)[:-1].astype(np.float32)
    model, feed = single("STFT", signal, 5, window, length)
    (y,), (peer,) = run(model, feed), onnxruntime_outputs(model, feed)
    assert ((y > 0) == (peer > 0))[peer != 0].mean() > 0.95  # a plain FFT agrees on four in five
    assert (np.sign(y) == np.sign(peer))[..., [0, -1], 1].mean() > 0.85  # of bins that are real
    exact = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal.ravel().astype(float), length)[::5] * window)
    assert np.abs(y[0, ..., 0] + 1j * y[0, ..., 1] - exact).max() < 5e-7 * np.abs(exact).max()
