"""Means and variances that stay accurate when the mean dwarfs the spread."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes, is_static
from jaxops._src.core.dtypes import widen
from jaxops._src.core.sharding import is_split
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.numerics.slices import Lazy, Operand, Slices

_SHRINK = 2.0**-12  # so that the sum of a billion squares of 1e17 is finite
_NOISE = 2.0**-18  # what rounding may leave of a difference of equal sums


class Center(NamedTuple):
    """A mean in two parts. Their sum would round away the digits that the spread needs."""

    pivot: Array
    """The mean, up to rounding. Its subtraction from the data is exact or nearly so."""
    offset: Array
    """What the rounding took off."""


def deviations(x: Array, center: Center | None) -> Array:
    """`x` less its mean, if it has one."""
    return x if center is None else (x - center.pivot) - center.offset


def standardize(x: Array, center: Center | None, inverse: Array) -> Array:
    """The deviations in units of the spread, given its `inverse`."""
    return deviations(x, center) * inverse


def from_pivot(x: Array, center: Center | None) -> Operand:
    """The deviations plus the offset, for a sum that is corrected afterwards."""
    return x if center is None else Lazy(jnp.subtract, x, center.pivot)


def find_center(slices: Slices) -> Center:
    """The mean of each slice. It is exact for a constant slice."""
    sizes = [slices.x.shape[i] for i in slices.axes]
    whole = slices.where is None and slices.alone and not is_split(slices.x)
    if whole and is_static(*sizes) and all(sizes):
        return platform.fewest_passes(partial(_from_a_sample, slices), partial(_twice, slices))
    return _twice(slices)


def _twice(slices: Slices) -> Center:
    """The plain mean, and the mean of what that leaves."""
    pivot = lax.stop_gradient(platform.apart_from_rows(slices.mean(slices.x)))
    offset = slices.mean(Lazy(jnp.subtract, slices.x, pivot))
    # A constant slice lies a whole number of ulp from its pivot, which rounding restores.
    limits = jnp.finfo(offset.dtype)
    rounded = lax.reduce_precision(offset, limits.nexp, limits.nmant * 2 // 3)
    return Center(pivot, offset + lax.stop_gradient(rounded - offset))


def _from_a_sample(slices: Slices) -> Center:
    """One sum, measured from an entry of the slice."""
    entry = lax.stop_gradient(_median_of_three(slices.x, slices.axes))
    offset = slices.mean(Lazy(jnp.subtract, slices.x, entry))
    pivot = lax.stop_gradient(entry + offset)
    return Center(pivot, (entry - pivot) + offset)


def _median_of_three(x: Array, axes: Axes) -> Array:
    """The median of each slice's first, middle and last entries: no pass over the data."""

    def entry(halves: int) -> Array:
        starts = {i: (x.shape[i] - 1) * halves // 2 for i in axes}
        spans = [
            slice(starts[i], starts[i] + 1) if i in axes else slice(None) for i in range(x.ndim)
        ]
        return widen(x[tuple(spans)])

    a, b, c = map(entry, range(3))
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


def _small_square(x: Array) -> Array:
    return jnp.square(x * _SHRINK)


def mean_square(slices: Slices, center: Center | None) -> Array:
    """The mean of the squared deviations: the biased variance, if there is a center."""
    about_pivot = slices.mean(Lazy(_small_square, from_pivot(slices.x, center))) / _SHRINK**2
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
