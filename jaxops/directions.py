"""Unit vectors and the angles between them."""

import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike, Axis
from jaxops._arrays import (
    Axes,
    drop_axes,
    float_type,
    masked,
    ratio,
    restore_axes,
    wide_type,
    widen,
    with_rank,
)
from jaxops._autodiff import chain, differentiable
from jaxops._fusion import reread
from jaxops._length import Length, Stretch, finite, measure

__all__ = ["cosine_similarity", "normalize"]


def _length(x: Array, where: Array | None, axes: Axes) -> Length:
    def sum_of_squares(stretch: Stretch) -> Array:
        return jnp.square(stretch(masked(widen(reread(x)), where))).sum(axes, keepdims=True)

    return measure(sum_of_squares, saturate=True)


def _unit(x: Array, where: Array | None, length: Length) -> Array:
    return length.divide(finite(masked(widen(x), where)))


def _normalize_value(where: Array | None, x: Array, *, axes: Axes) -> tuple[Array, Length]:
    length = _length(x, where, axes)
    return masked(_unit(x, where, length), where).astype(float_type(x)), length


def _normalize_backward(
    g: Array, length: Length, where: Array | None, x: Array, *, axes: Axes
) -> tuple[None, Array]:
    g2, x2, length2 = reread((g, x, length))
    radial = chain(masked(widen(g2), where), _unit(x2, where, length2)).sum(axes, keepdims=True)
    x, length = reread((x, length), radial)
    across = widen(g) - chain(radial, _unit(x, where, length))
    return None, masked(chain(across * length.factor, ratio(1.0, length.scaled)), where)


_normalize = differentiable(_normalize_value, _normalize_backward)


def normalize(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """The unit vector `y = x / ‖x‖`, with the backward rule `(g - y·Σ(g·y)) / ‖x‖`.

    A zero vector has direction 0 and gradient 0. There is no epsilon: a vector of any
    length that the dtype can hold comes out with length 1.

    Args:
        x: The input.
        axis: The axes that make up one vector; `None` is all of them.
        where: Selects the entries that count. The others come out as 0.

    Examples:
        >>> print(jaxops.normalize([[3e-30, 4e-30], [0, 0]]))
        [[0.6 0.8]
         [0.  0. ]]
    """
    x = check.real("normalize", "x", x)
    shape = check.shape_of(x)
    axes = check.axes("normalize", axis, len(shape))
    return _normalize(check.mask("normalize", where, shape), x, axes=axes)


_Saved = tuple[Length, Length, Array]


def _broadcast(a: Array, b: Array) -> tuple[Array, Array]:
    """Both operands at their joint shape, in dtypes that widen to the same one."""
    if wide_type(a) != wide_type(b):
        a, b = a.astype(wide_type(a, b)), b.astype(wide_type(a, b))
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    if a.shape != b.shape:
        a, b = jnp.broadcast_arrays(a, b)
    return a, b


def _cosine_value(
    where: Array | None, a: Array, b: Array, *, axes: Axes, keepdims: bool
) -> tuple[Array, _Saved]:
    dtype = float_type(a, b)
    a, b = _broadcast(a, b)
    length_a, length_b = _length(a, where, axes), _length(b, where, axes)
    a, b, la, lb = reread((a, b, length_a, length_b))
    cosine = (_unit(a, where, la) * _unit(b, where, lb)).sum(axes, keepdims=True)
    y = jnp.where(jnp.abs(cosine) > 1, jnp.sign(cosine), cosine)
    return drop_axes(y, axes, keepdims).astype(dtype), (length_a, length_b, cosine)


def _cosine_backward(
    g: Array, saved: _Saved, where: Array | None, a: Array, b: Array, *, axes: Axes, keepdims: bool
) -> tuple[None, Array, Array]:
    length_a, length_b, cosine = saved
    a, b = _broadcast(a, b)
    g, u, v = restore_axes(g, axes, keepdims), _unit(a, where, length_a), _unit(b, where, length_b)
    da, db = length_a.divide(v - cosine * u), length_b.divide(u - cosine * v)
    return None, masked(chain(g, da), where), masked(chain(g, db), where)


_cosine = differentiable(_cosine_value, _cosine_backward)


def cosine_similarity(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The cosine `y = Σ(u·v)` of the unit vectors `u = a / ‖a‖` and `v = b / ‖b‖`.

    The backward rule for `a` is `g·(v - y·u) / ‖a‖`. If either vector is zero, the cosine and
    both gradients are 0. The result never leaves [-1, 1].

    Args:
        a: The first operand.
        b: The second operand; the two broadcast against each other.
        axis: The axes that make up one vector; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count, in both operands.

    Examples:
        >>> print(jaxops.cosine_similarity(jnp.float16([[300, 400], [0, 0]]), jnp.float16([3, 4])))
        [1. 0.]
    """
    op = "cosine_similarity"
    a, b, shape = check.pair(op, a, b)
    axes, keepdims = check.axes(op, axis, len(shape)), check.flag(op, "keepdims", keepdims)
    return _cosine(check.mask(op, where, shape), a, b, axes=axes, keepdims=keepdims)
