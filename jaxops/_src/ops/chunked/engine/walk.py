"""What the forms of a walk share."""

import functools
import operator
from dataclasses import dataclass
from typing import Generic, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import DType
from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine import tile as tiles
from jaxops._src.ops.chunked.engine.devices import ClassAxis
from jaxops._src.ops.chunked.engine.loops import TokenChunks
from jaxops._src.ops.chunked.engine.loss import (
    ChunkLoss,
    ExponentialLoss,
    Exponentials,
    Params,
    Results,
    Summary,
    Tiles,
)
from jaxops._src.ops.chunked.engine.plan import Plan
from jaxops._src.ops.chunked.engine.tile import (
    Columns,
    Cotangent,
    Extra,
    Gradients,
    Learned,
    Rows,
    Tile,
)


class OfTokens(NamedTuple):
    """The gradients that have a row for each token."""

    hidden: Array | None = None
    per_token: tuple[Array | None, ...] | None = None


class Cotangents(NamedTuple, Generic[Params]):
    """The gradients that a walk formed. They may still have the padding of the classes."""

    head: Gradients
    params: Params | None = None
    per_token: tuple[Array | None, ...] | None = None

    def split(self) -> tuple["Cotangents[Params]", OfTokens]:
        """Those that are sums over the tokens, and the others."""
        return self.join(OfTokens()), OfTokens(self.head.hidden, self.per_token)

    def join(self, rows: OfTokens) -> "Cotangents[Params]":
        """The same sums, with other gradients of the tokens."""
        return Cotangents(self.head._replace(hidden=rows.hidden), self.params, rows.per_token)


@dataclass(frozen=True)
class Walk(Generic[Params, Summary]):
    """One device's share of a call, with the plan for it."""

    loss: ChunkLoss[Params, Summary]
    params: Params
    rows: Rows[None]
    columns: Columns
    axis: ClassAxis
    learned: Learned
    plan: Plan
    padded: bool
    """Whether the user's kernel has columns that do not count."""

    def chunks(self, extra: Extra) -> TokenChunks[Extra]:
        """The chunks of tokens, with more that a loop should hand out for each."""
        rows = cast(Rows[Extra], self.rows._replace(extra=extra))  # type: ignore[arg-type]
        unrolled = self.plan.unrolled and not self.plan.classes
        return TokenChunks(rows, self.plan.tokens, skips=self.plan.skips, unrolled=unrolled)

    def tile(self, rows: Rows[Extra], columns: Columns | None = None) -> Tile:
        """That of some tokens, and of some classes or all of this device's."""
        return Tile.of(rows, columns or self.columns, stand_ins=self.loss.traits.reads_rows)

    def tiles(self, tile: Tile) -> Tiles:
        """The tiles of some tokens, given the one that has all of this device's classes."""
        return lambda summarize, merge: self.axis.merge(summarize(tile), merge)

    def unit(self, g: Results) -> Array:
        """What to divide the cotangents by before `backward`, and to multiply its results by."""
        if not self.plan.narrow:
            return jnp.ones_like(g.losses, shape=())
        return tiles.rounding_unit(jax.tree.leaves(g), self.loss.label_slope(self.params))

    def backward(
        self, g: Results, summary: Summary, tile: Tile, rows: Rows[Extra]
    ) -> Cotangents[Params]:
        """A tile's share of the gradients, from its logits."""
        g = jax.tree.map(lambda x: masked(x, rows.where), g)
        dlogits, dparams, drows = self.loss.backward(g, summary, tile, self.params)
        idle = functools.reduce(operator.and_, (x == 0 for x in jax.tree.leaves(g)))
        idle = idle.all(keepdims=True) if self.loss.traits.reads_columns else idle
        head = self._products(Cotangent(tile.to_products(dlogits)), rows, tile.columns, idle)
        learned = self.learned
        return Cotangents(
            head, dparams if learned.params else None, drows if learned.per_token else None
        )

    def _products(
        self,
        cotangent: Cotangent,
        rows: Rows[Extra],
        columns: Columns,
        idle: Array,
        kernel_dtype: DType | None = None,
    ) -> Gradients:
        return tiles.backward(
            cotangent,
            rows,
            columns,
            idle=idle,
            learned=self.learned,
            narrow=self.plan.narrow,
            padded=self.padded,
            kernel_dtype=kernel_dtype,
        )

    def multiply(
        self, g: Array, slopes: Cotangent, rows: Rows[Extra], kernel_dtype: DType | None = None
    ) -> Gradients:
        """Some tokens' share of the gradients, from their slopes and the cotangent of each loss."""
        assert slopes.factors is not None
        g = masked(g, rows.where)
        factors = slopes.factors._replace(scale=chain(g, slopes.factors.scale))
        cotangent = Cotangent(slopes.matrix, factors)
        return self._products(cotangent, rows, self.columns, g == 0, kernel_dtype)

    # The rest is for plans with `one_pass`.

    @property
    def exponential_loss(self) -> ExponentialLoss[Params, Summary]:
        """The loss."""
        return cast(ExponentialLoss[Params, Summary], self.loss)

    def exponentials(self, tile: Tile) -> Exponentials[Summary]:
        """Those of a tile, in one pass over its logits unless that overflows."""
        find = functools.partial(self.exponential_loss.exponentials, tile, self.params)
        guess = find(exact=False)
        overflows = max_over_lanes(guess.overflows.any())
        return platform.unless(overflows, guess, lambda: find(exact=True))

    def slopes(self, own: Exponentials[Summary], labels: Array) -> tuple[Summary, Cotangent]:
        """The summary over all devices, and the slopes of each token's loss by its logits here."""
        whole = self.axis.merge(own.summary, self.exponential_loss.merge)
        scale, at_label = self.exponential_loss.factors(own, whole, labels, self.params)
        positions = self.columns.positions(labels)
        return whole, Cotangent.of_exponentials(own.values, scale, at_label, positions)
