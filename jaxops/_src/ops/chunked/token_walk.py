"""The sum or mean of `linear_cross_entropy`, over slices of the tokens.

The cotangent of a reduced loss is one number, so the forward pass forms the gradients while
it has each chunk's logits, and the backward only scales them. That takes three matrix
products, as many as holding all logits would.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.ops.chunked.projection import Projection, project, project_backward
from jaxops._src.ops.losses.class_terms import (
    Factors,
    combine_terms,
    combine_terms_backward,
    logits_cotangent,
    summarize,
    terms,
)
from jaxops._src.ops.losses.labels import label_weights
from jaxops._src.ops.losses.reduction import mean_factor

_Gradients = tuple[Projection, Factors]


def _chunk_loss(
    p: Projection, factors: Factors, labels: Array, shares: Array, smooth: bool
) -> tuple[Array, _Gradients]:
    """The chunk's part of the loss and of its gradients. A share of 0 masks a token."""
    selected = shares != 0
    p = p._replace(hidden=masked(p.hidden, selected))
    x, raw = project(p)
    whole = summarize(x, labels, 1, smooth=smooth)
    operands = (terms(whole), label_weights(labels, x.shape[1], x.dtype, selected), factors)
    loss = chain(shares, combine_terms(*operands)).sum()
    g, _, dfactors = combine_terms_backward(shares, *operands)
    d = project_backward(logits_cotangent(g, whole, x, labels, 1), raw, p)
    return loss, (d._replace(hidden=masked(d.hidden, selected)), jax.tree.map(jnp.sum, dfactors))


def _value(
    p: Projection,
    factors: Factors,
    *,
    labels: Array,
    where: Array | None,
    size: int,
    smooth: bool,
    mean: bool,
) -> tuple[Array, _Gradients]:
    factors = jax.tree.map(lambda x: x.astype(p.dtype), factors)
    shares = masked(jnp.ones(p.hidden.shape[:-1], p.dtype), where)
    if mean:
        shares *= mean_factor(shares, where)
    labels = jnp.broadcast_to(labels, shares.shape)
    shape, tokens = p.hidden.shape, shares.size
    count = -(-tokens // size)

    def chunks(x: Array, width: int) -> Array:
        x = jnp.pad(x.reshape(tokens, width), [(0, count * size - tokens), (0, 0)])
        return x.reshape(count, size, width)

    @jax.checkpoint  # or second derivatives would keep every logit
    def add_chunk(total: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        hidden, labels, shares = chunk
        loss, (d, dfactors) = _chunk_loss(
            p._replace(hidden=hidden), factors, labels, shares, smooth
        )
        return jax.tree.map(jnp.add, total, (loss, d[1:], dfactors)), d.hidden

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, p.dtype), (factors.z_loss, p[1:], factors))
    sliced = (chunks(p.hidden, shape[-1]), chunks(labels, 1), chunks(shares, 1))
    (loss, shared, dfactors), dhidden = lax.scan(add_chunk, zeros, sliced)
    dhidden = dhidden.reshape(count * size, shape[-1])[:tokens].reshape(shape)
    return loss, (Projection(dhidden, *shared), dfactors)


def _backward(g: Array, gradients: _Gradients, *_: Any, **__: Any) -> _Gradients:
    return jax.tree.map(lambda gradient: chain(g, gradient), gradients)


chunked_total = differentiable(_value, _backward)
