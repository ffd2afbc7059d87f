"""The gate of GELU, exact and approximate, accurate far into its lower tail.

Both fall like `exp(-z)`, where `z` reaches 70. Rounding `z` would cost as many ulp. So with
`precise`, that rounding is found and undone: `z` is exact for a coarse copy of `x`, and what lies
beyond that copy is small.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.numerics import platform
from jaxops._src.numerics.polynomials import polynomial

#: Beyond this the gate is 0 or 1, in float64 too.
_SATURATED = 40.0

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_LINEAR_HIGH, _CUBIC_HIGH = 51 / 32, 9 / 128  # few enough bits for exact products
_DENSITY = 1 / math.sqrt(2 * math.pi)
# (4 + t)·Φ(-t)·exp(t² / 2) in powers of (4 - t) / (4 + t), from Chebyshev points for t <= 15.
_TAIL = (
    *(0.000125558387, 0.000188996517, -0.00156688169, -0.00352097282, 0.00752540242),
    *(0.0604061855, 0.186523307, 0.387136683, 0.607896594, 0.755285139),
)


def _size(x: Array) -> Array:
    return jnp.where(jnp.abs(x) > _SATURATED, _SATURATED, jnp.abs(x))


def _coarse(x: Array, steps: int) -> Array:
    return lax.round(x * steps, lax.RoundingMethod.TO_NEAREST_EVEN) / steps


def tanh_tail(x: Array, *, precise: bool) -> tuple[Array, Array]:
    """`Φ` and GELU's derivative at `-|x|`, for `Φ(x) = sigmoid(√(8/π)·(x + 0.044715·x³))`."""
    t = _size(x)
    z = t * (_LINEAR + _CUBIC * (t * t))
    lifted = platform.lifted_exp(-z)
    if precise:
        h = _coarse(t, 8)
        exact = h * (_LINEAR_HIGH + _CUBIC_HIGH * (h * h))
        low = h * ((_LINEAR - _LINEAR_HIGH) + (_CUBIC - _CUBIC_HIGH) * (h * h))
        beyond = (t - h) * (_LINEAR + _CUBIC * (t * (t + h) + h * h))
        lifted *= 1 - (((exact - z) + low) + beyond)
    total, steepness = 256 + lifted, t * (256 * _LINEAR + 768 * _CUBIC * (t * t))
    # XLA:CPU would write out a quotient that the two shared.
    return lifted / total, lifted * (total - steepness) / (total * total)


def _tail_ratio(t: Array) -> Array:
    """`Φ(-t)·exp(t² / 2)`."""
    if t.dtype == jnp.float64:
        return jax.scipy.special.erfcx(t * math.sqrt(0.5)) / 2
    r = 1 / (4 + t)
    return polynomial(_TAIL, (4 - t) * r) * r


def normal_tail(x: Array, *, precise: bool) -> tuple[Array, Array]:
    """The same for the standard normal's distribution function."""
    t = _size(x)
    z = t * t / 2
    e = platform.exp_nonpositive(-z)
    if precise:
        h = _coarse(t, 256)
        e *= 1 - ((h * h / 2 - z) + (t - h) * (t + h) / 2)
    ratio = _tail_ratio(t)
    return e * ratio, e * (ratio - t * _DENSITY)
