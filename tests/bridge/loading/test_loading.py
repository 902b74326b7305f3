"""Ordinary files load. Any other gets a sentence."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_bridge
from onnx_bridge import InferenceSession, ModelError
from onnx_bridge._graph import registry
from tests.harness import assert_same, check, classifier, onnxruntime_outputs, parse, run, with_weights

pytestmark = pytest.mark.unoptimised

FEED = {"image": np.ones((1, 3, 4, 4), np.float32)}


def assert_loads(path):
    assert_same(run(path, FEED), onnxruntime_outputs(classifier(), FEED))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (classifier().SerializeToString()[:900], "truncated"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\x14\x00\x00\x00ORTM" + bytes(64), r"\.ort format"),
        (b"PK\x03\x04" + bytes(64), "zip"),
        (None, "No such file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_files_that_are_not_models(tmp_path, content, cause):
    path = tmp_path / "my model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"my model\.onnx.*{cause}"):
        InferenceSession(path)


def test_a_folder_lists_its_models(tmp_path):
    (tmp_path / "inner.onnx").touch()
    with pytest.raises(ModelError, match=r"is a folder.*inner\.onnx"):
        InferenceSession(tmp_path)


@pytest.mark.parametrize("name", ["mod èle 模型.onnx", "m.json", "m.textproto", "m.onnxtxt", "no_suffix"])
def test_names_and_forms(tmp_path, name):
    onnx.save(classifier(), tmp_path / name)
    assert_loads(str(tmp_path / name))


def with_functions(graph, *functions):
    header = '<domain: "com.microsoft", opset_import: ["" : 21, "com.microsoft" : 1]>\n'
    return parse(graph + "".join(header + function for function in functions))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("g (float x) => (y) { [a] y = Add(x, z)  [b] z = Neg(y) }"), "cycle: '[ab]' -> '[ab]'"),
        (parse("g (float x) => (y) { [a] y = Add(x, z) }"), "'a'.*input 'z' is not defined"),
        (parse("g (float x) => (y) { z = Neg(x) }"), "output 'y' is not defined"),
        (parse("g (float x) => (y) { y = Neg(x)  y = Abs(x) }"), "'y' a second time"),
        (parse('g (float x) => (y) { [a] y = Softmax <axis = "last"> (x) }'), "'a'.*'axis' must be INT, got STRING"),
        (parse("g (float x) => (y) { [a] y = Softmax <axes = 1> (x) }"), "'a'.*no attribute 'axes'"),
        (parse("g (float x) => (y) { [a] y = Cast(x) }"), "'a'.*'to' is required"),
        (parse("g (float x) => (y) { [a] y = Add(x) }"), "'a'.*at least 2 inputs"),
        (
            parse("g (float x) => (y) <float[3] w = {1, 2}> { y = Add(x, w) }"),
            r"tensor 'w' does not match float32\[3\]",
        ),
        (
            with_functions("g (float x) => (y) { y = com.microsoft.f(x) }", "f (a) => (b) { b = com.microsoft.f(a) }"),
            "'f' is recursive",
        ),
    ],
)
def test_bad_graphs(model, message):
    with pytest.raises(ModelError, match=message):
        InferenceSession(model)


def test_every_missing_operator_is_in_one_message():
    model = parse("""g (bool c, float x) => (y) {
        a = Foo(x)
        b = Foo(a)
        d = com.microsoft.Gelu <curve = 2> (b)
        y = If(c) <then_branch = t () => (r) { r = com.microsoft.Bar(d) }, else_branch = e () => (s) { s = Neg(x) }>
    }""")
    with pytest.raises(onnx_bridge.UnsupportedError) as caught:
        InferenceSession(model)
    for part in ("Foo, opset 21 (2x)", "com.microsoft::Bar", "attribute 'curve' is not supported", "register_op"):
        assert part in str(caught.value)


def test_a_newer_opset_runs_only_what_is_unchanged(monkeypatch):
    monkeypatch.setitem(registry.NEWEST_OPSET, "", 21)
    x = np.zeros(1, np.float32)
    assert_same(run(parse("g (float[1] x) => (y) { y = Exp(x) }", opset=22), {"x": x}), [x + 1])
    with pytest.raises(onnx_bridge.UnsupportedError, match="Cos, opset 22: its meaning changed"):
        InferenceSession(parse("g (float[1] x) => (y) { y = Cos(x) }", opset=22))


@pytest.mark.parametrize("op_type", ["Softsign", "LogSoftmax"])
def test_an_operator_without_an_adapter_runs_by_its_schemas_function(monkeypatch, op_type):
    monkeypatch.setitem(registry.OPERATORS, op_type, [])
    check(parse(f"g (float[3] x) => (y) {{ n = Neg(x)  y = {op_type}(n) }}"), {"x": np.float32([1, 2, 3])})


def test_functions_with_defaults_and_nested_references():
    model = with_functions(
        "g (float[2] x) => (y, z) { y = com.microsoft.outer <slope = 0.5> (x)  z = com.microsoft.outer(x) }",
        "outer <slope> (a) => (b) { b = com.microsoft.inner <k: float = @slope> (a) }",
        "inner <k: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }",
    )
    check(model, {"x": np.float32([-4, 4])}, [np.float32([-2, 4]), np.float32([-1, 4])])


def test_overloads_of_one_function_stay_apart():
    model = with_functions(
        "g (float[1] x) => (y, z) { y = com.microsoft.f(x)  z = com.microsoft.f(x) }",
        "f (a) => (b) { b = Neg(a) }",
        "f (a) => (b) { b = Add(a, a) }",
    )
    model.functions[1].overload = model.graph.node[1].overload = "twice"
    assert_same(run(model, {"x": np.float32([3])}), [np.float32([-3]), np.float32([6])])


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(indices):
    model = parse("g (float[2, 2] x) => (y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    check(model, {"x": np.ones((2, 2), np.float32)}, [np.float32([[1, 6], [8, 1]])])


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="weights é.bin", size_threshold=0)
    return path, path.with_name("weights é.bin")


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    for entry in (
        entry for tensor in proto.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = location
    path.write_bytes(proto.SerializeToString())


def test_external_data_that_is_short_or_missing(external):
    path, data = external
    assert_loads(path)
    with pytest.raises(ModelError, match="load the model from its path"):
        InferenceSession(path.read_bytes())
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ModelError, match=r"'weights é\.bin' of tensor 'kernel' is short"):
        InferenceSession(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"'weights é\.bin'.* is missing"):
        InferenceSession(path)


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, monkeypatch, how):
    path, data = external
    outside = data.rename(path.parents[1] / "outside.bin")
    data.symlink_to(outside)
    relocate(path, {"parent": "../outside.bin", "absolute": str(outside), "link": data.name}[how])
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession("m.onnx")


def test_a_hub_cache_of_links_into_blobs_loads(external):
    blobs = external[0].parents[1] / "blobs"
    blobs.mkdir()
    for number, file in enumerate(external):
        file.rename(blobs / f"{number}")
        file.symlink_to(Path("..", "blobs", f"{number}"))
    assert_loads(external[0])


def test_limits_are_refused_quickly_under_a_cap():
    done = subprocess.run(
        [sys.executable, "-m", "tests.bridge.loading.beyond_limits"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("beyond the limit") == 7, done.stdout


SEEDS = [
    classifier(),
    parse("""g (float[n, 4] image) => (y, k) <int64[1] one = {1}, int64[2] shape = {2, -1}, int64 trips = {2}> {
        r = Reshape(image, shape)
        v, k = TopK(r, one)
        s = Slice(r, one, one)
        y = Loop(trips, "", v) <body = b (int64 i, bool go, c) => (go, d) { e = Gather <axis = 1> (r, i)  d = Add(c, e) }>
    }"""),
]


def mutated(model, rng):
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.4:
        data[rng.integers(min(len(data), 500))] = rng.integers(256)
        return bytes(data)
    model = onnx.ModelProto.FromString(bytes(data))
    node, tensor = (each[rng.integers(len(each))] for each in (model.graph.node, model.graph.initializer))
    odd = int(rng.choice([0, 1, -1, 2, 7, -9, 2**31, 2**62]))
    names = ["", "image", tensor.name, *(name for each in model.graph.node for name in each.output)]
    match rng.integers(7):
        case 0:
            node.op_type = rng.choice(
                ["Add", "Concat", "Gather", "Loop", "If", "Reshape", "Conv", "Tile", "Expand", "SequenceAt"]
            )
        case 1:
            node.input[rng.integers(len(node.input))] = rng.choice(names)
        case 2:
            node.attribute.append(helper.make_attribute(rng.choice(["axis", "group", "transA"]), odd))
        case 3:
            node.attribute.append(
                helper.make_attribute(rng.choice(["strides", "dilations", "kernel_shape"]), [odd, odd])
            )
        case 4:
            tensor.CopyFrom(
                numpy_helper.from_array(np.full(rng.integers(3, size=rng.integers(3)), min(odd, 7)), tensor.name)
            )
        case 5:
            tensor.data_type = int(rng.integers(30))
        case 6:
            model.opset_import[0].version = int(rng.integers(1, 25))
    return model.SerializeToString()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_model_runs_or_raises_a_bridge_error(seed):
    rng, refused = np.random.default_rng(seed), 0
    for _ in range(40):
        try:
            run(mutated(SEEDS[seed % 2], rng), {"image": np.ones((2, 4), np.float32)} if seed % 2 else FEED)
        except onnx_bridge.BridgeError:
            refused += 1
    assert 0 < refused < 40


def test_packed_and_empty_external_tensors(tmp_path):
    codes = np.array([[-8, 7, 1]], ml_dtypes.int4)
    model = with_weights(
        parse("g () => (y, empty) { y = Cast <to = 1> (codes) }"), codes=codes, empty=np.zeros((0, 2), np.float32)
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(run(tmp_path / "m.onnx", {}), [np.float32([[-8, 7, 1]]), np.zeros((0, 2), np.float32)])
