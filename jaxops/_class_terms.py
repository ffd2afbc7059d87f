"""The cross entropy of class indices, in pieces that can be summed over slices of classes.

A `Tally` sums up a slice of the logits; tallies merge across chunks and devices; `terms` turns
the whole into three numbers for each example; and `penalty_value` mixes those into the loss.
Classes lie on the last axis, and each statistic keeps that axis at length 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._arrays import ratio, times, with_rank
from jaxops._autodiff import chain
from jaxops._decay import decay
from jaxops._elementwise import elementwise
from jaxops._exponentials import below, log_total, peak
from jaxops._sharding import is_split


class Terms(NamedTuple):
    """What the loss of each example is made of; or the cotangents of these."""

    surprise: Array
    """`-log(p)` of the target."""
    uniform: Array
    """The weighted mean of `-log(p)` over the classes that are not masked, for smoothing."""
    logsumexp: Array
    """For the z-loss."""


class Smoothing(NamedTuple):
    """Sums over the classes that are not masked."""

    classes: Array
    weight: Array
    gap: Array
    """The weighted sum of `top - logit`."""


class Tally(NamedTuple):
    """The statistics of some of each example's logits."""

    top: Array
    """The largest logit."""
    others: Array
    """The sum of `exp(logit - top)` without the label, so that `1 - p` does not cancel."""
    picked: Array
    """The label's logit, or -inf if it is not in this slice."""
    smoothing: Smoothing | None

    @property
    def total(self) -> Array:
        """The sum of `exp(logit - top)`."""
        return self.others + jnp.exp(below(self.picked, self.top))


def _is_label(x: Array, labels: Array) -> Array:
    return with_rank(jnp.arange(x.shape[-1], dtype=labels.dtype), x.ndim) == labels


def _other_exponentials(x: Array, labels: Array, top: Array) -> Array:
    return jnp.where(_is_label(x, labels), 0, decay(below(x, top)))


def _live_weights(x: Array, weights: Array | None) -> Array:
    return jnp.where(x == -jnp.inf, jnp.zeros_like(x), 1 if weights is None else weights)


def pick(x: Array, labels: Array, fill: float) -> Array:
    """The entry of each row that its label names, or `fill` for a label out of range."""
    inside = (labels >= 0) & (labels < x.shape[-1])
    if is_split(x, labels) or x.shape[-1] == 0:
        found = jnp.where(_is_label(x, labels), x, 0).sum(-1, keepdims=True)
    else:
        found = jnp.take_along_axis(x, jnp.where(inside, labels, 0), -1, mode="promise_in_bounds")
    return jnp.where(inside, found, fill)


def tally(
    x: Array, labels: Array, weights: Array | None, smooth: bool, top: Array | None = None
) -> Tally:
    """Sums up a slice of logits. `labels` count from its first class, and may lie outside."""
    top = peak(x, (x.ndim - 1,)) if top is None else top
    others = _other_exponentials(x, labels, top).sum(-1, keepdims=True)
    smoothing = None
    if smooth:
        live = _live_weights(x, weights)
        summands = (_live_weights(x, None), live, times(live, -below(x, top)))
        smoothing = Smoothing(*(s.sum(-1, keepdims=True) for s in summands))
    return Tally(top, others, pick(x, labels, -jnp.inf), smoothing)


def rebase(part: Tally, top: Array) -> Tally:
    """The same tally, measured from a higher top. Its sums can then be added to others."""
    drop, smoothing = below(part.top, top), part.smoothing
    if smoothing is not None:
        smoothing = smoothing._replace(gap=smoothing.gap - times(smoothing.weight, drop))
    return Tally(top, part.others * jnp.exp(drop), part.picked, smoothing)


def merge(a: Tally, b: Tally) -> Tally:
    """The tally of two disjoint slices."""
    top = jnp.maximum(a.top, b.top)
    a, b = rebase(a, top), rebase(b, top)
    others, smoothing = jax.tree.map(jnp.add, (a.others, a.smoothing), (b.others, b.smoothing))
    return Tally(top, others, jnp.where(a.picked == -jnp.inf, b.picked, a.picked), smoothing)


def terms(whole: Tally) -> Terms:
    """The terms of the loss, from the tally of all classes."""
    margin = below(whole.picked, whole.top)
    # When the label leads, the total is 1 + others, and log1p keeps a small loss accurate.
    log_sum = log_total(whole.total)
    odds = whole.others * jnp.exp(-jnp.where(margin == 0, margin, 0))
    surprise = jnp.where(margin == 0, jnp.log1p(odds), log_sum - margin)
    uniform = jnp.zeros_like(log_sum)
    if whole.smoothing is not None:
        classes, weight, gap = whole.smoothing
        uniform = (gap + weight * log_sum) * ratio(1.0, classes)
    return Terms(surprise, uniform, whole.top + log_sum)


def logits_cotangent(
    g: Terms, whole: Tally, x: Array, labels: Array, weights: Array | None
) -> Array:
    """The cotangent of a slice of logits, given the tally of all classes."""
    g = jax.tree.map(lambda c: jnp.where(whole.total == 0, 0, c), g)
    inverse, pull = ratio(1.0, whole.total), g.logsumexp
    if whole.smoothing is not None:
        spread = g.uniform * ratio(1.0, whole.smoothing.classes)
        pull += spread * whole.smoothing.weight
    label_probability = jnp.exp(below(whole.picked, whole.top)) * inverse
    at_label = chain(pull, label_probability) - chain(g.surprise, whole.others * inverse)
    elsewhere = chain(g.surprise + pull, _other_exponentials(x, labels, whole.top) * inverse)
    dx = jnp.where(_is_label(x, labels), at_label, elsewhere)
    return dx if whole.smoothing is None else dx - spread * _live_weights(x, weights)


def _square(logsumexp: Array) -> Array:
    """The z-loss. A row of -inf has none, as it has no gradient."""
    return jnp.square(jnp.where(logsumexp == -jnp.inf, 0, logsumexp))


def penalty_value(
    surprise: Array, uniform: Array, logsumexp: Array, weight: Array, smoothing: Array, z: Array
) -> Array:
    """The loss of each example. A term with a zero factor is absent, even if it is inf."""
    hard = times((1 - smoothing) * weight, surprise)
    return hard + times(smoothing, uniform) + times(z, _square(logsumexp))


def penalty_backward(
    g: Array,
    surprise: Array,
    uniform: Array,
    logsumexp: Array,
    weight: Array,
    smoothing: Array,
    z: Array,
) -> list[Array]:
    """The cotangents of the arguments of `penalty_value`."""
    slopes = (
        (1 - smoothing) * weight,
        smoothing,
        times(2 * z, logsumexp),
        times(1 - smoothing, surprise),
        uniform - times(weight, surprise),
        _square(logsumexp),
    )
    return [chain(g, slope) for slope in slopes]


penalty = elementwise(penalty_value, penalty_backward, loss=True)
