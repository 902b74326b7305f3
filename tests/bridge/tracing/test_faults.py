"""Of several checks that fail in one stage, the first is reported, whatever the sizes of their arrays."""

import numpy as np
import pytest

from onnx_bridge import IndexOutOfRangeError, InferenceSession
from tests.harness import parse

SIZES = {"a": 7, "b": 1, "c": 300, "d": 7}
INPUTS = ", ".join(f"int64[{size}] {name}" for name, size in SIZES.items())
NODES = " ".join(f"[by_{name}] y{name} = Gather(x{at % 2}, {name})" for at, name in enumerate(SIZES))
MODEL = parse(f"g (float[4] x0, float[9] x1, {INPUTS}) => (ya, yb, yc, yd) {{ {NODES} }}")


def test_the_first_fault_is_reported_with_its_own_value_and_limit():
    session = InferenceSession(MODEL)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        feed = {name: rng.integers(-4, 4, size) for name, size in SIZES.items()}
        wrong = {name: rng.choice([-(2**63), -10, 9, 2**63 - 1]) for name in SIZES if rng.random() < 0.4}
        for name, value in wrong.items():
            feed[name][rng.integers(SIZES[name])] = value
        feed |= {"x0": np.ones(4, np.float32), "x1": np.ones(9, np.float32)}
        if not wrong:
            assert all((each == 1).all() for each in session.run(None, feed))
            continue
        name, value = next(iter(wrong.items()))
        with pytest.raises(IndexOutOfRangeError, match=f"by_{name}.* index {value} .* {4 if name in 'ac' else 9} elem"):
            session.run(None, feed)
