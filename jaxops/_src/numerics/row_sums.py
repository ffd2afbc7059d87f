"""A lookup of rows whose transpose keeps its digits, however often a row is looked up.

The transpose is a scatter, which adds in sequence, so its error grows with the uses of a row. A
much-used row is therefore read from several copies, each of which sums a share of the cotangents.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._src.core.arrays import false_like, is_static
from jaxops._src.core.marks import Shortcut, marked
from jaxops._src.core.sharding import auto_partitioned, layout
from jaxops._src.numerics import platform

_MANY = 2**15  # up to so many terms, a sum in sequence in float32 has an error below 1e-3
_COPIES = 512  # of all rows together, unless a copy would have more uses than `_SHARE`
_SHARE = 2**13


def _take(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, 0, mode="clip")


def _are_many(mapped: Array, count: int) -> Array:
    """Whether `count` ids, times the batch sizes of `mapped`, are many, as a constant."""
    answer = custom_vmap(lambda _: jnp.asarray(count > _MANY if is_static(count) else True))
    answer.def_vmap(lambda size, _, mapped: (_are_many(mapped, count * size), False))
    return answer(mapped)


def _of_whole_batch(fun: Callable[[Array], Array], ids: Array, *, for_each_id: bool) -> Array:
    """`fun` of the ids of all batch elements at once. It gives a number per id, or one vector."""

    @custom_vmap
    def call(ids: Array) -> Array:
        return auto_partitioned(fun, [ids], layout(ids) if for_each_id else [None])

    @call.def_vmap
    def _(size: int, mapped: Sequence[bool], ids: Array) -> tuple[Array, bool]:
        return _of_whole_batch(fun, ids, for_each_id=for_each_id), for_each_id

    return call(ids)


def _noise(shape: tuple[int, ...]) -> Array:
    """A hash of each place in an array, which no pattern in the ids follows."""
    x = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for _ in range(2):
        x = (x ^ (x >> 16)) * jnp.uint32(0x9E3779B1)
    return (x >> 8).astype(jnp.int32)


def _from_copies(table: Array, ids: Array) -> Array:
    """Appends spare rows to the table, and deals them out to the much-used rows by their uses."""
    rows = table.shape[0]
    spare = max(_COPIES, ids.size // _SHARE) if is_static(ids.size) else _COPIES

    def copies(ids: Array) -> Array:
        uses = jnp.zeros(rows, jnp.int32).at[ids].add(1)
        return jnp.where(uses > _MANY, uses // (ids.size // spare + 1), 0)

    def last_copy(ids: Array) -> Array:
        """For each row. It is out of range for one without a copy."""
        count = copies(ids)
        return jnp.where(count > 0, jnp.cumsum(count, dtype=jnp.int32) - 1, spare)

    def new_ids(ids: Array) -> Array:
        count, last = _take(copies(ids), ids), _take(last_copy(ids), ids)
        return jnp.where(count > 0, rows + last - _noise(ids.shape) % jnp.maximum(count, 1), ids)

    def extended(table: Array, last: Array) -> Array:
        # The transpose of this scatter is a gather, which fuses with what reads the gradient.
        placed = jnp.zeros((spare, *table.shape[1:]), table.dtype).at[last].add(table, mode="drop")
        next_last = lax.cummin(jnp.full(spare, spare, jnp.int32).at[last].min(last), reverse=True)
        return jnp.concatenate([table, _take(placed, next_last)])

    # Behind the barrier, XLA:CPU does not spend seconds on counting constant ids as it compiles.
    ids = platform.reread(jnp.clip(ids, 0, rows - 1).astype(jnp.int32))
    table = extended(table, _of_whole_batch(last_copy, ids, for_each_id=False))
    return _take(table, _of_whole_batch(new_ids, ids, for_each_id=True))


def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, with the ids clipped to its rows."""
    if table.dtype == jnp.float64 or ids.size == 0:
        return _take(table, ids)
    are_many = marked(Shortcut(False), _are_many(false_like(ids), ids.size))
    return lax.cond(are_many, _from_copies, _take, table, ids)
