"""The angle between two vectors, from the sum and the difference of their directions."""

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, drop_axes, restore_axes
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.numerics.lengths import Length
from jaxops._src.numerics.slices import Lazy
from jaxops._src.ops.geometry.directions import both_operands, length_of

_Saved = tuple[Length, Length, Array, Array]


def _unit(length: Length, x: Array) -> Array:
    # The clamp rounds the product. Fused into a subtraction, it would set `a` apart from itself.
    return jnp.clip(length.direction(x), -2, 2)


def _gap(u: Array, v: Array, sign: Array) -> Array:
    return u - sign * v


def _angle_value(
    a: Array, b: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, _Saved]:
    left, right = both_operands(a, b, where, axes)
    length_a, length_b = length_of(left), length_of(right)
    u, v = Lazy(_unit, length_a, left.x), Lazy(_unit, length_b, right.x)
    d, s = (
        safe_sqrt(left.sum(Lazy(jnp.square, Lazy(combine, u, v))))
        for combine in (jnp.subtract, jnp.add)
    )
    neither = d + s == 0
    y = 2 * jnp.arctan2(jnp.where(neither, 1, d), jnp.where(neither, 1, s))
    return drop_axes(y, axes, keepdims).astype(float_type(a, b)), (length_a, length_b, d, s)


def _angle_backward(
    g: Array, saved: _Saved, a: Array, b: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, Array]:
    (length_a, length_b, d, s), (left, right) = saved, both_operands(a, b, where, axes)
    zero = ((length_a.scaled == 0) | (length_b.scaled == 0)) & ~jnp.isnan(d)
    g = jnp.where(zero, 0, restore_axes(g, axes, keepdims))
    u, v = Lazy(_unit, length_a, left.x), Lazy(_unit, length_b, right.x)
    sign, short = jnp.where(d <= s, jnp.ones_like(d), -1), jnp.minimum(d, s)

    def along_u(sign: Array) -> Array:
        return left.sum(u, Lazy(_gap, u, v, sign))

    def either() -> Array:
        one = jnp.ones((), d.dtype)
        return jnp.where(d <= s, along_u(one), along_u(-one))

    # `u·cos(y) - v` is minus the part of `v` across `u`. The shorter of `u ∓ v` has that part too,
    # up to its sign, and does not cancel: take off what it has along `u`. `sin(y)` is `d·s / 2`.
    # For `b` the roles are swapped, and the gap has `sign·(radial - short²)` along `v`.
    radial, inverse_sine = (
        platform.fewest_passes(lambda: along_u(sign), either),
        safe_div(2.0, d * s),
    )
    unit_a, unit_b, gap = left.read(u, v, Lazy(_gap, u, v, sign))
    across_a = (gap - radial * unit_a) * (sign * inverse_sine)
    across_b = (sign * (radial - short * short) * unit_b - gap) * inverse_sine
    da = length_a.divide_cotangent(chain(g, across_a))
    db = length_b.divide_cotangent(chain(g, across_b))
    return left.mask(da), left.mask(db)


_angle = differentiable(_angle_value, _angle_backward)


@public
def angle(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The angle between two vectors, in [0, π]. It keeps its digits near both ends.

    With the unit vectors `u` and `v`, the value is `y = 2·atan2(‖u - v‖, ‖u + v‖)`, and the
    backward rule for `a` is `g·(u·cos(y) - v) / (‖a‖·sin(y))`.
    Equal and opposite vectors have gradient 0. If either is zero, the angle is π/2, as
    `cosine_similarity` has it, with gradient 0. The arguments are those of that op.

    See also:
        `cosine_similarity`

    Examples:
        >>> print(f"{jaxops.angle([1, 0], [1, 1e-4]):.4g}")
        0.0001
    """
    op = "angle"
    a, b, shape = check.pair(op, a, b)
    axes, keepdims = check.axes(op, axis, len(shape)), check.flag(op, "keepdims", keepdims)
    return _angle(a, b, where=check.mask(op, where, shape), axes=axes, keepdims=keepdims)
