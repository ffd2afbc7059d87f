"""A few numbers that sum up a slice of each example's logits, and that merge across slices.

Each of them keeps the axis of the classes, at length 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import along
from jaxops._src.core.dtypes import widen
from jaxops._src.core.sharding import is_split
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import (
    LogitStats,
    clamped_gap,
    gap_sum,
    logit_stats,
    rebase_gap_sum,
    shifted,
    shifted_exp,
)
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.slices import Slices

Exp = Callable[[Array], Array]
SHRINK = 2.0**-32  # masks of the lowest float have a finite mean, but no finite sum


class Smoothing(NamedTuple):
    """Sums over the classes that are not masked."""

    classes: Array
    weight: Array
    gap: Array
    """The weighted sum of `row_max - logit`, times `SHRINK`."""


class Summary(NamedTuple):
    """Some of each example's logits. One class, the label, may stand apart from the rest."""

    stats: LogitStats
    """Its `lead` is the label's exponential."""
    label_logit: Array
    """The label's logit, or -inf if it is not in this slice."""
    smoothing: Smoothing | None = None
    gaps: Array | None = None
    """The `gap_sum`, for the entropy."""
    likeliest: Array | None = None
    """The first class with the largest logit, if that is the one which stands apart."""


def is_label(x: Array, labels: Array, axis: int) -> Array:
    """Marks each example's label among its logits."""
    return along(jnp.arange(x.shape[axis], dtype=labels.dtype), (axis,), x.ndim) == labels


def live_weights(x: Array, weights: Array | None) -> Array:
    """The weight of each class, or 0 where a logit of -inf masks it."""
    x = widen(x)
    return jnp.where(x == -jnp.inf, jnp.zeros_like(x), 1 if weights is None else weights)


def _pick_label(x: Array, labels: Array, axis: int) -> Array:
    """The label's logit, or -inf if it is not in this slice."""
    inside = (labels >= 0) & (labels < x.shape[axis])

    def summed() -> Array:
        return jnp.where(is_label(x, labels, axis), widen(x), 0).sum(axis, keepdims=True)

    def gathered() -> Array:
        index = jnp.where(inside, labels, 0)
        return widen(jnp.take_along_axis(x, index, axis, mode="promise_in_bounds"))

    can_gather = not is_split(x, labels) and x.shape[axis] != 0
    found = platform.fewest_passes(gathered, summed) if can_gather else summed()
    return jnp.where(inside, found, -jnp.inf)


def _smoothing(x: Array, row_max: Array, weights: Array | None, axis: int) -> Smoothing:
    live = live_weights(x, weights)
    summands = (live_weights(x, None), live, safe_mul(live, -SHRINK * shifted(x, row_max)))
    return Smoothing(*(s.sum(axis, keepdims=True) for s in summands))


def exp_of_others(x: Array, labels: Array, row_max: Array, axis: int, exp: Exp) -> Array:
    """`exp(x - row_max)`, with 0 at the label."""
    return jnp.where(is_label(x, labels, axis), 0, exp(clamped_gap(x, row_max)))


def summarize(
    x: Array,
    labels: Array | None,
    axis: int,
    *,
    smooth: bool,
    weights: Array | None = None,
    label_logit: Array | None = None,
    exp: Exp = platform.exp_nonpositive,
) -> Summary:
    """Sums up a slice of logits. `labels` count from its first class, and may lie outside.

    Without labels all the largest logits stand apart, and the summary merges with no other.
    `label_logit` is picked from the logits unless it is given.
    """
    if labels is None:
        stats = logit_stats(x, (axis,))
        label_logit = jnp.full_like(stats.rest, -jnp.inf)
    else:
        row_max = Slices(x, (axis,)).max()
        label_logit = _pick_label(x, labels, axis) if label_logit is None else label_logit
        rest = exp_of_others(x, labels, row_max, axis, exp).sum(axis, keepdims=True)
        stats = LogitStats(row_max, shifted_exp(label_logit, row_max), rest)
    smoothing = _smoothing(x, stats.row_max, weights, axis) if smooth else None
    return Summary(stats, label_logit, smoothing)


def summarize_by_likeliest(x: Array, classes: Array) -> Summary:
    """Sums up rows of logits with the likeliest class for a label, which the entropy needs."""
    row_max, ties, rest = logit_stats(x, (1,))
    lead = jnp.minimum(ties, 1)
    first = jnp.where(x < row_max, jnp.iinfo(jnp.int32).max, classes[None]).min(1, keepdims=True)
    stats = LogitStats(row_max, lead, rest + (ties - lead))
    return Summary(stats, row_max, gaps=gap_sum(x, row_max, 1), likeliest=first)


def _rebase(part: Summary, row_max: Array) -> Summary:
    """The same summary, measured from a larger maximum. Its sums can then be added to others."""
    smoothing, gaps = part.smoothing, part.gaps
    if smoothing is not None:
        drop = SHRINK * shifted(part.stats.row_max, row_max)
        smoothing = smoothing._replace(gap=smoothing.gap - safe_mul(smoothing.weight, drop))
    if gaps is not None:
        gaps = rebase_gap_sum(gaps, part.stats, row_max)
    return part._replace(stats=part.stats.rebase(row_max), smoothing=smoothing, gaps=gaps)


def merge(a: Summary, b: Summary) -> Summary:
    """The summary of two disjoint slices. If each has a label, the likelier one stays apart."""
    row_max = jnp.maximum(a.stats.row_max, b.stats.row_max)
    a, b = _rebase(a, row_max), _rebase(b, row_max)
    b_leads = (b.label_logit > a.label_logit) | jnp.isnan(b.label_logit)
    if a.likeliest is not None and b.likeliest is not None:
        b_leads |= (b.label_logit == a.label_logit) & (b.likeliest < a.likeliest)
    leader = jax.tree.map(lambda x, y: jnp.where(b_leads, y, x), a, b)
    rest = a.stats.rest + b.stats.rest + jnp.where(b_leads, a.stats.lead, b.stats.lead)
    smoothing, gaps = jax.tree.map(jnp.add, (a.smoothing, a.gaps), (b.smoothing, b.gaps))
    return leader._replace(stats=leader.stats._replace(rest=rest), smoothing=smoothing, gaps=gaps)
