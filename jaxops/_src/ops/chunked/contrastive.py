"""Losses that tell each of N pairs from the N × (N - 1) mismatches."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.logistic import negative_log_sigmoid, sigmoid_numerators
from jaxops._src.ops.chunked.chunk import Chunk, ChunkLoss, Pass
from jaxops._src.ops.chunked.engine import chunked
from jaxops._src.ops.chunked.projection import Projection
from jaxops._src.ops.chunked.scaling import times, times_backward
from jaxops._src.ops.losses.class_terms import (
    Summary,
    Terms,
    is_label,
    logits_cotangent,
    merge,
    summarize,
    terms,
)
from jaxops._src.ops.losses.reduction import Reduction

_Both = tuple[Summary, Summary]  # of each pair's row and of its column


def _summarize_both(chunk: Chunk, scale: Array) -> _Both:
    x = times(chunk.logits, scale)
    columns = summarize(x, chunk.classes[None], 0, smooth=False)
    # A chunk holds whole columns. The pairs whose column is elsewhere get the summary of nothing.
    nothing = summarize(jnp.full_like(chunk.positions, -jnp.inf, x.dtype), None, 1, smooth=False)

    def by_pair(found: Array, absent: Array) -> Array:
        return jnp.where(chunk.positions < 0, absent, found[0][chunk.positions])

    return summarize(x, chunk.positions, 1, smooth=False), jax.tree.map(by_pair, columns, nothing)


@dataclass(frozen=True)
class _Softmax:
    reads_columns = True
    passes = (Pass(_summarize_both, lambda a, b: tuple(map(merge, a, b))),)

    def value(self, summary: Any, labels: Array, params: Array) -> tuple[Array, None]:
        rows, columns = summary[0]
        return terms(rows).nll / 2 + terms(columns).nll / 2, None

    def backward(self, g: Array, summary: Any, chunk: Chunk, params: Array) -> tuple[Array, Array]:
        (rows, columns), x = summary[0], times(chunk.logits, params)
        dterms = Terms(g / 2, jnp.zeros_like(g), jnp.zeros_like(g))
        dturned, turned = jax.tree.map(lambda by_pair: by_pair[chunk.classes].T, (dterms, columns))
        dx = logits_cotangent(dterms, rows, x, chunk.positions, 1)
        by_columns = logits_cotangent(dturned, turned, x, chunk.classes[None], 0)
        dx += jnp.where(x == -jnp.inf, 0, by_columns)
        return times_backward(dx, chunk.logits, params)

    def steepest(self, params: Array) -> Array:
        return params


def _margins(chunk: Chunk, params: tuple[Array, Array]) -> tuple[Array, Array]:
    """How far each logit lies on the right side of 0, and the sign of that side."""
    x = times(chunk.logits, params[0]) + params[1]
    sign = jnp.where(is_label(x, chunk.positions, 1), jnp.ones_like(x), -1)
    return sign * x, sign


def _sum_rows(chunk: Chunk, params: tuple[Array, Array]) -> Array:
    return platform.seal(negative_log_sigmoid(_margins(chunk, params)[0])).sum(1, keepdims=True)


@dataclass(frozen=True)
class _Sigmoid:
    reads_columns = False
    passes = (Pass(_sum_rows, jnp.add),)

    def value(self, summary: Any, labels: Array, params: Any) -> tuple[Array, None]:
        return summary[0], None

    def backward(self, g: Array, summary: Any, chunk: Chunk, params: Any) -> tuple[Array, Any]:
        margins, sign = _margins(chunk, params)
        _, down, total = sigmoid_numerators(margins)
        dx = chain(g, -sign * down / total)
        dlogits, dscale = times_backward(dx, chunk.logits, params[0])
        return dlogits, (dscale, dx.sum())

    def steepest(self, params: Any) -> Array:
        return params[0]


def _contrast(op: str, loss: ChunkLoss, a: Any, b: Any, params: Any, **options: Any) -> Array:
    a, b = check.real(op, "a", a), check.real(op, "b", b)
    if len(check.shape_of(a)) != 2:
        raise ValueError(f"{op}: `a` must have shape (pairs, features), got {check.shape_of(a)}")
    if check.shape_of(b) != a.shape:
        raise ValueError(
            f"{op}: `b` must have the shape of `a`, {a.shape}, got {check.shape_of(b)}"
        )
    pairs = jnp.arange(a.shape[0], dtype=jnp.int32)
    if a.shape[0] == 0:  # no pairs have no losses, but the engine needs a column
        loss, b, params = _Sigmoid(), jnp.pad(b, [(0, 1), (0, 0)]), (0.0, 0.0)
    return chunked(op, loss, Projection(a, b.T), params, labels=pairs, **options)[0]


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
    scale = check.scalar(op, "scale", scale)
    return _contrast(op, _Softmax(), a, b, scale, reduction=reduction, chunk_size=chunk_size)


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
    params = (check.scalar(op, "scale", scale), check.scalar(op, "bias", bias))
    return _contrast(op, _Sigmoid(), a, b, params, reduction=reduction, chunk_size=chunk_size)
