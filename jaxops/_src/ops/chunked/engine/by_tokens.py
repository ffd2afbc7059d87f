"""The walk that forms the gradients while it has each token's logits, over chunks of the tokens.

The forward pass can do that if it knows the cotangents up to a factor: one for all tokens in a sum,
or one for each if only `hidden` is learned. That takes as many matrix products as holding all
logits would. Its price is the kernel's gradient in float32.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.ops.chunked.engine.loss import Params, Results, Summary
from jaxops._src.ops.chunked.engine.tile import Rows
from jaxops._src.ops.chunked.engine.walk import Cotangents, OfTokens, Walk


def gradients(walk: Walk[Params, Summary], g: Array) -> tuple[Summary, Cotangents[Params], Array]:
    """The summary, the gradients under the cotangent `g` of the losses, and the unit of those."""
    unit = jnp.ones_like(g, shape=()) if walk.plan.one_pass else walk.unit(Results(g))

    def step(rows: Rows[Array]) -> tuple[Cotangents[Params], tuple[Summary, OfTokens]]:
        tile = walk.tile(rows)
        if walk.plan.one_pass:
            summary, slopes = walk.slopes(walk.exponentials(tile), rows.labels)
            found: Cotangents[Params] = Cotangents(walk.multiply(rows.extra, slopes, rows))
        else:
            summary = walk.loss.summarize(walk.tiles(tile), walk.params)
            found = walk.backward(Results(rows.extra), summary, tile, rows)
        sums, of_tokens = found.split()
        return sums, (summary, of_tokens)

    tokens = walk.chunks(g / unit)
    sums, by_token = tokens.add_up(step)
    summary, of_tokens = tokens.restore(by_token)
    return summary, sums.join(jax.tree.map(lambda x: masked(x, walk.rows.where), of_tokens)), unit
