"""Losses that tell each of N pairs from the N × (N - 1) mismatches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.logistic import negative_log_sigmoid, sigmoid_numerators
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Head, Operands, Results, Tiles, Traits
from jaxops._src.ops.chunked.engine.run import chunked
from jaxops._src.ops.chunked.engine.tile import Tile
from jaxops._src.ops.chunked.scaling import scale_logits, scale_logits_backward
from jaxops._src.ops.losses.class_terms import Terms, logits_cotangent, terms
from jaxops._src.ops.losses.reduction import Reduction
from jaxops._src.ops.losses.summary import Summary, is_label, merge, summarize


class _Affine(NamedTuple):
    """What turns the products into logits, or the cotangents of that."""

    scale: Array
    bias: Array


class _Both(NamedTuple):
    """The summaries of each pair's row and of its column."""

    row: Summary
    column: Summary


@dataclass(frozen=True)
class _Softmax:
    traits = Traits(reads_columns=True)

    def summarize(self, tiles: Tiles, params: _Affine) -> _Both:
        def of_tile(tile: Tile) -> _Both:
            x, positions = scale_logits(tile.logits, params.scale), tile.positions
            columns = summarize(x, tile.classes[None], 0, smooth=False)
            # A tile holds whole columns. A pair whose column is elsewhere gets that of nothing.
            nothing = summarize(jnp.full_like(positions, -jnp.inf, x.dtype), None, 1, smooth=False)

            def by_pair(found: Array, absent: Array) -> Array:
                return jnp.where(positions < 0, absent, found[0][positions])

            rows = summarize(x, positions, 1, smooth=False)
            return _Both(rows, jax.tree.map(by_pair, columns, nothing))

        return tiles(of_tile, lambda a, b: _Both(*map(merge, a, b)))

    def value(self, summary: _Both, labels: Array, params: _Affine) -> tuple[Results, None]:
        return Results(terms(summary.row).nll / 2 + terms(summary.column).nll / 2), None

    def backward(
        self, g: Results, summary: _Both, tile: Tile, params: _Affine
    ) -> tuple[Array, _Affine]:
        x, zero = scale_logits(tile.logits, params.scale), jnp.zeros_like(g.losses)
        dterms = Terms(g.losses / 2, zero, zero)
        dturned, turned = jax.tree.map(lambda x: x[tile.classes].T, (dterms, summary.column))
        dx = logits_cotangent(dterms, summary.row, x, tile.positions, 1)
        dx += jnp.where(
            x == -jnp.inf, 0, logits_cotangent(dturned, turned, x, tile.classes[None], 0)
        )
        dlogits, dscale = scale_logits_backward(dx, tile.logits, params.scale)
        return dlogits, _Affine(dscale, jnp.zeros_like(dscale))

    def label_slope(self, params: _Affine) -> Array:
        return params.scale


def _margins(tile: Tile, params: _Affine) -> tuple[Array, Array]:
    """How far each logit lies on the right side of 0, and the sign of that side."""
    x = scale_logits(tile.logits, params.scale) + params.bias
    sign = jnp.where(is_label(x, tile.positions, 1), jnp.ones_like(x), -1)
    return sign * x, sign


@dataclass(frozen=True)
class _Sigmoid:
    traits = Traits()

    def summarize(self, tiles: Tiles, params: _Affine) -> Array:
        def of_tile(tile: Tile) -> Array:
            margins, _ = _margins(tile, params)
            return platform.seal(negative_log_sigmoid(margins)).sum(1, keepdims=True)

        return tiles(of_tile, jnp.add)

    def value(self, summary: Array, labels: Array, params: _Affine) -> tuple[Results, None]:
        return Results(summary), None

    def backward(
        self, g: Results, summary: Array, tile: Tile, params: _Affine
    ) -> tuple[Array, _Affine]:
        margins, sign = _margins(tile, params)
        _, down, total = sigmoid_numerators(margins)
        dx = chain(g.losses, -sign * down / total)
        dlogits, dscale = scale_logits_backward(dx, tile.logits, params.scale)
        return dlogits, _Affine(dscale, dx.sum())

    def label_slope(self, params: _Affine) -> Array:
        return params.scale


def _contrast(
    op: str,
    loss: ChunkLoss[_Affine, Any],
    a: ArrayLike,
    b: ArrayLike,
    params: _Affine,
    reduction: Reduction,
    chunk_size: int | None,
) -> Array:
    rows, columns = check.real(op, "a", a), check.real(op, "b", b)
    if len(check.shape_of(rows)) != 2:
        raise ValueError(f"{op}: `a` must have shape (pairs, features), got {check.shape_of(rows)}")
    if check.shape_of(columns) != rows.shape:
        raise ValueError(
            f"{op}: `b` must have the shape of `a`, {rows.shape}, got {check.shape_of(columns)}"
        )
    pairs = jnp.arange(rows.shape[0], dtype=jnp.int32)
    if rows.shape[0] == 0:  # no pairs have no losses, but the engine needs a column
        loss, columns = _Sigmoid(), jnp.pad(columns, [(0, 1), (0, 0)])
        params = _Affine(jnp.zeros(()), jnp.zeros(()))
    operands = Operands(Head(rows, columns.T), params)
    results, _ = chunked(
        op, loss, operands, labels=pairs, reduction=reduction, chunk_size=chunk_size
    )
    return results.losses


@public
def softmax_contrastive_loss(
    a: ArrayLike,
    b: ArrayLike,
    scale: ArrayLike,
    *,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
) -> Array:
    """CLIP's loss on the logits `scale * a @ b.T`, without holding them all.

    The loss of pair `i` is the mean of two cross entropies with the label `i`: that of row `i`,
    and that of column `i`. On a mesh the pairs may be sharded; under `shard_map`, each device
    contrasts its own pairs only.

    Args:
        a: Embeddings of shape `(pairs, features)`, usually from `normalize`.
        b: Their partners, in the same order and shape.
        scale: A scalar, the inverse of the temperature.
        reduction: `"none"`, `"sum"`, or `"mean"` over the pairs.
        chunk_size: At most this many columns in a chunk. It changes speed, memory and rounding
            only.

    Examples:
        >>> print(jaxops.softmax_contrastive_loss(jnp.eye(2), jnp.eye(2), 1.0))
        [0.3133 0.3133]
    """
    op = "softmax_contrastive_loss"
    params = _Affine(check.scalar(op, "scale", scale), check.scalar(op, "bias", 0.0))
    return _contrast(op, _Softmax(), a, b, params, reduction, chunk_size)


@public
def sigmoid_contrastive_loss(
    a: ArrayLike,
    b: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    *,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
) -> Array:
    """SigLIP's loss on the logits `scale * a @ b.T + bias`, without holding them all.

    The loss of pair `i` is the sum of the binary cross entropies of row `i`, with the target 1 in
    column `i` and 0 elsewhere. On a mesh the pairs may be sharded; under `shard_map`, each device
    contrasts its own pairs only.

    Args:
        a: Embeddings of shape `(pairs, features)`, usually from `normalize`.
        b: Their partners, in the same order and shape.
        scale: A scalar, the inverse of the temperature.
        bias: A scalar that is added to every logit.
        reduction: `"none"`, `"sum"`, or `"mean"` over the pairs.
        chunk_size: At most this many rows, or columns, in a chunk. It changes speed, memory and
            rounding only.

    Examples:
        >>> print(jaxops.sigmoid_contrastive_loss(jnp.eye(2), jnp.eye(2), 2.0, -1.0))
        [0.6265 0.6265]
    """
    op = "sigmoid_contrastive_loss"
    params = _Affine(check.scalar(op, "scale", scale), check.scalar(op, "bias", bias))
    return _contrast(op, _Sigmoid(), a, b, params, reduction, chunk_size)
