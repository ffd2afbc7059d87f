"""The results from all logits, with the matrix product left to JAX.

When the lanes of a `vmap` share a kernel, a backward rule forms its gradient in every lane, and
JAX sums them. JAX's own rule for the product sums as it multiplies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import DType
from jaxops._src.core.rule import differentiable
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.loops import zeros
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Results, Summary
from jaxops._src.ops.chunked.engine.operands import (
    Columns,
    Operands,
    Params,
    nones,
    widened,
    zero_rows,
)
from jaxops._src.ops.chunked.engine.tile import Tile, plain_product

_Learned = tuple[Tile, Any]


def _specialized(loss: ChunkLoss[Params, Summary], learned: _Learned) -> ChunkLoss[Params, Summary]:
    tile, params = learned
    return loss.specialized(Operands(tile.rows, tile.columns, params), narrow=False)


def _forward(
    tile: Tile, params: Params, *, loss: ChunkLoss[Params, Summary], learned: _Learned
) -> tuple[tuple[Results, object], Summary]:
    loss = _specialized(loss, learned)
    summary = loss.summarize(lambda summarize, merge: summarize(tile), params)
    return zero_rows(loss.value(summary, tile.rows.labels, params), tile.rows.where), summary


def _backward(
    g: Results,
    summary: Summary,
    tile: Tile,
    params: Params,
    *,
    loss: ChunkLoss[Params, Summary],
    learned: _Learned,
    prepared: bool,
) -> tuple[Tile, Params]:
    if g.losses is None:
        g = g._replace(losses=zeros(tile.products[:, :1], tile.products))
    g, none = zero_rows(g, tile.rows.where), nones(tile)
    dx, dparams, per_token = _specialized(loss, learned).backward(g, summary, tile, params)
    assert isinstance(dx, Array)
    dx = platform.reread(widened(dx, tile.products.shape[1]))
    rows = none.rows._replace(per_token=per_token or none.rows.per_token)
    return none._replace(products=dx, rows=rows, columns=none.columns._replace(bias=dx)), dparams


_of_tile = differentiable(_forward, _backward, has_aux=True, selective=True)


def _filled(hidden: Array, fill: float) -> Array:
    return jnp.where(jnp.isfinite(hidden), hidden, fill)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project(multiply: Callable[[Array, Array], Array], hidden: Array, kernel: Array) -> Array:
    """A token that is not finite gets NaN, which reaches the kernel only through a cotangent."""
    return multiply(_filled(hidden, jnp.nan), kernel)


@_project.defjvp
def _(multiply: Any, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    hidden, kernel = primals
    tangent = jax.jvp(multiply, (_filled(hidden, 0), kernel), tangents)[1]
    return _project(multiply, *primals), tangent


def at_once(loss: ChunkLoss[Params, Summary], operands: Operands[Params]) -> tuple[Results, object]:
    """The results of each token, and those without a gradient."""
    rows, columns, params = operands
    if columns.own is not None:  # the padding may hold anything
        by_class = columns.kernel, columns.bias
        kernel, bias = jax.tree.map(partial(masked, where=columns.counted), by_class)
        columns = columns._replace(kernel=kernel, bias=bias)

    def multiply(hidden: Array, kernel: Array, axes: Any, dtype: DType, _: Columns) -> Array:
        precision = jax.config.jax_default_matmul_precision  # the rule is traced later
        how = partial(plain_product, axes=axes, dtype=dtype, precision=precision)
        return _project(how, hidden, kernel)

    tile = Tile.of(rows._replace(shares=None), columns, loss.needs_all == "classes", multiply)
    return _of_tile(tile, params, loss=loss)
