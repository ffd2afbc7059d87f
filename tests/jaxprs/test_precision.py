"""Which rounding error is left when a jaxpr runs in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._src.jaxprs import precision

pytestmark = pytest.mark.oldest


def _next_float(x):
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) + 1, jnp.float32)


def _halved_mantissa(x):
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return lax.bitcast_convert_type((bits << 23) | (bits >> 1), jnp.float32)


CASES = {
    "our exponential": (jaxops.softplus, np.float64),
    "its derivative": (jax.grad(jaxops.log_sigmoid), np.float64),
    "our rescaled norm": (lambda x: jaxops.l2_norm(x[None]), np.float64),
    "all bits": (_next_float, np.float32),
    "a shift beside another use": (_halved_mantissa, np.float32),
}


@pytest.mark.parametrize(("fun", "dtype"), CASES.values(), ids=CASES)
def test_a_float_keeps_its_dtype_if_more_than_an_exponent_goes_through_bits(fun, dtype):
    (eqn,) = jax.make_jaxpr(jax.jit(lambda x: fun(x)))(jnp.float32(1)).eqns
    assert precision.epsilon(eqn) == np.finfo(dtype).eps
