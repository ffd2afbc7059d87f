"""Products in which a zero cancels what is not finite, if the right result is then known.

An entry of a factor is *bad* if it makes NaN of a zero: an infinity, a NaN, or a divisor of 0.
A bad entry that the other factor cancels is replaced before the product is taken.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.arrays import false_like
from jaxops._src.core.batching import max_over_batch, pooled_if_shared
from jaxops._src.core.sharding import is_split
from jaxops._src.guard.kinds import Kind
from jaxops._src.guard.masks import Mask, any_along, both, either, full, is_uniform, moved, negated
from jaxops._src.jaxprs.rewriting import array_type, evaluate


class Factor(NamedTuple):
    """An operand of a product, or the reciprocal of a divisor."""

    value: Array
    kind: Kind
    live: Mask
    """The entries that are not left out."""
    pole: Mask
    """The entries that are poles if they are bad. A computed zero does not cancel those."""
    outweighs_poles: bool
    """Whether all its zeros cancel a pole, and not only those that are left out."""
    is_divisor: bool
    meets_zeros: bool = False
    """Whether it is a cotangent just past a square root's pole, which is likely to meet zeros."""

    def zero(self) -> Array:
        """Where the factor is zero."""
        return jnp.isinf(self.value) if self.is_divisor else self.value == 0

    def bad(self) -> Array:
        """Where the factor makes NaN of a zero."""
        x = self.value
        if not self.is_divisor:
            return ~jnp.isfinite(x)
        return (x == 0) | (~jnp.isfinite(x) if jnp.iscomplexobj(x) else jnp.isnan(x))

    def cancels(self, pole: Mask) -> Mask:
        """Where this factor makes the product zero, given where the other one has poles."""
        zero_does = either(self.outweighs_poles, negated(pole))
        if zero_does is True:
            return self.zero()
        return either(negated(self.live), zero_does is not False and both(self.zero(), zero_does))

    def has_pole(self) -> Mask:
        """Whether any entry may be a pole."""
        return self.pole if isinstance(self.pole, bool) else jnp.any(self.pole & self.bad())

    def without(self, cancelled: Mask) -> Array:
        """The operand, with a harmless number for each bad one that is cancelled."""
        if cancelled is False:
            return self.value
        harmless = jnp.asarray(self.is_divisor, self.value.dtype)
        return jnp.where(both(cancelled, self.bad()), harmless, self.value)


def product(
    eqn: JaxprEqn, a: Factor, b: Factor, rest: list[Any], allowed: Mask
) -> tuple[Array, Mask]:
    """The result of a product, and its live entries. Nothing is cancelled unless `allowed`."""
    name = eqn.primitive.name
    if name in ("mul", "div"):
        operands = (x.without(both(y.cancels(x.pole), allowed)) for x, y in ((a, b), (b, a)))
        return evaluate(eqn, *operands)[0], both(a.live, b.live)
    if name == "triangular_solve":  # each right-hand side is solved by itself
        (y,), axis = evaluate(eqn, a.value, b.value), -2 if eqn.params["left_side"] else -1
        used = any_along(negated(b.cancels(a.pole)), [axis])
        return _zeroed(y, used, allowed), any_along(b.live, [axis])
    if name == "dot_general":
        return _dot(eqn, a, b, allowed)
    y = _checked(eqn, a, b, rest, allowed)
    return y, name != "conv_general_dilated" or _live_in_convolution(eqn, a, y)


def _zeroed(y: Array, used: Mask, allowed: Mask) -> Array:
    """`y`, with zeros for the NaNs of entries that no term goes into."""
    if used is True:
        return y
    return jnp.where(both(negated(used), allowed, jnp.isnan(y)), jnp.zeros((), y.dtype), y)


def _trimmed(x: Factor, other: Factor, axes: dict[int, int], allowed: Mask) -> Factor:
    """`x`, with zeros for the rows that meet only zeros. `axes` maps axes of `other` to `x`'s."""
    used = other.live
    if other.kind < Kind.DERIVATIVE:
        return x
    if x.kind <= Kind.CONSTANT:  # data may hold an infinity, which any zero cancels
        used = ~other.zero()
    if is_uniform(used) or all(jnp.shape(used)[i] == 1 for i in axes):
        return x
    kept = either(moved(used, axes, x.value), negated(allowed))
    # If the elements of a `vmap` share `x`, they share the mask too. Otherwise each would get its
    # own copy of a weight matrix, which would take far too much memory.
    kept = pooled_if_shared(jnp.any, jnp.asarray(kept), false_like(x.value))[0]
    live = x.live is True or both(x.live, moved(other.live, axes, x.value))
    return x._replace(value=jnp.where(kept, x.value, jnp.zeros((), x.value.dtype)), live=live)


def _needs_a_check(x: Factor, other: Factor) -> bool:
    """Whether a pole in `x` is likely to meet single zeros of the other that cancel it."""
    if Kind.DIFFERENTIATED < x.kind < Kind.DERIVATIVE:
        return True
    return x.kind >= Kind.PAST_POLE if other.kind <= Kind.CONSTANT else x.meets_zeros


def _dot(eqn: JaxprEqn, a: Factor, b: Factor, allowed: Mask) -> tuple[Array, Mask]:
    """A `dot_general`, and its live entries.

    Rows that are left out as a whole are zeroed, which needs no branch. Single entries need the
    `cond` of `_checked`, so it is added only where they are likely.
    """
    summed, shared = eqn.params["dimension_numbers"]
    left, right = ((*summed[k], *shared[k]) for k in (0, 1))
    given = a, b
    a = _trimmed(given[0], given[1], dict(zip(right, left, strict=True)), allowed)
    b = _trimmed(given[1], given[0], dict(zip(left, right, strict=True)), allowed)
    if _needs_a_check(a, b) or _needs_a_check(b, a):
        y = _checked(eqn, a, b, [], allowed)
    else:
        (y,) = evaluate(eqn, a.value, b.value)
    live: Mask = True
    start = len(shared[0])
    for x, batch, paired in zip((a, b), shared, (left, right), strict=True):
        own = [i for i in range(x.value.ndim) if i not in paired]
        axes = {axis: i for i, axis in [*enumerate(batch), *enumerate(own, start)]}
        live, start = both(live, moved(x.live, axes, y)), start + len(own)
    is_trimmed = a is not given[0] or b is not given[1]
    return (y if is_trimmed else _zeroed(y, live, allowed)), live


def _checked(eqn: JaxprEqn, a: Factor, b: Factor, rest: list[Any], allowed: Mask) -> Array:
    """A sum of products. If an operand is not finite, three more products cancel term by term."""

    def compute(x: Array, y: Array) -> Array:
        return evaluate(eqn, x.astype(a.value.dtype), y.astype(b.value.dtype), *rest)[0]

    def plain() -> Array:
        return compute(a.value, b.value)

    def stays(x: Factor, other: Factor) -> Array:
        """The entries of `x` that do not cancel every bad entry of the other."""
        return full(negated(x.cancels(other.has_pole())), x.value)

    def repaired() -> Array:
        spoiled = (compute(a.bad(), stays(b, a)) != 0) | (compute(stays(a, b), b.bad()) != 0)
        clean = compute(a.without(True), b.without(True))
        return jnp.where(either(spoiled, negated(allowed)), plain(), clean)

    is_bad = both(a.bad().any() | b.bad().any(), allowed)
    return lax.cond(max_over_batch(jnp.asarray(is_bad)), repaired, plain)


def _live_in_convolution(eqn: JaxprEqn, image: Factor, y: Array) -> Mask:
    """The positions of the result whose window holds a live entry, in any channel."""
    params = eqn.params
    (_, channels, *_), (outputs, inputs, *_), _ = params["dimension_numbers"]
    if image.kind < Kind.DERIVATIVE or params["batch_group_count"] > 1 or is_split(image.value, y):
        return True
    if is_uniform(image.live):
        return image.live
    kernel = array_type(eqn.invars[1]).shape
    window = jnp.ones(
        [1 if i in (outputs, inputs) else n for i, n in enumerate(kernel)], jnp.float32
    )
    live = jnp.any(full(image.live, image.value), channels, keepdims=True).astype(jnp.float32)
    keys = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
    return lax.conv_general_dilated(live, window, **{key: params[key] for key in keys}) > 0.5
