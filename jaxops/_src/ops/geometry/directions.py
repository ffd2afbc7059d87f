"""Unit vectors and the cosines between them."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, drop_axes, other_axes, restore_axes, with_rank
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.core.sharding import auto_partitioned, layout
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.numerics.lengths import Length, measure
from jaxops._src.numerics.slices import Lazy, Slices


def length_of(vectors: Slices) -> Length:
    """The length of each vector, as a direction needs it."""
    return measure(lambda square: vectors.sum(square(vectors.x)), saturate=True)


def _unit(x: Array, length: Length) -> Lazy:
    return Lazy(Length.direction, length, x)


def _normalize_value(x: Array, *, where: Array | None, axes: Axes) -> tuple[Array, Length]:
    vectors = Slices(x, axes, where)
    length = length_of(vectors)
    return vectors.map(length.direction, x).astype(float_type(x)), length


def _normalize_backward(
    g: Array, length: Length, x: Array, *, where: Array | None, axes: Axes
) -> tuple[Array]:
    vectors, u = Slices(x, axes, where), _unit(x, length)
    radial = vectors.sum(Lazy(chain, g, u))
    return (vectors.map(lambda g, u: length.divide_cotangent(g - chain(radial, u)), g, u),)


_normalize = differentiable(_normalize_value, _normalize_backward)


@public
def normalize(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """The unit vector `y = x / ‖x‖`, with the backward rule `(g - y·Σ(g·y)) / ‖x‖`.

    A zero vector has direction 0 and gradient 0. There is no epsilon: a vector of any
    length that the dtype can hold comes out with length 1.

    Args:
        x: The input.
        axis: The axes that make up one vector; `None` is all of them.
        where: Selects the entries that count. The others come out as 0.

    See also:
        `l2_norm`, `cosine_similarity`, `rms_norm`

    Examples:
        >>> print(jaxops.normalize([[3e-30, 4e-30], [0, 0]]))
        [[0.6 0.8]
         [0.  0. ]]
    """
    x = check.real("normalize", "x", x)
    shape = check.shape_of(x)
    axes = check.axes("normalize", axis, len(shape))
    return _normalize(x, where=check.mask("normalize", where, shape), axes=axes)


_Saved = tuple[Length, Length, Array]


def both_operands(a: Array, b: Array, where: Array | None, axes: Axes) -> list[Slices]:
    """The vectors of both operands, broadcast along their own axes and no others."""
    joint, dtype = jnp.broadcast_shapes(a.shape, b.shape), wide_type(a, b)

    def vectors(x: Array) -> Slices:
        x = with_rank(x, len(joint))
        shape = tuple(joint[i] if i in axes else n for i, n in enumerate(x.shape))
        return Slices(
            x if shape == x.shape else jnp.broadcast_to(x, shape), axes, where, dtype=dtype
        )

    return [vectors(a), vectors(b)]


def _are_all_pairs(a: Array, b: Array) -> bool:
    """Whether their product would be larger than both."""
    return jnp.broadcast_shapes(a.shape, b.shape) not in (a.shape, b.shape)


def _contract(a: Array, b: Array, *, axes: Axes) -> Array:
    """`(a * b).sum(axes, keepdims=True)`, as a matrix product."""
    every, kept = range(a.ndim), other_axes(axes, a.ndim)

    def product(a: Array, b: Array) -> Array:
        return jnp.einsum(a, every, b, every, kept, precision="highest")

    out_layout = [layout(a)[i] or layout(b)[i] for i in kept]
    return lax.expand_dims(auto_partitioned(product, (a, b), out_layout), axes)


def _cosine_value(
    a: Array, b: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, _Saved]:
    left, right = both_operands(a, b, where, axes)
    length_a, length_b = length_of(left), length_of(right)
    if _are_all_pairs(left.x, right.x):
        u, v = left.read(_unit(left.x, length_a), _unit(right.x, length_b))
        cosine = _contract(u, v, axes=axes)
    else:
        unscaled = ((length_a.factor == 1) & (length_b.factor == 1)).all()
        scaled = partial(
            left.sum, Lazy(Length.scale, length_a, left.x), Lazy(Length.scale, length_b, right.x)
        )
        dot = platform.shortcut(unscaled, left.sum(left.x, right.x), scaled, scaled)
        cosine = dot * safe_div(1.0, length_a.scaled) * safe_div(1.0, length_b.scaled)
    y = jnp.where(jnp.abs(cosine) > 1, jnp.sign(cosine), cosine)
    return drop_axes(y, axes, keepdims).astype(float_type(a, b)), (length_a, length_b, cosine)


def _cosine_backward(
    g: Array, saved: _Saved, a: Array, b: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, Array]:
    (length_a, length_b, cosine), g = saved, restore_axes(g, axes, keepdims)
    left, right = both_operands(a, b, where, axes)

    def pull_back(u: Array, v: Array, length: Length) -> Array:
        if not _are_all_pairs(left.x, right.x):
            return left.mask(chain(g, length.divide(v - cosine * u)))
        others = tuple(i for i in range(u.ndim) if i not in axes and u.shape[i] != g.shape[i])
        # A NaN in `v` arrives through the cosine, where a zero cotangent can stop it.
        pull = _contract(g, jnp.where(jnp.isnan(v), 0, v), axes=others)
        radial = chain(g, cosine).sum(others, keepdims=True)
        return left.mask(length.divide_cotangent(pull - chain(radial, u)))

    v, u = left.read(_unit(right.x, length_b), _unit(left.x, length_a))
    return pull_back(u, v, length_a), pull_back(v, u, length_b)


_cosine = differentiable(_cosine_value, _cosine_backward)


@public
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

    All pairs, as in `cosine_similarity(a[:, None], b)`, take matrix products and no array of the
    broadcast shape, unless `where` too differs from pair to pair.

    Args:
        a: The first operand.
        b: The second operand; the two broadcast against each other.
        axis: The axes that make up one vector; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count, in both operands.

    See also:
        `angle`, `normalize`, `cdist`

    Examples:
        >>> print(jaxops.cosine_similarity(jnp.float16([[300, 400], [0, 0]]), jnp.float16([3, 4])))
        [1. 0.]
    """
    op = "cosine_similarity"
    a, b, shape = check.pair(op, a, b)
    axes, keepdims = check.axes(op, axis, len(shape)), check.flag(op, "keepdims", keepdims)
    return _cosine(a, b, where=check.mask(op, where, shape), axes=axes, keepdims=keepdims)
