"""The three matrix products: a tile's logits, and the gradients of `hidden` and `kernel`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked, one_or_nan, padded_to_width
from jaxops._src.core.batching import max_over_batch
from jaxops._src.core.dtypes import DType, float_type, wide_type
from jaxops._src.core.rule import chain
from jaxops._src.fused_losses.engine.operands import (
    ClassArrays,
    Operands,
    Params,
    TokenArrays,
)
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div

_Axes = tuple[int, int]
_How = tuple[_Axes, DType, str | None]
_BLOCKS = 16


def operand_type(a: Array, b: Array) -> DType:
    """The dtype in which two arrays are multiplied. bfloat16 holds every float of one byte."""
    exact = a.dtype == jnp.bfloat16 and b.dtype.itemsize == 1
    return a.dtype if exact else float_type(a, b)


def plain_product(a: Array, b: Array, axes: _Axes, dtype: DType, precision: str | None) -> Array:
    """A matrix product that accumulates in `dtype`."""
    a, b = a.astype(operand_type(a, b)), b.astype(operand_type(a, b))
    return jnp.tensordot(a, b, axes, precision=precision, preferred_element_type=dtype)


# The `custom_jvp` hides the product from checkpoint policies such as `dots_saveable`, which would
# save the logits of every tile as residuals.
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(how: _How, a: Array, b: Array, counted: Array | None) -> Array:
    return plain_product(a, b, *how)


@partial(_product.defjvp, symbolic_zeros=True)
def _(how: _How, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b, counted), (da, db, _) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if all(isinstance(x, Array) for x in pair)]
    parts = [plain_product(x, masked(y, counted), *how) for x, y in pairs]
    return _product(how, *primals), sum(parts[1:], parts[0])


def product(a: Array, b: Array, axes: _Axes, dtype: DType, of: ClassArrays | None = None) -> Array:
    """A matrix product, whose derivatives have the matmul precision that holds now.

    If `b` is the kernel in `of`, the derivatives mask the columns that do not count, which may hold
    NaN. The product itself does not mask them, since that would copy the kernel.
    """
    counted = None if of is None or of.own is None else of.counted
    return _product((axes, dtype, jax.config.jax_default_matmul_precision), a, b, counted)


def with_stand_ins(x: Array, where: Array | None) -> Array:
    """Replaces each masked token's row with that of a selected token, if any is selected.

    A user's function may have no derivative at a row of zeros, or at what a masked row holds.
    """
    if where is None or where.shape[0] == 0:
        return x
    return jnp.where(where, x, lax.stop_gradient(x[where[:, 0].argmax()][None]))


class Tile(NamedTuple):
    """The logits of some tokens and classes, with the operands of those tokens and classes."""

    products: Array
    teacher_products: Array | None
    rows: TokenArrays
    columns: ClassArrays
    positions: Array
    """The column of each token's label, or -1."""

    @classmethod
    def of(
        cls,
        rows: TokenArrays,
        columns: ClassArrays,
        stand_ins: bool,
        multiply: Callable[..., Array] = product,
    ) -> "Tile":
        """Multiplies the operands, in float32 at least.

        A masked token's hidden state is read as zeros, or with `stand_ins` as a selected token's.
        """
        dtype, where = Operands(rows, columns, None).dtype, rows.where
        hidden = masked(rows.hidden, where)
        hidden = with_stand_ins(hidden, where) if stand_ins else hidden
        products = multiply(hidden, columns.kernel, (1, 0), dtype, columns)
        teacher = jax.tree.map(
            lambda hidden, kernel: product(masked(hidden, where), kernel, (1, 0), dtype),
            rows.teacher_hidden,
            columns.teacher_kernel,
        )
        return cls(products, teacher, rows, columns, jax.tree.map(columns.positions, rows.labels))

    def _logits(self, products: Array, bias: Array | None) -> Array:
        x = products if bias is None else products + bias.astype(products.dtype)[None]
        return masked(x[:, : self.columns.classes.size], self.columns.own, -jnp.inf)

    # The logits are properties, so that they are computed where they are read. As fields that a
    # `cond` reads, the compiler would store them in addition to the products.

    @property
    def logits(self) -> Array:
        """`hidden @ kernel + bias`, or -inf in a column that does not count."""
        return self._logits(self.products, self.columns.bias)

    @property
    def teacher_logits(self) -> Array:
        """The teacher's logits, with -inf in a column that does not count."""
        assert self.teacher_products is not None
        return self._logits(self.teacher_products, self.columns.teacher_bias)

    @property
    def label_logits(self) -> Array:
        """The logit of each token's label, or -inf if it is in another tile. It is one gather."""
        index, bias = jnp.maximum(self.positions, 0), self.columns.bias
        x = jnp.take_along_axis(self.products, index, 1, mode="promise_in_bounds")
        x = x if bias is None else x + bias[index].astype(x.dtype)
        return masked(x, self.positions >= 0, -jnp.inf)


class ScaledDerivatives(NamedTuple):
    """The derivatives of the losses by a tile's logits: a bfloat16 matrix times a row's scale.

    After `times`, which changes only the scales, they are the cotangent of the logits.
    """

    matrix: Array
    scale: Array
    """The factor of each row. A product applies it on the side of `hidden`, which saves a pass."""
    positions: Array
    """The column of the row's largest entry, or -1 if none stands out."""
    entry: Array
    """That largest entry, as it stands in `matrix`."""
    rounding: Array
    """Its exact value minus `entry`."""

    @classmethod
    def of(cls, derivatives: Array) -> "ScaledDerivatives":
        """Rounds a matrix. A row's NaN goes into its scale, which a zero cotangent can cancel."""
        finite = jnp.isfinite(derivatives)
        scale = one_or_nan(finite.all(1, keepdims=True), derivatives)
        none, zero = jnp.full_like(scale, -1, jnp.int32), jnp.zeros_like(scale)
        return cls(masked(derivatives, finite).astype(jnp.bfloat16), scale, none, zero, zero)

    def times(self, g: Array) -> "ScaledDerivatives":
        """Multiplies each row by the cotangent of its token's loss."""
        return self._replace(scale=chain(g, self.scale))


def zero_unused(x: Array, idle: Array) -> Array:
    """Zeros what is not finite in the rows of `idle` tokens, which must not spread a NaN.

    `x` holds hidden states or their cotangent. A token is idle if its cotangent is zero.
    """
    return jnp.where(idle & ~jnp.isfinite(x), 0, x)


def _without_padding(dhidden: Array, cotangent: Array, columns: ClassArrays) -> Array:
    """`dhidden`, or `cotangent @ kernel.T` recomputed if the padding may have made it NaN.

    The recomputation masks one block of columns at a time, because masking the whole kernel would
    copy it.
    """
    width = columns.kernel.shape[1]
    size = -(-width // _BLOCKS)

    def add_block(total: Array, first: Array) -> tuple[Array, None]:
        start = jnp.minimum(first, width - size)
        block = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=-1)
        fresh = block(columns.counted) & (start + jnp.arange(size, dtype=jnp.int32) >= first)
        part = product(block(cotangent), masked(block(columns.kernel), fresh), (1, 1), total.dtype)
        return total + part, None

    firsts, start = jnp.arange(0, width, size, jnp.int32), jnp.zeros_like(dhidden)
    spoiled = max_over_batch(jnp.isnan(dhidden).any())
    return platform.repaired_if(spoiled, dhidden, lambda: lax.scan(add_block, start, firsts)[0])


def head_gradients(
    cotangent: Array | ScaledDerivatives,
    rows: TokenArrays,
    columns: ClassArrays,
    *,
    idle: Array,
    differentiated: Operands[Params],
    bfloat16_cotangent: bool,
    padded: bool,
    kernel_dtype: DType | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """A tile's share of the gradients of `hidden`, `kernel` and `bias`.

    Args:
        cotangent: The cotangent of the tile's logits.
        rows: The tile's tokens.
        columns: The tile's classes.
        idle: The tokens that have no cotangent.
        differentiated: Flags for the gradients to compute.
        bfloat16_cotangent: Whether the products take the cotangent in bfloat16.
        padded: Whether the user's kernel has columns that do not count, and may hold anything.
        kernel_dtype: The dtype of the kernel's gradient, if nothing is added to it later. By
            default every gradient has the dtype of the logits.
    """
    derivatives = cotangent if isinstance(cotangent, ScaledDerivatives) else None
    matrix = cotangent.matrix if isinstance(cotangent, ScaledDerivatives) else cotangent
    kernel, dtype = columns.kernel, wide_type(matrix)
    matrix = padded_to_width(matrix, kernel.shape[1])
    operand = matrix.astype(jnp.bfloat16) if bfloat16_cotangent else matrix
    dhidden = dkernel = dbias = None

    # The rounding error of a row's largest entry is too large to ignore. The gradient of `hidden`
    # adds it back, because that entry has to cancel whatever all columns of the kernel share. The
    # other gradients scale the row to make up for it, which shifts the error to smaller entries.
    if differentiated.rows.hidden:
        dhidden = product(operand, kernel, (1, 1), dtype, columns if padded else None)
        dhidden = _without_padding(dhidden, operand, columns) if padded else dhidden
        if derivatives:
            at = kernel.T.at[derivatives.positions[:, 0]].get(
                mode="clip", wrap_negative_indices=False
            )
            at = masked(at, derivatives.positions >= 0).astype(dtype)
            dhidden = derivatives.scale * (dhidden + derivatives.rounding * at)
        dhidden = zero_unused(dhidden, idle)
    if derivatives:
        scale = derivatives.scale * (
            1 + lax.stop_gradient(safe_div(derivatives.rounding, derivatives.entry))
        )
    if differentiated.columns.kernel:
        hidden = zero_unused(masked(rows.hidden, rows.where), idle)
        hidden = (scale * hidden.astype(dtype)).astype(operand.dtype) if derivatives else hidden
        dkernel = product(hidden, operand, (0, 0), kernel_dtype or dtype)
    if differentiated.columns.bias:
        dbias = (scale * matrix.astype(dtype) if derivatives else matrix).sum(0)
    return dhidden, dkernel, dbias


def rounding_unit(g: list[Array], label_derivative: Array | float) -> Array:
    """A number in [0.5, 1) to divide cotangents by before they are rounded to bfloat16.

    Most labels' logits get nearly the same cotangent, so their rounding errors, of up to 0.4%,
    would not average out. The division makes that cotangent a power of two.
    """
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in g]).max()
    unit = jnp.abs(jnp.frexp(lax.stop_gradient(largest * label_derivative))[0])
    return jnp.where((unit >= 0.5) & (unit < 1), unit, 0.5)


@jax.custom_jvp
def constant_outside(x: Array, where: Array) -> Array:
    """`x`, whose derivatives are 0 in what the mask excludes, even if they would be NaN."""
    return x


constant_outside.defjvps(lambda dx, _, x, where: masked(dx, where), None)
