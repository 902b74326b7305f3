"""An epoch of training on sizes that vary: `python -m benchmarks.any_shape [sentences | molecules]`. It needs `torch`.

Each contestant runs in a new process, with no cache, on the same weights and data. Their losses must agree.
"""

import importlib
import json
import subprocess
import sys
import time

import numpy as np

from benchmarks.any_shape.data import TASKS

CONTESTANTS = {
    "jax.jit": "with_jax",
    "padded by hand": "with_jax",
    "jaxops.jit": "with_jax",
    "jaxops.jit, symbolic": "with_jax",
    "PyTorch eager": "with_torch",
}
EPOCHS = 3


def train(task: str, contestant: str) -> dict[str, list[float]]:
    """The first epoch's time includes the imports."""
    weights, examples = TASKS[task](np.random.default_rng(0))
    start, seconds, losses = time.perf_counter(), [], []
    step = importlib.import_module(f"benchmarks.any_shape.{CONTESTANTS[contestant]}").stepper(task, contestant, weights)
    for _ in range(EPOCHS):
        losses += [step(*example) for example in examples]
        seconds.append(-start + (start := time.perf_counter()))
    return {"seconds": seconds, "losses": losses}


def report(task: str) -> None:
    expected = None
    for contestant in CONTESTANTS:
        command = [sys.executable, "-m", "benchmarks.any_shape", "--train", task, contestant]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        expected = expected or found["losses"]
        np.testing.assert_allclose(found["losses"], expected, rtol=2e-3)
        first, *_, last = found["seconds"]
        print(f"{task}, {contestant}: first epoch {first:.1f} s, epoch {EPOCHS} {last:.2f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        print(json.dumps(train(*sys.argv[2:])))
    else:
        for name in sys.argv[1:] or TASKS:
            report(name)
