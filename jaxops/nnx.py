"""Flax NNX's layers, computed by jaxops. Their arguments, variables and dtypes are Flax's."""

import warnings
from typing import Any, TypeVar

import jax
from jax import Array

from jaxops._src.core.dtypes import is_float, wide_type
from jaxops._src.frameworks import flax_layers
from jaxops._src.frameworks.extras import check_model, needs, warn_of_own_norms

with needs(__name__, "flax"):
    from flax import nnx

__all__ = ["BatchNorm", "Embed", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

_Model = TypeVar("_Model")


def _promoted(layer: Any, x: Any, *variables: Any) -> Any:
    arrays = (None if v is None else v[...] for v in variables)
    return layer.promote_dtype((x, *arrays), dtype=layer.dtype)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm`, with the rule of `layer_norm`."""

    @jax.named_scope("jaxops.nnx.LayerNorm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        x, scale, bias = _promoted(self, x, self.scale, self.bias)
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        return flax_layers.vector_norm(self, x, scale, bias, mask, centered=True)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm`, with the rule of `rms_norm`."""

    @jax.named_scope("jaxops.nnx.RMSNorm")
    def __call__(self, x: Any, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        x, scale = _promoted(self, x, self.scale)
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        return flax_layers.vector_norm(self, x, scale, None, mask, centered=False)


class GroupNorm(nnx.GroupNorm):
    """`nnx.GroupNorm`, with the rule of `group_norm`."""

    @jax.named_scope("jaxops.nnx.GroupNorm")
    def __call__(self, x: Any, *, mask: Array | None = None) -> Array:
        """Normalises `x`. What `mask` excludes does not enter the statistics."""
        x, scale, bias = _promoted(self, x, self.scale, self.bias)
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, mask=mask)
        if x.shape[-1:] != (channels := self.num_groups * self.group_size,):
            raise ValueError(f"GroupNorm: `x` must have {channels} channels, got shape {x.shape}")
        return flax_layers.group_norm(self, x, scale, bias, mask, groups=self.num_groups)


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm`, with the rules of `batch_norm` and `batch_norm_inference`."""

    @jax.named_scope("jaxops.nnx.BatchNorm")
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalises `x`, and in training updates the running statistics."""
        stored = self.use_running_average if use_running_average is None else use_running_average
        if stored is None:
            raise ValueError(
                "BatchNorm: `use_running_average` must be given to the constructor or to the call"
            )
        x, *_, scale, bias = _promoted(self, x, self.mean, self.var, self.scale, self.bias)
        if flax_layers.is_left_to_flax(self, x):
            return super().__call__(x, stored, mask=mask)
        options: Any = {"training": not stored, "axis_name": self.axis_name}
        y, running = flax_layers.batch_norm(
            self, x, scale, bias, mask, (self.mean[...], self.var[...]), **options
        )
        if not stored:
            for variable, new in zip((self.mean, self.var), running, strict=True):
                variable.set_value(jax.lax.stop_gradient(new))  # `[...] =` keeps the old dtype
        return y


class Embed(nnx.Embed):
    """`nnx.Embed`, with the rule of `embed`."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        """The row of each id."""
        (table,) = self.promote_dtype((self.embedding[...],), dtype=self.dtype, inexact=False)
        if not is_float(table):
            return super().__call__(inputs, out_sharding)
        y = flax_layers.look_up(table, inputs)
        if out_sharding is None:
            return y
        mesh = getattr(out_sharding, "mesh", jax.sharding.get_abstract_mesh())
        return (jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint)(
            y, out_sharding
        )


_OURS: dict[Any, type] = {
    ours.__base__: ours for ours in (LayerNorm, RMSNorm, GroupNorm, BatchNorm, Embed)
}


def _modules(model: Any) -> list[nnx.Module]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]


def _widen_statistics(layer: BatchNorm) -> None:
    for variable in (layer.mean, layer.var):
        old: Any = variable.get_value()
        if (dtype := wide_type(old)) != old.dtype:
            is_abstract = isinstance(old, jax.ShapeDtypeStruct)  # as from `nnx.eval_shape`
            variable.set_value(old.update(dtype=dtype) if is_abstract else old.astype(dtype))


def convert(model: _Model) -> _Model:
    """A copy of the model, in which Flax's norms and embeddings are those of this module.

    The copy has its own variables, with the same arrays, metadata and sharing. Only running
    statistics in half precision become float32, which is what a training step leaves, so that a
    loop can carry the model. A norm of a class or subclass of yours stays as it is, with a warning.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)), nnx.relu)
        >>> type(jaxops.nnx.convert(model).layers[0])
        <class 'jaxops.nnx.LayerNorm'>
    """
    check_model(__name__, model, _modules(model), nnx.Module)
    warn_of_own_norms(__name__, model, _modules, tuple(_OURS))
    model = nnx.clone(model)
    for path, layer in nnx.iter_graph(model):
        if type(layer) in _OURS:
            object.__setattr__(layer, "__class__", _OURS[type(layer)])
        elif isinstance(layer, tuple(_OURS)) and not isinstance(layer, tuple(_OURS.values())):
            warnings.warn(
                f"jaxops.nnx.convert leaves `{'.'.join(map(str, ('model', *path)))}` alone. "
                f"{type(layer).__name__} is a subclass, with its own computation",
                stacklevel=2,
            )
    for layer in _modules(model):
        if isinstance(layer, BatchNorm):
            _widen_statistics(layer)
    return model
