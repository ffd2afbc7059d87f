"""The walk that keeps the slopes of all logits in bfloat16: of a cross entropy, its exponentials.

It takes any cotangent for each token in three matrix products, and the kernel's gradient is one
product in its own dtype. On a wide model the slopes are about the size of the float32
gradient that they replace.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import float_type
from jaxops._src.ops.chunked.engine.loops import Window
from jaxops._src.ops.chunked.engine.loss import Exponentials, Params, Results, Summary
from jaxops._src.ops.chunked.engine.tile import Cotangent, Gradients, Rows
from jaxops._src.ops.chunked.engine.walk import Walk


def forward(walk: Walk[Params, Summary]) -> tuple[Summary, Cotangent]:
    """The summary of each token, and its slopes in the order of the chunks."""
    tokens = walk.chunks(None)

    def any_slopes(rows: Rows[None]) -> tuple[Summary, Cotangent]:
        tile = walk.tile(rows)
        summary = walk.loss.summarize(walk.tiles(tile), walk.params)
        ones = Results(jnp.ones_like(rows.labels, tile.products.dtype))
        slopes = walk.loss.backward(ones, summary, tile, walk.params).logits
        return summary, Cotangent.of_slopes(tile.to_products(slopes))

    def exponentials(rows: Rows[None], *, exact: bool) -> Exponentials[Summary]:
        tile = walk.tile(rows)
        return walk.exponential_loss.exponentials(tile, walk.params, exact=exact)

    if walk.plan.one_pass:
        # A branch in the first loop would keep a chunk from being written straight into its place.
        guess = tokens.map(partial(exponentials, exact=False))
        own = tokens.redo(partial(exponentials, exact=True), guess, guess.overflows)
        summary, slopes = walk.slopes(own, tokens.rows.labels)
    else:
        summary, slopes = tokens.map(any_slopes)
    return tokens.restore(summary), slopes


def backward(walk: Walk[Params, Summary], g: Array, slopes: Cotangent) -> Gradients:
    """The gradients under the cotangent `g` of the losses."""
    tokens, length = walk.chunks(g), len(g)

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
