"""Exact products of 8-bit matrices with zero points."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import AnyArray, align, as_tensor, fill, is_padded, match, padded, raw, require_static, valid
from jaxops._core.rules import aware
from jaxops._core.size import Dim, equal
from jaxops._kernels.interface import Kernel
from jaxops._kernels.kinds import QUANTIZED_MATMUL
from jaxops._kernels.problems import Codes, Dense
from jaxops._kernels.xla.integer_matmul import per_line
from jaxops._ops.contraction import matmul


class Matrices(NamedTuple):
    """The operands of a product of codes, as matrices whose padding agrees.

    Attributes:
        sizes: the true sizes of their product.
        units: the axes of the product that only made a matrix of a vector.
    """

    a: Tensor
    b: AnyArray
    sizes: tuple[Dim, ...]
    units: tuple[int, ...]

    @classmethod
    def of(
        cls, a: Tensor, b: AnyArray, by_row: Sequence[AnyArray | None], by_column: Sequence[AnyArray | None]
    ) -> "Matrices":
        """`by_row` and `by_column` are the scales and zero points of the two."""
        if not a.ndim or not b.ndim:
            raise ValueError(f"both operands need at least one dimension, got shapes {a.shape} and {b.shape}")
        units = tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1)
        a = padded(raw(a)[None], (1, *a.shape)) if a.ndim == 1 else a
        b = padded(jnp.asarray(raw(b))[:, None], (*b.shape, 1)) if b.ndim == 1 else b
        for x, axis, parameters in ((a, -2, by_row), (b, -1, by_column)):
            for each in (each for each in parameters if each is not None and raw(each).size != 1):
                require_static(each)
                require_static(x, [axis] if each.ndim == 1 else [*range(-min(each.ndim, x.ndim), -2), axis])
        if not equal(a.shape[-1], b.shape[-2]):
            raise ValueError(f"a has {a.shape[-1]} columns, but b has {b.shape[-2]} rows")
        (left, right), batch = align(*match((a, -1), (b, -2)), skip=2)
        return cls(as_tensor(left), right, (*batch, left.shape[-2], right.shape[-1]), units)

    def problem(self, a_zero_point: AnyArray | None, b_zero_point: AnyArray | None) -> Dense:
        a, b = raw(self.a), raw(self.b)
        for name, codes, zero_point in (("a", a, a_zero_point), ("b", b, b_zero_point)):
            if codes.dtype not in (np.int8, np.uint8):
                raise ValueError(f"{name} must be int8 or uint8, got {codes.dtype}")
            if zero_point is not None and not jnp.issubdtype(zero_point.dtype, jnp.integer):
                raise ValueError(f"{name}_zero_point must be an integer, got {zero_point.dtype}")
        return Dense(
            a.shape[:-1],
            b.shape[-2],
            b.shape[-1],
            np.dtype(a.dtype),
            batch=b.shape[:-2],
            constant=isinstance(b, np.ndarray),
            row_zero_points=a_zero_point is not None and raw(a_zero_point).size != 1,
        )

    def rows(self, zero_point: Tensor | None) -> Codes:
        """`a` for a kernel. Its padded columns stand for zero, which cancels whatever the padding of `b` holds."""
        codes = raw(self.a)
        if is_padded(self.a, [-1]):
            zero = 0 if zero_point is None else per_line(raw(zero_point), codes.shape, -2, "a_zero_point")
            codes = jnp.where(valid(self.a, [-1]), codes, jnp.asarray(zero).astype(codes.dtype))
        return Codes(codes, raw(zero_point))

    def float_sums(self, a_zero_point: AnyArray, b_zero_point: AnyArray) -> Array:
        """The product for codes that are floats."""

        def centred(x: AnyArray, zero_point: AnyArray, axis: int, name: str) -> Array:
            codes = jnp.asarray(raw(x)).astype(jnp.float32)
            offset = per_line(jnp.asarray(raw(zero_point)), codes.shape, axis, name).astype(jnp.float32)
            return fill(padded(codes - offset, x.shape), 0, [-3 - axis])

        return raw(
            matmul(centred(self.a, a_zero_point, -2, "a_zero_point"), centred(self.b, b_zero_point, -1, "b_zero_point"))
        )

    def result(self, y: Array) -> Tensor:
        return padded(
            y.squeeze(self.units), [size for axis, size in enumerate(self.sizes, -y.ndim) if axis not in self.units]
        )


@operator("kernel", "problem")
def _product(x: Codes, b: Codes, *, kernel: Kernel[Dense], problem: Dense) -> Array:
    return kernel.apply(x, kernel.prepare(*b, problem=problem), (), None, problem)


def quantized_matmul(
    a: TensorLike, b: TensorLike, a_zero_point: ArrayLike | None = None, b_zero_point: ArrayLike | None = None
) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)` for int8 or uint8 operands, exactly, as int32.

    The operands broadcast as in `jnp.matmul`. A zero point is one number, or one for each row of `a` (shape [M] or
    [..., M, 1]) or column of `b` ([N] or [..., 1, N]). Multiply the result by both scales to get real numbers.
    A schedule chooses among the lowerings "int8", "float32" and "native", which give the same result.

    >>> jaxops.quantized_matmul(jnp.array([[255, 0]], jnp.uint8), jnp.array([[-128], [127]], jnp.int8), 1)
    Array([[-32639]], dtype=int32)
    """
    given = (a, b, a_zero_point, b_zero_point)
    return (_padded_product if any(map(is_padded, given)) else _planned_product)(*given)


def _planned_product(
    a: TensorLike, b: TensorLike, a_zero_point: TensorLike | None, b_zero_point: TensorLike | None
) -> Tensor:
    by_row, by_column = (None if each is None else as_tensor(each) for each in (a_zero_point, b_zero_point))
    matrices = Matrices.of(as_tensor(a), as_tensor(b), [by_row], [by_column])
    problem = matrices.problem(by_row, by_column)
    columns = Codes(jnp.asarray(raw(matrices.b)), raw(by_column))
    return matrices.result(
        _product(matrices.rows(by_row), columns, kernel=QUANTIZED_MATMUL.choose(problem), problem=problem)
    )


_padded_product = operator(padding=aware)(_planned_product)
