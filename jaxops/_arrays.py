"""Dtype rules and small array helpers that the backward rules share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axes = tuple[int, ...]
DType = np.dtype[Any]


def is_float(x: Array) -> bool:
    """Whether `x` has a real floating dtype."""
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.floating))


def float_type(*data: Array | None) -> DType:
    """The dtype of an op's result, under any promotion setting.

    It is the widest floating dtype of the data. Python scalars, integers and booleans
    have no say; with nothing else they give JAX's default float.
    """
    floats = [jax.typeof(x) for x in data if x is not None and is_float(x)]
    dtypes = {x.dtype for x in floats if not x.weak_type} or {x.dtype for x in floats}
    if len(dtypes) > 1:
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
    return np.dtype(dtypes.pop() if dtypes else jnp.result_type(float))


def wide_type(*data: Array | None) -> DType:
    """The dtype in which an op computes: that of its result, and float32 at least."""
    dtype = float_type(*data)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(x: Array) -> Array:
    """`x` in the dtype in which an op on it computes."""
    return x.astype(wide_type(x))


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
    """The widened cotangent of a statistic, with its reduced axes back at length 1."""
    return widen(g if keepdims else lax.expand_dims(g, axes))


def masked(x: Array, where: Array | None, fill: float = 0.0) -> Array:
    """`x`, with `fill` in what the mask excludes."""
    return x if where is None else jnp.where(with_rank(where, x.ndim), x, fill)


def times(weight: Array, x: Array) -> Array:
    """`weight * x`, where a zero weight cancels an infinite `x` but not a NaN."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 with derivative 0 where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def root(x: Array) -> Array:
    """The square root, or 0 with derivative 0 where `x <= 0`."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def is_static(*sizes: Any) -> bool:
    """Whether the sizes are known numbers, not the symbols of `jax.export`."""
    return all(isinstance(size, int) for size in sizes)
