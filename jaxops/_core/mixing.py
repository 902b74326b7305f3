"""Finding out whether a user's function lets one place of a padded axis see another, or that axis's length.

The function is traced with a symbol for each padded size, so every array's shape shows where such an axis has gone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxops._core.operation import by_definition
from jaxops._core.padded import Tensor
from jaxops._core.padding import raw
from jaxops._core.size import Size, resolved

_SYMBOL = "padded_axis_"
_SCOPE = jax.export.SymbolicScope()
_Shape = tuple[object, ...]
# For each primitive that can mix elements and still keep a shape: from its parameters to the axes of its first operand
# along which it does.
_MIXED_AXES: dict[str, Callable[[dict[str, Any]], Sequence[int]]] = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), lambda given: [given["axis"]]),
    **dict.fromkeys(
        ("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"),
        lambda given: [at for at, size in enumerate(given["window_dimensions"]) if size != 1],
    ),
    **dict.fromkeys(
        ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"),
        lambda given: given["dimension_numbers"].scatter_dims_to_operand_dims,
    ),
    "conv_general_dilated": lambda given: given["dimension_numbers"].lhs_spec[1:],
    "dot_general": lambda given: given["dimension_numbers"][0][0],
    "fft": lambda given: range(-len(given["fft_lengths"]), 0),
    "gather": lambda given: given["dimension_numbers"].start_index_map,
    "pad": lambda given: [at for at, amounts in enumerate(given["padding_config"]) if any(amounts)],
    "rev": lambda given: given["dimensions"],
    "sort": lambda given: [given["dimension"]],
}


def require_no_mixing(function: Callable[..., object], arrays: Sequence[Tensor]) -> None:
    """Raise unless `function`, given `arrays` that broadcast together, treats each padded place by itself."""
    scopes = [size.scope for x in arrays for size in raw(x).shape if jax.export.is_symbolic_dim(size)]  # type: ignore[attr-defined]
    scope = scopes[0] if scopes else _SCOPE
    types = []
    for x in arrays:
        sizes = enumerate(map(resolved, x.shape))
        shape = [_symbol(x.ndim - axis, scope) if isinstance(size, Size) else size for axis, size in sizes]
        types.append(jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(raw(x)).weak_type))
    try:
        with by_definition(True):  # and in a new function, so that nothing is cached
            jaxpr = jax.make_jaxpr(lambda *given: function(*given))(*types).jaxpr
    except Exception as error:  # it ran at the capacities, so only the unknown length can be the cause
        _refuse("needs the length of a padded axis", error)
    whole = jax.numpy.broadcast_shapes(*(each.shape for each in types))
    if any(_shape(result) != whole for result in jaxpr.outvars):
        _refuse("moves a padded axis")
    _check(jaxpr, whole)


@functools.lru_cache(64)
def _symbol(axis: int, scope: jax.export.SymbolicScope) -> object:
    return jax.export.symbolic_shape(f"{_SYMBOL}{axis}", scope=scope)[0]


def _refuse(fault: str, cause: Exception | None = None) -> NoReturn:
    raise ValueError(
        f"the function must be elementwise, but it {fault}, so the padding would change its result. "
        "Use the operators of jaxops for that part, such as reduce_mean or softmax"
    ) from cause


def _check(jaxpr: Jaxpr, whole: _Shape) -> None:
    needed = {each for each in jaxpr.outvars if isinstance(each, Var)}
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(equation.outvars):
            continue
        needed.update(each for each in equation.invars if isinstance(each, Var))
        name, given = equation.primitive.name, equation.params
        if _is_padded(given.get("dim") if name == "dim_as_value" else given.get("length")):
            _refuse("loops over a padded axis" if name == "scan" else "needs the length of a padded axis")
        if _mixes(equation, whole):
            _refuse(f"mixes elements along a padded axis, in {name}")
        for body in _bodies(equation):
            _check(body, whole)


def _bodies(equation: JaxprEqn) -> list[Jaxpr]:
    """A loop's condition is left out: an elementwise function, such as `gcd`, may go on until all places are done."""
    values = jax.tree.leaves([value for name, value in equation.params.items() if name != "cond_jaxpr"])
    return [body for each in values if isinstance(body := getattr(each, "jaxpr", each), Jaxpr)]


def _mixes(equation: JaxprEqn, whole: _Shape) -> bool:
    name, operands, results = (
        equation.primitive.name,
        *(list(map(_shape, x)) for x in (equation.invars, equation.outvars)),
    )
    if name in _MIXED_AXES and any(_is_padded(operands[0][axis]) for axis in _MIXED_AXES[name](equation.params)):
        return True
    if name == "reshape":
        ravels = {operands[0], results[0]} == {whole, (math.prod(whole),)}  # type: ignore[arg-type]
        return not ravels and _rows_before_padding(operands[0]) != _rows_before_padding(results[0])
    if _bodies(equation) and name != "reduce":  # a call, a branch or a loop, which is judged by its body
        return False
    axes = {size for shape in operands for size in shape if _is_padded(size)}
    return any(shape.count(size) != 1 for shape in results for size in axes)


def _rows_before_padding(shape: _Shape) -> object:
    first = next((at for at, size in enumerate(shape) if _is_padded(size)), None)
    return None if first is None else math.prod(shape[:first])  # type: ignore[arg-type]


def _shape(value: Any) -> _Shape:
    return getattr(value.aval, "shape", ())


def _is_padded(size: object) -> bool:
    return _SYMBOL in str(size)
