"""An `OrtValue` on the CPU shares its memory, as ONNX Runtime's does."""

import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_bridge import InferenceSession, InputError, OrtValue, UnsupportedError
from tests.harness import parse

pytestmark = pytest.mark.unoptimised

X = np.float32([1, 2, 3])


class Foreign:
    """Another library's tensor."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


SOURCES = {
    "array": lambda array: array,
    "object": Foreign,
    "capsule": lambda array: array.__dlpack__(),
    "versioned capsule": lambda array: array.__dlpack__(max_version=(1, 0)),
}


@pytest.fixture(scope="module")
def session():
    return InferenceSession(parse("g (float[3] x) => (float[3] y) { y = Add(x, x) }"), device="cpu")


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_dlpack_inputs_are_read_late_and_outputs_written(session, source):
    x, y = np.zeros(4, np.float32)[1:], np.zeros(6, np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(source(x)))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(source(y[::2])))
    x[:] = X
    session.run_with_iobinding(binding)
    assert y.tolist() == [2, 0, 4, 0, 6, 0]
    assert not np.shares_memory(binding.copy_outputs_to_cpu()[0], y)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float64", "complex64"])
def test_any_layout_comes_through_a_capsule(dtype):
    random = np.random.default_rng(0)
    for rank in [0, 1, 2, 3, 4] * 4:
        whole = np.asarray(random.integers(0, 99, random.integers(0, 5, rank))).astype(dtype)
        view = whole[(*(slice(None, None, step) for step in random.choice([1, 2, -1], rank)), ...)]
        view = view.transpose(random.permutation(rank))
        np.testing.assert_array_equal(OrtValue.from_dlpack(Foreign(view)).numpy(), view, strict=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_narrow_floats_come_through_a_capsule(dtype):
    value = OrtValue.from_dlpack(jnp.asarray(X, dtype).__dlpack__()).numpy()
    assert (value.dtype, value.tolist()) == (dtype, [1, 2, 3])


def test_the_source_lives_as_long_as_the_view():
    x = X.copy()
    alive, view = weakref.ref(x), OrtValue.from_dlpack(x.__dlpack__()).numpy()
    del x
    assert alive() is not None
    del view
    assert alive() is None


def test_an_output_that_cannot_be_written_is_refused(session):
    binding, frozen = session.io_binding(), X.copy()
    frozen.flags.writeable = False
    binding.bind_cpu_input("x", X)
    with pytest.raises(UnsupportedError, match="output 'y' cannot be written into a JAX array"):
        binding.bind_ortvalue_output("y", OrtValue.from_dlpack(jnp.zeros(3)))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(Foreign(frozen)))
    with pytest.raises(InputError, match="read-only"):
        session.run_with_iobinding(binding)
    with pytest.raises(InputError, match="got list"):
        OrtValue.from_dlpack([1, 2])


def test_numpy_is_a_view_of_made_and_computed_values(session):
    made = OrtValue.ortvalue_from_shape_and_type([3], np.float32)
    for value in (made, *session.run_with_ort_values(None, {"x": made})):
        address = value.data_ptr()
        value.numpy()[:] = X
        assert (np.asarray(value).tolist(), np.asarray(value).ctypes.data) == ([1, 2, 3], address)
        assert np.array(value).ctypes.data != address
        assert session.run(None, {"x": value})[0].tolist() == [2, 4, 6]


def test_bits_can_be_read_as_an_onnx_type():
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.numpy().tolist()) == ("tensor(bfloat16)", [1, 2, 3])
    with pytest.raises(InputError, match="same width"):
        OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.FLOAT)
