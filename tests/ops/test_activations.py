import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close, equal, inf, run


def test_the_sigmoids_derivative_survives_saturation():
    close(jax.grad(jaxops.sigmoid)(jnp.bfloat16(7)), 9.1e-4, 4e-3, 0)
    close(jax.grad(jaxops.sigmoid)(20.0), 2.061e-9, 1e-4, 0)


@pytest.mark.parametrize(
    ("beta", "values", "derivatives"),
    [(1, [0, inf], [0, 1]), (-2, [-inf, 0], [1, 0]), (0, [-inf, inf], [0.5, 0.5])],
)
def test_silu_has_its_limits(beta, values, derivatives):
    equal(run(lambda x: jaxops.silu(x, beta), [-inf, inf], g=1), (values, derivatives))


def test_silu_corrects_the_sources_derivative():
    close(jax.grad(jaxops.silu)(1.0, 2.0), 1.09078)
    close(jax.grad(jaxops.silu)(1.0, 2.0, rule="source"), 0.98579)


def test_infinite_input_leaves_the_parameters_gradients_finite():
    equal(run(jaxops.silu, [-inf, inf], 1.0, g=1)[2], 0)
    equal(run(jaxops.elu, [-inf, inf], 1.0, g=1)[2], -1)


def test_elu_takes_the_second_branch_at_zero():
    equal(run(lambda x: jaxops.elu(x, 0.5, 3), [0], g=1), ([0], [1.5]))


def test_swiglu_does_not_overflow_on_the_way_to_a_finite_result():
    close(run(jaxops.swiglu, [3e38, -3e38], [1e-3, 1e30], g=1)[:2], ([3e35, 0], [1e-3, 0]))
    y = jaxops.swiglu(jnp.float16([300]), jnp.float16([200]))
    equal(y, [60000])


@pytest.mark.parametrize(
    ("op", "stock"),
    [
        (jaxops.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))),
        (jaxops.log_sigmoid, lambda x: -jnp.log(1 + jnp.exp(-x))),
        (jaxops.silu, lambda x: x / (1 + jnp.exp(-x))),
    ],
)
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_higher_derivatives_are_smooth_through_zero(op, stock, zero):
    for _ in range(3):
        op, stock = jax.grad(op), jax.grad(stock)
        close(jax.jit(op)(zero), jax.jit(stock)(zero))


def test_a_parameter_may_not_enlarge_the_input():
    with pytest.raises(ValueError, match=r"elu: `alpha` must broadcast to shape \(3,\)"):
        jaxops.elu(np.ones(3), np.ones((2, 1)))


def test_gelu_and_tanh_keep_their_tails():
    equal(jax.grad(jaxops.gelu)(jnp.float16(300)), 1)
    close(run(jaxops.gelu, -6.0, g=1), (-8.439647e-11, -7.709974e-10), 1e-6, 0)
    close(jax.grad(jaxops.tanh)(10.0), 8.244614e-9, 1e-6, 0)


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_has_its_limits_and_its_curvature_at_zero(approximate):
    def gelu(x):
        return jaxops.gelu(x, approximate)

    equal(run(gelu, [-inf, inf], g=1), ([0, inf], [0, 1]))
    second = jax.jit(jax.vmap(jax.grad(jax.grad(gelu))))
    close(second(jnp.array([0, -1e30, 1e30])), [np.sqrt(2 / np.pi), 0, 0])
