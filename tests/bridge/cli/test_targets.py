"""Compiling for a device that is not there. The CPU's compiler stands in; `make accelerators` uses the real ones."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxops
import onnx_bridge
from onnx_bridge import _cli
from onnx_bridge._cli.tools import hlo, targets
from onnx_bridge._tracing import device_types
from tests.harness import parse, single

pytestmark = pytest.mark.unoptimised


@pytest.fixture
def stand_in(monkeypatch):
    """Makes a target of the CPU, with the given options for its compiler."""
    monkeypatch.setattr(_cli, "_keep_compilations", lambda: None)

    def make(**options):
        monkeypatch.setitem(targets.TARGETS, "h100", targets.Target(lambda: jax.devices("cpu")[0], "cuda12", options))
        return targets.Absent("h100")

    platforms = jax.config.values["jax_platforms"]
    yield make
    jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_enable_compilation_cache", True)


def test_the_counts_include_the_bodies_of_loops_and_branches():
    def program(x):
        x = jax.lax.while_loop(lambda y: y[0] < 9, jnp.exp, x)
        x = jax.lax.fori_loop(0, 100, lambda _, y: jnp.sin(y), x)
        return jax.lax.cond(x[0] > 0, jnp.cos, jnp.tan, x)

    simple, nested = (hlo.count(jax.jit(each).lower(np.ones(9999)).compile().as_text()) for each in (jnp.exp, program))
    assert simple == hlo.Counts(launches=1)
    assert (nested.branches, nested.loops) == (1, 1) and nested.launches >= 6


def test_the_command_reports_each_stage_or_its_failure(stand_in):
    words = ["compile", "examples/digits/model.onnx", "--target", "h100"]
    stand_in()
    done = CliRunner().invoke(_cli.app, words)
    assert done.exit_code == 0 and "It compiles for h100" in done.output and "in a run: 1." in done.output
    stand_in(no_such_option="1")
    done = CliRunner().invoke(_cli.app, words)
    assert done.exit_code == 1 and "1 of 1 stages do not compile" in done.output


@pytest.mark.parametrize(("given", "to", "name"), [(np.float32, 26, "int2"), (jnp.uint2, 1, "uint2")])
def test_a_type_that_a_tpu_lacks_is_refused_at_its_node(given, to, name):
    model, feed = single("Cast", np.ones(4).astype(given), to=to, opset=25)
    fn, params = onnx_bridge.to_jax(model)
    with jaxops.use_platform("tpu"), pytest.raises(onnx_bridge.UnsupportedError, match=f"node 'node'.* with {name}, "):
        jax.eval_shape(fn, params, feed)
    with jaxops.use_platform("gpu"):
        jax.eval_shape(fn, params, feed)


def test_a_refusal_names_the_first_node_with_a_type_that_a_tpu_has_in_part(stand_in, monkeypatch):
    model = parse("g (float[3] x) => (y) { a = Relu(x) [wide] b = Cast <to = 11> (a) y = Exp(b) }")
    on_a_tpu = SimpleNamespace(current=lambda: SimpleNamespace(platform="tpu"))
    monkeypatch.setattr(device_types, "Settings", on_a_tpu)
    target = stand_in(no_such_option="1")
    ((report,), _) = targets.compile_for(target, targets.session_for(target, model), {"x": np.ones(3, np.float32)})
    assert "node 'wide' (Cast, opset 21) computes with float64" in report.failure
