"""The logits of some tokens and classes, and the matrix products that take their cotangent back."""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked, one_or_nan
from jaxops._src.core.dtypes import DType, float_type, wide_type
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div

Extra = TypeVar("Extra")
T = TypeVar("T")
_Axes = tuple[int, int]
_How = tuple[_Axes, DType, str | None]

#: The largest sum of a row's exponentials. The rest of the range is for what multiplies them.
LARGEST_SUM = 2.0**60
_BLOCKS = 16


class Rows(NamedTuple, Generic[Extra]):
    """What there is for each token, in matrices with a row for each."""

    hidden: Array
    fixed_hidden: Array | None
    labels: Array
    where: Array | None
    per_token: tuple[Array, ...]
    extra: Extra


def zero_rows(tree: T, where: Array | None) -> T:
    """Arrays of any dtype with a row for each token, with zeros for the masked tokens."""

    if where is None:
        return tree
    return jax.tree.map(
        lambda x: jnp.where(lax.expand_dims(where, range(2, x.ndim)), x, jnp.zeros_like(x)), tree
    )


@jax.custom_jvp
def constant_outside(x: Array, where: Array) -> Array:
    """`x`, whose derivatives are 0 in what the mask excludes, even if they would be NaN."""
    return x


constant_outside.defjvps(lambda dx, _, x, where: masked(dx, where), None)


def with_stand_ins(x: Array, where: Array | None) -> Array:
    """A matrix with a selected token's row in the place of each masked token's, if there is one.

    A user's function may have no derivative at a row of zeros, or at what a masked row holds.
    """
    if where is None or where.shape[0] == 0:
        return x
    return jnp.where(where, x, lax.stop_gradient(x[where[:, 0].argmax()][None]))


def _widened(x: Array, width: int) -> Array:
    """`x`, with zeros after its last column until it has at least `width`."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, max(0, width - x.shape[-1]))])


class Columns(NamedTuple):
    """What there is for each class, in arrays whose last axis has an entry for each.

    Where two heads are padded differently, the wider one has columns beyond `classes`.
    """

    kernel: Array
    bias: Array | None
    fixed_kernel: Array | None
    fixed_bias: Array | None
    per_class: tuple[Array, ...]
    classes: Array
    """The number of each column's class. They are consecutive, except in a sample."""
    own: Array | None
    """Which columns count. The others are padding, or belong to another tile."""

    def padded(self, multiple: int) -> "Columns":
        """With as many more columns as make their number a multiple. They do not count."""
        width = self.classes.size
        extra = -width % multiple
        if not extra:
            return self
        given = self if self.own is not None else self._replace(own=jnp.ones(width, bool))
        wider = jax.tree.map(lambda x: _widened(x, width + extra), given)
        return wider._replace(classes=self.classes[0] + jnp.arange(width + extra, dtype=jnp.int32))

    @property
    def counted(self) -> Array:
        """A flag for each column of the kernel: whether it counts."""
        own = jnp.ones(self.classes.shape, bool) if self.own is None else self.own
        return _widened(own, self.kernel.shape[1])

    def positions(self, labels: Array) -> Array:
        """The column of each label, or -1 if it has none here."""
        index = jnp.clip(labels, -1, jnp.iinfo(jnp.int32).max).astype(jnp.int32) - self.classes[0]
        inside = (index >= 0) & (index < self.classes.size)
        if self.own is not None:
            inside &= self.own[jnp.where(inside, index, 0)]
        return jnp.where(inside, index, -1)


def _plain_product(a: Array, b: Array, axes: _Axes, dtype: DType, precision: str | None) -> Array:
    a, b = a.astype(float_type(a, b)), b.astype(float_type(a, b))
    return jnp.tensordot(a, b, axes, precision=precision, preferred_element_type=dtype)


# A product inside a `custom_jvp` is hidden from policies such as `dots_saveable`, which would
# keep it for every tile.
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(how: _How, a: Array, b: Array, counted: Array | None) -> Array:
    return _plain_product(a, b, *how)


@partial(_product.defjvp, symbolic_zeros=True)
def _(how: _How, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (a, b, counted), (da, db, _) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if all(isinstance(x, Array) for x in pair)]
    parts = [_plain_product(x, masked(y, counted), *how) for x, y in pairs]
    return _product(how, *primals), sum(parts[1:], parts[0])


def product(a: Array, b: Array, axes: _Axes, dtype: DType, of: Columns | None = None) -> Array:
    """A matrix product, whose derivatives have the matmul precision that holds now.

    If `b` is the kernel `of` some columns, derivatives leave out those that do not count, which
    may hold NaN. The product itself does not, since that would copy the kernel.
    """
    counted = None if of is None or of.own is None else of.counted
    return _product((axes, dtype, jax.config.jax_default_matmul_precision), a, b, counted)


class Tile(NamedTuple):
    """The logits of some tokens and classes, with whatever else a loss may read of those."""

    products: Array
    fixed_products: Array | None
    columns: Columns
    labels: Array
    """Each token's label, counted over all classes, in a matrix of one column."""
    where: Array | None
    per_token: tuple[Array, ...]

    @classmethod
    def of(cls, rows: Rows[Extra], columns: Columns, *, stand_ins: bool = False) -> "Tile":
        """Multiplies the operands, in float32 at least.

        A masked token has a state of zeros, or with `stand_ins` that of a selected token.
        """
        dtype = wide_type(rows.hidden, rows.fixed_hidden, columns.kernel, columns.fixed_kernel)

        def project(hidden: Array, kernel: Array, of: Columns | None = None) -> Array:
            hidden = masked(hidden, rows.where)
            hidden = with_stand_ins(hidden, rows.where) if stand_ins else hidden
            return product(hidden, kernel, (1, 0), dtype, of)

        fixed = jax.tree.map(project, rows.fixed_hidden, columns.fixed_kernel)
        products = project(rows.hidden, columns.kernel, columns)
        return cls(products, fixed, columns, rows.labels, rows.where, rows.per_token)

    def _logits(self, products: Array, bias: Array | None) -> Array:
        x = products if bias is None else products + bias.astype(products.dtype)[None]
        return masked(lax.slice_in_dim(x, 0, self.classes.size, axis=1), self.columns.own, -jnp.inf)

    # The logits are formed where they are read, so that a branch which reads them does not make
    # the compiler store them beside the products.

    @property
    def logits(self) -> Array:
        """`hidden @ kernel + bias`, or -inf in a column that does not count."""
        return self._logits(self.products, self.columns.bias)

    @property
    def fixed_logits(self) -> Array:
        """The same for the second head, which has no gradient."""
        assert self.fixed_products is not None
        return self._logits(self.fixed_products, self.columns.fixed_bias)

    @property
    def classes(self) -> Array:
        """The class of each column."""
        return self.columns.classes

    @property
    def positions(self) -> Array:
        """The column of each token's label, or -1."""
        return self.columns.positions(self.labels)

    # These two pick from the products, so that they cost no pass over the logits.

    @property
    def label_logits(self) -> Array:
        """The logit of each token's label, or -inf if it is not in this tile."""
        index, bias = jnp.maximum(self.positions, 0), self.columns.bias
        x = jnp.take_along_axis(self.products, index, 1, mode="promise_in_bounds")
        x = x if bias is None else x + bias[index].astype(x.dtype)
        return masked(x, self.positions >= 0, -jnp.inf)

    def to_products(self, dlogits: Array) -> Array:
        """The cotangent of the products, from that of the logits."""
        beyond = self.products.shape[1] - dlogits.shape[1]
        return jnp.pad(dlogits, [(0, 0), (0, beyond)])

    def sample(self, count: int) -> "Tile":
        """At most `count` of the columns, evenly spread."""
        stride = -(-self.classes.size // count)
        thinned = partial(lax.slice_in_dim, start_index=0, limit_index=None, stride=stride, axis=-1)
        return jax.tree.map(thinned, self)  # the labels and the mask keep their one column


class Factors(NamedTuple):
    """What turns rounded exponentials into the cotangent of their logits, for each token."""

    scale: Array
    """It multiplies the row. A product takes it on its small side, which saves a pass."""
    positions: Array
    entry: Array
    """The label's entry in the matrix, which is the largest."""
    rounding: Array
    """What that entry lacks of its exact value."""


class Cotangent(NamedTuple):
    """The cotangent of a tile's logits: a matrix, whose rows may still need their factors."""

    matrix: Array
    factors: Factors | None = None

    @classmethod
    def of_exponentials(
        cls, values: Array, scale: Array, at_label: Array, positions: Array
    ) -> "Cotangent":
        """`scale·values`, but for `at_label` in each label's place. The values are bfloat16."""
        # The label's entry is its quotient by the scale. A scale that is too small for that is
        # raised to one at which the other entries are still negligible.
        least = jnp.abs(lax.stop_gradient(at_label)) * (2.0**-20 / LARGEST_SUM)
        scale += jnp.where(jnp.abs(scale) < least / 2, least, 0)
        exact = safe_div(at_label, scale)
        exact = jnp.where((positions >= 0) & jnp.isfinite(exact), exact, 0)  # the scale has the NaN
        entry = lax.reduce_precision(exact, 8, 7)
        matrix = values.at[jnp.arange(len(values)), positions[:, 0]].set(
            entry[:, 0].astype(values.dtype), mode="drop", wrap_negative_indices=False
        )
        return cls(matrix, Factors(scale, positions, entry, exact - entry))

    @classmethod
    def of_slopes(cls, slopes: Array) -> "Cotangent":
        """Any slopes, in bfloat16. A row's NaN moves to its scale, which a zero can cancel."""
        finite = jnp.isfinite(slopes)
        scale = one_or_nan(finite.all(1, keepdims=True), slopes)
        none, zero = jnp.full_like(scale, -1, jnp.int32), jnp.zeros_like(scale)
        return cls(masked(slopes, finite).astype(jnp.bfloat16), Factors(scale, none, zero, zero))


class Gradients(NamedTuple):
    """The cotangents of a head. Each is `None` unless it was asked for."""

    hidden: Array | None = None
    kernel: Array | None = None
    bias: Array | None = None


class Learned(NamedTuple):
    """Which operands get a gradient."""

    hidden: bool
    kernel: bool
    bias: bool
    params: bool
    per_token: bool = False


def _zero_unused(x: Array, idle: Array) -> Array:
    """Hidden states or their cotangent. A token without a cotangent must not spread a NaN."""
    return jnp.where(idle & ~jnp.isfinite(x), 0, x)


def _past_junk(dhidden: Array, cotangent: Array, columns: Columns) -> Array:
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
    return platform.unless(spoiled, dhidden, lambda: lax.scan(add_block, start, firsts)[0])


def backward(
    cotangent: Cotangent,
    rows: Rows[Extra],
    columns: Columns,
    *,
    idle: Array,
    learned: Learned,
    narrow: bool,
    padded: bool,
    kernel_dtype: DType | None = None,
) -> Gradients:
    """A tile's share of the gradients.

    Args:
        cotangent: That of the tile's logits.
        rows: The tile's tokens.
        columns: Its classes.
        idle: The tokens that have no cotangent.
        learned: The gradients to form.
        narrow: Whether the products take the cotangent in bfloat16.
        padded: Whether the user's kernel has columns that do not count, and may hold anything.
        kernel_dtype: The dtype of the kernel's gradient, if nothing is added to it later. By
            default all are as wide as the logits.
    """
    (matrix, factors), dtype = cotangent, wide_type(cotangent.matrix)
    operand = matrix.astype(jnp.bfloat16) if narrow else matrix
    hidden = _zero_unused(masked(rows.hidden, rows.where), idle)
    dhidden = product(operand, columns.kernel, (1, 1), dtype, columns if padded else None)
    by_token = matrix.astype(dtype)
    if padded and learned.hidden:
        dhidden = _past_junk(dhidden, operand, columns)
    if factors is not None:
        # The rounding of the label's entry is too large to ignore. For `hidden` it is added back,
        # as the entry has to cancel whatever all classes share. For the others the row is scaled
        # to make up for it, which moves the error to the entries that weigh less.
        scale, positions, entry, rounding = factors
        at_label = masked(columns.kernel.T[positions[:, 0]], positions >= 0).astype(dtype)
        dhidden = scale * (dhidden + rounding * at_label)
        scale *= 1 + lax.stop_gradient(safe_div(rounding, entry))
        hidden, by_token = (scale * hidden.astype(dtype)).astype(operand.dtype), scale * by_token
    return Gradients(
        _zero_unused(dhidden, idle) if learned.hidden else None,
        product(hidden, operand, (0, 0), kernel_dtype or dtype) if learned.kernel else None,
        by_token.sum(0) if learned.bias else None,
    )


def rounding_unit(g: list[Array], label_slope: Array | float) -> Array:
    """A number in [0.5, 1) to divide cotangents by before they are rounded to bfloat16.

    Most labels' logits get nearly the same cotangent, so their rounding errors, of up to 0.4%,
    would not average out. The division makes that cotangent a power of two.
    """
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in g]).max()
    unit = jnp.abs(jnp.frexp(lax.stop_gradient(largest * label_slope))[0])
    return jnp.where((unit >= 0.5) & (unit < 1), unit, 0.5)
