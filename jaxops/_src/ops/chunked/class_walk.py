"""The result for each token, over chunks of the classes.

This form takes any cotangent, writes each part of the kernel's gradient once, and moves a token
only to skip masked ones. Its price is a fourth matrix product: the backward makes the logits again.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxops._src.core.arrays import masked
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import differentiable
from jaxops._src.core.sharding import AxisName, sum_across, vary_together
from jaxops._src.ops.chunked.chunk import Chunk, Pass
from jaxops._src.ops.chunked.loops import Columns, Rows, TokenChunks, zeros
from jaxops._src.ops.chunked.plan import Plan, Walk
from jaxops._src.ops.chunked.projection import (
    Projection,
    project_backward,
    rounding_unit,
    spared,
    with_frozen_teacher,
)

#: The name under which a `jax.checkpoint` can keep what the forward walk found.
SUMMARY = "jaxops.summary"


def _columns(p: Projection, plan: Plan, walk: Walk) -> Columns:
    device = 0 if walk.axis_name is None else lax.axis_index(walk.axis_name)
    return Columns.of(p, plan.classes, walk.devices, device * p.kernel.shape[1])


def _no_classes(p: Projection, labels: Array) -> Chunk:
    logits = jnp.full_like(labels, -jnp.inf, p.dtype)
    teacher = None if p.teacher_hidden is None else logits
    return Chunk(logits, teacher, labels, jnp.full_like(labels, -1), jnp.zeros(1, jnp.int32))


def _summarize(p: Projection, params: Any, rows: Rows, columns: Columns, each: Pass) -> Any:
    """One pass over this device's classes, as a step of `TokenChunks.loop`.

    `rows.extra` holds the results of earlier passes.
    """
    p = rows.of(p)

    def add_chunk(so_far: Any, columns: Columns) -> Any:
        found = each.summarize(columns.chunk(columns.take(p), rows.labels), params, *rows.extra)
        return found if so_far is None else each.merge(so_far, found)

    if columns.size == columns.length:
        return None, add_chunk(None, columns)
    nothing = each.summarize(_no_classes(p, rows.labels), params, *rows.extra)
    nothing = jax.tree.map(lambda x: vary_together([x, p.hidden])[0], nothing)
    return None, columns.loop(add_chunk, nothing)


def _merge_devices(part: Any, each: Pass, axis_name: AxisName) -> Any:
    if axis_name is None:
        return part
    # A sum in which each device fills its own place is the gather that every transform accepts.
    count, own = lax.axis_size(axis_name), lax.axis_index(axis_name)
    parts = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(count, *x.shape)).at[own].set(x), part)
    parts = lax.psum(parts, axis_name)
    first, others = (jax.tree.map(operator.itemgetter(i), parts) for i in (0, slice(1, None)))
    whole = lax.scan(lambda a, b: (each.merge(a, b), None), first, others)[0]
    return jax.tree.map(lambda x, model: vary_together([x, model])[0], whole, part)


def on_first_device(tree: Any, axis_name: AxisName) -> Any:
    """The arrays on the first device, and zeros on the others.

    What the cotangent of a replicated result means differs between `vmap` and the modes of
    `shard_map`. So the rule answers on one device, and JAX transposes the sum that shares it.
    """
    if axis_name is None:
        return tree
    return jax.tree.map(lambda x: masked(x, lax.axis_index(axis_name) == 0, 0), tree)


def _value(
    p: Projection, params: Any, *, labels: Array, where: Array | None, walk: Walk
) -> tuple[Any, Any]:
    def summarize(plan: Plan) -> tuple[Any, ...]:
        columns = _columns(p, plan, walk)
        summary: tuple[Any, ...] = ()
        for each in walk.loss.passes:
            rows = Rows(p.hidden, p.teacher_hidden, labels, where, summary)
            tokens = TokenChunks(rows, plan.tokens)
            step = functools.partial(_summarize, p, params, columns=columns, each=each)
            _, found = tokens.loop(step)
            summary += (_merge_devices(tokens.restore(found), each, walk.axis_name),)
        return summary

    summary = walk.planned(summarize, p, whole_rows=False, masks=where is not None)
    summary = jax.tree.map(lambda x: checkpoint_name(x, SUMMARY), summary)
    results = jax.tree.map(lambda x: masked(x, where, 0), walk.loss.value(summary, labels, params))
    return on_first_device(results, walk.axis_name), summary


def _idle_tokens(g: Any, walk: Walk) -> Array:
    """The tokens whose logits get no cotangent."""
    idle = functools.reduce(operator.and_, (x == 0 for x in jax.tree.leaves(g)))
    return idle.all(keepdims=True) & idle if walk.loss.reads_columns else idle


def _walk_back(
    plan: Plan, rows: Rows, p: Projection, params: Any, walk: Walk
) -> tuple[Projection, Any]:
    g, summary = rows.extra
    unit: Array | float = 1.0
    if plan.narrow:
        unit = rounding_unit(g, walk.loss.steepest(params))
        rows = rows._replace(extra=(jax.tree.map(lambda x: x / unit, g), summary))
    tokens = TokenChunks(rows, plan.tokens)

    def add_chunk(total: Any, columns: Columns) -> Any:
        narrowed, (dhidden, dclasses, dparams) = columns.take(p), total

        def step(rows: Rows) -> tuple[Any, Array]:
            part, (g, summary) = rows.of(narrowed), rows.extra
            g = jax.tree.map(lambda x: masked(x, rows.where), g)
            dx, dparams = walk.loss.backward(g, summary, columns.chunk(part, rows.labels), params)
            d = project_backward(dx, part, narrow=plan.narrow)
            return ((d.kernel, d.bias), dparams), d.hidden

        (found, more), dhidden = tokens.loop(step, dhidden)
        dclasses = jax.tree.map(lambda old, new: columns.put(old, new * unit), dclasses, found)
        return dhidden, dclasses, jax.tree.map(jnp.add, dparams, more)

    dhidden, dbias, dparams = zeros((tokens.rows.hidden, p.bias, params), p.hidden, p.dtype)
    start = (dhidden, (zeros(p.kernel, p.hidden, float_type(p.kernel)), dbias), dparams)
    dhidden, dclasses, dparams = _columns(p, plan, walk).loop(add_chunk, start)
    dhidden, dparams = jax.tree.map(lambda x: x * unit, (tokens.restore(dhidden), dparams))
    return Projection(masked(dhidden, rows.where), *dclasses), dparams


def _backward(
    g: Any,
    summary: Any,
    p: Projection,
    params: Any,
    *,
    labels: Array,
    where: Array | None,
    walk: Walk,
) -> tuple[Projection, Any]:
    g = jax.tree.map(lambda x: masked(x, where), on_first_device(g, walk.axis_name))
    g = jax.tree.map(lambda x: sum_across(x, walk.axis_name), g)
    idle = _idle_tokens(g, walk)
    rows = Rows(spared(p.hidden, idle), p.teacher_hidden, labels, where, (g, summary))
    walk_back = functools.partial(_walk_back, rows=rows, p=p, params=params, walk=walk)
    d, dparams = walk.planned(walk_back, p, whole_rows=False, masks=where is not None)
    return with_frozen_teacher(d._replace(hidden=spared(d.hidden, idle)), p), dparams


#: `by_classes(p, params, labels=, where=, walk=)` gives both kinds of result, on the first device.
by_classes = differentiable(_value, _backward, has_aux=True)
