"""The layers that ONNX Runtime's optimiser writes into diffusion models, which it runs on a GPU only."""

import jaxops
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.nodes import Attribute, Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._ops.microsoft.channels_last import CONV_ATTRIBUTES, only_attributes, spatial


@rewrite("com.microsoft::NhwcConv")
def conv(b: Builder, x: str, w: str, bias: str = "", **attributes: Attribute) -> str:
    """The kernel has its input channels last too."""
    only_attributes(attributes, CONV_ATTRIBUTES)
    kernel = b.add("jaxops::MoveAxis", w, source=-1, destination=1)
    return spatial(b, "Conv", x, kernel, bias, channels_last=1, **attributes)


@rewrite("com.microsoft::GroupNorm")
def group_norm(
    b: Builder, x: str, gamma: str, beta: str, *, groups: int, activation: int, epsilon: float = 1e-5, **layout: int
) -> str:
    only_attributes(layout, ["channels_last"])
    if activation not in (0, 1):
        raise NotImplementedError(f"activation={activation} is not supported")
    last = layout.get("channels_last", 1)
    y = spatial(b, "GroupNormalization", x, gamma, beta, channels_last=last, num_groups=groups, epsilon=epsilon)
    return b.add("Swish", y) if activation else y


@rewrite("com.microsoft::SkipGroupNorm")
def skip_group_norm(
    b: Builder,
    x: str,
    gamma: str,
    beta: str,
    skip: str,
    bias: str = "",
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    **layout: int,
) -> tuple[str, str]:
    if not layout.get("channels_last", 1):
        raise NotImplementedError("channels_last=0 is not supported")
    total = b.add("Add", x, b.add("jaxops::AsImage", skip))
    total = b.add("Add", total, bias) if bias else total
    return group_norm(b, total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon, **layout), total


@op("jaxops::AsImage")
def as_image(x: Tensor) -> Tensor:
    """[batch, channels] as [batch, 1, 1, channels]. An image stays as it is."""
    return jaxops.expand_dims(x, (1, 2)) if x.ndim == 2 else x


@rewrite("com.microsoft::BiasAdd")
def bias_add(b: Builder, x: str, bias: str, skip: str) -> str:
    return b.add("Add", b.add("Add", x, bias), skip)


@rewrite("com.microsoft::BiasSplitGelu")
def bias_split_gelu(b: Builder, x: str, bias: str) -> str:
    value, gate = b.add_many("Split", [b.add("Add", x, bias)], 2, axis=-1)
    return b.add("GeGLU", gate, value)
