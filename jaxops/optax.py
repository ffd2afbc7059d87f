"""Gradient transformations for optax, computed by jaxops."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.frameworks.extras import needs
from jaxops._src.ops import trees

with needs(__name__, "optax"):
    import optax

__all__ = ["clip_by_global_norm"]


def _real_parts(x: Any) -> Any:
    """A complex leaf has the norm of its real and imaginary parts together."""
    return (jnp.real(x), jnp.imag(x)) if jnp.iscomplexobj(x) else x


def _joined(x: Any, parts: Any) -> Any:
    return jax.lax.complex(*parts) if jnp.iscomplexobj(x) else parts


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, with a norm that neither overflows nor underflows.

    Its state is optax's, which is empty. An infinite or NaN gradient makes every update NaN, so
    that `optax.apply_if_finite` and loss scaling skip the step. Gradients may be complex.

    Examples:
        >>> clip = jaxops.optax.clip_by_global_norm(1.0)
        >>> grads = jnp.float16([300, 400])
        >>> print(clip.update(grads, clip.init(grads))[0])
        [0.6 0.8]
    """
    if getattr(max_norm, "shape", ()) == (1,):  # which optax takes as a scalar
        max_norm = jnp.asarray(max_norm)[0]
    check.scalar("clip_by_global_norm", "max_norm", max_norm, 0)

    def clip(updates: Any, params: Any) -> Any:
        parts = trees.clip_by_global_norm(jax.tree.map(_real_parts, updates), max_norm)
        return jax.tree.map(_joined, updates, parts)

    return optax.stateless(clip)
