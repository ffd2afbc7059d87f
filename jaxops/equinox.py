"""Equinox's layers, computed by jaxops. Their arguments, fields and dtypes are Equinox's."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.frameworks.extras import check_model, needs, warn_of_own_norms
from jaxops._src.frameworks.inputs import any_complex, rows_as_indexed
from jaxops._src.ops.layers.group_norm import group_norm
from jaxops._src.ops.layers.layer_norm import layer_norm
from jaxops._src.ops.layers.standardization import Statistics, standardized

with needs(__name__, "equinox"):
    import equinox as eqx

__all__ = ["Embedding", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]

_Model = TypeVar("_Model")
_NO_STATE: Any = object()


def _affine(layer: Any) -> tuple[Array | None, Array | None]:
    """The weight and bias that are in use, in float32 at least, in which `vmap` sums gradients."""
    if isinstance(layer, eqx.nn.GroupNorm):
        use_weight = use_bias = layer.channelwise_affine
    else:
        use_weight, use_bias = layer.use_weight, layer.use_bias
    return widen(layer.weight) if use_weight else None, widen(layer.bias) if use_bias else None


def _check_shape(layer: Any, name: str, x: Any, shape: tuple[int, ...]) -> None:
    if jnp.shape(x) != shape:
        raise ValueError(
            f"{type(layer).__name__}: `{name}` must have shape {shape}, got {jnp.shape(x)}; "
            "for a batch, use `jax.vmap`"
        )


def _has_floats(layer: Any, x: Any) -> bool:
    """Whether our rules apply. Equinox computes complex numbers, and rounds to integers."""
    x = check.as_array(type(layer).__name__, "x", x, "numbers")
    return check.has_kind(x, jnp.floating) and not any_complex(layer.weight, layer.bias)


def _with_state(y: Array, state: Any) -> Any:
    return y if state is _NO_STATE else (y, state)


class LayerNorm(eqx.nn.LayerNorm):
    """`eqx.nn.LayerNorm`, with the rule of `layer_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        """Normalises one example. A `state` is handed back beside it."""
        _check_shape(self, "x", x, self.shape)
        if not _has_floats(self, x):
            return _with_state(super().__call__(x), state)
        return _with_state(layer_norm(x, *_affine(self), axis=None, epsilon=self.eps), state)


class RMSNorm(eqx.nn.RMSNorm):
    """`eqx.nn.RMSNorm`, with the rule of `rms_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        """Normalises one example. A `state` is handed back beside it."""
        _check_shape(self, "x", x, self.shape)
        if not _has_floats(self, x):
            return _with_state(super().__call__(x), state)
        x = check.real("RMSNorm", "x", x)
        (weight, bias), on = (
            _affine(self),
            Statistics(tuple(range(len(self.shape))), centered=False),
        )
        affine = (1.0 if weight is None else weight, 0.0 if bias is None else bias)
        with jax.named_scope("jaxops.rms_norm"):  # which takes no bias
            y, _ = standardized(
                x, *affine, self.eps, parameter_axes=(None, None), where=None, on=on
            )
        return _with_state(y, state)


class GroupNorm(eqx.nn.GroupNorm):
    """`eqx.nn.GroupNorm`, with the rule of `group_norm`."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        """Normalises one example, of shape `(channels, ...)`. A `state` is handed back."""
        if not _has_floats(self, x):
            return _with_state(super().__call__(x), state)
        y = group_norm(x[None], *_affine(self), groups=self.groups, epsilon=self.eps)
        return _with_state(y[0], state)


class Embedding(eqx.nn.Embedding):
    """`eqx.nn.Embedding`, with the rule of `embed`."""

    def __call__(self, x: Any, *, key: Any = None) -> Array:
        """The row of one id. One that is out of range gets the nearest row, as in Equinox."""
        _check_shape(self, "x", x, ())
        if not is_float(self.weight):
            return super().__call__(x)
        return rows_as_indexed("Embedding", "x", self.weight, x)[0]


_OURS: dict[Any, type] = {
    ours.__base__: ours for ours in (LayerNorm, RMSNorm, GroupNorm, Embedding)
}


def _modules(tree: Any) -> Iterator[eqx.Module]:
    """All modules in a pytree, at any depth."""
    if isinstance(tree, eqx.Module):
        yield tree
    for node in jax.tree.leaves(tree, lambda x: x is not tree and isinstance(x, eqx.Module)):
        if node is not tree and isinstance(node, eqx.Module):
            yield from _modules(node)


def convert(model: _Model) -> _Model:
    """The model, with the layers of this module in place of Equinox's, on the same arrays.

    A norm of a class or subclass of yours stays as it is, with a warning. An optimiser's state has
    the classes of its model, so convert the two together: `convert((model, state))`.

    Examples:
        >>> import equinox as eqx
        >>> type(jaxops.equinox.convert(eqx.nn.Sequential([eqx.nn.LayerNorm(4)]))[0])
        <class 'jaxops.equinox.LayerNorm'>
    """
    check_model(__name__, model, _modules(model), eqx.Module)

    def is_layer(node: Any) -> bool:
        return isinstance(node, tuple(_OURS))

    warn_of_own_norms(__name__, model, _modules, tuple(_OURS))
    nodes, structure = jax.tree.flatten_with_path(model, is_layer)
    switched = []
    for path, node in nodes:
        if type(node) in _OURS:
            node = copy.copy(node)
            object.__setattr__(node, "__class__", _OURS[type(node)])
        elif is_layer(node) and not isinstance(node, tuple(_OURS.values())):
            warnings.warn(
                f"jaxops.equinox.convert leaves `model{jax.tree_util.keystr(path)}` alone. "
                f"{type(node).__name__} is a subclass, with its own computation",
                stacklevel=2,
            )
        switched.append(node)
    return jax.tree.unflatten(structure, switched)
