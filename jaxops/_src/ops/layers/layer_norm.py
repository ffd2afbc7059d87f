"""Layer norm and RMS norm: one rule, with and without the mean."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, along, other_axes
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import differentiable, public
from jaxops._src.numerics.moments import (
    Center,
    find_center,
    from_pivot,
    inverse_spread,
    mean_square,
    standardize,
)
from jaxops._src.numerics.slices import Lazy, Slices

_Saved = tuple[Center | None, Array]


def _layer_value(
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: Array,
    *,
    where: Array | None,
    axes: Axes,
    centered: bool,
) -> tuple[Array, _Saved]:
    rows = Slices(x, axes, where)
    center = find_center(rows) if centered else None
    r = inverse_spread(mean_square(rows, center), epsilon)
    scale, bias = (along(vector, axes, x.ndim) for vector in (scale, bias))
    z = Lazy(standardize, x, center, r)
    y = rows.map(lambda z, scale, bias: z * scale + bias, z, scale, bias)
    return y.astype(float_type(x)), (center, r)


def _layer_backward(
    g: Array,
    saved: _Saved,
    x: Array,
    scale: Array,
    *_: Array,
    where: Array | None,
    axes: Axes,
    centered: bool,
) -> tuple[Array, Array, Array, Array]:
    center, r = saved
    rows, columns = Slices(x, axes, where), Slices(x, other_axes(axes, x.ndim), where)
    z, d = Lazy(standardize, x, center, r), from_pivot(x, center)
    h = Lazy(jnp.multiply, g, along(scale, axes, x.ndim))

    dscale, dbias = (total.squeeze(columns.axes) for total in (columns.sum(g, z), columns.sum(g)))
    mean_h, mean_hd = rows.mean(h) if centered else 0, rows.mean(h, d)
    mean_hz = r * (mean_hd if center is None else mean_hd - mean_h * center.offset)
    dx = rows.map(lambda h, z: r * (h - mean_h - z * mean_hz), h, z)
    covariance = mean_hd - mean_h * rows.mean(d)  # the same, without the rounding of `d`
    return dx, dscale, dbias, -0.5 * rows.count * (covariance * r) * r * r


_layer = differentiable(_layer_value, _layer_backward)


def _normalise(
    op: str, x: Any, scale: Any, bias: Any, axis: Any, epsilon: Any, where: Any
) -> Array:
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axes = check.axes(op, axis, len(shape))
    features = tuple(shape[i] for i in axes)
    meaning = f"that of `axis={axis}` in shape {shape}"
    return _layer(
        x,
        check.parameter(op, "scale", 1.0 if scale is None else scale, features, meaning),
        check.parameter(op, "bias", 0.0 if bias is None else bias, features, meaning),
        check.scalar(op, "epsilon", epsilon, 0),
        where=check.mask(op, where, shape),
        axes=axes,
        centered=op == "layer_norm",
    )


@public
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
) -> Array:
    """Gives each vector mean 0 and variance 1, then scales and shifts it.

    With `r = 1 / √(variance + epsilon)`, `z = (x - mean)·r` and `h = g·scale`, the value is
    `z·scale + bias` and the backward rule is `r·(h - mean(h) - z·mean(h·z))`.

    Args:
        x: The input.
        scale: Factors with the shape of the normalised axes, in their order in `x`, or `None`.
        bias: Offsets of that shape, or `None`.
        axis: The axes that make up one vector.
        epsilon: Added to the variance. With 0, a constant vector gives `bias`.
        where: Selects the entries that count. The others come out as 0.

    Examples:
        >>> print(jaxops.layer_norm([9999.0, 10000.0, 10001.0]))
        [-1.2247  0.      1.2247]
    """
    return _normalise("layer_norm", x, scale, bias, axis, epsilon, where)


@public
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-6,
    where: ArrayLike | None = None,
) -> Array:
    """Divides each vector by its root mean square, then scales it.

    With `r = 1 / √(mean(x²) + epsilon)`, `z = x·r` and `h = g·scale`, the value is `z·scale`
    and the backward rule is `r·(h - z·mean(h·z))`. The arguments are those of `layer_norm`.

    Examples:
        >>> print(jaxops.rms_norm(jnp.float16([300, -300])))
        [ 1. -1.]
    """
    return _normalise("rms_norm", x, scale, None, axis, epsilon, where)
