"""Which parameters of a primitive may change with the sizes, and so are no part of a program's structure."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxops._core.operation import Call
from jaxops._lower.loops import scan_counts
from jaxops._primitives.attention import Attention

WHOLE = -1  # the size of a window that covers its axis

# What follows from the shapes of the results, or from other parameters.
_IMPLIED = {
    **dict.fromkeys(("broadcast_in_dim", "empty", "iota", "random_bits", "random_split"), "shape"),
    **dict.fromkeys(("dynamic_slice", "gather"), "slice_sizes"),
    "lu_pivots_to_permutation": "permutation_size",
    "reduce": "computation",
    "reshape": "new_sizes",
    "split": "sizes",
    "tile": "reps",
    "top_k": "k",
}


class Parameters(NamedTuple):
    """An equation's parameters, taken apart. A pad after an axis is left out, since the result's shape implies it.

    Attributes:
        fixed: those that belong to the structure.
        offsets: whole numbers that may change, such as a slice's start.
        counts: those that also need a capacity, such as a scan's length.
        parities: the places of the offsets that SAME padding would change from one size to the next.
    """

    fixed: Mapping[str, Any]
    offsets: Sequence[Any] = ()
    counts: Sequence[Any] = ()
    parities: Sequence[int] = ()
    has_strides: bool = False


def parameters_of(equation: JaxprEqn) -> Parameters:
    if (name := equation.primitive.name) in _IMPLIED:
        return Parameters(_without(equation, _IMPLIED[name]))
    return _READERS[name](equation) if name in _READERS else Parameters(equation.params)


def _without(equation: JaxprEqn, *names: str) -> dict[str, Any]:
    return {name: value for name, value in equation.params.items() if name not in names}


def _shape(equation: JaxprEqn, at: int) -> tuple[int, ...]:
    return getattr(equation.invars[at].aval, "shape", ())


def _with_pads(
    fixed: Mapping[str, Any], pads: Sequence[Sequence[Any]], kernel: Sequence[Any], steps: Sequence[Sequence[int]]
) -> Parameters:
    """`steps` are the strides, and whatever else may stand for them."""
    lows, strided = [pad[0] for pad in pads], [sum(step != 1 for step in each) for each in zip(*steps, strict=True)]
    parities = [at for at, low in enumerate(lows) if strided[at] == 1 and _is_plain(low) and kernel[at] not in (1, 2)]
    return Parameters(fixed, lows, parities=parities, has_strides=any(strided))


def _is_plain(pad: Any) -> bool:
    return not jax.export.is_symbolic_dim(pad) and pad >= 0


def _slice(equation: JaxprEqn) -> Parameters:
    starts, strides = equation.params["start_indices"], equation.params["strides"]
    return Parameters({}, [*starts, *(strides or [1] * len(starts))])


def _pad(equation: JaxprEqn) -> Parameters:
    gaps = tuple(gap for _, _, gap in equation.params["padding_config"])
    lows = [low for low, _, _ in equation.params["padding_config"]]
    return Parameters({"gaps": gaps}, lows, parities=[at for at, gap in enumerate(gaps) if gap and lows[at] != 0])


def _convolution(equation: JaxprEqn) -> Parameters:
    given = equation.params
    of_input, of_kernel, _ = given["dimension_numbers"]
    # The two convolutions of a backward pass have the strides of the forward one as their dilations.
    steps = [given["window_strides"], given["lhs_dilation"], *[given["rhs_dilation"]] * (of_input[1] == 0)]
    kernel = [_shape(equation, 1)[axis] for axis in of_kernel[2:]]
    return _with_pads(_without(equation, "padding"), given["padding"], kernel, steps)


def _pool(equation: JaxprEqn) -> Parameters:
    given = equation.params
    shape = _shape(equation, equation.primitive.name.startswith("select_and"))
    is_dense = {*given.get("base_dilation", ()), *given.get("window_dilation", ())} <= {1}
    each_axis = zip(given["window_dimensions"], given["window_strides"], given["padding"], shape, strict=True)
    windows = [
        (WHOLE, 1) if is_dense and window == size != 1 and tuple(pad) == (0, 0) else (window, stride)
        for window, stride, pad, size in each_axis
    ]
    kernel, strides = (tuple(each[at] for each in windows) for at in (0, 1))
    fixed = _without(equation, "padding") | {"window_dimensions": kernel, "window_strides": strides}
    found = _with_pads(fixed, given["padding"], kernel, [strides])
    return found._replace(parities=()) if max(given.get("base_dilation") or [1]) > 1 else found


def _own_window(equation: JaxprEqn) -> Parameters:
    call = equation.params["call"]
    window = call.operation.window
    return _with_pads(_own(call, window=window.with_pads(())), window.pads, window.kernel, [window.strides])


def _own(call: Call, **fields: Any) -> dict[str, Call]:
    return {"call": dataclasses.replace(call, operation=dataclasses.replace(call.operation, **fields))}  # type: ignore[type-var]


def _scan(equation: JaxprEqn) -> Parameters:
    given = equation.params
    fixed, carried = scan_counts(
        given["jaxpr"], *([x.aval for x in each] for each in (equation.invars, equation.outvars))
    )
    options = {"reverse": given["reverse"], "unroll": given["unroll"], "fixed": fixed, "carried": carried}
    return Parameters(options, counts=[given["length"]])


_READERS: dict[str, Callable[[JaxprEqn], Parameters]] = {
    "slice": _slice,
    "pad": _pad,
    "conv_general_dilated": _convolution,
    **dict.fromkeys(("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"), _pool),
    **dict.fromkeys(("select_and_gather_add", "select_and_scatter_add"), _pool),
    **dict.fromkeys(("jaxops_convolution", "jaxops_integer_convolution", "jaxops_pool"), _own_window),
    Attention.primitive.name: lambda each: Parameters(
        _own(each.params["call"], query=(), key=(), value=(), leading=())
    ),
    "dim_as_value": lambda equation: Parameters({}, [equation.params["dim"]]),
    "scan": _scan,
    "while": lambda equation: Parameters(_without(equation, "cond_jaxpr", "body_jaxpr")),
    "cond": lambda equation: Parameters(_without(equation, "branches")),
}
