"""The walk that keeps the exponentials of all tokens, in bfloat16.

It takes any cotangent for each token in three matrix products, and the kernel's gradient is one
product in its own dtype. On a wide model the exponentials are about the size of the float32
gradient that they replace.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import float_type
from jaxops._src.ops.chunked.engine.loops import TokenChunks, Window
from jaxops._src.ops.chunked.engine.loss import Exponentials, Params, Summary
from jaxops._src.ops.chunked.engine.tile import Cotangent, Gradients, Rows, Tile
from jaxops._src.ops.chunked.engine.walk import Walk


def forward(walk: Walk[Params, Summary]) -> tuple[Summary, Cotangent]:
    """The summary of each token, and its slopes in the order of the chunks."""

    def step(rows: Rows[None], *, exact: bool) -> Exponentials[Summary]:
        tile = Tile.of(rows, walk.columns)
        return walk.exponential_loss.exponentials(tile, walk.params, exact=exact)

    # A branch in the first loop would keep a chunk from being written straight into its place.
    tokens = TokenChunks(walk.rows, walk.plan.tokens)
    guess = tokens.map(partial(step, exact=False))
    own = tokens.redo(partial(step, exact=True), guess, guess.overflows)
    summary, slopes = walk.slopes(own, tokens.rows.labels)
    return tokens.restore(summary), slopes


def backward(walk: Walk[Params, Summary], g: Array, slopes: Cotangent) -> Gradients:
    """The gradients under the cotangent `g` of the losses."""
    tokens, length = TokenChunks(walk.rows_with(g), walk.plan.tokens), len(g)

    def of_first(count: int) -> Gradients:
        rows, part = Window(0, count, 0).take((tokens.rows, slopes))
        found = walk.multiply(rows.extra, part, rows, float_type(walk.columns.kernel))
        if found.hidden is None:
            return found
        return found._replace(hidden=jnp.pad(found.hidden, [(0, length - count), (0, 0)]))

    if tokens.live is None:
        found = of_first(length)
    else:  # the shortest of a few products that has all selected tokens
        counts = [-(-length // 4), -(-length // 2), length]
        shortest = (tokens.live > jnp.array(counts[:-1], jnp.int32)).sum()
        found = lax.switch(shortest, [partial(of_first, count) for count in counts])
    return found._replace(hidden=tokens.restore(found.hidden))
