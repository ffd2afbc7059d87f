"""The results from all logits, with the matrix product left to JAX.

When the lanes of a `vmap` share a kernel, a backward rule forms its gradient in every lane, and
JAX sums them. JAX's own rule for the product sums as it multiplies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.core.arrays import masked
from jaxops._src.core.rule import differentiable
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Params, Results, Summary, TracedLoss
from jaxops._src.ops.chunked.engine.tile import Columns, Rows, Tile, with_stand_ins, zero_rows


def _value(
    tile: Tile, params: Params, *, loss: ChunkLoss[Params, Summary]
) -> tuple[tuple[Results, object], Summary]:
    summary = loss.summarize(lambda summarize, merge: summarize(tile), params)
    results = loss.value(summary, tile.labels, params)
    return zero_rows(results, tile.where), summary


def _backward(
    g: Results,
    summary: Summary,
    tile: Tile,
    params: Params,
    *,
    loss: ChunkLoss[Params, Summary],
) -> tuple[Tile, Params]:
    dx, dparams, drows = loss.backward(zero_rows(g, tile.where), summary, tile, params)
    dx, none = platform.reread(tile.to_products(dx)), jax.tree.map(lambda _: None, tile)
    columns = none.columns._replace(bias=None if tile.columns.bias is None else dx)
    return none._replace(products=dx, columns=columns, per_token=drows or none.per_token), dparams


def _selectively(fun: Callable[..., Any]) -> Callable[..., Any]:
    """One of the two passes, for a loss that has to know what is differentiated."""

    def call(*args: Any, loss: TracedLoss, learned: Any, foreseen: bool = True) -> Any:
        tile, params = learned
        logits = bool(tile.products or tile.columns.bias)
        return fun(*args, loss=loss.differentiating(logits, params, tile.per_token))

    return call


_of_tile = differentiable(_value, _backward, has_aux=True)
_of_traced_tile = differentiable(
    _selectively(_value), _selectively(_backward), has_aux=True, selective=True
)


def _filled(rows: Rows[None], fill: float) -> Rows[None]:
    return rows._replace(hidden=jnp.where(jnp.isfinite(rows.hidden), rows.hidden, fill))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tile(precision: str | None, rows: Rows[None], columns: Columns) -> Tile:
    """A token that is not finite gets NaN, which reaches the kernel only through a cotangent."""
    return Tile.of(_filled(rows, jnp.nan), columns)


@_tile.defjvp
def _(
    precision: str | None, primals: tuple[Rows[None], Columns], tangents: tuple[Rows[None], Columns]
) -> tuple[Tile, Tile]:
    rows, columns = primals
    with jax.default_matmul_precision(precision):  # the rule is traced later than the call
        tangent = jax.jvp(Tile.of, (_filled(rows, 0), columns), tangents)[1]
        return _tile(precision, rows, columns), tangent


def at_once(
    loss: ChunkLoss[Params, Summary], rows: Rows[None], columns: Columns, params: Params
) -> tuple[Results, object]:
    """The results of each token, and those without a gradient."""
    if columns.own is not None:  # the padding may hold anything
        by_class = columns.kernel, columns.bias
        kernel, bias = jax.tree.map(partial(masked, where=columns.counted), by_class)
        columns = columns._replace(kernel=kernel, bias=bias)
    precision, where = jax.config.jax_default_matmul_precision, rows.where
    if not isinstance(loss, TracedLoss):
        return _of_tile(_tile(precision, rows, columns), params, loss=loss)
    # All that passes through `_tile` gets a tangent, and would count as learned.
    hidden = with_stand_ins(masked(rows.hidden, where), where)
    tile = _tile(precision, rows._replace(hidden=hidden, where=None, per_token=()), columns)
    return _of_traced_tile(tile._replace(where=where, per_token=rows.per_token), params, loss=loss)
