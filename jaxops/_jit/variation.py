"""What differs between the traces of one function at several sizes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._core.padding import Plain
from jaxops._jit.padding.symbols import value_of
from jaxops._jit.padding.template import Template
from jaxops._primitives.constant import Constant

_BYTES_OF_AN_EQUATION = 2**11


class Outline(NamedTuple):
    """One trace: its numbers, and the constants in which it differs from the first of its `variation`."""

    variation: "Variation"
    numbers: np.ndarray
    constants: Mapping[int, Plain]

    def constant(self, at: int) -> Plain:
        return self.constants[at] if at in self.constants else self.variation.constant(at)


class Variation:
    """It learns from each trace that has the structure of `template`.

    Attributes:
        results: how the function nests its results.
        groups: a label for each number. Those with one label have been equal in every trace.
        is_open: for each number, whether it has changed.
        is_irregular: for each number, whether it has been seen not to grow with the sizes.
        changing: the constants that have changed, each with a label. Scalars with one label have always been equal.
        smallest, largest: the least and the most that each number has been.
        refusals: why it could not be padded, for each time that was tried.
    """

    def __init__(self, template: Template, results: PyTreeDef) -> None:
        self.template, self.results = template, results
        self._symbolic = {at: x for at, x in enumerate(template.numbers) if jax.export.is_symbolic_dim(x)}
        labels: dict[object, int] = {}
        self.groups = np.array([labels.setdefault(str(x), len(labels)) for x in template.numbers], np.int64)
        self.groups[template.offsets] = len(labels) + np.arange(len(template.offsets))  # they are equal only by chance
        self.first = np.array([0 if at in self._symbolic else x for at, x in enumerate(template.numbers)], np.int64)
        self.smallest = self.largest = self.first
        self.is_open, self.is_irregular = np.zeros((2, len(self.first)), bool)
        self.is_open[list(self._symbolic)] = True
        self.changing: dict[int, int] = {}
        self.refusals: list[str] = []
        for at, value in template.constants.items():  # the user may write to a NumPy array before the next trace
            if not isinstance(value, (jax.Array, jax.Ref, Constant)):
                template.constants[at] = np.array(value, template.types[at].dtype)

    def constant(self, at: int) -> Plain:
        """Its value in the first trace."""
        return _as_array(self.template.constants[at], self.template.types[at])

    @property
    def is_stale(self) -> bool:
        """Whether an array that the function closed over has been donated since."""
        return any(isinstance(each, jax.Array) and each.is_deleted() for each in self.template.constants.values())

    @property
    def size(self) -> int:
        """About how many bytes it keeps alive."""
        own = (each.nbytes for each in self.template.constants.values() if isinstance(each, np.ndarray))
        return sum(own) + _BYTES_OF_AN_EQUATION * len(self.template.instructions)

    def roots(self) -> tuple[np.ndarray, np.ndarray]:
        """The place of one number from each open group, and for each number the place that stands for it."""
        places, leaders = np.flatnonzero(self.is_open), np.arange(len(self.is_open))
        _, firsts, labels = np.unique(self.groups[places], return_index=True, return_inverse=True)
        leaders[places] = places[firsts][labels]
        return places[firsts], leaders

    def sources(self) -> dict[int, int]:
        """For each constant that changes, the first that has always been equal to it."""
        firsts: dict[int, int] = {}
        return {at: firsts.setdefault(label, at) for at, label in sorted(self.changing.items())}

    def outline(self, template: Template) -> Outline:
        """That of another trace, from which it learns."""
        own, changed = self.template.constants, {}
        for at, value in template.constants.items():
            if value is not own[at] and not are_equal(array := _as_array(value, template.types[at]), self.constant(at)):
                changed[at] = array.copy() if isinstance(array, np.ndarray) else array
        numbers = np.array(template.numbers, np.int64)
        labels: dict[object, int] = {}
        for at in sorted({*self.changing, *changed}):
            first, now = self.constant(at), changed.get(at, self.constant(at))
            is_scalar = isinstance(now, np.ndarray) and not now.ndim
            key = (self.changing.get(at), now.dtype, first.tobytes(), now.tobytes()) if is_scalar else at
            self.changing[at] = labels.setdefault(key, len(labels))
        self.is_open |= numbers != self.first
        # One pad that follows the parity of a size means that all the others soon will.
        self.is_open[self.template.parities] |= self.is_open[self.template.parities].any()
        self.groups = np.unique(self.groups << 32 | numbers % 2**32, return_inverse=True)[1]
        self.smallest, self.largest = np.minimum(self.smallest, numbers), np.maximum(self.largest, numbers)
        return Outline(self, numbers, changed)

    def evaluated(self, symbols: Mapping[str, int]) -> Outline:
        """The outline of a symbolic template, for these values of its symbols."""
        numbers, values = self.first.copy(), dict[int, int]()
        for at, size in self._symbolic.items():
            if (group := self.groups[at]) not in values:
                values[group] = value_of(size, symbols)
            numbers[at] = values[group]
        self.smallest, self.largest = np.minimum(self.smallest, numbers), np.maximum(self.largest, numbers)
        return Outline(self, numbers, {})


def _as_array(value: Any, aval: Any) -> Plain:
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return value
    return np.asarray(value.read() if isinstance(value, Constant) else value, aval.dtype)


def are_equal(a: Plain, b: Plain) -> bool:
    """Bit for bit."""
    if a is b or a.shape != b.shape:
        return a is b
    if isinstance(a, jax.Array):
        a, b = (np.asarray(jax.random.key_data(each)) for each in (a, b))
    if a.size <= Constant.FEW:
        return a.tobytes() == b.tobytes()
    return a.dtype == jax.float0 or np.array_equal(np.ravel(a).view(np.uint8), np.ravel(b).view(np.uint8))
