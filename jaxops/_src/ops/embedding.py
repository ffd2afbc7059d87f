"""Rows of a table, by their numbers."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import one_or_nan
from jaxops._src.core.dtypes import float_type, widen
from jaxops._src.core.rule import compiled, differentiable, public
from jaxops._src.core.scans import keep_rules_in_jvp
from jaxops._src.core.sharding import auto_partitioned, layout
from jaxops._src.numerics import platform
from jaxops._src.numerics.row_sums import take_rows
from jaxops._src.ops.losses.labels import signed


def _checked_value(rows: Array, inside: Array) -> tuple[Array, None]:
    return rows * one_or_nan(inside, rows), None


def _checked_backward(g: Array, _: None, rows: Array, inside: Array) -> tuple[Array, None]:
    return g * jnp.where(g == 0, 1, one_or_nan(inside, g)), None


# The rule covers the rows, and JAX transposes their lookup. A rule for the whole would form a
# gradient of the table for every batch element of a `vmap`.
_checked = differentiable(_checked_value, _checked_backward, reads_all=True)


@jax.custom_jvp
def _wide_rows(table: Array, ids: Array) -> Array:
    """Only the rows are widened, but for the gradient the table is, so that it sums in float32."""
    if table.dtype == jnp.bfloat16:  # XLA:CPU would widen all of it, to lift that out of a loop
        table, ids = platform.reread((table, ids))
    return widen(jnp.take(table, ids, 0, mode="clip"))


@_wide_rows.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    rows = keep_rules_in_jvp(lambda: _wide_rows(*primals))
    return rows, take_rows(widen(tangents[0]), primals[1])


@partial(jax.checkpoint, prevent_cse=False)  # keeps no rows
def _look_up(table: Array, ids: Array) -> Array:
    rows = _wide_rows(table, ids)
    inside = lax.expand_dims((ids >= 0) & (ids < table.shape[0]), range(ids.ndim, rows.ndim))
    return _checked(rows, inside).astype(float_type(table))


@compiled
def _embed(table: Array, ids: Array) -> Array:
    return auto_partitioned(_look_up, (table, ids), [*layout(ids), *layout(table)[1:]])


@public
def embed(table: ArrayLike, ids: ArrayLike) -> Array:
    """`table[ids]`. The cotangents of each row are summed in float32 at least, and rounded once.

    The sum keeps its digits also for a row that is used millions of times.

    An id outside `[0, rows)` is an error, and a negative one never wraps around. Where it is
    traced, its result is NaN, and so is the gradient of the nearest row, unless its cotangent is 0.

    Args:
        table: The embeddings, of shape `(rows, ...)`.
        ids: Integers of any shape.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    Examples:
        >>> total = lambda table: jaxops.embed(table, jnp.zeros(4096, int)).sum()
        >>> print(jax.grad(total)(jnp.ones((2, 1), jnp.bfloat16))[:, 0])
        [4096 0]
    """
    x, ids = check.real("embed", "table", table), check.as_array("embed", "ids", ids, "integers")
    if not check.shape_of(x) or (x.shape[0] == 0 and 0 not in ids.shape):
        raise ValueError(
            f"embed: `table` must have shape (rows, ...) with a row, got {check.shape_of(x)}"
        )
    if not check.has_kind(ids, jnp.integer, jnp.bool_) and 0 not in ids.shape:
        raise TypeError(f"embed: `ids` must hold integers, got dtype {ids.dtype}")
    known = check.concrete(ids)
    if known is not None and isinstance(x.shape[0], int):
        wrong = known[(known < 0) | (known >= x.shape[0])]
        if wrong.size:
            raise ValueError(f"embed: `ids` must lie in [0, {x.shape[0]}), got {wrong[0]}")
    return _embed(x, signed(ids))
