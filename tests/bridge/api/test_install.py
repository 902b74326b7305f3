"""Programs that import `onnxruntime` themselves. Each runs in a process of its own, since `install` lasts."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_bridge
from onnx_bridge._api.compat import install
from onnx_bridge.transformers.io_binding_helper import TypeHelper
from tests.harness import parse, with_weights

pytestmark = pytest.mark.unoptimised

ROOT = Path(__file__).parents[3]
DOUBLE = "g (float[2] x) => (float[2] y) { y = Add(x, x) }"
CLIENT = """
    import importlib.metadata, importlib.util, multiprocessing, sys
    assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
    import onnxruntime as ort
    import onnxruntime.backend
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    def work():
        session = ort.InferenceSession("model.onnx")
        try:
            session.run(None, {"x": [1.0]})
        except InvalidArgument:
            return ort.__name__, TypeHelper.__module__.split(".")[0], session.run(None, {"x": [1, 2]})[0].tolist()

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(sys.argv[1:], work(), pool.apply(work))
        sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    onnx.save(parse(DOUBLE), tmp_path / "model.onnx")

    def call(*words, path=()):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path])), "XDG_CACHE_HOME": "cache"}
        return subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=tmp_path, env=environment)

    return call


def packages_without_onnxruntime(folder):
    folder.mkdir()
    for entry in Path(onnxruntime.__file__).parents[1].iterdir():
        if not entry.name.startswith("onnxruntime"):
            (folder / entry.name).symlink_to(entry)
    return folder


@pytest.mark.parametrize(("program", "is_present"), [(["client.py"], False), (["-m", "client"], True)])
def test_a_program_and_its_workers_run_unedited(python, tmp_path, program, is_present):
    (tmp_path / "client.py").write_text(textwrap.dedent(CLIENT))
    flags, path = ([], []) if is_present else (["-S"], [packages_without_onnxruntime(tmp_path / "packages")])
    assert (python(*flags, "-c", "import onnxruntime", path=path).returncode == 0) == is_present
    done = python(*flags, "-m", "onnx_bridge", *program, "--help", "a b", path=path)
    answer = ("onnx_bridge", "onnx_bridge", [2.0, 4.0])
    assert (done.stdout, done.returncode) == (f"['--help', 'a b'] {answer} {answer}\n", 7), done.stderr
    assert "before onnx_bridge.install" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"), [([], "usage:"), (["absent.py"], "no file 'absent.py'"), (["-m", "a.b"], "no module named")]
)
def test_a_missing_program_is_one_sentence(python, words, message):
    done = python("-m", "onnx_bridge", *words)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("first", ["", "import onnxruntime"])
def test_the_tools_still_reach_the_real_one(python, first):
    program = f"""
        import sys, onnx_bridge
        {first}
        onnx_bridge.install()
        onnx_bridge.install()
        from onnx_bridge import _cli
        from onnx_bridge._cli.tools.oracle import onnxruntime_session

        print(type(onnxruntime_session("model.onnx", optimise=False)).__module__)
        onnx_bridge.InferenceSession.run = lambda self, names, feed: [feed["x"] * 3]
        try:
            _cli.app(["compare", "model.onnx"])
        finally:
            import onnxruntime.capi
            print(onnxruntime.__name__, onnxruntime.capi.__name__)
    """
    done = python("-c", textwrap.dedent(program))
    assert done.stdout.startswith("onnxruntime.capi."), done.stderr
    assert (done.returncode, "first node that differs" in done.stdout) == (1, True), done.stdout + done.stderr
    assert done.stdout.endswith("onnx_bridge onnx_bridge.capi\n")
    assert done.stderr.count("imported before onnx_bridge.install()") == bool(first)


@pytest.mark.parametrize("statement", ["import onnxruntime.quantization", "from onnxruntime import quantization"])
def test_quantization_is_the_real_package_or_says_how_to_get_it(python, tmp_path, statement):
    model = with_weights(parse("g (float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }"), w=np.eye(2, dtype="f"))
    onnx.save(model, tmp_path / "model.onnx")
    program = f"""
        import onnx_bridge
        onnx_bridge.install()
        {statement}
        import onnxruntime
        from onnxruntime.quantization.quantize import quantize_dynamic
        from onnxruntime.quantization.shape_inference import quant_pre_process

        quant_pre_process("model.onnx", "ready.onnx", skip_symbolic_shape=True)
        quantize_dynamic("ready.onnx", "int8.onnx")
        (y,) = onnxruntime.InferenceSession("int8.onnx").run(None, dict(x=[[1, 2]]))
        print(onnxruntime.__name__, callable(onnxruntime.quantization.quantize), y.round().tolist())
    """
    done = python("-c", textwrap.dedent(program))
    assert done.stdout == "onnx_bridge True [[1.0, 2.0]]\n", done.stderr
    done = python("-S", "-c", textwrap.dedent(program), path=[packages_without_onnxruntime(tmp_path / "packages")])
    assert "`pip install onnxruntime`" in done.stderr.splitlines()[-1]


def test_every_public_submodule_is_installed_under_the_version_that_is_followed():
    package = ROOT / "onnx_bridge"
    names = [path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py")]
    public = {"." + ".".join(parts).removesuffix(".__init__") for parts in names if not parts[0].startswith("_")}
    assert public | {""} == set(install._SUBMODULES)
    metadata = Path(install._STAND_IN, f"onnxruntime-{onnx_bridge.__version__}.egg-info")
    assert f"Version: {onnx_bridge.__version__}\n" in metadata.read_text()


def test_type_names():
    session = onnx_bridge.InferenceSession(parse("g (bool[2] x) => (int64[2] y) { y = Cast <to = 7> (x) }"))
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.bool_, "y": np.int64}
    assert TypeHelper.get_io_onnx_type_map(session) == {"x": onnx.TensorProto.BOOL, "y": onnx.TensorProto.INT64}
    assert TypeHelper.get_output_type(session, "y") == "tensor(int64)"
    with pytest.raises(ValueError, match="no input 'y'"):
        TypeHelper.get_input_type(session, "y")
    with pytest.raises(ValueError, match="not a tensor type"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")
