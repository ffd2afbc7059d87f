"""Norms of an array over some of its axes.

Each rule here takes `(a, b)` and measures `a - b`, or `a` alone if `b` is `None`, so that the
distances share it and keep their operands, not the difference, for the backward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis, Rule
from jaxops._src.core.arrays import Axes, drop_axes, restore_axes, with_rank
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics.lengths import Length, measure
from jaxops._src.numerics.slices import Lazy, Operand, Slices


def _norm_rule(
    value: Callable[[Slices, Operand], tuple[Array, Any]], backward: Callable[..., Array]
) -> Callable[..., Array]:
    """Builds a norm from `value(vectors, d) -> (y, saved)` and `backward(g, saved, d)`."""

    def prepare(
        a: Array, b: Array | None, where: Array | None, axes: Axes
    ) -> tuple[Slices, Operand]:
        if b is None:
            return Slices(a, axes, where), a
        vectors = Slices(with_rank(a, b.ndim), axes, where, dtype=wide_type(a, b))
        return vectors, Lazy(jnp.subtract, a, b)

    def forward(
        a: Array, b: Array | None, *, where: Array | None, axes: Axes, keepdims: bool
    ) -> tuple[Array, Any]:
        y, saved = value(*prepare(a, b, where, axes))
        return drop_axes(y, axes, keepdims).astype(float_type(a, b)), saved

    def pull_back(
        g: Array,
        saved: Any,
        a: Array,
        b: Array | None,
        *,
        where: Array | None,
        axes: Axes,
        keepdims: bool,
    ) -> tuple[Array, Array]:
        vectors, d = prepare(a, b, where, axes)
        da = vectors.map(partial(backward, restore_axes(g, axes, keepdims), saved), d)
        return da, -da

    return differentiable(forward, pull_back, reads_all=True)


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
    return rule(a, b, where=check.mask(op, where, shape), axes=axes, keepdims=keepdims)


def _norm(rule: Callable[..., Array], op: str, x: Any, **options: Any) -> Array:
    x = check.real(op, "x", x)
    return reduce_with(rule, op, x, None, check.shape_of(x), **options)


def _squared_value(vectors: Slices, d: Operand) -> tuple[Array, None]:
    return vectors.sum(Lazy(jnp.square, d)), None


def _squared_backward(g: Array, _: None, d: Array) -> Array:
    return chain(2 * g, d)


squared_rule = _norm_rule(_squared_value, _squared_backward)


@public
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

    See also:
        `l2_norm`, `squared_distance`

    Examples:
        >>> print(jaxops.squared_norm([[1, 2], [3, 4]], axis=1))
        [ 5. 25.]
    """
    return _norm(squared_rule, "squared_norm", x, axis=axis, keepdims=keepdims, where=where)


def _l1_value(vectors: Slices, d: Operand) -> tuple[Array, None]:
    return vectors.sum(Lazy(jnp.abs, d)), None


def _l1_backward(g: Array, _: None, d: Array) -> Array:
    return chain(g, jnp.sign(d))


l1_rule = _norm_rule(_l1_value, _l1_backward)


@public
def l1_norm(
    x: ArrayLike, axis: Axis = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """The sum of magnitudes `Σ|x|`, with the backward rule `sign(x)·g`, which is 0 at 0.

    The arguments are those of `squared_norm`.

    See also:
        `l2_norm`, `l1_distance`

    Examples:
        >>> print(jax.grad(jaxops.l1_norm)(jnp.array([-2.0, 0.0, 3.0])))
        [-1.  0.  1.]
    """
    return _norm(l1_rule, "l1_norm", x, axis=axis, keepdims=keepdims, where=where)


def _l2_value(vectors: Slices, d: Operand) -> tuple[Array, Length]:
    length = measure(lambda square: vectors.sum(square(d)))
    return length.value, length


def _l2_backward(g: Array, length: Length, d: Array) -> Array:
    return chain(g, length.divide(d))


def _l2_source_value(vectors: Slices, d: Operand) -> tuple[Array, Array]:
    y = jnp.sqrt(_squared_value(vectors, d)[0])
    return y, y


def _l2_source_backward(g: Array, y: Array, d: Array) -> Array:
    return d * (2 * (g / (2 * y)))


l2_rule = _norm_rule(_l2_value, _l2_backward)
_l2_source_rule = _norm_rule(_l2_source_value, _l2_source_backward)


@public
def l2_norm(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    rule: Rule = "corrected",
) -> Array:
    """The Euclidean norm `y = √Σx²`, with the backward rule `g·x / y`.

    The gradient at the zero vector is 0. That is a convention, so the square of the result has a
    Hessian of 0 there, where `squared_norm` has the true one. The squares neither overflow nor
    underflow.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.
        rule: `"source"` gives DyNet's plain sum of squares and its literal backward, which
            is NaN at the zero vector.

    See also:
        `squared_norm`, `normalize`, `l2_distance`, `global_norm`

    Examples:
        >>> print(jax.grad(jaxops.l2_norm)(jnp.zeros(3)))
        [0. 0. 0.]
        >>> print(jaxops.l2_norm(jnp.float16([300, 400])))
        500.0
    """
    chosen = _l2_source_rule if check.follows_source("l2_norm", rule) else l2_rule
    return _norm(chosen, "l2_norm", x, axis=axis, keepdims=keepdims, where=where)
