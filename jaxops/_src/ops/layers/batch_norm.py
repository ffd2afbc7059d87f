"""Batch normalisation: in training, at inference, and folded into the layer before it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import along, other_axes
from jaxops._src.core.dtypes import float_type, wide_type, widen
from jaxops._src.core.rule import compiled, differentiable, public
from jaxops._src.core.sharding import AxisName
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.numerics.moments import (
    Center,
    centered_sum,
    find_center,
    from_pivot,
    inverse_spread,
    mean_square,
    standardize,
)
from jaxops._src.numerics.slices import Lazy, Slices


class BatchStats(NamedTuple):
    """The statistics of a batch: one entry for each channel, in float32 at least."""

    mean: Array
    """The mean of the selected entries, or 0 if there are none."""
    variance: Array
    """Their biased variance, or 0 if there are none."""
    count: Array  # type: ignore[assignment]  # hides tuple.count
    """Their number."""


BatchStats.__module__ = "jaxops"


def _per_channel(op: str, shape: check.Shape, axis_name: str, axis: int, **given: Any) -> list[Any]:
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


def _spread(x: Array, axis: int, *vectors: Array) -> list[Array]:
    """Per-channel vectors in the wide dtype of `x`, laid along its channel axis."""
    return [along(v.astype(wide_type(x)), (axis,), x.ndim) for v in vectors]


def _inference_value(x: Array, *vectors: Array, axis: int) -> tuple[Array, None]:
    scale, bias, mean, variance, epsilon = _spread(x, axis, *vectors)
    # The mean is subtracted first: folded into the bias, a large one would cancel. Written as a
    # sum, XLA would fold it all the same when the gain is a constant 1.
    y = bias - (mean - widen(x)) * (scale * lax.rsqrt(variance + epsilon))
    return y.astype(float_type(x)), None


def _inference_backward(g: Array, _: None, x: Array, *vectors: Array, axis: int) -> list[Array]:
    scale, _bias, mean, variance, epsilon = _spread(x, axis, *vectors)
    channels, r = Slices(x, other_axes((axis,), x.ndim)), lax.rsqrt(variance + epsilon)
    dscale, dbias = channels.sum(g, Lazy(jnp.subtract, x, mean)) * r, channels.sum(g)
    gain = scale * r
    dvariance = -0.5 * dscale * gain * r
    per_channel = (dscale, dbias, -gain * dbias, dvariance, dvariance)
    return [widen(g) * gain, *(c.squeeze(channels.axes) for c in per_channel)]


_inference = differentiable(_inference_value, _inference_backward)


@public
def batch_norm_inference(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    variance: ArrayLike,
    *,
    epsilon: ArrayLike = 1e-5,
    channel_axis: int = 1,
) -> Array:
    """Normalises with stored statistics: `(x - mean)·scale / √(variance + epsilon) + bias`.

    Every input gets its true gradient, the statistics included. A large mean does not
    cancel.

    Args:
        x: The input, of any rank.
        scale: One factor for each channel, or `None` for 1.
        bias: One offset for each channel, or `None` for 0.
        mean: The mean of each channel.
        variance: The variance of each channel.
        epsilon: Added to the variance; the sum must be positive.
        channel_axis: The axis of `x` that holds the channels: 1 for NCHW, -1 for NHWC.

    Examples:
        >>> print(jaxops.batch_norm_inference([[1000001.0]], None, None, [1e6], [2], epsilon=0))
        [[0.7071]]
    """
    op = "batch_norm_inference"
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axis = check.one_axis(op, "channel_axis", channel_axis, len(shape))
    vectors = _per_channel(
        op, shape, "channel_axis", axis, scale=scale, bias=bias, mean=mean, variance=variance
    )
    return _inference(x, *vectors, check.scalar(op, "epsilon", epsilon, 0), axis=axis)


_Saved = tuple[Center, Array]


def _training_value(
    x: Array, *vectors: Array, where: Array | None, axis: int, axis_name: AxisName
) -> tuple[tuple[Array, BatchStats], _Saved]:
    scale, bias, epsilon = _spread(x, axis, *vectors)
    channels = Slices(x, other_axes((axis,), x.ndim), where, axis_name=axis_name)
    center = find_center(channels)
    variance = mean_square(channels, center)
    r = inverse_spread(variance, epsilon)
    y = channels.map(jnp.add, Lazy(standardize, x, center, scale * r), bias)
    stats = (center.pivot + center.offset, variance, channels.count + jnp.zeros_like(variance))
    stats = BatchStats(*(s.squeeze(channels.axes) for s in stats))
    return (y.astype(float_type(x)), stats), (center, r)


def _training_backward(
    g: Array,
    saved: _Saved,
    x: Array,
    *vectors: Array,
    where: Array | None,
    axis: int,
    axis_name: AxisName,
) -> list[Array]:
    (center, r), scale = saved, _spread(x, axis, *vectors)[0]
    channels = Slices(x, other_axes((axis,), x.ndim), where, axis_name=axis_name)
    z, d = Lazy(standardize, x, center, r), from_pivot(x, center)

    dbias = channels.sum(g)
    dscale = r * centered_sum(channels, g, dbias, d)
    mean_g, mean_gz = channels.average(dbias), channels.average(dscale)
    dx = channels.map(lambda g, z: scale * r * (g - mean_g - z * mean_gz), g, z)
    per_channel = (dscale, dbias, -0.5 * dscale * scale * r * r)
    return [dx, *(c.squeeze(channels.axes) for c in per_channel)]


_training = differentiable(_training_value, _training_backward, has_aux=True)


@public
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: ArrayLike = 1e-5,
    channel_axis: int = 1,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> tuple[Array, BatchStats]:
    """Normalises each channel with the mean and the biased variance of this batch.

    With `r = 1 / √(variance + epsilon)` and `z = (x - mean)·r`, the value is
    `z·scale + bias` and the backward rule is `scale·r·(g - mean(g) - z·mean(g·z))`.

    Args:
        x: The input, of any rank.
        scale: One factor for each channel, or `None` for 1.
        bias: One offset for each channel, or `None` for 0.
        epsilon: Added to the variance.
        channel_axis: The axis of `x` that holds the channels: 1 for NCHW, -1 for NHWC.
        where: Selects the entries that count. The others come out as 0.
        axis_name: An axis of `shard_map` or `vmap` over which the batch continues.

    Returns:
        The normalised array, and the statistics for `update_running_stats`, which carry no
            gradient.

    Examples:
        >>> y, stats = jaxops.batch_norm([[9999.0], [10000.0], [10001.0]])
        >>> print(y[:, 0], stats.mean, stats.variance)
        [-1.2247  0.      1.2247] [10000.] [0.6667]
    """
    op = "batch_norm"
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axis = check.one_axis(op, "channel_axis", channel_axis, len(shape))
    return _training(
        x,
        *_per_channel(op, shape, "channel_axis", axis, scale=scale, bias=bias),
        check.scalar(op, "epsilon", epsilon, 0),
        where=check.mask(op, where, shape),
        axis=axis,
        axis_name=check.named_axis(op, "axis_name", axis_name),
    )


@compiled
def _running(mean: Array, variance: Array, *rest: Array) -> tuple[Array, Array]:
    dtype = wide_type(mean, variance)
    batch_mean, batch_variance, n, decay, ddof = (x.astype(dtype) for x in rest)

    def blend(old: Array, new: Array, skip: Array) -> Array:
        mixed = decay * old.astype(dtype) + (1 - decay) * jnp.where(skip, 0, new)
        return jnp.where(skip, old.astype(dtype), mixed).astype(float_type(old))

    corrected = batch_variance * safe_div(n, n - ddof)
    return blend(mean, batch_mean, n == 0), blend(variance, corrected, (n == 0) | (n <= ddof))


@public
def update_running_stats(
    mean: ArrayLike,
    variance: ArrayLike,
    stats: BatchStats,
    *,
    decay: ArrayLike = 0.99,
    ddof: ArrayLike = 0,
) -> tuple[Array, Array]:
    """Moves running statistics towards those of a batch: `decay·old + (1 - decay)·new`.

    A channel with nothing selected keeps its mean and variance, and one with a count of at
    most `ddof` keeps its variance. Hold running statistics in float32: in half precision a
    step of 1% can round away.

    Args:
        mean: The running mean.
        variance: The running variance.
        stats: The second result of `batch_norm`.
        decay: Flax's `momentum`, and one minus PyTorch's.
        ddof: 0 averages the biased variance, as Flax does; 1 the unbiased, as PyTorch does.

    Returns:
        The new mean and variance.

    Examples:
        >>> _, stats = jaxops.batch_norm([[1.0], [3.0]])
        >>> print(*jaxops.update_running_stats([0], [1], stats, decay=0.9, ddof=1))
        [0.2] [1.1]
    """
    op = "update_running_stats"
    if not isinstance(stats, tuple | list) or len(stats) != 3:
        raise TypeError(
            f"{op}: `stats` must be the (mean, variance, count) that batch_norm returns, "
            f"got {stats!r:.60}"
        )
    shape = check.shape_of(check.real(op, "stats.mean", stats[0]))
    names = ("mean", "variance", "stats.mean", "stats.variance", "stats.count")
    vectors = [
        check.parameter(op, name, value, shape, "that of `stats.mean`")
        for name, value in zip(names, (mean, variance, *stats), strict=True)
    ]
    return _running(
        *vectors, check.scalar(op, "decay", decay, 0, 1), check.scalar(op, "ddof", ddof)
    )


@compiled
def _fold(kernel: Array, *vectors: Array, axis: int) -> tuple[Array, Array]:
    def fold(kernel: Array, *vectors: Array) -> tuple[Array, Array]:
        kernel_bias, scale, bias, mean, variance, epsilon = _spread(kernel, axis, *vectors)
        gain = scale * lax.rsqrt(variance + epsilon)
        shift = lax.squeeze(bias - (mean - kernel_bias) * gain, other_axes((axis,), kernel.ndim))
        shift = jnp.broadcast_to(shift, kernel.shape[axis : axis + 1])
        return (widen(kernel) * gain).astype(float_type(kernel)), shift.astype(float_type(kernel))

    return jax.checkpoint(fold, prevent_cse=False)(kernel, *vectors)  # keeps no widened kernel


@public
def fold_batch_norm(
    kernel: ArrayLike,
    kernel_bias: ArrayLike | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    variance: ArrayLike,
    *,
    epsilon: ArrayLike = 1e-5,
    out_axis: int = -1,
) -> tuple[Array, Array]:
    """Merges `batch_norm_inference` into the convolution or dense layer before it.

    With `k = scale / √(variance + epsilon)`, the new kernel is `kernel·k` and the new bias is
    `(kernel_bias - mean)·k + bias`, computed in float32 at least.

    Args:
        kernel: The layer's weights.
        kernel_bias: The layer's bias, or `None`.
        scale: The batch norm's scale, or `None`.
        bias: The batch norm's bias, or `None`.
        mean: Its running mean.
        variance: Its running variance.
        epsilon: Its epsilon.
        out_axis: The kernel's axis of output channels: -1 for Flax, 0 for PyTorch and Equinox.

    Returns:
        The new kernel and bias, both in the kernel's dtype.

    Examples:
        >>> print(*jaxops.fold_batch_norm([[6.0]], None, [1], [5], [2], [4], epsilon=0))
        [[3.]] [4.]
    """
    op = "fold_batch_norm"
    kernel = check.real(op, "kernel", kernel)
    shape = check.shape_of(kernel)
    axis = check.one_axis(op, "out_axis", out_axis, len(shape))
    given = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    vectors = _per_channel(op, shape, "out_axis", axis, kernel_bias=kernel_bias, **given)
    return _fold(kernel, *vectors, check.scalar(op, "epsilon", epsilon, 0), axis=axis)
