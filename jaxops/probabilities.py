"""From logits to probabilities: softmax, its logarithm, and its normaliser."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike, Axis
from jaxops._arrays import Axes, drop_axes, float_type, masked, restore_axes, widen
from jaxops._autodiff import chain, differentiable
from jaxops._exponentials import Normalizer, normalizer, peak
from jaxops._fusion import reread

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _logits(x: Array, where: Array | None) -> Array:
    return masked(widen(x), where, -jnp.inf)


def _normalizer(x: Array, where: Array | None, axes: Axes) -> Normalizer:
    return normalizer(_logits(x, where), peak(_logits(reread(x), where), axes), axes)


def _apply(
    rule: Callable[..., Array], op: str, x: Any, axis: Any, where: Any, **rest: Any
) -> Array:
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    return rule(check.mask(op, where, shape), x, axes=check.axes(op, axis, len(shape)), **rest)


def _probabilities(x: Array, where: Array | None, axes: Axes) -> Array:
    # Clamps give the limits at ±inf here, as a select would split XLA:CPU's one pass in four.
    x = _logits(x, where)
    largest = jnp.finfo(x.dtype).max
    x = jnp.minimum(x, largest)
    e = jnp.exp(x - jnp.maximum(peak(x, axes), -largest))
    return masked(e / jnp.maximum(e.sum(axes, keepdims=True), 0.5), where)


def _softmax_value(where: Array | None, x: Array, *, axes: Axes) -> tuple[Array, None]:
    return _probabilities(x, where, axes).astype(float_type(x)), None


def _softmax_backward(
    g: Array, _: None, where: Array | None, x: Array, *, axes: Axes
) -> tuple[None, Array]:
    g, p = masked(widen(g), where), _probabilities(x, where, axes)
    return None, masked(p * (g - (g * p).sum(axes, keepdims=True)), where)


_softmax = differentiable(_softmax_value, _softmax_backward)


def softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`y = exp(x) / Σexp(x)`, with the backward rule `y·(g - Σ(g·y))`.

    A row that is fully masked, or all -inf, gives 0 with gradient 0. Entries of inf share
    all the probability.

    Args:
        x: The logits.
        axis: The axes that make up one distribution; `None` is all of them.
        where: Selects the entries that count. The others have probability 0.

    Examples:
        >>> print(jaxops.softmax([[1, 1, -jnp.inf], [-jnp.inf] * 3]))
        [[0.5 0.5 0. ]
         [0.  0.  0. ]]
    """
    return _apply(_softmax, "softmax", x, axis, where)


def _log_softmax_value(where: Array | None, x: Array, *, axes: Axes) -> tuple[Array, Normalizer]:
    rows = _normalizer(x, where, axes)
    y = rows.log_probs(_logits(reread(x), where))
    return masked(y, where, -jnp.inf).astype(float_type(x)), rows


def _log_softmax_backward(
    g: Array, rows: Normalizer, where: Array | None, x: Array, *, axes: Axes
) -> tuple[None, Array]:
    total = masked(widen(reread(g)), where).sum(axes, keepdims=True)
    dx = widen(g) - rows.probs(_logits(x, where)) * total
    return None, masked(jnp.where(rows.total == 0, 0, dx), where)


_log_softmax = differentiable(_log_softmax_value, _log_softmax_backward)


def log_softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`y = x - logsumexp(x)`, with the backward rule `g - exp(y)·Σg`.

    Masked entries come out as -inf. A row that is fully masked, or all -inf, has gradient 0.
    The arguments are those of `softmax`.

    Examples:
        >>> print(jaxops.log_softmax([1, 1, jnp.nan], where=[True, True, False]))
        [-0.6931 -0.6931    -inf]
    """
    return _apply(_log_softmax, "log_softmax", x, axis, where)


def _logsumexp_value(
    where: Array | None, x: Array, *, axes: Axes, keepdims: bool
) -> tuple[Array, Normalizer]:
    rows = _normalizer(x, where, axes)
    return drop_axes(rows.logsumexp, axes, keepdims).astype(float_type(x)), rows


def _logsumexp_backward(
    g: Array, rows: Normalizer, where: Array | None, x: Array, *, axes: Axes, keepdims: bool
) -> tuple[None, Array]:
    g = jnp.where(rows.total == 0, 0, restore_axes(g, axes, keepdims))
    return None, masked(chain(g, rows.probs(_logits(x, where))), where)


_logsumexp = differentiable(_logsumexp_value, _logsumexp_backward)


def logsumexp(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """`log(Σexp(x))`, with the backward rule `g·softmax(x)`.

    A row that is empty, fully masked or all -inf gives -inf with gradient 0.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.

    Examples:
        >>> print(*jax.value_and_grad(jaxops.logsumexp)(jnp.full(2, -jnp.inf)))
        -inf [0. 0.]
    """
    keepdims = check.flag("logsumexp", "keepdims", keepdims)
    return _apply(_logsumexp, "logsumexp", x, axis, where, keepdims=keepdims)
