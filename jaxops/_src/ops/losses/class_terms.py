"""The cross entropy of class indices, in pieces that can be summed over slices of classes.

A `Summary` sums up a slice of the logits; summaries merge across chunks and devices; `terms` turns
the whole into three numbers for each example; and `combine_terms` mixes those into the loss. Each
statistic keeps the axis of the classes, at length 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import along
from jaxops._src.core.dtypes import widen
from jaxops._src.core.rule import chain
from jaxops._src.core.sharding import is_split
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import (
    LogitStats,
    clamped_gap,
    logit_stats,
    shifted,
    shifted_exp,
)
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.numerics.slices import Slices
from jaxops._src.ops.elementwise import entry_by_entry

_SHRINK = 2.0**-32  # masks of the lowest float have a finite mean, but no finite sum


class Terms(NamedTuple):
    """What the loss of each example is made of; or the cotangents of these."""

    nll: Array
    """`-log(p)` of the target."""
    uniform: Array
    """The weighted mean of `-log(p)` over the classes that are not masked, for smoothing."""
    logsumexp: Array
    """For the z-loss."""


class Factors(NamedTuple):
    """What the terms are multiplied by; or the cotangents of these."""

    label_smoothing: Array
    z_loss: Array


def check_factors(op: str, label_smoothing: Any, z_loss: Any) -> Factors:
    """The factors, from what the user passed."""
    smoothing = check.scalar(op, "label_smoothing", label_smoothing, 0, 1)
    return Factors(smoothing, check.scalar(op, "z_loss", z_loss))


class Smoothing(NamedTuple):
    """Sums over the classes that are not masked."""

    classes: Array
    weight: Array
    gap: Array
    """The weighted sum of `row_max - logit`, times `_SHRINK`."""


class Summary(NamedTuple):
    """All that the loss needs of some of each example's logits."""

    stats: LogitStats
    label_logit: Array
    """The label's logit, or -inf if it is not in this slice."""
    smoothing: Smoothing | None


def is_label(x: Array, labels: Array, axis: int) -> Array:
    """Marks each example's label among its logits."""
    return along(jnp.arange(x.shape[axis], dtype=labels.dtype), (axis,), x.ndim) == labels


def _live_weights(x: Array, weights: Array | None) -> Array:
    x = widen(x)
    return jnp.where(x == -jnp.inf, jnp.zeros_like(x), 1 if weights is None else weights)


def pick_label(x: Array, labels: Array, axis: int) -> Array:
    """The label's logit, or -inf if it is not in this slice."""
    inside = (labels >= 0) & (labels < x.shape[axis])

    def summed() -> Array:
        return jnp.where(is_label(x, labels, axis), widen(x), 0).sum(axis, keepdims=True)

    def gathered() -> Array:
        index = jnp.where(inside, labels, 0)
        return widen(jnp.take_along_axis(x, index, axis, mode="promise_in_bounds"))

    can_gather = not is_split(x, labels) and x.shape[axis] != 0
    return jnp.where(
        inside, platform.sum_by_sum(gathered, summed) if can_gather else summed(), -jnp.inf
    )


def _smoothing(x: Array, row_max: Array, weights: Array | None, axis: int) -> Smoothing:
    live = _live_weights(x, weights)
    summands = (_live_weights(x, None), live, safe_mul(live, -_SHRINK * shifted(x, row_max)))
    return Smoothing(*(s.sum(axis, keepdims=True) for s in summands))


def _exp_of_others(x: Array, labels: Array, row_max: Array, axis: int) -> Array:
    return jnp.where(
        is_label(x, labels, axis), 0, platform.exp_nonpositive(clamped_gap(x, row_max))
    )


def summarize(
    x: Array, labels: Array | None, axis: int, *, smooth: bool, weights: Array | None = None
) -> Summary:
    """Sums up a slice of logits. `labels` count from its first class, and may lie outside."""
    if labels is None:
        stats = logit_stats(x, (axis,))
        label_logit = jnp.full_like(stats.rest, -jnp.inf)
    else:
        row_max, label_logit = Slices(x, (axis,)).max(), pick_label(x, labels, axis)
        rest = _exp_of_others(x, labels, row_max, axis).sum(axis, keepdims=True)
        stats = LogitStats(row_max, shifted_exp(label_logit, row_max), rest)
    smoothing = _smoothing(x, stats.row_max, weights, axis) if smooth else None
    return Summary(stats, label_logit, smoothing)


def rebase(part: Summary, row_max: Array) -> Summary:
    """The same summary, measured from a larger maximum. Its sums can then be added to others."""
    smoothing = part.smoothing
    if smoothing is not None:
        drop = _SHRINK * shifted(part.stats.row_max, row_max)
        smoothing = smoothing._replace(gap=smoothing.gap - safe_mul(smoothing.weight, drop))
    return Summary(part.stats.rebase(row_max), part.label_logit, smoothing)


def merge(a: Summary, b: Summary) -> Summary:
    """The summary of two disjoint slices."""
    row_max = jnp.maximum(a.stats.row_max, b.stats.row_max)
    a, b = rebase(a, row_max), rebase(b, row_max)
    return Summary(
        LogitStats(row_max, a.stats.lead + b.stats.lead, a.stats.rest + b.stats.rest),
        jnp.where(a.label_logit == -jnp.inf, b.label_logit, a.label_logit),
        jax.tree.map(jnp.add, a.smoothing, b.smoothing),
    )


def terms(whole: Summary) -> Terms:
    """The terms of the loss, from the summary of all classes."""
    stats, uniform = whole.stats, jnp.zeros_like(whole.stats.rest)
    if whole.smoothing is not None:
        classes, weight, gap = whole.smoothing
        uniform = gap * safe_div(1 / _SHRINK, classes) + safe_div(weight, classes) * stats.log_total
    return Terms(0 - stats.log_probs(whole.label_logit), uniform, stats.logsumexp)


def logits_cotangent(
    g: Terms, whole: Summary, x: Array, labels: Array, axis: int, weights: Array | None = None
) -> Array:
    """The cotangent of a slice of logits, given the summary of all classes."""
    stats, g = whole.stats, jax.tree.map(lambda c: jnp.where(whole.stats.empty, 0, c), g)
    pull, spread = g.logsumexp, None
    if whole.smoothing is not None:
        spread = g.uniform * safe_div(1.0, whole.smoothing.classes)
        pull += spread * whole.smoothing.weight
    at_label = chain(pull, stats.lead * stats.inverse) - chain(g.nll, stats.rest * stats.inverse)
    elsewhere = chain(g.nll + pull, _exp_of_others(x, labels, stats.row_max, axis) * stats.inverse)
    dx = jnp.where(is_label(x, labels, axis), at_label, elsewhere)
    return dx if spread is None else dx - spread * _live_weights(x, weights)


def _or_zero(logsumexp: Array) -> Array:
    """A row of -inf has no z-loss, as it has no gradient."""
    return jnp.where(logsumexp == -jnp.inf, 0, logsumexp)


def combine_terms(found: Terms, weight: Array, factors: Factors) -> Array:
    """The loss of each example. A term with a zero factor is absent, even if it is inf."""
    (smoothing, z), logsumexp = factors, _or_zero(found.logsumexp)
    hard = safe_mul((1 - smoothing) * weight, found.nll)
    return hard + safe_mul(smoothing, found.uniform) + safe_mul(safe_mul(z, logsumexp), logsumexp)


def combine_terms_backward(
    g: Array, found: Terms, weight: Array, factors: Factors
) -> tuple[Terms, Array, Factors]:
    """The cotangents of the arguments of `combine_terms`."""
    smoothing, z = factors
    slopes = (
        Terms((1 - smoothing) * weight, smoothing, safe_mul(2 * z, found.logsumexp)),
        safe_mul(1 - smoothing, found.nll),
        Factors(found.uniform - safe_mul(weight, found.nll), jnp.square(_or_zero(found.logsumexp))),
    )
    return jax.tree.map(lambda slope: chain(g, slope), slopes)


#: `example_losses(terms, weight, factors, where=)` is `combine_terms` as an op.
example_losses = entry_by_entry(combine_terms, combine_terms_backward, loss=True)
