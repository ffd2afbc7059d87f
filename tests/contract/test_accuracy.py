"""Elementwise ops on every half-precision number and a dense float32 sweep."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from benchmarks.accuracy import CURVES, DTYPES, SELU_ALPHA, SELU_SCALE, errors, inputs
from jaxops._src.checking.ulp import ulp_error, value_and_derivative
from tests.helpers import close, equal, inf, nan

for_each_curve = pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.name)


@pytest.mark.full
@for_each_curve
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_value_and_derivative_are_within_the_promised_ulp(curve, dtype):
    x, *both = errors(curve, curve.op, dtype)
    for error, result in zip(both, value_and_derivative(curve.op, np.ones(1, dtype)), strict=True):
        allowed = 8 if result.dtype == np.float32 else 1
        worst = np.argmax(np.where(np.isnan(error), inf, error))
        assert error[worst] <= allowed, f"{error[worst]} ulp at {x[worst]}"


@pytest.mark.full
@pytest.mark.usefixtures("plain_forms")
class TestPlainForms:
    test_ulp = staticmethod(test_value_and_derivative_are_within_the_promised_ulp)


def _definition(name):
    """The textbook formula, which mpmath evaluates with digits to spare."""
    op, *details = name.split(", ")
    t = mp.mpf(float(np.float32(name.split()[-1]))) if name[-1].isdigit() else None

    def s(x):
        return 1 / (1 + mp.exp(-x))

    def gelu(x):
        return x * (mp.ncdf(x) if details == ["exact"] else s(mp.sqrt(8 / mp.pi) * cubic(x)))

    def cubic(x):
        return x + mp.mpf("0.044715") * x**3

    def log_loss(p):
        return -t * mp.log(p) - (1 - t) * mp.log(1 - p)

    return {
        "sqrt": mp.sqrt,
        "safe_sqrt": lambda x: mp.sqrt(max(x, 0)),
        "sigmoid": s,
        "log_sigmoid": lambda x: mp.log(s(x)),
        "softsign": lambda x: x / (1 + abs(x)),
        "elu": lambda x: x if x > 0 else mp.exp(x) - 1,
        "selu": lambda x: SELU_SCALE * (x if x > 0 else SELU_ALPHA * (mp.exp(x) - 1)),
        "silu": lambda x: x * s(x),
        "swiglu": lambda x: x * s(x) * t,
        "gelu": gelu,
        "geglu": lambda x: gelu(x) * t,
        "tanh": mp.tanh,
        "softplus": lambda x: mp.log(1 + mp.exp(x)),
        "mish": lambda x: x * mp.tanh(mp.log(1 + mp.exp(x))),
        "log": mp.log,
        "xlogy": lambda y: t * mp.log(y),
        "log_cosh": lambda x: mp.log(mp.cosh(x)),
        "log_diff_exp": lambda b: mp.log(1 - mp.exp(b)),
        "sinc": mp.sincpi,
        "power": lambda x: x**t,
        "binary_log_loss": log_loss,
        "sigmoid_binary_cross_entropy": lambda x: log_loss(s(x)),
        "sigmoid_loss": lambda x: -t * mp.log(s(x)) if "cross" in name else (t - s(x)) ** 2 / 2,
    }[op]


@pytest.mark.full
@for_each_curve
def test_float64_and_the_references_agree_with_mpmath(curve, x64):
    low = 0 if curve.name == "sqrt" else curve.domain[0]
    x = np.array([-90, -37, -3, -0.4, -1e-9, 1e-9, 0.4, 1 - 1e-9, 3, 37, 90])
    x = x[(x > low) & (x < curve.domain[1])]
    with mp.workdps(120):
        fun = _definition(curve.name)
        expected = tuple([float(mp.diff(fun, mp.mpf(v), n)) for v in x] for n in (0, 1))
    with np.errstate(all="ignore"):
        close(curve.exact(x), expected, 1e-12, 0)
    close(value_and_derivative(curve.op, x), expected, 1e-13, 0)


def test_half_precision_is_swept_whole(half):
    assert len(set(inputs(half).view(np.uint16))) == 65_536


def test_the_error_is_counted_in_steps_of_the_dtype():
    exact = np.array([1.0, -1000.0, 3e-5])
    found = np.float32(exact) + 3 * np.spacing(np.float32(exact))
    close(ulp_error(found, exact), [3, 3, 3], 0, 0.5)
    found = np.array([inf, inf, nan, nan, 0], jnp.float16)
    equal(ulp_error(found, np.array([1e6, 1, nan, 1, 2.0**-22])), [0, inf, 0, nan, 4])
