"""Checks that a user's backward rule is linear in its cotangent, as forward mode requires."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import one_or_nan
from jaxops._src.core.dtypes import is_float
from jaxops._src.core.marks import Shortcut, marked


def transposes(backward: Callable[[Any], Any], g: Any) -> bool:
    """Whether JAX can transpose the rule. JAX raises errors of several types when it cannot."""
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
    adds: Array | bool
    adds = functools.reduce(operator.or_, (jnp.any(x) for x in at_zero if is_float(x)), False)
    adds = marked(Shortcut(False), adds)  # a row program finds that out from the jaxpr
    return jax.tree.map(lambda x: _tangent_scaled(x, one_or_nan(jnp.logical_not(adds), x)), g)
