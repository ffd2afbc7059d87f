"""The engine's entry point: applies weights and the reduction, and runs each device's share."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import masked
from jaxops._src.core.batching import count_batch_elements, is_mapped, is_shared_by_batch
from jaxops._src.core.marks import FusedLoss, marked
from jaxops._src.core.rule import chain, compiled
from jaxops._src.core.selective import RESIDUALS, is_differentiated, is_seen_differentiated
from jaxops._src.core.sharding import plainly_sharded
from jaxops._src.fused_losses.engine import all_logits, mesh, plan
from jaxops._src.fused_losses.engine.loss import ChunkLoss, LossResults, Summary
from jaxops._src.fused_losses.engine.mesh import ClassAxis, LogitsSharding, MeshSplit
from jaxops._src.fused_losses.engine.operands import Operands, Params, nones, zero_rows
from jaxops._src.fused_losses.engine.rule import StaticOptions, describe, in_tiles, numbered
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, mean_factor

T = TypeVar("T")
_Found = tuple[LossResults, object]
#: A device returns the sum of its losses if there is a reduction, or else the results of each
#: token. The auxiliary results come last.
_OfDevice = tuple[Array | None, tuple[LossResults | None, object]]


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
    """Runs a loss. Returns its differentiable and its auxiliary results, 0 for a masked token.

    `weights`, `reduction`, `chunk_size` and `logits_sharding` come from the user, and are checked
    here. `num_classes` is given only if a kernel has more columns. Without `skips`, the loops
    compute masked tokens like the others.
    """
    hidden, kernel = operands.rows.hidden, operands.columns.kernel
    if weights is not None:
        weights = check.fitting(op, "weights", weights, hidden.shape[:-1])
    batch_size = count_batch_elements(hidden)
    options = StaticOptions(
        loss,
        check_chunk_size(op, chunk_size),
        axis,
        batch_size=max(1, batch_size // count_batch_elements(kernel)) if batch_size > 1 else 1,
        precision=jax.config.jax_default_matmul_precision,
        num_classes=num_classes,
        # This is decided now, because padding may later add a mask that is not worth a sort.
        skips=skips and operands.rows.where is not None,
    )
    # A `jit` or a loop hides the transforms around it from this call. But if the call sees that it
    # is differentiated, any `vmap` that it does not see lies outside that gradient.
    sees_gradient = is_seen_differentiated(hidden, kernel)
    find_split = functools.partial(
        mesh.find_split, op, loss, operands, weights, logits_sharding, axis
    )
    split = find_split(mapped=batch_size > 1)
    run: Callable[..., _Found] = functools.partial(_cached_run, options=options)
    # Each call brings a new function of the user's, which a shared cache would keep alive.
    if loss.needs_all == "classes":
        run = compiled(functools.partial(_marked_run, options=options), FusedLoss.FUNCTION)
    return run(
        operands,
        weights,
        reduction=check_reduction(op, reduction),
        may_be_mapped=not sees_gradient
        or any(map(is_mapped, jax.tree.leaves((operands, weights)))),
        split=split,
        split_if_mapped=split if sees_gradient else find_split(mapped=True),
    )


def check_chunk_size(op: str, chunk_size: object) -> int | None:
    """A positive integer, or `None`."""
    size = None if chunk_size is None else check.integer(op, "chunk_size", chunk_size)
    if size is not None and size < 1:
        raise ValueError(f"{op}: `chunk_size` must be positive or None, got {size}")
    return size


_weighted = entry_by_entry(
    lambda losses, w: safe_mul(w, losses),
    lambda g, losses, w: (chain(g, w), chain(g, losses)),
    loss=True,
)


def _reweighed_backward(g: Array, mean: Array, weight: Array, old: Array) -> tuple[Array, ...]:
    ratio = safe_div(old, weight)
    return chain(g, ratio), chain(g, -mean * ratio * safe_div(1.0, weight)), jnp.zeros_like(g)


#: `_reweighed` turns a mean that was taken with a constant total weight into a function of that
#: total. Differentiating the total through each token's share instead would multiply by every loss,
#: including the infinite loss of a token of weight 0.
_reweighed = entry_by_entry(
    lambda mean, weight, old: mean * safe_div(old, weight), _reweighed_backward, loss=True
)


def _broadcast(operands: Operands[Params], loss: ChunkLoss[Params, Summary]) -> Operands[Params]:
    """Broadcasts labels and mask to the tokens and biases to the classes, and upcasts params."""
    (rows, columns, params), tokens = operands, operands.rows.hidden.shape[:-1]
    labels, where = jax.tree.map(lambda x: jnp.broadcast_to(x, tokens), (rows.labels, rows.where))
    teacher = rows.teacher_hidden, columns.teacher_kernel, columns.teacher_bias
    hidden, kernel, bias = plainly_sharded(teacher)

    def full(bias: Array | None, kernel: Array) -> Array | None:
        return None if bias is None else jnp.broadcast_to(bias, kernel.shape[1:])

    columns = columns._replace(bias=full(columns.bias, columns.kernel))
    if loss.needs_all != "classes":  # the params of a user's function may have any dtype
        params = jax.tree.map(lambda x: x.astype(operands.dtype), params)
    return Operands(
        rows._replace(labels=labels, where=where, teacher_hidden=hidden),
        columns._replace(teacher_kernel=kernel, teacher_bias=full(bias, kernel)),
        params,
    )


def _run(
    operands: Operands[Params],
    weights: Array | None,
    *,
    options: StaticOptions[Params, Summary],
    reduction: str,
    may_be_mapped: bool,
    split: MeshSplit | None,
    split_if_mapped: MeshSplit | None,
) -> _Found:
    operands, dtype = _broadcast(operands, options.loss), operands.dtype
    rows, tokens = operands.rows, operands.rows.hidden.shape[:-1]
    if weights is not None:
        weights = jnp.broadcast_to(weights.astype(dtype), tokens)
    given = masked(jnp.ones(tokens, dtype) if weights is None else weights, rows.where)
    if reduction != "none":
        shares = given
        # The losses are divided before they are summed, since their sum could overflow.
        if reduction == "mean" and weights is None:
            shares = given * safe_div(1.0, given.sum())
        elif reduction == "mean":
            shares = _weighted(given, lax.stop_gradient(mean_factor(given, None, given)))
        operands = operands._replace(rows=rows._replace(shares=shares))

    on = functools.partial(_on_devices, operands, options, may_be_mapped)
    if split == split_if_mapped:
        total, (results, aux) = on(split)
    else:
        mapped = functools.partial(is_shared_by_batch, jnp.zeros(()), rows.hidden)
        total, (results, aux) = _either(mapped, lambda: on(split_if_mapped), lambda: on(split))

    if results is not None:
        losses = results.losses
        losses = losses if weights is None else _weighted(losses, weights, where=rows.where)
        return results._replace(losses=losses), aux
    if reduction == "mean" and weights is not None:
        total = _reweighed(total, given.sum(), lax.stop_gradient(given.sum()))
    return LossResults(cast(Array, total)), aux


def _marked_run(
    *args: Any, options: StaticOptions[Any, Any], reduction: str, **placement: Any
) -> _Found:
    """`_run`, with a mark that makes `chunk` leave it alone and lets `rows` see into it."""
    note, (leaves, structure) = FusedLoss("jaxops.fused_loss"), jax.tree.flatten(args)

    def plain(*leaves: Array) -> _Found:
        return _run(
            *jax.tree.unflatten(structure, leaves),
            options=replace(options, all_logits=True),
            reduction=reduction,
            may_be_mapped=False,
            split=None,
            split_if_mapped=None,
        )

    marked(note)
    found = _run(*args, options=options, reduction=reduction, **placement)
    note.plain = plain if options.loss.is_linear and not options.axis.names else None
    note.shapes = [x.shape for x in (*leaves, *jax.tree.leaves(found))]
    return found


_cached_run = compiled(_marked_run, FusedLoss.FUNCTION)


def _either(flag: Callable[[], Array], first: Callable[[], T], second: Callable[[], T]) -> T:
    """`first()` or `second()`, by a flag that depends on the transforms around the call.

    The forward and the backward pass each compute the flag, so that the compiler sees a constant in
    both and removes the other branch.
    """

    def branch() -> T:
        return lax.cond(flag(), first, second)

    # Without `jit`, a checkpoint would show `jax_debug_nans` each equation that it recomputes.
    if jax.config.jax_disable_jit:
        return branch()
    # Without the checkpoint, JAX 0.10 would return the kernel from the `cond` as a new residual,
    # and a surrounding `scan` would stack one copy for each iteration.
    policy = jax.checkpoint_policies.save_only_these_names(RESIDUALS)
    return jax.checkpoint(branch, prevent_cse=False, policy=policy)()


def _on_devices(
    operands: Operands[Params],
    options: StaticOptions[Params, Summary],
    may_be_mapped: bool,
    split: MeshSplit | None,
) -> _OfDevice:
    if split is None:
        return _on_one_device(operands, options, may_be_mapped)
    padded = mesh.evenly_split(operands, split)
    if padded.columns.width != operands.columns.width:
        options = replace(options, num_classes=options.num_classes or operands.columns.width)

    def local(operands: Operands[Params], axis: ClassAxis) -> _OfDevice:
        both = ClassAxis(options.axis.names + axis.names)
        return _on_one_device(operands, replace(options, axis=both), may_be_mapped)

    total, by_token = mesh.on_each_device(local, padded, split)
    return total, mesh.resized(by_token, dict(enumerate(operands.rows.hidden.shape[:-1])))


def _on_one_device(
    operands: Operands[Params], options: StaticOptions[Params, Summary], may_be_mapped: bool
) -> _OfDevice:
    tokens = operands.rows.hidden.shape[:-1]
    count = math.prod(tokens)

    def as_matrix(x: Array) -> Array:
        return x.reshape(count, math.prod(x.shape[len(tokens) :]))

    flat = operands._replace(rows=jax.tree.map(as_matrix, operands.rows))
    length = plan.aligned_tokens(describe(flat, nones(flat), options))
    if length != count and not options.all_logits:
        if flat.rows.where is None:
            flat = flat._replace(rows=flat.rows._replace(where=jnp.ones((count, 1), bool)))
        flat = flat._replace(rows=mesh.resized(flat.rows, {0: length}))
    results, aux = _of_matrices(flat, options, may_be_mapped)
    total, each = (None, results) if operands.rows.shares is None else (results.losses, None)
    by_token = mesh.resized((each, aux), {0: count})
    return total, jax.tree.map(lambda x: x.squeeze(1).reshape(tokens + x.shape[2:]), by_token)


def _of_matrices(
    operands: Operands[Params], options: StaticOptions[Params, Summary], may_be_mapped: bool
) -> _Found:
    rows, kernel = operands.rows, operands.columns.kernel
    few = not plan.has_many_tokens(*rows.hidden.shape) and not options.chunk_size

    def tiled() -> _Found:
        return options.axis.sum(in_tiles(operands, options=options))

    def at_once(where: Array | None = rows.where) -> _Found:
        given = numbered(operands._replace(rows=rows._replace(where=where)), options)
        results, aux = all_logits.at_once(options.loss, given)
        if rows.shares is not None:
            results = LossResults(_weighted(results.losses, rows.shares).sum())
        return results, aux

    if options.all_logits:
        return zero_rows(at_once(None), rows.where if rows.shares is None else None)
    if not (few and may_be_mapped) or options.axis.names:
        return tiled()
    # If the batch elements of a `vmap` share a differentiated kernel, the rule computes a gradient
    # of the kernel for each of them. With few tokens, all logits take less memory than those.
    return _either(
        lambda: is_shared_by_batch(kernel, operands) & is_differentiated(kernel), at_once, tiled
    )
