"""Entropy and KL divergence of distributions that are given by their logits."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike
from jaxops._arrays import masked, times, wide_type, with_rank
from jaxops._autodiff import chain, differentiable
from jaxops._exponentials import Normalizer, example_logits, normalizer, peak
from jaxops._reduction import Reduction, reduce_losses

__all__ = ["softmax_entropy", "softmax_kl_divergence"]


def _normalizer(x: Array, axis: int) -> Normalizer:
    return normalizer(x, peak(x, (axis,)), (axis,))


def _entropy_value(
    where: Array | None, x: Array, *, axis: int
) -> tuple[Array, tuple[Normalizer, Array]]:
    x = example_logits(x, where, axis)
    rows = _normalizer(x, axis)
    entropy = times(rows.probs(x), -rows.log_probs(x)).sum(axis, keepdims=True)
    return masked(entropy.squeeze(axis), where), (rows, entropy)


def _entropy_backward(
    g: Array, saved: tuple[Normalizer, Array], where: Array | None, x: Array, *, axis: int
) -> tuple[None, Array]:
    (rows, entropy), x = saved, example_logits(x, where, axis)
    g = lax.expand_dims(masked(g, where), [axis])
    return None, chain(g, -times(rows.probs(x), rows.log_probs(x) + entropy))


_entropy = differentiable(_entropy_value, _entropy_backward)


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
    return reduce_losses(op, _entropy(mask, x, axis=axis), mask, reduction)


_Saved = tuple[Normalizer, Normalizer, Array]


def _both(where: Array | None, a: Array, b: Array, axis: int) -> tuple[Array, Array]:
    dtype = wide_type(a, b)
    a, b = with_rank(a.astype(dtype), b.ndim), with_rank(b.astype(dtype), a.ndim)
    return example_logits(a, where, axis), example_logits(b, where, axis)


def _log_ratio(a: Array, b: Array, p: Normalizer, q: Normalizer) -> Array:
    """`log(p / q)`, and 0 for a class that `p` rules out."""
    log_p, log_q = p.log_probs(a), q.log_probs(b)
    return jnp.where((log_p == -jnp.inf) & ~jnp.isnan(log_q), 0, log_p - log_q)


def _kl_value(where: Array | None, a: Array, b: Array, *, axis: int) -> tuple[Array, _Saved]:
    a, b = _both(where, a, b, axis)
    p, q = _normalizer(a, axis), _normalizer(b, axis)
    log_ratio = _log_ratio(a, b, p, q)
    # Where q rules out a class the divergence is inf, even if p has underflowed there.
    terms = jnp.where(log_ratio == jnp.inf, jnp.inf, times(p.probs(a), log_ratio))
    divergence = terms.sum(axis, keepdims=True)
    return masked(divergence.squeeze(axis), where), (p, q, divergence)


def _kl_backward(
    g: Array, saved: _Saved, where: Array | None, a: Array, b: Array, *, axis: int
) -> tuple[None, Array, Array]:
    (p, q, divergence), (a, b) = saved, _both(where, a, b, axis)
    g = lax.expand_dims(masked(g, where), [axis])
    g = jnp.where(((p.total == 0) | (q.total == 0)) & ~jnp.isnan(divergence), 0, g)
    log_ratio = _log_ratio(a, b, p, q)
    excess = jnp.where(log_ratio == jnp.inf, jnp.inf, log_ratio - divergence)
    return None, chain(g, times(p.probs(a), excess)), chain(g, q.probs(b) - p.probs(a))


_kl = differentiable(_kl_value, _kl_backward)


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
    `p` masks with -inf adds nothing; one that only `q` masks makes the divergence inf.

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
    return reduce_losses(op, _kl(mask, a, b, axis=axis), mask, reduction)
