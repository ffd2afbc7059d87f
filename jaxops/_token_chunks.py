"""The sum or mean of `linear_cross_entropy`, over slices of the tokens.

The cotangent of a reduced loss is one number, so the forward pass forms the gradients while
it has each chunk's logits, and the backward only scales them. That takes three matrix
products, as many as holding all logits would.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._arrays import masked
from jaxops._autodiff import chain, differentiable
from jaxops._class_terms import (
    Terms,
    logits_cotangent,
    penalty_backward,
    penalty_value,
    tally,
    terms,
)
from jaxops._labels import label_weights
from jaxops._projection import Projection, project, project_backward
from jaxops._reduction import mean_factor

_Gradients = tuple[Projection, Array, Array]


def _chunk_loss(
    p: Projection, labels: Array, shares: Array, smoothing: Array, z: Array, smooth: bool
) -> tuple[Array, _Gradients]:
    """The chunk's part of the loss and of its gradients. A share of 0 masks a token."""
    selected = shares != 0
    p = p._replace(hidden=masked(p.hidden, selected))
    x, raw = project(p)
    whole = tally(x, labels, None, smooth)
    operands = (*terms(whole), label_weights(labels, x.shape[-1], x.dtype), smoothing, z)
    loss = chain(shares, penalty_value(*operands)).sum()
    *g, _, dsmoothing, dz = penalty_backward(shares, *operands)
    d = project_backward(logits_cotangent(Terms(*g), whole, x, labels, None), raw, p)
    return loss, (d._replace(hidden=masked(d.hidden, selected)), dsmoothing.sum(), dz.sum())


def _value(
    where: Array | None,
    labels: Array,
    smoothing: Array,
    z: Array,
    *arrays: Any,
    size: int,
    smooth: bool,
    mean: bool,
) -> tuple[Array, _Gradients]:
    p = Projection(*arrays)
    smoothing, z = smoothing.astype(p.dtype), z.astype(p.dtype)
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
        loss, (d, *scalars) = _chunk_loss(
            p._replace(hidden=hidden), labels, shares, smoothing, z, smooth
        )
        return jax.tree.map(jnp.add, total, (loss, d[1:], *scalars)), d.hidden

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, p.dtype), (z, p[1:], smoothing, z))
    sliced = (chunks(p.hidden, shape[-1]), chunks(labels, 1), chunks(shares, 1))
    (loss, shared, dsmoothing, dz), dhidden = lax.scan(add_chunk, zeros, sliced)
    dhidden = dhidden.reshape(count * size, shape[-1])[:tokens].reshape(shape)
    return loss, (Projection(dhidden, *shared), dsmoothing, dz)


def _backward(g: Array, gradients: _Gradients, *_: Any, **__: Any) -> tuple[Array | None, ...]:
    d, dsmoothing, dz = jax.tree.map(lambda gradient: chain(g, gradient), gradients)
    return None, None, dsmoothing, dz, *d


chunked_total = differentiable(_value, _backward)
