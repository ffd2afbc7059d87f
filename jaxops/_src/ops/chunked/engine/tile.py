"""The three matrix products: one for a tile's logits, and two that take their cotangent back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked, one_or_nan
from jaxops._src.core.dtypes import DType, float_type, wide_type
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.ops.chunked.engine.operands import Columns, Operands, Params, Rows, widened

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


# A product inside a `custom_jvp` is hidden from policies such as `dots_saveable`, which would
# keep it for every tile.
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(how: _How, a: Array, b: Array, counted: Array | None) -> Array:
    return plain_product(a, b, *how)


@partial(_product.defjvp, symbolic_zeros=True)
def _(how: _How, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b, counted), (da, db, _) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if all(isinstance(x, Array) for x in pair)]
    parts = [plain_product(x, masked(y, counted), *how) for x, y in pairs]
    return _product(how, *primals), sum(parts[1:], parts[0])


def product(a: Array, b: Array, axes: _Axes, dtype: DType, of: Columns | None = None) -> Array:
    """A matrix product, whose derivatives have the matmul precision that holds now.

    If `b` is the kernel `of` some columns, derivatives leave out those that do not count, which
    may hold NaN. The product itself does not, since that would copy the kernel.
    """
    counted = None if of is None or of.own is None else of.counted
    return _product((axes, dtype, jax.config.jax_default_matmul_precision), a, b, counted)


def with_stand_ins(x: Array, where: Array | None) -> Array:
    """A matrix with a selected token's row in the place of each masked token's, if there is one.

    A user's function may have no derivative at a row of zeros, or at what a masked row holds.
    """
    if where is None or where.shape[0] == 0:
        return x
    return jnp.where(where, x, lax.stop_gradient(x[where[:, 0].argmax()][None]))


class Tile(NamedTuple):
    """The logits of some tokens and classes, with all else that there is for those."""

    products: Array
    teacher_products: Array | None
    rows: Rows
    columns: Columns
    positions: Any
    """The column of each token's label, or -1."""

    @classmethod
    def of(
        cls, rows: Rows, columns: Columns, stand_ins: bool, multiply: Callable[..., Array] = product
    ) -> "Tile":
        """Multiplies the operands, in float32 at least.

        A masked token has a state of zeros, or with `stand_ins` that of a selected token.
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

    # The logits are formed where they are read, so that a branch which reads them does not make
    # the compiler store them beside the products.

    @property
    def logits(self) -> Array:
        """`hidden @ kernel + bias`, or -inf in a column that does not count."""
        return self._logits(self.products, self.columns.bias)

    @property
    def teacher_logits(self) -> Array:
        """The same for the teacher."""
        assert self.teacher_products is not None
        return self._logits(self.teacher_products, self.columns.teacher_bias)

    @property
    def label_logits(self) -> Array:
        """The logit of each token's label, or -inf if it is not in this tile. It takes no pass."""
        index, bias = jnp.maximum(self.positions, 0), self.columns.bias
        x = jnp.take_along_axis(self.products, index, 1, mode="promise_in_bounds")
        x = x if bias is None else x + bias[index].astype(x.dtype)
        return masked(x, self.positions >= 0, -jnp.inf)


class Slopes(NamedTuple):
    """The cotangent of a tile's logits, as a matrix in bfloat16 and a factor for each row."""

    matrix: Array
    scale: Array
    """A product takes it on its small side, which saves a pass."""
    positions: Array
    """The column of the row's largest entry, or -1 if none stands out."""
    entry: Array
    """That entry."""
    rounding: Array
    """What it lacks of its exact value."""

    @classmethod
    def of(cls, slopes: Array) -> "Slopes":
        """From a wide matrix. A row's NaN moves to its scale, which a zero can cancel."""
        finite = jnp.isfinite(slopes)
        scale = one_or_nan(finite.all(1, keepdims=True), slopes)
        none, zero = jnp.full_like(scale, -1, jnp.int32), jnp.zeros_like(scale)
        return cls(masked(slopes, finite).astype(jnp.bfloat16), scale, none, zero, zero)

    def times(self, g: Array) -> "Slopes":
        """Each row, times a cotangent."""
        return self._replace(scale=chain(g, self.scale))


def zero_unused(x: Array, idle: Array) -> Array:
    """Hidden states or their cotangent. A token without a cotangent must not spread a NaN."""
    return jnp.where(idle & ~jnp.isfinite(x), 0, x)


def _without_padding(dhidden: Array, cotangent: Array, columns: Columns) -> Array:
    """`cotangent @ kernel.T`, taken again if the kernel's padding may have made it NaN.

    It goes in blocks of columns, because masking the whole kernel would copy it.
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
    spoiled = max_over_lanes(jnp.isnan(dhidden).any())
    return platform.repaired_if(spoiled, dhidden, lambda: lax.scan(add_block, start, firsts)[0])


def head_gradients(
    cotangent: Array | Slopes,
    rows: Rows,
    columns: Columns,
    *,
    idle: Array,
    learned: Operands[Params],
    narrow: bool,
    padded: bool,
    kernel_dtype: DType | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """A tile's share of the gradients of `hidden`, `kernel` and `bias`.

    Args:
        cotangent: That of the tile's logits.
        rows: The tile's tokens.
        columns: Its classes.
        idle: The tokens that have no cotangent.
        learned: Flags for the gradients to form.
        narrow: Whether the products take the cotangent in bfloat16.
        padded: Whether the user's kernel has columns that do not count, and may hold anything.
        kernel_dtype: The dtype of the kernel's gradient, if nothing is added to it later. By
            default all are as wide as the logits.
    """
    slopes = cotangent if isinstance(cotangent, Slopes) else None
    matrix = cotangent.matrix if isinstance(cotangent, Slopes) else cotangent
    kernel, dtype = columns.kernel, wide_type(matrix)
    matrix = widened(matrix, kernel.shape[1])
    operand = matrix.astype(jnp.bfloat16) if narrow else matrix
    dhidden = dkernel = dbias = None

    # The rounding of a row's largest entry is too large to ignore. For `hidden` it is added back,
    # as the entry has to cancel whatever all classes share. For the others the row is scaled to
    # make up for it, which moves the error to the entries that weigh less.
    if learned.rows.hidden:
        dhidden = product(operand, kernel, (1, 1), dtype, columns if padded else None)
        dhidden = _without_padding(dhidden, operand, columns) if padded else dhidden
        if slopes:
            at = kernel.T.at[slopes.positions[:, 0]].get(mode="clip", wrap_negative_indices=False)
            at = masked(at, slopes.positions >= 0).astype(dtype)
            dhidden = slopes.scale * (dhidden + slopes.rounding * at)
        dhidden = zero_unused(dhidden, idle)
    if slopes:
        scale = slopes.scale * (1 + lax.stop_gradient(safe_div(slopes.rounding, slopes.entry)))
    if learned.columns.kernel:
        hidden = zero_unused(masked(rows.hidden, rows.where), idle)
        hidden = (scale * hidden.astype(dtype)).astype(operand.dtype) if slopes else hidden
        dkernel = product(hidden, operand, (0, 0), kernel_dtype or dtype)
    if learned.columns.bias:
        dbias = (scale * matrix.astype(dtype) if slopes else matrix).sum(0)
    return dhidden, dkernel, dbias


def rounding_unit(g: list[Array], label_slope: Array | float) -> Array:
    """A number in [0.5, 1) to divide cotangents by before they are rounded to bfloat16.

    Most labels' logits get nearly the same cotangent, so their rounding errors, of up to 0.4%,
    would not average out. The division makes that cotangent a power of two.
    """
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in g]).max()
    unit = jnp.abs(jnp.frexp(lax.stop_gradient(largest * label_slope))[0])
    return jnp.where((unit >= 0.5) & (unit < 1), unit, 0.5)


@jax.custom_jvp
def constant_outside(x: Array, where: Array) -> Array:
    """`x`, whose derivatives are 0 in what the mask excludes, even if they would be NaN."""
    return x


constant_outside.defjvps(lambda dx, _, x, where: masked(dx, where), None)
