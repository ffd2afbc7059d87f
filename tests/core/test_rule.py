"""What the helper that builds the rules promises beyond the table."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxops
from jaxops._src.core.rule import differentiable
from tests.helpers import close, equal, inf, nan


def test_forward_mode_is_a_decorator_too():
    @jaxops.forward_mode()
    def derivative(x):
        return jax.jacfwd(jaxops.sigmoid)(x)

    close((derivative(0.0), derivative(20.0)), (0.25, 2.0611537e-9), atol=0)


def test_jit_does_not_carry_a_trace_across_the_context():
    fun = jax.jit(lambda x: jaxops.softsign(x))
    fun(1.0)
    with jaxops.forward_mode():
        equal(jax.jvp(fun, (1.0,), (1.0,)), (0.5, 0.25))
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(fun, (1.0,), (1.0,))


def test_the_context_ends_after_an_exception():
    with pytest.raises(ValueError, match="l2_norm"), jaxops.forward_mode():
        jaxops.l2_norm(1.0, axis=3)
    assert "custom_vjp" in str(jax.make_jaxpr(jaxops.sqrt)(1.0))


def test_the_infinite_derivative_by_a_constant_does_not_spoil_a_tangent():
    with jaxops.forward_mode():
        equal(jax.jvp(jaxops.elu, (inf,), (1.0,)), (inf, 1))


def test_masks_hold_in_forward_mode():
    x, where = jnp.array([3, 4, nan]), jnp.array([True, True, False])
    with jaxops.forward_mode():
        close(jax.jvp(lambda x: jaxops.l2_norm(x, where=where), (x,), (x,)), (5, 5))
        loss = jax.jvp(lambda x: jaxops.pairwise_rank_loss(0, x, where=where), (x,), (x,))
        equal(loss, ([4, 5, 0], [3, 4, 0]))


def test_reverse_mode_works_inside_forward_mode():
    with jaxops.forward_mode():
        equal(jax.grad(jaxops.l2_norm)(jnp.zeros(2)), [0, 0])


def test_the_hessian_does_not_vanish_at_an_optimum():
    close(jax.hessian(lambda x: (jaxops.sigmoid(x) - 0.5) ** 2)(0.0), 2 * 0.25**2)
    close(jax.hessian(lambda x: (jaxops.sqrt(x) - 2) ** 2)(4.0), 2 * 0.25**2)


def test_second_derivatives_follow_the_rule_at_a_kink():
    # The rule's derivative at a tie is 0, where the formula's would be 1/2.
    equal(jax.hessian(lambda a: jaxops.maximum(a, 1.0) ** 2)(1.0), 0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "stock"),
    [
        (jaxops.l2_norm, jnp.linalg.norm),
        (lambda x: jaxops.layer_norm(x)[0], lambda x: jax.nn.standardize(x)[0]),
        (lambda x: jaxops.softmax_cross_entropy(x, 0), lambda x: -jax.nn.log_softmax(x)[0]),
    ],
)
def test_third_derivatives(op, stock):
    def third(fun):
        return jax.jit(jax.jacrev(jax.hessian(fun)))(jnp.array([0.5, -1.0, 2.0]))

    close(third(op), third(stock), 1e-4, 1e-5)


@pytest.mark.parametrize("disable_jit", [False, True])
def test_debug_nans_still_reports_a_nan_that_a_backward_rule_returns(disable_jit):
    with jax.debug_nans(True), jax.disable_jit(disable_jit), pytest.raises(FloatingPointError):
        jax.grad(jaxops.l2_norm)(jnp.zeros(2), rule="source")


def test_a_shared_argument_under_grad_of_vmap():
    def total(x):
        loss = partial(jaxops.softmax_cross_entropy, x, label_smoothing=0.1)
        return jax.vmap(loss)(jnp.eye(3)).sum()

    close(jax.grad(total)(jnp.arange(3.0)), 3 * special.softmax([0, 1, 2]) - 1)


def test_a_value_that_ignores_the_mapped_argument():
    scale_gradient = differentiable(lambda x, s: (x, None), lambda g, _, x, s: (g * s, None))
    mapped = jax.vmap(scale_gradient, (None, 0))
    equal(jax.grad(lambda x: mapped(x, jnp.array([1.0, 10.0])).sum())(0.0), 11)


def test_a_wrapped_function_is_in_forward_mode_whoever_differentiates_it():
    wrapped = jaxops.forward_mode(lambda x: jax.jit(jaxops.l2_norm)(x))
    for _ in range(2):
        close(jax.jit(jax.jacfwd(wrapped))(jnp.array([3.0, 4.0])), [0.6, 0.8])
    assert "custom_vjp" in str(jax.make_jaxpr(jaxops.l2_norm)(jnp.ones(2)))
    with pytest.raises(TypeError, match="forward_mode: `fun` must be a function"):
        jaxops.forward_mode(True)


_ROUNDED = jaxops.rules.elementwise(jnp.round, jnp.ones_like)


def _turned(angle):
    return jaxops.polar(jnp.eye(2) + angle * jnp.array([[0, -1], [1, 0]]))[1, 0]  # sin(atan(angle))


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("fun", "x", "order", "expected"),
    [
        (lambda t: jaxops.binary_log_loss(0.25, t) ** 2, 1.0, 2, 2 * np.log(3) ** 2),
        (lambda angle: (1 + _turned(angle)) ** 2, 0.0, 2, 2),
        (lambda x: _ROUNDED(x) ** 3, 2.2, 3, 6),
        (jaxops.forward_mode(lambda angle: (1 + _turned(angle)) ** 2), 0.0, 2, 2),
        (lambda x: (1 + jaxops.power(x, 2)) ** 2, 0.0, 3, 0),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_higher_derivatives_follow_the_rule_inside_a_scan(fun, x, order, expected):
    def looped(x):
        return jax.lax.scan(lambda total, x: (total + fun(x), None), 0.0, jnp.stack([x]))[0]

    for _ in range(order):
        looped = jax.grad(looped)
    close(jax.jit(looped)(x), expected)
