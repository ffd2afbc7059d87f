"""The soft cap and the temperature, between a projection and its loss."""

import math
import numbers
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.rule import chain
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.logistic import sigmoid_derivative


class Scaling(NamedTuple):
    """The scalars of `softcap·tanh(x / softcap) / temperature`, or their cotangents."""

    softcap: Array | None = None
    temperature: Array | None = None

    @property
    def gain(self) -> Array | float:
        """The derivative of the scaling at 0."""
        t = self.temperature
        return 1.0 if t is None else jnp.where(t > 0, 1 / t, jnp.nan)


def _positive(op: str, name: str, value: ArrayLike, alternative: str = "") -> Array:
    x = check.scalar(op, name, value)
    if isinstance(value, numbers.Real) and not 0 < x < math.inf:
        raise ValueError(f"{op}: `{name}` must be positive and finite{alternative}, got {value}")
    return x


def check_scaling(
    op: str, softcap: ArrayLike | None = None, temperature: ArrayLike = 1.0, prefix: str = ""
) -> Scaling:
    """Checks the user's `softcap` and `temperature`."""
    return Scaling(
        None if softcap is None else _positive(op, f"{prefix}softcap", softcap, ", or None"),
        None if check.is_plain(temperature, 1) else _positive(op, "temperature", temperature),
    )


def _neg_inf_as_zero(x: Array) -> Array:
    return jnp.where(x == -jnp.inf, 0, x)


def _capped(x: Array, cap: Array | None) -> Array:
    if cap is None:
        return x
    # A cap of 0 gives NaN. Users often mean "no cap" by it, but it would flatten all logits.
    cap = jnp.where(cap == 0, jnp.nan, cap)
    return jnp.where(x == -jnp.inf, x, cap * jnp.tanh(_neg_inf_as_zero(x) / cap))


def rescale(x: Array, scaling: Scaling) -> Array:
    """The scaled logits; -inf stays -inf."""
    x = _capped(x, scaling.softcap)
    return x if scaling.temperature is None else scale_logits(x, scaling.gain)


def scale_logits(x: Array, factor: Array | float) -> Array:
    """`x * factor`, where -inf stays -inf whatever the factor."""
    return jnp.where(x == -jnp.inf, x, _neg_inf_as_zero(x) * factor)


def scale_logits_backward(g: Array, x: Array, factor: Array | float) -> tuple[Array, Array]:
    """The cotangents of the arguments of `scale_logits`."""
    return g * factor, chain(g, _neg_inf_as_zero(x)).sum()


def rescale_backward(g: Array, x: Array, scaling: Scaling) -> tuple[Array, Scaling]:
    """The cotangents of the arguments of `rescale`."""
    dcap = dtemperature = None
    if scaling.temperature is not None:
        g, dgain = scale_logits_backward(g, _capped(x, scaling.softcap), scaling.gain)
        dtemperature = -dgain * scaling.gain**2
    if scaling.softcap is not None:
        u = _neg_inf_as_zero(x) / scaling.softcap
        derivative = 4 * sigmoid_derivative(2 * u)  # 1 - tanh(u)², without its cancellation
        g, dcap = chain(g, derivative), chain(g, jnp.tanh(u) - safe_mul(derivative, u)).sum()
    return g, Scaling(dcap, dtemperature)
