"""What a language model believes at each token."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import with_rank
from jaxops._src.core.rule import chain, public
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import (
    RULED_OUT,
    LogitStats,
    clamped_gap,
    logit_stats,
    shifted_exp,
)
from jaxops._src.ops.chunked.chunk import Chunk, Pass
from jaxops._src.ops.chunked.engine import chunked, vocabulary
from jaxops._src.ops.chunked.projection import check_projection
from jaxops._src.ops.chunked.scaling import Scaling, check_scaling, rescale, rescale_backward
from jaxops._src.ops.losses.class_terms import is_label, pick_label
from jaxops._src.ops.losses.labels import index_labels, label_weights


class TokenStats(NamedTuple):
    """What `linear_token_stats` finds. Each field has one entry for each token.

    Examples:
        >>> stats = jaxops.linear_token_stats(jnp.eye(2), jnp.eye(2), [0, 0])
        >>> print((stats.prediction == 0).mean())
        0.5
    """

    log_prob: Array
    """The log of the label's probability, or 0 for a masked token."""
    entropy: Array
    """The entropy in nats, or 0 for a masked token."""
    logsumexp: Array
    """The log of the sum of `exp(logits)`, or 0 for a masked token."""
    prediction: Array
    """The likeliest class, the first of them in a tie, or -1 for a masked token."""


TokenStats.__module__ = "jaxops"


class _Summary(NamedTuple):
    stats: LogitStats
    label_logit: Array
    gaps: Array
    """The sum of `e·(x - row_max)`."""
    best: Array


def _gap(x: Array, row_max: Array) -> Array:
    return jnp.maximum(clamped_gap(x, row_max), -RULED_OUT)


def _summarize(chunk: Chunk, scaling: Scaling) -> _Summary:
    x = rescale(chunk.logits, scaling)
    axis = x.ndim - 1
    stats = logit_stats(x, (axis,))
    gaps = (shifted_exp(x, stats.row_max) * _gap(x, stats.row_max)).sum(axis, keepdims=True)
    last = jnp.iinfo(jnp.int32).max
    best = jnp.where(x < stats.row_max, last, with_rank(chunk.classes, x.ndim))
    return _Summary(
        stats, pick_label(x, chunk.positions, axis), gaps, best.min(axis, keepdims=True)
    )


def _rebase(part: _Summary, row_max: Array) -> _Summary:
    (old, lead, rest), leads = part.stats, part.stats.row_max == row_max
    e = shifted_exp(old, row_max)
    stats = LogitStats(
        row_max, jnp.where(leads, lead, 0), jnp.where(leads, rest, (lead + rest) * e)
    )
    gaps = (part.gaps + (lead + rest) * _gap(old, row_max)) * e
    best = jnp.where(old < row_max, jnp.iinfo(jnp.int32).max, part.best)
    return _Summary(stats, part.label_logit, gaps, best)


def _merge(a: _Summary, b: _Summary) -> _Summary:
    row_max = jnp.maximum(a.stats.row_max, b.stats.row_max)
    a, b = _rebase(a, row_max), _rebase(b, row_max)
    return _Summary(
        LogitStats(row_max, a.stats.lead + b.stats.lead, a.stats.rest + b.stats.rest),
        jnp.where(a.label_logit == -jnp.inf, b.label_logit, a.label_logit),
        a.gaps + b.gaps,
        jnp.minimum(a.best, b.best),
    )


@dataclass(frozen=True)
class Beliefs:
    """The real fields of `TokenStats`, and without a gradient the prediction plus 1."""

    classes: int
    reads_columns = False
    passes = (Pass(_summarize, _merge),)

    def value(self, summary: Any, labels: Array, params: Scaling) -> tuple[Any, Array]:
        """See `ChunkLoss`."""
        stats, logit, gaps, best = summary[0]
        log_prob = stats.log_probs(logit) * label_weights(labels, self.classes, gaps.dtype, None)
        return (log_prob, stats.log_total - gaps * stats.inverse, stats.logsumexp), best + 1

    def backward(self, g: Any, summary: Any, chunk: Chunk, params: Scaling) -> tuple[Array, Any]:
        """See `ChunkLoss`."""
        (stats, _, gaps, _), x = summary[0], rescale(chunk.logits, params)
        dlog_prob, dentropy, dlogsumexp = (jnp.where(stats.empty, 0, each) for each in g)
        dlog_prob = chain(dlog_prob, label_weights(chunk.labels, self.classes, x.dtype, None))
        gap = _gap(x, stats.row_max)
        e = platform.exp_nonpositive(gap)
        pull = dlogsumexp + chain(dentropy, gaps * stats.inverse - gap)
        at_label = is_label(x, chunk.positions, x.ndim - 1)
        surplus = jnp.where(at_label, (stats.lead - e) + stats.rest, -e)  # 1 - p without cancelling
        dx = chain(pull, e * stats.inverse) + chain(dlog_prob, surplus * stats.inverse)
        return rescale_backward(dx, chunk.logits, params)

    def steepest(self, params: Scaling) -> Array | float:
        """See `ChunkLoss`."""
        return params.gain


def token_stats(results: tuple[Any, Array]) -> TokenStats:
    """The results of `Beliefs`, as the user gets them."""
    (log_prob, entropy, logsumexp), best = results
    return TokenStats(log_prob, entropy, logsumexp, best - 1)


@public
def linear_token_stats(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
) -> TokenStats:
    """Describes `softmax((hidden @ kernel + bias) / temperature)`, without holding all logits.

    With `p` that softmax, the slopes by the scaled logits are `one_hot(label) - p` for `log_prob`,
    `-p·(log(p) + entropy)` for `entropy`, and `p` for `logsumexp`. One backward walk serves all
    three, so DPO, GRPO and their relatives are a few lines on top of this.

    Args:
        hidden: The last hidden states, of shape `(..., features)`.
        kernel: The output projection, of shape `(features, vocabulary)`.
        labels: Class indices of shape `(...)`.
        bias: One offset for each class; -inf masks a class.
        where: Selects the tokens that count.
        ignore_index: An index whose tokens are left out, as by `where`.
        temperature: A positive number that divides the logits, after the cap.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`; -inf stays -inf.
        chunk_size: As in `linear_cross_entropy`.
        vocab_axis_name: As in `linear_cross_entropy`.

    Examples:
        >>> stats = jaxops.linear_token_stats(jnp.eye(2), jnp.eye(2), [0, -1], ignore_index=-1)
        >>> print(stats.log_prob, stats.entropy, stats.prediction)
        [-0.3133  0.    ] [0.5822 0.    ] [ 0 -1]
    """
    op = "linear_token_stats"
    p = check_projection(op, hidden, kernel, bias)
    scaling = check_scaling(op, softcap, temperature)
    classes, axis_name = vocabulary(op, p.kernel, vocab_axis_name)
    indices, mask = index_labels(op, labels, p.hidden.shape[:-1], classes, where, ignore_index)
    options = {"chunk_size": chunk_size, "axis_name": axis_name}
    return token_stats(
        chunked(op, Beliefs(classes), p, scaling, labels=indices, where=mask, **options)
    )
