"""The logistic function and its logarithm, by formulas that are accurate in both tails.

All are written on `e = exp(-|x|)`, which never overflows. Each branches on `x >= 0`, as the
derivative of `abs` does, so higher derivatives are right at 0 too.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._src.numerics import platform


def exp_neg_abs(x: Array) -> Array:
    """`exp(-|x|)`."""
    return platform.exp_nonpositive(-jnp.abs(x))


def exp_neg_abs_times(x: Array, factor: Array) -> tuple[Array, Array]:
    """`exp(-|x|)`, and its product with a factor that grows with `x`, which underflows later."""
    lifted = platform.lifted_exp(-jnp.abs(x))
    return lifted / 256, jnp.where(lifted == 0, 0, lifted * factor) / 256


def sigmoid_numerators(x: Array) -> tuple[Array, Array, Array]:
    """The numerators of `sigmoid(x)` and `1 - sigmoid(x)`, and their denominator."""
    e = exp_neg_abs(x)
    return jnp.where(x >= 0, 1, e), jnp.where(x >= 0, e, 1), 1 + e


def sigmoid_derivative(x: Array) -> Array:
    """`sigmoid(x) * (1 - sigmoid(x))`."""
    e = exp_neg_abs(x)
    return e / (1 + e * (2 + e))


def log1p_exp_neg_abs(x: Array) -> Array:
    """`log(1 + exp(-|x|))`."""
    return platform.log1p(exp_neg_abs(x))


def negative_log_sigmoid(x: Array) -> Array:
    """`-log(sigmoid(x))`, which is `softplus(-x)`."""
    return log1p_exp_neg_abs(x) - jnp.where(x >= 0, 0, x)
