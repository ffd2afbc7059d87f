"""What a hand-written rule needs to work under `shard_map` and on explicit meshes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

AxisName = Hashable | None


def vary_together(args: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Under `shard_map`, marks every argument as varying wherever one of them varies.

    Done outside a `custom_vjp`, this makes JAX sum the gradient of a replicated argument
    across devices.
    """

    def varying(x: Array) -> frozenset[Any]:
        return frozenset(jax.typeof(x).manual_axis_type.varying)

    def vary(x: Array) -> Array:
        missing, reduced = names - varying(x), jax.typeof(x).manual_axis_type.reduced
        for axes in (missing & reduced, missing - reduced):  # a cast takes one kind of axis
            x = lax.pcast(x, tuple(sorted(axes, key=str)), to="varying")
        return x

    names = frozenset().union(*(varying(x) for x in args if x is not None))
    return tuple(None if x is None else vary(x) for x in args)


def layout(x: Array) -> tuple[Any, ...]:
    """The explicit mesh axes over which each axis of `x` is split, or `None`."""
    spec = tuple(jax.typeof(x).sharding.spec.partitions)
    return spec + (None,) * (x.ndim - len(spec))


def is_split(*arrays: Array | None) -> bool:
    """Whether any of the arrays is split over an explicit mesh axis."""
    return any(axis is not None for x in arrays if x is not None for axis in layout(x))


def shard_like(x: Array, model: Array) -> Array:
    """`x` with the explicit sharding of `model`."""
    if layout(x) == layout(model):
        return x
    mesh = jax.typeof(x if is_split(x) else model).sharding.mesh
    return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*layout(model))))


def sum_across(x: Array, axis_name: AxisName) -> Array:
    """Sums over a named axis, if there is one."""
    return x if axis_name is None else lax.psum(x, axis_name)


def max_across(x: Array, axis_name: AxisName) -> Array:
    """The maximum over a named axis, if there is one. It carries no gradient."""
    x = lax.stop_gradient(x)
    return x if axis_name is None else lax.pmax(x, axis_name)


def auto_partitioned(
    fun: Callable[..., Any], args: Sequence[Any], out_layout: Sequence[Any]
) -> Any:
    """Calls `fun` with explicit mesh axes made automatic, and gives its result a layout.

    Loops that slice and contract their operands have no one right explicit sharding.
    """
    split = [x for x in jax.tree.leaves(args) if is_split(x)]
    if not split:
        return fun(*args)
    mesh = jax.typeof(split[0]).sharding.mesh
    sharding = NamedSharding(mesh, PartitionSpec(*out_layout))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=sharding)(*args)
