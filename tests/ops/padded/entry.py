"""How a family lists the calls on which padding must change nothing. Each `entries_*.py` has a list `ENTRIES`.

In a shape, a letter is an axis whose size is known only at run time. Axes with the same letter are equally long.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import jaxops

# Each letter's true size and capacity.
AXES = {"b": (2, 3), "k": (3, 4), "m": (4, 7), "n": (5, 8), "h": (7, 10), "w": (6, 9), "t": (21, 32)}


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    draw: Callable  # from a generator and the true shape to the values

    def exact(self, rng):
        return np.asarray(self.draw(rng, tuple(AXES[size][0] if size in AXES else size for size in self.shape)))

    def padded(self, values):
        """`values` with NaN, or the largest integer, in the padding."""
        if not any(size in AXES for size in self.shape):
            return values
        inexact = jnp.issubdtype(values.dtype, jnp.inexact)
        garbage = np.nan if inexact else values.dtype == bool or jnp.iinfo(values.dtype).max
        data = np.full([AXES[size][1] if size in AXES else size for size in self.shape], garbage, values.dtype)
        data[tuple(map(slice, values.shape))] = values
        return jaxops.Padded(data, tuple(np.int32(AXES[size][0]) if size in AXES else size for size in self.shape))


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32):
    return Input(shape, lambda rng, sizes: rng.uniform(low, high, sizes).astype(dtype))


def integers(*shape, low=0, high=10, dtype=np.int32):
    """Whole numbers from `low` up to but not including `high`."""
    return Input(shape, lambda rng, sizes: rng.integers(low, high, sizes).astype(dtype))


def booleans(*shape):
    return Input(shape, lambda rng, sizes: rng.random(sizes) < 0.6)


class Entry:
    """`function(*inputs, **options)`, for the public operator `name`. By default, `function` is that operator.

    The gradient with respect to the float inputs is compared too, unless `gradient` is false.
    """

    def __init__(self, name, *inputs, function=None, gradient=True, rtol=1e-5, atol=1e-5, **options):
        self.name, self.inputs, self.function, self.options = name, inputs, function, options
        self.gradient, self.rtol, self.atol = gradient, rtol, atol

    def __call__(self, *arrays):
        return (self.function or getattr(jaxops, self.name))(*arrays, **self.options)

    def __repr__(self):
        return f"{self.name}({', '.join(str(list(each.shape)) for each in self.inputs)}, {self.options})"
