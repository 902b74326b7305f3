"""Operators that pool boxes of a feature map."""

import jaxops
from jaxops.extend import check_choice, equal
from onnx_bridge._graph.inputs import HostValue, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._indices import check_range


def _checked(images: Tensor, x: Tensor) -> Tensor:
    """`images`, once each is known to be in the batch of `x`."""
    check_range(images, x.shape[0] if x.ndim else 0, "the batch index {value} is outside a batch of {limit}")
    return images


@op("RoiAlign", since=10, heavy=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    coordinates = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    check_choice("coordinate_transformation_mode", coordinates, ("half_pixel", "output_half_pixel"))
    check_choice("mode", mode.lower(), ("avg", "max"))
    return jaxops.roi_align(
        x,
        rois,
        _checked(batch_indices, x),
        output_size=(output_height, output_width),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        reduction="mean" if mode.lower() == "avg" else "max",
        aligned=coordinates == "half_pixel",
    )


@op("com.microsoft::CropAndResize", heavy=True)
def crop_and_resize(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    crop_size: HostValue,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Tensor:
    check_choice("mode", mode.lower(), ("bilinear", "nearest"))
    return jaxops.crop_and_resize(
        x,
        rois,
        _checked(batch_indices, x),
        output_size=crop_size.ravel().tolist(),
        method=mode.lower().removeprefix("bi"),
        fill_value=extrapolation_value,
    )


@op("MaxRoiPool", heavy=True)
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0) -> Tensor:
    if rois.ndim != 2 or not equal(rois.shape[1], 5):
        raise ValueError(f"rois must have shape [n, 5], got {rois.shape}")
    boxes, images = rois[:, 1:5], rois[:, 0].astype(int)
    return jaxops.roi_pool(
        x,
        boxes,
        _checked(images, x),
        output_size=pooled_shape,
        spatial_scale=spatial_scale,
    )
