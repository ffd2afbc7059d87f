"""One chunk of a language model's logits, and its backward rule."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._src.core.arrays import with_rank
from jaxops._src.core.dtypes import DType, float_type, wide_type
from jaxops._src.core.rule import chain
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.logistic import sigmoid_slope


class Projection(NamedTuple):
    """The operands of `cap(hidden @ kernel + bias)`, or their cotangents."""

    hidden: Array
    kernel: Array
    bias: Array | None
    softcap: Array | None

    @property
    def dtype(self) -> DType:
        """The dtype of the logits, in which the products accumulate."""
        return wide_type(self.hidden, self.kernel)


def _uncapped(p: Projection) -> Array:
    shared = float_type(p.hidden, p.kernel)
    x = jnp.matmul(p.hidden.astype(shared), p.kernel.astype(shared), preferred_element_type=p.dtype)
    return x if p.bias is None else x + with_rank(p.bias.astype(p.dtype), x.ndim)


def project(p: Projection) -> tuple[Array, Array]:
    """The logits, and what they were before the cap."""
    raw = _uncapped(p)
    if p.softcap is None:
        return raw, raw
    cap, live = p.softcap.astype(p.dtype), raw != -jnp.inf
    return jnp.where(live, cap * jnp.tanh(jnp.where(live, raw, 0) / cap), raw), raw


def project_backward(g: Array, raw: Array, p: Projection) -> Projection:
    """The cotangents of the operands, in the wide dtype."""
    dcap = None
    if p.softcap is not None:
        live = raw != -jnp.inf
        u = jnp.where(live, raw, 0) / p.softcap.astype(p.dtype)
        slope = 4 * sigmoid_slope(2 * u)  # 1 - tanh(u)², without its cancellation
        dcap = chain(g, jnp.tanh(u) - safe_mul(slope, u)).sum()
        g = chain(g, slope)
    hidden, kernel, tokens = p.hidden.astype(p.dtype), p.kernel.astype(p.dtype), range(g.ndim - 1)
    return Projection(
        jnp.tensordot(g, kernel, ([g.ndim - 1], [1])),
        jnp.tensordot(hidden, g, (list(tokens), list(tokens))),
        None if p.bias is None else g.sum(tuple(tokens)),
        dcap,
    )
