"""Layer norm and RMS norm: one rule, with and without the mean."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike, Axis
from jaxops._arrays import Axes, along, float_type, masked, other_axes, ratio, widen
from jaxops._autodiff import differentiable
from jaxops._fusion import reread
from jaxops._moments import Center, count, deviations, find_center, inverse_spread, mean_square
from jaxops._sharding import is_split

__all__ = ["layer_norm", "rms_norm"]

_Saved = tuple[Center | None, Array, Array]


def _layer_value(
    where: Array | None,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: Array,
    *,
    axes: Axes,
    centered: bool,
) -> tuple[Array, _Saved]:
    n = count(x, where, axes)
    center = find_center(x, where, axes, n) if centered else None
    inverse = inverse_spread(mean_square(x, where, center, axes, n), epsilon)
    scale, bias = (along(v.astype(n.dtype), axes, x.ndim) for v in (scale, bias))
    data, mean, r, scale = reread((x, center, inverse, scale))
    y = masked(deviations(data, where, mean) * r * scale + bias, where)
    return y.astype(float_type(x)), (center, inverse, n)


def _weighted_sum(x: Array, weights: Array, axes: Axes) -> Array:
    """`Σ x·weights` over `axes`, for weights that have length 1 on every other axis."""
    rest = other_axes(axes, x.ndim)
    if is_split(x, weights) or any(weights.shape[i] != x.shape[i] for i in axes):
        return (x * weights).sum(axes, keepdims=True)
    # As a matrix-vector product, this lets two sums share one `x`.
    vector, order = lax.squeeze(weights, rest), tuple(range(len(axes)))
    if 0 in axes:
        total = jnp.tensordot(vector, x, (order, axes), precision="highest")
    else:
        total = jnp.tensordot(x, vector, (axes, order), precision="highest")
    return lax.expand_dims(total, axes)


def _layer_backward(
    g: Array,
    saved: _Saved,
    where: Array | None,
    x: Array,
    scale: Array,
    *_: Array,
    axes: Axes,
    centered: bool,
) -> tuple[None, Array, Array, Array, Array]:
    center, inverse, n = saved
    rows, share = other_axes(axes, x.ndim), ratio(1.0, n)
    scale = along(scale.astype(n.dtype), axes, x.ndim)

    g2, x2, center2 = reread((g, x, center))
    product = masked(widen(g2), where) * deviations(x2, where, center2)
    dscale = _weighted_sum(product, inverse, rows)
    radial = _weighted_sum(product, scale, axes) * inverse
    dbias = masked(widen(reread(g, inverse)), where).sum(rows)

    h = widen(g) * scale
    if centered:
        h -= _weighted_sum(masked(widen(reread(g)), where), scale, axes) * share
    dx = (h - deviations(x, where, center) * (radial * share * inverse)) * inverse
    depsilon = -0.5 * radial * inverse * inverse
    return None, masked(dx, where), lax.squeeze(dscale, rows), dbias, depsilon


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
        check.mask(op, where, shape),
        x,
        check.parameter(op, "scale", 1.0 if scale is None else scale, features, meaning),
        check.parameter(op, "bias", 0.0 if bias is None else bias, features, meaning),
        check.scalar(op, "epsilon", epsilon, 0),
        axes=axes,
        centered=op == "layer_norm",
    )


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
