"""Runs a chunked loss in the form that suits its shapes, its reduction and its devices."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import is_static
from jaxops._src.core.lanes import lanes_share
from jaxops._src.core.rule import chain, compiled
from jaxops._src.core.sharding import AxisName, auto_partitioned, layout, mesh_size, sum_across
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.chunked.chunk import ChunkLoss
from jaxops._src.ops.chunked.class_walk import SUMMARY, by_classes
from jaxops._src.ops.chunked.plain_form import all_at_once
from jaxops._src.ops.chunked.plan import Walk
from jaxops._src.ops.chunked.projection import Projection
from jaxops._src.ops.chunked.token_walk import by_tokens
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import check_reduction, reduce_losses

_weighted = entry_by_entry(
    lambda losses, w: safe_mul(w, losses),
    lambda g, losses, w: (chain(g, w), chain(g, losses)),
    loss=True,
)


def vocabulary(op: str, kernel: Array, axis_name: Any) -> tuple[Any, AxisName]:
    """The number of classes on all devices, and a checked `vocab_axis_name=`."""
    axis_name = check.named_axis(op, "vocab_axis_name", axis_name)
    return kernel.shape[1] * (1 if axis_name is None else lax.axis_size(axis_name)), axis_name


def _has_many_tokens(p: Projection) -> bool:
    """Whether the logits outweigh a float32 gradient of the kernel and what is added to it."""
    tokens = math.prod(p.hidden.shape[:-1])
    return not is_static(tokens) or tokens >= 2 * p.hidden.shape[-1]


def _has_few_tokens(p: Projection) -> bool:
    """Whether all logits are smaller than a chunk of the kernel's gradient, an eighth of it."""
    logits = math.prod(p.hidden.shape[:-1]) * p.dtype.itemsize
    return 8 * logits < p.hidden.shape[-1] * p.kernel.dtype.itemsize


def _recomputed(fun: Callable[[], Any]) -> Any:
    """`fun()`, of which the backward pass keeps only a walk's summary."""
    if jax.config.jax_disable_jit:  # `jax_debug_nans` would see each step of the recomputation
        return fun()
    policy = jax.checkpoint_policies.save_only_these_names(SUMMARY)
    return jax.checkpoint(fun, prevent_cse=False, policy=policy)()


def _per_token(p: Projection, params: Any, labels: Array, where: Array | None, walk: Walk) -> Any:
    def walked() -> Any:
        results = by_classes(p, params, labels=labels, where=where, walk=walk)
        return jax.tree.map(lambda x: sum_across(x, walk.axis_name), results)

    if _has_many_tokens(p) or walk.axis_name is not None:
        return walked()
    plain = partial(all_at_once, p, params, labels, where, walk.loss)
    if _has_few_tokens(p) and walk.chunk_size is None:
        return _recomputed(plain)
    shared = lanes_share(p.kernel, (p, params, labels, where))
    # On JAX 0.10 a branch would hand the kernel on as its own residual, which a `scan` stacks.
    return _recomputed(lambda: lax.cond(shared, plain, walked))


@compiled
def _run(
    p: Projection,
    params: Any,
    weights: Array | None,
    *,
    labels: Array,
    where: Array | None,
    op: str,
    loss: ChunkLoss,
    reduction: str,
    chunk_size: int | None,
    axis_name: AxisName,
) -> tuple[Any, Any]:
    tokens, mesh = p.hidden.shape[:-1], mesh_size(p.hidden, p.kernel)
    # Without a mesh in sight, `jit` may still split the operands. Sums are taken to be on one
    # device, where they gain most.
    devices = mesh or jax.device_count()
    local = devices == 1 or (mesh is None and reduction != "none")
    moves_tokens = local and is_static(*tokens) and not loss.reads_columns
    walk = Walk(loss, chunk_size, axis_name, devices, moves_tokens)

    def by_row(x: Array) -> Array:
        return jnp.broadcast_to(x, tokens)[..., None]

    def run(p: Projection, params: Any, weights: Any, labels: Any, where: Any) -> tuple[Any, Any]:
        params, weights = jax.tree.map(lambda x: x.astype(p.dtype), (params, weights))
        labels, where, weights = jax.tree.map(by_row, (labels, where, weights))
        if p.bias is not None:
            p = p._replace(bias=jnp.broadcast_to(p.bias, p.kernel.shape[1:]))
        if in_one_walk:
            weights = jnp.ones_like(labels, p.dtype) if weights is None else weights
            options = {"walk": walk, "mean": reduction == "mean"}
            y, aux = by_tokens(p, params, weights, labels=labels, where=where, **options)
            return y, jax.tree.map(lambda x: x[..., 0], aux)
        y, aux = _per_token(p, params, labels, where, walk)
        y = y if weights is None else _weighted(y, weights, where=where)
        return jax.tree.map(lambda x: x[..., 0], (y, aux))

    in_one_walk = reduction != "none" and moves_tokens and axis_name is None and _has_many_tokens(p)
    y, aux = auto_partitioned(run, (p, params, weights, labels, where), layout(p.hidden)[:-1])
    return y if in_one_walk else reduce_losses(op, y, where, reduction, weights), aux


def chunked(
    op: str,
    loss: ChunkLoss,
    p: Projection,
    params: Any,
    *,
    labels: Any = 0,
    where: Any = None,
    weights: Any = None,
    reduction: Any = "none",
    chunk_size: Any,
    axis_name: AxisName = None,
) -> tuple[Any, Any]:
    """The loss's results with and without a gradient. Both are 0 for a masked token.

    `weights`, `reduction` and `chunk_size` come from the user, and are checked here.
    """
    if chunk_size is not None and (chunk_size := check.integer(op, "chunk_size", chunk_size)) < 1:
        raise ValueError(f"{op}: `chunk_size` must be positive or None, got {chunk_size}")
    if weights is not None:
        weights = check.fitting(op, "weights", weights, p.hidden.shape[:-1])
    options = {"reduction": check_reduction(op, reduction), "chunk_size": chunk_size}
    return _run(
        p,
        params,
        weights,
        labels=labels,
        where=where,
        op=op,
        loss=loss,
        axis_name=axis_name,
        **options,
    )
