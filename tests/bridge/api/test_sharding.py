import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
import onnx_bridge
from onnx_bridge import InferenceSession, to_jax
from tests.harness import assert_same, classifier, onnxruntime_outputs, parse

pytestmark = pytest.mark.unoptimised

IMAGES = np.random.default_rng(0).standard_normal((8, 3, 5, 5), np.float32)


@pytest.fixture(params=["explicit", "auto"])
def mesh(request):
    if request.param == "explicit":
        return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))


@pytest.mark.parametrize("batch", [8, 5, 1])
def test_a_session_shards_any_batch(mesh, batch):
    session, feed = InferenceSession(classifier(), mesh=mesh), {"image": IMAGES[:batch]}
    assert_same(session.run(None, feed), onnxruntime_outputs(classifier(), feed))
    (executable,) = session._program.steps[0].cache.executables
    assert executable.code.compiled.input_shardings[0][-1].shard_shape(executable.metadata.shapes[0])[0] == -(
        -batch // 2
    )


def test_rows_that_only_even_out_a_batch_reach_no_answer(mesh):
    model, x = parse("g (float[n] x) => (y) { y = Softmax(x) }"), np.arange(5, dtype=np.float32)
    assert_same(InferenceSession(model, mesh=mesh).run(None, {"x": x}), onnxruntime_outputs(model, {"x": x}))


def test_weights_are_sharded_by_name(mesh):
    session = InferenceSession(classifier(), mesh=mesh, weight_sharding={"^(kernel|head)$": P("model")})
    assert_same(session.run(None, {"image": IMAGES}), onnxruntime_outputs(classifier(), {"image": IMAGES}))
    (executable,) = session._program.steps[0].cache.executables
    assert [2 * w.addressable_shards[0].data.size // w.size for w in executable.code.weights] == [1, 1]
    for rules, message in [
        ({"kernal": P("model")}, "matches no weight"),
        ({"kernel": P(None, "model")}, "cannot shard 'kernel'"),
    ]:
        with pytest.raises(onnx_bridge.InputError, match=message):
            InferenceSession(classifier(), mesh=mesh, weight_sharding=rules)


def test_to_jax_takes_sharded_arrays(mesh):
    fn, params = to_jax(classifier())
    loss = jax.value_and_grad(lambda params, x: (fn(params, {"image": x})["logits"] ** 2).mean())
    x = jax.device_put(IMAGES, NamedSharding(mesh, P("data")))
    assert fn(params, {"image": x})["logits"].sharding.shard_shape((8, 4)) == (4, 4)
    with jax.set_mesh(mesh):
        sharded = jax.jit(loss)(params, x)
    assert_same(jax.tree.leaves(sharded), jax.tree.leaves(loss(params, IMAGES)), rtol=1e-3)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: jaxops.gather(x, jnp.array([-1, 2])),
        lambda x: jaxops.strided_slice(x, [1], [6], [2]),
        lambda x: jaxops.conv(x, jnp.ones((2, 3, 3, 3))),
        lambda x: jaxops.max_pool(x, (2, 2)),
        lambda x: jaxops.softmax_cross_entropy(x, jnp.ones((8, 5, 5), int)),
        lambda x: jaxops.attention(x, x, x),
        lambda x: jaxops.nonzero(x).trim(),
    ],
)
def test_operators_take_sharded_arrays(mesh, operator):
    assert_same(operator(jax.device_put(IMAGES, NamedSharding(mesh, P("data")))), operator(IMAGES), atol=1e-4)


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.bridge.api.two_processes", str(port)]
    root = Path(__file__).parents[3]
    workers = [subprocess.Popen([*command, rank], cwd=root, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        printed = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all("agrees on 2 processes" in each for each in printed)
