import jaxops
from tests.ops.padded.entry import Entry, floats, integers

ENTRIES = [
    Entry("reshape", floats("n", "m", 2), shape=(-1, 2)),
    Entry("reshape", floats("n", 2, 3), function=lambda x: jaxops.reshape(x, (x.shape[0], -1))),
    Entry("transpose", floats("n", 2, "m"), axes=(2, 0, 1)),
    Entry("expand_dims", floats("n", "m"), axis=(1, -1)),
    Entry(
        "concatenate", floats("n", "k"), floats(2, "k"), floats("m", "k"), function=lambda *xs: jaxops.concatenate(xs)
    ),
    Entry("tile", floats("n", 2), reps=(2, 3, 1)),
    Entry("pad", floats("n", "m"), pad_width=((1, 2), (-1, 3)), constant_values=7.0),
    Entry("pad", floats("n", "m"), pad_width=(1, 2), mode="reflect"),
    Entry("pad", floats("n", 2), pad_width=2, mode="wrap"),
    Entry("strided_slice", floats("n", "m"), begin=[-1, -3], end=[0, 3], strides=[-2, 1]),
    Entry("slice_like", floats("n", 9), floats("k", "m")),
    Entry("crop", floats("n", "m"), offsets=[-3, 1], sizes=[2, 2]),
    Entry("center_crop", floats("h", "n"), sizes=[4]),
    Entry("depth_to_space", floats("b", 8, "k", "m"), blocksize=2),
    Entry("space_to_depth", floats("b", "w", "m", 2), blocksize=2, channels_last=True),
    Entry("one_hot", integers("n", low=-3, high=5), num_classes=4, axis=0),
    Entry("stack", floats("n", "k"), floats("n", "k"), function=lambda *xs: jaxops.stack(xs, -1)),
    Entry("split", floats("n", "m"), sizes=2),
    Entry("split", floats("n", "m"), sizes=(1, 3), axis=1),
    Entry("expand", floats("n", 1), shape=(2, 1, 3)),
    Entry("take_last", floats("k", "m"), count=4),
    Entry("take_last", floats("k", "m"), count=1, axis=-1),
    Entry("pad_like", floats("b", "k"), floats("n"), axis=-1, constant_values=7.0),
    Entry("pad_like", floats("n", 2), floats("k")),
    Entry("center_crop_or_pad", floats("n", "m"), sizes=(2, 7)),
    Entry("arange_like", floats("n", "m"), axis=1),
    Entry("triu", floats("n", "m"), k=1),
    Entry("tril", floats("b", "n", "m")),
]
