"""How elementwise operators become steps of a kernel's epilogue. `_tracing.pending` says how these rules are called."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx

from jaxops.extend import Epilogue, Plain, Step
from onnx_bridge._tracing import trace
from onnx_bridge._tracing.pending import Result
from onnx_bridge._tracing.values import HostTensor, Operand

Rule = Callable[..., Epilogue | None]
_Input: TypeAlias = Operand | HostTensor  # as the evaluator holds it, so a constant is still on the host
_BYTES = (np.int8, np.uint8)


def _number(x: _Input) -> float | None:
    """The value of a constant that is one number, and not NaN."""
    if not isinstance(x, np.ndarray) or x.size != 1 or x.ndim > 1:
        return None
    return None if math.isnan(x.item()) else float(x.item())


def activation(steps: Callable[..., list[Step]]) -> Rule:
    """For an operator with one input. `steps` takes its attributes."""
    return lambda result, **attributes: tuple(steps(**attributes)) if result.dtype == np.float32 else None


def named(kind: str) -> Rule:
    """For an activation whose attributes are the step's numbers, in order."""
    return activation(lambda **attributes: [Step(kind, tuple(attributes.values()))])


def binary(kind: str) -> Rule:
    def rule(result: Result, other: _Input) -> Epilogue | None:
        if not result.dtype == other.dtype == np.float32 or not (result.is_first or kind in ("add", "multiply")):
            return None
        if (number := _number(other)) is not None:
            is_power_of_two = abs(math.frexp(number)[0]) == 0.5 and 2**-126 <= abs(number) <= 2**126
            return (Step("multiply", (1 / number,)) if kind == "divide" and is_power_of_two else Step(kind, (number,)),)
        return None if (operand := result.operand(other)) is None else (Step(kind, operand=operand),)

    return rule


def look_up(result: Result, table: Plain) -> Epilogue | None:
    return (Step("look_up", operand=trace.to_device(table)),)


def clip(result: Result, low: _Input | None = None, high: _Input | None = None) -> Epilogue | None:
    if not result.is_first or any(each is not None and each.dtype != np.float32 for each in (result, low, high)):
        return None
    largest = float(np.finfo(np.float32).max)
    least, most = (default if each is None else _number(each) for each, default in ((low, -largest), (high, largest)))
    return None if least is None or most is None else (Step("clamp", (least, most)),)


def cast(result: Result, *, to: int, **_: object) -> Epilogue | None:
    return (Step("float"),) if to == onnx.TensorProto.FLOAT and result.dtype in (np.int32, np.float32) else None


def _scale_and_zero(scale: _Input, zero_point: _Input | None) -> tuple[float, float] | None:
    """The parameters of 8-bit codes, if they are constants for the whole tensor."""
    factor, zero = _number(scale), 0.0 if zero_point is None else _number(zero_point)
    return None if factor is None or zero is None or scale.dtype != np.float32 else (factor, zero)


def quantize(
    result: Result, scale: _Input, zero_point: _Input | None = None, *, output_dtype: int, precision: int, **_: object
) -> Epilogue | None:
    dtype = np.uint8 if zero_point is None else zero_point.dtype
    suits = result.is_first and result.dtype == np.float32 and dtype in _BYTES and not (output_dtype or precision)
    if not suits or (found := _scale_and_zero(scale, zero_point)) is None:
        return None
    # After an integer product, division would take longer than the product. ONNX Runtime multiplies there too.
    multiplies = result.pending.sums == np.int32 and 2**-100 < abs(found[0]) < 2**100
    return Step("multiply", (1 / found[0],)) if multiplies else Step("divide", found[:1]), Step.to_codes(
        found[1], dtype
    )


def dequantize(
    result: Result, scale: _Input, zero_point: _Input | None = None, *, output_dtype: int, **_: object
) -> Epilogue | None:
    suits = result.is_first and result.dtype in _BYTES and not output_dtype
    if not suits or (found := _scale_and_zero(scale, zero_point)) is None:
        return None
    return Step("subtract", found[1:]), Step("multiply", found[:1])


def add_codes(result: Result, codes: _Input, scale: _Input, zero_point: _Input) -> Epilogue | None:
    found = _scale_and_zero(scale, zero_point)
    if not result.is_first or result.dtype != np.float32 or found is None:
        return None
    operand = result.operand(codes)
    return None if operand is None or operand.shape != result.pending.held else (Step("add_codes", found, operand),)


def rescale(
    result: Result,
    a_scale: Plain,
    b_scale: _Input,
    y_scale: _Input | None = None,
    y_zero_point: _Input | None = None,
    *,
    alpha: float,
) -> Epilogue | None:
    if not result.is_first or y_scale is not None or a_scale.dtype != np.float32 or a_scale.shape not in ((), (1,)):
        return None
    if (operand := result.operand(b_scale)) is None or operand.ndim > 1:
        return None
    scales = trace.prepare(_product, a_scale, b_scale if isinstance(b_scale, np.ndarray) else operand, alpha=alpha)
    return (Step("multiply", operand=scales.reshape(operand.shape)),)


def _product(a_scale: Plain, b_scale: Plain, *, alpha: float) -> Plain:
    with np.errstate(all="ignore"):
        return a_scale.reshape(1) * np.float32(alpha) * b_scale.astype(np.float32).ravel()


def batch_norm(result: Result, *parameters: Plain, epsilon: float) -> Epilogue | None:
    channels = result.pending.shape[-1:]
    if (
        not result.is_first
        or not isinstance(channels[0], int)
        or result.dtype != np.float32
        or result.channel_axis != 1
        or any(each.shape != channels for each in parameters)
    ):
        return None
    scale, bias, mean, variance = parameters
    factor = trace.prepare(_over_deviation, scale, variance, epsilon=epsilon)
    operands = {"subtract": trace.to_device(mean), "multiply": factor, "add": trace.to_device(bias)}
    return tuple(Step(kind, operand=operand.astype(np.float32)) for kind, operand in operands.items())


def _over_deviation(scale: Plain, variance: Plain, *, epsilon: float) -> Plain:
    with np.errstate(all="ignore"):
        return scale.astype(np.float32) / (variance.astype(np.float32) + np.float32(epsilon)) ** np.float32(0.5)
