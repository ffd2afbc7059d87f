"""What Flax's layers compute. NNX and Linen name their options alike, and `layer` is of either."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import Axes, along, other_axes
from jaxops._src.core.dtypes import float_type, is_float, widen
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.frameworks.inputs import any_complex, rows_as_indexed
from jaxops._src.numerics.slices import Slices
from jaxops._src.ops.layers import batch_norm as batch
from jaxops._src.ops.layers.channels import per_channel
from jaxops._src.ops.layers.standardization import ChannelGroups, Statistics, standardized


def is_left_to_flax(layer: Any, x: Any) -> bool:
    """Whether a norm has data, dtypes or options for which jaxops has no rule."""
    return (
        any_complex(x, layer.dtype, layer.param_dtype)
        or layer.axis_index_groups is not None
        or not getattr(layer, "force_float32_reductions", True)
        or any(np.ndim(getattr(layer, option, 0)) for option in ("epsilon", "momentum"))
    )


def axes_of(layer: Any, option: str, x: Any) -> Axes:
    """The sorted axes of `x` that an option names."""
    given, op = getattr(layer, option), type(layer).__name__
    return tuple(sorted({check.one_axis(op, option, i, jnp.ndim(x)) for i in check.several(given)}))


class _Call:
    """The checked arguments of a call. The data is widened if the result is wider."""

    def __init__(self, layer: Any, x: Any, scale: Any, bias: Any, mask: Any) -> None:
        self.op = op = type(layer).__name__
        x = jnp.asarray(check.real(op, "x", x))
        self.dtype = float_type(x, scale, bias) if layer.dtype is None else layer.dtype
        x = x if is_float(x) else widen(x)  # integers must not be rounded to a narrow `dtype`
        self.x = x.astype(float_type(x, jnp.zeros((), self.dtype)))
        self.epsilon = check.scalar(op, "epsilon", layer.epsilon, 0)
        self.where = None
        if mask is not None:  # Flax takes numbers as flags
            self.where = check.fitting(op, "mask", mask, x.shape) != 0

    def statistics(self, axes: Axes, axis_name: Any, **options: Any) -> Statistics:
        """With Flax's rule that masked entries are normalised too."""
        axis_name = check.named_axis(self.op, "axis_name", axis_name)
        return Statistics(axes, axis_name=axis_name, everywhere=self.where is not None, **options)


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

    on = call.statistics(axes_of(layer, "reduction_axes", x), layer.axis_name, centered=centered)
    parameters = parameter("scale", scale, 1.0), parameter("bias", bias, 0.0), call.epsilon
    y, _ = standardized(
        call.x, *parameters, parameter_axes=(features,) * 2, where=call.where, on=on
    )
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
    on = call.statistics(axes[:-1], layer.axis_name, groups=ChannelGroups(last, groups))
    parameters = (
        *per_channel(call.op, call.x.shape, "axis", last, scale=scale, bias=bias),
        call.epsilon,
    )
    y, _ = standardized(call.x, *parameters, parameter_axes=((last,),) * 2, where=call.where, on=on)
    return y.astype(call.dtype)


@jax.custom_jvp
def _with_derivative_of(value: Array, formula: Array) -> Array:
    return value


@_with_derivative_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return keep_rules_in_jvp(lambda: _with_derivative_of(*primals)), tangents[1]


def _with_gradients(stats: list[Array], x: Array, where: Array | None, on: Statistics) -> Any:
    """The statistics of a batch, which in Linen have a gradient. Only that runs these formulas."""
    mean, variance, count = stats

    def formulas(x: Array) -> tuple[Array, Array]:
        channels = Slices(x, on.axes, where, axis_name=on.axis_name)
        d = channels.mask(widen(x) - along(mean, other_axes(on.axes, x.ndim), x.ndim))
        first, second = (channels.mean(power).squeeze(on.axes) for power in (d, d * d))
        return first, second - first * first

    found = jax.checkpoint(formulas, prevent_cse=False)(x)
    return *map(_with_derivative_of, (mean, variance), found), count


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
    call = _Call(layer, x, scale, bias, mask if training else None)
    features = axes_of(layer, "axis", x)
    axis = features[0] if features else 0
    together = range(axis, axis + len(features))
    moved = jnp.moveaxis(call.x, features, together).shape

    def merge(x: Array) -> Array:
        """With the feature axes as one."""
        x = jnp.moveaxis(jnp.broadcast_to(x, call.x.shape), features, together)
        return x.reshape(
            *moved[:axis], math.prod(moved[axis : together.stop]), *moved[together.stop :]
        )

    x, given = merge(call.x), {"scale": scale, "bias": bias, "mean": running[0], "var": running[1]}
    given = {name: p if p is None else p.ravel() for name, p in given.items()}
    scale, bias, mean, var = per_channel(call.op, x.shape, "axis", axis, **given)
    if training:
        on = call.statistics(other_axes((axis,), x.ndim), axis_name)
        where = None if call.where is None else merge(call.where)
        y, stats = standardized(
            x, scale, bias, call.epsilon, parameter_axes=((axis,),) * 2, where=where, on=on
        )
        stats = _with_gradients(stats, x, where, on)
        new = batch.update_running_stats(mean, var, stats, decay=layer.momentum)
        running = new[0].reshape(running[0].shape), new[1].reshape(running[1].shape)
    else:
        options = {"epsilon": call.epsilon, "channel_axis": axis}
        y = batch.batch_norm_inference(x, scale, bias, mean, var, **options)
    return jnp.moveaxis(y.reshape(moved), together, features).astype(call.dtype), running


def look_up(table: Array, ids: Any) -> Array:
    """`Embed`. An id out of range gives NaN and no gradient, but one row serves every id."""
    rows, inside = rows_as_indexed("Embed", "inputs", table, ids)
    return rows if table.shape[0] == 1 else jnp.where(inside, rows, jnp.nan)
