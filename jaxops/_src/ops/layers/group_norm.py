"""Group normalisation."""

from typing import Any

from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import other_axes
from jaxops._src.core.rule import public
from jaxops._src.ops.layers.channels import per_channel
from jaxops._src.ops.layers.standardization import ChannelGroups, Statistics, standardized


def divisor(op: str, name: str, value: Any, channels: int) -> int:
    """A checked number or size of groups."""
    number = check.integer(op, name, value)
    if number < 1 or channels % number:
        raise ValueError(
            f"{op}: `{name}` must be positive and divide the {channels} channels, got {number}"
        )
    return number


@public
def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: ArrayLike = 1e-5,
    channel_axis: int = 1,
    where: ArrayLike | None = None,
) -> Array:
    """Gives each group of channels, in each example, mean 0 and variance 1, then scales and shifts.

    With `r = 1 / √(variance + epsilon)`, `z = (x - mean)·r` and `h = g·scale`, the value is
    `z·scale + bias` and the backward rule is `r·(h - mean(h) - z·mean(h·z))`.

    Args:
        x: The input, with the examples on its first axis.
        scale: One factor for each channel, or `None` for 1.
        bias: One offset for each channel, or `None` for 0.
        groups: The number of groups of neighbouring channels. It divides that of the channels.
        epsilon: Added to the variance.
        channel_axis: The axis of `x` that holds the channels: 1 for NCHW, -1 for NHWC.
        where: Selects the entries that count. The others come out as 0.

    See also:
        `layer_norm`, `batch_norm`

    Examples:
        >>> print(jaxops.group_norm([[999.0, 1001.0, 0.0, 4.0]], groups=2, epsilon=0))
        [[-1.  1. -1.  1.]]
    """
    op = "group_norm"
    x = check.real(op, "x", x)
    shape = check.shape_of(x)
    axis = check.one_axis(op, "channel_axis", channel_axis, len(shape))
    if axis == 0:
        raise ValueError(
            f"{op}: `channel_axis` must not be the first axis of shape {shape}, which holds the "
            "examples; for one example, pass `x[None]`"
        )
    pooled = ChannelGroups(axis, divisor(op, "groups", groups, shape[axis]))
    return standardized(
        x,
        *per_channel(op, shape, "channel_axis", axis, scale=scale, bias=bias),
        check.scalar(op, "epsilon", epsilon, 0),
        parameter_axes=((axis,),) * 2,
        where=check.mask(op, where, shape),
        on=Statistics(other_axes((0, axis), len(shape)), groups=pooled),
    )[0]
