"""What an op can learn about an enclosing `vmap`. Each answer is the same in all lanes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._src.core.arrays import false_like, is_static


@custom_vmap
def max_over_lanes(count: Array) -> Array:
    """The largest count of any lane. A branch on it stays a branch, and copies nothing."""
    return count


@max_over_lanes.def_vmap
def _(size: int, mapped: Any, counts: Array) -> tuple[Array, bool]:
    return max_over_lanes(counts.max(0, initial=counts.dtype.type(0))), False


def pooled_if_shared(pool: Callable[..., Array], a: Array, b: Array) -> tuple[Array, Array]:
    """Statistics of two operands. If the lanes share one, they pool those of the other.

    What is computed from the shared operand and from both statistics is then shared too.
    """
    both = custom_vmap(lambda a, b: (a, b))

    @both.def_vmap
    def _(size: int, mapped: Any, *stats: Array) -> Any:
        if all(mapped) or size == 0:
            return both(*stats), tuple(mapped)
        pooled = (pool(x, 0) if m else x for x, m in zip(stats, mapped, strict=True))
        return both(*pooled), (False, False)

    return both(a, b)


@custom_vmap
def _shared(x: Array, others: list[Array]) -> Array:
    return jnp.zeros((), bool)


@_shared.def_vmap
def _(size: int, mapped: Any, x: Array, others: list[Array]) -> tuple[Array, bool]:
    return _shared(x, others) if mapped[0] else jnp.ones((), bool), False


def lanes_share(x: Array, others: Any) -> Array:
    """Whether a `vmap` maps one of the others and not `x`. The compiler sees a constant."""
    return _shared(false_like(x), list(map(false_like, jax.tree.leaves(others))))


def _lane_sizes(x: Any) -> list[Any]:
    """The size of each `vmap` that maps `x`. A `jit` or a loop in between hides them."""
    sizes = []
    probe = custom_vmap(lambda x: x)

    @probe.def_vmap
    def _(size: int, mapped: Any, lanes: Array) -> tuple[Array, bool]:
        sizes.extend([size] * mapped[0])
        return probe(lanes), mapped[0]

    if isinstance(x, jax.core.Tracer):
        probe(lax.stop_gradient(x))
    return sizes


def count_lanes(x: Any) -> int:
    """How many lanes the `vmap`s have that map `x`, as far as they are in sight."""
    return max(1, math.prod(filter(is_static, _lane_sizes(x))))


def is_mapped(x: Any) -> bool:
    """Whether a `vmap` that is in sight maps `x`."""
    return bool(_lane_sizes(x))
