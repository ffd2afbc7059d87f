"""The result for each token from all logits, with the matrix product left to JAX.

When the lanes of a `vmap` share a kernel, a backward rule forms its gradient in every lane, and
JAX sums them. JAX's own rule for the product sums as it multiplies.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import masked
from jaxops._src.core.rule import differentiable
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.chunk import Chunk, ChunkLoss, summarize_whole
from jaxops._src.ops.chunked.projection import Projection, project

_Logits = tuple[Array, Array | None]


def _chunk(logits: _Logits, labels: Array) -> Chunk:
    return Chunk(*logits, labels, labels, jnp.arange(logits[0].shape[-1], dtype=jnp.int32))


def _value(
    logits: _Logits, params: Any, *, labels: Array, where: Array | None, loss: ChunkLoss
) -> tuple[Any, Any]:
    summary = summarize_whole(loss, _chunk(logits, labels), params)
    return jax.tree.map(lambda x: masked(x, where, 0), loss.value(summary, labels, params)), summary


def _backward(
    g: Any,
    summary: Any,
    logits: _Logits,
    params: Any,
    *,
    labels: Array,
    where: Array | None,
    loss: ChunkLoss,
) -> tuple[_Logits, Any]:
    g = jax.tree.map(lambda x: masked(x, where), g)
    dx, dparams = loss.backward(g, summary, _chunk(logits, labels), params)
    return (platform.reread(dx), jax.tree.map(jnp.zeros_like, logits[1])), dparams


_of_logits = differentiable(_value, _backward, has_aux=True)


def _filled(p: Projection, fill: float) -> Projection:
    return p._replace(hidden=jnp.where(jnp.isfinite(p.hidden), p.hidden, fill))


@jax.custom_jvp
def _project(p: Projection) -> _Logits:
    """A token that is not finite gets NaN, which reaches the kernel only through a cotangent."""
    return project(_filled(p, jnp.nan))


_project.defjvp(lambda p, dp: (_project(*p), jax.jvp(project, (_filled(p[0], 0),), dp)[1]))


def all_at_once(
    p: Projection, params: Any, labels: Array, where: Array | None, loss: ChunkLoss
) -> Any:
    """Both kinds of result."""
    return _of_logits(_project(p.masked(where)), params, labels=labels, where=where, loss=loss)
