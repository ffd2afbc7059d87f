"""The Gaussian error linear unit, alone and as a gate."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.core.dtypes import float_type
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics.gaussian import normal_tail, tanh_tail
from jaxops._src.ops.elementwise import elementwise, entry_by_entry


def _value_and_derivative(x: Array, *, approximate: bool, precise: bool) -> tuple[Array, Array]:
    tail, derivative = (tanh_tail if approximate else normal_tail)(x, precise=precise)
    value = jnp.where(x >= 0, 1 - tail, tail) * jnp.where(x == -jnp.inf, -1, x)
    return value, jnp.where(x >= 0, 1 - derivative, derivative)


def _gelu_value(x: Array, **form: bool) -> Array:
    return _value_and_derivative(x, **form)[0]


def _gelu_derivative(x: Array, **form: bool) -> Array:
    return _value_and_derivative(x, **form)[1]


_gelu = elementwise(_gelu_value, _gelu_derivative)


def _form(op: str, approximate: Any, *data: Any) -> dict[str, bool]:
    precise = float_type(*data).itemsize >= 4  # half precision would not show the difference
    return {"approximate": check.flag(op, "approximate", approximate), "precise": precise}


@public
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """The Gaussian error linear unit `x·Φ(x)`, with the backward rule `g·(Φ(x) + x·Φ'(x))`.

    The lower tail keeps its digits, in value and derivative. At -inf and inf the values are 0 and
    inf, and the derivatives 0 and 1.

    Args:
        x: The input.
        approximate: `Φ(x)` is `(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2`, as in GPT-2. With
            `False` it is the distribution function of the standard normal.

    See also:
        `geglu`, `silu`

    Examples:
        >>> print("{:.4g} {:.4g}".format(*jax.value_and_grad(jaxops.gelu)(-6.0)))
        -8.44e-11 -7.71e-10
    """
    x = check.real("gelu", "x", x)
    return _gelu(x, **_form("gelu", approximate, x))


def _geglu_value(gate: Array, up: Array, **form: bool) -> Array:
    return _gelu_value(gate, **form) * up


def _geglu_backward(g: Array, gate: Array, up: Array, **form: bool) -> tuple[Array, Array]:
    value, derivative = _value_and_derivative(gate, **form)
    return chain(g, derivative * up), chain(g, value)


_geglu = entry_by_entry(_geglu_value, _geglu_backward, data=2)


@public
def geglu(gate: ArrayLike, up: ArrayLike, approximate: bool = True) -> Array:
    """The gated unit `gelu(gate, approximate)·up`. Its backward keeps only the inputs.

    Args:
        gate: The input of the activation.
        up: The values that it gates; the two broadcast against each other.
        approximate: As in `gelu`.

    See also:
        `gelu`, `swiglu`

    Examples:
        >>> print(jaxops.geglu([0, 1, 20], 5))
        [  0.      4.206 100.   ]
    """
    gate, up, _ = check.pair("geglu", gate, up, ("gate", "up"))
    return _geglu(gate, up, **_form("geglu", approximate, gate, up))
