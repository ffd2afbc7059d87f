"""Distances between corresponding vectors of two arrays."""

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.rule import public
from jaxops._src.ops.geometry.norms import l1_rule, l2_rule, reduce_with, squared_rule


@public
def squared_distance(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`Σ(a - b)²`, with the backward rule `±2·(a - b)·g`.

    Args:
        a: The first operand.
        b: The second operand; the two broadcast against each other.
        axis: The axes of the broadcast difference to reduce; `None` is all of them.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries of the difference that count.

    See also:
        `squared_norm`, `l2_distance`, `cdist`

    Examples:
        >>> print(jaxops.squared_distance([[0, 0], [3, 4]], [3, 4], axis=-1))
        [25.  0.]
    """
    op = "squared_distance"
    operands = check.pair(op, a, b)
    return reduce_with(squared_rule, op, *operands, axis=axis, keepdims=keepdims, where=where)


@public
def l1_distance(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`Σ|a - b|`, with the backward rule `±sign(a - b)·g`, which is 0 where they agree.

    The arguments are those of `squared_distance`.

    See also:
        `l1_norm`, `cdist`

    Examples:
        >>> print(jaxops.l1_distance([0, 0], [3, 4]))
        7.0
    """
    op = "l1_distance"
    operands = check.pair(op, a, b)
    return reduce_with(l1_rule, op, *operands, axis=axis, keepdims=keepdims, where=where)


@public
def l2_distance(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The `l2_norm` of `a - b`. Equal points are at 0, with gradient 0.

    The arguments are those of `squared_distance`.

    See also:
        `l2_norm`, `squared_distance`, `cdist`

    Examples:
        >>> print(jax.grad(jaxops.l2_distance)(jnp.ones(2), jnp.ones(2)))
        [0. 0.]
    """
    op = "l2_distance"
    operands = check.pair(op, a, b)
    return reduce_with(l2_rule, op, *operands, axis=axis, keepdims=keepdims, where=where)
