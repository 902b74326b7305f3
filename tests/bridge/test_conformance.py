"""The standard's node tests."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import onnx_bridge
from tests.harness import onnxruntime_outputs

# These record one particular stream of random numbers, or expect digits that their own graph rounds away.
UNSCORED = re.compile(
    r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?|test_logsoftmax_small_log_probability.*_expanded(_ver18)?"
)


def _by_onnxruntime(case, inputs):
    return onnxruntime_outputs(case.model, {"x": inputs[0]})


def _inverse_dft_in_float64(case, inputs):
    y = np.fft.ifft(inputs[0].astype(np.float64).view(np.complex128), axis=1)
    return [np.concatenate([y.real, y.imag], -1).astype(np.float32)]


# Cases whose expected values are wrong. Where one fails, it must match the right values, at its own tolerance.
CORRECTED = {
    # It has no pads, yet counts the part of a window that ceil_mode lets hang over the end as padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": _by_onnxruntime,
    # These expect NumPy's float32 rounding noise, beyond their tolerance, where the true value is zero.
    # JAX 0.10.2 happens to round alike; later releases give the zero.
    "test_dft_inverse": _inverse_dft_in_float64,
    "test_dft_inverse_opset19": _inverse_dft_in_float64,
}
SHARES = 24  # making the cases takes a while, so they are made on first use, not at collection


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if not UNSCORED.fullmatch(case.name)]


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return None if value is None else np.asarray(value)


def assert_matches(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        for got, want in zip(actual, expected, strict=True):
            assert_matches(got, want, case)
    elif expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests(share, request):
    failures, mine = {}, cases()[share * len(cases()) // SHARES : (share + 1) * len(cases()) // SHARES]
    for case in mine:
        try:
            prepared = onnx_bridge.backend.prepare(case.model, request.config.getoption("--device"))
            for inputs, expected in case.data_sets:
                actual = prepared.run(plain(inputs))
                try:
                    assert_matches(actual, plain(expected), case)
                except AssertionError:
                    if case.name not in CORRECTED:
                        raise
                    assert_matches(actual, CORRECTED[case.name](case, inputs), case)
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"[:300]
    assert mine
    assert not failures
