"""The standard deviation."""

import jax.numpy as jnp
from jax import Array

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike, Axis
from jaxops._arrays import Axes, drop_axes, float_type, masked, ratio, restore_axes, root
from jaxops._autodiff import chain, differentiable
from jaxops._fusion import reread
from jaxops._length import Length, measure
from jaxops._moments import Center, count, deviations, find_center

__all__ = ["std"]

_Saved = tuple[Center, Length, Array]


def _std_value(
    where: Array | None, x: Array, ddof: Array, *, axes: Axes, keepdims: bool
) -> tuple[Array, _Saved]:
    n = count(x, where, axes)
    center = find_center(x, where, axes, n)

    def entries() -> Array:
        data, mean = reread((x, center))
        return deviations(data, where, mean)

    length = measure(lambda stretch: jnp.square(stretch(entries())).sum(axes, keepdims=True))
    shrink = ratio(1.0, root(n - ddof.astype(n.dtype)))
    y = length.scaled * shrink / length.factor
    return drop_axes(y, axes, keepdims).astype(float_type(x)), (center, length, shrink)


def _std_backward(
    g: Array, saved: _Saved, where: Array | None, x: Array, _: Array, *, axes: Axes, keepdims: bool
) -> tuple[None, Array, Array]:
    center, length, shrink = saved
    g = restore_axes(g, axes, keepdims) * shrink
    dx = masked(chain(g, length.divide(deviations(x, where, center))), where)
    return None, dx, chain(g, 0.5 * length.value * shrink * shrink)


_std = differentiable(_std_value, _std_backward)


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

    Examples:
        >>> print(jax.grad(jaxops.std)(jnp.array([4.0, 4.0, 4.0])))
        [0. 0. 0.]
    """
    x = check.real("std", "x", x)
    shape = check.shape_of(x)
    return _std(
        check.mask("std", where, shape),
        x,
        check.scalar("std", "ddof", ddof),
        axes=check.axes("std", axis, len(shape)),
        keepdims=check.flag("std", "keepdims", keepdims),
    )
