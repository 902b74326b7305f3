"""Declaring an operator of which some attribute values and inputs are refused when the model is loaded."""

from collections.abc import Callable, Collection, Mapping
from typing import Unpack

from onnx_bridge._graph.nodes import Attribute, Builder
from onnx_bridge._graph.registry import OPERATORS, Declaration, F, op, rewrite
from onnx_bridge._loading.attributes import check_adapter


def limited_op(
    name: str,
    *,
    only: Mapping[str, object],
    idle: Collection[str] = (),
    without: Mapping[int, str] | None = None,
    renamed: Mapping[str, str] | None = None,
    **declaration: Unpack[Declaration],
) -> Callable[[F], F]:
    """`op` for com.microsoft. Each attribute in `only` may have just that value, and the adapter never sees it.

    The attributes in `idle` have no effect given those values, so they are dropped.
    `without` gives the positions and names of inputs that are refused. They are left out of the adapter's too.
    `renamed` gives other names to attributes that, as keywords, would be the bridge's own.
    """
    inner, refused = f"jaxops::Microsoft{name}", without or {}

    def checked(b: Builder, *inputs: str, output_count: int, **attributes: Attribute) -> list[str]:
        for attribute, allowed in only.items():
            if (value := attributes.pop(attribute, allowed)) != allowed:
                raise NotImplementedError(f"{attribute}={value!r} is not supported")
        attributes = {(renamed or {}).get(key, key): value for key, value in attributes.items() if key not in idle}
        for at, input_name in refused.items():
            if any(inputs[at : at + 1]):
                raise NotImplementedError(f"the input '{input_name}' is not supported")
        kept = [each for at, each in enumerate(inputs) if at not in refused]
        check_adapter(OPERATORS[inner][-1], kept, attributes)
        return b.add_many(inner, kept, output_count, **attributes)

    rewrite(f"com.microsoft::{name}")(checked)
    return op(inner, **declaration)
