"""Batch norm in training and group norm: one rule, on sums for each channel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import Axes, along, other_axes
from jaxops._src.core.dtypes import float_type, wide_type
from jaxops._src.core.rule import differentiable
from jaxops._src.core.sharding import AxisName, auto_partitioned, layout
from jaxops._src.numerics.moments import (
    Center,
    centered_sum,
    deviations,
    find_center,
    from_pivot,
    inverse_spread,
    mean_square,
    standardize,
)
from jaxops._src.numerics.slices import Lazy, Slices


def per_channel(op: str, shape: check.Shape, axis_name: str, axis: int, **given: Any) -> list[Any]:
    """Checks vectors with one entry for each channel. A missing scale is 1; a bias, 0."""
    vectors = []
    for name, value in given.items():
        default = {"scale": 1.0, "bias": 0.0, "kernel_bias": 0.0}.get(name)
        x = check.real(op, name, default if value is None else value)
        meaning = f"one entry for each channel on `{axis_name}={axis}` of shape {shape}"
        matching = [str(i) for i, n in enumerate(shape) if (n,) == check.shape_of(x)]
        if matching:
            meaning += f" (did you mean {axis_name}={' or '.join(matching)}?)"
        vectors.append(check.parameter(op, name, x, (shape[axis],), meaning))
    return vectors


def spread(x: Array, axis: int, *vectors: Array) -> list[Array]:
    """Per-channel vectors in the wide dtype of `x`, laid along its channel axis."""
    return [along(v.astype(wide_type(x)), (axis,), x.ndim) for v in vectors]


class Layout(NamedTuple):
    """Which entries share their statistics."""

    axis: int
    """The axis of the channels."""
    axes: Axes
    """The axes along which a channel is summed."""
    groups: int | None = None
    """Into how many groups neighbouring channels are pooled."""
    axis_name: AxisName = None
    everywhere: bool = False
    """Whether masked entries are normalised like the others, as in Flax, or come out as 0."""


class _Groups(Slices):
    """A sum is that of one channel, and a mean that of its group."""

    def __init__(self, x: Array, where: Array | None, on: Layout, groups: int) -> None:
        super().__init__(x, on.axes, where, axis_name=on.axis_name)
        self.axis, self.groups, self.size = on.axis, groups, x.shape[on.axis] // groups
        self.alone = False

    def _resized(self, fun: Callable[[Array], Array], x: Array, split: Any) -> Array:
        out_layout = [split if i == self.axis else each for i, each in enumerate(layout(x))]
        return auto_partitioned(fun, [x], out_layout)

    def of_groups(self, x: Array, reduce: Callable[..., Array]) -> Array:
        """From one number for each channel, one for each group."""
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]

        def reduced(x: Array) -> Array:
            x = jnp.broadcast_to(x, (*before, self.groups * self.size, *after))
            return reduce(x.reshape(*before, self.groups, self.size, *after), self.axis + 1)

        return self._resized(reduced, x, None)

    def of_channels(self, x: Array) -> Array:
        """From one number for each group, one for each channel."""
        repeat = partial(jnp.repeat, repeats=self.size, axis=self.axis)
        return self._resized(repeat, x, layout(self.x)[self.axis])

    def pool(self, totals: Array) -> Array:
        return self.of_channels(self.of_groups(super().pool(totals), jnp.sum))


def _first(x: Array, axis: int) -> Array:
    return lax.index_in_dim(x, 0, axis, keepdims=False)


def _slices(x: Array, where: Array | None, on: Layout) -> tuple[Slices, Slices]:
    """The entries that make the statistics, and those that get a result."""
    plain = Slices(x, on.axes, where, axis_name=on.axis_name)
    channels = plain if on.groups is None else _Groups(x, where, on, on.groups)
    return channels, Slices(x, on.axes) if on.everywhere else channels


_Saved = tuple[Center, Array]


def _value(
    x: Array, *vectors: Array, where: Array | None, on: Layout
) -> tuple[tuple[Array, list[Array]], _Saved]:
    scale, bias, epsilon = spread(x, on.axis, *vectors)
    channels, results = _slices(x, where, on)
    center = find_center(channels)
    variance = mean_square(channels, center)
    r = inverse_spread(variance, epsilon)
    r = jnp.where(channels.count == 0, 0, r) if on.everywhere else r
    y = results.map(jnp.add, Lazy(standardize, x, center, scale * r), bias)
    stats = (center.pivot + center.offset, variance, channels.count + jnp.zeros_like(variance))
    saved = center, r
    if isinstance(channels, _Groups):
        saved = jax.tree.map(partial(channels.of_groups, reduce=_first), saved)
    return (y.astype(float_type(x)), [s.squeeze(on.axes) for s in stats]), saved


def _backward(
    g: Array, saved: _Saved, x: Array, *vectors: Array, where: Array | None, on: Layout
) -> list[Array]:
    scale, (channels, results) = spread(x, on.axis, *vectors)[0], _slices(x, where, on)
    if isinstance(channels, _Groups):
        saved = jax.tree.map(channels.of_channels, saved)
    center, r = saved
    z = Lazy(standardize, x, center, r)

    dbias = results.sum(g)
    if on.groups is None and not on.everywhere:  # each channel's `z` has mean 0
        dscale = r * centered_sum(channels, g, dbias, from_pivot(x, center))
    else:
        dscale = r * results.sum(g, Lazy(deviations, x, center))
    mean_h, mean_hz = channels.average(scale * dbias), channels.average(scale * dscale)
    dx = results.map(lambda g, z: r * (scale * g - channels.mask(mean_h + z * mean_hz)), g, z)
    dvectors = (dscale, dbias, -0.5 * dscale * scale * r * r)
    return [dx, *(d.sum(other_axes((on.axis,), x.ndim)) for d in dvectors)]


#: `by_channel(x, scale, bias, epsilon, where=, on=)` gives the result, and without a gradient
#: the mean, the variance and the count.
by_channel = differentiable(_value, _backward, has_aux=True)
