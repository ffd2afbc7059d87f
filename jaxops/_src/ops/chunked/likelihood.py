"""The loss behind `linear_cross_entropy` and `linear_token_stats`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.lanes import max_over_lanes
from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import entropy, entropy_slope, shifted_exp
from jaxops._src.ops.chunked import one_pass
from jaxops._src.ops.chunked.engine.loss import (
    ChunkLoss,
    Chunks,
    Devices,
    Results,
    TileCotangents,
    Tiles,
)
from jaxops._src.ops.chunked.engine.operands import Operands
from jaxops._src.ops.chunked.engine.tile import Slopes, Tile
from jaxops._src.ops.chunked.one_pass import Exponentials
from jaxops._src.ops.chunked.scaling import Scaling, rescale, rescale_backward
from jaxops._src.ops.losses import class_terms
from jaxops._src.ops.losses.class_terms import Factors, Terms
from jaxops._src.ops.losses.labels import label_weights
from jaxops._src.ops.losses.summary import Summary, merge, summarize, summarize_by_likeliest


class Settings(NamedTuple):
    """The real options of the loss, or their cotangents."""

    scaling: Scaling
    factors: Factors | None = None
    """`None` if there is neither smoothing nor a z-loss."""


class TokenSummary(NamedTuple):
    """Two summaries of the same logits. The compiler drops the second if nothing reads it."""

    by_label: Summary
    by_likeliest: Summary | None


class Logged(NamedTuple):
    """The results without a gradient. The prediction counts from 1, as a masked token gets 0."""

    prediction: Array
    log_prob: Array
    entropy: Array
    logsumexp: Array


def _merge(a: TokenSummary, b: TokenSummary) -> TokenSummary:
    return jax.tree.map(merge, a, b, is_leaf=lambda x: isinstance(x, Summary))


class _Pass(NamedTuple):
    """All that one pass leaves for some tokens."""

    exponentials: Exponentials
    by_likeliest: Summary | None
    labels: Array
    positions: Array

    @property
    def summary(self) -> TokenSummary:
        return TokenSummary(self.exponentials.summary, self.by_likeliest)


@dataclass(frozen=True)
class Likelihood(ChunkLoss[Settings, TokenSummary]):
    """The cross entropy. With statistics, the entropy and the logsumexp may have gradients too."""

    classes: int
    smooth: bool = False
    statistics: Literal[None, "logged", "learned"] = None
    in_one_pass: bool = True
    """Whether it may read the logits just once. Once it is `specialized`, whether it does."""

    def specialized(self, learned: Operands[Any], narrow: bool) -> Self:
        """See `ChunkLoss`."""
        once = self.in_one_pass and narrow and not any(jax.tree.leaves(learned.params))
        summaries, keeps_slopes = 2 if self.statistics else 1, once and not self.smooth
        return replace(
            self, in_one_pass=once, scales_rows=once, summaries=summaries, keeps_slopes=keeps_slopes
        )

    def _by_likeliest(self, tile: Tile, params: Settings) -> Summary | None:
        if not self.statistics:
            return None
        return summarize_by_likeliest(rescale(tile.logits, params.scaling), tile.columns.classes)

    def summarize(self, tiles: Tiles, params: Settings) -> TokenSummary:
        """See `ChunkLoss`."""

        def of_tile(tile: Tile) -> TokenSummary:
            if self.in_one_pass:
                return self._safe_pass(tile, params).summary
            x, at_label = (rescale(x, params.scaling) for x in (tile.logits, tile.label_logits))
            # Beside the products, the CPU's longer formula for `exp` gains nothing.
            by_label = summarize(
                x, tile.positions, 1, smooth=self.smooth, label_logit=at_label, exp=jnp.exp
            )
            return TokenSummary(by_label, self._by_likeliest(tile, params))

        return tiles(of_tile, _merge)

    def _weight(self, whole: Summary, labels: Array) -> Array:
        return label_weights(labels, self.classes, whole.label_logit.dtype, None)

    def value(
        self, summary: TokenSummary, labels: Array, params: Settings
    ) -> tuple[Results, Logged | None]:
        """See `ChunkLoss`."""
        (whole, top), weight = summary, self._weight(summary.by_label, labels)
        terms = class_terms.terms(whole)
        losses = nll = weight * terms.nll
        if params.factors is not None:
            losses = class_terms.combine_terms(terms, weight, params.factors)
        if top is None or top.gaps is None or top.likeliest is None:
            return Results(losses), None
        others = entropy(top.stats, top.gaps), terms.logsumexp
        logged = Logged(top.likeliest + 1, 0 - nll, *others)
        return Results(losses, others if self.statistics == "learned" else ()), logged

    def _to_terms(
        self, g: Array, whole: Summary, labels: Array, factors: Factors | None
    ) -> tuple[Terms, Factors | None]:
        weight = self._weight(whole, labels)
        if factors is None:
            return Terms(chain(g, weight)), None
        operands = class_terms.terms(whole), weight, factors
        dterms, _, dfactors = class_terms.combine_terms_backward(g, *operands)
        return dterms, dfactors

    def backward(
        self, g: Results, summary: TokenSummary, tile: Tile, params: Settings
    ) -> TileCotangents[Settings]:
        """See `ChunkLoss`."""
        (whole, top), x = summary, rescale(tile.logits, params.scaling)
        dterms, dfactors = self._to_terms(g.losses, whole, tile.rows.labels, params.factors)
        dentropy, dlogsumexp = g.others or (None, None)
        if dlogsumexp is not None:  # which only a loss without factors has
            dterms = dterms._replace(logsumexp=dlogsumexp)
        dx = class_terms.logits_cotangent(dterms, whole, x, tile.positions, 1, exp=jnp.exp)
        if dentropy is not None and top is not None and top.gaps is not None:
            dx += chain(dentropy, entropy_slope(x, top.stats, top.gaps))
        dx, dscaling = rescale_backward(dx, tile.logits, params.scaling)
        # These do not depend on the tile, so only that of the first class counts them.
        classes = tile.columns.classes
        dfactors = jax.tree.map(lambda d: jnp.where(classes[0] == 0, d.sum(), 0), dfactors)
        return dx, Settings(dscaling, dfactors), None

    def label_slope(self, params: Settings) -> Array | float:
        """See `ChunkLoss`."""
        share = 1.0 if params.factors is None else 1 - params.factors.label_smoothing
        return share * params.scaling.gain

    # The rest is for a loss in one pass.

    def _pass(self, tile: Tile, params: Settings, *, exact: bool) -> _Pass:
        found = one_pass.exponentials(tile, params.scaling, smooth=self.smooth, exact=exact)
        return _Pass(found, self._by_likeliest(tile, params), tile.rows.labels, tile.positions)

    def _safe_pass(self, tile: Tile, params: Settings) -> _Pass:
        guess = self._pass(tile, params, exact=False)
        exact = partial(one_pass.exponentials, tile, params.scaling, smooth=self.smooth, exact=True)
        overflows = max_over_lanes(guess.exponentials.overflows.any())
        return guess._replace(
            exponentials=platform.repaired_if(overflows, guess.exponentials, exact)
        )

    def _slopes(
        self, own: _Pass, devices: Devices, params: Settings
    ) -> tuple[TokenSummary, Slopes]:
        summary, shift = own.summary, own.exponentials.summary.stats.row_max
        whole = devices.merge(summary, _merge)
        dterms, _ = self._to_terms(jnp.ones_like(shift), whole.by_label, own.labels, params.factors)
        of_row = class_terms.row_slopes(dterms, whole.by_label)
        if whole is not summary:  # other devices may have larger logits
            rebased = of_row.by_exp * shifted_exp(shift, whole.by_label.stats.row_max)
            of_row = of_row._replace(by_exp=rebased)
        return whole, one_pass.slopes(own.exponentials, own.positions, of_row)

    def both_passes(
        self, g: Array, tile: Tile, devices: Devices, params: Settings
    ) -> tuple[TokenSummary, TileCotangents[Settings]]:
        """See `ChunkLoss`."""
        if not self.in_one_pass:
            return super().both_passes(g, tile, devices, params)
        summary, slopes = self._slopes(self._safe_pass(tile, params), devices, params)
        return summary, (slopes.times(g), params, None)

    def completed(
        self,
        gradients: Operands[Settings],
        g: Array,
        summary: TokenSummary,
        operands: Operands[Settings],
    ) -> Operands[Settings]:
        """See `ChunkLoss`."""
        if not (self.in_one_pass and self.smooth):
            return gradients
        whole, (rows, _, params) = summary.by_label, operands
        dterms, _ = self._to_terms(g, whole, rows.labels, params.factors)
        spread = class_terms.row_slopes(dterms, whole).spread
        assert spread is not None
        return one_pass.with_smoothing(gradients, spread, operands)

    def slopes(
        self, chunks: Chunks, devices: Devices, params: Settings
    ) -> tuple[TokenSummary, Slopes]:
        """See `ChunkLoss`."""
        # A branch in the first loop would keep a chunk from being written straight into its place.
        guess = chunks(partial(self._pass, params=params, exact=False))
        redo = guess, guess.exponentials.overflows
        own = chunks(partial(self._pass, params=params, exact=True), redo)
        return self._slopes(own, devices, params)
