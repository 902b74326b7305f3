"""What counting negative indices from the end costs: `python -m benchmarks.negative_indices`.

Each operator is compiled as it is, and again with that one step taken out. Both get the same indices, none negative.
The cases are small enough to be left to XLA. The CPU's kernels take that step only after they meet a negative index.
"""

from unittest import mock

import jax
import numpy as np

import jaxops
from jaxops._ops import indices as _indices
from onnx_bridge._cli.tools.timing import interleaved

rng = np.random.default_rng(0)
CASES = {
    "gather, 8 of 100x16": (jaxops.gather, (100, 16), (8,)),
    "gather_elements, 8x16": (jaxops.gather_elements, (8, 16), (8, 16)),
    "gather_nd, 8 of 16x16x16": (jaxops.gather_nd, (16, 16, 16), (8, 2)),
}


def compiled(operator, data, indices):
    jax.clear_caches()
    executable = jax.jit(operator).lower(data, indices).compile()
    return lambda: executable(data, indices).block_until_ready()


for name, (operator, data_shape, index_shape) in CASES.items():
    operands = jax.device_put((rng.random(data_shape, np.float32), rng.integers(data_shape[0], size=index_shape)))
    calls = {"with": compiled(operator, *operands)}
    with mock.patch.object(_indices, "_from_the_front", lambda indices, size: indices):
        calls["without"] = compiled(operator, *operands)
    times = interleaved(calls, rounds=151, burst=0.005, settle=False)
    print(f"{name:34}{times['with'].median * 1e6:9.1f} us  {times['with'].median / times['without'].median - 1:+.1%}")
