"""Runs a chunked loss: its weights and reduction, and then each device's share."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.arrays import false_like, is_static, masked
from jaxops._src.core.lanes import count_lanes, lanes_share
from jaxops._src.core.rule import chain, compiled
from jaxops._src.core.selective import SAVED, is_differentiated
from jaxops._src.core.sharding import plainly_sharded
from jaxops._src.numerics.guarded import safe_div, safe_mul
from jaxops._src.ops.chunked.engine import all_logits
from jaxops._src.ops.chunked.engine.devices import (
    ClassAxis,
    Layout,
    LogitsSharding,
    find_layout,
    on_each_device,
    resized,
)
from jaxops._src.ops.chunked.engine.loss import (
    ChunkLoss,
    Head,
    Operands,
    Params,
    Results,
    RowLoss,
    Summary,
)
from jaxops._src.ops.chunked.engine.plan import has_many_tokens
from jaxops._src.ops.chunked.engine.rule import Inputs, Options, walked
from jaxops._src.ops.chunked.engine.tile import zero_rows
from jaxops._src.ops.elementwise import entry_by_entry
from jaxops._src.ops.losses.reduction import Reduction, check_reduction, mean_factor
from jaxops._src.programs.follow import is_followed

T = TypeVar("T")
_Found = tuple[Results, object]
_OfDevice = tuple[Array | None, tuple[Results | None, object]]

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


class _Tokens(NamedTuple):
    labels: Array
    where: Array | None
    shares: Array | None
    """What each loss is multiplied by, if they are summed."""


def _recomputed(fun: Callable[[], T]) -> T:
    """`fun()`, of which the backward pass keeps only what a walk saves."""
    if jax.config.jax_disable_jit:  # `jax_debug_nans` would see each step of the recomputation
        return fun()
    policy = jax.checkpoint_policies.save_only_these_names(SAVED)
    return jax.checkpoint(fun, prevent_cse=False, policy=policy)()


def _varying_as(tree: object) -> Array:
    """A scalar that varies across devices wherever one of the arrays does."""
    arrays = map(jnp.asarray, plainly_sharded(jax.tree.leaves(tree)))
    return functools.reduce(operator.or_, map(false_like, arrays))


def _of_rows(
    operands: Operands[Params], tokens: _Tokens, options: Options[Params, Summary]
) -> _Found:
    """The results for tokens that are the rows of matrices."""
    (labels, where, shares), (hidden, kernel, _) = tokens, operands.head
    only_walks = has_many_tokens(*hidden.shape) or bool(options.chunk_size)
    only_walks = (only_walks and not is_followed.value) or bool(options.axis.names)
    if isinstance(options.loss, RowLoss):
        plans = Inputs(operands, shares, labels, where, options).plans()
        sizes = [plan.tokens for plan in plans] + ([] if only_walks else [None])
        heights = {hidden.shape[0] if size is None else size for size in sizes}
        loss, params = options.loss.trace(heights, operands, _varying_as((operands, tokens)))
        operands, options = (
            operands._replace(params=cast(Params, params)),
            replace(options, loss=loss),
        )

    def walk() -> _Found:
        found = walked(operands, shares, labels=labels, where=where, options=options)
        return options.axis.sum(found)

    def at_once(where: Array | None = where) -> _Found:
        inputs = Inputs(operands, shares, labels, where, options)
        results, aux = all_logits.at_once(
            options.loss, inputs.rows, inputs.columns, operands.params
        )
        return results if shares is None else Results(_weighted(results.losses, shares).sum()), aux

    if only_walks:
        return walk()
    if is_followed.value:  # by a `linear_loss` whose function calls this loss
        return zero_rows(at_once(None), where if shares is None else None)
    # All logits are smaller than a gradient of the kernel for each lane of a `vmap`.
    shared = lanes_share(kernel, (operands, tokens)) & is_differentiated(kernel)
    # On JAX 0.10 a branch would hand the kernel on as its own residual, which a `scan` stacks.
    return _recomputed(lambda: lax.cond(shared, at_once, walk))


def _on_one_device(
    operands: Operands[Params], tokens: _Tokens, options: Options[Params, Summary]
) -> _OfDevice:
    """The sum of the losses if there are shares, and the results for each token."""
    shape = tokens.labels.shape

    def as_rows(x: Array) -> Array:
        rows = x.reshape(math.prod(shape), *x.shape[len(shape) :])
        return rows if rows.ndim == 2 else rows[:, None]

    operands = operands.map_heads(lambda head: head._replace(hidden=as_rows(head.hidden)))
    operands = operands._replace(per_token=jax.tree.map(as_rows, operands.per_token))
    results, aux = _of_rows(operands, jax.tree.map(as_rows, tokens), options)
    total, each = (None, results) if tokens.shares is None else (results.losses, None)
    return total, jax.tree.map(lambda x: x.squeeze(1).reshape(shape + x.shape[2:]), (each, aux))


def _with_full_bias(head: Head) -> Head:
    if head.bias is None:
        return head
    return head._replace(bias=jnp.broadcast_to(head.bias, head.kernel.shape[1:]))


def _evenly_split(
    split: Layout, operands: Operands[Params], tokens: _Tokens, options: Options[Params, Summary]
) -> tuple[Operands[Params], _Tokens, Options[Params, Summary]]:
    """With masked tokens and unused classes added, until the devices have equal shares."""
    shape = tokens.labels.shape
    lengths = dict(enumerate(map(split.rounded_up, split.tokens, shape)))
    if tokens.where is None and any(n != shape[i] for i, n in lengths.items()):
        tokens = tokens._replace(where=jnp.ones_like(tokens.labels, bool))
        options = replace(options, skips=False)
    operands = operands.map_heads(lambda head: head._replace(hidden=resized(head.hidden, lengths)))
    operands = operands._replace(per_token=resized(operands.per_token, lengths))

    if split.classes:  # two heads of different widths would be split at different classes
        width = split.rounded_up(split.classes, operands.width)
        if width != operands.width:
            options = replace(options, num_classes=options.num_classes or operands.width)
        operands = operands.map_heads(
            lambda x: Head(x.hidden, resized(x.kernel, {1: width}), resized(x.bias, {0: width}))
        )._replace(per_class=resized(operands.per_class, {0: width}))
    return operands, resized(tokens, lengths), options


def _run(
    operands: Operands[Params],
    weights: Array | None,
    *,
    labels: Array,
    where: Array | None,
    options: Options[Params, Summary],
    reduction: str,
    split: Layout | None,
) -> _Found:
    dtype, shape = operands.dtype, operands.head.hidden.shape[:-1]
    params, weights = jax.tree.map(lambda x: x.astype(dtype), (operands.params, weights))
    labels, where, weights = jax.tree.map(
        lambda x: jnp.broadcast_to(x, shape), (labels, where, weights)
    )

    operands = operands._replace(params=params, fixed=plainly_sharded(operands.fixed))
    operands = operands.map_heads(_with_full_bias)
    shares = masked(jnp.ones(shape, dtype) if weights is None else weights, where)
    total_weight = shares.sum()
    if reduction == "mean":  # the factor comes before the sum, which could overflow
        shares = _weighted(shares, lax.stop_gradient(mean_factor(shares, None, shares)))

    tokens = _Tokens(labels, where, None if reduction == "none" else shares)
    if split is None:
        total, (results, aux) = _on_one_device(operands, tokens, options)
    else:
        operands, tokens, options = _evenly_split(split, operands, tokens, options)

        def local(operands: Operands[Params], tokens: _Tokens, axis: ClassAxis) -> _OfDevice:
            both = ClassAxis(options.axis.names + axis.names)
            return _on_one_device(operands, tokens, replace(options, axis=both))

        total, by_token = on_each_device(local, split, operands, tokens, options.loss.traits)
        results, aux = resized(by_token, dict(enumerate(shape)))

    if results is not None:
        losses = results.losses
        losses = losses if weights is None else _weighted(losses, weights, where=where)
        return results._replace(losses=losses), aux
    if reduction == "mean" and weights is not None:
        total = _reweighed(total, total_weight, lax.stop_gradient(total_weight))
    return Results(cast(Array, total)), aux


_cached_run = compiled(_run)


def chunked(
    op: str,
    loss: ChunkLoss[Params, Summary] | RowLoss,
    operands: Operands[Params],
    *,
    labels: ArrayLike = 0,
    where: ArrayLike | None = None,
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
    if chunk_size is not None and (chunk_size := check.integer(op, "chunk_size", chunk_size)) < 1:
        raise ValueError(f"{op}: `chunk_size` must be positive or None, got {chunk_size}")
    if weights is not None:
        weights = check.fitting(op, "weights", weights, operands.head.hidden.shape[:-1])
    if isinstance(loss, RowLoss):
        count = math.prod(operands.head.hidden.shape[:-1])
        count = min(count, chunk_size or count) if is_static(count) else chunk_size or 2
        loss = loss.checked(operands, count, _varying_as((operands, where, weights)))
    lanes = max(1, count_lanes(operands.head.hidden) // count_lanes(operands.head.kernel))
    precision = jax.config.jax_default_matmul_precision
    options = Options(cast(Any, loss), chunk_size, axis, lanes, precision, num_classes, skips)
    run: Callable[..., _Found] = functools.partial(_cached_run, options=options)
    if isinstance(loss, RowLoss):  # a cache would keep its closure alive
        run = compiled(functools.partial(_run, options=options))
    return run(
        operands,
        weights,
        labels=labels,
        where=where,
        reduction=check_reduction(op, reduction),
        split=find_layout(
            op, operands, (labels, where, weights), logits_sharding, loss.traits, axis
        ),
    )
