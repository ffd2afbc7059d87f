"""The shifted exponentials behind every softmax, with limits at ±inf."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._arrays import Axes, masked, ratio, widen, with_rank


def peak(x: Array, axes: Axes) -> Array:
    """The maximum of each row, as a constant; -inf for an empty row."""
    return lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)


def below(x: Array, top: Array) -> Array:
    """`x - top` for `x <= top`, where inf - inf is 0 and -inf stays -inf."""
    return jnp.where(x == jnp.inf, 0, x - jnp.where(top == -jnp.inf, 0, top))


def log_total(total: Array) -> Array:
    """The log of a sum of shifted exponentials, or 0 for an empty sum."""
    return jnp.log(jnp.where(total == 0, 1, total))


class Normalizer(NamedTuple):
    """What turns each row of logits into a distribution."""

    top: Array
    """The largest logit."""
    total: Array
    """The sum of `exp(x - top)`: at least 1, or 0 for a row of -inf."""

    @property
    def logsumexp(self) -> Array:
        """The log of the sum of `exp(x)`."""
        return self.top + log_total(self.total)

    def probs(self, x: Array) -> Array:
        """The softmax of the logits that were summed."""
        return jnp.exp(below(x, self.top)) * ratio(1.0, self.total)

    def log_probs(self, x: Array) -> Array:
        """Their log softmax."""
        return below(x, self.top) - log_total(self.total)


def normalizer(x: Array, top: Array, axes: Axes) -> Normalizer:
    """Sums the exponentials of each row, given its `peak`."""
    return Normalizer(top, jnp.exp(below(x, top)).sum(axes, keepdims=True))


def example_logits(x: Array, where: Array | None, axis: int) -> Array:
    """Widened logits, with zeros for the examples that the mask excludes."""
    if where is not None:
        where = lax.expand_dims(with_rank(where, x.ndim - 1), [axis])
    return masked(widen(x), where)
