"""Entropy and divergences of distributions that are given by their logits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.dtypes import wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics.exponentials import (
    LogitStats,
    entropy,
    entropy_slope,
    example_logits,
    gap_sum,
    logit_stats,
)
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.slices import Lazy, Slices
from jaxops._src.ops.losses import comparison
from jaxops._src.ops.losses.comparison import CLOSE, JS, difference, exp, exp_remainder
from jaxops._src.ops.losses.reduction import Reduction, reduce_losses


def _entropy_value(
    x: Array, *, where: Array | None, axis: int
) -> tuple[Array, tuple[LogitStats, Array]]:
    x = example_logits(x, where, axis)
    stats = logit_stats(x, (axis,))
    gaps = gap_sum(x, stats.row_max, axis)
    return masked(entropy(stats, gaps).squeeze(axis), where), (stats, gaps)


def _entropy_backward(
    g: Array, saved: tuple[LogitStats, Array], x: Array, *, where: Array | None, axis: int
) -> tuple[Array]:
    g = lax.expand_dims(masked(g, where), [axis])
    return (chain(g, entropy_slope(example_logits(x, where, axis), *saved)),)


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


def _weighted_difference(a: Array, b: Array, p: LogitStats, q: LogitStats) -> Array:
    # Where q rules out a class the divergence is inf, even if p has underflowed there.
    d = difference(a, b, p, q)
    return jnp.where(d == -jnp.inf, d, exp(a, p) * (d * _SHRINK))


def _weighted_remainder(a: Array, b: Array, p: LogitStats, q: LogitStats, mean: Array) -> Array:
    u, weight = difference(a, b, p, q, mean), exp(a, p) * p.inverse
    weighted_exp = exp(b, q) * (jnp.exp(-mean) * p.inverse)
    return jnp.where(jnp.abs(u) < CLOSE, weight * exp_remainder(u), weighted_exp - weight * (1 + u))


def _kl_value(a: Array, b: Array, *, where: Array | None, axis: int) -> tuple[Array, _Comparison]:
    dtype, (a, b) = wide_type(a, b), _both(a, b, where, axis)
    rows = Slices(a, (axis,), dtype=dtype)
    p, q = comparison.stats(rows), comparison.stats(Slices(b, (axis,), dtype=dtype))
    mean = rows.sum(Lazy(_weighted_difference, a, b, p, q)) * p.inverse / _SHRINK
    offset = q.log_total - p.log_total
    close = offset - mean < CLOSE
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
    d, weight = difference(a, b, p, q), exp(a, p) * p.inverse
    da = safe_mul(weight, jnp.where(d == -jnp.inf, jnp.inf, mean - d))
    log_ratio = d - offset
    near = weight * (jnp.clip(log_ratio, -1, 1) + exp_remainder(log_ratio))
    db = jnp.where(jnp.abs(log_ratio) < CLOSE, near, exp(b, q) * q.inverse - weight)
    return chain(g, jnp.where(jnp.isnan(offset), offset, da)), chain(g, db)


_kl = differentiable(_kl_value, _kl_backward)


def _divergence(
    op: str, rule: Any, p_logits: Any, q_logits: Any, axis: Any, where: Any, reduction: Any
) -> Array:
    a, b, shape = check.pair(op, p_logits, q_logits, ("p_logits", "q_logits"))
    axis, examples = check.class_axis(op, axis, shape)
    shapes, last = (check.shape_of(a), check.shape_of(b)), axis - len(shape)
    if shape not in shapes or any(len(s) < -last or s[last] != shape[last] for s in shapes):
        raise ValueError(
            f"{op}: `p_logits` and `q_logits` must have the same classes, and one must broadcast "
            f"to the other, got {shapes[0]} and {shapes[1]}"
        )
    mask = check.mask(op, where, examples)
    return reduce_losses(op, rule(a, b, where=mask, axis=axis), mask, reduction)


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
    return _divergence("softmax_kl_divergence", _kl, p_logits, q_logits, axis, where, reduction)


def _js_value(a: Array, b: Array, *, where: Array | None, axis: int) -> tuple[Array, Any]:
    dtype, (a, b) = wide_type(a, b), _both(a, b, where, axis)
    p, q = (comparison.stats(Slices(x, (axis,), dtype=dtype)) for x in (a, b))
    saved = (p, q, JS.sums(a, b, p, q, axis))
    return masked(JS.value(*saved).squeeze(axis), where), saved


def _js_backward(
    g: Array, saved: Any, a: Array, b: Array, *, where: Array | None, axis: int
) -> tuple[Array, Array]:
    return JS.backward(lax.expand_dims(masked(g, where), [axis]), *_both(a, b, where, axis), *saved)


_js = differentiable(_js_value, _js_backward)


@public
def softmax_js_divergence(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The Jensen-Shannon divergence `(KL(p ‖ m) + KL(q ‖ m)) / 2`, with `m = (p + q) / 2`.

    `p` and `q` are the softmaxes of the logits. The slope for `p_logits` is
    `p·(log(p / m) - KL(p ‖ m)) / 2`, and likewise for `q_logits`. The result lies between 0 and
    `log(2)`, also where either side masks classes with -inf; a row of -inf alone gives 0.

    Args:
        p_logits: The logits of one distribution.
        q_logits: Logits of the same classes. One of the two may broadcast to the other.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected examples.

    Examples:
        >>> print(f"{jaxops.softmax_js_divergence([0, 1, -130], [1, 0, -140]):.6f}")
        0.110944
    """
    return _divergence("softmax_js_divergence", _js, p_logits, q_logits, axis, where, reduction)
