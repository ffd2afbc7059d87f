"""Two softmaxes, compared class by class in terms that can be summed over slices of classes.

Throughout, `a` and `b` are the logits of `p` and `q`, and `d` is `b - a` with each measured from
its maximum. Every divergence is a sum of terms that are at least 0, so it does not cancel.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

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
from jaxops._src.numerics.slices import Lazy, Slices

#: Below this, `exp(u) - 1 - u` comes from its series.
CLOSE = 0.5


def stats(rows: Slices) -> LogitStats:
    """Without a leader: where the small terms matter, a divergence does not use their sum."""
    row_max = rows.max()
    return LogitStats(
        row_max, jnp.zeros_like(row_max), rows.sum(Lazy(shifted_exp, rows.x, row_max))
    )


def exp(x: Array, of: LogitStats) -> Array:
    """`exp(x - row_max)`."""
    return platform.exp_nonpositive(clamped_gap(x, of.row_max))


def difference(
    a: Array, b: Array, p: LogitStats, q: LogitStats, less: Array | float = 0.0
) -> Array:
    """`d - less`. Logits that lie close together are subtracted first, which is exact."""
    a, b, lift = a.astype(p.rest.dtype), b.astype(p.rest.dtype), q.row_max - p.row_max
    from_p, from_q = shifted(a, p.row_max), shifted(b, q.row_max)
    d = jnp.where(jnp.abs(lift) <= 1, ((b - a) - lift) - less, (from_q - from_p) - less)
    return jnp.where(from_p == -jnp.inf, RULED_OUT, d)


def exp_remainder(u: Array) -> Array:
    """`exp(u) - 1 - u`, by its series, for `|u| < CLOSE`."""
    u = jnp.clip(u, -CLOSE, CLOSE)
    series = jnp.zeros_like(u)
    for n in range(2 * u.dtype.itemsize, 1, -1):
        series = series * u + 1 / math.factorial(n)
    return u * u * series


class _Classes(NamedTuple):
    p: Array
    q: Array
    log_ratio: Array
    """`log(q / p)`."""


def _classes(a: Array, b: Array, p: LogitStats, q: LogitStats) -> _Classes:
    offset = jnp.log(jnp.where(q.empty, 1, q.rest) / jnp.where(p.empty, 1, p.rest))
    return _Classes(exp(a, p) * p.inverse, exp(b, q) * q.inverse, difference(a, b, p, q, offset))


class Divergence(NamedTuple):
    """A divergence, as functions of each class's probabilities."""

    term: Callable[[_Classes], Array]
    """What a class adds to the divergence."""
    pull: Callable[[_Classes], Array]
    """`q` times the slope of the term by `q`."""
    push: Callable[[_Classes], Array]
    """`p` times its slope by `p`. The two add up to the term."""

    def sums(self, a: Array, b: Array, p: LogitStats, q: LogitStats, axis: int) -> list[Array]:
        """Some classes' share of the sums of the terms and of the pulls."""
        rows = Slices(a, (axis,), dtype=p.rest.dtype)
        lazy = (
            Lazy(lambda *args, f=f: platform.seal(f(_classes(*args))), a, b, p, q) for f in self[:2]
        )
        return [rows.sum(formula) for formula in lazy]

    def value(self, p: LogitStats, q: LogitStats, sums: list[Array]) -> Array:
        """The divergence. It is 0 if a row has no logit above -inf."""
        return jnp.where((p.empty | q.empty) & ~jnp.isnan(p.rest + q.rest), 0, sums[0])

    def backward(
        self, g: Array, a: Array, b: Array, p: LogitStats, q: LogitStats, sums: list[Array]
    ) -> tuple[Array, Array]:
        """The cotangents of some classes' logits, through the softmaxes."""
        g = jnp.where((p.empty | q.empty) & ~jnp.isnan(p.rest + q.rest), 0, g)
        c, (total, pulled) = _classes(a, b, p, q), sums
        da, db = self.push(c) - safe_mul(c.p, total - pulled), self.pull(c) - c.q * pulled
        return chain(g, da), chain(g, db)


def _kl_term(c: _Classes) -> Array:
    p, q, r = c
    return jnp.where(jnp.abs(r) < CLOSE, p * exp_remainder(r), (q - p) + _kl_push(c))


def _kl_pull(c: _Classes) -> Array:
    p, q, r = c
    return jnp.where(jnp.abs(r) < CLOSE, p * (jnp.clip(r, -1, 1) + exp_remainder(r)), q - p)


def _kl_push(c: _Classes) -> Array:
    return safe_mul(c.p, -c.log_ratio)


def _contrast(r: Array) -> tuple[Array, Array]:
    """`|r|`, and `|q - p| / (q + p)`."""
    size = jnp.minimum(jnp.abs(r), RULED_OUT)
    less = platform.expm1_nonpositive(-size)
    return size, -less / (2 + less)


def _js_pull(c: _Classes) -> Array:
    size, contrast = _contrast(c.log_ratio)
    return c.q / 2 * (platform.log1p(contrast) - jnp.where(c.log_ratio >= 0, 0, size))


def _js_term(c: _Classes) -> Array:
    size, w = _contrast(c.log_ratio)
    close = size < 1
    square = jnp.where(close, w * w, 0)
    log = platform.log1p(jnp.where(close, square / (1 - square), w))
    return (c.p + c.q) / 4 * jnp.where(close, w * size - log, 2 * log - (1 - w) * size)


def _js_push(c: _Classes) -> Array:
    size, contrast = _contrast(c.log_ratio)
    return c.p / 2 * (platform.log1p(contrast) - jnp.where(c.log_ratio >= 0, size, 0))


#: The terms are `p·log(p / q) + q - p`.
KL = Divergence(_kl_term, _kl_pull, _kl_push)
#: The terms are `(p·log(p / m) + q·log(q / m)) / 2`, with `m = (p + q) / 2`.
JS = Divergence(_js_term, _js_pull, _js_push)
