"""What an op can find out about an enclosing `vmap`. No answer has a batch axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._src.core.arrays import false_like, is_static


@custom_vmap
def max_over_batch(count: Array) -> Array:
    """The maximum over all batch axes. A `cond` on it is not batched, and so copies nothing."""
    return count


@max_over_batch.def_vmap
def _(size: int, mapped: Sequence[bool], counts: Array) -> tuple[Array, bool]:
    return max_over_batch(counts.max(0, initial=counts.dtype.type(0))), False


def pooled_if_shared(pool: Callable[..., Array], a: Array, b: Array) -> tuple[Array, Array]:
    """Returns statistics of two operands, pooled over a batch axis that only one of them has.

    A result that is computed from the unbatched operand and from both statistics is then unbatched
    too.
    """
    both = custom_vmap(lambda a, b: (a, b))

    @both.def_vmap
    def _(
        size: int, mapped: Sequence[bool], *stats: Array
    ) -> tuple[tuple[Array, Array], tuple[bool, ...]]:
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


def is_shared_by_batch(x: Array, others: object) -> Array:
    """Whether a `vmap` maps one of the others but not `x`. The compiler sees a constant."""
    return _shared(false_like(x), list(map(false_like, jax.tree.leaves(others))))


def _batch_sizes(x: object) -> list[int]:
    """The size of each `vmap` that maps `x`. A `jit` or a loop in between hides them."""
    sizes = []
    probe = custom_vmap(lambda x: x)

    @probe.def_vmap
    def _(size: int, mapped: Sequence[bool], batch: Array) -> tuple[Array, bool]:
        sizes.extend([size] * mapped[0])
        return probe(batch), mapped[0]

    if isinstance(x, jax.core.Tracer):
        probe(lax.stop_gradient(x))
    return sizes


def count_batch_elements(x: object) -> int:
    """The product of the sizes of the `vmap`s that map `x`, if no `jit` or loop hides them."""
    return max(1, math.prod(filter(is_static, _batch_sizes(x))))


def is_mapped(x: object) -> bool:
    """Whether a `vmap` maps `x`. A `jit` or a loop in between hides it."""
    return bool(_batch_sizes(x))
