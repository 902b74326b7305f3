"""Programs written for ONNX Runtime see the same things here."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_bridge
from tests.harness import assert_same, parse, with_weights

X = np.float32([[1, 2], [3, 4]])


@pytest.fixture
def model():
    proto = parse("""g (float[n, 2] x, float[2] k, seq(int64[?]) s) => (float[n, 2] y, int64 count) {
        y = Mul(x, k)
        count = SequenceLength(s)
    }""")
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    proto.producer_name, proto.doc_string = "maker", "about"
    return with_weights(proto, k=np.float32([10, 100])).SerializeToString()


def on_both(program):
    return [program(ort) for ort in (onnx_bridge, onnxruntime)]


def test_descriptions(model):
    def program(ort):
        session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        values = [*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()]
        meta = session.get_modelmeta()
        fields = [getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]
        return (
            [(each.name, each.type, each.shape) for each in values],
            fields,
            session.get_providers(),
            session.get_provider_options(),
        )

    ours, theirs = on_both(program)
    assert ours == theirs


def test_options_and_overridden_initializers(model):
    def program(ort):
        ort.set_default_logger_severity(3)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode, options.intra_op_num_threads = ort.ExecutionMode.ORT_SEQUENTIAL, 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
        session = ort.InferenceSession(model, sess_options=options, providers=providers)
        feed = {"x": X, "s": [np.array([1])]}
        return [
            session.run(output_names=["y"], input_feed=feed, run_options=ort.RunOptions()),
            session.run([], {**feed, "k": np.float32([1, -1])}),
            session.run(None, feed),
        ]

    assert_same(*on_both(program))


def test_option_classes_have_onnxruntimes_fields_and_no_others():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = on_both(lambda ort, name=name: getattr(ort, name)())
        for field in (each for each in dir(theirs) if each[0] != "_" and not callable(getattr(theirs, each))):
            value = getattr(theirs, field)
            assert getattr(ours, field) == getattr(value, "value", value)
        with pytest.raises(AttributeError):
            ours.misspelt = 1


def test_io_binding():
    model = parse(
        "g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z, float[n, 2] w) { y = Neg(x)  z = Add(x, x)  w = Mul(x, x) }"
    )

    def program(ort):
        session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        binding, buffer = session.io_binding(), np.zeros_like(X)
        x, z = ort.OrtValue.ortvalue_from_numpy(X.copy()), ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
        binding.bind_ortvalue_input("x", x)
        binding.bind_output("y")
        binding.bind_ortvalue_output("z", z)
        binding.bind_output("w", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        x.update_inplace(X + 1)
        session.run_with_iobinding(binding)
        assert (z.shape(), z.data_type(), z.device_name(), z.is_tensor()) == ([2, 2], "tensor(float)", "cpu", True)
        by_value = session.run_with_ort_values(["y"], {"x": binding.get_outputs()[0]})
        return [*binding.copy_outputs_to_cpu(), z.numpy(), buffer, by_value[0].numpy(), *session.run(["y"], {"x": x})]

    assert_same(*on_both(program))


def test_providers_are_taken_in_order_with_a_warning(model):
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available; using CPUExecutionProvider"):
        session = onnx_bridge.InferenceSession(model, providers=["CoreMLExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert onnx_bridge.get_available_providers()[-1] == "CPUExecutionProvider"
    session.set_providers(["CPUExecutionProvider"], [{"device_id": 1}])
    (y,) = session.run_on_device(["y"], {"x": X, "s": []})
    assert [device.id for device in y.devices()] == [1]


def test_run_async(model):
    session, calls = onnx_bridge.InferenceSession(model), queue.Queue()
    for feed in ({"x": X, "s": []}, {}):
        session.run_async(["y"], feed, lambda *given: calls.put(given), "mine")
        outputs, user_data, error = calls.get(timeout=60)
        assert (len(outputs), user_data, "lacks" in error) == (bool(feed), "mine", not feed)


def test_set_seed_makes_runs_repeat():
    session = onnx_bridge.InferenceSession(parse("g () => (y) { y = RandomNormal <shape = [4]> () }"))
    draws = []
    for _ in range(2):
        onnx_bridge.set_seed(7)
        draws.append([session.run(None, {})[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
