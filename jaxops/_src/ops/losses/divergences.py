"""Entropy and KL divergence of distributions that are given by their logits."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.dtypes import wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics import cpu
from jaxops._src.numerics.exponentials import (
    LogitStats,
    clamped_gap,
    example_logits,
    logit_stats,
    shifted,
    shifted_exp,
)
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.slices import Lazy, Slices
from jaxops._src.ops.losses.reduction import Reduction, reduce_losses

_RULED_OUT = 1000.0  # stands in for an infinite gap between logits: `exp(-1000)` is 0 too


def _entropy_value(
    x: Array, *, where: Array | None, axis: int
) -> tuple[Array, tuple[LogitStats, Array]]:
    x = example_logits(x, where, axis)
    stats = logit_stats(x, (axis,))
    gap = jnp.maximum(clamped_gap(x, stats.row_max), -_RULED_OUT)
    mean = (shifted_exp(x, stats.row_max) * gap).sum(axis, keepdims=True) * stats.inverse
    return masked((stats.log_total - mean).squeeze(axis), where), (stats, mean)


def _entropy_backward(
    g: Array, saved: tuple[LogitStats, Array], x: Array, *, where: Array | None, axis: int
) -> tuple[Array]:
    (stats, mean), x = saved, example_logits(x, where, axis)
    g = lax.expand_dims(masked(g, where), [axis])
    return (chain(g, safe_mul(stats.probs(x), mean - shifted(x, stats.row_max))),)


_entropy = differentiable(_entropy_value, _entropy_backward)


@public
def softmax_entropy(
    logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The entropy `y = -Σp·log(p)` of `p = softmax(logits)`, in nats.

    The backward rule is `-g·p·(log(p) + y)`. A class with a logit of -inf adds nothing.

    Args:
        logits: The logits.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected examples.

    Examples:
        >>> print(f"{jaxops.softmax_entropy([1, 1, -jnp.inf]):.4f}")
        0.6931
    """
    op = "softmax_entropy"
    x = check.real(op, "logits", logits)
    axis, examples = check.class_axis(op, axis, check.shape_of(x))
    mask = check.mask(op, where, examples)
    return reduce_losses(op, _entropy(x, where=mask, axis=axis), mask, reduction)


# With `d` the logits of q less those of p, each measured from its maximum, and `u = d - Σp·d`:
#
#     KL = log(Σe_q / Σe_p) - Σp·d = log1p(Σp·(exp(u) - 1 - u))
#
# The first form cancels for close distributions, and the second overflows for distant ones.
_CLOSE = 0.5
_SHRINK = 2.0**-20  # keeps a sum finite where its mean is


class _Comparison(NamedTuple):
    p: LogitStats
    q: LogitStats
    mean: Array
    """`Σp·d`."""
    offset: Array
    """`d - log(q / p)`, which is the same for all classes."""


def _both(a: Array, b: Array, where: Array | None, axis: int) -> tuple[Array, Array]:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    return example_logits(a, where, axis), example_logits(b, where, axis)


def _stats(rows: Slices) -> LogitStats:
    """Without a leader: where the small terms matter, the second form does not use their sum."""
    row_max = rows.max()
    return LogitStats(
        row_max, jnp.zeros_like(row_max), rows.sum(Lazy(shifted_exp, rows.x, row_max))
    )


def _exp(x: Array, stats: LogitStats) -> Array:
    return cpu.exp_nonpositive(clamped_gap(x, stats.row_max))


def _difference(
    a: Array, b: Array, p: LogitStats, q: LogitStats, less: Array | float = 0.0
) -> Array:
    """`d - less`. Logits that lie close together are subtracted first, which is exact."""
    a, b, lift = a.astype(p.rest.dtype), b.astype(p.rest.dtype), q.row_max - p.row_max
    from_p, from_q = shifted(a, p.row_max), shifted(b, q.row_max)
    d = jnp.where(jnp.abs(lift) <= 1, ((b - a) - lift) - less, (from_q - from_p) - less)
    return jnp.where(from_p == -jnp.inf, _RULED_OUT, d)


def _exp_remainder(u: Array) -> Array:
    """`exp(u) - 1 - u`, by its series, for `|u| < _CLOSE`."""
    u = jnp.clip(u, -_CLOSE, _CLOSE)
    series = jnp.zeros_like(u)
    for n in range(2 * u.dtype.itemsize, 1, -1):
        series = series * u + 1 / math.factorial(n)
    return u * u * series


def _weighted_difference(a: Array, b: Array, p: LogitStats, q: LogitStats) -> Array:
    # Where q rules out a class the divergence is inf, even if p has underflowed there.
    d = _difference(a, b, p, q)
    return jnp.where(d == -jnp.inf, d, _exp(a, p) * (d * _SHRINK))


def _weighted_remainder(a: Array, b: Array, p: LogitStats, q: LogitStats, mean: Array) -> Array:
    u, weight = _difference(a, b, p, q, mean), _exp(a, p) * p.inverse
    weighted_exp = _exp(b, q) * (jnp.exp(-mean) * p.inverse)
    return jnp.where(
        jnp.abs(u) < _CLOSE, weight * _exp_remainder(u), weighted_exp - weight * (1 + u)
    )


def _kl_value(a: Array, b: Array, *, where: Array | None, axis: int) -> tuple[Array, _Comparison]:
    dtype, (a, b) = wide_type(a, b), _both(a, b, where, axis)
    rows = Slices(a, (axis,), dtype=dtype)
    p, q = _stats(rows), _stats(Slices(b, (axis,), dtype=dtype))
    mean = rows.sum(Lazy(_weighted_difference, a, b, p, q)) * p.inverse / _SHRINK
    offset = q.log_total - p.log_total
    close = offset - mean < _CLOSE
    small = jnp.log1p(rows.sum(Lazy(_weighted_remainder, a, b, p, q, jnp.where(close, mean, 0))))
    y = jnp.where(close, small, offset - mean)
    y = jnp.where(p.empty & ~jnp.isnan(y), 0, y)
    saved = _Comparison(p, q, mean, jnp.where(close, mean + small, offset))
    return masked(y.squeeze(axis), where), saved


def _kl_backward(
    g: Array, saved: _Comparison, a: Array, b: Array, *, where: Array | None, axis: int
) -> tuple[Array, Array]:
    (p, q, mean, offset), (a, b) = saved, _both(a, b, where, axis)
    g = lax.expand_dims(masked(g, where), [axis])
    g = jnp.where((p.empty | q.empty) & ~jnp.isnan(offset), 0, g)
    d, weight = _difference(a, b, p, q), _exp(a, p) * p.inverse
    da = safe_mul(weight, jnp.where(d == -jnp.inf, jnp.inf, mean - d))
    log_ratio = d - offset
    near = weight * (jnp.clip(log_ratio, -1, 1) + _exp_remainder(log_ratio))
    db = jnp.where(jnp.abs(log_ratio) < _CLOSE, near, _exp(b, q) * q.inverse - weight)
    return chain(g, jnp.where(jnp.isnan(offset), offset, da)), chain(g, db)


_kl = differentiable(_kl_value, _kl_backward)


@public
def softmax_kl_divergence(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """`y = KL(p ‖ q) = Σp·log(p / q)`, for the softmaxes `p` and `q` of two sets of logits.

    The slopes are `p·(log(p / q) - y)` for `p_logits`, and `q - p` for `q_logits`. A class that
    `p` masks with -inf adds nothing; one that only `q` masks makes the divergence inf. The
    result is never negative, and keeps its digits however close the two distributions are.

    Args:
        p_logits: The logits of the distribution that weighs the classes, such as a teacher's.
        q_logits: Logits of the same classes. One of the two may broadcast to the other.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected examples.

    Examples:
        >>> logits = [1, 1, -jnp.inf]
        >>> print(jaxops.softmax_kl_divergence(logits, logits))
        0.0
    """
    op = "softmax_kl_divergence"
    a, b, shape = check.pair(op, p_logits, q_logits, ("p_logits", "q_logits"))
    axis, examples = check.class_axis(op, axis, shape)
    shapes, last = (check.shape_of(a), check.shape_of(b)), axis - len(shape)
    if shape not in shapes or any(len(s) < -last or s[last] != shape[last] for s in shapes):
        raise ValueError(
            f"{op}: `p_logits` and `q_logits` must have the same classes, and one must broadcast "
            f"to the other, got {shapes[0]} and {shapes[1]}"
        )
    mask = check.mask(op, where, examples)
    return reduce_losses(op, _kl(a, b, where=mask, axis=axis), mask, reduction)
