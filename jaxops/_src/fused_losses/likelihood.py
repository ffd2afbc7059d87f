"""The loss behind `linear_cross_entropy` and `linear_token_stats`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.batching import max_over_batch
from jaxops._src.core.rule import chain
from jaxops._src.fused_losses import one_pass
from jaxops._src.fused_losses.engine.loss import (
    ChunkLoss,
    Chunks,
    Devices,
    LossResults,
    TileCotangents,
    Tiles,
)
from jaxops._src.fused_losses.engine.operands import Operands
from jaxops._src.fused_losses.engine.tile import ScaledDerivatives, Tile
from jaxops._src.fused_losses.one_pass import Exponentials
from jaxops._src.fused_losses.scaling import Scaling, rescale, rescale_backward
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import entropy, entropy_derivative, shifted_exp
from jaxops._src.ops.losses import class_terms
from jaxops._src.ops.losses.class_terms import Factors, Terms
from jaxops._src.ops.losses.labels import label_weights
from jaxops._src.ops.losses.summary import Summary, merge, summarize, summarize_by_likeliest


class LikelihoodParams(NamedTuple):
    """The real-valued options of the loss, or their cotangents."""

    scaling: Scaling
    factors: Factors | None = None
    """`None` if there is neither smoothing nor a z-loss."""


class TokenSummary(NamedTuple):
    """Two summaries of the same logits. The compiler drops the second if nothing reads it."""

    by_label: Summary
    by_likeliest: Summary | None


class Logged(NamedTuple):
    """The auxiliary results. `prediction` counts from 1, because a masked token gets 0."""

    prediction: Array
    log_prob: Array
    entropy: Array
    logsumexp: Array


def _merge(a: TokenSummary, b: TokenSummary) -> TokenSummary:
    return jax.tree.map(merge, a, b, is_leaf=lambda x: isinstance(x, Summary))


class _Pass(NamedTuple):
    """All results of one pass over the logits of some tokens."""

    exponentials: Exponentials
    by_likeliest: Summary | None
    labels: Array
    positions: Array

    @property
    def summary(self) -> TokenSummary:
        return TokenSummary(self.exponentials.summary, self.by_likeliest)


@dataclass(frozen=True)
class Likelihood(ChunkLoss[LikelihoodParams, TokenSummary]):
    """The cross entropy. With statistics, the entropy and the logsumexp may have gradients too."""

    classes: int
    smooth: bool = False
    statistics: Literal[None, "logged", "differentiated"] = None
    in_one_pass: bool = True
    """Whether the loss may read the logits only once; after `specialized`, whether it does."""

    def specialized(self, differentiated: Operands[Any], bfloat16_cotangent: bool) -> Self:
        """See `ChunkLoss`."""
        once = (
            self.in_one_pass
            and bfloat16_cotangent
            and not any(jax.tree.leaves(differentiated.params))
        )
        summaries, saves_derivatives = 2 if self.statistics else 1, once and not self.smooth
        return replace(
            self,
            in_one_pass=once,
            scales_rows=once,
            summaries=summaries,
            saves_derivatives=saves_derivatives,
        )

    def _by_likeliest(self, tile: Tile, params: LikelihoodParams) -> Summary | None:
        if not self.statistics:
            return None
        return summarize_by_likeliest(rescale(tile.logits, params.scaling), tile.columns.classes)

    def summarize(self, tiles: Tiles, params: LikelihoodParams) -> TokenSummary:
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
        self, summary: TokenSummary, labels: Array, params: LikelihoodParams
    ) -> tuple[LossResults, Logged | None]:
        """See `ChunkLoss`."""
        (whole, top), weight = summary, self._weight(summary.by_label, labels)
        terms = class_terms.terms(whole)
        losses = nll = weight * terms.nll
        if params.factors is not None:
            losses = class_terms.combine_terms(terms, weight, params.factors)
        if top is None or top.gaps is None or top.likeliest is None:
            return LossResults(losses), None
        others = entropy(top.stats, top.gaps), terms.logsumexp
        logged = Logged(top.likeliest + 1, 0 - nll, *others)
        return LossResults(losses, others if self.statistics == "differentiated" else ()), logged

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
        self, g: LossResults, summary: TokenSummary, tile: Tile, params: LikelihoodParams
    ) -> TileCotangents[LikelihoodParams]:
        """See `ChunkLoss`."""
        (whole, top), x = summary, rescale(tile.logits, params.scaling)
        dterms, dfactors = self._to_terms(g.losses, whole, tile.rows.labels, params.factors)
        dentropy, dlogsumexp = g.others or (None, None)
        if dlogsumexp is not None:  # which only a loss without factors has
            dterms = dterms._replace(logsumexp=dlogsumexp)
        dx = class_terms.logits_cotangent(dterms, whole, x, tile.positions, 1, exp=jnp.exp)
        if dentropy is not None and top is not None and top.gaps is not None:
            dx += chain(dentropy, entropy_derivative(x, top.stats, top.gaps))
        dx, dscaling = rescale_backward(dx, tile.logits, params.scaling)
        # The cotangents of the factors are the same in every tile of these tokens, so only the tile
        # with the first class counts them.
        classes = tile.columns.classes
        dfactors = jax.tree.map(lambda d: jnp.where(classes[0] == 0, d.sum(), 0), dfactors)
        return dx, LikelihoodParams(dscaling, dfactors), None

    def label_derivative(self, params: LikelihoodParams) -> Array | float:
        """See `ChunkLoss`."""
        share = 1.0 if params.factors is None else 1 - params.factors.label_smoothing
        return share * params.scaling.gain

    # The methods below serve a loss that reads its logits in one pass.

    def _pass(self, tile: Tile, params: LikelihoodParams, *, exact: bool) -> _Pass:
        found = one_pass.exponentials(tile, params.scaling, smooth=self.smooth, exact=exact)
        return _Pass(found, self._by_likeliest(tile, params), tile.rows.labels, tile.positions)

    def _safe_pass(self, tile: Tile, params: LikelihoodParams) -> _Pass:
        guess = self._pass(tile, params, exact=False)
        exact = partial(one_pass.exponentials, tile, params.scaling, smooth=self.smooth, exact=True)
        overflows = max_over_batch(guess.exponentials.overflows.any())
        return guess._replace(
            exponentials=platform.repaired_if(overflows, guess.exponentials, exact)
        )

    def _derivatives(
        self, own: _Pass, devices: Devices, params: LikelihoodParams
    ) -> tuple[TokenSummary, ScaledDerivatives]:
        summary, shift = own.summary, own.exponentials.summary.stats.row_max
        whole = devices.merge(summary, _merge)
        dterms, _ = self._to_terms(jnp.ones_like(shift), whole.by_label, own.labels, params.factors)
        of_row = class_terms.row_derivatives(dterms, whole.by_label)
        if whole is not summary:  # other devices may have larger logits
            rebased = of_row.by_exp * shifted_exp(shift, whole.by_label.stats.row_max)
            of_row = of_row._replace(by_exp=rebased)
        return whole, one_pass.derivatives(own.exponentials, own.positions, of_row)

    def both_passes(
        self, g: Array, tile: Tile, devices: Devices, params: LikelihoodParams
    ) -> tuple[TokenSummary, TileCotangents[LikelihoodParams]]:
        """See `ChunkLoss`."""
        if not self.in_one_pass:
            return super().both_passes(g, tile, devices, params)
        summary, derivatives = self._derivatives(self._safe_pass(tile, params), devices, params)
        return summary, (derivatives.times(g), params, None)

    def completed(
        self,
        gradients: Operands[LikelihoodParams],
        g: Array,
        summary: TokenSummary,
        operands: Operands[LikelihoodParams],
    ) -> Operands[LikelihoodParams]:
        """See `ChunkLoss`."""
        if not (self.in_one_pass and self.smooth):
            return gradients
        whole, (rows, _, params) = summary.by_label, operands
        dterms, _ = self._to_terms(g, whole, rows.labels, params.factors)
        spread = class_terms.row_derivatives(dterms, whole).spread
        assert spread is not None
        return one_pass.with_smoothing(gradients, spread, operands)

    def derivatives(
        self, chunks: Chunks, devices: Devices, params: LikelihoodParams
    ) -> tuple[TokenSummary, ScaledDerivatives]:
        """See `ChunkLoss`."""
        # Chunks that overflow are rerun in a second loop. A `cond` in the first loop would stop the
        # compiler from writing each chunk straight into the residual.
        guess = chunks(partial(self._pass, params=params, exact=False))
        redo = guess, guess.exponentials.overflows
        own = chunks(partial(self._pass, params=params, exact=True), redo)
        return self._derivatives(own, devices, params)
