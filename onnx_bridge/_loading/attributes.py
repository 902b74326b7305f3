"""Decoding a node's attributes, and checking the node against its schema and its adapter."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto

from onnx_bridge._graph.nodes import Attribute
from onnx_bridge._graph.registry import Operator
from onnx_bridge._graph.types import ValueType
from onnx_bridge._loading.tensors import decode_sparse, decode_tensor

# Keywords that the bridge passes, never a file.
SUPPLIED = ("opset", "output_count", "values")


@functools.cache
def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, min(opset, 2**31 - 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def decode_attribute(attribute: AttributeProto, model_path: Path | None) -> Attribute:
    """A hashable Python value, or a NumPy array for a tensor. Graphs are left to the caller."""
    if attribute.type == AttributeProto.UNDEFINED:
        raise ValueError(f"attribute '{attribute.name}' has no type")

    def decode(value: Any) -> Attribute:
        if isinstance(value, list):
            return tuple(value) if value and isinstance(value[0], (int, float)) else tuple(map(decode, value))
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, onnx.TensorProto):
            return decode_tensor(value, model_path)
        if isinstance(value, onnx.SparseTensorProto):
            return decode_sparse(value, model_path)
        return ValueType.from_proto(value) if isinstance(value, onnx.TypeProto) else value

    return decode(onnx.helper.get_attribute_value(attribute))


def check_schema(schema: onnx.defs.OpSchema, node: onnx.NodeProto, attributes: Mapping[str, AttributeProto]) -> None:
    declared: Mapping[str, Any] = schema.attributes  # onnx's stubs misdescribe their types
    for name, attribute in attributes.items():
        if name not in declared:
            raise ValueError(f"it has no attribute '{name}' in this opset; it has {', '.join(declared) or 'none'}")
        if attribute.type != int(declared[name].type):
            got = AttributeProto.AttributeType.Name(attribute.type)
            raise ValueError(f"attribute '{name}' must be {declared[name].type.name}, got {got}")
    for name, expected in declared.items():
        if expected.required and name not in attributes:
            raise ValueError(f"attribute '{name}' is required")
    for what, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ValueError(f"it takes {bound} {what}, got {count}")


def check_adapter(operator: Operator, inputs: Sequence[str], attributes: Mapping[str, Attribute]) -> None:
    """Refuse what the adapter would not understand, and what it needs and lacks."""
    parameters = {parameter.name: parameter for parameter in operator.parameters}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in operator.parameters):
        for name in attributes:
            if name not in parameters or name in SUPPLIED:
                raise NotImplementedError(f"attribute '{name}' is not supported")
    for at, name in enumerate(inputs):
        if name and not operator.input_name(at):
            raise NotImplementedError(f"it takes {len(operator.input_names)} inputs, got {len(inputs)}")
    given = {operator.input_name(at) for at, name in enumerate(inputs) if name}.union(attributes, SUPPLIED)
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is inspect.Parameter.empty and not variadic and name not in given:
            raise ValueError(f"{'input' if name in operator.input_names else 'attribute'} '{name}' is required")
