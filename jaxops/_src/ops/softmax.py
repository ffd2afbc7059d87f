"""From logits to probabilities: softmax, its logarithm, and its normaliser."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, drop_axes, masked, restore_axes, with_rank
from jaxops._src.core.dtypes import float_type, widen
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import LogitStats, logit_stats, shifted
from jaxops._src.numerics.guarded import finite


def _logits(x: Array, where: Array | None) -> Array:
    return masked(x.astype(float_type(x)), where, -jnp.inf)


def _apply(
    rule: Callable[..., Array], op: str, x: Any, axis: Any, where: Any, **rest: Any
) -> Array:
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    return rule(
        x, where=check.mask(op, where, shape), axes=check.axes(op, axis, len(shape)), **rest
    )


def _gaps(x: Array, where: Array | None, axes: Axes) -> Array:
    """The logits less their maximum, with inf read as the largest number.

    With clamps for the limits at ±inf, and no selects, an op on them is one kernel everywhere.
    """
    x = widen(_logits(x, where))
    largest = jnp.finfo(x.dtype).max
    x = jnp.minimum(x, largest)
    row_max = lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf)
    return x - jnp.maximum(row_max, -largest)


def _probabilities(x: Array, where: Array | None, axes: Axes) -> Array:
    e = jnp.exp(_gaps(x, where, axes))
    return masked(e / jnp.maximum(e.sum(axes, keepdims=True), 0.5), where)


def _softmax_value(x: Array, *, where: Array | None, axes: Axes) -> tuple[Array, None]:
    return _probabilities(x, where, axes).astype(float_type(x)), None


def _softmax_backward(
    g: Array, _: None, x: Array, *, where: Array | None, axes: Axes
) -> tuple[Array]:
    g, p = masked(widen(g), where), _probabilities(x, where, axes)
    # The mean is taken off twice. Where one `p` is nearly 1, the first leaves only rounding.
    for _pass in range(2):
        g -= (g * p).sum(axes, keepdims=True)
    return (masked(p * g, where),)


_softmax = differentiable(_softmax_value, _softmax_backward)


@public
def softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`y = exp(x) / Σexp(x)`, with the backward rule `y·(g - Σ(g·y))`.

    A row that is fully masked, or all -inf, gives 0 with gradient 0. Entries of inf share
    all the probability.

    Args:
        x: The logits.
        axis: The axes that make up one distribution; `None` is all of them.
        where: Selects the entries that count. The others have probability 0.

    See also:
        `log_softmax`, `logsumexp`, `softmax_entropy`

    Examples:
        >>> print(jaxops.softmax([[1, 1, -jnp.inf], [-jnp.inf] * 3]))
        [[0.5 0.5 0. ]
         [0.  0.  0. ]]
    """
    return _apply(_softmax, "softmax", x, axis, where)


def _exponentials(gaps: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """`exp(gaps)`, how many of them are 1, and the sum of the others, which keeps its digits."""
    e = jnp.exp(gaps)
    leaders, rest = (part.sum(axes, keepdims=True) for part in (jnp.floor(e), e - jnp.floor(e)))
    return e, leaders, rest


def _log_softmax_value(x: Array, *, where: Array | None, axes: Axes) -> tuple[Array, None]:
    gaps = _gaps(x, where, axes)
    _, leaders, rest = _exponentials(gaps, axes)
    # Below an inf the gaps are finite, and must overflow.
    has_inf = lax.stop_gradient(_logits(x, where)).max(axes, keepdims=True, initial=0) == jnp.inf
    gaps *= jnp.where(has_inf, jnp.finfo(gaps.dtype).max, 1)
    y = gaps - jnp.log1p(jnp.maximum(leaders - 1, 0) + rest)
    return masked(y, where, -jnp.inf).astype(float_type(x)), None


def _log_softmax_backward(
    g: Array, _: None, x: Array, *, where: Array | None, axes: Axes
) -> tuple[Array]:
    e, leaders, rest = _exponentials(_gaps(platform.for_another_pass(x, g), where, axes), axes)
    g = masked(widen(g), where)
    inverse = jnp.minimum(leaders, 1) / jnp.maximum(leaders + rest, 0.5)  # 0 for an empty row
    # `g - e·Σg / (leaders + rest)`, in an order that does not cancel where one `p` is nearly 1.
    dx = g * (rest * inverse) - (e * g.sum(axes, keepdims=True) - g * leaders) * inverse
    return (masked(dx, where),)


_log_softmax = differentiable(_log_softmax_value, _log_softmax_backward)


@public
def log_softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`y = x - logsumexp(x)`, with the backward rule `g - exp(y)·Σg`.

    Masked entries come out as -inf. A row that is fully masked, or all -inf, has gradient 0.
    The arguments are those of `softmax`.

    See also:
        `softmax`, `logsumexp`, `softmax_cross_entropy`

    Examples:
        >>> print(jaxops.log_softmax([1, 1, jnp.nan], where=[True, True, False]))
        [-0.6931 -0.6931    -inf]
    """
    return _apply(_log_softmax, "log_softmax", x, axis, where)


def _logsumexp_value(
    x: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, LogitStats]:
    stats = logit_stats(_logits(x, where), axes)
    return drop_axes(stats.logsumexp, axes, keepdims).astype(float_type(x)), stats


def _logsumexp_backward(
    g: Array, stats: LogitStats, x: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array]:
    g = jnp.where(stats.empty, 0, restore_axes(g, axes, keepdims))
    return (masked(chain(g, stats.probs(_logits(x, where))), where),)


_logsumexp = differentiable(_logsumexp_value, _logsumexp_backward)


class _Weighted(NamedTuple):
    """A row's sum of `w·exp(x)`. Its derivatives must not pass through `log(w)`."""

    top: Array
    """The largest `x` that has a weight, as a constant."""
    stats: LogitStats
    """Of `x - top + log(w)`."""


def _operands(x: Array, weights: Array, where: Array | None) -> tuple[Array, Array]:
    x = widen(_logits(x, where))
    return x, masked(with_rank(weights.astype(x.dtype), x.ndim), where)


def _root_of_exp(x: Array, top: Array, row_max: Array) -> Array:
    """The root of a term without its weight, whose square may be out of range."""
    ceiling = math.log(jnp.finfo(x.dtype).max)
    return jnp.exp((shifted(x, top) - jnp.clip(row_max, -2 * ceiling, ceiling)) / 2)


def _term(weights: Array, root: Array) -> Array:
    root = jnp.where((weights == 0) & (root == jnp.inf), 0, root)
    return finite(weights) * root * root


def _weighted_value(
    x: Array, weights: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, _Weighted]:
    z, w = _operands(x, weights, where)
    counted, constant = lax.stop_gradient((jnp.where(w == 0, -jnp.inf, z), w))
    top = counted.max(axes, keepdims=True, initial=-jnp.inf)
    row_max = (shifted(counted, top) + jnp.log(constant)).max(axes, keepdims=True, initial=-jnp.inf)
    terms = _term(w, _root_of_exp(z, top, row_max))
    leaders = jnp.floor(terms)
    stats = LogitStats(row_max, *(t.sum(axes, keepdims=True) for t in (leaders, terms - leaders)))
    y = drop_axes(top + stats.logsumexp, axes, keepdims)
    return y.astype(float_type(x)), _Weighted(top, stats)


def _weighted_backward(
    g: Array,
    saved: _Weighted,
    x: Array,
    weights: Array,
    *,
    where: Array | None,
    axes: Axes,
    keepdims: bool,
) -> tuple[Array, Array]:
    (top, stats), (z, w) = saved, _operands(x, weights, where)
    g, root = restore_axes(g, axes, keepdims), _root_of_exp(z, top, stats.row_max)
    by_weight = jnp.where(stats.empty, root, root * root * jnp.where(stats.empty, 1, stats.inverse))
    return masked(chain(g, _term(w, root) * stats.inverse), where), masked(
        chain(g, by_weight), where
    )


_weighted = differentiable(_weighted_value, _weighted_backward)


@public
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`log(Σexp(x))`, with the backward rule `g·softmax(x)`.

    A row that is empty, fully masked or all -inf gives -inf with gradient 0.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.
        weights: Makes it `log(Σw·exp(x))`. They broadcast to `x`, and a negative one gives NaN.
            The derivative by a weight is `exp(x - y)`, also where the weight is 0, so a mixture can
            bring a component back. It is infinite if all weights of a row are 0.

    See also:
        `softmax`, `log_softmax`, `log_diff_exp`

    Examples:
        >>> print(*jax.value_and_grad(jaxops.logsumexp)(jnp.full(2, -jnp.inf)))
        -inf [0. 0.]
        >>> print(jax.grad(lambda w: jaxops.logsumexp([0, 2], weights=w))(jnp.array([1.0, 0.0])))
        [1.     7.3891]
    """
    keepdims = check.flag("logsumexp", "keepdims", keepdims)
    if weights is None:
        return _apply(_logsumexp, "logsumexp", x, axis, where, keepdims=keepdims)

    def weighted(x: Array, **options: Any) -> Array:
        fitted = check.fitting("logsumexp", "weights", weights, check.shape_of(x))
        return _weighted(x, fitted, **options)

    return _apply(weighted, "logsumexp", x, axis, where, keepdims=keepdims)
