"""Arithmetic that stays finite at zero and infinity, in its derivatives too."""

import jax.numpy as jnp
from jax import Array


def safe_mul(weight: Array, x: Array) -> Array:
    """`weight * x`, where a zero weight cancels an infinite `x` but not a NaN."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def safe_div(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 with derivative 0 where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def safe_sqrt(x: Array) -> Array:
    """The square root, or 0 with derivative 0 where `x <= 0`."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def finite(x: Array) -> Array:
    """`x` with ±inf read as the largest number of that sign."""
    largest = jnp.finfo(x.dtype).max
    return jnp.minimum(jnp.maximum(x, -largest), largest)
