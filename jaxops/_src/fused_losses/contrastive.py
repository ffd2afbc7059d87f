"""Losses that tell each pair from its mismatches."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import masked
from jaxops._src.core.rule import chain, public
from jaxops._src.core.sharding import shard_like
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, TileCotangents, Tiles
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays
from jaxops._src.fused_losses.engine.run import chunked
from jaxops._src.fused_losses.engine.tile import Tile
from jaxops._src.fused_losses.scaling import scale_logits, scale_logits_backward
from jaxops._src.numerics import platform
from jaxops._src.numerics.logistic import negative_log_sigmoid, sigmoid_numerators
from jaxops._src.ops.losses.class_terms import Terms, logits_cotangent, terms
from jaxops._src.ops.losses.reduction import Reduction
from jaxops._src.ops.losses.summary import Summary, is_label, merge, summarize


class _Affine(NamedTuple):
    """The scale and the bias that turn the products into logits, or their cotangents."""

    scale: Array
    bias: Array


class _RowAndColumn(NamedTuple):
    """The summaries of each pair's row and of its column."""

    row: Summary
    column: Summary | None


def _products(tile: Tile) -> Array:
    """`a @ b.T`, or -inf for a mismatch that is left out. A matching pair is never left out."""
    x = tile.logits
    if not tile.rows.per_token:
        return x
    (row_group, row_selected), (group, selected) = tile.rows.per_token, tile.columns.per_class
    negative = (row_group != group[None]) & row_selected & selected[None]
    return masked(x, negative | is_label(x, tile.positions, 1), -jnp.inf)


@dataclass(frozen=True)
class _Softmax(ChunkLoss[_Affine, _RowAndColumn]):
    @property
    def symmetric(self) -> bool:
        return self.needs_all == "tokens"

    def summarize(self, tiles: Tiles, params: _Affine) -> _RowAndColumn:
        def of_tile(tile: Tile) -> _RowAndColumn:
            x, positions = scale_logits(_products(tile), params.scale), tile.positions
            rows = summarize(x, positions, 1, smooth=False)
            if not self.symmetric:
                return _RowAndColumn(rows, None)
            columns = summarize(x, tile.columns.classes[None], 0, smooth=False)
            # A tile holds whole columns. A pair whose column is in another tile gets the summary of
            # no logits, which changes nothing when it is merged.
            nothing = summarize(jnp.full_like(positions, -jnp.inf, x.dtype), None, 1, smooth=False)

            def by_pair(found: Array, absent: Array) -> Array:
                return jnp.where(positions < 0, absent, found[0][positions])

            return _RowAndColumn(rows, jax.tree.map(by_pair, columns, nothing))

        return tiles(
            of_tile, partial(jax.tree.map, merge, is_leaf=lambda x: isinstance(x, Summary))
        )

    def value(
        self, summary: _RowAndColumn, labels: Array, params: _Affine
    ) -> tuple[LossResults, None]:
        row, column = summary
        losses = terms(row).nll if column is None else terms(row).nll / 2 + terms(column).nll / 2
        return LossResults(losses), None

    def backward(
        self, g: LossResults, summary: _RowAndColumn, tile: Tile, params: _Affine
    ) -> TileCotangents[_Affine]:
        products, classes = _products(tile), tile.columns.classes
        x = scale_logits(products, params.scale)
        dterms = Terms(g.losses / 2 if self.symmetric else g.losses)
        # `reread` separates the cotangents of the rows and of the columns. Fused into one pass,
        # they take the CPU twice as long.
        dx = platform.reread(logits_cotangent(dterms, summary.row, x, tile.positions, 1))
        if summary.column is not None:
            dturned, turned = jax.tree.map(lambda x: x[classes].T, (dterms, summary.column))
            has_loss = (x != -jnp.inf) & (classes < x.shape[0])[None]
            dx += masked(logits_cotangent(dturned, turned, x, classes[None], 0), has_loss)
        dx = platform.reread(masked(dx, x != -jnp.inf))
        dlogits, dscale = scale_logits_backward(dx, products, params.scale)
        return dlogits, _Affine(dscale, jnp.zeros_like(dscale)), None

    def label_derivative(self, params: _Affine) -> Array:
        return params.scale


def _margins(tile: Tile, params: _Affine) -> tuple[Array, Array]:
    """How far each logit lies on the right side of 0, and the sign of that side."""
    x = scale_logits(_products(tile), params.scale) + params.bias
    sign = jnp.where(is_label(x, tile.positions, 1), jnp.ones_like(x), -1)
    return sign * x, sign


@dataclass(frozen=True)
class _Sigmoid(ChunkLoss[_Affine, Array]):
    def summarize(self, tiles: Tiles, params: _Affine) -> Array:
        def of_tile(tile: Tile) -> Array:
            margins, _ = _margins(tile, params)
            return platform.seal(negative_log_sigmoid(margins)).sum(1, keepdims=True)

        return tiles(of_tile, jnp.add)

    def value(self, summary: Array, labels: Array, params: _Affine) -> tuple[LossResults, None]:
        return LossResults(summary), None

    def backward(
        self, g: LossResults, summary: Array, tile: Tile, params: _Affine
    ) -> TileCotangents[_Affine]:
        margins, sign = _margins(tile, params)
        _, down, total = sigmoid_numerators(margins)
        dx = chain(g.losses, -sign * down / total)
        dlogits, dscale = scale_logits_backward(dx, _products(tile), params.scale)
        return dlogits, _Affine(dscale, dx.sum()), None

    def label_derivative(self, params: _Affine) -> Array:
        return params.scale


def _check_groups(op: str, groups: ArrayLike | None, count: int) -> Any:
    """An integer for each row of `b`. By default each is a group of its own."""
    if groups is None:
        return jnp.arange(count, dtype=jnp.int32)
    x = check.as_array(op, "groups", groups, "integers")
    if not check.has_kind(x, jnp.integer, jnp.bool_) and 0 not in x.shape:
        raise TypeError(f"{op}: `groups` must be an array of integers, got dtype {x.dtype}")
    if x.shape != (count,):
        raise ValueError(
            f"{op}: `groups` must have shape ({count},), one for each row of `b`, got {x.shape}"
        )
    # NumPy groups are renumbered, because 64-bit hashes could collide when JAX cuts them to 32.
    return x if isinstance(x, Array) else np.unique(x, return_inverse=True)[1].astype(np.int32)


def _contrast(
    op: str,
    loss: ChunkLoss[_Affine, Any],
    a: ArrayLike,
    b: ArrayLike,
    params: _Affine,
    groups: ArrayLike | None,
    where: ArrayLike | None,
    reduction: Reduction,
    chunk_size: int | None,
) -> Array:
    rows, columns = check.real(op, "a", a), check.real(op, "b", b)
    if len(check.shape_of(rows)) != 2:
        raise ValueError(f"{op}: `a` must have shape (pairs, features), got {check.shape_of(rows)}")
    (pairs, features), shape = rows.shape, check.shape_of(columns)
    if len(shape) != 2 or shape[1] != features or not shape[0] >= pairs:
        raise ValueError(
            f"{op}: `b` must have the shape of `a`, {rows.shape}, or more rows, got {shape}"
        )
    group, mask = _check_groups(op, groups, shape[0]), check.mask(op, where, shape[:1])
    per_class: tuple[Array, ...] = ()
    if pairs == 0:  # no pairs have no losses, but the engine needs a column
        loss, columns, mask = _Sigmoid(), jnp.pad(columns, [(0, 1), (0, 0)]), None
        params = _Affine(jnp.zeros(()), jnp.zeros(()))
    elif groups is not None or mask is not None:
        selected = jnp.broadcast_to(True if mask is None else mask, shape[:1])
        per_class = tuple(shard_like(jnp.asarray(x), jnp.zeros(1)) for x in (group, selected))
        if mask is not None:
            columns, mask = (
                masked(jnp.asarray(columns), per_class[1][:, None], 0),
                per_class[1][:pairs],
            )
    per_token = tuple(x[:pairs, None] for x in per_class)
    by_pair = TokenArrays(rows, jnp.arange(pairs, dtype=jnp.int32), mask, per_token=per_token)
    operands = Operands(by_pair, ClassArrays(columns.T, per_class=per_class), params)
    results, _ = chunked(op, loss, operands, reduction=reduction, chunk_size=chunk_size)
    return results.losses


@public
def softmax_contrastive_loss(
    a: ArrayLike,
    b: ArrayLike,
    scale: ArrayLike,
    *,
    symmetric: bool = True,
    groups: ArrayLike | None = None,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
) -> Array:
    """CLIP's loss on the logits `scale * a @ b.T`, without holding them all.

    The loss of pair `i` is the mean of two cross entropies with the label `i`: that of row `i`,
    and that of column `i`. On a mesh the pairs may be sharded; under `shard_map`, each device
    contrasts its own pairs only.

    Args:
        a: Embeddings of shape `(pairs, features)`, usually from `normalize`.
        b: Their partners, in the same order. Any further rows are negatives for every row of `a`,
            and have no loss of their own.
        scale: A scalar, the inverse of the temperature.
        symmetric: Without it the loss is the cross entropy of the row alone, as in the ranking
            loss of sentence-transformers.
        groups: An integer for each row of `b`. Mismatches within a group are left out, so give
            duplicates the same number.
        where: A flag for each row of `b`. A pair that it excludes has no loss, and neither of its
            halves is a negative. So padding a batch changes nothing.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected pairs.
        chunk_size: A chunk has at most as many logits as this many rows. It changes speed, memory
            and rounding only.

    See also:
        `sigmoid_contrastive_loss`, `normalize`

    Examples:
        >>> print(jaxops.softmax_contrastive_loss(jnp.eye(2), jnp.eye(2), 1.0))
        [0.3133 0.3133]
    """
    op = "softmax_contrastive_loss"
    params = _Affine(check.scalar(op, "scale", scale), check.scalar(op, "bias", 0.0))
    loss = _Softmax(needs_all="tokens" if check.flag(op, "symmetric", symmetric) else None)
    return _contrast(op, loss, a, b, params, groups, where, reduction, chunk_size)


@public
def sigmoid_contrastive_loss(
    a: ArrayLike,
    b: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    where: ArrayLike | None = None,
    reduction: Reduction = "none",
    chunk_size: int | None = None,
) -> Array:
    """SigLIP's loss on the logits `scale * a @ b.T + bias`, without holding them all.

    The loss of pair `i` is the sum of the binary cross entropies of row `i`, with the target 1 in
    column `i` and 0 elsewhere. On a mesh the pairs may be sharded; under `shard_map`, each device
    contrasts its own pairs only.

    Args:
        a: Embeddings of shape `(pairs, features)`, usually from `normalize`.
        b: Their partners, in the same order. Any further rows are negatives for every row of `a`,
            and have no loss of their own.
        scale: A scalar, the inverse of the temperature.
        bias: A scalar that is added to every logit.
        groups: As in `softmax_contrastive_loss`.
        where: As in `softmax_contrastive_loss`.
        reduction: `"none"`, `"sum"`, or `"mean"` over the selected pairs.
        chunk_size: A chunk has at most as many logits as this many rows. It changes speed, memory
            and rounding only.

    See also:
        `softmax_contrastive_loss`, `normalize`

    Examples:
        >>> print(jaxops.sigmoid_contrastive_loss(jnp.eye(2), jnp.eye(2), 2.0, -1.0))
        [0.6265 0.6265]
    """
    op = "sigmoid_contrastive_loss"
    params = _Affine(check.scalar(op, "scale", scale), check.scalar(op, "bias", bias))
    return _contrast(op, _Sigmoid(), a, b, params, groups, where, reduction, chunk_size)
