"""The three ways to walk over the logits, each with its forward and its backward pass."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import DType, float_type
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.loops import (
    TokenChunks,
    Window,
    merged_over_classes,
    over_classes,
    zeros,
)
from jaxops._src.ops.chunked.engine.loss import (
    ChunkLoss,
    Devices,
    Results,
    Summary,
    TileCotangents,
    Tiles,
    one_tile,
)
from jaxops._src.ops.chunked.engine.operands import (
    Columns,
    Operands,
    Params,
    Rows,
    nones,
    zero_rows,
)
from jaxops._src.ops.chunked.engine.plan import Plan, Size, Sizes
from jaxops._src.ops.chunked.engine.tile import Slopes, Tile, head_gradients, rounding_unit

T = TypeVar("T")


@dataclass(frozen=True)
class Walk(Generic[Params, Summary]):
    """One device's share of a call, with the plan for it."""

    loss: ChunkLoss[Params, Summary]
    operands: Operands[Params]
    learned: Operands[Params]
    """A flag for each operand: whether it gets a gradient."""
    devices: Devices
    plan: Plan
    narrow: bool
    """Whether the backward products take the logits' cotangent in bfloat16."""
    skips: bool
    """Whether chunks of masked tokens are skipped."""
    padded: bool
    """Whether the user's kernel has columns that do not count."""

    def chunks(self, sizes: Sizes, extra: Any = None) -> TokenChunks:
        """The tokens, for tiles of these sizes, with more that a loop should hand out for each."""
        skips = self.skips and any(size.tokens is not None for size in sizes)
        return TokenChunks(self.operands.rows._replace(shares=None), extra, skips=skips)

    def tile(self, rows: Rows, columns: Columns | None = None) -> Tile:
        """That of some tokens, and of some classes or all of this device's."""
        stand_ins = self.loss.needs_all == "classes"
        return Tile.of(rows, columns or self.operands.columns, stand_ins)

    def unit(self, g: Results) -> Array:
        """What to divide the cotangents by, and to multiply the gradients by."""
        if not self.narrow:
            return jnp.ones_like(g.losses, shape=())
        return rounding_unit(jax.tree.leaves(g), self.loss.label_slope(self.operands.params))

    def gradients(
        self,
        cotangents: TileCotangents[Any],
        g: Results,
        rows: Rows,
        columns: Columns,
        kernel_dtype: DType | None = None,
    ) -> Operands[Params]:
        """A tile's share of the gradients, from what the loss has made of the cotangents `g`."""
        (dlogits, dparams, per_token), learned = cotangents, self.learned
        idle = functools.reduce(operator.and_, (x == 0 for x in jax.tree.leaves(g)))
        head = head_gradients(
            dlogits,
            rows,
            columns,
            idle=idle.all(keepdims=True) if self.loss.needs_all == "tokens" else idle,
            learned=learned,
            narrow=self.narrow,
            padded=self.padded,
            kernel_dtype=kernel_dtype,
        )
        found = nones(self.operands).with_head(*head)
        if any(learned.rows.per_token):
            found = found._replace(rows=found.rows._replace(per_token=per_token))
        return found._replace(params=dparams) if any(jax.tree.leaves(learned.params)) else found


# `Form.SUMMARY` keeps only a summary of each token. It takes any cotangent, and writes each part of
# the kernel's gradient once. Its price is a fourth product, for the logits of the backward pass.


def summarize(walk: Walk[Params, Summary]) -> Summary:
    """The summary of each token."""
    (_, columns, params), tokens = walk.operands, walk.chunks(walk.plan.forward)

    def by_classes(size: Size, rows: Rows) -> Tiles:
        def one_pass(summarize: Callable[[Tile], T], merge: Callable[[T, T], T]) -> T:
            own = merged_over_classes(lambda x: summarize(walk.tile(rows, x)), merge, columns, size)
            return walk.devices.merge(own, merge)

        return one_tile(walk.tile(rows), walk.devices) if size.classes is None else one_pass

    def of_size(size: Size) -> Summary:
        return tokens.map(lambda rows, _: walk.loss.summarize(by_classes(size, rows), params), size)

    return tokens.restore(platform.tuned(of_size, *walk.plan.forward))


def from_summary(walk: Walk[Params, Summary], g: Results, summary: Summary) -> Operands[Params]:
    """The gradients, for any cotangent."""
    (rows, columns, params), unit = walk.operands, walk.unit(g)
    tokens = walk.chunks(walk.plan.backward, (jax.tree.map(lambda x: x / unit, g), summary))

    def through(columns: Columns, size: Size, onto: Rows | None) -> Operands[Params]:
        """The gradients through some classes, with those of the tokens added to `onto`."""

        def step(rows: Rows, extra: tuple[Results, Summary]) -> tuple[Operands[Params], None]:
            g, summary = zero_rows(extra[0], rows.where), extra[1]
            cotangents = walk.loss.backward(g, summary, walk.tile(rows, columns), params)
            return walk.gradients(cotangents, g, rows, columns), None

        drows, dcolumns, dparams = tokens.add_up(step, size, onto)[0]
        dcolumns, dparams = jax.tree.map(lambda x: x * unit, (dcolumns, dparams))
        dkernel = jax.tree.map(lambda x: x.astype(float_type(columns.kernel)), dcolumns.kernel)
        return Operands(drows, dcolumns._replace(kernel=dkernel), dparams)

    def of_size(size: Size) -> Operands[Params]:
        def add_tile(total: Operands[Params], part: Columns, at: Window) -> Operands[Params]:
            drows, dcolumns, dparams = through(part, size, total.rows)
            dparams = jax.tree.map(jnp.add, total.params, dparams)
            return Operands(drows, at.put(total.columns, dcolumns), dparams)

        if size.classes is None:
            return through(columns, size, None)
        return over_classes(add_tile, _no_gradients(walk), columns, size)

    found = platform.tuned(of_size, *walk.plan.backward)
    drows = jax.tree.map(lambda x: x * unit, tokens.restore(found.rows))
    return found._replace(rows=zero_rows(drows, rows.where))


def _no_gradients(walk: Walk[Params, Summary]) -> Operands[Params]:
    """Zeros. Those of the kernel have its own dtype, since each is written once."""
    (rows, columns, params), learned, wide = walk.operands, walk.learned, walk.operands.dtype
    head = (
        jax.ShapeDtypeStruct(rows.hidden.shape, wide) if learned.rows.hidden else None,
        columns.kernel if learned.columns.kernel else None,
        jax.ShapeDtypeStruct(columns.kernel.shape[1:], wide) if learned.columns.bias else None,
    )
    shapes = nones(walk.operands).with_head(*head)
    shapes = shapes._replace(params=params) if any(jax.tree.leaves(learned.params)) else shapes
    return zeros(shapes, rows.hidden)


# `Form.GRADIENTS` forms the gradients while it has each token's logits. It must know the cotangents
# up to a factor: one for all tokens in a sum, or one for each if nothing is summed over the tokens.
# It takes the products of stock JAX. Its price is the kernel's gradient in float32.


def with_gradients(walk: Walk[Params, Summary]) -> tuple[Summary, Operands[Params], Array]:
    """The summary, the gradients of the sum of the losses, and the unit of those."""
    (rows, columns, params), dtype = walk.operands, walk.operands.dtype
    g = jnp.ones_like(rows.hidden, dtype, (rows.hidden.shape[0], 1))
    g = g if rows.shares is None else rows.shares
    unit = jnp.ones((), dtype) if walk.loss.scales_rows else walk.unit(Results(g))
    tokens = walk.chunks(walk.plan.forward, g / unit)

    def step(rows: Rows, g: Array) -> tuple[Operands[Params], Summary]:
        g = masked(g, rows.where)
        summary, cotangents = walk.loss.both_passes(g, walk.tile(rows), walk.devices, params)
        return walk.gradients(cotangents, Results(g), rows, columns), summary

    found, summary = platform.tuned(lambda size: tokens.add_up(step, size), *walk.plan.forward)
    drows, summary = tokens.restore((found.rows, summary))
    found = found._replace(rows=zero_rows(drows, rows.where))
    found = walk.loss.completed(found, masked(g / unit, rows.where), summary, walk.operands)
    return summary, found, unit


# `Form.KEPT` keeps the slopes of all logits in bfloat16. It takes any cotangent for each token in
# three products, and the kernel's gradient is one product in its own dtype. On a wide model the
# slopes are about the size of the float32 gradient that they replace.


def with_slopes(walk: Walk[Params, Summary]) -> tuple[Summary, Slopes]:
    """The summary of each token, and its slopes in the order of the chunks."""
    tokens = walk.chunks(walk.plan.forward)

    def chunks(fun: Callable[[Tile], T], redo: tuple[T, Array] | None = None) -> T:
        def step(rows: Rows, _: None) -> T:
            return fun(walk.tile(rows))

        return platform.tuned(lambda size: tokens.map(step, size, redo), *walk.plan.forward)

    summary, slopes = walk.loss.slopes(chunks, walk.devices, walk.operands.params)
    return tokens.restore(summary), slopes


def from_slopes(walk: Walk[Params, Summary], g: Array, slopes: Slopes) -> Operands[Params]:
    """The gradients under the cotangent `g` of the losses."""
    columns, tokens, length = walk.operands.columns, walk.chunks(walk.plan.forward, g), len(g)

    def of_first(count: int) -> Operands[Params]:
        (rows, g), part = Window(0, count).take((tokens.arrays, slopes))
        cotangents = part.times(g), None, None
        found = walk.gradients(cotangents, Results(g), rows, columns, float_type(columns.kernel))
        rest = [(0, length - count), (0, 0)]
        return found._replace(rows=jax.tree.map(lambda x: jnp.pad(x, rest), found.rows))

    if tokens.selected is None:
        found = of_first(length)
    else:  # the shortest of a few products that has all selected tokens
        counts = [-(-length // 4), -(-length // 2), length]
        shortest = (tokens.selected > jnp.array(counts[:-1], jnp.int32)).sum()
        found = lax.switch(shortest, [functools.partial(of_first, count) for count in counts])
    return found._replace(rows=tokens.restore(found.rows))
