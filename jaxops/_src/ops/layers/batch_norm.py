"""Batch normalisation: in training, at inference, and folded into the layer before it."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import other_axes
from jaxops._src.core.dtypes import float_type, wide_type, widen
from jaxops._src.core.rule import compiled, differentiable, public
from jaxops._src.core.sharding import AxisName, plainly_sharded, shard_like
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_div
from jaxops._src.numerics.slices import Lazy, Slices
from jaxops._src.ops.layers.channels import per_channel, spread
from jaxops._src.ops.layers.standardization import Statistics, standardized


class BatchStats(NamedTuple):
    """The statistics of a batch: one entry for each channel, in float32 at least."""

    mean: Array
    """The mean of the selected entries, or 0 if there are none."""
    variance: Array
    """Their biased variance, or 0 if there are none."""
    count: Array  # type: ignore[assignment]  # hides tuple.count
    """Their number."""


BatchStats.__module__ = "jaxops"


def _inference_value(x: Array, *vectors: Array, axis: int) -> tuple[Array, None]:
    scale, bias, mean, variance, epsilon = spread(x, axis, *vectors)
    # The mean is subtracted first: folded into the bias, a large one would cancel. Written as a
    # sum, XLA would fold it all the same when the gain is a constant 1.
    y = bias - (mean - widen(x)) * (scale * lax.rsqrt(variance + epsilon))
    return y.astype(float_type(x)), None


def _inference_backward(g: Array, _: None, x: Array, *vectors: Array, axis: int) -> list[Array]:
    scale, _bias, mean, variance, epsilon = spread(x, axis, *vectors)
    channels, r = Slices(x, other_axes((axis,), x.ndim)), lax.rsqrt(variance + epsilon)
    dscale, dbias = channels.sum(g, Lazy(jnp.subtract, x, mean)) * r, channels.sum(g)
    gain = scale * r
    dvariance = -0.5 * dscale * gain * r
    dvectors = (
        c.squeeze(channels.axes) for c in (dscale, dbias, -gain * dbias, dvariance, dvariance)
    )
    return [widen(g) * gain, *map(platform.rounded_as, vectors, dvectors)]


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

    See also:
        `batch_norm`, `fold_batch_norm`

    Examples:
        >>> print(jaxops.batch_norm_inference([[1000001.0]], None, None, [1e6], [2], epsilon=0))
        [[0.7071]]
    """
    op = "batch_norm_inference"
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axis = check.one_axis(op, "channel_axis", channel_axis, len(shape))
    vectors = per_channel(
        op, shape, "channel_axis", axis, scale=scale, bias=bias, mean=mean, variance=variance
    )
    return _inference(x, *vectors, check.scalar(op, "epsilon", epsilon, 0), axis=axis)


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

    See also:
        `update_running_stats`, `batch_norm_inference`, `group_norm`

    Examples:
        >>> y, stats = jaxops.batch_norm([[9999.0], [10000.0], [10001.0]])
        >>> print(y[:, 0], stats.mean, stats.variance)
        [-1.2247  0.      1.2247] [10000.] [0.6667]
    """
    op = "batch_norm"
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axis = check.one_axis(op, "channel_axis", channel_axis, len(shape))
    axis_name = check.named_axis(op, "axis_name", axis_name)
    y, stats = standardized(
        x,
        *per_channel(op, shape, "channel_axis", axis, scale=scale, bias=bias),
        check.scalar(op, "epsilon", epsilon, 0),
        parameter_axes=((axis,),) * 2,
        where=check.mask(op, where, shape),
        on=Statistics(other_axes((axis,), len(shape)), axis_name=axis_name),
    )
    return y, BatchStats(*stats)


@compiled
def _running(mean: Array, variance: Array, *rest: Array, skips: bool) -> tuple[Array, Array]:
    mean, variance, rest = plainly_sharded((mean, variance, rest))
    dtype = wide_type(mean, variance)
    batch_mean, batch_variance, n, decay, ddof = (x.astype(dtype) for x in rest)

    def blend(old: Array, new: Array, skip: Array) -> Array:
        new, skip = (shard_like(x, old) if x.ndim == old.ndim else x for x in (new, skip))
        mixed = decay * old.astype(dtype) + (1 - decay) * jnp.where(skip, 0, new)
        return jnp.where(skip, old.astype(dtype), mixed).astype(wide_type(old))

    # An entry whose square overflows shows in these squares, however large the batch is.
    squares = n * batch_variance + jnp.square(batch_mean)
    unusable = (n == 0) | (skips & ~jnp.isfinite(squares))
    corrected = jnp.where(unusable, 0, batch_variance) * safe_div(n, n - ddof)
    return blend(mean, batch_mean, unusable), blend(variance, corrected, unusable | (n <= ddof))


@public
def update_running_stats(
    mean: ArrayLike,
    variance: ArrayLike,
    stats: BatchStats,
    *,
    decay: ArrayLike = 0.99,
    ddof: ArrayLike = 0,
    nonfinite: Literal["propagate", "skip"] = "skip",
) -> tuple[Array, Array]:
    """Moves running statistics towards those of a batch: `decay·old + (1 - decay)·new`.

    A channel with nothing selected keeps its mean and variance, and one with a count of at
    most `ddof` keeps its variance.

    Args:
        mean: The running mean.
        variance: The running variance.
        stats: The second result of `batch_norm`.
        decay: Flax's `momentum`, and one minus PyTorch's.
        ddof: 0 averages the biased variance, as Flax does; 1 the unbiased, as PyTorch does.
        nonfinite: What a batch does that holds NaN or inf in a channel, or whose squares overflow
            there, as that of 1e20 does in float32. Under `"skip"` the channel keeps its old mean
            and variance. Under `"propagate"` the batch counts like any other, as in Flax and
            PyTorch.

    Returns:
        The new mean and variance, in float32 at least, in which a small step does not round away.

    See also:
        `batch_norm`, `batch_norm_inference`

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
    scalars = check.scalar(op, "decay", decay, 0, 1), check.scalar(op, "ddof", ddof)
    skips = check.option(op, "nonfinite", nonfinite, ("propagate", "skip")) == "skip"
    return _running(*vectors, *scalars, skips=skips)


@compiled
def _fold(kernel: Array, *vectors: Array, axis: int) -> tuple[Array, Array]:
    def fold(kernel: Array, *vectors: Array) -> tuple[Array, Array]:
        kernel_bias, scale, bias, mean, variance, epsilon = spread(kernel, axis, *vectors)
        gain = scale * lax.rsqrt(variance + epsilon)
        shift = lax.squeeze(bias - (mean - kernel_bias) * gain, other_axes((axis,), kernel.ndim))
        shift = jnp.broadcast_to(shift, kernel.shape[axis : axis + 1])
        return (widen(kernel) * gain).astype(float_type(kernel)), shift.astype(float_type(kernel))

    lean = jax.checkpoint(fold, prevent_cse=False)  # keeps no widened kernel
    return lean(*plainly_sharded((kernel, *vectors)))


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

    See also:
        `batch_norm_inference`

    Examples:
        >>> print(*jaxops.fold_batch_norm([[6.0]], None, [1], [5], [2], [4], epsilon=0))
        [[3.]] [4.]
    """
    op = "fold_batch_norm"
    kernel = check.real(op, "kernel", kernel)
    shape = check.shape_of(kernel)
    axis = check.one_axis(op, "out_axis", out_axis, len(shape))
    given = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    vectors = per_channel(op, shape, "out_axis", axis, kernel_bias=kernel_bias, **given)
    return _fold(kernel, *vectors, check.scalar(op, "epsilon", epsilon, 0), axis=axis)
