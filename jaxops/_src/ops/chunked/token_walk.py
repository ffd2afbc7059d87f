"""A weighted sum of the losses, over chunks of the tokens.

The cotangent of a sum is one number, so the forward pass forms the gradients while it has each
chunk's logits, and the backward only scales them. That takes three matrix products, as many as
holding all logits would. Its price is the kernel's gradient in float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.core.rule import chain, differentiable
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.ops.chunked.chunk import summarize_whole
from jaxops._src.ops.chunked.loops import Columns, Rows, TokenChunks
from jaxops._src.ops.chunked.plan import Plan, Walk
from jaxops._src.ops.chunked.projection import (
    Projection,
    project_backward,
    rounding_unit,
    spared,
    with_frozen_teacher,
)
from jaxops._src.ops.losses.reduction import mean_factor


def _value(
    p: Projection,
    params: Any,
    weights: Array,
    *,
    labels: Array,
    where: Array | None,
    walk: Walk,
    mean: bool,
) -> tuple[Any, Any]:
    weights = masked(weights, where)
    factor = mean_factor(weights, None, weights) if mean else jnp.ones((), p.dtype)
    shares = weights * factor

    def walk_tokens(plan: Plan) -> Any:
        unit = rounding_unit(shares, walk.loss.steepest(params)) if plan.narrow else 1.0

        def step(rows: Rows) -> tuple[Any, Any]:
            part, g = rows.of(p), masked(rows.extra, rows.where)
            chunk = Columns.of(part, None, 1).chunk(part, rows.labels)
            summary = summarize_whole(walk.loss, chunk, params)
            dx, dparams = walk.loss.backward(g, summary, chunk, params)
            part = part._replace(hidden=spared(part.hidden, g == 0))
            d = project_backward(dx, part, narrow=plan.narrow)
            results = walk.loss.value(summary, rows.labels, params)
            return ((d.kernel, d.bias), dparams), (spared(d.hidden, g == 0), results)

        rows = Rows(p.hidden, p.teacher_hidden, labels, where, shares / unit)
        tokens = TokenChunks(rows, plan.tokens)
        shared, by_token = tokens.loop(step)
        return shared, tokens.restore(by_token), jnp.full_like(shares, unit, shape=())

    found = walk.planned(walk_tokens, p, whole_rows=True, masks=where is not None)
    (dclasses, dparams), by_token, unit = found
    dhidden, (losses, aux) = jax.tree.map(lambda x: masked(x, where, 0), by_token)
    total = safe_mul(shares, losses).sum()
    dweights = masked(chain(factor, losses - total) if mean else losses, where)
    return (total, aux), ((Projection(dhidden, *dclasses), dparams), unit, dweights)


def _backward(g: Array, saved: Any, p: Projection, *_: Any, **__: Any) -> tuple[Any, ...]:
    gradients, unit, dweights = saved
    d, dparams = jax.tree.map(lambda gradient: chain(g * unit, gradient), gradients)
    return with_frozen_teacher(d, p), dparams, chain(g, dweights)


#: `by_tokens(p, params, weights, labels=, where=, walk=, mean=)` gives the sum or the mean, and
#: each token's results without a gradient.
by_tokens = differentiable(_value, _backward, has_aux=True)
