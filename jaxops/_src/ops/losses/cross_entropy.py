"""The softmax cross entropy, for class indices and for distributions."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import along, other_axes, with_rank
from jaxops._src.core.dtypes import wide_type
from jaxops._src.core.rule import chain, compiled, differentiable, public
from jaxops._src.numerics.exponentials import example_logits
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.ops.losses.class_terms import (
    Factors,
    Terms,
    check_factors,
    example_losses,
    logits_cotangent,
    terms,
)
from jaxops._src.ops.losses.labels import index_labels, label_weights
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, reduce_losses
from jaxops._src.ops.losses.summary import Summary, summarize


def _class_vector(weights: Array | None, x: Array, axis: int) -> Array | None:
    return None if weights is None else along(weights, (axis,), x.ndim)


def _per_example(x: Array, ndim: int, axis: int) -> Array:
    """Gives a number for each example the axis of the classes, at length 1."""
    return lax.expand_dims(with_rank(x, ndim - 1), [axis])


def _through_smoothing(g: Terms, whole: Summary, x: Array, axis: int) -> Array | None:
    """What the class weights receive through the smoothing term."""
    if whole.smoothing is None:
        return None
    log_p = jnp.where(x == -jnp.inf, 0, whole.stats.log_probs(x))
    spread = g.uniform * safe_div(1.0, whole.smoothing.classes)
    return chain(spread, -log_p).sum(other_axes((axis,), x.ndim))


def _index_value(
    x: Array, weights: Array | None, *, labels: Array, where: Array | None, axis: int, smooth: bool
) -> tuple[Terms, Summary]:
    x, labels = example_logits(x, where, axis), _per_example(labels, x.ndim, axis)
    whole = summarize(x, labels, axis, smooth=smooth, weights=_class_vector(weights, x, axis))
    return jax.tree.map(lambda term: term.squeeze(axis), terms(whole)), whole


def _index_backward(
    g: Terms,
    whole: Summary,
    x: Array,
    weights: Array | None,
    *,
    labels: Array,
    where: Array | None,
    axis: int,
    smooth: bool,
) -> tuple[Array, Array | None]:
    g, labels = jax.tree.map(lambda c: _per_example(c, x.ndim, axis), (g, labels))
    x = example_logits(x, where, axis)
    dx = logits_cotangent(g, whole, x, labels, axis, _class_vector(weights, x, axis))
    return dx, _through_smoothing(g, whole, x, axis)


_index_terms = differentiable(_index_value, _index_backward)


def _soft_operands(
    x: Array, targets: Array, weights: Array | None, where: Array | None, axis: int
) -> tuple[Array, Array, Array]:
    dtype = wide_type(x)
    vector = along(jnp.ones((), dtype) if weights is None else weights, (axis,), x.ndim)
    targets = example_logits(targets, where, axis).astype(dtype)
    return example_logits(x, where, axis), targets, vector


def _soft_value(
    x: Array, targets: Array, weights: Array | None, *, where: Array | None, axis: int, smooth: bool
) -> tuple[Terms, tuple[Summary, Array]]:
    x, t, w = _soft_operands(x, targets, weights, where, axis)
    whole = summarize(x, None, axis, smooth=smooth, weights=w)
    nll = safe_mul(t * w, -whole.stats.log_probs(x)).sum(axis, keepdims=True)
    found = jax.tree.map(lambda term: term.squeeze(axis), terms(whole)._replace(nll=nll))
    return found, (whole, (t * w).sum(axis, keepdims=True))


def _soft_backward(
    g: Terms,
    saved: tuple[Summary, Array],
    x: Array,
    targets: Array,
    weights: Array | None,
    *,
    where: Array | None,
    axis: int,
    smooth: bool,
) -> tuple[Array, Array, Array]:
    (whole, mass), g = saved, jax.tree.map(lambda c: _per_example(c, x.ndim, axis), g)
    x, t, w = _soft_operands(x, targets, weights, where, axis)
    push, log_p = jnp.where(whole.stats.empty, 0, g.nll), whole.stats.log_probs(x)
    without_nll, no_label = g._replace(nll=jnp.zeros_like(push)), jnp.full((1,) * x.ndim, -1)
    dx = logits_cotangent(without_nll, whole, x, no_label, axis, w)
    dx += chain(push, whole.stats.excess(x, t * w, mass))
    dweights = chain(push, safe_mul(t, -log_p)).sum(other_axes((axis,), x.ndim))
    if (through_smoothing := _through_smoothing(g, whole, x, axis)) is not None:
        dweights += through_smoothing
    return dx, chain(push, safe_mul(w, -log_p)), dweights


_soft_terms = differentiable(_soft_value, _soft_backward)


@compiled
def _cross_entropy(
    x: Array,
    targets: Array,
    weights: Array | None,
    factors: Factors,
    *,
    where: Array | None,
    axis: int,
    smooth: bool,
    reduction: str,
) -> Array:
    dtype = wide_type(x)
    weights = None if weights is None else weights.astype(dtype)  # two gradients, one rounding
    if targets.ndim == x.ndim:
        found = _soft_terms(x, targets, weights, where=where, axis=axis, smooth=smooth)
        weight = jnp.ones((), dtype)
    else:
        found = _index_terms(x, weights, labels=targets, where=where, axis=axis, smooth=smooth)
        weight = label_weights(targets, x.shape[axis], dtype, where, weights)
    losses = example_losses(found, weight, factors, where=where)
    shares = None if weights is None else weight
    return reduce_losses("softmax_cross_entropy", losses, where, reduction, shares)


@public
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    reduction: Reduction = "none",
) -> Array:
    """The cross entropy `-Σt·log(p)` of `p = softmax(logits)`, with the derivative `p·Σt - t`.

    Mask a class with a logit of -inf. It costs nothing unless the target puts weight on it,
    and then the loss is inf. A row of -inf has gradient 0. Weights, smoothing and the mean
    follow PyTorch's `cross_entropy`.

    Args:
        logits: The logits.
        labels: Class indices, with one axis fewer than `logits`, or distributions, of the same
            rank. An index out of range raises a `ValueError` if it is concrete, and gives NaN
            if it is traced. It never wraps around.
        axis: The axis of the classes.
        where: Selects the examples that count; it has no class axis.
        ignore_index: An index whose examples are left out, as by `where`.
        class_weights: A weight for each class, which multiplies its share of the target.
        label_smoothing: The share of the target that is spread evenly over the classes that
            are not masked.
        z_loss: Adds this multiple of `logsumexp(logits)²`.
        reduction: `"none"`, `"sum"` or `"mean"`. With indices and `class_weights`, the mean
            divides by the sum of the selected labels' weights, and otherwise by their number.

    See also:
        `linear_cross_entropy`, `softmax_kl_divergence`

    Examples:
        >>> logits = [[1, 1, -jnp.inf], [jnp.nan, 0, 0]]
        >>> print(jaxops.softmax_cross_entropy(logits, [0, -100], ignore_index=-100))
        [0.6931 0.    ]
    """
    op = "softmax_cross_entropy"
    x = check.real(op, "logits", logits)
    axis, examples = check.class_axis(op, axis, check.shape_of(x))
    classes = x.shape[axis]
    targets = check.as_array(op, "labels", labels, "class indices or distributions")
    if targets.ndim < x.ndim:
        targets, mask = index_labels(op, targets, examples, classes, where, ignore_index)
    elif targets.ndim > x.ndim or targets.shape[axis] != classes:
        raise ValueError(
            f"{op}: `labels` must be indices of shape {examples} or distributions of shape "
            f"{x.shape}, got {targets.shape}"
        )
    elif ignore_index is not None:
        raise ValueError(f"{op}: `ignore_index` must be None with distributions; use `where`")
    else:
        targets, mask = (
            check.fitting(op, "labels", targets, x.shape),
            check.mask(op, where, examples),
        )
    if class_weights is not None:
        meaning = "one weight for each class"
        class_weights = check.parameter(op, "class_weights", class_weights, (classes,), meaning)
    return _cross_entropy(
        x,
        targets,
        class_weights,
        check_factors(op, label_smoothing, z_loss),
        where=mask,
        axis=axis,
        smooth=not check.is_plain(label_smoothing, 0),
        reduction=check_reduction(op, reduction),
    )
