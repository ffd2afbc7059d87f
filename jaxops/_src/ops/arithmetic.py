"""Square roots, and the larger or smaller of two arrays."""

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics import guarded
from jaxops._src.ops.elementwise import elementwise, entry_by_entry, nan_where_undefined


def _sqrt_derivative(x: Array) -> Array:
    return 0.5 / jnp.abs(jnp.sqrt(x))  # abs: the root of -0.0 is -0.0


_sqrt = elementwise(jnp.sqrt, _sqrt_derivative)


@public
def sqrt(x: ArrayLike) -> Array:
    """The square root, `√x`, with the backward rule `g / 2y`.

    The derivative at 0 is infinite, and a negative `x` gives NaN. A zero cotangent gives a zero
    gradient all the same, so guarding the result with `jnp.where` works.

    See also:
        `safe_sqrt`, `power`, `l2_norm`

    Examples:
        >>> guarded = lambda x: jnp.where(x > 0, jaxops.sqrt(x), 0).sum()
        >>> print(jax.grad(guarded)(jnp.array([-1.0, 0.0, 4.0])))
        [0.   0.   0.25]
    """
    return _sqrt(check.real("sqrt", "x", x))


def _safe_sqrt_backward(g: Array, x: Array) -> tuple[Array]:
    return (jnp.where(x <= 0, 0, chain(g, 0.5 / jnp.sqrt(jnp.where(x <= 0, 1, x)))),)


_safe_sqrt = entry_by_entry(guarded.safe_sqrt, _safe_sqrt_backward)


@public
def safe_sqrt(x: ArrayLike) -> Array:
    """The square root, with value 0 and gradient 0 wherever `x <= 0`.

    See also:
        `sqrt`, `l2_norm`, `std`

    Examples:
        >>> print(*jax.value_and_grad(jaxops.safe_sqrt)(-1e-9))
        0.0 0.0
    """
    return _safe_sqrt(check.real("safe_sqrt", "x", x))


def _maximum_backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    g = nan_where_undefined(g, jnp.maximum(a, b))
    return jnp.where(a <= b, 0, g), jnp.where(a > b, 0, g)


_maximum = entry_by_entry(jnp.maximum, _maximum_backward, data=2)


@public
def maximum(a: ArrayLike, b: ArrayLike) -> Array:
    """The larger of `a` and `b`, which broadcast against each other.

    The cotangent goes to `a` where `a > b`, and to `b` elsewhere: a tie gives all of it to
    `b`, where `jnp.maximum` splits it.

    See also:
        `minimum`

    Examples:
        >>> print(*jax.grad(jaxops.maximum, argnums=(0, 1))(1.0, 1.0))
        0.0 1.0
    """
    return _maximum(*check.pair("maximum", a, b)[:2])


def _minimum_backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    g = nan_where_undefined(g, jnp.minimum(a, b))
    return jnp.where(a >= b, 0, g), jnp.where(a < b, 0, g)


_minimum = entry_by_entry(jnp.minimum, _minimum_backward, data=2)


@public
def minimum(a: ArrayLike, b: ArrayLike) -> Array:
    """The smaller of `a` and `b`, which broadcast against each other.

    The cotangent goes to `a` where `a < b`, and to `b` elsewhere, ties included.

    See also:
        `maximum`

    Examples:
        >>> print(jaxops.minimum([1, 5], 3))
        [1. 3.]
    """
    return _minimum(*check.pair("minimum", a, b)[:2])
