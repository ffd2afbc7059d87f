"""Flax Linen's layers, computed by jaxops. Their arguments, variables and dtypes are Flax's."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.dtypes import is_float
from jaxops._src.frameworks import flax_layers
from jaxops._src.frameworks.extras import needs
from jaxops._src.ops.layers.group_norm import divisor

with needs(__name__, "flax"):
    from flax import linen as nn

__all__ = ["BatchNorm", "Embed", "GroupNorm", "LayerNorm", "RMSNorm"]


def _features(layer: Any, option: str, x: Any) -> list[int]:
    return [jnp.shape(x)[i] for i in flax_layers.axes_of(layer, option, x)]


def _affine(layer: Any, shape: list[int]) -> list[Array | None]:
    return [
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    ]


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, with the rule of `layer_norm`."""

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        scale, bias = _affine(self, _features(self, "feature_axes", x))
        return flax_layers.vector_norm(self, x, scale, bias, mask, centered=True)


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm`, with the rule of `rms_norm`."""

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        scale, _ = _affine(self, _features(self, "feature_axes", x))
        return flax_layers.vector_norm(self, x, scale, None, mask, centered=False)


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, with the rule of `group_norm`."""

    @nn.compact
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        channels = jnp.shape(x)[-1]
        if (self.num_groups is None) == (self.group_size is None):
            raise ValueError(
                "GroupNorm: exactly one of `num_groups` and `group_size` must be None, got "
                f"{self.num_groups} and {self.group_size}"
            )
        if self.group_size is None:
            groups = divisor("GroupNorm", "num_groups", self.num_groups, channels)
        else:
            groups = channels // divisor("GroupNorm", "group_size", self.group_size, channels)
        scale, bias = _affine(self, [channels])
        return flax_layers.group_norm(self, x, scale, bias, mask, groups=groups)


class BatchNorm(nn.BatchNorm):
    """`nn.BatchNorm`, with the rules of `batch_norm` and `batch_norm_inference`."""

    @nn.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalises `x`, and in training updates the running statistics."""
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, use_running_average, mask=mask)
        stored = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = _features(self, "axis", x)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale, bias = _affine(self, shape)
        starting = self.is_initializing()  # perhaps outside the map that binds the axis
        options: Any = {"training": not stored, "axis_name": None if starting else self.axis_name}
        y, running = flax_layers.batch_norm(
            self, x, scale, bias, mask, (mean.value, var.value), **options
        )
        if not stored and not starting:
            mean.value, var.value = running
        return y


class Embed(nn.Embed):
    """`nn.Embed`, with the rule of `embed`."""

    def __call__(self, inputs: Array) -> Array:
        """The row of each id."""
        table: Any = self.promote_dtype(self.embedding, dtype=self.dtype, inexact=False)[0]
        return flax_layers.look_up(table, inputs) if is_float(table) else super().__call__(inputs)
