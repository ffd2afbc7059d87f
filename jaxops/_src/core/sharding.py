"""What a hand-written rule needs to work under `shard_map` and on explicit meshes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import AbstractValue
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.core.dtypes import is_key

AxisName = Hashable | None


def varying(x: Array | AbstractValue) -> frozenset[Any]:
    """The axes of a `shard_map` along which an array, or any of a type, may differ."""
    aval: Any = x if isinstance(x, AbstractValue) else jax.typeof(x)
    return frozenset(aval.manual_axis_type.varying)


def vary(x: Array, names: Iterable[Hashable]) -> Array:
    """`x`, marked as varying along these axes of a `shard_map` too."""
    if missing := frozenset(names) - varying(x):
        reduced = jax.typeof(x).manual_axis_type.reduced
        for axes in (missing & reduced, missing - reduced):  # a cast takes one kind of axis
            x = lax.pcast(x, tuple(sorted(axes, key=str)), to="varying")
    return x


def vary_together(args: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Under `shard_map`, marks every argument as varying wherever one of them varies.

    Done outside a `custom_vjp`, this makes JAX sum the gradient of a replicated argument
    across devices.
    """
    names = frozenset().union(*(varying(x) for x in args if x is not None))
    return tuple(None if x is None else vary(x, names) for x in args)


def invariant(x: Array, names: Iterable[Hashable]) -> Array:
    """Undoes `vary` for an array that is the same on all devices: they all take the first's."""
    if not (axes := tuple(sorted(varying(x).intersection(names), key=str))):
        return x
    if is_key(x):
        data = invariant(jax.random.key_data(x), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return lax.psum(jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros_like(x)), axes).astype(
        x.dtype
    )


def vary_as(x: Array, template: Array) -> Array:
    """Undoes `vary_together` for an array that was the template."""
    if not (names := varying(x) - varying(template)):
        return x
    x, reduced = invariant(x, names), tuple(jax.typeof(template).manual_axis_type.reduced)
    return lax.pcast(x, reduced, to="reduced") if reduced else x


def layout(x: Array) -> tuple[Any, ...]:
    """The explicit mesh axes over which each axis of `x` is split, or `None`."""
    spec = tuple(jax.typeof(x).sharding.spec.partitions)
    return spec + (None,) * (x.ndim - len(spec))


def is_split(*arrays: Array | None) -> bool:
    """Whether any of the arrays is split over an explicit mesh axis."""
    return any(axis is not None for x in arrays if x is not None for axis in layout(x))


def is_unreduced(aval: Any) -> bool:
    """Whether a JAX type is that of a sum which devices have yet to form. It can only be added."""
    return hasattr(aval, "sharding") and bool(aval.sharding.spec.unreduced)


def shard_like(x: Array, template: Array) -> Array:
    """`x` with the explicit sharding of `template`."""
    if layout(x) == layout(template):
        return x
    mesh = jax.typeof(x if is_split(x) else template).sharding.mesh
    return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*layout(template))))


def gathered(x: Array) -> Array:
    """`x`, whole on every device of an explicit mesh."""
    if not is_split(x):
        return x
    return jax.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()))


def splitting_axes(types: Sequence[Any]) -> frozenset[Any]:
    """The explicit mesh axes over which an array of one of the types is split."""
    return frozenset(jax.tree.leaves([tuple(x.sharding.spec.partitions) for x in types]))


def plainly_sharded(tree: Any) -> Any:
    """The arrays, of which none is `reduced`. JAX gives such a one its `unreduced` gradient."""

    def plain(x: Any) -> Any:
        sharding = jax.typeof(x).sharding
        spec = sharding.spec.update(reduced=frozenset())
        return jax.reshard(x, sharding.update(spec=spec)) if sharding.spec.reduced else x

    return jax.tree.map(plain, tree)


def _each_axis_once(entries: Sequence[Any]) -> list[Any]:
    """A mesh axis can split only one axis of an array: the first that asks for it."""
    used: list[Any] = [None]
    found = []
    for entry in entries:
        names = [x for x in (entry if isinstance(entry, tuple) else [entry]) if x not in used]
        used += names
        found.append(tuple(names) or None)
    return found


def sum_across(x: Array, axis_name: AxisName) -> Array:
    """Sums over a named axis, if there is one."""
    return x if axis_name is None else lax.psum(x, axis_name)


def max_across(x: Array, axis_name: AxisName) -> Array:
    """The maximum over a named axis, if there is one. It carries no gradient."""
    x = lax.stop_gradient(x)
    return x if axis_name is None else lax.pmax(x, axis_name)


def on_automatic_axes(fun: Callable[..., Any], shardings: Any, *args: Any) -> Any:
    """Calls `fun` with the explicit axes of a mesh made automatic. Its results get these shardings.

    Loops that slice and contract their operands have no one right explicit sharding.
    """
    mesh = jax.tree.leaves(shardings)[-1].mesh
    if not mesh.explicit_axes:
        return fun(*args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def auto_partitioned(
    fun: Callable[..., Any], args: Sequence[Any], out_layout: Sequence[Any]
) -> Any:
    """`on_automatic_axes` if an argument is split, for one result with this layout."""
    args = plainly_sharded(args)
    split = [x for x in jax.tree.leaves(args) if is_split(x)]
    if not split:
        return fun(*args)
    spec = PartitionSpec(*_each_axis_once(out_layout))
    return on_automatic_axes(fun, NamedSharding(jax.typeof(split[0]).sharding.mesh, spec), *args)
