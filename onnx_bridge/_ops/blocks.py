"""Operators that trade blocks of pixels for channels."""

import jaxops
from onnx_bridge._graph.inputs import Tensor
from onnx_bridge._graph.registry import op


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return jaxops.depth_to_space(x, blocksize, mode=mode)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return jaxops.space_to_depth(x, blocksize, mode=mode)
