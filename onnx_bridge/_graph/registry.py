"""The declarations of operators. The table of supported operators is generated from them."""

import dataclasses
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypedDict, TypeVar, Unpack

from jaxops.extend import aware
from onnx_bridge._graph.inputs import Role, Value, roles
from onnx_bridge._graph.traits import HostForm, Trait

Rule: TypeAlias = Callable[..., object]  # a padding rule, as `jaxops.extend.operator` describes it

F = TypeVar("F", bound=Callable[..., object])
Attributes: TypeAlias = dict[str, Any]  # of one node, by name. Its adapter's signature has their types

# The newest version of each standard domain whose meaning the adapters know.
NEWEST_OPSET = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
INTERNAL_DOMAIN = "jaxops"  # operators that rewrites and passes introduce; files cannot name them


class Declaration(TypedDict, total=False):
    """The keywords of `op`, which describes them."""

    host_inputs: Sequence[str]
    sized_inputs: Sequence[str]
    constant_inputs: Sequence[str]
    frozen_inputs: Sequence[str]
    plain_inputs: Sequence[str]
    padding: Rule | None
    differentiable: bool
    heavy: bool
    random: bool
    container: bool
    on_host: bool
    text_outputs: Sequence[int]
    numbers_from_text: bool
    is_rewrite: bool
    traits: Trait


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One operator from one version on. `op` describes the fields."""

    kind: str
    function: Callable[..., Value]
    since: int = 1
    host_inputs: Sequence[str] = ()
    sized_inputs: Sequence[str] = ()
    constant_inputs: Sequence[str] = ()
    frozen_inputs: Sequence[str] = ()
    plain_inputs: Sequence[str] = ()
    padding: Rule | None = None
    differentiable: bool = True
    heavy: bool = False
    random: bool = False
    container: bool = False
    on_host: bool = False
    text_outputs: Sequence[int] = ()
    numbers_from_text: bool = False
    is_rewrite: bool = False
    traits: Trait = Trait.NONE

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """A built-in operator is pickled by its name."""
        if self in OPERATORS.get(self.kind, ()):
            return find_operator, (self.kind, self.since)
        return Operator, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def host_form(self) -> HostForm | None:
        return HOST_FORMS.get(self.kind)

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[self.is_rewrite :]

    @functools.cached_property
    def input_names(self) -> list[str]:
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return [parameter.name for parameter in self.parameters if parameter.kind in positional]

    def input_name(self, position: int) -> str:
        if position < len(self.input_names):
            return self.input_names[position]
        return next((each.name for each in self.parameters if each.kind is each.VAR_POSITIONAL), "")


OPERATORS: dict[str, list[Operator]] = defaultdict(list)
HOST_FORMS: dict[str, HostForm] = {}  # each serves all versions of its operator; `_tracing.host` declares them


def op(kind: str, *, since: int = 1, **declaration: Unpack[Declaration]) -> Callable[[F], F]:
    """Declare an adapter. Its signature is the schema: inputs are positional, attributes are keywords.

    It serves every version from `since` up to the next declaration of the same `kind`, which is "Name" in the
    default domain and "domain::Name" elsewhere. An attribute that it does not name is refused at load. An
    attribute with the name of an input becomes that input, which serves versions from before it was one.
    Keywords named `opset` and `output_count` receive the node's. List attributes arrive as tuples, tensors as
    NumPy arrays. It returns one value or a tuple; outputs that the node does not name are dropped.

    The inputs' annotations say what each one is; `inputs` lists them. They fill in `host_inputs`, `sized_inputs`,
    `constant_inputs`, `frozen_inputs` and `plain_inputs`, which a function without annotations can give as lists.

    Keyword Args:
        padding: a rule of `jaxops.extend`, such as `elementwise`, for an adapter that takes plain arrays only.
        differentiable: whether gradients flow through it.
        heavy: whether it does much arithmetic for each element, so that finer buckets pay.
        random: whether it calls `trace.random_key`. Such nodes are never folded or merged.
        container: whether it only moves whole values around, whatever they hold.
        on_host: whether it runs between stages, on NumPy values: strings and maps only.
        text_outputs: the outputs of a host operator that hold strings or maps.
        numbers_from_text: whether it returns numbers when it is given strings. Otherwise a device operator that
            is given strings returns strings.
        traits: what the planner must know to place it. See `Trait`.
    """

    def register(function: F) -> F:
        OPERATORS[kind].append(Operator(kind, function, since, **_annotated(function) | declaration))
        OPERATORS[kind].sort(key=lambda each: each.since)
        return function

    return register


def _annotated(function: Callable[..., object]) -> Declaration:
    """The part of a declaration that the annotations of the inputs give."""
    parameters = inspect.signature(function).parameters.values()
    found = {each.name: set(roles(each.annotation)) for each in parameters if each.kind is not each.KEYWORD_ONLY}
    named = {role: tuple(name for name in found if role in found[name]) for role in Role}
    return {
        "host_inputs": named[Role.HOST],
        "sized_inputs": named[Role.SIZED],
        "constant_inputs": named[Role.CONSTANT],
        "frozen_inputs": named[Role.FROZEN],
        "plain_inputs": tuple(name for name in named[Role.PLAIN] if name not in named[Role.PADDED]),
        "padding": aware if named[Role.PADDED] else None,
    }


def rewrite(kind: str, *, since: int = 1, **declaration: Unpack[Declaration]) -> Callable[[F], F]:
    """Declare an operator that is replaced at load by other nodes.

    The function takes a `Builder`, then the names of the inputs ("" where omitted), and attributes as keywords.
    It returns the names of the outputs. Of `op`'s declarations, only `differentiable` applies.
    """
    return op(kind, since=since, **declaration | {"is_rewrite": True})


def qualified(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}::{name}"


def find_operator(kind: str, opset: int | None = None) -> Operator | None:
    """The declaration that serves `opset`, by default the newest."""
    fitting = [each for each in OPERATORS.get(kind, ()) if opset is None or each.since <= opset]
    return fitting[-1] if fitting else None


def require_inputs(**inputs: object) -> None:
    """For required inputs that follow optional ones, and so need a default in an adapter's or rewrite's signature."""
    for name, x in inputs.items():
        if x is None or (isinstance(x, str) and not x):
            raise ValueError(f"input '{name}' is required")
