"""How large a stage's results are, and so which node a lack of memory is most likely due to."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxops.extend import Size, raw
from onnx_bridge._graph.errors import ExecutionError
from onnx_bridge._graph.nodes import Node
from onnx_bridge._graph.types import is_padded


@dataclasses.dataclass(frozen=True)
class Largest:
    """The largest result in a stage. XLA itself reports only a number of bytes."""

    size: int
    origin: str
    described: str

    def out_of_memory(self, error: BaseException) -> ExecutionError:
        result = f"{self.described} takes {self.size / 2**20:,.0f} MiB"
        return ExecutionError(
            f"{self.origin}: out of memory; its result {result}, the most of any node. {error}".strip()
        )


def survey(nodes: Iterable[Node], values: Mapping[str, object]) -> tuple[Largest | None, int]:
    """The largest of the nodes' results, and the number of elements in all those that are padded. Padding counts."""
    found, total = None, 0
    for node in nodes:
        for value in jax.tree.leaves([values.get(name) for name in node.outputs], is_padded):
            if not hasattr(value, "dtype"):
                continue
            shape = list(np.shape(raw(value)))
            count = math.prod(shape)
            total += count * any(isinstance(size, Size) for size in value.shape)
            if found is None or count * value.dtype.itemsize > found.size:
                found = Largest(count * value.dtype.itemsize, str(node.origin), f"{value.dtype}{shape}")
    return found, total


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower() if isinstance(error, jax.errors.JaxRuntimeError) else ""
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text
