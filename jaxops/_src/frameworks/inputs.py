"""Input that a framework's layer takes and the op of the same name refuses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.ops.embedding import embed
from jaxops._src.ops.losses.labels import signed


def any_complex(*values: Any) -> bool:
    """Whether an array or a dtype is complex. Our rules are real, so the framework computes it."""
    dtypes = (x if isinstance(x, type | str) else getattr(x, "dtype", x) for x in values)
    return any(
        isinstance(x, type | str | jnp.dtype) and jnp.issubdtype(x, jnp.complexfloating)
        for x in dtypes
    )


def rows_as_indexed(layer: str, name: str, table: Array, ids: Any) -> tuple[Array, Array]:
    """`embed` with JAX's indexing, and which of its entries have an id in range.

    A negative id counts from the end, and one that is still out of range gets the nearest row.
    """
    ids, count = check.as_array(layer, name, ids, "integers"), table.shape[0]
    if not check.has_kind(ids, jnp.integer, jnp.bool_):
        raise TypeError(f"{layer}: `{name}` must hold integers, got dtype {ids.dtype}")
    index = jnp.asarray(signed(ids))
    is_signed = check.has_kind(ids, jnp.signedinteger)  # a huge unsigned id has become negative
    index = jnp.where(index < 0, index + count if is_signed else count, index)
    rows = embed(table, jnp.clip(index, 0, count - 1))
    inside = (index >= 0) & (index < count)
    return rows, jax.lax.expand_dims(inside, range(index.ndim, rows.ndim))
