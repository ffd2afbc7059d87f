"""The one rule of layer, RMS, batch and group norm."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import Axes, along, sum_to_shape, with_rank
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import compiled, differentiable
from jaxops._src.core.sharding import AxisName, auto_partitioned, layout
from jaxops._src.numerics import platform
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
from jaxops._src.numerics.slices import Lazy, Operand, Slices


class ChannelGroups(NamedTuple):
    """Neighbouring channels that pool their statistics."""

    axis: int
    number: int


class Statistics(NamedTuple):
    """Which entries share their statistics, and which statistics."""

    axes: Axes
    centered: bool = True
    groups: ChannelGroups | None = None
    axis_name: AxisName = None
    everywhere: bool = False
    """Whether masked entries are normalised like the others, as in Flax, or come out as 0."""


_Saved = tuple[Center | None, Array]


def _value(
    x: Array, scale: Array, bias: Array, epsilon: Array, *, where: Array | None, on: Statistics
) -> tuple[tuple[Array, list[Array]], _Saved]:
    entries = _Entries(x, where, on)
    center = find_center(entries.counted) if on.centered else None
    variance = mean_square(entries.counted, center)
    r = entries.unless_empty(inverse_spread(variance, epsilon))
    z = Lazy(standardize, x, center, r)
    y = entries.results.map(lambda z, scale, bias: z * scale + bias, z, scale, bias)
    return (y.astype(float_type(x)), entries.report(center, variance)), entries.pack((center, r))


def _backward(
    g: Array,
    saved: _Saved,
    x: Array,
    scale: Array,
    bias: Array,
    epsilon: Array,
    *,
    where: Array | None,
    on: Statistics,
) -> tuple[Array, Array, Array, Array]:
    entries = _Entries(x, where, on)
    center, r = entries.unpack(saved)
    z, h = Lazy(standardize, x, center, r), Lazy(jnp.multiply, g, scale)

    sums = entries.sums(g, scale, bias, center, r)
    mean_h, mean_hz = entries.counted.average(sums.h), entries.counted.average(sums.hz)
    dx = entries.results.map(
        lambda h, z: r * (h - entries.counted.mask(mean_h + z * mean_hz)), h, z
    )
    return dx, sums.dscale, sums.dbias, -0.5 * sums.hz_for_epsilon * r * r


_rule = differentiable(_value, _backward, has_aux=True)


@compiled
def standardized(
    x: Array, *parameters: Array, parameter_axes: tuple[Axes | None, ...], **options: Any
) -> tuple[Array, list[Array]]:
    """The result, and without a gradient the mean, the variance and the count.

    It is called as `(x, scale, bias, epsilon, parameter_axes=, where=, on=)`. Scale and bias lie
    along their `parameter_axes`, or broadcast if those are `None`.
    """
    *affine, epsilon = parameters
    pairs = zip(affine, parameter_axes, strict=True)
    affine = [p if axes is None else along(p, axes, x.ndim) for p, axes in pairs]
    return _rule(x, *affine, epsilon, **options)


class _Sums(NamedTuple):
    """The sums of the backward pass, with `h = g·scale`. The first three are over each slice."""

    h: Array
    hz: Array
    hz_for_epsilon: Array
    """The same without the rounding of `z`, which would add up over the slices."""
    dscale: Array
    dbias: Array


class _Entries:
    """The entries of the data, and all that depends on how they share their statistics."""

    def __init__(self, x: Array, where: Array | None, on: Statistics) -> None:
        self.x, self.on = x, on
        #: The entries that make the statistics.
        self.counted = Slices(x, on.axes, where, axis_name=on.axis_name)
        if on.groups is not None:
            self.counted = _Pooled(x, where, on, on.groups)
        #: The entries that get a result.
        self.results = Slices(x, on.axes) if on.everywhere else self.counted

    def unless_empty(self, r: Array) -> Array:
        """The inverse spread, or 0 where masked entries get a result and none is counted."""
        return jnp.where(self.counted.count == 0, 0, r) if self.on.everywhere else r

    def report(self, center: Center | None, variance: Array) -> list[Array]:
        """The mean, the variance and the count of each slice."""
        zero = jnp.zeros_like(variance)
        mean = zero if center is None else center.pivot + center.offset
        return [x.squeeze(self.on.axes) for x in (mean, variance, self.counted.count + zero)]

    def pack(self, saved: _Saved) -> _Saved:
        """Statistics to keep: once for each group, and not for each of its channels."""
        if not isinstance(self.counted, _Pooled):
            return saved
        return jax.tree.map(partial(self.counted.of_groups, reduce=_first), saved)

    def unpack(self, saved: _Saved) -> _Saved:
        """Undoes `pack`."""
        pooled = self.counted
        return jax.tree.map(pooled.of_channels, saved) if isinstance(pooled, _Pooled) else saved

    def sums(self, g: Array, scale: Array, bias: Array, center: Center | None, r: Array) -> _Sums:
        """In as few passes as the shapes of the parameters allow."""
        shapes = (with_rank(p, self.x.ndim).shape for p in (scale, bias))
        constant = all(shape[i] == 1 for shape in shapes for i in self.on.axes)
        if constant and center is not None:
            found = self._of_channels(g, scale, center, r)
        else:
            found = self._of_vectors(g, scale, bias, center, r)
        dscale, dbias = (
            platform.rounded_as(p, sum_to_shape(d, p.shape))
            for p, d in ((scale, found.dscale), (bias, found.dbias))
        )
        return found._replace(dscale=dscale, dbias=dbias)

    def _of_channels(self, g: Array, scale: Array, center: Center, r: Array) -> _Sums:
        """Where a slice has one scale, the sums of `g` and `g·z` give all the others."""
        sum_g = self.results.sum(g)
        if self.on.groups is None and not self.on.everywhere:  # each slice's `z` has mean 0
            sum_gz = r * centered_sum(self.counted, g, sum_g, from_pivot(self.x, center))
        else:
            sum_gz = r * self.results.sum(g, Lazy(deviations, self.x, center))
        scale = with_rank(scale.astype(r.dtype), r.ndim)
        return _Sums(scale * sum_g, scale * sum_gz, scale * sum_gz, sum_gz, sum_g)

    def _of_vectors(
        self, g: Array, scale: Array, bias: Array, center: Center | None, r: Array
    ) -> _Sums:
        def gradient(parameter: Array, *factors: Operand) -> Array:
            sizes = enumerate(with_rank(parameter, self.x.ndim).shape)
            shared = tuple(i for i, size in sizes if size == 1)
            return Slices(self.x, shared, self.results.where).sum(*factors)

        dscale = gradient(scale, g, Lazy(standardize, self.x, center, r))
        dbias = gradient(bias, g)
        # `z` is `r·(d - offset)`, and the offset can be taken off after the sum.
        h, d = Lazy(jnp.multiply, g, scale), from_pivot(self.x, center)
        if center is None:
            sum_hz = r * self.results.sum(h, d)
            return _Sums(jnp.zeros_like(r), sum_hz, sum_hz, dscale, dbias)
        sum_h, sum_hd = self.results.sum(h), self.results.sum(h, d)
        sum_hz, exact = (r * (sum_hd - sum_h * x) for x in (center.offset, self.counted.mean(d)))
        return _Sums(sum_h, sum_hz, exact, dscale, dbias)


class _Pooled(Slices):
    """A sum is that of one channel, and a mean that of its group."""

    def __init__(
        self, x: Array, where: Array | None, on: Statistics, groups: ChannelGroups
    ) -> None:
        super().__init__(x, on.axes, where, axis_name=on.axis_name)
        self.axis, self.groups = groups
        self.size, self.alone = x.shape[self.axis] // max(1, self.groups), False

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
    """The first entry along an axis, or 0 if it has none."""
    return lax.slice_in_dim(x, 0, min(1, x.shape[axis]), axis=axis).sum(axis)
