"""What a long-lived process needs: forks, memory that is freed, and a cache that heals."""

import contextlib
import gc
import os
import sys
import weakref

import jax
import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from jaxops.extend import cpu
from onnx_bridge import BridgeError, ExecutionError, InferenceSession, OrtValue, _cli
from tests.bridge.processes import python
from tests.harness import classifier, parse, with_weights

pytestmark = pytest.mark.unoptimised

NEGATE = "g (float[2] x) => (y) { y = Neg(x) }"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows that a program has started JAX by itself")
@pytest.mark.parametrize("start", ["jax.devices()", "onnx_bridge.get_available_providers()"])
def test_a_forked_worker_answers_or_names_the_way_out(start):
    done = python(f"""
        import os, signal, jax, onnx_bridge
        from tests.harness import parse

        def load():
            return onnx_bridge.InferenceSession(parse({NEGATE!r}))

        def in_child(find_session):
            if os.fork():
                return os.wait()
            signal.alarm(100)
            try:
                print(find_session().run(None, dict(x=[1, 2]))[0].tolist(), flush=True)
            except onnx_bridge.UnsupportedError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)

        in_child(load)
        {start}
        in_child(load)
        session = load()
        in_child(lambda: session)
        print(session.run(None, dict(x=[3, 4]))[0].tolist())
    """)
    assert done.stdout.splitlines() == ["[-1.0, -2.0]", "True", "True", "[-3.0, -4.0]"], done.stderr


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "a = MatMul(x, w)  y = NonZero(a)",
        "a = MatMul(x, w)  y = Cast <to = 8> (a)",
        "a = MatMul(x, w)  y = Det(a)",
        "a = MatMul(x, w)  s = Size(x)  y = Gather(a, s)",
        "y = Loop(three, yes) <body = b (int64 i, bool c) => (bool d, z) { d = Identity(c)  z = MatMul(x, w) }>",
        """s = ReduceSum <keepdims = 0> (x)  c = Cast <to = 9> (s)
           y = If(c) <then_branch = t () => (p) { p = MatMul(x, w) }, else_branch = e () => (q) { q = Size(x) }>""",
    ],
)
def test_deleting_a_session_frees_its_weights_without_a_collection(body, request):
    shape = (67, 61)
    model = parse(f"g (float[n, 67] x) => (y) <int64 three = {{3}}, bool yes = {{1}}> {{ {body} }}")
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    session = InferenceSession(with_weights(model, w=np.ones(shape, np.float32)))
    for rows in (2, 3, 3):
        with contextlib.suppress(BridgeError):  # a run that fails must keep nothing either
            session.run(None, {"x": np.ones((rows, 67), np.float32)})

    def on_device():
        return [array.shape for array in jax.live_arrays() if array.size in (67 * 61, 67 * 64)]  # as it is, or packed

    on_host = weakref.ref(session._environment.model.constants["w"])
    assert bool(on_device()) != ("Det" in body)  # that one fails while it is traced, before anything is packed
    del session
    assert (on_device(), on_host()) == ([], None)


@pytest.mark.parametrize("user", ["command", "library"])
def test_a_cache_entry_that_was_cut_short_heals(user, tmp_path):
    onnx.save(classifier(), model := tmp_path / "model.onnx")
    program, settings = "from onnx_bridge._cli import main; main()", {"XDG_CACHE_HOME": str(tmp_path)}
    if user == "library":
        settings["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "own")

    def run():
        done = python(program, "run", model, "-d", "height=8", "-d", "width=8", **settings)
        assert (done.returncode, "warning" in done.stderr.lower()) == (0, False), done.stderr
        return {path: path.stat().st_size for path in tmp_path.rglob("*.stage")}

    stages = run()
    for path, size in stages.items():
        os.truncate(path, size // 2)
    assert stages
    healed = run()
    assert all(healed[path] > size * 0.9 for path, size in stages.items())


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on memory that the system enforces")
def test_running_out_of_memory_names_the_node_and_the_session_goes_on():
    done = python("""
        import resource, numpy as np, onnx_bridge
        from tests.harness import parse

        for last in ("ReduceSum(s)", "Cast <to = 8> (s)"):
            model = parse("g (float[n, 1] a, float[1, n] b) => (y) { big = MatMul(a, b)  r = MatMul(big, big)  s = MatMul(r, a)  y = %s }" % last)
            session = onnx_bridge.InferenceSession(model, device="cpu")
            for n in (2, 2**15, 3):
                try:
                    print(session.run(None, {"a": np.ones((n, 1), "f"), "b": np.ones((1, n), "f")})[0].flat[0])
                except onnx_bridge.ExecutionError as error:
                    print(str(error).splitlines()[0])
                resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    """)
    lines = done.stdout.splitlines()
    assert [float(lines[at]) for at in (0, 2, 3, 5)] == [8, 27, 4, 9], done.stdout + done.stderr
    for line in lines[1::3]:
        assert line.startswith("node 'big' (MatMul, opset 21): out of memory; its result float32[32768, 32768]")


def test_a_stage_beyond_the_machine_names_its_largest_node(monkeypatch):
    session = InferenceSession(
        parse("g (float[512, 1] x) => (wide, y) { t = Transpose(x)  wide = Add(x, t)  y = Neg(x) }"), device="cpu"
    )
    monkeypatch.setattr(os, "sysconf", lambda name: 256)
    with pytest.raises(ExecutionError, match=r"node 'wide' \(Add, opset 21\): out of memory"):
        session.run(None, {"x": np.ones((512, 1), np.float32)})


@pytest.mark.parametrize("place", ["onnx_bridge._api.loader.optimize", "onnx_bridge._cli.arguments.make_feed"])
def test_the_command_reports_a_lack_of_memory_in_a_sentence(place, tmp_path, monkeypatch, capsys):
    onnx.save(parse(NEGATE), tmp_path / "model.onnx")
    monkeypatch.setattr(place, lambda *_, **__: np.empty(2**60, np.uint8))
    monkeypatch.setattr(_cli, "_keep_compilations", lambda: None)
    monkeypatch.setattr(sys, "argv", ["jaxops", "run", str(tmp_path / "model.onnx")])
    with pytest.raises(SystemExit) as stop:
        _cli.run_command()
    assert (stop.value.code, "error: out of memory" in capsys.readouterr().err) == (2, True)


def test_nothing_needs_a_cpu_back_end(monkeypatch):
    def local_devices(backend=None, real=jax.local_devices):
        if backend is not None:
            raise RuntimeError(f"Unknown backend {backend}")
        return real()

    monkeypatch.setattr(jax, "local_devices", local_devices)
    model = parse("g (float[2] x) => (float[2] y) <float[2] k = {3, 3}> { s = Softmax(k)  y = Add(x, s) }")
    session = InferenceSession(model)
    assert [node.kind for node in session._environment.model.graph.nodes] == ["Add"]
    binding, value = session.io_binding(), OrtValue.ortvalue_from_numpy(np.float32([1, 2]))
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert (value.device_name(), value.numpy().tolist()) == ("cpu", [1.5, 2.5])
    assert CliRunner().invoke(_cli.app, ["doctor"], catch_exceptions=False).exit_code == 0


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="only Linux takes the advice")
def test_huge_pages_are_asked_for_inside_a_result_and_nowhere_else():
    done = python(
        """
        import mmap, re, jax.numpy as jnp, jaxops

        def advised():
            found = re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read())
            return {(int(start, 16), int(end, 16)) for start, end, flags in found if "hg" in flags.split()}

        a, b, before = jnp.ones((4096, 64)), jnp.ones((64, 4096)), advised()
        neighbours = [mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE) for _ in range(4)]
        result = jaxops.matmul(a, b).block_until_ready()
        first = result.unsafe_buffer_pointer()
        print([first <= start and end <= first + result.nbytes for start, end in advised() - before])
    """,
        JAX_PLATFORMS="cpu",
    )
    assert done.stdout == ("[True]\n" if cpu.instructions != "none" else "[]\n"), done.stderr
