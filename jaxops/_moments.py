"""Means and variances that stay accurate when the mean dwarfs the spread."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._arrays import Axes, is_static, masked, ratio, root, wide_type, widen
from jaxops._fusion import reread
from jaxops._sharding import AxisName, is_split, max_across, sum_across


class Center(NamedTuple):
    """A mean in two parts. Their sum would round away the digits that the spread needs."""

    pivot: Array
    """The mean, rounded. Its subtraction from the data is exact or nearly so."""
    offset: Array
    """What the rounding took off."""


def count(x: Array, where: Array | None, axes: Axes, axis_name: AxisName = None) -> Array:
    """The number of selected entries in each slice, as a float that broadcasts to them."""
    dtype = wide_type(x)
    if where is None:
        size = math.prod(jnp.asarray(x.shape[i]).astype(dtype) for i in axes)
        return sum_across(jnp.full((1,) * x.ndim, size, dtype), axis_name)
    selected = masked(jnp.ones_like(x, dtype), where)
    return sum_across(selected.sum(axes, keepdims=True), axis_name)


def deviations(x: Array, where: Array | None, center: Center | None) -> Array:
    """The widened `x` less its mean, if it has one, and 0 where it is masked."""
    x = masked(widen(x), where)
    return x if center is None else masked((x - center.pivot) - center.offset, where)


def from_pivot(x: Array, where: Array | None, center: Center | None) -> Array:
    """`deviations` plus the offset, for a sum: each step fused into one costs, so correct after."""
    x, center = reread((x, center))
    return masked(widen(x) if center is None else widen(x) - center.pivot, where)


def find_center(
    x: Array, where: Array | None, axes: Axes, n: Array, axis_name: AxisName = None
) -> Center:
    """The mean of each slice. It is exact for a constant slice."""

    def mean_from(pivot: Array) -> Array:
        data, pivot = reread((x, pivot))
        total = masked(widen(data) - pivot, where).sum(axes, keepdims=True)
        return sum_across(total, axis_name) * ratio(1.0, n)

    sizes = [x.shape[i] for i in axes]
    if where is None and axis_name is None and is_static(*sizes) and all(sizes) and not is_split(x):
        pivot = _median_of_three(x, axes)
    else:
        # The maximum may be an outlier, so it only leads to the pivot.
        top = masked(widen(x), where, -jnp.inf).max(axes, keepdims=True, initial=-jnp.inf)
        top = jnp.where(n == 0, 0, max_across(top, axis_name))
        pivot = top + mean_from(top)
    pivot = lax.stop_gradient(pivot)
    offset = mean_from(pivot)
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


def mean_square(
    x: Array,
    where: Array | None,
    center: Center | None,
    axes: Axes,
    n: Array,
    axis_name: AxisName = None,
) -> Array:
    """The mean of the squared deviations: the biased variance, if there is a center."""
    shrink = 2.0**-12  # so that the sum of a billion squares of 1e17 is finite
    total = jnp.square(from_pivot(x, where, center) * shrink).sum(axes, keepdims=True)
    about_pivot = sum_across(total, axis_name) * ratio(shrink**-2, n)
    if center is None:
        return about_pivot
    variance = about_pivot - jnp.square(center.offset)
    return jnp.where(variance < 0, 0, variance)


def inverse_spread(variance: Array, epsilon: Array) -> Array:
    """`1 / √(variance + epsilon)`, or 0 for a constant slice without an epsilon."""
    return ratio(1.0, root(variance + epsilon.astype(variance.dtype)))
