"""Polynomials."""

from collections.abc import Sequence

from jax import Array


def polynomial(coefficients: Sequence[float | Array], x: Array) -> Array:
    """By Horner's rule, with the highest power first. `jnp.polyval` would compile to a loop."""
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value
