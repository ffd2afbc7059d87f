"""Gradient transformations for optax, computed by jaxops."""

from typing import Any

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.frameworks.extras import needs
from jaxops._src.ops import trees

with needs(__name__, "optax"):
    import optax

__all__ = ["clip_by_global_norm"]


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, with a norm that neither overflows nor underflows.

    Its state is optax's, which is empty. An infinite or NaN gradient makes every update NaN, so
    that `optax.apply_if_finite` and loss scaling skip the step.

    Examples:
        >>> clip = jaxops.optax.clip_by_global_norm(1.0)
        >>> grads = jnp.float16([300, 400])
        >>> print(clip.update(grads, clip.init(grads))[0])
        [0.6 0.8]
    """
    check.scalar("clip_by_global_norm", "max_norm", max_norm, 0)

    def clip(updates: Any, params: Any) -> Any:
        return trees.clip_by_global_norm(updates, max_norm)

    return optax.stateless(clip)
