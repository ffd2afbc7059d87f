"""`sinc`, with derivatives of every order that keep their digits near 0."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.numerics.guarded import finite
from jaxops._src.numerics.polynomials import polynomial
from jaxops._src.ops.elementwise import elementwise


def _series(x: Array, order: int) -> Array:
    """That derivative of `Σ (-1)ᵏ·(πx)²ᵏ / (2k + 1)!`, for `|x| <= 1/2`."""
    powers = range(order % 2, 2 * x.dtype.itemsize + 7, 2)
    coefficients = [
        (-1) ** ((n + order) // 2) * math.pi ** (n + order) / (math.factorial(n) * (n + order + 1))
        for n in reversed(powers)
    ]
    even = polynomial(coefficients, x * x)
    return even * x if order % 2 else even


def _quotient(x: Array, order: int) -> Array:
    """The same from `x·sinc(x) = sin(πx) / π`, differentiated again and again."""
    whole = jnp.round(finite(x))
    rest = finite(x) - whole  # exact, where `πx` would round
    sign = 1 - 2 * jnp.abs(whole - 2 * jnp.round(whole / 2))
    sin, cos = (sign * t * _series(t, 0) for t in (rest, 0.5 - jnp.abs(rest)))  # each over π
    top = sin  # of `πⁿ·top / x`. XLA:CPU would write out a quotient that two orders share
    for n in range(1, order + 1):
        top = ((sin, cos, -sin, -cos)[n % 4] * finite(x) - n / math.pi * top) / finite(x)
    return math.pi**order * top / x


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _derivative(x: Array, order: int) -> Array:
    near = jnp.abs(x) < 0.5
    return jnp.where(
        near, _series(jnp.where(near, x, 0), order), _quotient(jnp.where(near, 1, x), order)
    )


@_derivative.defjvp
def _(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, derivative = keep_rules_in_jvp(
        lambda: [_derivative(*primals, n) for n in (order, order + 1)]
    )
    return y, tangents[0] * derivative


_sinc = elementwise(lambda x: _derivative(x, 0), lambda x: _derivative(x, 1))


@public
def sinc(x: ArrayLike) -> Array:
    """`sin(πx) / (πx)`, as in NumPy, with the backward rule `g·(cos(πx) - sinc(x)) / x`.

    Near 0, where that difference cancels, the value and all derivatives come from a series. For
    `sin(t) / t`, pass `t / π`.

    See also:
        `radial`

    Examples:
        >>> print(f"{jax.grad(jaxops.sinc)(1e-5):.4g} {jax.hessian(jaxops.sinc)(1e-5):.4g}")
        -3.29e-05 -3.29
    """
    return _sinc(check.real("sinc", "x", x))
