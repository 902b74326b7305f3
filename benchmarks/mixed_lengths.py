"""A stream of sentences of mixed lengths through MiniLM: `python -m benchmarks.mixed_lengths`."""

import re
import time
from pathlib import Path

import jax
import numpy as np
import onnx

import onnx_bridge
from benchmarks import catalogue
from onnx_bridge._cli.tools.oracle import onnxruntime_session
from onnx_bridge._cli.tools.timing import interleaved
from onnx_bridge._compile import threads

SENTENCES = 50  # under the 64 executables that a stage keeps, so that the exact session is warm the second time
SETTLING_PASSES = 6
POOLING = """<ir_version: 9, opset_import: ["" : 20]>
pool (float[n, 64] x) => (y) { t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"""


def stream() -> None:
    path, compiled = catalogue.minilm(), []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    feeds = [catalogue.tokens(1, length) for length in np.random.default_rng(0).integers(2, 257, SENTENCES)]
    sessions = {
        "padded": onnx_bridge.InferenceSession(path),
        "exact": onnx_bridge.InferenceSession(path, buckets=False),
        "ONNX Runtime": onnxruntime_session(path, optimise=True),
    }
    passes = {
        name: lambda session=session: [session.run(None, feed) for feed in feeds] for name, session in sessions.items()
    }
    for name, run in passes.items():
        compiled.clear()
        started = time.perf_counter()
        run()
        count = compiled.count("/jax/core/compile/backend_compile_duration")
        print(f"{name:14}first pass {time.perf_counter() - started:6.1f} s, with {count} compilations", flush=True)
    # Every shape comes once a pass, far too rarely to earn an exact stage, but some ranges earn a smaller one.
    for _ in range(SETTLING_PASSES):
        passes["padded"]()
        threads.wait()
    print(sessions["padded"].explain())
    warm = interleaved(passes, rounds=3, burst=0)
    for name, timing in warm.items():
        print(f"{name:14}warm pass  {timing.median:6.2f} s, {timing.median / warm['exact'].median:.2f} times exact")


def memory() -> None:
    session = onnx_bridge.InferenceSession(onnx.parser.parse_model(POOLING))
    for at, length in enumerate(np.random.default_rng(0).permutation(np.arange(1, 1001)), 1):
        session.run(None, {"x": np.ones((length, 64), np.float32)})
        if at % 250 == 0:
            resident = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
            print(f"after {at:4} distinct shapes: {resident:.0f} MiB resident")


if __name__ == "__main__":
    memory()
    stream()
