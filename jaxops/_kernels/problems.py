"""What kernels are asked to compute. A problem is static, and any of its sizes but the weights' may be symbolic."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from jaxops._core.windows import Window
from jaxops._kernels.precision import accumulator

MOST_TAPS = 256  # for kernels that give XLA a slice to compile for each

# What becomes of a row that has no softmax. "zero": zero if it is fully masked. "nan": NaN, as in a bare softmax.
# "clear": zero weights if it is fully masked or has a score of NaN or +inf, as when NaN weights are replaced by zero.
DeadRows: TypeAlias = Literal["zero", "nan", "clear"]
Reach: TypeAlias = tuple[int | None, int | None]  # how far a query sees to the left and to the right
ScoreStage: TypeAlias = Literal["product", "capped", "masked", "weights"]


class Codes(NamedTuple):
    """The input of an integer product."""

    codes: Array
    zero_point: Array | None


@dataclasses.dataclass(frozen=True)
class Conv:
    """A convolution of [batch, *size, in_channels], or a transposed one. `constant` weights are prepared only once."""

    batch: int
    size: tuple[int, ...]
    in_channels: int
    out_channels: int
    groups: int
    window: Window
    dtype: np.dtype
    transposed: bool = False
    constant: bool = False
    finite: bool = False  # whether the weights are known to be, so that taps in the pads need no multiplying

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def accumulator(self) -> np.dtype:
        return accumulator(self.dtype)

    @property
    def result_shape(self) -> tuple[int, ...]:
        sizes = self.window.transposed_sizes if self.transposed else self.window.output_sizes
        return (self.batch, *sizes(self.size), self.out_channels)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to multiply, so that the result is just the bias."""
        return 0 in (*self.size, self.in_channels, *self.result_shape)

    @property
    def params(self) -> dict[str, object]:
        """Pads hardly change the speed, so one entry of a schedule serves all."""
        return {**vars(self), **vars(self.window), "dtype": self.dtype.name}

    @property
    def of_weights(self) -> "Conv":
        """The problem without what changes from call to call, so that one copy of the weights serves every shape."""
        return dataclasses.replace(self, batch=0, size=(), finite=False, window=self.window.with_pads(()))


@dataclasses.dataclass(frozen=True)
class Dense:
    """[*rows, k] times [*batch, k, n], or times the transpose of [n, k]. The leading axes broadcast.

    `half` is a 16-bit type that holds all of a constant's values exactly.
    """

    rows: tuple[int, ...]
    k: int
    n: int
    dtype: np.dtype
    batch: tuple[int, ...] = ()
    transposed: bool = False
    constant: bool = False
    half: str | None = None
    row_zero_points: bool = False  # whether an integer input has more than one

    @property
    def params(self) -> dict[str, object]:
        batch, rows = (math.prod(self.rows[:-1]), self.rows[-1]) if self.batch else (1, math.prod(self.rows))
        return {"batch": batch, "m": rows, "k": self.k, "n": self.n, "dtype": self.dtype.name}

    @property
    def of_weights(self) -> "Dense":
        return dataclasses.replace(self, rows=())


@dataclasses.dataclass(frozen=True)
class Blocks:
    """[*rows, k] times weights that are quantised in blocks. `expand(*weights, dtype=, **options)` gives [k, n].

    `is_linear` says that the weights are the codes, scales and zero points of consecutive blocks of `block_size`.
    `may_round` allows the input to be rounded to 8 bits.
    """

    rows: tuple[int, ...]
    k: int
    n: int
    dtype: np.dtype
    bits: int
    block_size: int
    expand: Callable[..., Array]
    options: tuple[tuple[str, object], ...]
    constant: bool = False
    is_linear: bool = False
    may_round: bool = False

    @property
    def params(self) -> dict[str, object]:
        return {"m": math.prod(self.rows), "k": self.k, "n": self.n, "bits": self.bits, "dtype": self.dtype.name}

    @property
    def of_weights(self) -> "Blocks":
        return dataclasses.replace(self, rows=())


class AttentionOperands(NamedTuple):
    """The arguments of `jaxops.attention`. `lengths`, of the shape [...], counts the keys that each sample may see."""

    query: Array
    key: Array
    value: Array
    mask: Array | None
    bias: Array | None
    offset: Array
    sink: Array | None
    lengths: Array | None


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its true sizes are those of the first leading axis, of the queries and of the keys. It has no weights."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]
    leading: tuple[int, ...]  # the result's axes before the heads
    dtype: np.dtype
    has_one_dtype: bool
    scale: float
    causal: bool
    reach: Reach
    softcap: float | None
    dead_rows: DeadRows
    keep: ScoreStage | None
    masked: bool
    biased: bool
    has_sink: bool
    starts_at_zero: bool  # whether the offset is known to be zero
    cached: bool = False  # whether the keys and values lie in a cache, which has its heads first
    blanks: bool = False  # whether a masked score is the bias alone, and not minus infinity

    @property
    def params(self) -> dict[str, object]:
        return {**vars(self), "dtype": self.dtype.name}


@dataclasses.dataclass(frozen=True)
class Program:
    """A whole program to compile: how many nodes it has, and the shapes of its first inputs."""

    nodes: int
    inputs: tuple[tuple[int, ...], ...]

    @property
    def params(self) -> dict[str, object]:
        return vars(self)
