"""The terms of `linear_cross_entropy`, over slices of the vocabulary.

This form takes any cotangent and never moves a token, so it also serves meshes and symbolic
batches. Its price is a fourth matrix product: the backward computes the logits again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.rule import differentiable
from jaxops._src.core.sharding import AxisName, max_across, sum_across
from jaxops._src.numerics.exponentials import LogitStats
from jaxops._src.ops.chunked.projection import Projection, project, project_backward
from jaxops._src.ops.losses.class_terms import (
    Summary,
    Terms,
    logits_cotangent,
    merge,
    rebase,
    summarize,
    terms,
)


def _chunk(p: Projection, index: Array, size: int) -> tuple[Projection, Array, Array]:
    """A chunk's operands, its first class, and which of its classes no earlier chunk had.

    The last chunk overlaps the one before, because padding would copy the kernel.
    """
    start = jnp.minimum(index * size, p.kernel.shape[1] - size)
    kernel = lax.dynamic_slice_in_dim(p.kernel, start, size, axis=1)
    bias = None if p.bias is None else lax.dynamic_slice_in_dim(p.bias, start, size)
    fresh = start + jnp.arange(size, dtype=start.dtype) >= index * size
    return p._replace(kernel=kernel, bias=bias), start, fresh


def _chunk_logits(
    p: Projection, labels: Array, index: Array, size: int
) -> tuple[Projection, Array, Array, Array, Array]:
    part, start, fresh = _chunk(p, index, size)
    x, raw = project(part)
    if p.kernel.shape[1] % size:
        x = masked(x, fresh, -jnp.inf)
    return part, start, x, raw, jnp.where(labels >= index * size, labels - start, -1)


def _operands(
    p: Projection, labels: Array, where: Array | None, size: int, axis_name: AxisName
) -> tuple[Projection, Array, Array]:
    """The projection with masked tokens zeroed, this device's labels, and the chunks' numbers."""
    classes = p.kernel.shape[1]
    labels = with_rank(labels[..., None], p.hidden.ndim)
    if axis_name is not None:
        labels -= lax.axis_index(axis_name).astype(labels.dtype) * classes
    hidden = masked(p.hidden, None if where is None else where[..., None])
    return p._replace(hidden=hidden), labels, jnp.arange(-(-classes // size), dtype=labels.dtype)


def _merge_devices(part: Summary, labels: Array, classes: int, axis_name: AxisName) -> Summary:
    stats, label_logit, smoothing = rebase(part, max_across(part.stats.row_max, axis_name))
    label_logit = jnp.where((labels >= 0) & (labels < classes), label_logit, 0)
    lead, rest, *others = lax.psum((stats.lead, stats.rest, label_logit, smoothing), axis_name)
    return Summary(LogitStats(stats.row_max, lead, rest), *others)


def _on_first(x: Array, axis_name: AxisName) -> Array:
    """`x` on the first device, and 0 on the others."""
    return x if axis_name is None else masked(x, lax.axis_index(axis_name) == 0)


def _value(
    p: Projection,
    *,
    labels: Array,
    where: Array | None,
    size: int,
    smooth: bool,
    axis_name: AxisName,
) -> tuple[Terms, Summary]:
    p, labels, chunks = _operands(p, labels, where, size, axis_name)

    @jax.checkpoint  # or second derivatives would keep every logit
    def add_chunk(so_far: Summary, index: Array) -> tuple[Summary, None]:
        _, _, x, _, local = _chunk_logits(p, labels, index, size)
        return merge(so_far, summarize(x, local, x.ndim - 1, smooth=smooth)), None

    nothing = jnp.full_like(p.hidden, -jnp.inf, p.dtype, shape=(*p.hidden.shape[:-1], 1))
    start = summarize(nothing, labels, nothing.ndim - 1, smooth=smooth)
    whole, _ = lax.scan(add_chunk, start, chunks)
    if axis_name is not None:
        whole = _merge_devices(whole, labels, p.kernel.shape[1], axis_name)
    return jax.tree.map(lambda term: _on_first(term[..., 0], axis_name), terms(whole)), whole


def _add_at(total: Array, update: Array, start: Array) -> Array:
    axis = total.ndim - 1
    current = lax.dynamic_slice_in_dim(total, start, update.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, current + update, start, axis)


def _backward(
    g: Terms,
    whole: Summary,
    p: Projection,
    *,
    labels: Array,
    where: Array | None,
    size: int,
    smooth: bool,
    axis_name: AxisName,
) -> tuple[Projection]:
    p, labels, chunks = _operands(p, labels, where, size, axis_name)
    g = jax.tree.map(lambda c: sum_across(_on_first(c, axis_name), axis_name)[..., None], g)
    # A token without a cotangent must not bring its NaN into the kernel's gradient.
    idle = (g.nll == 0) & (g.uniform == 0) & (g.logsumexp == 0)
    p = p._replace(hidden=jnp.where(idle & ~jnp.isfinite(p.hidden), 0, p.hidden))

    @jax.checkpoint
    def add_chunk(total: Projection, index: Array) -> tuple[Projection, None]:
        part, start, x, raw, local = _chunk_logits(p, labels, index, size)
        d = project_backward(logits_cotangent(g, whole, x, local, x.ndim - 1), raw, part)
        return Projection(
            total.hidden + d.hidden,
            _add_at(total.kernel, d.kernel, start),
            jax.tree.map(lambda a, b: _add_at(a, b, start), total.bias, d.bias),
            jax.tree.map(jnp.add, total.softcap, d.softcap),
        ), None

    total, _ = lax.scan(add_chunk, jax.tree.map(lambda x: jnp.zeros_like(x, p.dtype), p), chunks)
    dhidden = masked(total.hidden, None if where is None else where[..., None])
    return (total._replace(hidden=dhidden),)


_rule = differentiable(_value, _backward)


def chunked_terms(p: Projection, *, axis_name: AxisName, **options: Any) -> Terms:
    """The terms of each token, equal on all devices."""
    # What the cotangent of a replicated result means differs between `vmap` and the modes of
    # `shard_map`. So the rule answers on one device, and JAX transposes the sum that shares it.
    found = _rule(p, axis_name=axis_name, **options)
    return jax.tree.map(lambda term: sum_across(term, axis_name), found)
