"""Runs a loss on all its logits at once, and lets JAX differentiate the matrix product.

If the batch elements of a `vmap` share a kernel, a custom backward rule computes a gradient of it
for each element, and JAX then sums those. JAX's own rule for the product sums as it multiplies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked, padded_to_width
from jaxops._src.core.dtypes import DType
from jaxops._src.core.rule import differentiable
from jaxops._src.fused_losses.engine.loops import zeros
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, Summary
from jaxops._src.fused_losses.engine.operands import (
    ClassArrays,
    Operands,
    Params,
    nones,
    zero_rows,
)
from jaxops._src.fused_losses.engine.tile import Tile, plain_product
from jaxops._src.numerics import platform

_Flags = tuple[Tile, Any]


def _specialized(
    loss: ChunkLoss[Params, Summary], differentiated: _Flags
) -> ChunkLoss[Params, Summary]:
    tile, params = differentiated
    return loss.specialized(Operands(tile.rows, tile.columns, params), bfloat16_cotangent=False)


def _forward(
    tile: Tile, params: Params, *, loss: ChunkLoss[Params, Summary], differentiated: _Flags
) -> tuple[tuple[LossResults, object], Summary]:
    loss = _specialized(loss, differentiated)
    summary = loss.summarize(lambda summarize, merge: summarize(tile), params)
    return zero_rows(loss.value(summary, tile.rows.labels, params), tile.rows.where), summary


def _backward(
    g: LossResults,
    summary: Summary,
    tile: Tile,
    params: Params,
    *,
    loss: ChunkLoss[Params, Summary],
    differentiated: _Flags,
    prepared: bool,
) -> tuple[Tile, Params]:
    if g.losses is None:
        g = g._replace(losses=zeros(tile.products[:, :1], tile.products))
    g, none = zero_rows(g, tile.rows.where), nones(tile)
    dx, dparams, per_token = _specialized(loss, differentiated).backward(g, summary, tile, params)
    assert isinstance(dx, Array)
    dx = platform.reread(padded_to_width(dx, tile.products.shape[1]))
    rows = none.rows._replace(per_token=per_token or none.rows.per_token)
    return none._replace(products=dx, rows=rows, columns=none.columns._replace(bias=dx)), dparams


_of_tile = differentiable(
    _forward,
    _backward,
    has_aux=True,
    selective=True,
    transposes=lambda *_, loss, **__: loss.is_linear,
)


def _filled(hidden: Array, fill: float) -> Array:
    return jnp.where(jnp.isfinite(hidden), hidden, fill)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project(multiply: Callable[[Array, Array], Array], hidden: Array, kernel: Array) -> Array:
    """The product. A token that is not finite gets NaN logits, but counts as 0 in the JVP.

    So its NaN reaches the kernel's gradient only if the cotangent of its logits has a NaN.
    """
    return multiply(_filled(hidden, jnp.nan), kernel)


@_project.defjvp
def _(
    multiply: Callable[[Array, Array], Array],
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    hidden, kernel = primals
    tangent = jax.jvp(multiply, (_filled(hidden, 0), kernel), tangents)[1]
    return _project(multiply, *primals), tangent


def at_once(
    loss: ChunkLoss[Params, Summary], operands: Operands[Params]
) -> tuple[LossResults, object]:
    """The differentiable results of each token, and the auxiliary results."""
    rows, columns, params = operands
    if columns.own is not None:  # the padding may hold anything
        by_class = columns.kernel, columns.bias
        kernel, bias = jax.tree.map(partial(masked, where=columns.counted), by_class)
        columns = columns._replace(kernel=kernel, bias=bias)

    def multiply(
        hidden: Array, kernel: Array, axes: tuple[int, int], dtype: DType, _: ClassArrays
    ) -> Array:
        # Read the precision now, since JAX may trace the JVP rule later under another.
        precision = jax.config.jax_default_matmul_precision
        how = partial(plain_product, axes=axes, dtype=dtype, precision=precision)
        return _project(how, hidden, kernel)

    tile = Tile.of(rows._replace(shares=None), columns, loss.needs_all == "classes", multiply)
    return _of_tile(tile, params, loss=loss)
