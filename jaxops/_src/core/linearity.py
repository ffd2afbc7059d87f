"""For users' rules, which may not be linear in their cotangent. Forward mode needs them to be."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import one_or_nan
from jaxops._src.core.dtypes import is_float


def transposes(backward: Callable[[Any], Any], g: Any) -> bool:
    """Whether JAX can transpose the rule. It has no one error for what it cannot."""
    results = jax.eval_shape(backward, g)
    try:
        jax.eval_shape(jax.linear_transpose(backward, g), results)
    except (AssertionError, NotImplementedError, TypeError, ValueError):
        return False
    return True


@jax.custom_jvp
def _tangent_scaled(x: Array, factor: Array) -> Array:
    return x


_tangent_scaled.defjvps(lambda dx, _, x, factor: dx * factor, None)


def without_derivative_if_it_adds(backward: Callable[[Any], Any], g: Any) -> Any:
    """`g`, whose derivative is NaN if the rule adds something, which a transpose would drop."""
    at_zero = jax.tree.leaves(jax.lax.stop_gradient(backward(jax.tree.map(jnp.zeros_like, g))))
    adds = functools.reduce(operator.or_, (jnp.any(x) for x in at_zero if is_float(x)), False)
    return jax.tree.map(lambda x: _tangent_scaled(x, one_or_nan(jnp.logical_not(adds), x)), g)
