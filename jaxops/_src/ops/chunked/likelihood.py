"""The loss behind `linear_cross_entropy` and `linear_token_stats`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.rule import chain
from jaxops._src.numerics import platform
from jaxops._src.numerics.exponentials import LogitStats, entropy, entropy_slope, shifted_exp
from jaxops._src.numerics.slices import Slices
from jaxops._src.ops.chunked.engine.loss import Exponentials, Results, TileCotangents, Tiles, Traits
from jaxops._src.ops.chunked.engine.tile import LARGEST_SUM, Tile
from jaxops._src.ops.chunked.scaling import Scaling, rescale, rescale_backward
from jaxops._src.ops.losses import class_terms
from jaxops._src.ops.losses.class_terms import Factors, Terms
from jaxops._src.ops.losses.labels import label_weights
from jaxops._src.ops.losses.summary import (
    Summary,
    is_label,
    merge,
    summarize,
    summarize_by_likeliest,
)

_SAMPLE = 128  # the logits of a row from which its maximum is guessed


class Settings(NamedTuple):
    """The real options of the loss, or their cotangents."""

    scaling: Scaling
    factors: Factors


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


@dataclass(frozen=True)
class Likelihood:
    """The cross entropy. With statistics, the entropy and the logsumexp may have gradients too."""

    classes: int
    smooth: bool = False
    statistics: Literal[None, "logged", "learned"] = None

    @property
    def traits(self) -> Traits:
        """See `ChunkLoss`."""
        return Traits(exponential=not self.smooth, summaries=2 if self.statistics else 1)

    def _with_likeliest(self, by_label: Summary, x: Array, tile: Tile) -> TokenSummary:
        by_likeliest = summarize_by_likeliest(x, tile.classes) if self.statistics else None
        return TokenSummary(by_label, by_likeliest)

    def merge(self, a: TokenSummary, b: TokenSummary) -> TokenSummary:
        """See `ExponentialLoss`."""
        return jax.tree.map(merge, a, b, is_leaf=lambda x: isinstance(x, Summary))

    def summarize(self, tiles: Tiles, params: Settings) -> TokenSummary:
        """See `ChunkLoss`."""

        def of_tile(tile: Tile) -> TokenSummary:
            x = rescale(tile.logits, params.scaling)
            return self._with_likeliest(
                summarize(x, tile.positions, 1, smooth=self.smooth), x, tile
            )

        return tiles(of_tile, self.merge)

    def _weight(self, whole: Summary, labels: Array) -> Array:
        return label_weights(labels, self.classes, whole.label_logit.dtype, None)

    def value(
        self, summary: TokenSummary, labels: Array, params: Settings
    ) -> tuple[Results, Logged | None]:
        """See `ChunkLoss`."""
        (whole, top), weight = summary, self._weight(summary.by_label, labels)
        terms = class_terms.terms(whole)
        losses = class_terms.combine_terms(terms, weight, params.factors)
        if top is None or top.gaps is None or top.likeliest is None:
            return Results(losses), None
        others = entropy(top.stats, top.gaps), terms.logsumexp
        logged = Logged(top.likeliest + 1, 0 - weight * terms.nll, *others)
        return Results(losses, others if self.statistics == "learned" else ()), logged

    def _to_terms(
        self, g: Array, whole: Summary, labels: Array, factors: Factors
    ) -> tuple[Terms, Factors]:
        operands = class_terms.terms(whole), self._weight(whole, labels), factors
        dterms, _, dfactors = class_terms.combine_terms_backward(g, *operands)
        return dterms, dfactors

    def backward(
        self, g: Results, summary: TokenSummary, tile: Tile, params: Settings
    ) -> TileCotangents[Settings]:
        """See `ChunkLoss`."""
        (whole, top), x = summary, rescale(tile.logits, params.scaling)
        dterms, dfactors = self._to_terms(g.losses, whole, tile.labels, params.factors)
        dentropy, dlogsumexp = g.others or (None, None)
        if dlogsumexp is not None:
            dterms = dterms._replace(logsumexp=dterms.logsumexp + dlogsumexp)
        dx = class_terms.logits_cotangent(dterms, whole, x, tile.positions, 1)
        if dentropy is not None and top is not None and top.gaps is not None:
            dx += chain(dentropy, entropy_slope(x, top.stats, top.gaps))
        dx, dscaling = rescale_backward(dx, tile.logits, params.scaling)
        # These do not depend on the tile, so only that of the first class counts them.
        dfactors = jax.tree.map(lambda d: jnp.where(tile.classes[0] == 0, d.sum(), 0), dfactors)
        return TileCotangents(dx, Settings(dscaling, dfactors))

    def label_slope(self, params: Settings) -> Array:
        """See `ChunkLoss`."""
        return (1 - params.factors.label_smoothing) * params.scaling.gain

    def exponentials(
        self, tile: Tile, params: Settings, *, exact: bool
    ) -> Exponentials[TokenSummary]:
        """See `ExponentialLoss`.

        Any logit of the row will do as its shift, if it is not below the label's and nothing
        overflows. bfloat16 has the range of float32, and the sum is taken before the rounding.
        """
        scaling, logits, positions = params.scaling, tile.logits, tile.positions
        x, at_label = rescale(logits, scaling), tile.label_logits
        label_logit = rescale(at_label, scaling)
        sample = x if exact else rescale(tile.sample(_SAMPLE).logits, scaling)
        shift = jnp.maximum(Slices(sample, (1,)).max(), jax.lax.stop_gradient(label_logit))
        e = jnp.where(is_label(x, positions, 1), 0, shifted_exp(x, shift))
        values = rescale_backward(e, logits, scaling)[0]
        if exact:  # the sum has the NaN, and passes it on only if the token has a cotangent
            values = jnp.where(jnp.isnan(values), 0, values)
        values, rest = platform.rounded_and_summed(values, e)
        by_label = Summary(LogitStats(shift, shifted_exp(label_logit, shift), rest), label_logit)
        return Exponentials(
            values,
            self._with_likeliest(by_label, x, tile),
            label_gain=rescale_backward(jnp.ones_like(at_label), at_label, scaling)[0],
            overflows=~(rest <= LARGEST_SUM),
        )

    def factors(
        self, own: Exponentials[TokenSummary], whole: TokenSummary, labels: Array, params: Settings
    ) -> tuple[Array, Array]:
        """See `ExponentialLoss`."""
        shift, stats = own.summary.by_label.stats.row_max, whole.by_label.stats
        dterms, _ = self._to_terms(jnp.ones_like(shift), whole.by_label, labels, params.factors)
        slopes = class_terms.row_slopes(dterms, whole.by_label)
        return slopes.by_exp * shifted_exp(shift, stats.row_max), slopes.at_label * own.label_gain
