"""Means and variances that stay accurate when the mean dwarfs the spread."""

import copy
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import is_static
from jaxops._src.core.sharding import is_split
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.numerics.slices import Lazy, Operand, Slices

_SHRINK = 2.0**-12  # so that the sum of a billion squares of 1e17 is finite
_LONG = 2**12  # entries of a slice, from which on a sixteenth has a good mean
_NOISE = 2.0**-18  # what rounding may leave of a difference of equal sums


class Center(NamedTuple):
    """A mean in two parts. Their sum would round away the digits that the spread needs."""

    pivot: Array
    """A number near the mean. Its subtraction from the data is exact or nearly so."""
    offset: Array
    """The mean less the pivot."""


def deviations(x: Array, center: Center | None) -> Array:
    """`x` less its mean, if it has one."""
    return x if center is None else (x - center.pivot) - center.offset


def standardize(x: Array, center: Center | None, inverse: Array) -> Array:
    """The deviations in units of the spread, given its `inverse`."""
    return deviations(x, center) * inverse


def from_pivot(x: Array, center: Center | None) -> Operand:
    """The deviations plus the offset, for a sum that is corrected afterwards."""
    return x if center is None else Lazy(jnp.subtract, x, center.pivot)


def find_center(slices: Slices, *, by_rows: bool = False) -> Center:
    """The mean of each slice. It is exact for a constant slice.

    `by_rows` says that the op sums along no other axes, so that one kernel can do all its sums.
    """
    part = slices if by_rows else _sixteenth(slices)
    pivot = lax.stop_gradient(part.mean(part.x))
    pivot = pivot if by_rows else platform.apart_from_rows(pivot)
    offset = slices.mean(Lazy(jnp.subtract, slices.x, pivot))
    # A constant slice lies a whole number of ulp from its pivot, which rounding restores.
    limits = jnp.finfo(offset.dtype)
    rounded = lax.reduce_precision(offset, limits.nexp, limits.nmant * 2 // 3)
    if part is not slices:  # an offset of more than rounding needs all its digits
        rounded = jnp.where(jnp.abs(offset) < 1024 * limits.eps * jnp.abs(pivot), rounded, offset)
    return Center(pivot, offset + lax.stop_gradient(rounded - offset))


def _sixteenth(slices: Slices) -> Slices:
    """A part of each long slice, whose mean lies within four standard deviations of the whole's."""
    sizes = [slices.x.shape[i] for i in slices.axes]
    whole = slices.where is None and not is_split(slices.x)
    if not (whole and is_static(*sizes) and math.prod(sizes) >= _LONG):
        return slices
    axis = slices.axes[:2][-1]  # of several, the first is likely to be split over devices
    part = copy.copy(slices)
    part.x = lax.slice_in_dim(slices.x, 0, -(-slices.x.shape[axis] // 16), axis=axis)
    return part


def _small_square(x: Array, center: Center | None) -> Array:
    # With the whole center for its operand, this pass shares no array with that for the offset.
    return jnp.square((x if center is None else x - center.pivot) * _SHRINK)


def mean_square(slices: Slices, center: Center | None) -> Array:
    """The mean of the squared deviations: the biased variance, if there is a center."""
    about_pivot = slices.mean(Lazy(_small_square, slices.x, center)) / _SHRINK**2
    if center is None:
        return about_pivot
    variance = about_pivot - jnp.square(center.offset)
    return jnp.where(variance < _NOISE * about_pivot, 0, variance)


def centered_sum(slices: Slices, g: Array, total: Array, d: Operand) -> Array:
    """`Σ g·(d - mean(d))`, given `total = Σg`. It does not cancel where `g` is nearly constant."""

    def plain() -> Array:
        return slices.sum(g, d) - total * slices.mean(d)

    def one_sum() -> Array:
        return slices.sum(Lazy(jnp.subtract, g, slices.average(total)), d)

    return platform.fewest_passes(one_sum, plain) if slices.alone else plain()


def inverse_spread(variance: Array, epsilon: Array) -> Array:
    """`1 / √(variance + epsilon)`, or 0 for a constant slice without an epsilon.

    A variance that has overflowed, or a sum below 0, gives NaN, since 0 would pass for a result.
    """
    total = variance + epsilon.astype(variance.dtype)
    return jnp.where((variance == jnp.inf) | (total < 0), jnp.nan, safe_div(1.0, safe_sqrt(total)))
