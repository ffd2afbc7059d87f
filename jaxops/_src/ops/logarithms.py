"""Logarithms and powers, whose derivatives are infinite at the edge of their domain."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.polynomials import polynomial
from jaxops._src.ops.elementwise import elementwise, entry_by_entry


def _in_domain(x: Array) -> Array:
    """`x` as the divisor in the derivative of its logarithm: NaN below 0, and 0 for -0.0."""
    return jnp.where(x < 0, jnp.nan, jnp.abs(x))


def _log_derivative(x: Array) -> Array:
    return 1 / _in_domain(x)


_log = elementwise(jnp.log, _log_derivative)


@public
def log(x: ArrayLike) -> Array:
    """The natural logarithm, with the backward rule `g / x`.

    At 0 the value is -inf and the derivative inf; below 0 both are NaN. A zero cotangent gives a
    zero gradient all the same, so guarding the result with `jnp.where` works.

    See also:
        `xlogy`, `log_sigmoid`, `log_softmax`

    Examples:
        >>> guarded = lambda x: jnp.where(x > 0, jaxops.log(x), 0).sum()
        >>> print(jax.grad(guarded)(jnp.array([-1.0, 0.0, 4.0])))
        [0.   0.   0.25]
    """
    return _log(check.real("log", "x", x))


def _zero_cancels(a: Array, b: Array) -> Array:
    """The product, in which a zero on either side cancels an inf."""
    return safe_mul(jnp.where((b == 0) & jnp.isinf(a), 0, a), b)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _term(c: Array, x: Array, y: Array, n: int, k: int) -> Array:
    """`c·x**(y - n)·log(x)**k`, with its limits. Every derivative of a power is a sum of these."""
    # Below 1/2, `y - 1` would round, and the logarithm of `x` would multiply that error.
    divide = (n == 1) & (y < 0.5) & (x != 0) & ~jnp.isinf(x)
    found = _zero_cancels(c, x ** jnp.where(divide, y, y - n)) / jnp.where(divide, x, 1)
    return _zero_cancels(found, jnp.log(x) ** k) if k else found


@partial(_term.defjvp, symbolic_zeros=True)
def _(n: int, k: int, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    c, x, y = primals

    def term(c: Array, n: int, k: int) -> Array:
        return keep_rules_in_jvp(lambda: _term(c, x, y, n, k))

    def by_x() -> Array:
        of_power = term(_zero_cancels(c, y - n), n + 1, k)
        return of_power + term(c * k, n + 1, k - 1) if k else of_power

    derivatives = lambda: term(jnp.ones_like(c), n, k), by_x, lambda: term(c, n, k + 1)
    parts = (t * f() for t, f in zip(tangents, derivatives, strict=True) if isinstance(t, Array))
    value = term(c, n, k)
    return value, sum(parts, jnp.zeros_like(value))


def _power_backward(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    by_y = _term(jnp.where(x == 0, 0, jnp.ones_like(x)), x, y, 0, 1)
    return chain(g, _term(y, x, y, 1, 0)), chain(g, by_y)


_power = entry_by_entry(jnp.power, _power_backward, data=2)


@public
def power(x: ArrayLike, y: ArrayLike) -> Array:
    """`x**y`, with the derivatives `y·x**(y - 1)` by `x`, and `log(x)·x**y` by `y`.

    At `x = 0` the derivative by `y` is 0, and that by `x` is infinite for `0 < y < 1`. A negative
    `x` needs a whole `y`, and its derivative by `y` is NaN. A zero cotangent gives a zero gradient
    in all these cases. Derivatives of every order take their limits, so `x**1` has curvature 0 at
    0.

    Args:
        x: The base.
        y: The exponent; the two broadcast against each other.

    See also:
        `sqrt`, `log`

    Examples:
        >>> guarded = lambda x: jnp.where(x > 0, jaxops.power(x, 0.5), 0).sum()
        >>> print(jax.grad(guarded)(jnp.array([-1.0, 0.0, 4.0])))
        [0.   0.   0.25]
    """
    return _power(*check.pair("power", x, y, ("x", "y"))[:2])


def _xlogy_value(x: Array, y: Array) -> Array:
    return x * jnp.log(jnp.where((x == 0) & ((y <= 0) | (y == jnp.inf)), 1, y))


def _xlogy_backward(g: Array, x: Array, y: Array) -> tuple[Array, Array]:
    return chain(g, jnp.log(y)), chain(g, x / _in_domain(jnp.where((x == 0) & (y <= 0), 1, y)))


_xlogy = entry_by_entry(_xlogy_value, _xlogy_backward, data=2)


@public
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """`x·log(y)`, or 0 where `x` is 0, with the derivatives `log(y)` by `x` and `x / y` by `y`.

    Where `x` is 0, the derivative by `y` is 0, and that by `x` stays `log(y)`.

    Args:
        x: The factor.
        y: The argument of the logarithm; the two broadcast against each other.

    See also:
        `log`, `softmax_entropy`

    Examples:
        >>> print(jax.grad(jaxops.xlogy, 1)(0.0, 0.0), f"{jax.grad(jaxops.xlogy)(0.0, 4.0):.4f}")
        0.0 1.3863
    """
    return _xlogy(*check.pair("xlogy", x, y, ("x", "y"))[:2])


def _log_cosh_value(x: Array) -> Array:
    size = jnp.abs(x)
    near = size < 1.25  # where cosh(x) - 1 < 1, and comes from its series
    square = jnp.square(jnp.where(near, x, 0))
    coefficients = [1 / math.factorial(n) for n in range(3 * x.dtype.itemsize, 0, -2)]
    series = polynomial(coefficients, square) * square
    small = jnp.where(near, series, platform.exp_nonpositive(-2 * size))
    return platform.log1p(small) + jnp.where(near, 0, size - math.log(2))


_log_cosh = elementwise(_log_cosh_value, jnp.tanh)


@public
def log_cosh(x: ArrayLike) -> Array:
    """`log(cosh(x))`, with the backward rule `g·tanh(x)`.

    It neither cancels near 0, where it is `x² / 2`, nor overflows far from it.

    See also:
        `tanh`

    Examples:
        >>> print(f"{jaxops.log_cosh(-3e-5):.3g} {jaxops.log_cosh(1000):.2f}")
        4.5e-10 999.31
    """
    return _log_cosh(check.real("log_cosh", "x", x))


def _exp_of_gap(a: Array, b: Array) -> tuple[Array, Array]:
    """`exp(b - a)` and its complement to 1, each with all its digits. For `b = -inf`, 0 and 1."""
    a = jnp.where((b == -jnp.inf) & ~jnp.isnan(a), 0, a)
    gap = b - a
    x, y, rounded = (lax.stop_gradient(jnp.where(gap > -jnp.inf, v, 0)) for v in (b, -a, gap))
    lost = jnp.where(jnp.abs(x) > jnp.abs(y), y - (rounded - x), x - (rounded - y))
    return jnp.exp(gap) * (1 + jnp.clip(lost, -1, 1)), _in_domain(-jnp.expm1(gap))


def _log_diff_exp_value(a: Array, b: Array) -> Array:
    share, rest = _exp_of_gap(a, b)
    is_far = share < 0.5
    return a + jnp.where(is_far, jnp.log1p(-jnp.where(is_far, share, 0)), jnp.log(rest))


def _log_diff_exp_backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    share, rest = _exp_of_gap(a, b)
    g = jnp.where((a == -jnp.inf) & (b == -jnp.inf), 0, g)
    return chain(g, 1 / rest), chain(g, -share / rest)


_log_diff_exp = entry_by_entry(_log_diff_exp_value, _log_diff_exp_backward, data=2)


@public
def log_diff_exp(a: ArrayLike, b: ArrayLike) -> Array:
    """`log(exp(a) - exp(b))` for `a >= b`, accurate for close and for distant arguments.

    The derivatives are `1 / (1 - exp(b - a))` by `a`, and `1 / (1 - exp(a - b))` by `b`. For
    `b = -inf` it is `a`. Equal arguments give -inf with infinite derivatives, or with gradient 0 if
    both are -inf. `a < b` gives NaN.

    Args:
        a: The logarithm of the larger number.
        b: That of the smaller one; the two broadcast against each other.

    See also:
        `logsumexp`, `log`

    Examples:
        The log probability that a standard normal number lies between 7 and 8:

        >>> from jax.scipy.special import log_ndtr
        >>> print(f"{jaxops.log_diff_exp(log_ndtr(-7.0), log_ndtr(-8.0)):.3f}")
        -27.385
    """
    return _log_diff_exp(*check.pair("log_diff_exp", a, b)[:2])
