import math

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.special import log_ndtr

import jaxops
from tests.helpers import close, equal, exactly, inf, nan, run


@pytest.mark.parametrize("op", [jaxops.log, lambda x: jaxops.power(x, 0.5)])
def test_a_where_after_the_op_is_safe(op):
    equal(run(lambda x: jnp.where(x > 0, op(x), 0), [-1, 0, 4], g=1)[1], [0, 0, 0.25])
    equal(run(op, [-1, 0], g=1)[1], [nan, inf])


def test_xlogy_where_the_factor_is_zero():
    found = run(jaxops.xlogy, [0, 0, 0, 0], [0, 4, inf, nan], g=1)
    close(found, ([0, 0, 0, nan], [-inf, 1.3862944, inf, nan], [0, 0, 0, nan]))
    close(jax.grad(jax.grad(jaxops.xlogy, 1))(0.0, 4.0), 0.25)


def test_power_at_its_edges():
    x, y = [0, 0, 0, 0, -2, 1e-30, inf, inf], [0, 1, 2, -1, 3, 2, 0.25, -1]
    value = [1, 0, 0, inf, -8, 0, inf, 0]
    derivatives = [0, 1, 0, -inf, 12, 2e-30, 0, 0], [0, 0, 0, 0, nan, 0, inf, 0]
    close(run(jaxops.power, x, y, g=1), (value, *derivatives), 1e-6, 0)


def test_a_negative_base_with_a_plain_exponent_raises_no_alarm():
    with jax.debug_nans(True):
        equal(jax.value_and_grad(jaxops.power)(-2.0, 2), (4, -4))


def test_log_cosh_near_zero_and_far_from_it():
    close(run(jaxops.log_cosh, [-3e-5, 3e38], g=1), ([4.5e-10, 3e38], [-3e-5, 1]), 1e-6, 0)


def _derivative(fun, *argnums):
    for argnum in argnums:
        fun = jax.grad(fun, argnum)
    return jax.jit(fun)


@pytest.mark.full
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_limits_of_a_power_hold_at_every_order(order):
    by_x = _derivative(jaxops.power, *[0] * order)
    for x, y in ((0.5, inf), (2.0, -inf), (inf, -1.0)):
        equal(by_x(x, y), 0)
        equal(_derivative(jaxops.power, *[1] * order)(x, y), 0)
    for y in range(5):  # x**y is a polynomial
        equal(by_x(0.0, float(y)), math.factorial(y) * (y == order))
    equal(jax.hessian(jaxops.power)(0.0, 1.0), 0)
    equal(_derivative(jaxops.power, 1, *[0] * order)(0.0, 5.0), 0)


def test_a_gradient_that_no_one_asked_for_does_not_alarm_debug_nans():
    with jax.debug_nans(True):
        found = jax.grad(lambda x: jaxops.power(x, jnp.array([2.0, 3.0])).sum())(-1.0)
        equal((found, jax.grad(lambda x: jaxops.xlogy(0, x))(-1.0)), (1, 0))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (0, -1e-30),
        (-1e-12, -2e-12),
        (1, 1 - 1e-7),
        (-1e4, -1e4 - 1),
        (0, -60),
        (3e-6, -60),
        (90, 89),
    ],
)
def test_log_diff_exp_of_close_and_distant_arguments(a, b):
    expected = exactly(lambda a, b: mp.log(mp.exp(a[0]) - mp.exp(b[0])), [a], [b])
    y, *derivatives = run(jaxops.log_diff_exp, [a], [b], g=1)
    close((y[0], *derivatives), expected, 5e-7, 0)


def test_log_diff_exp_at_the_ends():
    y, da, db = run(jaxops.log_diff_exp, [2, -inf, inf, 1, 0, inf], [-inf, -inf, 1, 1, 1, inf], g=1)
    equal(y, [2, -inf, inf, -inf, nan, nan])
    equal((da, db), ([1, 0, 1, inf, nan, nan], [0, 0, 0, -inf, nan, nan]))
    for b in (-inf, -200.0):
        equal(jnp.array(jax.hessian(jaxops.log_diff_exp, (0, 1))(2.0, b)), np.zeros((2, 2)))


def test_the_normal_probability_of_a_far_interval():
    def log_probability(mean):
        return jaxops.log_diff_exp(log_ndtr(8 - mean), log_ndtr(7 - mean))

    close(jax.value_and_grad(log_probability)(0.0), (-27.385, 7.137), 0, 1e-3)
