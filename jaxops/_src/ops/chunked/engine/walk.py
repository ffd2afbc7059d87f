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


class Cotangents(NamedTuple, Generic[Params]):
    """The gradients that a walk formed. They may still have the padding of the classes."""

    head: Gradients
    params: Params | None = None

    def with_hidden(self, dhidden: Array | None) -> "Cotangents[Params]":
        """The same, with another gradient of the tokens."""
        return Cotangents(self.head._replace(hidden=dhidden), self.params)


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

    def rows_with(self, extra: Extra) -> Rows[Extra]:
        """All tokens, with more that a loop should hand out for each."""
        return cast(Rows[Extra], self.rows._replace(extra=extra))  # type: ignore[arg-type]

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
        dlogits, dparams = self.loss.backward(g, summary, tile, self.params)
        idle = functools.reduce(operator.and_, (x == 0 for x in jax.tree.leaves(g)))
        idle = idle.all(keepdims=True) if self.loss.traits.reads_columns else idle
        options = {"idle": idle, "learned": self.learned, "narrow": self.plan.narrow}
        head = tiles.backward(Cotangent(dlogits), rows, tile.columns.kernel, **options)
        return Cotangents(head, dparams if self.learned.params else None)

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

    def multiply(
        self, g: Array, slopes: Cotangent, rows: Rows[Extra], kernel_dtype: DType | None = None
    ) -> Gradients:
        """Some tokens' share of the gradients, from their slopes and the cotangent of each loss."""
        assert slopes.factors is not None
        g = masked(g, rows.where)
        factors = slopes.factors._replace(scale=chain(g, slopes.factors.scale))
        return tiles.backward(
            Cotangent(slopes.matrix, factors),
            rows,
            self.columns.kernel,
            idle=g == 0,
            learned=self.learned,
            narrow=True,
            kernel_dtype=kernel_dtype,
        )
