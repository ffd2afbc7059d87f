"""Norms and distances, and the rescaling that all lengths share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, inf, nan, run

SCALES = [1e-37, 1e-30, 1e-20, 1e-10, 1, 1e19, 1e20, 5e37]


@pytest.mark.full
@pytest.mark.parametrize(
    "op", [jaxops.l2_norm, jaxops.l1_norm, jaxops.global_norm, jaxops.normalize, jaxops.std]
)
def test_the_zero_vector_has_gradient_zero(op):
    y, grad = run(op, [0, 0, 0])
    equal((y, grad), (np.zeros(y.shape), [0, 0, 0]))
    assert np.isfinite(jax.jit(jax.hessian(op))(jnp.zeros(3))).all()


@pytest.mark.parametrize("op", [jaxops.l2_distance, jaxops.l1_distance, jaxops.squared_distance])
def test_equal_points_have_gradient_zero(op):
    equal(run(op, [1, 2], [1, 2]), (0, [0, 0], [0, 0]))


def test_the_source_rule_is_nan_at_zero():
    equal(jax.grad(jaxops.l2_norm)(jnp.zeros(2), rule="source"), [nan, nan])


def test_the_squared_norm_curves_at_the_origin():
    equal(jax.hessian(jaxops.squared_norm)(jnp.zeros(2)), 2 * np.eye(2))


def test_float16_squares_do_not_overflow():
    x = jnp.float16([300, 400])
    close(run(jaxops.l2_norm, x, g=1), (500, [0.6, 0.8]), 5e-4)
    close(jaxops.cosine_similarity(x, jnp.float16([3, 4])), 1)
    close(jaxops.l2_distance(jnp.float16([30000, 0]), jnp.float16([0, -40000])), 50000, 5e-4)


def test_each_row_has_its_own_scale():
    scales = np.array(SCALES)[:, None]
    x, unit = np.float32(scales * [3, 4]), np.tile([0.6, 0.8], (len(scales), 1))
    close(run(lambda x: jaxops.l2_norm(x, -1), x, g=1), (5 * scales[:, 0], unit), 1e-6, 0)
    close(run(lambda x: jaxops.l2_distance(x, 0, -1), x, g=1), (5 * scales[:, 0], unit), 1e-6, 0)
    close(jaxops.normalize(x), unit, 1e-6, 0)
    close(jaxops.cosine_similarity(x, x[::-1, ::-1]), [0.96] * len(scales), 1e-6, 0)
    close(jax.vmap(jaxops.global_norm)(x), 5 * scales[:, 0], 1e-6, 0)
    close(jaxops.std(x[1:5], -1), scales[1:5, 0] / 2, 1e-6, 0)


def test_float64_squares_do_not_overflow(x64):
    close(run(jaxops.l2_norm, [3e300, 4e300], g=1), (5e300, [0.6, 0.8]), 1e-15, 0)
    close(run(jaxops.l2_norm, [3e-300, 4e-300], g=1), (5e-300, [0.6, 0.8]), 1e-15, 0)


def test_the_gradient_is_right_even_where_the_norm_overflows():
    close(run(jaxops.l2_norm, [3e38, 3e38], g=1), (inf, [0.5**0.5] * 2))


def test_a_distance_keeps_its_operands_and_not_their_difference():
    a, b = jnp.ones((64, 1, 32)), jnp.ones((1, 64, 32))
    _, vjp = jax.vjp(lambda a, b: jaxops.l2_distance(a, b, -1), a, b)
    assert max(x.size for x in jax.tree.leaves(vjp)) <= 64 * 64


@pytest.mark.parametrize("op", [jaxops.l2_norm, jaxops.normalize, jaxops.std])
def test_a_mask_that_the_compiler_knows_to_be_empty(op):
    y, grad = run(lambda x: op(x, where=np.zeros(2, bool)), [1, 2])
    equal((y, grad), (np.zeros(y.shape), [0, 0]))
