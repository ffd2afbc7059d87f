"""Ranks, axes and masks."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxops._src.core.dtypes import is_key, widen

Axes = tuple[int, ...]


def with_rank(x: Array, ndim: int) -> Array:
    """`x` with leading axes of length 1, so that it broadcasts without rank promotion."""
    return lax.expand_dims(x, range(ndim - x.ndim)) if x.ndim < ndim else x


def along(x: Array, axes: Axes, ndim: int) -> Array:
    """Lays the axes of `x` (or a scalar) along `axes` of an array of rank `ndim`."""
    return lax.expand_dims(x, other_axes(axes, ndim)) if x.ndim else with_rank(x, ndim)


def other_axes(axes: Axes, ndim: int) -> Axes:
    """The axes of an array of rank `ndim` that are not in `axes`."""
    return tuple(i for i in range(ndim) if i not in axes)


def drop_axes(x: Array, axes: Axes, keepdims: bool) -> Array:
    """Gives a statistic that was computed with `keepdims=True` the shape that was asked."""
    return x if keepdims else lax.squeeze(x, axes)


def restore_axes(g: Array, axes: Axes, keepdims: bool) -> Array:
    """The cotangent of a statistic, upcast, and with its reduced axes back at length 1."""
    return widen(g if keepdims else lax.expand_dims(g, axes))


def masked(x: Array, where: Array | None, fill: float = 0.0) -> Array:
    """`x`, with `fill` in what the mask excludes."""
    return x if where is None else jnp.where(with_rank(where, x.ndim), x, fill)


def one_or_nan(valid: Array, template: Array) -> Array:
    """1 where valid, and else NaN, in the dtype of `template`."""
    flag = valid.astype(template.dtype)
    return flag / flag  # a constant NaN would alarm `jax_debug_nans`


def is_static(*sizes: object) -> bool:
    """Whether the sizes are known numbers, not the symbols of `jax.export`."""
    return all(isinstance(size, int) for size in sizes)


def sum_to_shape(x: Array, shape: tuple[int, ...]) -> Array:
    """Sums `x` over the axes along which an array of `shape` was broadcast to it."""
    extra = x.ndim - len(shape)
    stretched = [i for i, n in enumerate(shape, extra) if n != x.shape[i]]
    return x.sum((*range(extra), *stretched)).reshape(shape) if extra or stretched else x


def false_like(x: Array) -> Array:
    """A scalar `False` that transforms take to depend on `x`, and the compiler does not."""
    x = jax.random.key_data(x) if is_key(x) else x
    return lax.slice_in_dim(lax.expand_dims(x, [0]), 0, 0).any()


def padded_to_width(x: Array, width: int) -> Array:
    """`x`, with zeros after its last column until it has at least `width`."""
    if x.shape[-1] == width:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, max_dim(0, width - x.shape[-1]))])
