"""The cross entropy in one pass over the logits, for products that take a bfloat16 cotangent.

The derivative by every logit but the label's is its exponential, times a factor for each token. So
the pass that sums the exponentials also stores them, and the products apply the factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, Params
from jaxops._src.fused_losses.engine.tile import ScaledDerivatives, Tile, zero_unused
from jaxops._src.fused_losses.scaling import Scaling, rescale, rescale_backward
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import LogitStats, shifted, shifted_exp
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.ops.losses.class_terms import RowDerivatives
from jaxops._src.ops.losses.summary import SHRINK, Smoothing, Summary, exp_of_others

#: The largest sum of a row's exponentials. The rest of float32's range is left for their factors.
_LARGEST_SUM = 2.0**60
_SAMPLE = 128  # the logits of a row from which its maximum is guessed


class Exponentials(NamedTuple):
    """The results of one pass over a tile's logits."""

    values: Array
    """The derivatives by the logits of all classes but the label, up to a factor for each token."""
    summary: Summary
    label_gain: Array | None
    """The derivative of the soft cap and the temperature at the label's logit, if there are any."""

    @property
    def overflows(self) -> Array:
        """Whether a token needs the exact shift."""
        return ~(self.summary.stats.rest <= _LARGEST_SUM)


def _unmasked(columns: ClassArrays) -> Array:
    """The classes over which smoothing spreads."""
    return columns.counted if columns.bias is None else columns.counted & (columns.bias != -jnp.inf)


def _sample(tile: Tile) -> Tile:
    """The logits of a few columns, evenly spread."""
    stride = -(-tile.products.shape[1] // _SAMPLE)
    by_class = tile.products, tile.columns.bias, tile.columns.classes, tile.columns.own
    products, bias, classes, own = jax.tree.map(
        lambda x: lax.slice_in_dim(x, 0, None, stride, -1), by_class
    )
    columns = tile.columns._replace(bias=bias, classes=classes, own=own)
    return tile._replace(products=products, columns=columns)


def exponentials(tile: Tile, scaling: Scaling, *, smooth: bool, exact: bool) -> Exponentials:
    """Exponentiates each row, shifted by a guess at its maximum, or by the `exact` one.

    The exact maximum takes one more pass. Any logit of the row will do as its shift, if it is not
    below the label's and nothing overflows. That is because bfloat16 has the range of float32, and
    the sum is taken before the rounding.
    """
    logits, at_label = tile.logits, tile.label_logits
    x, label_logit = rescale(logits, scaling), rescale(at_label, scaling)
    sample = x if exact else rescale(_sample(tile).logits, scaling)
    shift = lax.stop_gradient(jnp.maximum(sample.max(1, keepdims=True), label_logit))
    e = exp_of_others(x, tile.positions, shift, 1, jnp.exp)
    values = rescale_backward(e, logits, scaling)[0]
    # A NaN stays in the row's sum, which passes it on only if the token has a cotangent.
    if exact:
        values = jnp.where(jnp.isnan(values), 0, values)

    smoothing = None
    if smooth:
        unmasked = _unmasked(tile.columns)
        gaps = masked(-SHRINK * shifted(x, shift), unmasked)
        values, (rest, gap) = platform.rounded_and_summed(values, [e, gaps])
        count = jnp.zeros_like(gap) + unmasked.sum(dtype=gap.dtype)
        smoothing = Smoothing(count, count, gap)
    else:
        values, (rest,) = platform.rounded_and_summed(values, [e])
    stats = LogitStats(shift, shifted_exp(label_logit, shift), rest)
    scales = jax.tree.leaves(scaling)
    gain = rescale_backward(jnp.ones_like(at_label), at_label, scaling)[0] if scales else None
    return Exponentials(values, Summary(stats, label_logit, smoothing), gain)


def derivatives(own: Exponentials, positions: Array, of_row: RowDerivatives) -> ScaledDerivatives:
    """The derivatives by a tile's logits, without the `spread` of smoothing.

    `of_row.by_exp` must be for the shift of this tile.
    """
    at_label, scale, _ = of_row
    at_label = at_label if own.label_gain is None else at_label * own.label_gain
    # The label's entry in the matrix is its derivative divided by the scale. A scale that is too
    # small for that division is raised to one at which the other entries are still negligible.
    least = jnp.abs(lax.stop_gradient(at_label)) * (2.0**-20 / _LARGEST_SUM)
    scale += jnp.where(jnp.abs(scale) < least / 2, least, 0)
    exact = safe_div(at_label, scale)
    # The entry can drop a NaN, because the row's scale holds it too.
    exact = jnp.where((positions >= 0) & jnp.isfinite(exact), exact, 0)
    entry = lax.reduce_precision(exact, 8, 7)
    matrix = own.values.at[jnp.arange(len(entry)), positions[:, 0]].set(
        entry[:, 0].astype(own.values.dtype), mode="drop", wrap_negative_indices=False
    )
    return ScaledDerivatives(matrix, scale, positions, entry, exact - entry)


def with_smoothing(
    gradients: Operands[Params], spread: Array, operands: Operands[Params]
) -> Operands[Params]:
    """Subtracts each token's `spread` from the cotangent of every logit that is not masked.

    That term of the cotangent has rank one, so sums take the place of its matrix products.
    """
    (rows, columns, _), unmasked = operands, _unmasked(operands.columns)
    dhidden, (dkernel, dbias) = gradients.rows.hidden, gradients.columns[:2]
    if dhidden is not None:
        total = masked(columns.kernel.astype(spread.dtype), unmasked).sum(1)
        dhidden -= zero_unused(spread * total[None], spread == 0)
    if dkernel is not None:
        total = (spread * zero_unused(rows.hidden, spread == 0).astype(spread.dtype)).sum(0)
        dkernel -= masked(total[:, None], unmasked)
    if dbias is not None:
        dbias -= masked(spread.sum(keepdims=True)[0], unmasked)
    return gradients.with_head(dhidden, dkernel, dbias)
