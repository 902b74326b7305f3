import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import onnx_bridge
from tests.harness import assert_same, classifier, onnxruntime_outputs, run

pytestmark = pytest.mark.unoptimised

WORKLOAD = jaxops.Workload("conv", {"kernel": [3, 3], "groups": 1}, ("direct", "matmul", "winograd"), "direct", "stem")
# A file as format version 1 has it. It must open in every later release.
VERSION_1 = """{
  "version": 1,
  "device": {"platform": "cpu", "kind": "cpu"},
  "about": {"system": "Linux x86_64"},
  "entries": [
    {"kind": "conv", "workload": {"kernel": [3, 3]}, "lowering": "matmul", "milliseconds": {"direct": 2, "matmul": 1}}
  ]
}"""


def table(*entries):
    return {"entries": list(entries)}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "s.json").write_text(VERSION_1, encoding, newline=newline)
    with jaxops.use_platform("cpu"):
        assert jaxops.Schedule(tmp_path / "s.json")(WORKLOAD) == "matmul"


def test_precedence():
    by_shape = {"kind": "conv", "workload": {"kernel": (3, 3)}, "lowering": "matmul"}
    by_node = {"node": "stem", "lowering": "winograd"}
    assert jaxops.Schedule(table(by_shape, by_node))(WORKLOAD) == "winograd"
    assert jaxops.Schedule(table(by_shape), table(by_node))(WORKLOAD) == "matmul"
    assert jaxops.Schedule(lambda _: None, table({**by_node, "node": "other"}, by_shape))(WORKLOAD) == "matmul"
    assert (
        jaxops.Schedule(table({"kind": "conv", "lowering": "shifted"}, {**by_shape, "workload": {"groups": 2}}))(
            WORKLOAD
        )
        is None
    )


def test_a_schedule_is_part_of_the_compilation_key():
    convolve, operands = jax.jit(lambda x, w: jaxops.conv(x, w)), (jnp.ones((1, 4, 8, 8)), jnp.ones((4, 4, 3, 3)))
    for lowering in ("direct", "matmul", "direct"):
        with jaxops.use_schedule(table({"kind": "conv", "lowering": lowering})):
            assert ("stablehlo.convolution" in convolve.lower(*operands).as_text()) == (lowering == "direct")


def test_a_session_passes_its_nodes_names():
    seen = []
    onnx_bridge.InferenceSession(classifier(), schedule=seen.append, buckets=False).run(
        None, {"image": np.ones((1, 3, 4, 4), np.float32)}
    )
    (workload,) = [each for each in seen if each.kind == "conv"]
    assert workload.node in ("conv", "norm")
    assert workload.params["size"] == [4, 4]


def test_another_devices_schedule_warns_and_falls_back():
    schedule = jaxops.Schedule({**json.loads(VERSION_1), "device": {"platform": "gpu", "kind": "Imagined 9000"}})
    with pytest.warns(UserWarning, match="made for gpu Imagined 9000"):
        assert schedule(WORKLOAD) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "entries": []}, "version 2"),
        ({"version": "1", "entries": []}, "'version' must be a whole number"),
        ({"entires": []}, "unknown field 'entires'"),
        (table({"kind": "conv", "Kind": "conv", "lowering": "direct"}), "entry 1 has a field twice"),
        (table({"kind": "conv", "lowering": "direct", "workload": {"kernel": ["3", 3]}}), "entry 1: .*'kernel' cannot"),
        (table({"lowering": "direct"}), "entry 1 needs"),
        (table("direct"), "entry 1 must be an object"),
    ],
)
def test_a_malformed_schedule_names_the_entry(content, message):
    with pytest.raises(jaxops.ScheduleError, match=message):
        jaxops.Schedule(content)
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        onnx_bridge.InferenceSession(classifier(), schedule=content)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("typed", [str.upper, str.title])
def test_names_have_any_letter_case_except_a_nodes(typed):
    with jaxops.use_platform("cpu"):
        assert jaxops.Schedule(json.loads(typed(VERSION_1)))(WORKLOAD) == "matmul"
    assert jaxops.Schedule(lambda _: typed(" winograd"))(WORKLOAD) == "winograd"
    assert jaxops.Schedule(table({"node": typed("stem"), "lowering": "matmul"}))(WORKLOAD) is None
    by_type = table({"kind": "conv", "workload": {"dtype": typed("float32")}, "lowering": "matmul"})
    assert jaxops.Schedule(by_type)(jaxops.Workload("conv", {"dtype": "float32"}, ("matmul",), "direct")) == "matmul"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "conv", "lowering": "fft"}, "lowering 'fft'"),
        ({"node": "stem", "lowering": "fft"}, "lowering 'fft'"),
        ({"kind": "convolution", "lowering": "matmul"}, "kind 'convolution'"),
        ({"kind": "conv", "lowering": "matmul", "workload": {"kernels": 3}}, "workload field 'kernels'"),
    ],
)
def test_an_unknown_name_warns_and_spoils_no_other_entry(entry, message):
    with pytest.warns(UserWarning, match=f"entry 1 names the unknown {message}"):
        assert jaxops.Schedule(table(entry))(WORKLOAD) is None
        assert jaxops.Schedule(table(entry, {"kind": "conv", "lowering": "winograd"}))(WORKLOAD) == "winograd"


def test_a_function_must_name_a_lowering():
    assert jaxops.Schedule(lambda _: "shifted")(WORKLOAD) is None
    with pytest.warns(UserWarning, match="unknown lowering 'fft'"):
        assert jaxops.Schedule(lambda _: "fft")(WORKLOAD) is None
    with pytest.raises(jaxops.ScheduleError, match="name or None, got 3"):
        jaxops.Schedule(lambda _: 3)(WORKLOAD)


def test_a_models_schedule_opens_without_the_bridge():
    chosen = {"matmul": "plain", "packed_matmul": "packed", "compiler": "eigen"}
    entries = [{"kind": kind, "lowering": lowering} for kind, lowering in chosen.items()]
    program = f"import sys, jaxops; jaxops.Schedule({{'entries': {entries}}}); assert 'onnx_bridge' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


# Every word that a schedule of format version 1 may hold.
RELEASED = {
    "conv": "direct direct_nchw matmul matmul_nchw winograd winograd2 shifted broadcast",
    "conv_transpose": "direct subpixel",
    "matmul": "plain transposed halves",
    "attention": "plain deferred fused cudnn",
    "quantized_matmul": "int8 mixed float32",
    "packed_matmul": "dequantized packed words",
    "batch": "whole parts",
    "compiler": "default wide_vectors eigen_convolutions eigen",
}


@pytest.mark.filterwarnings("ignore:.*names the unknown")
def test_every_released_lowering_still_loads_and_one_that_is_gone_gets_the_built_in_rule(rng):
    entries = [{"kind": kind, "lowering": name} for kind, names in RELEASED.items() for name in names.split()]
    jaxops.Schedule(table(*entries))
    model, feed = classifier(), {"image": rng.standard_normal((1, 3, 4, 4), np.float32)}
    gone = {"conv": "broadcast", "matmul": "transposed"}
    for schedule in (table(*entries[::-1]), lambda workload: gone.get(workload.kind)):
        assert_same(run(model, feed, schedule=schedule), onnxruntime_outputs(model, feed))
