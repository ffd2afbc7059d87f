"""Losses that compare one probability, or its logit, with one target."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Rule
from jaxops._src.core.dtypes import DType, float_type
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.logistic import (
    exp_neg_abs,
    log1p_exp_neg_abs,
    negative_log_sigmoid,
    sigmoid_numerators,
)
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import Reduction, reduce_losses

_loss = partial(entry_by_entry, data=2, loss=True)


def _log_loss_value(p: Array, t: Array, *, dtype: DType, source: bool) -> Array:
    pole = platform.is_zero_or_one(p)
    inside = jnp.where(pole, 0.5, p)
    loss = chain(-t, jnp.log(inside)) + chain(t - 1, platform.log1m(inside))
    cap = -jnp.log(jnp.finfo(p.dtype).tiny)
    return jnp.where(pole & ~jnp.isnan(t), jnp.where(p - t == 0, 0, cap), loss)


def _off_the_poles(p: Array, dtype: DType) -> Array:
    limits = jnp.finfo(dtype)
    return jnp.where(p == 0, float(limits.tiny), jnp.where(p == 1, 1 - float(limits.eps), p))


def _log_loss_derivative(p: Array, t: Array, dtype: DType) -> Array:
    q, limit = _off_the_poles(p, dtype), 1 / float(jnp.finfo(dtype).tiny)
    derivative = jnp.clip((q - t) / (q * (1 - q)), -limit, limit)
    return jnp.where((p == t) & (p != q), 0, derivative)


def _log_loss_backward(
    g: Array, p: Array, t: Array, *, dtype: DType, source: bool
) -> tuple[Array, Array]:
    q = _off_the_poles(p, dtype)
    target_derivative = _log_loss_derivative(t, p, dtype) if source else jnp.log1p(-q) - jnp.log(q)
    return chain(g, _log_loss_derivative(p, t, dtype)), chain(g, target_derivative)


_log_loss = _loss(_log_loss_value, _log_loss_backward)


@public
def binary_log_loss(
    probs: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
    rule: Rule = "corrected",
) -> Array:
    """The log loss of probabilities: `-t·log(p) - (1 - t)·log(1 - p)`.

    The derivative for `p` is `(1 - t) / (1 - p) - t / p`, and for `t` it is `log((1 - p) / p)`.
    With `tiny` and `eps` those of the dtype of `probs`:

    - A hard target evaluates only its own term.
    - `p = t = 0` and `p = t = 1` give loss 0, and gradient 0 for `p`.
    - Any other target at `p = 0` or `p = 1` costs 87.33655 (708.39642 in float64).
    - The backward reads `p = 0` as `tiny` and `p = 1` as `1 - eps`, and clips the derivative to
      `±1 / tiny`. A cotangent of 4 or more times that derivative overflows.

    A probability that has rounded to 0 or 1 passes no gradient back to its logit. If you have the
    logits, use `sigmoid_binary_cross_entropy`.

    Args:
        probs: Probabilities in [0, 1].
        targets: Hard or soft targets that broadcast to `probs`.
        where: Selects the entries that count.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected entries.
        rule: `"source"` gives DyNet's gradient for `targets`, which is the rule for `probs`
            with its arguments swapped, and is not the derivative.

    See also:
        `sigmoid_binary_cross_entropy`

    Examples:
        >>> print(jaxops.binary_log_loss([1.0, 0.5, 0.0], 1))
        [ 0.      0.6931 87.3365]
    """
    op = "binary_log_loss"
    p = check.real(op, "probs", probs)
    t = check.fitting(op, "targets", targets, check.shape_of(p))
    mask = check.mask(op, where, check.shape_of(p))
    source = check.follows_source(op, rule)
    losses = _log_loss(p, t, where=mask, dtype=float_type(p), source=source)
    return reduce_losses(op, losses, mask, reduction)


def _binary_entropy_value(x: Array, t: Array, w: Array) -> Array:
    return safe_mul(jnp.where(x >= 0, 1 - t, -w * t), x) + (w * t + (1 - t)) * log1p_exp_neg_abs(x)


def _binary_entropy_backward(g: Array, x: Array, t: Array, w: Array) -> tuple[Array, Array, Array]:
    up, down, total = sigmoid_numerators(x)
    return (
        chain(g, ((1 - t) * up - w * t * down) / total),
        chain(g, (w - 1) * log1p_exp_neg_abs(x) - safe_mul(jnp.where(x >= 0, 1, w), x)),
        chain(g, safe_mul(t, negative_log_sigmoid(x))),
    )


_binary_entropy = _loss(_binary_entropy_value, _binary_entropy_backward)


@public
def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The log loss from logits: `pos_weight·t·softplus(-x) + (1 - t)·softplus(x)`.

    With `s = sigmoid(x)`, the derivative is `(1 - t)·s - pos_weight·t·(1 - s)`. An infinite logit
    on the side of its hard target gives loss 0 and gradient 0.

    Args:
        logits: The log-odds.
        targets: Hard or soft targets that broadcast to `logits`.
        pos_weight: The weight of the positive term, which broadcasts to `logits`.
        where: Selects the entries that count.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected entries.

    See also:
        `binary_log_loss`, `sigmoid_loss`, `sigmoid_contrastive_loss`

    Examples:
        >>> print(jaxops.sigmoid_binary_cross_entropy([jnp.inf, 0, -100], 1))
        [  0.       0.6931 100.    ]
    """
    op = "sigmoid_binary_cross_entropy"
    x = check.real(op, "logits", logits)
    t = check.fitting(op, "targets", targets, check.shape_of(x))
    w = check.fitting(op, "pos_weight", 1 if pos_weight is None else pos_weight, check.shape_of(x))
    mask = check.mask(op, where, check.shape_of(x))
    return reduce_losses(op, _binary_entropy(x, t, w, where=mask), mask, reduction)


def _miss(x: Array, t: Array, one_hot: bool) -> Array:
    """`t - sigmoid(x)`, from the nearer end of the sigmoid, times `(1 + exp(-|x|)) / 2`."""
    half = 0.5 * exp_neg_abs(x)
    miss = jnp.where(x >= 0, t - 1, t) * (0.5 + half) + jnp.where(x >= 0, half, -half)
    return jnp.where((t < 1) & ~jnp.isnan(miss), 0, miss) if one_hot else miss


def _squared_error_value(x: Array, t: Array, *, one_hot: bool) -> Array:
    miss, e = _miss(x, t, one_hot), exp_neg_abs(x)
    return miss / (0.5 + e * (1 + 0.5 * e)) * miss


def _squared_error_backward(g: Array, x: Array, t: Array, *, one_hot: bool) -> tuple[Array, Array]:
    miss, e = _miss(x, t, one_hot), exp_neg_abs(x)
    half_cube = 0.5 + e * (1.5 + e * (1.5 + 0.5 * e))  # expanded, (1 + e)³ / 2 rounds less
    return chain(g, -miss * e / half_cube), chain(g, miss / (0.5 + 0.5 * e))


def _one_sided_entropy_value(x: Array, t: Array) -> Array:
    return safe_mul(t, negative_log_sigmoid(x))


def _one_sided_entropy_backward(g: Array, x: Array, t: Array) -> tuple[Array, Array]:
    _, down, total = sigmoid_numerators(x)
    return chain(g, -t * down / total), chain(g, negative_log_sigmoid(x))


_squared_error = _loss(_squared_error_value, _squared_error_backward)
_SIGMOID_LOSSES: dict[str, Callable[..., Array]] = {
    "squared_error": partial(_squared_error, one_hot=False),
    "cross_entropy": _loss(_one_sided_entropy_value, _one_sided_entropy_backward),
    "one_hot_error": partial(_squared_error, one_hot=True),
}


@public
def sigmoid_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    loss: Literal["squared_error", "cross_entropy", "one_hot_error"],
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """A sigmoid, `s = sigmoid(x)`, fused with one of NiuTensor's losses.

    | `loss` | value | derivative for `x` |
    |---|---|---|
    | `"squared_error"` | `(t - s)² / 2` | `(s - t)·s·(1 - s)` |
    | `"cross_entropy"` | `-t·log(s)` | `-t·(1 - s)` |
    | `"one_hot_error"` | the squared error where `t >= 1`, else 0 | likewise |

    `"cross_entropy"` has no term for the negative class. For the usual binary cross
    entropy, use `sigmoid_binary_cross_entropy`.

    Args:
        logits: The input of the sigmoid.
        targets: Targets of exactly the shape of `logits`.
        loss: The loss, from the table.
        where: Selects the entries that count.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected entries.

    See also:
        `sigmoid_binary_cross_entropy`

    Examples:
        >>> print(jaxops.sigmoid_loss([-100, 0], [1, 0], loss="cross_entropy"))
        [100.   0.]
    """
    op = "sigmoid_loss"
    fused = _SIGMOID_LOSSES[check.option(op, "loss", loss, _SIGMOID_LOSSES)]
    x, t = check.real(op, "logits", logits), check.real(op, "targets", targets)
    if check.shape_of(t) != check.shape_of(x):
        raise ValueError(
            f"{op}: `targets` must have the shape of `logits`, {check.shape_of(x)}, "
            f"got {check.shape_of(t)}"
        )
    mask = check.mask(op, where, check.shape_of(x))
    return reduce_losses(op, fused(x, t, where=mask), mask, reduction)
