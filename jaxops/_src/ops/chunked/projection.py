"""The matrix products that make logits, and their backward rule."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import masked, with_rank
from jaxops._src.core.dtypes import DType, float_type, wide_type


class Projection(NamedTuple):
    """The operands of `hidden @ kernel + bias` and of a teacher's logits, or their cotangents."""

    hidden: Array
    kernel: Array
    bias: Array | None = None
    teacher_hidden: Array | None = None
    teacher_kernel: Array | None = None

    @property
    def dtype(self) -> DType:
        """The dtype of the logits, in which the products accumulate."""
        return wide_type(self.hidden, self.kernel, self.teacher_hidden, self.teacher_kernel)

    def masked(self, where: Array | None) -> "Projection":
        """With zeros for the tokens that a mask of shape `(..., 1)` excludes."""
        teacher = None if self.teacher_hidden is None else masked(self.teacher_hidden, where)
        return self._replace(hidden=masked(self.hidden, where), teacher_hidden=teacher)


def check_projection(
    op: str, hidden: Any, kernel: Any, bias: Any = None, prefix: str = ""
) -> Projection:
    """A projection, from what the user passed."""
    h, w = check.real(op, f"{prefix}hidden", hidden), check.real(op, f"{prefix}kernel", kernel)
    if not check.shape_of(h):
        raise ValueError(f"{op}: `{prefix}hidden` must have shape (..., features), got ()")
    if len(check.shape_of(w)) != 2 or w.shape[0] != h.shape[-1] or w.shape[1] == 0:
        hint = "; transpose it" if check.shape_of(w)[1:] == h.shape[-1:] else ""
        raise ValueError(
            f"{op}: `{prefix}kernel` must have shape ({h.shape[-1]}, vocabulary) for "
            f"`{prefix}hidden` of shape {h.shape}, got {check.shape_of(w)}{hint}"
        )
    if bias is not None:
        bias = check.parameter(op, "bias", bias, w.shape[1:], "one offset for each class")
    return Projection(h, w, bias)


def _plain_product(a: Array, b: Array, axes: tuple[Any, Any], dtype: DType) -> Array:
    shared = float_type(a, b)
    return jnp.tensordot(a.astype(shared), b.astype(shared), axes, preferred_element_type=dtype)


# A product inside a `custom_jvp` is hidden from policies such as `dots_saveable`, which would
# keep it for every chunk.
_product = jax.custom_jvp(_plain_product, nondiff_argnums=(2, 3))


@partial(_product.defjvp, symbolic_zeros=True)
def _(axes: tuple[Any, Any], dtype: DType, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    pairs = [pair for pair in ((da, b), (a, db)) if all(isinstance(x, Array) for x in pair)]
    parts = [_plain_product(*pair, axes, dtype) for pair in pairs]
    return _product(a, b, axes, dtype), sum(parts[1:], parts[0])


def project(p: Projection) -> tuple[Array, Array | None]:
    """The logits, and the teacher's, which are constants."""
    axes = ((p.hidden.ndim - 1,), (0,))
    x = _product(p.hidden, p.kernel, axes, p.dtype)
    if p.bias is not None:
        x += with_rank(p.bias.astype(p.dtype), x.ndim)
    if p.teacher_hidden is None or p.teacher_kernel is None:
        return x, None
    return x, _product(*lax.stop_gradient((p.teacher_hidden, p.teacher_kernel)), axes, p.dtype)


def project_backward(g: Array, p: Projection, *, narrow: bool) -> Projection:
    """The wide cotangents of the student's operands. `narrow` rounds `g` to bfloat16."""
    tokens, operand = tuple(range(g.ndim - 1)), g.astype(jnp.bfloat16) if narrow else g
    return Projection(
        _product(operand, p.kernel, ((g.ndim - 1,), (1,)), p.dtype),
        _product(p.hidden, operand, (tokens, tokens), p.dtype),
        None if p.bias is None else g.sum(tokens),
    )


def spared(x: Array, idle: Array) -> Array:
    """Hidden states or their cotangent. A token without a cotangent must not spread a NaN."""
    return jnp.where(idle & ~jnp.isfinite(x), 0, x)


def rounding_unit(g: Any, steepest: Array | float) -> Array:
    """A number in [0.5, 1) to divide cotangents by before they are rounded to bfloat16.

    Most labels' logits get nearly the same cotangent, so their rounding errors, of up to 0.4%,
    would not average out. The division makes that cotangent a power of two.
    """
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(g)]).max()
    unit = jnp.abs(jnp.frexp(lax.stop_gradient(largest * steepest))[0])
    return jnp.where((unit >= 0.5) & (unit < 1), unit, 0.5)


def with_frozen_teacher(d: Projection, p: Projection) -> Projection:
    """The student's cotangents, with zeros for the teacher."""
    return Projection(*d[:3], *jax.tree.map(jnp.zeros_like, p[3:]))
