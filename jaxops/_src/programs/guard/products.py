"""Products in which a zero cancels what is not finite, if the right result is then known."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.arrays import false_like
from jaxops._src.core.lanes import max_over_lanes, pooled_if_shared
from jaxops._src.core.sharding import is_split
from jaxops._src.programs.guard.kinds import Kind
from jaxops._src.programs.guard.masks import (
    Mask,
    any_along,
    both,
    either,
    full,
    is_uniform,
    moved,
    negated,
)
from jaxops._src.programs.jaxprs import evaluate


class Factor(NamedTuple):
    """An operand of a product, or the reciprocal of a divisor."""

    value: Array
    kind: Kind
    live: Mask
    """The entries that are not left out."""
    pole: Mask
    """Where, if it is not finite, only an entry that is left out cancels it."""
    outweighs_poles: bool
    """Whether all its zeros cancel a pole."""
    is_divisor: bool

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
        """Where the product is zero, whatever the other factor holds."""
        zero_does = either(self.outweighs_poles, negated(pole))
        if zero_does is True:
            return self.zero()
        return either(negated(self.live), zero_does is not False and both(self.zero(), zero_does))

    def without(self, cancelled: Mask) -> Array:
        """The operand, with a harmless number for each bad one that is cancelled."""
        if cancelled is False:
            return self.value
        harmless = jnp.asarray(self.is_divisor, self.value.dtype)
        return jnp.where(both(cancelled, self.bad()), harmless, self.value)


def product(eqn: Any, a: Factor, b: Factor, rest: list[Any], allowed: Mask) -> tuple[Array, Mask]:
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
    if used is True or jax.typeof(y).sharding.spec.unreduced:  # JAX can only add such an array
        return y
    return jnp.where(both(negated(used), allowed, jnp.isnan(y)), jnp.zeros((), y.dtype), y)


def _dot(eqn: Any, a: Factor, b: Factor, allowed: Mask) -> tuple[Array, Mask]:
    """Rows that are left out as a whole cost no branch. The rest takes one where it can matter."""
    summed, shared = eqn.params["dimension_numbers"]
    own = [
        [i for i in range(x.value.ndim) if i not in (*summed[k], *shared[k])]
        for k, x in enumerate((a, b))
    ]

    def needed(k: int, other: Factor, x: Factor) -> Mask:
        """The entries of operand `k` that meet a live entry of a derivative."""
        if other.kind < Kind.DERIVATIVE or is_uniform(other.live):
            return True
        if all(jnp.shape(other.live)[i] == 1 for i in summed[1 - k]):
            return True
        axes = zip((*summed[1 - k], *shared[1 - k]), (*summed[k], *shared[k]), strict=True)
        return moved(other.live, dict(axes), x.value)

    def trimmed(x: Factor, needed: Mask) -> Factor:
        if needed is True:
            return x
        # A copy of a shared weight for each lane of a `vmap` would take far too much memory.
        kept = pooled_if_shared(jnp.any, either(needed, negated(allowed)), false_like(x.value))[0]
        live = both(x.live, needed) if x.live is not True else True
        return x._replace(value=jnp.where(kept, x.value, jnp.zeros((), x.value.dtype)), live=live)

    a, b = trimmed(a, needed(0, b, a)), trimmed(b, needed(1, a, b))
    starts = len(shared[0]), len(shared[0]) + len(own[0])
    if {a.kind, b.kind} <= {Kind.EXPONENTIAL, Kind.MOVING, Kind.DERIVATIVE}:
        (y,) = evaluate(eqn, a.value, b.value)
    else:
        y = _checked(eqn, a, b, [], allowed)

    def in_result(k: int, x: Factor) -> Mask:
        places = {axis: i for i, axis in enumerate(shared[k])}
        return moved(x.live, places | {axis: i for i, axis in enumerate(own[k], starts[k])}, y)

    live = both(in_result(0, a), in_result(1, b))
    return _zeroed(y, live, allowed), live


def _checked(eqn: Any, a: Factor, b: Factor, rest: list[Any], allowed: Mask) -> Array:
    """A sum of products. If it is not finite, three more products cancel term by term."""

    def compute(x: Array, y: Array) -> Array:
        return evaluate(eqn, x.astype(a.value.dtype), y.astype(b.value.dtype), *rest)[0]

    plain = compute(a.value, b.value)
    if jax.typeof(plain).sharding.spec.unreduced:
        return plain

    def stays(x: Factor, other: Factor) -> Array:
        """The entries of `x` that do not cancel every bad entry of the other."""
        return full(negated(x.cancels(other.pole is not False)), x.value)

    def repaired() -> Array:
        spoiled = (compute(a.bad(), stays(b, a)) != 0) | (compute(stays(a, b), b.bad()) != 0)
        return jnp.where(spoiled, plain, compute(a.without(True), b.without(True)))

    is_finite = jnp.isfinite(lax.stop_gradient(plain)).all()
    return lax.cond(
        max_over_lanes(both(~is_finite, allowed)),
        lambda: jnp.where(allowed, repaired(), plain),
        lambda: plain,
    )


def _live_in_convolution(eqn: Any, image: Factor, y: Array) -> Mask:
    """The places of the result whose window holds a live entry, in any channel."""
    params = eqn.params
    (_, channels, *_), (outputs, inputs, *_), _ = params["dimension_numbers"]
    if image.kind < Kind.DERIVATIVE or params["batch_group_count"] > 1 or is_split(image.value, y):
        return True
    if is_uniform(image.live):
        return image.live
    kernel = eqn.invars[1].aval.shape
    window = jnp.ones(
        [1 if i in (outputs, inputs) else n for i, n in enumerate(kernel)], jnp.float32
    )
    places = jnp.any(full(image.live, image.value), channels, keepdims=True).astype(jnp.float32)
    keys = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
    return lax.conv_general_dilated(places, window, **{key: params[key] for key in keys}) > 0.5
