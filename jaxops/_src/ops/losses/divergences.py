"""Entropy and divergences of distributions that are given by their logits."""

import numbers
from typing import Any

import jax
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import masked, one_or_nan, with_rank
from jaxops._src.core.dtypes import DType, wide_type, widen
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.numerics.exponentials import (
    LogitStats,
    entropy,
    entropy_derivative,
    example_logits,
    gap_sum,
    logit_stats,
)
from jaxops._src.ops.losses import comparison
from jaxops._src.ops.losses.comparison import JS, KL, Divergence, Pair, Sums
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
    return (chain(g, entropy_derivative(example_logits(x, where, axis), *saved)),)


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

    See also:
        `linear_token_stats`, `softmax_kl_divergence`

    Examples:
        >>> print(f"{jaxops.softmax_entropy([1, 1, -jnp.inf]):.4f}")
        0.6931
    """
    op = "softmax_entropy"
    x = check.real(op, "logits", logits)
    axis, examples = check.class_axis(op, axis, check.shape_of(x))
    mask = check.mask(op, where, examples)
    return reduce_losses(op, _entropy(x, where=mask, axis=axis), mask, reduction)


def check_js(op: str, beta: Any) -> JS:
    """The JS divergence, from what the user passed. An array outside its range gives NaN."""
    x = check.scalar(op, "beta", beta)
    if not isinstance(beta, numbers.Real):
        return JS(_inside_or_nan(x))
    if not 0 < x < 1:
        raise ValueError(
            f"{op}: `beta` must lie strictly between 0 and 1, got {beta}; the limits there are "
            "multiples of the two KL divergences"
        )
    return JS(x)


@compiled
def _inside_or_nan(beta: Array) -> Array:
    beta = widen(beta)
    return beta * one_or_nan((beta > 0) & (beta < 1), beta)


def _both(a: Array, b: Array, where: Array | None, axis: int) -> tuple[Array, Array]:
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    return example_logits(a, where, axis), example_logits(b, where, axis)


def _cast(divergence: Divergence, dtype: DType) -> Divergence:
    return jax.tree.map(lambda x: x.astype(dtype), divergence)


def _divergence_value(
    a: Array, b: Array, divergence: Divergence, *, where: Array | None, axis: int
) -> tuple[Array, tuple[Pair, Sums]]:
    dtype, (a, b) = wide_type(a, b), _both(a, b, where, axis)
    pair = comparison.normalize(a, b, axis, dtype)
    total = comparison.sums(_cast(divergence, dtype), a, b, pair, axis)
    return masked(comparison.value(pair, total).squeeze(axis), where), (pair, total)


def _divergence_backward(
    g: Array,
    saved: tuple[Pair, Sums],
    a: Array,
    b: Array,
    divergence: Divergence,
    *,
    where: Array | None,
    axis: int,
) -> tuple[Array, Array, Divergence]:
    g = lax.expand_dims(masked(g, where), [axis])
    return comparison.backward(_cast(divergence, g.dtype), g, *_both(a, b, where, axis), *saved)


_compare = differentiable(_divergence_value, _divergence_backward)


def _divergence(
    op: str, kind: Divergence, p_logits: Any, q_logits: Any, axis: Any, where: Any, reduction: Any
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
    return reduce_losses(op, _compare(a, b, kind, where=mask, axis=axis), mask, reduction)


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

    The derivatives are `p·(log(p / q) - y)` for `p_logits`, and `q - p` for `q_logits`. A class
    that `p` masks with -inf adds nothing; one that only `q` masks makes the divergence inf. The
    result is never negative, and keeps its digits however close the two distributions are.

    Args:
        p_logits: The logits of the distribution that weighs the classes, such as a teacher's.
        q_logits: Logits of the same classes. One of the two may broadcast to the other.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected examples.

    See also:
        `softmax_js_divergence`, `softmax_cross_entropy`, `linear_distillation_loss`

    Examples:
        >>> logits = [1, 1, -jnp.inf]
        >>> print(jaxops.softmax_kl_divergence(logits, logits))
        0.0
    """
    return _divergence("softmax_kl_divergence", KL(), p_logits, q_logits, axis, where, reduction)


@public
def softmax_js_divergence(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    beta: ArrayLike = 0.5,
    axis: int = -1,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The Jensen-Shannon divergence `beta·KL(p ‖ m) + (1 - beta)·KL(q ‖ m)`.

    `p` and `q` are the softmaxes of the logits, and `m = beta·p + (1 - beta)·q`. The derivative for
    `p_logits` is `beta·p·(log(p / m) - KL(p ‖ m))`, and likewise for `q_logits`. The result lies
    between 0 and `log(2)`, also where either side masks classes with -inf; a row of -inf alone
    gives 0.

    Args:
        p_logits: The logits of one distribution, such as a teacher's.
        q_logits: Logits of the same classes. One of the two may broadcast to the other.
        beta: The share of `p` in the mixture, strictly between 0 and 1. Near 0 the result is about
            `beta·KL(p ‖ q)`, and near 1 about `(1 - beta)·KL(q ‖ p)`.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected examples.

    See also:
        `softmax_kl_divergence`, `linear_distillation_loss`

    Examples:
        >>> print(f"{jaxops.softmax_js_divergence([0, 1, -130], [1, 0, -140]):.6f}")
        0.110944
    """
    op = "softmax_js_divergence"
    return _divergence(op, check_js(op, beta), p_logits, q_logits, axis, where, reduction)
