"""Two softmaxes, compared class by class in terms that can be summed over slices of classes.

Throughout, `a` and `b` are the logits of `p` and `q`, and `d` is `b - a` with each measured from
its maximum. Every divergence is a sum of terms that are at least 0, so it does not cancel.
"""

import math
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.dtypes import DType
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import (
    RULED_OUT,
    LogitStats,
    clamped_gap,
    shifted,
    shifted_exp,
)
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.polynomials import polynomial
from jaxops._src.numerics.slices import Lazy, Slices

_CLOSE = 0.5  # below this, `exp(u) - 1 - u` comes from its series


class Pair(NamedTuple):
    """What turns two rows of logits into distributions."""

    p_stats: LogitStats
    q_stats: LogitStats
    drift: Array
    """The sum of `d`, weighted by the exponentials of `a`."""

    @property
    def empty(self) -> Array:
        """Whether one of the rows has no logit above -inf, and neither has a NaN."""
        p_stats, q_stats, _ = self
        return (p_stats.empty | q_stats.empty) & ~jnp.isnan(p_stats.rest + q_stats.rest)


def _exp(x: Array, row_max: Array) -> Array:
    return platform.exp_nonpositive(clamped_gap(x, row_max))


def _difference(a: Array, b: Array, maxima: tuple[Array, Array], less: Array | float = 0) -> Array:
    """`d - less`. Logits that lie close together are subtracted first, which is exact."""
    (a_max, b_max), lift = maxima, maxima[1] - maxima[0]
    a, b = a.astype(lift.dtype), b.astype(lift.dtype)
    from_p, from_q = shifted(a, a_max), shifted(b, b_max)
    d = jnp.where(jnp.abs(lift) <= 1, ((b - a) - lift) - less, (from_q - from_p) - less)
    return jnp.where(from_p == -jnp.inf, RULED_OUT, d)


def _drift(a: Array, b: Array, maxima: tuple[Array, Array]) -> Array:
    d = jnp.clip(_difference(a, b, maxima), -RULED_OUT, RULED_OUT)
    return platform.seal(_exp(a, maxima[0]) * d)


def normalize(a: Array, b: Array, axis: int, dtype: DType) -> Pair:
    """Sums up slices of both logits."""

    def stats(rows: Slices) -> LogitStats:  # without a leader, whose small terms nothing reads
        row_max = rows.max()
        total = rows.sum(Lazy(shifted_exp, rows.x, row_max))
        return LogitStats(row_max, jnp.zeros_like(total), total)

    rows = Slices(a, (axis,), dtype=dtype)
    p_stats, q_stats = stats(rows), stats(Slices(b, (axis,), dtype=dtype))
    return Pair(p_stats, q_stats, rows.sum(Lazy(_drift, a, b, (p_stats.row_max, q_stats.row_max))))


def merge(first: Pair, second: Pair) -> Pair:
    """The pair of two disjoint slices."""
    a_max = jnp.maximum(first.p_stats.row_max, second.p_stats.row_max)
    b_max = jnp.maximum(first.q_stats.row_max, second.q_stats.row_max)

    def rebased(part: Pair) -> tuple[Array, Array, Array]:
        p_stats, q_stats, drift = part
        drift *= shifted_exp(p_stats.row_max, a_max)
        drift += p_stats.rest * _drift(p_stats.row_max, q_stats.row_max, (a_max, b_max))
        return p_stats.rebase(a_max).rest, q_stats.rebase(b_max).rest, drift

    p_total, q_total, drift = map(jnp.add, rebased(first), rebased(second))
    zero = jnp.zeros_like(drift)
    return Pair(LogitStats(a_max, zero, p_total), LogitStats(b_max, zero, q_total), drift)


class Classes(NamedTuple):
    """The probabilities of some classes."""

    p: Array
    q: Array
    log_ratio: Array
    """`log(q / p)`."""


def _classes(a: Array, b: Array, pair: Pair) -> Classes:
    # `log(q / p)` is `d` less the log of the ratio of the two sums, which equals `Σp·d + KL`.
    # Where the KL is below the rounding of that log, `Σp·d` is the better estimate of it.
    p_stats, q_stats, drift = pair
    ratio = jnp.where(q_stats.empty, 1, q_stats.rest) / jnp.where(p_stats.empty, 1, p_stats.rest)
    offset, mean = jnp.log(ratio), drift * p_stats.inverse
    close = (jnp.abs(offset - mean) < 32 * jnp.finfo(mean.dtype).eps) & ~pair.empty
    q_inverse = jnp.where(
        close, jnp.exp(-jnp.where(close, mean, 0)) * p_stats.inverse, q_stats.inverse
    )
    maxima = p_stats.row_max, q_stats.row_max
    return Classes(
        _exp(a, p_stats.row_max) * p_stats.inverse,
        _exp(b, q_stats.row_max) * q_inverse,
        _difference(a, b, maxima, jnp.where(close, mean, offset)),
    )


class Divergence(Protocol):
    """A named tuple of real parameters, with functions of each class's probabilities."""

    def term(self, c: Classes) -> Array:
        """What a class adds to the divergence."""

    def by_p(self, c: Classes) -> Array:
        """`p` times the derivative of the term by `p`."""

    def by_q(self, c: Classes) -> Array:
        """`q` times its derivative by `q`. The two add up to the term."""

    def backward(self, g: Array, c: Classes) -> "Divergence":
        """The cotangents of the parameters."""


class Sums(NamedTuple):
    """Sums over some classes."""

    term: Array
    by_q: Array


def sums(divergence: Divergence, a: Array, b: Array, pair: Pair, axis: int) -> Sums:
    """Some classes' share, given the pair of all."""

    def each(name: str) -> Lazy:
        def formula(divergence: Divergence, a: Array, b: Array, pair: Pair) -> Array:
            return platform.seal(getattr(divergence, name)(_classes(a, b, pair)))

        return Lazy(formula, divergence, a, b, pair)

    rows, pair = (
        Slices(a, (axis,), dtype=pair.drift.dtype),
        platform.for_another_pass(pair, pair.drift),
    )
    return Sums(rows.sum(each("term")), rows.sum(each("by_q")))


def value(pair: Pair, total: Sums) -> Array:
    """The divergence. Against a row that has no logit above -inf it is 0, unless it is inf."""
    return jnp.where(pair.empty & jnp.isfinite(total.term), 0, total.term)


def backward(
    divergence: Divergence, g: Array, a: Array, b: Array, pair: Pair, total: Sums
) -> tuple[Array, Array, Divergence]:
    """The cotangents of some classes' logits, through the softmaxes, and of the parameters."""
    g, c = jnp.where(pair.empty, 0, g), _classes(a, b, platform.for_another_pass(pair, total.term))
    by_p = divergence.by_p(c)
    unbounded = by_p == jnp.inf  # the sum over the classes is inf too, and must not cancel it
    da = safe_mul(c.p, jnp.where(unbounded, by_p, total.by_q - total.term))
    da += jnp.where(unbounded, 0, by_p)
    db = divergence.by_q(c) - c.q * total.by_q
    return chain(g, da), chain(g, db), divergence.backward(g, c)


def _exp_remainder(u: Array) -> Array:
    """`exp(u) - 1 - u`, by its series, for `|u| < _CLOSE`."""
    u = jnp.clip(u, -_CLOSE, _CLOSE)
    coefficients = [1 / math.factorial(n) for n in range(2 * u.dtype.itemsize, 1, -1)]
    return u * u * polynomial(coefficients, u)


class KL(NamedTuple):
    """The terms are `p·log(p / q) + q - p`."""

    def term(self, c: Classes) -> Array:
        """See `Divergence`."""
        p, q, r = c
        return jnp.where(jnp.abs(r) < _CLOSE, p * _exp_remainder(r), self.by_p(c) + (q - p))

    def by_p(self, c: Classes) -> Array:
        """`p·log(p / q)`. Where `q` rules out a class it is inf, even if `p` has underflowed."""
        ruled_out = c.log_ratio == -jnp.inf
        return jnp.where(ruled_out, jnp.inf, -c.p * jnp.where(ruled_out, 0, c.log_ratio))

    def by_q(self, c: Classes) -> Array:
        """`q - p`, as `p·(exp(r) - 1)` where that would cancel."""
        p, q, r = c
        return jnp.where(jnp.abs(r) < _CLOSE, p * (jnp.clip(r, -1, 1) + _exp_remainder(r)), q - p)

    def backward(self, g: Array, c: Classes) -> "KL":
        """See `Divergence`."""
        return self


def _log_mixtures(beta: Array, r: Array) -> tuple[Array, Array]:
    """`log(m / p)` and `log(m / q)`, for `m = beta·p + (1 - beta)·q` and `r = log(q / p)`."""
    rises = r >= 0
    size = jnp.minimum(jnp.where(rises, r, -r), RULED_OUT)
    e, less = platform.exp_nonpositive(-size), -platform.expm1_nonpositive(-size)
    of_low, of_high = jnp.where(rises, beta, 1 - beta), jnp.where(rises, 1 - beta, beta)
    # `log(m)` cuts the span from the lower log-probability to the higher in two. The shorter part
    # comes from `log1p`, and the longer from a subtraction, which then cannot cancel.
    mixture = of_high + of_low * e
    nearer_high = of_low * e <= of_high * mixture
    excess = jnp.where(nearer_high, of_low, of_high) * less / jnp.where(nearer_high, mixture, e)
    short = jnp.log1p(excess)
    above_low = jnp.where(nearer_high, size - short, short)
    below_high = jnp.where(nearer_high, short, size - short)
    return jnp.where(rises, above_low, -below_high), jnp.where(rises, -below_high, above_low)


class JS(NamedTuple):
    """The terms are `beta` times those of KL(p ‖ m), and `1 - beta` times those of KL(q ‖ m)."""

    beta: Array

    def _with_mixture(self, c: Classes) -> tuple[Classes, Classes]:
        """Each distribution beside `m = beta·p + (1 - beta)·q`."""
        (p, q, r), beta = c, self.beta
        m = beta * p + (1 - beta) * q
        over_p, over_q = _log_mixtures(beta, r)
        return Classes(p, m, over_p), Classes(q, m, over_q)

    def term(self, c: Classes) -> Array:
        """See `Divergence`."""
        of_p, of_q = map(KL().term, self._with_mixture(c))
        return self.beta * of_p + (1 - self.beta) * of_q

    def by_p(self, c: Classes) -> Array:
        """`beta·p·log(p / m)`."""
        return -self.beta * c.p * self._with_mixture(c)[0].log_ratio

    def by_q(self, c: Classes) -> Array:
        """`(1 - beta)·q·log(q / m)`."""
        return (self.beta - 1) * c.q * self._with_mixture(c)[1].log_ratio

    def backward(self, g: Array, c: Classes) -> "JS":
        """The derivative by `beta` is KL(p ‖ m) - KL(q ‖ m)."""
        of_p, of_q = map(KL().term, self._with_mixture(c))
        return JS(chain(g, of_p - of_q).sum())
