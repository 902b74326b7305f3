"""Files that bend the standard, but that ONNX Runtime loads and that have one plain meaning."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_bridge import BridgeError, InferenceSession, ModelError, backend
from tests.harness import assert_same, check, onnxruntime_outputs, parse, run, single, with_weights

pytestmark = pytest.mark.unoptimised

X = np.float32([[1, -2, 3], [-4, 5, 6]])


def test_the_last_of_two_initializers_counts():
    model = parse("g (float[2, 3] x) => (y) <float w = {2}, float w = {3}> { y = Mul(x, w) }")
    assert_same(run(model, {"x": X}), [3 * X])


@pytest.mark.parametrize("first", ["{ w = Constant <value_float = 2.0> ()", "<float w = {2}> {"])
def test_the_last_definition_of_a_constant_counts(first):
    model = parse(
        f"g (float[2, 3] x) => (y) {first} t = Add(x, w)  w = Constant <value_float = 3.0> ()  y = Mul(t, w) }}"
    )
    assert_same([run(model, {"x": X}), onnxruntime_outputs(model, {"x": X})], [[(X + 3) * 3]] * 2)


def test_a_domain_that_is_not_imported_has_its_newest_version():
    model, feed = single("LabelEncoder", [3, 4], domain="ai.onnx.ml", keys_int64s=[4, 3], values_floats=[0.5, 2.0])
    del model.opset_import[1]
    assert_same(run(model, feed), [np.float32([2, 0.5])])


@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
def test_the_highest_of_two_imports_counts(versions):
    model, feed = single("Softmax", np.zeros((1, 2, 4), np.float32), opset=versions[0])
    model.opset_import.append(helper.make_opsetid("ai.onnx", versions[1]))
    assert_same(run(model, feed), [np.full((1, 2, 4), 1 / 4, np.float32)])  # 1 / 8 in opset 11


def test_an_empty_declared_shape_admits_any():
    session = InferenceSession(parse("g (int64 rate) => (y) { y = Neg(rate) }"))
    for rate in map(np.array, (8, [16], [[1, 2, 3]])):
        assert_same(session.run(None, {"rate": rate}), [-rate])
    with pytest.raises(BridgeError, match="expects int64"):
        session.run(None, {"rate": X})


@pytest.mark.parametrize("shape", [(0, 0), (0, 7), (0,)])
def test_concat_skips_an_empty_operand_of_another_shape(shape):
    model, feed = single("Concat", np.zeros(shape, np.float32), X, X, axis=0)
    check(model, feed, [np.concatenate([X, X])], vary=["x1[0]"])


def test_concat_still_refuses_rows_of_another_width():
    with pytest.raises(BridgeError, match="do not match"):
        run(*single("Concat", np.zeros((1, 0), np.float32), X, axis=0))


def test_squeeze_may_name_an_axis_twice():
    check(*single("Squeeze", X[:, None], axes=[1, -2, 1], opset=11), [X], vary=["x0[0]"])


def test_private_attributes_are_ignored():
    assert_same(run(*single("Neg", X, __origin="layer1")), [-X])


@pytest.mark.parametrize("op_type", ["MemcpyFromHost", "MemcpyToHost"])
def test_copies_between_devices_change_nothing(op_type):
    check(*single(op_type, X), [X])


def test_a_rotary_size_is_idle_without_rotation(rng):
    x, w, b = (rng.standard_normal(shape, np.float32) for shape in ((2, 3, 4), (4, 12), 12))
    model, feed = single("Attention", x, w, b, domain="com.microsoft", num_heads=2, rotary_embedding_dim=32)
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def test_the_backend_takes_positional_values_for_initializers():
    model = with_weights(parse("g (float w, float x) => (y) { y = Sub(x, w) }"), w=np.float32(1))
    prepared = backend.prepare(model)
    assert prepared.run([np.float32(5)]) == (4,)
    assert prepared.run([np.float32(2), np.float32(5)]) == (3,)
    with pytest.raises(BridgeError, match="takes the 2 inputs"):
        prepared.run([np.float32(1)] * 3)


@pytest.mark.parametrize(
    ("model_blob", "data_blob", "loads"),
    [
        ("hub/blobs/ab/ab01", "hub/blobs/cd/cd02", True),
        ("hub/models--a--b/blobs/ab01", "hub/blobs/cd/cd02", True),
        ("hub/blobs/ab/ab01", "hub/models--a--b/blobs/cd02", True),
        ("hub/blobs/ab/ab01", "hub/notes", False),
        ("hub/blobs/ab/ab01", "blobs/cd/cd02", False),
    ],
)
def test_external_data_in_a_cache_with_shared_blobs(tmp_path, model_blob, data_blob, loads):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(X, "w"))
    onnx.external_data_helper.set_external_data(weight := model.graph.initializer[0], "m.data")
    weight.ClearField("raw_data")
    snapshot = tmp_path / "hub/models--a--b/snapshots/1234/onnx"
    snapshot.mkdir(parents=True)
    for name, blob, content in (("m.onnx", model_blob, model.SerializeToString()), ("m.data", data_blob, X.tobytes())):
        (tmp_path / blob).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / blob).write_bytes(content)
        (snapshot / name).symlink_to(os.path.relpath(tmp_path / blob, snapshot))
    if loads:
        assert_same(run(snapshot / "m.onnx", {"x": X}), [2 * X])
    else:
        with pytest.raises(ModelError, match="outside the model's folder"):
            InferenceSession(snapshot / "m.onnx")
