"""The transforms follow the rules of a hijax primitive as stock JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import guard
from tests.helpers import close, equal, hijax_op, normal

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]


def backward_only(x, backward=lambda x, g: jnp.clip(g, -1, 1), **forward):
    """The identity, whose cotangent goes through a function."""
    return hijax_op(lambda x: x, x, backward=backward, **forward)(x)


def both_modes(x):
    return backward_only(x, forward=lambda x, dx: 2 * dx)


PLACES = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "scan": lambda f, x: lax.map(f, x),
    "cond": lambda f, x: lax.cond(x[0] < 1, f, jnp.sin, x),
}
X = np.float32([0, 4])


@pytest.mark.parametrize("kind", [backward_only, both_modes])
def test_guard_follows_the_backward_rule(kind):
    def loss(place, x):
        return 5 * jnp.where(x > 0, place(kind, x) + jnp.sqrt(x), 0).sum()

    def gradients(x):
        return {name: jax.grad(guard(loss), 1)(place, x) for name, place in PLACES.items()}

    close(jax.jit(gradients)(X), dict.fromkeys(PLACES, np.array([0, 1 + 5 / 4])))
    equal(jax.vmap(jax.grad(guard(lambda x: 5 * kind(x))))(X), [1, 1])


def test_guard_follows_the_forward_rule():
    equal(jax.jacfwd(guard(lambda x: 5 * both_modes(x)))(X), 10 * np.eye(2))
    with pytest.raises(NotImplementedError, match="jvp"):
        jax.jacfwd(guard(backward_only))(X)


@pytest.mark.parametrize("outer", [jax.checkpoint, jax.grad])
def test_guard_agrees_with_stock_jax_under(outer):
    def fun(x):
        return 5 * outer(lambda x: jnp.sin(both_modes(x)))(x)

    close(jax.jit(jax.grad(guard(fun)))(0.5), jax.jit(jax.grad(fun))(0.5))


def test_linear_loss_refuses_a_rule_that_mixes_tokens(rng):
    def fun(logits):
        return backward_only(logits, lambda _, g: g - g.mean(0)).sum(-1)

    def loss(hidden):
        return jaxops.linear_loss(fun, hidden, normal(rng, 3, 5), chunk_size=2).sum()

    with pytest.raises(ValueError, match="a custom derivative in `fun` mixes tokens"):
        jax.grad(loss)(normal(rng, 4, 3))
