"""Finding our primitives in plain JAX, as `jax.numpy`, `jax.nn`, Flax and Equinox write them."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from jaxops._core.operation import is_static
from jaxops._kernels.cpu import library
from jaxops._lower.graph import Graph, Node, Readers
from jaxops._lower.recognise import activations, attention, products, statistics, windows

Rule: TypeAlias = Callable[[Node, Readers], object]

# In rounds, since a pattern may hold those of the round before. Each rule is for the nodes of one kind.
_ROUNDS: tuple[Mapping[str, Rule], ...] = (
    {
        **dict.fromkeys(("logistic", "tanh", "erf", "erfc", "min", "clamp"), activations.gate),
        "select_n": activations.rectifier,
        "exp": statistics.softmax,
        **dict.fromkeys(("rsqrt", "sqrt", "pow"), statistics.normalization),
    },
    {"dot_general": attention.attention},
    {
        "dot_general": products.product,
        "reduce_sum": statistics.image_sum,
        **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), windows.pool),
    },
)
# Even without our kernels there are faster ways to convolve on a CPU than XLA's own.
_ALWAYS: Mapping[str, Rule] = {"conv_general_dilated": windows.convolution}


def recognise(graph: Graph) -> None:
    """On a CPU. What is not recognised stays as it is."""
    if not graph.nodes or (settings := graph.nodes[0].origin.settings).platform != "cpu":
        return
    with settings.active():
        rounds = (*_ROUNDS, _ALWAYS) if library.is_usable() else (_ALWAYS,)
    for rules in rounds:
        if nodes := [node for node in graph.nodes if node.kind in rules and _is_plain(node)]:
            readers = graph.readers()
            if any([rules[node.kind](node, readers) for node in nodes]):  # noqa: C419  every rule must run
                graph.tidy()


def _is_plain(node: Node) -> bool:
    return all(x.is_numeric and is_static(*x.shape) for x in (*node.inputs, node.output))
