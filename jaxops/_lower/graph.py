"""A jaxpr in a form that is quick to search and to change: flat, and with each value pointing at its producer."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import NameStack

from jaxops._core.operation import Operation
from jaxops._core.settings import Settings
from jaxops._lower.known import Known

# Each result element depends on the operands' elements at its place. An operand is a scalar or has the result's rank.
ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type cos cosh div eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter
    not or pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square sub tan tanh xor jaxops_activation""".split()  # noqa: SIM905
)


class Origin(NamedTuple):
    """The equation that a node comes from.

    Attributes:
        label: the scopes that it was traced in: an ONNX node's name, or a Flax module's path.
        made: every node of the program so far, used or not.
    """

    equation: JaxprEqn
    names: NameStack
    label: str
    settings: Settings
    made: "list[Node]"


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array. Without a `node` it is an input, or else the constant `array`.

    Attributes:
        rounds: whether XLA must read it as a finished value, as `rounded` describes.
        replacement: what its readers get when the graph is next tidied.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    node: "Node | None" = None
    array: object = None
    known: Known | None = None
    rounds: bool = False
    replacement: "Value | None" = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """A symbolic size counts as 2."""
        if isinstance(count := math.prod(self.shape), int):
            return count
        return math.prod(size if isinstance(size, int) else 2 for size in self.shape)

    @property
    def is_numeric(self) -> bool:
        """Whether it is no random key, token or empty gradient."""
        return isinstance(self.dtype, np.dtype) and self.dtype != jax.float0

    @property
    def number(self) -> float | None:
        """What all its elements are, if that is known."""
        return None if self.known is None else self.known.number

    def made_by(self, *kinds: str) -> "Node | None":
        return self.node if self.node is not None and self.node.kind in kinds else None

    def resolved(self) -> "Value":
        value = self
        while value.replacement is not None:
            value = value.replacement
        return value


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """`function(*inputs, **params)`. Its `kind` is its primitive's name.

    Attributes:
        inputs: None stands for an operand that is left out.
        sizes: for each axis of its result, the true size beyond which nothing is read, or None.
    """

    kind: str
    function: Callable[..., Any]
    inputs: list[Any]
    params: dict[str, Any]
    origin: Origin
    outputs: list[Value] = dataclasses.field(default_factory=list)
    sizes: Sequence[Value | None] = ()
    has_effects: bool = False

    @property
    def operation(self) -> Operation | None:
        return self.params.get("operation")

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def reads(self) -> list[Value]:
        return [each for each in self.inputs if each is not None]


Readers: TypeAlias = dict[Value, list[Node | None]]  # None stands for the graph's caller


@dataclasses.dataclass(eq=False)
class Graph:
    """A node that is made later joins `nodes` when the graph is tidied, if anything reads it."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def tidy(self) -> None:
        """Carry out the replacements, drop what is unused, and put each node after those that it reads."""
        self.outputs = [each.resolved() for each in self.outputs]
        sources: dict[Node, list[Node]] = {}  # of each node that is used
        waiting = [node for node in self.nodes if node.has_effects] + _producers(self.outputs)
        while waiting:
            if (node := waiting.pop()) not in sources:
                node.inputs = [each.resolved() if each and each.replacement else each for each in node.inputs]
                sources[node] = _producers([*node.inputs, *node.sizes])
                waiting += sources[node]
        waiting = [node for node in (*self.nodes, *_producers(self.outputs)) if node in sources][::-1]
        placed: dict[Node, None] = {}
        while waiting:
            if missing := [each for each in sources[waiting[-1]] if each not in placed]:
                waiting += reversed(missing)
            else:
                placed[waiting.pop()] = None
        self.nodes = list(placed)

    def readers(self) -> Readers:
        """A node counts once, however many of its inputs are the value."""
        found: Readers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.reads):
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found


def _producers(values: Iterable[Value | None]) -> list[Node]:
    return [each.node for each in values if each is not None and each.node is not None]


def sole_reader(readers: Readers, value: Value) -> Node | None:
    return readers[value][0] if len(readers[value]) == 1 else None


def is_private(readers: Readers, nodes: set[Node], last: Node) -> bool:
    """Whether nothing but these nodes reads their results, except that of the `last`."""
    return all(nodes.issuperset(readers[node.output]) for node in nodes if node is not last)


def replace(old: Value, new: Value) -> None:
    old.replacement = new
    if old.rounds:
        source_of(new).rounds = True


def source_of(value: Value) -> Value:
    """The array of which `value` only moves or repeats the elements."""
    while node := value.made_by("reshape", "transpose", "broadcast_in_dim"):
        value = node.inputs[0]
    return value


def uncleared(value: Value, neutral: float) -> tuple[Value, Sequence[Value | None]]:
    """If `value` is an array with `neutral` beyond its true sizes: that array, and those sizes."""
    node = value.made_by("jaxops_cleared")
    return (node.inputs[0], node.inputs[1:]) if node and node.params["operation"].value == neutral else (value, ())


def note_sizes(value: Value, sizes: Sequence[Value | None]) -> Value:
    """Tell the new node behind `value`, past any moves, beyond which sizes its result is not read."""
    own = value
    while sizes and (node := own.node) is not None:
        node.sizes = sizes
        if node.kind not in ("reshape", "transpose"):
            break
        before = node.inputs[0]
        if node.kind == "transpose":
            sizes = [sizes[node.params["permutation"].index(axis)] for axis in range(own.ndim)]
        else:
            same = len(
                list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(own.shape, before.shape, strict=False)))
            )
            sizes = [*sizes[:same], *[None] * (before.ndim - same)]
        own = before
    return value
