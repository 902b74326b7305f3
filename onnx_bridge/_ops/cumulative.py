"""Running sums and products along an axis."""

from collections.abc import Callable

import jaxops
from onnx_bridge._graph.inputs import HostValue, Tensor
from onnx_bridge._graph.registry import op
from onnx_bridge._ops._elementwise import require_float


def _declare(kind: str, since: int, accumulate: Callable[..., Tensor]) -> None:
    @op(kind, since=since)
    def adapter(x: Tensor, axis: HostValue, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        if axis.size != 1:
            raise ValueError(f"axis must be one number, got shape {list(axis.shape)}")
        return accumulate(x, axis.item(), exclusive=bool(exclusive), reverse=bool(reverse))


_declare("CumSum", 11, jaxops.cumsum)
_declare("CumProd", 26, jaxops.cumprod)


@op("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    require_float(x)
    return jaxops.cumlogsumexp(x, axis)
