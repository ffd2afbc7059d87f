"""Means and variances that stay accurate when the mean dwarfs the spread."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes, is_static
from jaxops._src.core.dtypes import widen
from jaxops._src.core.sharding import is_split
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.numerics.slices import Lazy, Slices

_SHRINK = 2.0**-12  # so that the sum of a billion squares of 1e17 is finite


class Center(NamedTuple):
    """A mean in two parts. Their sum would round away the digits that the spread needs."""

    pivot: Array
    """The mean, rounded. Its subtraction from the data is exact or nearly so."""
    offset: Array
    """What the rounding took off."""


def deviations(x: Array, center: Center | None) -> Array:
    """`x` less its mean, if it has one."""
    return x if center is None else (x - center.pivot) - center.offset


def standardize(x: Array, center: Center | None, inverse: Array) -> Array:
    """The deviations in units of the spread, given its `inverse`."""
    return deviations(x, center) * inverse


def find_center(slices: Slices) -> Center:
    """The mean of each slice. It is exact for a constant slice."""
    x, sizes = slices.x, [slices.x.shape[i] for i in slices.axes]
    whole = slices.where is None and slices.axis_name is None and not is_split(x)
    if whole and is_static(*sizes) and all(sizes):
        pivot = _median_of_three(x, slices.axes)
    else:
        # The maximum may be an outlier, so it only leads to the pivot.
        top = jnp.where(slices.count == 0, 0, slices.max())
        pivot = top + slices.mean(Lazy(jnp.subtract, x, top))
    pivot = lax.stop_gradient(pivot)
    offset = slices.mean(Lazy(jnp.subtract, x, pivot))
    rounded = lax.stop_gradient(pivot + offset)
    return Center(rounded, (pivot - rounded) + offset)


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
    x = slices.x if center is None else Lazy(jnp.subtract, slices.x, center.pivot)
    about_pivot = slices.mean(Lazy(_small_square, x)) / _SHRINK**2
    if center is None:
        return about_pivot
    variance = about_pivot - jnp.square(center.offset)
    return jnp.where(variance < 0, 0, variance)


def inverse_spread(variance: Array, epsilon: Array) -> Array:
    """`1 / √(variance + epsilon)`, or 0 for a constant slice without an epsilon.

    A variance that has overflowed gives NaN, since 0 would pass for a result.
    """
    inverse = safe_div(1.0, safe_sqrt(variance + epsilon.astype(variance.dtype)))
    return jnp.where(variance == jnp.inf, jnp.nan, inverse)
