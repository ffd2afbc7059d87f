"""Runs the prints and checks in a function for `linear_loss`, which its row program leaves out.

They take a forward pass of their own, so that the backward pass does not repeat them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.core.arrays import is_static
from jaxops._src.core.sharding import gathered
from jaxops._src.fused_losses.engine.loops import TokenChunks
from jaxops._src.fused_losses.engine.operands import Operands, TokenArrays
from jaxops._src.fused_losses.engine.plan import CPU, TileSize
from jaxops._src.fused_losses.engine.tile import Tile, with_stand_ins


def run_effects(
    fun: Callable[..., Any], operands: Operands[Any], classes: int, chunk_size: int | None
) -> None:
    """Calls `fun(logits, *per_token)` on chunks of the selected tokens, and drops its results."""
    rows, columns, _ = jax.tree.map(lambda x: gathered(lax.stop_gradient(jnp.asarray(x))), operands)
    tokens, width = rows.hidden.shape[:-1], columns.kernel.shape[1]
    count = math.prod(tokens)
    if rows.where is not None:
        rows = rows._replace(where=jnp.broadcast_to(rows.where, tokens)[..., None])
    rows = jax.tree.map(lambda x: x.reshape(count, x.shape[-1]), rows)
    bias = None if columns.bias is None else jnp.broadcast_to(columns.bias, (width,))
    columns = columns._replace(classes=jnp.arange(width), bias=bias)

    def of_chunk(rows: TokenArrays, _: None) -> tuple[()]:
        logits = Tile.of(rows, columns, stand_ins=True).logits[:, :classes]
        fun(logits, *(with_stand_ins(x, rows.where) for x in rows.per_token))
        return ()

    height = jax.core.min_dim(count, chunk_size or CPU.tokens)
    if count != 0:
        TokenChunks(rows, skips=is_static(count)).map(of_chunk, TileSize(height, None))
