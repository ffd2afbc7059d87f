"""Runs a chunked loss: its weights and reduction, and then each device's share."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like, masked
from jaxops._src.core.lanes import count_lanes, is_mapped, lanes_share
from jaxops._src.core.rule import chain, compiled
from jaxops._src.core.selective import SAVED, is_differentiated, is_seen_differentiated
from jaxops._src.core.sharding import plainly_sharded
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.ops.chunked.engine import all_logits, mesh, plan
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Results, Summary
from jaxops._src.ops.chunked.engine.mesh import ClassAxis, Layout, LogitsSharding
from jaxops._src.ops.chunked.engine.operands import Operands, Params, nones, zero_rows
from jaxops._src.ops.chunked.engine.rule import Options, describe, in_tiles, numbered
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, mean_factor
from jaxops._src.programs.follow import is_followed

_Found = tuple[Results, object]
#: The sum of the losses if there are shares, or else the results of each token; and the `aux`.
_OfDevice = tuple[Array | None, tuple[Results | None, object]]


def chunked(
    op: str,
    loss: ChunkLoss[Params, Summary],
    operands: Operands[Params],
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    num_classes: int | None = None,
    skips: bool = True,
    chunk_size: int | None,
    axis: ClassAxis = ClassAxis(),  # noqa: B008
    logits_sharding: LogitsSharding = None,
) -> _Found:
    """The loss's results with and without a gradient. Both are 0 for a masked token.

    `weights`, `reduction`, `chunk_size` and `logits_sharding` come from the user, and are checked
    here. `num_classes` is given only if a kernel has more columns. Without `skips`, masked tokens
    are walked with the others.
    """
    hidden, kernel = operands.rows.hidden, operands.columns.kernel
    if weights is not None:
        weights = check.fitting(op, "weights", weights, hidden.shape[:-1])
    lanes = count_lanes(hidden)
    options = Options(
        loss,
        check_chunk_size(op, chunk_size),
        axis,
        lanes=max(1, lanes // count_lanes(kernel)) if lanes > 1 else 1,
        precision=jax.config.jax_default_matmul_precision,
        num_classes=num_classes,
        skips=skips and operands.rows.where is not None,  # padding may add a mask later
    )
    # A `jit` or a loop hides the transforms around it. But where a gradient is in sight, any `vmap`
    # that is not lies outside that gradient.
    in_sight = is_seen_differentiated(hidden, kernel)
    layout = functools.partial(mesh.find_layout, op, loss, operands, weights, logits_sharding, axis)
    split = layout(mapped=lanes > 1)
    run: Callable[..., _Found] = functools.partial(_cached_run, options=options)
    if loss.needs_all == "classes":  # a cache would keep the closure of a user's function alive
        run = compiled(functools.partial(_run, options=options))
    return run(
        operands,
        weights,
        reduction=check_reduction(op, reduction),
        may_be_mapped=not in_sight or any(map(is_mapped, jax.tree.leaves((operands, weights)))),
        split=split,
        split_if_mapped=split if in_sight else layout(mapped=True),
    )


def check_chunk_size(op: str, chunk_size: Any) -> int | None:
    """A positive integer, or `None`."""
    if chunk_size is not None and (chunk_size := check.integer(op, "chunk_size", chunk_size)) < 1:
        raise ValueError(f"{op}: `chunk_size` must be positive or None, got {chunk_size}")
    return chunk_size


def varying_as(tree: object) -> Array:
    """A scalar that varies across devices wherever one of the arrays does."""
    arrays = map(jnp.asarray, plainly_sharded(jax.tree.leaves(tree)))
    return functools.reduce(operator.or_, map(false_like, arrays))


_weighted = entry_by_entry(
    lambda losses, w: safe_mul(w, losses),
    lambda g, losses, w: (chain(g, w), chain(g, losses)),
    loss=True,
)


def _reweighed_backward(g: Array, mean: Array, weight: Array, old: Array) -> tuple[Array, ...]:
    ratio = safe_div(old, weight)
    return chain(g, ratio), chain(g, -mean * ratio * safe_div(1.0, weight)), jnp.zeros_like(g)


#: A mean that was taken with a constant total weight, as a function of that weight. Differentiated
#: through each token's share, the weight would meet the infinite loss of a token of weight 0.
_reweighed = entry_by_entry(
    lambda mean, weight, old: mean * safe_div(old, weight), _reweighed_backward, loss=True
)


def _broadcast(operands: Operands[Params]) -> Operands[Params]:
    """With a label and a flag for every token, a bias for every class, and wide params."""
    (rows, columns, params), tokens = operands, operands.rows.hidden.shape[:-1]
    labels, where = jax.tree.map(lambda x: jnp.broadcast_to(x, tokens), (rows.labels, rows.where))
    teacher = rows.teacher_hidden, columns.teacher_kernel, columns.teacher_bias
    hidden, kernel, bias = plainly_sharded(teacher)

    def full(bias: Array | None, kernel: Any) -> Array | None:
        return None if bias is None else jnp.broadcast_to(bias, kernel.shape[1:])

    columns = columns._replace(bias=full(columns.bias, columns.kernel))
    return Operands(
        rows._replace(labels=labels, where=where, teacher_hidden=hidden),
        columns._replace(teacher_kernel=kernel, teacher_bias=full(bias, kernel)),
        jax.tree.map(lambda x: x.astype(operands.dtype), params),
    )


def _run(
    operands: Operands[Params],
    weights: Array | None,
    *,
    options: Options[Params, Summary],
    reduction: str,
    may_be_mapped: bool,
    split: Layout | None,
    split_if_mapped: Layout | None,
) -> _Found:
    operands, dtype = _broadcast(operands), operands.dtype
    rows, tokens = operands.rows, operands.rows.hidden.shape[:-1]
    if weights is not None:
        weights = jnp.broadcast_to(weights.astype(dtype), tokens)
    given = masked(jnp.ones(tokens, dtype) if weights is None else weights, rows.where)
    if reduction != "none":
        shares = given
        if reduction == "mean" and weights is None:  # the sum could overflow, so this comes first
            shares = given * safe_div(1.0, given.sum())
        elif reduction == "mean":
            shares = _weighted(given, lax.stop_gradient(mean_factor(given, None, given)))
        operands = operands._replace(rows=rows._replace(shares=shares))

    on = functools.partial(_on_devices, operands, options, may_be_mapped)
    if split == split_if_mapped:
        total, (results, aux) = on(split)
    else:
        mapped = functools.partial(lanes_share, jnp.zeros(()), rows.hidden)
        total, (results, aux) = _either(mapped, lambda: on(split_if_mapped), lambda: on(split))

    if results is not None:
        losses = results.losses
        losses = losses if weights is None else _weighted(losses, weights, where=rows.where)
        return results._replace(losses=losses), aux
    if reduction == "mean" and weights is not None:
        total = _reweighed(total, given.sum(), lax.stop_gradient(given.sum()))
    return Results(cast(Array, total)), aux


_cached_run = compiled(_run)


def _either(flag: Callable[[], Array], first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """One of two results, by a flag that only the transforms around the call will tell.

    Each pass finds the flag itself, so that the compiler sees a constant and drops a branch.
    """

    def branch() -> Any:
        return lax.cond(flag(), first, second)

    if jax.config.jax_disable_jit:  # `jax_debug_nans` would see each step of the recomputation
        return branch()
    # On JAX 0.10 a branch would hand the kernel on as its own residual, which a `scan` stacks.
    policy = jax.checkpoint_policies.save_only_these_names(SAVED)
    return jax.checkpoint(branch, prevent_cse=False, policy=policy)()


def _on_devices(
    operands: Operands[Params],
    options: Options[Params, Summary],
    may_be_mapped: bool,
    split: Layout | None,
) -> _OfDevice:
    if split is None:
        return _on_one_device(operands, options, may_be_mapped)
    padded = mesh.evenly_split(operands, split)
    if padded.columns.width != operands.columns.width:
        options = replace(options, num_classes=options.num_classes or operands.columns.width)

    def local(operands: Operands[Params], axis: ClassAxis) -> _OfDevice:
        both = ClassAxis(options.axis.names + axis.names)
        return _on_one_device(operands, replace(options, axis=both), may_be_mapped)

    total, by_token = mesh.on_each_device(local, padded, split, options.loss)
    return total, mesh.resized(by_token, dict(enumerate(operands.rows.hidden.shape[:-1])))


def _on_one_device(
    operands: Operands[Params], options: Options[Params, Summary], may_be_mapped: bool
) -> _OfDevice:
    tokens = operands.rows.hidden.shape[:-1]
    count = math.prod(tokens)

    def as_matrix(x: Array) -> Array:
        return x.reshape(count, math.prod(x.shape[len(tokens) :]))

    flat = operands._replace(rows=jax.tree.map(as_matrix, operands.rows))
    length = plan.aligned_tokens(describe(flat, nones(flat), options))
    if length != count and not is_followed.value:
        if flat.rows.where is None:
            flat = flat._replace(rows=flat.rows._replace(where=jnp.ones((count, 1), bool)))
        flat = flat._replace(rows=mesh.resized(flat.rows, {0: length}))
    results, aux = _of_matrices(flat, options, may_be_mapped)
    total, each = (None, results) if operands.rows.shares is None else (results.losses, None)
    by_token = mesh.resized((each, aux), {0: count})
    return total, jax.tree.map(lambda x: x.squeeze(1).reshape(tokens + x.shape[2:]), by_token)


def _of_matrices(
    operands: Operands[Params], options: Options[Params, Summary], may_be_mapped: bool
) -> _Found:
    rows, kernel = operands.rows, operands.columns.kernel
    few = not plan.has_many_tokens(*rows.hidden.shape) and not options.chunk_size
    only_tiles = not ((few and may_be_mapped) or is_followed.value) or bool(options.axis.names)
    if options.loss.needs_all == "classes":
        heights = plan.heights(describe(operands, nones(operands), options))
        heights |= set() if only_tiles else {rows.hidden.shape[0]}
        loss, params = options.loss.traced(heights, operands, varying_as(operands))
        operands, options = operands._replace(params=params), replace(options, loss=loss)

    def tiled() -> _Found:
        return options.axis.sum(in_tiles(operands, options=options))

    def at_once(where: Array | None = rows.where) -> _Found:
        given = numbered(operands._replace(rows=rows._replace(where=where)), options)
        results, aux = all_logits.at_once(options.loss, given)
        if rows.shares is not None:
            results = Results(_weighted(results.losses, rows.shares).sum())
        return results, aux

    if only_tiles:
        return tiled()
    if is_followed.value:  # by a `linear_loss` whose function calls this loss
        return zero_rows(at_once(None), rows.where if rows.shares is None else None)
    # All logits are smaller than a gradient of the kernel for each lane of a `vmap`.
    return _either(
        lambda: lanes_share(kernel, operands) & is_differentiated(kernel), at_once, tiled
    )
