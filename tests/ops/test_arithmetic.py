import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, inf, nan, run


def test_guarding_sqrt_with_where_is_safe():
    _, grad = run(lambda x: jnp.where(x > 0, jaxops.sqrt(x), 0), [-1, 0, 4], g=1)
    equal(grad, [0, 0, 0.25])


def test_sqrt_keeps_the_sources_edges():
    equal(run(jaxops.sqrt, [-1, -0.0, 0, inf], g=1), ([nan, 0, 0, inf], [nan, inf, inf, 0]))


def test_safe_sqrt_is_flat_up_to_zero():
    equal(run(jaxops.safe_sqrt, [-inf, -1, 0, nan], g=inf), ([0, 0, 0, nan], [0, 0, 0, nan]))
    equal(jax.vmap(jax.hessian(jaxops.safe_sqrt))(jnp.array([-1.0, 0, 4])), [0, 0, -1 / 32])


@pytest.mark.parametrize("op", [jaxops.maximum, jaxops.minimum])
def test_a_tie_goes_to_b_in_both_modes(op):
    tied = jnp.array([1, 0, inf, -inf])
    equal(run(op, tied, tied, g=1), (tied, [0] * 4, [1] * 4))
    with jaxops.forward_mode():
        equal(jax.jacfwd(op, (0, 1))(1.0, 1.0), (0, 1))


def test_an_infinite_cotangent_reaches_only_the_winner():
    equal(run(jaxops.maximum, [2], [1], g=inf), ([2], [inf], [0]))


def test_operands_broadcast_both_ways():
    a, b = np.float32([[1], [4]]), np.float32([0, 2, 5])
    close(run(jaxops.minimum, a, b, g=1), ([[0, 1, 1], [0, 2, 4]], [[2], [1]], [2, 1, 0]))


def test_mixed_dtypes_meet_in_the_wider_one():
    assert jaxops.maximum(jnp.float16(1), jnp.bfloat16(2)).dtype == np.float32
    assert jaxops.maximum(jnp.float16(1), 2).dtype == np.float16
    assert jaxops.maximum(0.0, jnp.bfloat16(1)).dtype == jnp.bfloat16


def test_large_integers_do_not_wrap_around():
    equal(jaxops.sqrt(np.array([2**40])), [2**20])
    equal(jaxops.sqrt(2**80), 2**40)
