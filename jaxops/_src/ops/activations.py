"""Elementwise activations."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike, Rule
from jaxops._src.core.rule import chain, public
from jaxops._src.numerics import platform
from jaxops._src.numerics.guarded import safe_mul
from jaxops._src.numerics.logistic import (
    exp_neg_abs_times,
    negative_log_sigmoid,
    sigmoid_derivative,
    sigmoid_numerators,
)
from jaxops._src.ops.elementwise import elementwise, entry_by_entry


def _with_constants(
    value: Callable[..., Array],
    backward: Callable[..., Sequence[Array]],
    *constants: float | None,
    data: int = 1,
) -> Callable[..., Array]:
    """A rule with its parameters built in. Each operand costs an eager call some microseconds."""
    return entry_by_entry(
        lambda *x: value(*x, *constants), lambda *x: backward(*x, *constants)[:data], data=data
    )


def _sigmoid_value(x: Array) -> Array:
    up, _, total = sigmoid_numerators(x)
    return up / total


_sigmoid = elementwise(_sigmoid_value, sigmoid_derivative)


@public
def sigmoid(x: ArrayLike) -> Array:
    """The logistic function `y = 1 / (1 + exp(-x))`, with the backward rule `g·y·(1 - y)`.

    The derivative is computed from `x`, so it stays accurate where `y` has rounded to 1.

    See also:
        `log_sigmoid`, `silu`, `sigmoid_binary_cross_entropy`

    Examples:
        >>> print(f"{jax.grad(jaxops.sigmoid)(20.0):.4g}")
        2.061e-09
    """
    return _sigmoid(check.real("sigmoid", "x", x))


def _log_sigmoid_value(x: Array) -> Array:
    return -negative_log_sigmoid(x)


def _log_sigmoid_derivative(x: Array) -> Array:
    _, down, total = sigmoid_numerators(x)
    return down / total


_log_sigmoid = elementwise(_log_sigmoid_value, _log_sigmoid_derivative)


@public
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, with the backward rule `g·sigmoid(-x)`.

    See also:
        `sigmoid`, `softplus`

    Examples:
        >>> print(*jax.value_and_grad(jaxops.log_sigmoid)(-200.0))
        -200.0 1.0
    """
    return _log_sigmoid(check.real("log_sigmoid", "x", x))


def _softplus_value(x: Array) -> Array:
    return negative_log_sigmoid(-x)


_softplus = elementwise(_softplus_value, _sigmoid_value)


@public
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, with the backward rule `g·sigmoid(x)`.

    See also:
        `log_sigmoid`, `mish`

    Examples:
        >>> print(*jax.value_and_grad(jaxops.softplus)(200.0))
        200.0 1.0
    """
    return _softplus(check.real("softplus", "x", x))


def _tanh_derivative(x: Array) -> Array:
    return 4 * sigmoid_derivative(2 * x)


_tanh = elementwise(jnp.tanh, _tanh_derivative)


@public
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent `y`, with the backward rule `g·(1 - y²)`.

    The derivative is computed from `x`, so it stays accurate where `y` has rounded to ±1.

    See also:
        `softsign`, `log_cosh`

    Examples:
        >>> print(f"{jax.grad(jaxops.tanh)(10.0):.4g}")
        8.245e-09
    """
    return _tanh(check.real("tanh", "x", x))


def _mish_parts(x: Array) -> tuple[Array, Array, Array, Array]:
    """`e = exp(-|x|)` and `e·x`, and the numerator and denominator of `tanh(softplus(x))`."""
    e, ex = exp_neg_abs_times(x, x)
    up = jnp.where(x >= 0, 1 + 2 * e, e * (2 + e))
    return e, ex, up, up + jnp.where(x >= 0, 2 * e * e, 2)


def _mish_value(x: Array) -> Array:
    e, ex, up, total = _mish_parts(x)
    return jnp.where(x >= 0, x * up, ex * (2 + e)) / total


def _mish_derivative(x: Array) -> Array:
    e, ex, up, total = _mish_parts(x)
    bend = 4 * ex * (1 + e) * jnp.where(x >= 0, e, 1)
    return (up * total + bend) / (total * total)


_mish = elementwise(_mish_value, _mish_derivative)


@public
def mish(x: ArrayLike) -> Array:
    """`x·t` with `t = tanh(softplus(x))`, and the backward rule `g·(t + x·sigmoid(x)·(1 - t²))`.

    At -inf and inf the values are 0 and inf, and the derivatives 0 and 1.

    See also:
        `silu`, `softplus`

    Examples:
        >>> print(jax.vmap(jax.grad(jaxops.mish))(jnp.array([-jnp.inf, 0, jnp.inf])))
        [0.  0.6 1. ]
    """
    return _mish(check.real("mish", "x", x))


def _softsign_value(x: Array) -> Array:
    x = jnp.clip(x, -1e30, 1e30)  # saturated long before; inf / inf would be NaN
    return x / (1 + jnp.abs(x))


def _softsign_derivative(x: Array) -> Array:
    return jnp.square(1 / (1 + jnp.abs(x)))


_softsign = elementwise(_softsign_value, _softsign_derivative)


@public
def softsign(x: ArrayLike) -> Array:
    """`y = x / (1 + |x|)`, with the backward rule `g·(1 - |y|)²`.

    The derivative is computed as `1 / (1 + |x|)²`, which does not cancel for large `x`.

    See also:
        `tanh`

    Examples:
        >>> print(jaxops.softsign([-jnp.inf, 1, 3]))
        [-1.    0.5   0.75]
    """
    return _softsign(check.real("softsign", "x", x))


def _elu_value(x: Array, alpha: Array | float, scale: Array | float) -> Array:
    return jnp.where(
        x > 0, scale * x, scale * alpha * platform.expm1_nonpositive(jnp.where(x > 0, 0, x))
    )


def _elu_backward(
    g: Array, x: Array, alpha: Array | float, scale: Array | float
) -> tuple[Array, Array, Array]:
    left = jnp.where(x > 0, 0, x)
    return (
        chain(g, jnp.where(x > 0, scale, scale * alpha * platform.exp_nonpositive(left))),
        chain(g, scale * platform.expm1_nonpositive(left)),
        chain(g, _elu_value(x, alpha, 1.0)),
    )


_elu = entry_by_entry(_elu_value, _elu_backward)
_default_elu = _with_constants(_elu_value, _elu_backward, 1.0, 1.0)


@public
def elu(x: ArrayLike, alpha: ArrayLike = 1.0, scale: ArrayLike = 1.0) -> Array:
    """The exponential linear unit: `scale·x` if `x > 0`, else `scale·alpha·(exp(x) - 1)`.

    The derivative is `scale` if `x > 0`, else `scale·alpha·exp(x)`; 0 takes the second branch.

    Args:
        x: The input.
        alpha: The depth of the negative side. It broadcasts to `x` and may be learned.
        scale: A factor on the result. It broadcasts to `x` and may be learned.

    See also:
        `selu`

    Examples:
        >>> print(jax.grad(jaxops.elu)(0.0, alpha=0.5))
        0.5
    """
    x = check.real("elu", "x", x)
    if check.is_plain(alpha, 1) and check.is_plain(scale, 1):
        return _default_elu(x)
    alpha = check.fitting("elu", "alpha", alpha, check.shape_of(x))
    scale = check.fitting("elu", "scale", scale, check.shape_of(x))
    return _elu(x, alpha, scale)


_selu = _with_constants(_elu_value, _elu_backward, 1.6732632423543772, 1.0507009873554805)


@public
def selu(x: ArrayLike) -> Array:
    """The self-normalising `elu`, with `alpha = 1.67326…` and `scale = 1.05070…`.

    See also:
        `elu`

    Examples:
        >>> print(jaxops.selu([-jnp.inf, 1]))
        [-1.7581  1.0507]
    """
    return _selu(check.real("selu", "x", x))


def _silu_value(x: Array, beta: Array | None, *, source: bool = False) -> Array:
    z = x if beta is None else safe_mul(beta, x)
    e, ex = exp_neg_abs_times(z, x)
    return jnp.where(z >= 0, x, ex) / (1 + e)


def _silu_derivatives(x: Array, beta: Array | None, source: bool = False) -> tuple[Array, Array]:
    z = x if beta is None else safe_mul(beta, x)
    e, ez = exp_neg_abs_times(z, x if source else z)
    square = 1 + e * (2 + e)
    derivative = (jnp.where(z >= 0, 1, e) * (1 + e) + ez) / square
    return derivative, safe_mul(safe_mul(e / square, x), x)


def _silu_backward(g: Array, x: Array, beta: Array | None, *, source: bool = False) -> list[Array]:
    return [chain(g, derivative) for derivative in _silu_derivatives(x, beta, source)]


_silu = entry_by_entry(_silu_value, _silu_backward)
_default_silu = _with_constants(_silu_value, _silu_backward, None)


@public
def silu(x: ArrayLike, beta: ArrayLike = 1.0, *, rule: Rule = "corrected") -> Array:
    """`x·s` with `s = sigmoid(beta·x)`, also called swish.

    The backward rule is `g·(s + beta·x·s·(1 - s))`. At -inf and inf the values are 0 and
    inf, and the derivatives 0 and 1.

    Args:
        x: The input.
        beta: The sharpness. It broadcasts to `x` and may be learned.
        rule: `"source"` gives DyNet's gradient for `x`, which omits `beta` from the second
            term and so is right only for `beta = 1`.

    See also:
        `swiglu`, `gelu`, `mish`

    Examples:
        >>> print(jax.vmap(jax.grad(jaxops.silu))(jnp.array([-jnp.inf, 0, jnp.inf])))
        [0.  0.5 1. ]
    """
    x, source = check.real("silu", "x", x), check.follows_source("silu", rule)
    if check.is_plain(beta, 1):
        return _default_silu(x)
    return _silu(x, check.fitting("silu", "beta", beta, check.shape_of(x)), source=source)


def _swiglu_value(gate: Array, up: Array, beta: Array | None) -> Array:
    return _silu_value(gate, beta) * up


def _swiglu_backward(
    g: Array, gate: Array, up: Array, beta: Array | None
) -> tuple[Array, Array, Array]:
    gate_derivative, beta_derivative = _silu_derivatives(gate, beta)
    return (
        chain(g, gate_derivative * up),
        chain(g, _silu_value(gate, beta)),
        chain(g, beta_derivative * up),
    )


_swiglu = entry_by_entry(_swiglu_value, _swiglu_backward, data=2)
_default_swiglu = _with_constants(_swiglu_value, _swiglu_backward, None, data=2)


@public
def swiglu(gate: ArrayLike, up: ArrayLike, beta: ArrayLike = 1.0) -> Array:
    """The gated unit `silu(gate, beta)·up`. Its backward keeps only the inputs.

    Args:
        gate: The input of the activation.
        up: The values that it gates; the two broadcast against each other.
        beta: The sharpness. It broadcasts to the result and may be learned.

    See also:
        `silu`, `geglu`

    Examples:
        >>> print(jaxops.swiglu([-jnp.inf, 0, 20], [5, 5, 5]))
        [  0.   0. 100.]
    """
    gate, up, shape = check.pair("swiglu", gate, up, ("gate", "up"))
    if check.is_plain(beta, 1):
        return _default_swiglu(gate, up)
    return _swiglu(gate, up, check.fitting("swiglu", "beta", beta, shape))
