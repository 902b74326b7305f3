"""One of two processes that run sharded inference and a training step together. See test_sharding.py."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import onnx_bridge
from tests.harness import assert_same, classifier, onnxruntime_outputs


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, num_processes=2, process_id=rank, coordinator_bind_address=address)
    mesh, images = Mesh(jax.devices(), ("data",)), np.random.default_rng(0).standard_normal((4, 3, 5, 5), np.float32)
    session = onnx_bridge.InferenceSession(classifier(), mesh=mesh)
    for feed in ({"image": images}, {"image": images[:3]}):
        assert_same(session.run(None, feed), onnxruntime_outputs(classifier(), feed))

    fn, params = onnx_bridge.to_jax(classifier())
    params = jax.tree.map(np.asarray, params)

    @jax.jit
    def step(params, x):
        gradient = jax.grad(lambda params: (fn(params, {"image": x})["logits"] ** 2).mean())(params)
        return jax.tree.map(lambda weight, slope: weight - 0.01 * slope, params, gradient)

    batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), images[2 * rank : 2 * rank + 2])
    assert_same(jax.tree.leaves(step(params, batch)), jax.tree.leaves(step(params, images)))
    print(f"agrees on {jax.process_count()} processes")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
