"""What Flax's layers compute. NNX and Linen name their options alike, and `layer` is of either."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import Axes, other_axes
from jaxops._src.core.dtypes import float_type
from jaxops._src.ops.embedding import embed
from jaxops._src.ops.layers import batch_norm as batch
from jaxops._src.ops.layers.channels import Layout, by_channel, per_channel
from jaxops._src.ops.layers.layer_norm import Vectors, by_vector

#: The options that have one possible value, and why.
_FIXED = {
    "axis_index_groups": (None, "statistics are shared over the whole of `axis_name`"),
    "force_float32_reductions": (True, "statistics are always in float32 at least"),
}


def check_options(layer: Any) -> None:
    """Refuses an option that cannot be honoured."""
    for option, (only, reason) in _FIXED.items():
        if (value := getattr(layer, option, only)) is not only:
            raise ValueError(
                f"{type(layer).__name__}: `{option}` must be {only}, got {value!r}; in jaxops, "
                + reason
            )


def axes_of(layer: Any, option: str, x: Any) -> Axes:
    """The sorted axes of `x` that an option names."""
    given, op = getattr(layer, option), type(layer).__name__
    given = given if isinstance(given, tuple | list | range) else (given,)
    return tuple(sorted({check.one_axis(op, option, axis, jnp.ndim(x)) for axis in given}))


class _Call:
    """The checked arguments of a call. The data is widened if the result is wider."""

    def __init__(self, layer: Any, x: Any, scale: Any, bias: Any, mask: Any) -> None:
        check_options(layer)
        self.op = op = type(layer).__name__
        x = jnp.asarray(check.real(op, "x", x))
        self.dtype = float_type(x, scale, bias) if layer.dtype is None else layer.dtype
        self.x = x.astype(float_type(x, jnp.zeros((), self.dtype)))
        self.epsilon = check.scalar(op, "epsilon", layer.epsilon, 0)
        self.where = None
        if mask is not None:  # Flax takes numbers as flags
            self.where = check.fitting(op, "mask", mask, x.shape) != 0


def vector_norm(layer: Any, x: Any, scale: Any, bias: Any, mask: Any, *, centered: bool) -> Array:
    """`LayerNorm` and `RMSNorm`."""
    call, features = _Call(layer, x, scale, bias, mask), axes_of(layer, "feature_axes", x)
    shape = tuple(call.x.shape[i] for i in features)

    def parameter(name: str, p: Any, default: float) -> Any:
        if p is not None and p.size != math.prod(shape):
            raise ValueError(
                f"{call.op}: `x` must have {p.size} entries along `feature_axes`, as `{name}` has, "
                f"got shape {call.x.shape}"
            )
        return default if p is None else p.reshape(shape)

    axes = axes_of(layer, "reduction_axes", x)
    on = Vectors(
        axes, centered, check.named_axis(call.op, "axis_name", layer.axis_name), mask is not None
    )
    affine = parameter("scale", scale, 1.0), parameter("bias", bias, 0.0)
    y = by_vector(call.x, *affine, call.epsilon, laid=(features,) * 2, where=call.where, on=on)
    return y.astype(call.dtype)


def group_norm(layer: Any, x: Any, scale: Any, bias: Any, mask: Any, *, groups: int) -> Array:
    """`GroupNorm`."""
    call = _Call(layer, x, scale, bias, mask)
    last = call.x.ndim - 1
    axes = (*range(1, last), last)
    if layer.reduction_axes is not None:
        axes = axes_of(layer, "reduction_axes", x)
    if last not in axes:
        raise ValueError(
            f"{call.op}: `reduction_axes` must include the last axis, which holds the channels, "
            f"got {layer.reduction_axes}"
        )
    axis_name = check.named_axis(call.op, "axis_name", layer.axis_name)
    on = Layout(last, axes[:-1], groups, axis_name, mask is not None)
    affine = per_channel(call.op, call.x.shape, "axis", last, scale=scale, bias=bias)
    return by_channel(call.x, *affine, call.epsilon, where=call.where, on=on)[0].astype(call.dtype)


def batch_norm(
    layer: Any,
    x: Any,
    scale: Any,
    bias: Any,
    mask: Any,
    running: tuple[Array, Array],
    *,
    training: bool,
    axis_name: Any,
) -> tuple[Array, tuple[Array, Array]]:
    """`BatchNorm`, and its new running mean and variance."""
    call, features = _Call(layer, x, scale, bias, mask), axes_of(layer, "axis", x)
    axis, together = features[0], range(features[0], features[0] + len(features))
    moved = jnp.moveaxis(call.x, features, together).shape

    def merge(x: Array) -> Array:
        """With the feature axes as one."""
        x = jnp.moveaxis(jnp.broadcast_to(x, call.x.shape), features, together)
        return lax.collapse(x, together.start, together.stop)

    x, given = merge(call.x), {"scale": scale, "bias": bias, "mean": running[0], "var": running[1]}
    given = {name: p if p is None else p.ravel() for name, p in given.items()}
    scale, bias, mean, var = per_channel(call.op, x.shape, "axis", axis, **given)
    if training:
        axis_name = check.named_axis(call.op, "axis_name", axis_name)
        on = Layout(axis, other_axes((axis,), x.ndim), None, axis_name, mask is not None)
        where = None if call.where is None else merge(call.where)
        y, stats = by_channel(x, scale, bias, call.epsilon, where=where, on=on)
        new = batch.update_running_stats(mean, var, stats, decay=layer.momentum)
        running = new[0].reshape(running[0].shape), new[1].reshape(running[1].shape)
    else:
        options = {"epsilon": call.epsilon, "channel_axis": axis}
        y = batch.batch_norm_inference(x, scale, bias, mean, var, **options)
    return jnp.moveaxis(y.reshape(moved), together, features).astype(call.dtype), running


def look_up(table: Any, ids: Any) -> Array:
    """`Embed`, whose table of one row serves every id."""
    if not check.has_kind(table, jnp.floating):
        raise TypeError(f"Embed: `dtype` and `param_dtype` must be floating, got {table.dtype}")
    return embed(table, jnp.zeros_like(ids) if len(table) == 1 else ids)
