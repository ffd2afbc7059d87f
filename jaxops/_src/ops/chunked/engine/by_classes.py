"""The walk that keeps only a summary of each token, over chunks of the classes.

It takes any cotangent, writes each part of the kernel's gradient once, and moves a token only to
skip masked ones. Its price is a fourth matrix product: the backward pass makes the logits again.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import DType, float_type
from jaxops._src.core.sharding import vary_together
from jaxops._src.ops.chunked.engine.loops import Window, over_classes, zeros
from jaxops._src.ops.chunked.engine.loss import Params, Part, Results, Summary, Tiles
from jaxops._src.ops.chunked.engine.tile import Columns, Gradients, Rows, Tile
from jaxops._src.ops.chunked.engine.walk import Cotangents, OfTokens, Walk


def _tiles(walk: Walk[Params, Summary], rows: Rows[None]) -> Tiles:
    size = walk.plan.classes
    if size is None:
        return walk.tiles(walk.tile(rows))

    def one_pass(summarize: Callable[[Tile], Part], merge: Callable[[Part, Part], Part]) -> Part:
        def add_tile(so_far: Part, columns: Columns, _: Window) -> Part:
            return merge(so_far, summarize(walk.tile(rows, columns)))

        # A tile of one column that does not count gives the summary of nothing.
        none = Window(-1, 1, 0).take(walk.columns)._replace(own=jnp.zeros(1, bool))
        none = zeros(none, rows.hidden)
        nothing = summarize(Tile.of(zeros(rows, rows.hidden), none))
        nothing = jax.tree.map(lambda x: vary_together([x, rows.hidden])[0], nothing)
        found = over_classes(add_tile, nothing, walk.columns, size, walk.plan.unrolled)
        return walk.axis.merge(found, merge)

    return one_pass


def summarize(walk: Walk[Params, Summary]) -> Summary:
    """The summary of each token."""

    def step(rows: Rows[None]) -> Summary:
        tiles = _tiles(walk, rows)
        if walk.plan.one_pass:
            return tiles(lambda tile: walk.exponentials(tile).summary, walk.exponential_loss.merge)
        return walk.loss.summarize(tiles, walk.params)

    tokens = walk.chunks(None)
    return tokens.restore(tokens.map(step))


def backward(walk: Walk[Params, Summary], g: Results, summary: Summary) -> Cotangents[Params]:
    """The gradients, for any cotangent."""
    unit = walk.unit(g)
    g = jax.tree.map(lambda x: x / unit, g)
    tokens = walk.chunks((g, summary))

    def of_columns(columns: Columns, onto: OfTokens | None) -> Cotangents[Params]:
        """The gradients through some classes, with that of the tokens added to `onto`."""

        def step(rows: Rows[tuple[Results, Summary]]) -> tuple[Cotangents[Params], OfTokens]:
            return walk.backward(*rows.extra, walk.tile(rows, columns), rows).split()

        sums, of_tokens = tokens.add_up(step, onto)
        return jax.tree.map(lambda x: x * unit, sums).join(of_tokens)

    def add_tile(total: Cotangents[Params], columns: Columns, at: Window) -> Cotangents[Params]:
        head, dparams, _ = of_columns(columns, total.split()[1])
        by_class = at.put((total.head.kernel, total.head.bias), (head.kernel, head.bias))
        dparams = jax.tree.map(jnp.add, total.params, dparams)
        return Cotangents(Gradients(head.hidden, *by_class), dparams)

    if (size := walk.plan.classes) is None:
        found = of_columns(walk.columns, None)
    else:
        start = _no_gradients(walk, unit.dtype)
        found = over_classes(add_tile, start, walk.columns, size, walk.plan.unrolled)
    of_tokens = tokens.restore(found.split()[1])
    return found.join(jax.tree.map(lambda x: masked(x * unit, walk.rows.where), of_tokens))


def _no_gradients(walk: Walk[Params, Summary], wide: DType) -> Cotangents[Params]:
    """Zeros. Those of the kernel have its own dtype, since each is written once."""
    hidden, kernel, learned = walk.rows.hidden, walk.columns.kernel, walk.learned
    head = Gradients(
        hidden.astype(wide) if learned.hidden else None,
        kernel.astype(float_type(kernel)) if learned.kernel else None,
        walk.columns.counted.astype(wide) if learned.bias else None,
    )
    return zeros(Cotangents(head, walk.params if learned.params else None), hidden)
