"""The cross entropy of class indices, from a `Summary` of the logits.

`terms` turns the summary into three numbers for each example, and `combine_terms` mixes those into
the loss. Each statistic keeps the axis of the classes, at length 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.summary import (
    SHRINK,
    Exp,
    Summary,
    exp_of_others,
    is_label,
    live_weights,
)


class Terms(NamedTuple):
    """What the loss of each example is made of; or the cotangents of these, or `None` for 0."""

    nll: Array
    """`-log(p)` of the target."""
    uniform: Any = None
    """The weighted mean of `-log(p)` over the classes that are not masked, for smoothing."""
    logsumexp: Any = None
    """For the z-loss."""


class Factors(NamedTuple):
    """What the terms are multiplied by; or the cotangents of these."""

    label_smoothing: Array
    z_loss: Array


def check_factors(op: str, label_smoothing: Any, z_loss: Any) -> Factors:
    """The factors, from what the user passed."""
    smoothing = check.scalar(op, "label_smoothing", label_smoothing, 0, 1)
    return Factors(smoothing, check.scalar(op, "z_loss", z_loss))


def terms(whole: Summary) -> Terms:
    """The terms of the loss, from the summary of all classes."""
    stats, uniform = whole.stats, jnp.zeros_like(whole.stats.rest)
    if whole.smoothing is not None:
        classes, weight, gap = whole.smoothing
        uniform = gap * safe_div(1 / SHRINK, classes) + safe_div(weight, classes) * stats.log_total
    return Terms(0 - stats.log_probs(whole.label_logit), uniform, stats.logsumexp)


class RowDerivatives(NamedTuple):
    """The cotangent of a row of logits, in a few numbers."""

    at_label: Array
    by_exp: Array
    """What multiplies `exp(x - row_max)` at every other class."""
    spread: Array | None
    """What smoothing takes from each class, for each unit of its weight."""


def row_derivatives(g: Terms, whole: Summary) -> RowDerivatives:
    """What the cotangents of the terms mean for the logits, given the summary of all classes."""
    (_, lead, rest), empty, inverse = whole.stats, whole.stats.empty, whole.stats.inverse
    g = jax.tree.map(lambda c: jnp.where(empty, 0, c), g)
    pull, spread, at_label = g.logsumexp, None, -chain(g.nll, rest * inverse)
    if whole.smoothing is not None:
        spread = g.uniform * safe_div(1.0, whole.smoothing.classes)
        pull += spread * whole.smoothing.weight
    if pull is None:
        return RowDerivatives(at_label, chain(g.nll, inverse), None)
    return RowDerivatives(
        chain(pull, lead * inverse) + at_label, chain(g.nll + pull, inverse), spread
    )


def logits_cotangent(
    g: Terms,
    whole: Summary,
    x: Array,
    labels: Array,
    axis: int,
    weights: Array | None = None,
    exp: Exp = platform.exp_nonpositive,
) -> Array:
    """The cotangent of a slice of logits, given the summary of all classes."""
    at_label, by_exp, spread = row_derivatives(g, whole)
    elsewhere = chain(by_exp, exp_of_others(x, labels, whole.stats.row_max, axis, exp))
    dx = jnp.where(is_label(x, labels, axis), at_label, elsewhere)
    return dx if spread is None else dx - spread * live_weights(x, weights)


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
    derivatives = (
        Terms((1 - smoothing) * weight, smoothing, safe_mul(2 * z, found.logsumexp)),
        safe_mul(1 - smoothing, found.nll),
        Factors(found.uniform - safe_mul(weight, found.nll), jnp.square(_or_zero(found.logsumexp))),
    )
    return jax.tree.map(lambda derivative: chain(g, derivative), derivatives)


#: `example_losses(terms, weight, factors, where=)` is `combine_terms` as an op.
example_losses = entry_by_entry(combine_terms, combine_terms_backward, loss=True)
