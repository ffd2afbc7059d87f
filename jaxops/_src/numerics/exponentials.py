"""The shifted exponentials behind every softmax, with limits at ±inf."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes, masked, with_rank
from jaxops._src.core.dtypes import float_type
from jaxops._src.numerics.guarded import finite, safe_div
from jaxops._src.numerics.slices import Slices

#: Stands in for an infinite gap between logits: `exp(-1000)` is 0 too.
RULED_OUT = 1000.0


def clamped_gap(x: Array, row_max: Array) -> Array:
    """`x - row_max`, with inf read as the largest number. That is enough for an exponential."""
    top = finite(row_max)
    ceiling = lax.select(row_max == jnp.inf, top, lax.full_like(top, jnp.inf))
    return jnp.minimum(x.astype(top.dtype), ceiling) - top


def shifted(x: Array, row_max: Array) -> Array:
    """`x - row_max` for `x <= row_max`, where inf - inf is 0 and -inf stays -inf."""
    overflow = jnp.where(row_max == jnp.inf, jnp.finfo(row_max.dtype).max, 1)
    return clamped_gap(x, row_max) * overflow


def shifted_exp(x: Array, row_max: Array) -> Array:
    """`exp(shifted(x, row_max))`."""
    return jnp.exp(clamped_gap(x, row_max))


class LogitStats(NamedTuple):
    """What turns each row of logits into a distribution.

    The sum of `e = exp(x - row_max)` is stored in two parts. In a confident row it is 1 plus very
    little, and that little is all of the likeliest class's `log(p)` and `1 - p`.
    """

    row_max: Array
    """The largest logit, as a constant."""
    lead: Array
    """The sum of `e` over the leaders: the label if there is one, or else the largest logits."""
    rest: Array
    """The sum of `e` over the others."""

    @property
    def empty(self) -> Array:
        """Whether the row has no logit above -inf."""
        return self.lead + self.rest == 0

    @property
    def inverse(self) -> Array:
        """One over the sum of `e`, or 0 for an empty row."""
        return safe_div(1.0, self.lead + self.rest)

    @property
    def log_total(self) -> Array:
        """The log of the sum of `e`, or 0 for an empty row."""
        return jnp.log1p(jnp.where(self.empty, 0, (self.lead - 1) + self.rest))

    @property
    def logsumexp(self) -> Array:
        """The log of the sum of `exp(x)`."""
        return self.row_max + self.log_total

    def probs(self, x: Array) -> Array:
        """The softmax, for some of the logits."""
        return shifted_exp(x, self.row_max) * self.inverse

    def log_probs(self, x: Array) -> Array:
        """Their log softmax."""
        return shifted(x, self.row_max) - self.log_total

    def excess(self, x: Array, target: Array, mass: Array) -> Array:
        """`p·mass - target`, in an order that does not cancel where `p` is nearly 1."""
        share = self.rest * self.inverse
        return (
            shifted_exp(x, self.row_max) * mass - target * self.lead
        ) * self.inverse - target * share

    def rebase(self, row_max: Array) -> "LogitStats":
        """The same sums, measured from a larger maximum. They can then be added to others."""
        e = shifted_exp(self.row_max, row_max)
        return LogitStats(row_max, self.lead * e, self.rest * e)


def logit_stats(x: Array, axes: Axes) -> LogitStats:
    """Sums up each row of logits."""
    row_max = Slices(x, axes).max()
    e = shifted_exp(x, row_max)
    maxima = jnp.floor(e)
    total, rest = (part.sum(axes, keepdims=True) for part in (e, e - maxima))
    return LogitStats(row_max, jnp.round(total - rest), rest)


def _gap(x: Array, row_max: Array) -> Array:
    return jnp.maximum(clamped_gap(x, row_max), -RULED_OUT)


def gap_sum(x: Array, row_max: Array, axis: int) -> Array:
    """The sum of `e·(x - row_max)`, which is all that the entropy needs beside `LogitStats`."""
    return (shifted_exp(x, row_max) * _gap(x, row_max)).sum(axis, keepdims=True)


def rebase_gap_sum(gaps: Array, stats: LogitStats, row_max: Array) -> Array:
    """A `gap_sum`, measured from a larger maximum."""
    lifted = gaps + (stats.lead + stats.rest) * _gap(stats.row_max, row_max)
    return lifted * shifted_exp(stats.row_max, row_max)


def entropy(stats: LogitStats, gaps: Array) -> Array:
    """`-Σp·log(p)`, given the `gap_sum`."""
    return stats.log_total - gaps * stats.inverse


def entropy_derivative(x: Array, stats: LogitStats, gaps: Array) -> Array:
    """`-p·(log(p) + entropy)`, for some of the logits."""
    return stats.probs(x) * (gaps * stats.inverse - _gap(x, stats.row_max))


def example_logits(x: Array, where: Array | None, axis: int) -> Array:
    """The logits as floats, with zeros for the examples that the mask excludes."""
    if where is not None:
        where = lax.expand_dims(with_rank(where, x.ndim - 1), [axis])
    return masked(x.astype(float_type(x)), where)
