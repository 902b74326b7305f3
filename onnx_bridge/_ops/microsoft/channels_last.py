"""Rewriting operators whose images may have their channels last."""

from collections.abc import Mapping, Sequence

from onnx_bridge._graph.nodes import Builder

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def only_attributes(attributes: Mapping[str, object], known: Sequence[str]) -> None:
    """For operators that have `channels_last` or `opset`: as keywords, those would be the bridge's own."""
    for name in attributes:
        if name not in known:
            raise NotImplementedError(f"attribute '{name}' is not supported")


def spatial(b: Builder, kind: str, x: str, *rest: str, channels_last: int = 0, **attributes: object) -> str:
    """A standard operator on an image, which may have its channels last."""
    if not channels_last:
        return b.add(kind, x, *rest, **attributes)
    y = b.add(kind, b.add("jaxops::MoveAxis", x, source=-1, destination=1), *rest, **attributes)
    return b.add("jaxops::MoveAxis", y, source=1, destination=-1)
