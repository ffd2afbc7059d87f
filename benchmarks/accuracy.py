"""The error of each elementwise op, and of stock JAX, against formulas in float64.

`python -m benchmarks.accuracy` writes the manual's accuracy page.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxops
from jaxops._src.checking.ulp import (
    Floats,
    as_float64,
    representable,
    ulp_error,
    value_and_derivative,
)

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@dataclass(frozen=True)
class Curve:
    """An op as a function of one argument."""

    name: str
    op: Callable[[Any], Any]
    stock: Callable[[Any], Any]
    #: The value and the derivative in NumPy, in a form that does not cancel.
    exact: Callable[[Floats], tuple[Floats, Floats]]
    domain: tuple[float, float] = (-np.inf, np.inf)
    #: Where the derivative is 0, how far "next to" reaches, and the size of its terms there.
    crossing: tuple[float, float, float] | None = None
    #: Whether the derivative is clipped to ±1/tiny, as the log loss's is.
    clipped: bool = False
    #: Whether the derivative keeps crossing zero beyond ±1, between terms of the size of `1 / x`.
    oscillates: bool = False


def _s(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def _times(a: Floats | float, b: Floats) -> Floats:
    return np.where(a == 0, 0, a * b)


def _softsign(x: Floats) -> tuple[Floats, Floats]:
    return np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))), 1 / (1 + abs(x)) ** 2


def _elu(x: Floats, alpha: float = 1.0, scale: float = 1.0) -> tuple[Floats, Floats]:
    left = (alpha * np.expm1(x), alpha * np.exp(x))
    return scale * np.where(x > 0, x, left[0]), scale * np.where(x > 0, 1, left[1])


def _silu(x: Floats) -> tuple[Floats, Floats]:
    return _times(_s(x), x), _s(x) + _times(_s(x) * _s(-x), x)


def _gelu(x: Floats) -> tuple[Floats, Floats]:
    c, t = np.sqrt(8 / np.pi), np.clip(x, -50, 50)
    z = c * (t + 0.044715 * t**3)
    return _times(_s(z), x), _s(z) + _s(z) * _s(-z) * c * (t + 3 * 0.044715 * t**3)


def _exact_gelu(x: Floats) -> tuple[Floats, Floats]:
    gate = np.vectorize(math.erfc)(-x / np.sqrt(2)) / 2
    return _times(gate, x), gate + _times(np.exp(-x * x / 2), x) / np.sqrt(2 * np.pi)


def _mish(x: Floats) -> tuple[Floats, Floats]:
    soft = np.logaddexp(0, x)
    return _times(np.tanh(soft), x), np.tanh(soft) + _times(_s(x) / np.cosh(soft) ** 2, x)


def _log_cosh(x: Floats) -> tuple[Floats, Floats]:
    return np.where(abs(x) < 50, np.log1p(2 * np.sinh(x / 2) ** 2), abs(x) - np.log(2)), np.tanh(x)


def _sinc(x: Floats) -> tuple[Floats, Floats]:
    x = np.clip(x, -1e300, 1e300)
    sign, angle = 1 - 2 * (np.round(x) % 2), np.pi * (x - np.round(x))
    value = np.where(x == 0, 1, sign * np.sin(angle) / (np.pi * x))
    series = np.pi * angle * (angle**2 / 30 - 1 / 3)
    return value, np.where(abs(x) < 1e-3, series, (sign * np.cos(angle) - value) / x)


def _log_diff_exp(b: Floats) -> tuple[Floats, Floats]:
    return np.where(b < -1, np.log1p(-np.exp(b)), np.log(-np.expm1(b))), -1 / np.expm1(-b)


def _power(y: float) -> Curve:
    def exact(x: Floats) -> tuple[Floats, Floats]:
        return x**y, y * x ** (y - 1)

    name = f"power, exponent {y:g}"
    return Curve(name, lambda x: jaxops.power(x, y), lambda x: x**y, exact, domain=(1e-300, np.inf))


def _safe_sqrt(x: Floats) -> tuple[Floats, Floats]:
    return np.where(x <= 0, 0, np.sqrt(x)), np.where(x <= 0, 0, 0.5 / np.sqrt(x))


def _log_loss(t: float) -> Curve:
    return Curve(
        f"binary_log_loss, target {t:g}",
        lambda p: jaxops.binary_log_loss(p, t),
        lambda p: -t * jnp.log(p) - (1 - t) * jnp.log1p(-p),
        lambda p: (-t * np.log(p) - (1 - t) * np.log1p(-p), (p - t) / (p * (1 - p))),
        domain=(1e-300, 1 - 1e-12),
        clipped=True,
    )


def _binary_entropy(t: float) -> Curve:
    def exact(x: Floats) -> tuple[Floats, Floats]:
        value = _times(t, np.logaddexp(0, -x)) + _times(1 - t, np.logaddexp(0, x))
        return value, (1 - t) * _s(x) - t * _s(-x)

    return Curve(
        f"sigmoid_binary_cross_entropy, target {t:g}",
        lambda x: jaxops.sigmoid_binary_cross_entropy(x, t),
        lambda x: optax.sigmoid_binary_cross_entropy(x, jnp.full_like(x, t)),
        exact,
        crossing=(np.log(t / (1 - t)), 1.0, t) if 0 < t < 1 else None,
    )


def _sigmoid_loss(loss: str, t: float) -> Curve:
    def squared(x: Floats) -> tuple[Floats, Floats]:
        miss = t * _s(-x) - (1 - t) * _s(x)
        return miss**2 / 2, -miss * _s(x) * _s(-x)

    def one_sided(x: Floats) -> tuple[Floats, Floats]:
        return t * np.logaddexp(0, -x), -t * _s(-x)

    entropy = loss == "cross_entropy"
    return Curve(
        f"sigmoid_loss, {loss}, target {t:g}",
        lambda x: jaxops.sigmoid_loss(x, jnp.full_like(x, t), loss=loss),  # type: ignore[arg-type]
        lambda x: -t * jax.nn.log_sigmoid(x) if entropy else (t - jax.nn.sigmoid(x)) ** 2 / 2,
        one_sided if entropy else squared,
    )


_SILU_CROSSING = (-1.2785, 0.75, 0.25)
_GELU_CROSSING = (-0.752, 0.6, 0.25)
CURVES = [
    Curve("sqrt", jaxops.sqrt, jnp.sqrt, lambda x: (np.sqrt(x), 0.5 / abs(np.sqrt(x)))),
    Curve("safe_sqrt", jaxops.safe_sqrt, lambda x: jnp.sqrt(jnp.maximum(x, 0)), _safe_sqrt),
    Curve("sigmoid", jaxops.sigmoid, jax.nn.sigmoid, lambda x: (_s(x), _s(x) * _s(-x))),
    Curve(
        "log_sigmoid",
        jaxops.log_sigmoid,
        jax.nn.log_sigmoid,
        lambda x: (-np.logaddexp(0, -x), _s(-x)),
    ),
    Curve("softsign", jaxops.softsign, jax.nn.soft_sign, _softsign),
    Curve("elu", jaxops.elu, jax.nn.elu, _elu),
    Curve("selu", jaxops.selu, jax.nn.selu, partial(_elu, alpha=SELU_ALPHA, scale=SELU_SCALE)),
    Curve("silu", jaxops.silu, jax.nn.silu, _silu, crossing=_SILU_CROSSING),
    Curve(
        "swiglu, up 0.75",
        lambda x: jaxops.swiglu(x, 0.75),
        lambda x: jax.nn.silu(x) * 0.75,
        lambda x: (0.75 * _silu(x)[0], 0.75 * _silu(x)[1]),
        crossing=_SILU_CROSSING,
    ),
    Curve("gelu", jaxops.gelu, jax.nn.gelu, _gelu, crossing=_GELU_CROSSING),
    Curve(
        "gelu, exact",
        partial(jaxops.gelu, approximate=False),
        partial(jax.nn.gelu, approximate=False),
        _exact_gelu,
        crossing=_GELU_CROSSING,
    ),
    Curve(
        "geglu, up 0.75",
        lambda x: jaxops.geglu(x, 0.75),
        lambda x: jax.nn.gelu(x) * 0.75,
        lambda x: (0.75 * _gelu(x)[0], 0.75 * _gelu(x)[1]),
        crossing=_GELU_CROSSING,
    ),
    Curve("tanh", jaxops.tanh, jnp.tanh, lambda x: (np.tanh(x), np.cosh(x) ** -2)),
    Curve("softplus", jaxops.softplus, jax.nn.softplus, lambda x: (np.logaddexp(0, x), _s(x))),
    Curve("mish", jaxops.mish, jax.nn.mish, _mish, crossing=(-1.1924, 0.75, 0.25)),
    Curve("log", jaxops.log, jnp.log, lambda x: (np.log(x), 1 / abs(x)), domain=(0, np.inf)),
    Curve(
        "xlogy, factor 0.75",
        partial(jaxops.xlogy, 0.75),
        partial(jax.scipy.special.xlogy, 0.75),
        lambda y: (0.75 * np.log(y), 0.75 / abs(y)),
        domain=(0, np.inf),
    ),
    Curve("log_cosh", jaxops.log_cosh, optax.log_cosh, _log_cosh),
    Curve(
        "log_diff_exp, a 0",
        partial(jaxops.log_diff_exp, 0),
        lambda b: jnp.log(-jnp.expm1(b)),
        _log_diff_exp,
        domain=(-np.inf, -1e-300),
    ),
    Curve("sinc", jaxops.sinc, jnp.sinc, _sinc, oscillates=True),
    *map(_power, (float(np.float32(0.1)), 2.5)),
    *map(_log_loss, (0, 0.25, 1)),
    *map(_binary_entropy, (0, 0.25, 1)),
    _sigmoid_loss("squared_error", 0),
    _sigmoid_loss("squared_error", 1),
    _sigmoid_loss("cross_entropy", 1),
    _sigmoid_loss("one_hot_error", 1),
]


def inputs(dtype: Any) -> Floats:
    """Every half-precision number; for float32 a sweep of the bits and one of [-110, 110]."""
    x = representable(dtype, 2**19)
    if np.dtype(dtype) == np.float32:
        dense = np.sinh(np.linspace(-5.4, 5.4, 2**19))
        x = np.concatenate([x, dense.astype(dtype), np.array([np.inf, -np.inf], dtype)])
    return x


def errors(curve: Curve, fun: Callable[[Any], Any], dtype: Any) -> tuple[Floats, Floats, Floats]:
    """The inputs in the curve's domain, and the errors in ulp of `fun`'s value and derivative."""
    x = inputs(dtype)
    wide = as_float64(x)
    # XLA may read a subnormal float32 or bfloat16 as zero, so those have no one right answer.
    subnormal = (wide != 0) & (abs(wide) < np.finfo(np.float32).tiny)
    inside = ~subnormal & ~(wide < curve.domain[0]) & ~(wide > curve.domain[1])
    x, wide = x[inside], wide[inside]
    with np.errstate(all="ignore"):
        value, derivative = curve.exact(wide)
    if curve.clipped and fun is curve.op:
        steepest = 1 / float(jnp.finfo(dtype).tiny)
        derivative = np.clip(derivative, -steepest, steepest)
    center, reach, size = curve.crossing or (0.0, 0.0, 0.0)
    floor = np.where((wide > center - reach) & (wide < center + reach), size, 0.0)
    if curve.oscillates:
        floor = (abs(wide) > 1) / np.fmax(abs(wide), 1)
    found = value_and_derivative(fun, x)
    return wide, ulp_error(found[0], value), ulp_error(found[1], derivative, floor)


def _summary(curve: Curve, fun: Callable[[Any], Any], dtype: Any) -> str:
    """One cell of the table."""
    x, *both = errors(curve, fun, dtype)
    # The derivative at -0.0 may take either sign.
    counted = ~np.isnan(x) & ~((x == 0) & np.signbit(x))
    both = [error[counted] for error in both]
    worst = [np.nanmax(error) for error in both]
    nans = sum(int(np.isnan(error).sum()) for error in both)
    cell = "/".join(f"{w:.1f}" if w < 1000 else f"{w:.0e}".replace("+0", "") for w in worst)
    return f"{cell} ({nans} NaN)" if nans else cell


_PAGE = """\
# Accuracy

<!-- Written by `python -m benchmarks.accuracy`. Edit that file, not this one. -->

Each cell gives an elementwise op's worst error as value/gradient, in units in the last place (ulp).
Half an ulp is a correctly rounded result. Brackets count the results that are NaN where the true
result is not, and `inf` marks one that is wrongly infinite or wrongly finite. "Stock" is `jax.nn`,
optax, or the formula written in `jax.numpy`.

{table}

Stock JAX can have the sigmoid's tail too. The gradient of
`lax.logistic(x, accuracy=lax.AccuracyMode.HIGHEST)` is within 4 ulp in float32 and bfloat16, but
`jax.nn.sigmoid` does not ask for it.

## Method

`python -m benchmarks.accuracy` measured these figures with JAX {version} on {platform}.

- The inputs are all 65,536 numbers of float16 and of bfloat16, and a million of float32, the
  infinities included. The log loss takes those strictly between 0 and 1. Subnormal float32 and
  bfloat16 inputs are left out.
- The reference is each formula in float64, which the tests check against mpmath.
- An error is counted in the dtype of the result. The losses return float32 for any input, so
  their values are held to a finer step than stock JAX's.
- [The contract](contract.md#accurate) gives the promised bounds, and says where an error counts as
  absolute.
"""


def page() -> str:
    """The manual's page, in Markdown."""
    names = [np.dtype(dtype).name for dtype in DTYPES]
    lines = [
        f"| op | {' | '.join(f'{name} | stock {name}' for name in names)} |",
        "|---|" + "--:|--:|" * len(DTYPES),
    ]
    for curve in tqdm(CURVES, "accuracy", disable=None):
        name, comma, rest = curve.name.partition(",")
        cells = [_summary(curve, fun, dtype) for dtype in DTYPES for fun in (curve.op, curve.stock)]
        lines.append(f"| `{name}`{comma}{rest} | {' | '.join(cells)} |")
    platform = jax.default_backend().upper()
    return _PAGE.format(table="\n".join(lines), version=jax.__version__, platform=platform)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes the manual's accuracy page.")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/accuracy.md")
    parser.parse_args().out.write_text(page(), encoding="utf-8")
