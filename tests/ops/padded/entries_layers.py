import numpy as np

import jaxops
from tests.ops.padded.entry import Entry, Input, floats, integers

STEPS = floats("n", "b", 2)
STUMP = jaxops.Tree([1, 0, 0], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, 10, 20])
COMPLEX = Input((2, "n"), lambda rng, shape: (rng.random(shape) + 1j * rng.random(shape)).astype(np.complex64))


def with_state(x, weights, recurrent, hidden, lengths):
    return jaxops.lstm(x, weights, recurrent, initial_hidden=hidden, lengths=lengths)


ENTRIES = [
    Entry("batch_norm", floats("b", 2, "n"), floats(2), floats(2), floats(2), floats(2, low=1)),
    Entry("layer_norm", floats("b", "n"), floats("n"), floats("n")),
    Entry("rms_norm", floats("b", "n", 2), floats(2), axis=(1, 2)),
    Entry("group_norm", floats("b", 4, "n"), floats(4), floats(4), groups=2),
    Entry("instance_norm", floats("b", "n", 2), channels_last=True),
    Entry("moments", floats("b", 2, "n"), axis=(0, 2)),
    Entry("lp_normalize", floats("b", "n")),
    Entry("mean_variance_norm", floats("b", "n"), atol=1e-4),
    Entry("local_response_norm", floats("b", "n", 2), size=3, alpha=1.0),
    Entry("rnn", STEPS, floats(2, 3), floats(3, 3), reverse=True, atol=1e-4),
    Entry("gru", STEPS, floats(2, 6), floats(2, 6), atol=1e-4),
    Entry("lstm", STEPS, floats(2, 8), floats(2, 8), floats("b", 2), integers("b", low=2, high=9), function=with_state),
    Entry("rounding_lstm", STEPS, floats(2, 8), floats(2, 8), gradient=False),
    Entry("frame", floats("b", "t", 2), length=4, step=3),
    Entry("frequency_bins", floats("n", low=0, high=4000), length=16, sample_rate=8000),
    Entry("gather_dequantized", integers(10, 4, dtype=np.int8), integers("b", "n"), floats(10, 2), block_size=2),
    Entry("dft", floats("b", "n", 1), onesided=True, atol=1e-4),
    Entry("dft", COMPLEX, inverse=True),
    Entry("stft", floats("b", "t", 1), floats(4), step=3, atol=1e-4),
    Entry("quantize", floats("b", "n"), floats("n", low=0.1), dtype=np.int8),
    Entry("dequantize", integers("b", "n", dtype=np.int8), floats("n")),
    Entry("dynamic_quantize", floats("b", "n")),
    Entry("quantized_matmul", integers("m", "k", dtype=np.uint8), integers("k", "n", dtype=np.int8), a_zero_point=3),
    Entry("tree_ensemble", floats("n", 2), forest=jaxops.Forest([STUMP]), gradient=False),
    Entry("svm_kernel", floats("n", 2), floats(3, 2)),
    Entry("svm_decisions", floats("n", 3), floats(1, 3), floats(1), counts=(2, 1)),
    Entry("svm_probabilities", floats("n", 3), floats(3), floats(3), gradient=False),
    Entry("rescale", integers("n", "m"), floats("n", 1), floats("m")),
    Entry("pack_codes", integers("b", "n", high=3, dtype=np.uint8), radix=3, group_size=2),
    Entry("unpack_codes", integers("b", 2, high=256, dtype=np.uint8), count=5, bits=3),
]
