import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, inf, nan, run


def test_a_perfect_prediction_costs_nothing(half):
    p = jnp.array([0, 1], half)
    equal(run(jaxops.binary_log_loss, p, p, g=1)[:2], ([0, 0], [0, 0]))


def test_the_log_loss_clamps_as_the_source_does():
    found = run(jaxops.binary_log_loss, [0, 1], [1, 0], g=1)
    close(found[:2], ([87.33655] * 2, [-8.507059e37, 8388608]), 1e-6, 0)


def test_the_clamps_follow_the_dtype(x64):
    close(jaxops.binary_log_loss(0.0, 0.3), 708.39642)
    p = jnp.float16([0, 1e-7, 1])
    equal(run(jaxops.binary_log_loss, p, jnp.float16([1, 1, 0]), g=1)[1], [-16384, -16384, 1024])


def test_the_curvature_survives_at_a_soft_optimum():
    equal(jax.grad(jaxops.binary_log_loss)(0.3, 0.3), 0)
    close(jax.hessian(jaxops.binary_log_loss)(0.3, 0.3), 1 / (0.3 * 0.7))


def test_the_targets_gradient_is_corrected():
    close(jax.grad(jaxops.binary_log_loss, 1)(0.8, 0.3), -1.3862944)
    close(jax.grad(jaxops.binary_log_loss, 1)(0.8, 0.3, rule="source"), -2.3809524)


def test_a_probability_outside_the_unit_interval_is_not_hidden():
    equal(jaxops.binary_log_loss([-0.5, 1.5, nan], 0.5), [nan] * 3)


def test_infinite_logits():
    found = run(jaxops.sigmoid_binary_cross_entropy, [inf, -inf, inf, -inf], [1, 0, 0, 1], g=1)
    equal(found[:2], ([0, 0, inf, inf], [0, 0, 1, -1]))


def test_the_one_sided_cross_entropy_is_finite_where_the_source_is_nan():
    found = run(
        lambda x: jaxops.sigmoid_loss(x, [1, 0, 0], loss="cross_entropy"), [-100, -100, -inf], g=1
    )
    equal(found, ([100, 0, 0], [-1, 0, 0]))


def test_sigmoid_loss_does_not_broadcast_its_targets():
    with pytest.raises(ValueError, match="`targets` must have the shape of `logits`"):
        jaxops.sigmoid_loss(np.ones((2, 3)), np.ones(3), loss="squared_error")
