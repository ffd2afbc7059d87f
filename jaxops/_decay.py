"""`exp(x)` and `exp(x) - 1` for `x <= 0`, which is all that the activations need.

In float32 they are spelled out in plain arithmetic. With no overflow to handle, that is cheaper
than XLA's `exp`, and `expm1` comes at the same price. And XLA:CPU repeats plain arithmetic in
each pass, where it would write an `exp` that a value shares with its gradient to memory.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_LOG2_HIGH = 355 / 512  # few enough bits that its multiples are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# (exp(r) - 1 - r) / r², interpolated at the Chebyshev points of |r| <= log(2) / 2.
_SERIES = (0.00139262508, 0.00836323288, 0.0416665542, 0.166665767, 0.5)


def _split(x: Array, lift: int = 0) -> tuple[Array, Array]:
    """`2**lift * exp(x)` as `power * (1 + rest)`. The power of two is 0 where it underflows."""
    lowest = -(127 + lift) * math.log(2)
    x = lax.select(x < lowest, jnp.full_like(x, lowest), x)
    n = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = (x - n * _LOG2_HIGH) - n * _LOG2_LOW
    series = r * _SERIES[0] + _SERIES[1]
    for coefficient in _SERIES[2:]:
        series = series * r + coefficient
    # Adding 2²³ leaves the biased exponent in the low bits of the float.
    bits = lax.bitcast_convert_type(n + (2.0**23 + 127 + lift), jnp.int32)
    return lax.bitcast_convert_type(bits << 23, jnp.float32), r + r * r * series


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def decay(x: Array, lift: int = 0) -> Array:
    """`exp(x)` for `x <= 0`, times `2**lift`, which puts off underflow."""
    if x.dtype != jnp.float32:
        return jnp.exp(x) * 2.0**lift
    power, rest = _split(x, lift)
    return power * rest + power


@decay.defjvp
def _(lift: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = decay(primals[0], lift)
    return y, y * tangents[0]


@jax.custom_jvp
def decay_minus_one(x: Array) -> Array:
    """`exp(x) - 1` for `x <= 0`."""
    if x.dtype != jnp.float32:
        return jnp.expm1(x)
    power, rest = _split(x)
    return power * rest + (power - 1)


@decay_minus_one.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return decay_minus_one(primals[0]), decay(primals[0]) * tangents[0]
