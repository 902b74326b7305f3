"""The graph that passes rewrite and the evaluator runs. Every value has a name that is unique in its model."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from onnx_bridge._graph.registry import NEWEST_OPSET, Attributes, Operator, find_operator
from onnx_bridge._graph.traits import Trait
from onnx_bridge._graph.types import HostArray, ValueType

# What an attribute in a file decodes to. Those of the nodes that rewrites and passes add can be anything.
Attribute: TypeAlias = "int | float | str | HostArray | ValueType | Graph | tuple[Attribute, ...]"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The node in the file that a node stands for."""

    name: str
    op_type: str
    opset: int

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op_type}, opset {self.opset})"


@dataclasses.dataclass(eq=False)
class Node:
    op: Operator
    inputs: list[str]  # "" where an optional one is omitted
    outputs: list[str]
    attributes: Attributes
    origin: Origin

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def subgraphs(self) -> list["Graph"]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)] if self.attributes else []

    @property
    def reads(self) -> list[str]:
        """The inputs, and the outer values that subgraphs use."""
        names = list(filter(None, self.inputs))
        for graph in self.subgraphs:
            names += graph.captures
        return names

    @property
    def operands(self) -> list[str]:
        """The inputs whose elements it may read. A cast reads no more than the type of its second."""
        return self.inputs[:1] if self.has(Trait.CASTS) else list(filter(None, self.inputs))

    def has(self, traits: Trait) -> bool:
        """Whether its operator is declared with any of `traits`."""
        return bool(self.op.traits.value & traits.value)  # Flag's own `&` is several times slower

    def with_inner(self) -> list["Node"]:
        """This node and all those in its subgraphs."""
        return [self, *(inner for graph in self.subgraphs for inner in graph.all_nodes())]

    def inputs_among(self, parameters: Sequence[str]) -> list[str]:
        """The values that are passed for the adapter's `parameters`."""
        if not parameters:
            return []
        return [name for at, name in enumerate(self.inputs) if name and self.op.input_name(at) in parameters]


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    output_types: Sequence[ValueType] = ()  # as the file declares them

    @property
    def captures(self) -> list[str]:
        """The values that it uses and does not define: constants, and those of enclosing graphs."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = itertools.chain((name for node in self.nodes for name in node.reads), self.outputs)
        return [name for name in dict.fromkeys(used) if name not in defined]

    def walk(self) -> Iterator["Graph"]:
        """Every graph inside this one, innermost first, and then itself."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()
        yield self

    def all_nodes(self) -> list[Node]:
        return [node for graph in self.walk() for node in graph.nodes]


@dataclasses.dataclass(eq=False)
class Model:
    graph: Graph
    constants: dict[str, HostArray] = dataclasses.field(default_factory=dict)  # those of subgraphs too
    types: dict[str, ValueType] = dataclasses.field(default_factory=dict)  # where the file declares one
    names: set[str] = dataclasses.field(default_factory=set)

    def fresh(self, hint: str) -> str:
        """A name that no value has yet: `hint` itself, if it is free."""
        name = hint
        while name in self.names or not name:
            name = f"{hint}#{len(self.names)}" if name == hint else name + "#"
        self.names.add(name)
        return name


def never_exits(loop: Node, constants: Mapping[str, object]) -> bool:
    """Whether a Loop runs for its whole trip count. One without a condition input still obeys its body's."""
    body = loop.attributes["body"]

    def is_true(name: str) -> bool:
        return isinstance(value := constants.get(name), np.ndarray) and bool(value.all())

    starts = not any(loop.inputs[1:2]) or is_true(loop.inputs[1])
    return starts and (body.outputs[0] == body.inputs[1] or is_true(body.outputs[0]))


class Builder:
    """Appends nodes to a list, on behalf of one node of the file. Rewrites and passes make nodes through it."""

    def __init__(self, model: Model, origin: Origin, nodes: list[Node] | None = None) -> None:
        self.model, self.origin = model, origin
        self.nodes = [] if nodes is None else nodes

    def name(self) -> str:
        return self.model.fresh(f"{self.origin.name}#")

    def constant(self, value: ArrayLike) -> str:
        name = self.name()
        self.model.constants[name] = np.asarray(value)
        return name

    def constant_like(self, value: ArrayLike, other: str) -> str:
        """A constant with the type of `other`, from numbers that were float attributes."""
        return self.add("CastLike", self.constant(np.asarray(value, np.float32)), other)

    def value(self, name: str) -> HostArray | None:
        """The value of `name`, if it is a constant."""
        return self.model.constants.get(name)

    def add(self, kind: str, *inputs: str, **attributes: object) -> str:
        """Add a node with the newest meaning of `kind`, and return its output."""
        return self.add_many(kind, inputs, 1, **attributes)[0]

    def add_many(self, kind: str, inputs: Sequence[str], count: int, **attributes: object) -> list[str]:
        operator = find_operator(kind)
        assert operator is not None, kind
        return self.emit(operator, inputs, [self.name() for _ in range(count)], attributes, NEWEST_OPSET[""])

    def emit(
        self, operator: Operator, inputs: Sequence[str], outputs: list[str], attributes: Attributes, opset: int
    ) -> list[str]:
        """Add a node that defines `outputs`, or the nodes that its operator is rewritten to."""
        for name, value in (("opset", opset), ("output_count", len(outputs))):
            if any(parameter.name == name for parameter in operator.parameters):
                attributes = {**attributes, name: value}
        if not operator.is_rewrite:
            self.nodes.append(Node(operator, list(inputs), outputs, attributes, self.origin))
            return outputs
        results = operator.function(self, *inputs, **attributes)
        results = [results] if isinstance(results, str) else list(results)
        if any(outputs[len(results) :]):
            raise ValueError(f"it has {len(results)} outputs, not {len(outputs)}")
        for output, result in zip(outputs, results, strict=False):
            if output:
                self.alias(output, result)
        return outputs

    def alias(self, name: str, value: str) -> None:
        """Define `name` as another name for `value`."""
        identity = find_operator("Identity")
        assert identity is not None
        self.nodes.append(Node(identity, [value], [name], {}, self.origin))

    def nested(self) -> "Builder":
        """A builder for the nodes of a new subgraph."""
        return Builder(self.model, self.origin)
