"""The standard deviation."""

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, drop_axes, restore_axes
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, differentiable, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div, safe_sqrt
from jaxops._src.numerics.lengths import Length, measure
from jaxops._src.numerics.moments import Center, deviations, find_center
from jaxops._src.numerics.slices import Lazy, Slices


def _spread(vectors: Slices) -> tuple[Center, Length]:
    """The mean, and the length of the deviations from it."""
    center = find_center(vectors, by_rows=True)
    return center, measure(lambda square: vectors.sum(square(Lazy(deviations, vectors.x, center))))


def _shrink(vectors: Slices, ddof: Array) -> Array:
    return safe_div(1.0, safe_sqrt(vectors.count - ddof.astype(vectors.dtype)))


def _std_value(
    x: Array, ddof: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, None]:
    vectors = Slices(x, axes, where)
    _, length = _spread(vectors)
    y = length.scaled * _shrink(vectors, ddof) / length.factor
    return drop_axes(y, axes, keepdims).astype(float_type(x)), None


def _std_backward(
    g: Array, _: None, x: Array, ddof: Array, *, where: Array | None, axes: Axes, keepdims: bool
) -> tuple[Array, Array]:
    g = restore_axes(g, axes, keepdims)
    vectors = Slices(platform.for_another_pass(x, g), axes, where)
    center, length = _spread(vectors)
    shrink = _shrink(vectors, ddof)
    d = Lazy(deviations, vectors.x, center)
    dx = vectors.map(lambda d: chain(g * shrink, length.divide(d)), d)
    return dx, chain(g * shrink, 0.5 * length.value * shrink * shrink)


_std = differentiable(_std_value, _std_backward)


@public
def std(
    x: ArrayLike,
    axis: Axis = None,
    *,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The standard deviation `y = √(Σ(x - mean)² / (n - ddof))`.

    The backward rule is `g·(x - mean) / ((n - ddof)·y)`. A constant vector has value and
    gradient exactly 0, and so has one with `n <= ddof` selected entries.

    Args:
        x: The input.
        axis: The axes to reduce; `None` is all of them.
        ddof: Subtracted from the count; 1 gives the sample standard deviation.
        keepdims: Keep the reduced axes, at length 1.
        where: Selects the entries that count.

    See also:
        `l2_norm`, `layer_norm`

    Examples:
        >>> print(jax.grad(jaxops.std)(jnp.array([4.0, 4.0, 4.0])))
        [0. 0. 0.]
    """
    x = check.real("std", "x", x)
    shape = check.shape_of(x)
    return _std(
        x,
        check.scalar("std", "ddof", ddof),
        where=check.mask("std", where, shape),
        axes=check.axes("std", axis, len(shape)),
        keepdims=check.flag("std", "keepdims", keepdims),
    )
