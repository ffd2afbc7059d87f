"""The transforms follow the rules of a hijax primitive as stock JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import hijax

import jaxops
from jaxops import guard
from tests.helpers import close, equal, normal

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.oldest]


class BackwardOnly(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    """The identity, whose cotangent goes through a function."""

    def __init__(self, x, backward=lambda g: jnp.clip(g, -1, 1)):
        self.in_avals, self.out_aval = (jax.typeof(x),), jax.typeof(x)
        self.params = {"backward": backward}
        super().__init__()

    def expand(self, x):
        return x

    def vjp_fwd(self, _, x):
        return self(x), None

    def vjp_bwd_retval(self, _, g):
        return (self.backward(g),)

    def batch(self, _, args, dims):
        return type(self)(args[0], self.backward)(*args), dims[0]


class BothModes(BackwardOnly):
    def jvp(self, primals, tangents):
        return self(*primals), 2 * tangents[0]

    def lin(self, _, x):
        return self(x), None

    def linearized(self, _, tangent):
        return 2 * tangent


PLACES = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "scan": lambda f, x: lax.map(f, x),
    "cond": lambda f, x: lax.cond(x[0] < 1, f, jnp.sin, x),
}
X = np.float32([0, 4])


@pytest.mark.parametrize("kind", [BackwardOnly, BothModes])
def test_guard_follows_the_backward_rule(kind):
    def loss(place, x):
        return 5 * jnp.where(x > 0, place(lambda x: kind(x)(x), x) + jnp.sqrt(x), 0).sum()

    def gradients(x):
        return {name: jax.grad(guard(loss), 1)(place, x) for name, place in PLACES.items()}

    close(jax.jit(gradients)(X), dict.fromkeys(PLACES, np.array([0, 1 + 5 / 4])))
    equal(jax.vmap(jax.grad(guard(lambda x: 5 * kind(x)(x))))(X), [1, 1])


def test_guard_follows_the_forward_rule():
    equal(jax.jacfwd(guard(lambda x: 5 * BothModes(x)(x)))(X), 10 * np.eye(2))
    with pytest.raises(NotImplementedError, match="jvp"):
        jax.jacfwd(guard(lambda x: BackwardOnly(x)(x)))(X)


@pytest.mark.parametrize("outer", [jax.checkpoint, jax.grad])
def test_guard_agrees_with_stock_jax_under(outer):
    def fun(x):
        return 5 * outer(lambda x: jnp.sin(BothModes(x)(x)))(x)

    close(jax.jit(jax.grad(guard(fun)))(0.5), jax.jit(jax.grad(fun))(0.5))


def test_linear_loss_refuses_a_rule_that_mixes_tokens(rng):
    def fun(logits):
        return BackwardOnly(logits, lambda g: g - g.mean(0))(logits).sum(-1)

    def loss(hidden):
        return jaxops.linear_loss(fun, hidden, normal(rng, 3, 5), chunk_size=2).sum()

    with pytest.raises(ValueError, match="a custom derivative in `fun` mixes tokens"):
        jax.grad(loss)(normal(rng, 4, 3))
