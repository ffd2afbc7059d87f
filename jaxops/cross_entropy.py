"""The softmax cross entropy, for class indices and for distributions."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike
from jaxops._arrays import ratio, times, wide_type, with_rank
from jaxops._autodiff import chain, compiled, differentiable
from jaxops._class_terms import Tally, Terms, logits_cotangent, penalty, tally, terms
from jaxops._exponentials import Normalizer, example_logits, peak
from jaxops._fusion import reread
from jaxops._labels import index_labels, label_weights
from jaxops._reduction import Reduction, check_reduction, reduce_losses

__all__ = ["softmax_cross_entropy"]


def _rows(where: Array | None, x: Array, axis: int) -> Array:
    return jnp.moveaxis(example_logits(x, where, axis), axis, -1)


def _class_vector(weights: Array | None, x: Array) -> Array | None:
    return None if weights is None else with_rank(weights.astype(x.dtype), x.ndim)


def _uniform_cotangent(g: Terms, whole: Tally, x: Array) -> Array | None:
    """What the class weights receive through the smoothing term."""
    if whole.smoothing is None:
        return None
    log_p = jnp.where(x == -jnp.inf, 0, Normalizer(whole.top, whole.total).log_probs(x))
    return chain(g.uniform * ratio(1.0, whole.smoothing.classes), -log_p)


def _index_value(
    where: Array | None, x: Array, labels: Array, weights: Array | None, *, axis: int, smooth: bool
) -> tuple[Terms, Tally]:
    x, top = _rows(where, x, axis), peak(_rows(where, reread(x), axis), (x.ndim - 1,))
    whole = tally(x, with_rank(labels[..., None], x.ndim), _class_vector(weights, x), smooth, top)
    return jax.tree.map(lambda term: term[..., 0], terms(whole)), whole


def _index_backward(
    g: Terms,
    whole: Tally,
    where: Array | None,
    x: Array,
    labels: Array,
    weights: Array | None,
    *,
    axis: int,
    smooth: bool,
) -> tuple[None, Array, None, Array | None]:
    x, g = _rows(where, x, axis), jax.tree.map(lambda c: c[..., None], g)
    labels = with_rank(labels[..., None], x.ndim)
    dx = logits_cotangent(g, whole, x, labels, _class_vector(weights, x))
    return None, jnp.moveaxis(dx, -1, axis), None, _uniform_cotangent(g, whole, x)


_index_terms = differentiable(_index_value, _index_backward)


def _soft_operands(
    where: Array | None, x: Array, targets: Array, weights: Array | None, axis: int
) -> tuple[Array, Array, Array, Array]:
    x = _rows(where, x, axis)
    targets = _rows(where, targets.astype(x.dtype), axis)
    vector = with_rank(
        jnp.ones((), x.dtype) if weights is None else weights.astype(x.dtype), x.ndim
    )
    return x, targets, vector, jnp.full((1,) * x.ndim, -1)  # a label that names no class


def _soft_value(
    where: Array | None, x: Array, targets: Array, weights: Array | None, *, axis: int, smooth: bool
) -> tuple[Terms, tuple[Tally, Array]]:
    x, targets, vector, no_label = _soft_operands(where, x, targets, weights, axis)
    whole = tally(x, no_label, vector, smooth)
    log_p = Normalizer(whole.top, whole.total).log_probs(x)
    surprise = times(targets * vector, -log_p).sum(-1, keepdims=True)
    mass = (targets * vector).sum(-1, keepdims=True)
    found = terms(whole)._replace(surprise=surprise)
    return jax.tree.map(lambda term: term[..., 0], found), (whole, mass)


def _soft_backward(
    g: Terms,
    saved: tuple[Tally, Array],
    where: Array | None,
    x: Array,
    targets: Array,
    weights: Array | None,
    *,
    axis: int,
    smooth: bool,
) -> tuple[None, Array, Array, Array]:
    (whole, mass), g = saved, jax.tree.map(lambda c: c[..., None], g)
    x, targets, vector, no_label = _soft_operands(where, x, targets, weights, axis)
    push = jnp.where(whole.total == 0, 0, g.surprise)
    dx = logits_cotangent(g._replace(surprise=chain(push, mass)), whole, x, no_label, vector)
    dx -= chain(push, targets * vector)
    log_p = Normalizer(whole.top, whole.total).log_probs(x)
    dtargets, dweights = chain(push, times(vector, -log_p)), chain(push, times(targets, -log_p))
    if (through_smoothing := _uniform_cotangent(g, whole, x)) is not None:
        dweights += through_smoothing
    return None, jnp.moveaxis(dx, -1, axis), jnp.moveaxis(dtargets, -1, axis), dweights


_soft_terms = differentiable(_soft_value, _soft_backward)


@compiled
def _cross_entropy(
    where: Array | None,
    x: Array,
    labels: Array,
    weights: Array | None,
    smoothing: Array,
    z: Array,
    *,
    axis: int,
    smooth: bool,
    reduction: str,
) -> Array:
    dtype, soft = wide_type(x), labels.ndim == x.ndim
    weights = None if weights is None else weights.astype(dtype)  # two gradients, one rounding
    rule = _soft_terms if soft else _index_terms
    found = rule(where, x, labels, weights, axis=axis, smooth=smooth)
    weight = jnp.ones((), dtype) if soft else label_weights(labels, x.shape[axis], dtype, weights)
    losses = penalty(where, *found, weight, smoothing, z)
    shares = None if weights is None else weight
    return reduce_losses("softmax_cross_entropy", losses, where, reduction, shares)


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
    """The cross entropy `-Σt·log(p)` of `p = softmax(logits)`, with the slope `p·Σt - t`.

    Mask a class with a logit of -inf. It costs nothing unless the target puts weight on it,
    and then the loss is inf. A row of -inf has gradient 0. Weights, smoothing and the mean
    follow PyTorch's `cross_entropy`.

    Args:
        logits: The logits.
        labels: Class indices, with one axis fewer than `logits`, or distributions, of the same
            rank. An index out of range raises a `ValueError` if it is concrete, and gives NaN
            if it is traced. It never wraps around.
        axis: The axis of the classes. The last is the fastest; another costs a transpose.
        where: Selects the examples that count; it has no class axis.
        ignore_index: An index whose examples are left out, as by `where`.
        class_weights: A weight for each class, which multiplies its share of the target.
        label_smoothing: The share of the target that is spread evenly over the classes that
            are not masked.
        z_loss: Adds this multiple of `logsumexp(logits)²`.
        reduction: `"none"`, `"sum"` or `"mean"`. With indices and `class_weights`, the mean
            divides by the sum of the selected labels' weights, and otherwise by their number.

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
        mask,
        x,
        targets,
        class_weights,
        check.scalar(op, "label_smoothing", label_smoothing, 0, 1),
        check.scalar(op, "z_loss", z_loss),
        axis=axis,
        smooth=not check.is_plain(label_smoothing, 0),
        reduction=check_reduction(op, reduction),
    )
