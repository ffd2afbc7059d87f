"""The logistic function and its logarithm, in forms that are accurate in both tails.

All are written on `e = exp(-|x|)`, which never overflows. Each branches on `x >= 0`, as the
derivative of `abs` does, so higher derivatives are right at 0 too.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._decay import decay


def tail(x: Array) -> Array:
    """`exp(-|x|)`."""
    return decay(-jnp.abs(x))


def tail_times(x: Array, factor: Array) -> tuple[Array, Array]:
    """`tail(x)`, and its product with a factor that grows with `x`, which underflows later."""
    lifted = decay(-jnp.abs(x), 8)
    return lifted / 2**8, jnp.where(lifted == 0, 0, lifted * factor) / 2**8


def odds(x: Array) -> tuple[Array, Array]:
    """`sigmoid(x)` and `1 - sigmoid(x)`, each times `1 + tail(x)`."""
    e = tail(x)
    return jnp.where(x >= 0, 1, e), jnp.where(x >= 0, e, 1)


def sigmoid_slope(x: Array) -> Array:
    """`sigmoid(x) * (1 - sigmoid(x))`."""
    e = tail(x)
    return e / (1 + e * (2 + e))


def log1p_tail(x: Array) -> Array:
    """`log(1 + tail(x))`."""
    e = tail(x)
    if e.dtype != jnp.float32:
        return jnp.log1p(e)
    # The series of 2·atanh(s) reaches float32 precision for s <= 1/3 in eight terms, at
    # half the cost of a general log1p.
    s = e / (2 + e)
    series = jnp.full_like(s, 1 / 15)
    for n in (13, 11, 9, 7, 5, 3):
        series = series * (s * s) + 1 / n
    return 2 * (s + s * (s * s * series))


def negative_log_sigmoid(x: Array) -> Array:
    """`-log(sigmoid(x))`, which is `softplus(-x)`."""
    return log1p_tail(x) - jnp.where(x >= 0, 0, x)
