"""Norms of an array over some of its axes.

Each rule here takes `(where, a, b)` and measures `a - b`, or `a` alone if `b` is `None`, so
that the distances share it and keep their operands, not the difference, for the backward.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike, Axis, Rule
from jaxops._arrays import (
    Axes,
    drop_axes,
    float_type,
    masked,
    restore_axes,
    wide_type,
    with_rank,
)
from jaxops._autodiff import chain, differentiable
from jaxops._fusion import reread
from jaxops._length import Length, measure

__all__ = ["l1_norm", "l2_norm", "squared_norm"]

Entries = Callable[[], Array]


def _norm_rule(
    value: Callable[..., tuple[Array, Any]], backward: Callable[..., Array]
) -> Callable[..., Array]:
    """Builds a norm from `value(entries, axes) -> (y, saved)` and `backward(g, saved, d)`."""

    def difference(where: Array | None, a: Array, b: Array | None) -> Array:
        dtype = wide_type(a, b)
        if b is None:
            return masked(a.astype(dtype), where)
        d = with_rank(a.astype(dtype), b.ndim) - with_rank(b.astype(dtype), a.ndim)
        return masked(d, where)

    def forward(
        where: Array | None, a: Array, b: Array | None, *, axes: Axes, keepdims: bool
    ) -> tuple[Array, Any]:
        y, saved = value(lambda: difference(where, *reread((a, b))), axes)
        return drop_axes(y, axes, keepdims).astype(float_type(a, b)), saved

    def pull_back(
        g: Array,
        saved: Any,
        where: Array | None,
        a: Array,
        b: Array | None,
        *,
        axes: Axes,
        keepdims: bool,
    ) -> tuple[None, Array, Array]:
        d = difference(where, a, b)
        cotangent = masked(backward(restore_axes(g, axes, keepdims), saved, d), where)
        return None, cotangent, -cotangent

    return differentiable(forward, pull_back)


def reduce_with(
    rule: Callable[..., Array],
    op: str,
    a: Any,
    b: Any,
    shape: check.Shape,
    *,
    axis: Any,
    keepdims: Any,
    where: Any,
) -> Array:
    """Checks the options that all norms and distances take, and applies the rule."""
    axes, keepdims = check.axes(op, axis, len(shape)), check.flag(op, "keepdims", keepdims)
    return rule(check.mask(op, where, shape), a, b, axes=axes, keepdims=keepdims)


def _norm(rule: Callable[..., Array], op: str, x: Any, **options: Any) -> Array:
    x = check.real(op, "x", x)
    return reduce_with(rule, op, x, None, check.shape_of(x), **options)


def _squared_value(entries: Entries, axes: Axes) -> tuple[Array, None]:
    return jnp.square(entries()).sum(axes, keepdims=True), None


def _squared_backward(g: Array, _: None, d: Array) -> Array:
    return chain(2 * g, d)


squared_rule = _norm_rule(_squared_value, _squared_backward)


def squared_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The sum of squares `Σx²`, with the backward rule `2·x·g`.

    Its Hessian is `2I` at the origin too, unlike that of a squared `l2_norm`.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.

    Examples:
        >>> print(jaxops.squared_norm([[1, 2], [3, 4]], axis=1))
        [ 5. 25.]
    """
    return _norm(squared_rule, "squared_norm", x, axis=axis, keepdims=keepdims, where=where)


def _l1_value(entries: Entries, axes: Axes) -> tuple[Array, None]:
    return jnp.abs(entries()).sum(axes, keepdims=True), None


def _l1_backward(g: Array, _: None, d: Array) -> Array:
    return chain(g, jnp.sign(d))


l1_rule = _norm_rule(_l1_value, _l1_backward)


def l1_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The sum of magnitudes `Σ|x|`, with the backward rule `sign(x)·g`, which is 0 at 0.

    The arguments are those of `squared_norm`.

    Examples:
        >>> print(jax.grad(jaxops.l1_norm)(jnp.array([-2.0, 0.0, 3.0])))
        [-1.  0.  1.]
    """
    return _norm(l1_rule, "l1_norm", x, axis=axis, keepdims=keepdims, where=where)


def _l2_value(entries: Entries, axes: Axes) -> tuple[Array, Length]:
    length = measure(lambda stretch: jnp.square(stretch(entries())).sum(axes, keepdims=True))
    return length.value, length


def _l2_backward(g: Array, length: Length, d: Array) -> Array:
    return chain(g, length.divide(d))


def _l2_source_value(entries: Entries, axes: Axes) -> tuple[Array, Array]:
    y = jnp.sqrt(_squared_value(entries, axes)[0])
    return y, y


def _l2_source_backward(g: Array, y: Array, d: Array) -> Array:
    return d * (2 * (g / (2 * y)))


l2_rule = _norm_rule(_l2_value, _l2_backward)
_l2_source_rule = _norm_rule(_l2_source_value, _l2_source_backward)


def l2_norm(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    rule: Rule = "corrected",
) -> Array:
    """The Euclidean norm `y = √Σx²`, with the backward rule `g·x / y`.

    The gradient at the zero vector is 0. The squares neither overflow nor underflow.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.
        rule: `"source"` gives DyNet's plain sum of squares and its literal backward, which
            is NaN at the zero vector.

    Examples:
        >>> print(jax.grad(jaxops.l2_norm)(jnp.zeros(3)))
        [0. 0. 0.]
        >>> print(jaxops.l2_norm(jnp.float16([300, 400])))
        500.0
    """
    chosen = _l2_source_rule if check.follows_source("l2_norm", rule) else l2_rule
    return _norm(chosen, "l2_norm", x, axis=axis, keepdims=keepdims, where=where)
