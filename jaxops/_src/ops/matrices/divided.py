"""Divided differences of a function over all pairs of a row `x`, however close they are.

The first is the mean derivative between two points, which Gauss' rule finds where the quotient
would cancel. Nothing is known of the scale on which the function changes, so the forms check each
other.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.ops.scalar_functions import Unary, each

#: Gauss' rule on [0, 1], as pairs of a node and its weight.
_RULE = ((np.transpose(np.polynomial.legendre.leggauss(5)) + np.array([1, 0])) / 2).tolist()


def _at_nodes(fun: Unary, x: Array) -> list[Array]:
    """On the way from `xᵢ`, in row `i`, to `xⱼ`."""
    return [each(fun, x.mT + (x - x.mT) * t) for t, _ in _RULE]


def _mean(values: Sequence[Array]) -> Array:
    return reduce(jnp.add, (w * y for (_, w), y in zip(_RULE, values, strict=True)))


def _quotient(rise: Array, x: Array) -> Array:
    return rise / jnp.where(x == x.mT, 1, x - x.mT)


def _is_resolved(fun: Unary, x: Array) -> Array:
    """Where Gauss' rule is at least as good as the quotient."""
    (y, derivative), gap = each(jax.value_and_grad(fun), x), x.mT - x
    derivatives = _at_nodes(jax.grad(fun), x)
    gauss = _mean(derivatives)
    simpson = (
        derivative + 4 * derivatives[2] + derivative.mT
    ) / 6  # it has the ends, so a kink shows in it

    def is_coarse(rise: Array) -> Array:
        """Whether `fun` misses such a rise outside the pair, by more than its bend explains."""
        step = -jnp.sign(gap) * rise / jnp.abs(derivative)
        # The derivative is taken halfway, since XLA would store what it shared with the value.
        bend = 2 * jnp.abs((each(jax.grad(fun), x + step / 2) - derivative) * step)
        missed = jnp.abs(each(fun, x + step) - y - derivative * step)
        return (bend < rise / 2) & (missed > rise / 32 + bend)

    eps, misfit = 4 * jnp.finfo(x.dtype).eps, jnp.abs(gauss * gap - (y.mT - y))
    within_rounding = misfit <= eps * (jnp.abs(y) + jnp.abs(y.mT))
    # Where both rules agree and the values do not, `fun` has a step between the two, or it rounds
    # more than its result shows, as `exp(x) - 1` does. Rounding goes on outside the pair.
    settled = jnp.abs(gauss - simpson) <= 64 * eps * jnp.abs(gauss)
    small = 32 * eps * (jnp.abs(y) + jnp.abs(derivative * x))
    rounds = (misfit <= small) | (is_coarse(small) & is_coarse(misfit / 8))
    close = within_rounding | (settled & (rounds | rounds.mT))
    return (gap == 0) | (jnp.isfinite(misfit) & close)


def first_where(resolved: Array, fun: Unary, x: Array) -> Array:
    """`(fun(xⱼ) - fun(xᵢ)) / (xⱼ - xᵢ)`, by Gauss' rule where `resolved`."""
    y = each(fun, x)
    return jnp.where(resolved, _mean(_at_nodes(jax.grad(fun), x)), _quotient(y - y.mT, x))


def first(funs: Sequence[Unary], x: Array) -> tuple[Array, Array]:
    """That of the first function, by Gauss' rule where it suits them all; and where that is."""
    resolved = reduce(jnp.logical_and, (_is_resolved(fun, x) for fun in funs))
    return first_where(resolved, funs[0], x), resolved


def second(fun: Unary, x: Array, first: Array, resolved: Array) -> Array:
    """The derivative of the first divided difference by `xᵢ`."""
    curvatures = _at_nodes(jax.grad(jax.grad(fun)), x)
    gauss = _mean([(1 - t) * y for (t, _), y in zip(_RULE, curvatures, strict=True)])
    return jnp.where(resolved, gauss, _quotient(first - each(jax.grad(fun), x).mT, x))


def close_pairs(x: Array, first: Array, second: Array) -> Array:
    """The pairs of a sorted row for which a mean of `second` errs less than a quotient of `first`.

    The mean errs by the square of the relative change between their rows of `second`. That is at
    most the sum of the changes between neighbours.
    """

    def largest(rows: Array) -> Array:
        return jnp.abs(rows).max(-1, keepdims=True, initial=0)

    def of_pairs(column: Array) -> Array:
        return jnp.maximum(column, column.mT)

    before = jnp.concatenate([second[..., :1, :], second[..., :-1, :]], -2)
    size, tiny = largest(second), jnp.finfo(x.dtype).tiny
    steps = largest(second - before) / (size + largest(before) + tiny)
    travelled = jnp.cumsum(jnp.where(jnp.isfinite(steps), steps, 1), -2)
    change = jnp.minimum(jnp.abs(travelled - travelled.mT), 1)
    rounding = 4 * jnp.finfo(x.dtype).eps * of_pairs(largest(first))
    is_close = (x == x.mT) | (jnp.abs(x - x.mT) * of_pairs(size) * change**2 <= rounding)
    return is_close & ~jnp.eye(x.shape[-1], dtype=bool).reshape(
        (1,) * (x.ndim - 2) + x.shape[-1:] * 2
    )
