"""The standard's node tests, which come with the `onnx` package."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnx_bridge import backend
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.types import HostArray

# These record one particular stream of random numbers, or expect digits that their own graph rounds away.
_UNSCORED = re.compile(
    r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?|test_logsoftmax_small_log_probability.*_expanded(_ver18)?"
)


def _average_without_overhang(x: HostArray) -> HostArray:
    """Windows of 5 taps, 2 apart, every 3 places. A window that hangs over the end has fewer elements."""
    for axis in (2, 3, 4):
        windows = [range(start, min(start + 9, x.shape[axis]), 2) for start in range(0, x.shape[axis] - 6, 3)]
        x = np.stack([x.take(window, axis).mean(axis, np.float64) for window in windows], axis)
    return x.astype(np.float32)


def _inverse_dft(x: HostArray, *_: HostArray) -> HostArray:
    y = np.fft.ifft(x.astype(np.float64).view(np.complex128), axis=1)
    return np.concatenate([y.real, y.imag], -1).astype(np.float32)


# Cases whose expected values are wrong. Where one fails, it must match the right values, at its own tolerance.
_CORRECTED: dict[str, Callable[..., HostArray]] = {
    # It has no pads, yet counts the part of a window that ceil_mode lets hang over the end as padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": _average_without_overhang,
    # These expect NumPy's float32 rounding noise, beyond their tolerance, where the true value is zero.
    "test_dft_inverse": _inverse_dft,
    "test_dft_inverse_opset19": _inverse_dft,
}


@functools.cache
def node_tests() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if not _UNSCORED.fullmatch(case.name)]


def kind_of(case: TestCase) -> tuple[str, frozenset[int]] | None:
    """The operator and the element types of a case that has one node."""
    assert case.model is not None
    graph = case.model.graph
    types = frozenset(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    return (graph.node[0].op_type, types) if len(graph.node) == 1 else None


def broadest_first(cases: list[TestCase]) -> list[TestCase]:
    """One case for each operator and set of types, then a second for each, and so on."""
    seen: Counter[object] = Counter()

    def turn(case: TestCase) -> int:
        seen[kind := kind_of(case)] += 1
        return seen[kind]

    return sorted(cases, key=turn)


def failure(case: TestCase, device: str) -> str | None:
    """Run the case, and say what went wrong, if anything did."""
    assert case.model is not None and case.data_sets is not None
    try:
        prepared = backend.prepare(case.model, device)
        for given, expected in case.data_sets:
            actual = prepared.run(inputs := plain(given))
            try:
                _assert_matches(actual, plain(expected), case)
            except AssertionError:
                if case.name not in _CORRECTED:
                    raise
                _assert_matches(actual, [_CORRECTED[case.name](*inputs)], case)
    except Exception as error:  # one case must not cost the others their results
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    return None


def plain(value: object) -> Value:
    """A case's value, which may be a nested sequence, in NumPy arrays."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return None if value is None else np.asarray(value)


def _assert_matches(actual: Value, expected: Value, case: TestCase) -> None:
    if expected is None:
        np.testing.assert_equal(actual, None)
    elif isinstance(expected, list):
        for got, want in zip(actual, expected, strict=True):
            _assert_matches(got, want, case)
    elif expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)
