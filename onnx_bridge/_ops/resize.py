"""Resize, and Upsample before it."""

import numpy as np

import jaxops
from jaxops.extend import check_choice
from onnx_bridge._graph.inputs import Frozen, PlainWeight, Sizes, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._tracing.resolve import listed


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Frozen[PlainWeight] | None = None,
    scales: Sizes | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if coordinate_transformation_mode != "tf_crop_and_resize":
        roi = None
    elif roi is None or not roi.size:
        roi = np.repeat(np.array([0, 1], np.float32), len(axes or x.shape))
    if wanted := listed(sizes) or None:
        check_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    return jaxops.resize(
        x,
        wanted,
        scales=listed(scales) or None,
        axes=axes or None,
        fit=keep_aspect_ratio_policy if wanted else "stretch",
        method=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        antialias=bool(antialias),
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        roi=roi,
        fill_value=extrapolation_value,
    )


@op("Resize", since=10)
@op("Upsample", since=7)
def resize_by_scales(x: Tensor, scales: Sizes, *, mode: str = "nearest") -> Tensor:
    """These versions do not say where a result lies, so this follows ONNX Runtime."""
    factors, method = listed(scales), "linear" if mode == "bilinear" else mode
    roundings = ["ceil" if scale < 1 else "floor" for scale in factors]
    return jaxops.resize(x, scales=factors, method=method, coordinates="asymmetric", rounding=roundings)


@rewrite("Upsample")
def upsample_image(b: Builder, x: str, *, height_scale: float, width_scale: float, mode: str = "nearest") -> str:
    return b.add("Upsample", x, b.constant(np.array([1, 1, height_scale, width_scale], np.float32)), mode=mode)
