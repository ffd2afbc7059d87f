"""Layer norm and RMS norm: one rule, with and without the mean."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Axis
from jaxops._src.core.arrays import Axes, along, with_rank
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import compiled, differentiable, public
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics.moments import (
    Center,
    find_center,
    from_pivot,
    inverse_spread,
    mean_square,
    standardize,
)
from jaxops._src.numerics.slices import Lazy, Operand, Slices

_Saved = tuple[Center | None, Array]


class Vectors(NamedTuple):
    """Which entries share their statistics, and which statistics."""

    axes: Axes
    centered: bool
    axis_name: AxisName = None
    everywhere: bool = False
    """Whether masked entries are normalised like the others, as in Flax, or come out as 0."""


def _slices(x: Array, where: Array | None, on: Vectors) -> tuple[Slices, Slices]:
    """The entries that make the statistics, and those that get a result."""
    rows = Slices(x, on.axes, where, axis_name=on.axis_name)
    return rows, Slices(x, on.axes) if on.everywhere else rows


def _layer_value(
    x: Array, scale: Array, bias: Array, epsilon: Array, *, where: Array | None, on: Vectors
) -> tuple[Array, _Saved]:
    rows, results = _slices(x, where, on)
    center = find_center(rows) if on.centered else None
    r = inverse_spread(mean_square(rows, center), epsilon)
    r = jnp.where(rows.count == 0, 0, r) if on.everywhere else r
    z = Lazy(standardize, x, center, r)
    y = results.map(lambda z, scale, bias: z * scale + bias, z, scale, bias)
    return y.astype(float_type(x)), (center, r)


def _layer_backward(
    g: Array,
    saved: _Saved,
    x: Array,
    scale: Array,
    bias: Array,
    _: Array,
    *,
    where: Array | None,
    on: Vectors,
) -> tuple[Array, Array, Array, Array]:
    (center, r), (rows, results) = saved, _slices(x, where, on)
    z, d = Lazy(standardize, x, center, r), from_pivot(x, center)
    h = Lazy(jnp.multiply, g, scale)

    def gradient(parameter: Array, *factors: Operand) -> Array:
        sizes = enumerate(with_rank(parameter, x.ndim).shape)
        shared = tuple(i for i, size in sizes if size == 1)
        return Slices(x, shared, results.where).sum(*factors).reshape(parameter.shape)

    dscale, dbias = gradient(scale, g, z), gradient(bias, g)
    sum_h, sum_hd = results.sum(h) if on.centered else jnp.zeros_like(r), results.sum(h, d)
    mean_h, mean_hd = rows.average(sum_h), rows.average(sum_hd)
    mean_hz = r * (mean_hd if center is None else mean_hd - mean_h * center.offset)
    dx = results.map(lambda h, z: r * (h - rows.mask(mean_h + z * mean_hz)), h, z)
    covariance = sum_hd - sum_h * rows.mean(d)  # without the rounding of `d`
    return dx, dscale, dbias, -0.5 * (covariance * r) * r * r


_layer = differentiable(_layer_value, _layer_backward)


@compiled
def by_vector(x: Array, *parameters: Array, laid: tuple[Axes | None, ...], **options: Any) -> Array:
    """`(x, scale, bias, epsilon, where=, on=)`. Scale and bias lie along `laid`, or broadcast."""
    *affine, epsilon = parameters
    pairs = zip(affine, laid, strict=True)
    affine = [p if axes is None else along(p, axes, x.ndim) for p, axes in pairs]
    return _layer(x, *affine, epsilon, **options)


def _normalise(
    op: str, x: Any, scale: Any, bias: Any, axis: Any, epsilon: Any, where: Any
) -> Array:
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axes = check.axes(op, axis, len(shape))
    features = tuple(shape[i] for i in axes)
    given = {"scale": 1.0 if scale is None else scale, "bias": 0.0 if bias is None else bias}
    given = {name: check.real(op, name, value) for name, value in given.items()}
    for name, found in zip(given, map(check.shape_of, given.values()), strict=True):
        if found != features and not check.broadcasts(found, shape):
            raise ValueError(
                f"{op}: `{name}` must have shape {features}, that of `axis={axis}`, or broadcast "
                f"to shape {shape} without enlarging it, got {found}"
            )
    return by_vector(
        x,
        *given.values(),
        check.scalar(op, "epsilon", epsilon, 0),
        laid=tuple(axes if check.shape_of(p) == features else None for p in given.values()),
        where=check.mask(op, where, shape),
        on=Vectors(axes, centered=op == "layer_norm"),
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
            Any other shape broadcasts to `x`: `(heads, features)` for a QK norm, or
            `(examples, 1, features)` for an adaptive layer norm.
        bias: Offsets, likewise.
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
