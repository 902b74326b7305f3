"""The annotations with which an adapter says what each input is. The registry reads them.

| annotation | what arrives |
| --- | --- |
| `Array` | a plain device array; run-time sizes that reach it are compiled exactly |
| `Tensor` | a device array, plain or padded |
| `Weight` | a `Tensor`, or a NumPy array if the input is a constant, which `trace.prepare` can lay out once |
| `PlainWeight` | a `Weight` that is never padded |
| `HostValue` | a NumPy array, for an input whose value decides a shape |
| `Sizes` | a `HostValue` whose elements may be run-time sizes, in an array of objects |
| `Frozen[T]` | a `T` that is not a trainable weight, such as a running statistic |
| `Value` | anything, untouched: for operators declared with `container=True` |

Add `| None` for an optional input.
"""

import enum
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from jax import Array

from jaxops import Padded
from onnx_bridge._graph.types import HostArray

__all__ = ["Feed", "Frozen", "HostValue", "PlainWeight", "Role", "Sizes", "Tensor", "Value", "Weight", "roles"]

T = TypeVar("T")


class Role(enum.Enum):
    """What an annotation can say about an input."""

    HOST = enum.auto()
    SIZED = enum.auto()
    CONSTANT = enum.auto()
    FROZEN = enum.auto()
    PADDED = enum.auto()
    PLAIN = enum.auto()


Tensor: TypeAlias = Array | Padded
Weight: TypeAlias = Annotated[Tensor | HostArray, Role.CONSTANT]
PlainWeight: TypeAlias = Annotated[Array | HostArray, Role.CONSTANT]
HostValue: TypeAlias = Annotated[HostArray, Role.HOST]
Sizes: TypeAlias = Annotated[HostArray, Role.HOST, Role.SIZED, Role.PADDED]
Frozen: TypeAlias = Annotated[T, Role.FROZEN]
Value: TypeAlias = Annotated[Any, Role.PADDED]  # a tensor in any form, a sequence, a map or None: only the model knows
Feed: TypeAlias = Mapping[str, Value]


def roles(annotation: object) -> Iterator[Role]:
    if isinstance(annotation, Role):
        yield annotation
    elif annotation is Padded:
        yield Role.PADDED
    elif annotation is Array:
        yield Role.PLAIN
    for part in get_args(annotation):
        yield from roles(part)
