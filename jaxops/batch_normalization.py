"""Batch normalisation: in training, at inference, and folded into the layer before it."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike
from jaxops._arrays import along, float_type, other_axes, reread, wide_type, widen
from jaxops._autodiff import differentiable

__all__ = ["batch_norm_inference"]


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
    # The mean is subtracted first: folded into the bias, a large one would cancel.
    y = (widen(x) - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    return y.astype(float_type(x)), None


def _inference_backward(g: Array, _: None, x: Array, *vectors: Array, axis: int) -> list[Array]:
    scale, _bias, mean, variance, epsilon = _spread(x, axis, *vectors)
    batch, inverse = other_axes((axis,), x.ndim), lax.rsqrt(variance + epsilon)
    dbias = widen(reread(g)).sum(batch, keepdims=True)
    g2, x2, mean2 = reread((g, x, mean))
    dscale = (widen(g2) * (widen(x2) - mean2)).sum(batch, keepdims=True) * inverse
    gain = scale * inverse
    dvariance = -0.5 * dscale * gain * inverse
    per_channel = (dscale, dbias, -gain * dbias, dvariance, dvariance)
    return [widen(g) * gain, *(lax.squeeze(c, batch) for c in per_channel)]


_inference = differentiable(_inference_value, _inference_backward)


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
