import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.frameworks.flax_cases import same
from tests.helpers import close, equal, inf, nan


@pytest.mark.parametrize("max_norm", [1.0, 100.0])
def test_it_clips_as_optax_does_with_the_same_state(max_norm):
    grads = {"w": jnp.array([3.0, 4.0]), "b": jnp.array(12.0), "frozen": None}
    ours, theirs = (m.clip_by_global_norm(max_norm) for m in (jaxops.optax, optax))
    assert jax.tree.structure(ours.init(grads)) == jax.tree.structure(theirs.init(grads))
    jax.tree.map(close, *(clip.update(grads, clip.init(grads)) for clip in (ours, theirs)))


@pytest.mark.parametrize("max_norm", [1.0, 100.0, np.float32([2])])
def test_complex_gradients(max_norm):
    grads = {"w": (jnp.array([3 + 4j, 1j]), None), "b": jnp.array([12.0])}
    clips = (m.clip_by_global_norm(max_norm) for m in (jaxops.optax, optax))
    same(*(clip.update(grads, clip.init(grads))[0] for clip in clips))


def test_the_norm_of_complex_gradients_does_not_overflow():
    clip, grads = jaxops.optax.clip_by_global_norm(1.0), jnp.array([3e30 + 4e30j])
    same(clip.update(grads, clip.init(grads))[0], np.complex64([0.6 + 0.8j]))


@pytest.mark.parametrize("bad", [inf, nan])
def test_an_overflow_stays_visible(bad):
    skipping = optax.apply_if_finite(optax.sgd(1.0), 5)
    optimizer = optax.chain(jaxops.optax.clip_by_global_norm(1.0), skipping)
    grads = jnp.array([bad, 1.0])
    updates, state = jax.jit(optimizer.update)(grads, optimizer.init(grads))
    equal((updates, state[1].notfinite_count), ([0, 0], 1))


def test_the_limit_may_follow_a_schedule_and_is_checked():
    clip = optax.inject_hyperparams(jaxops.optax.clip_by_global_norm)(lambda step: step + 1.0)
    grads = jnp.array([3e30, 4e30])
    close(jax.jit(clip.update)(grads, clip.init(grads))[0], [0.6, 0.8])
    with pytest.raises(ValueError, match="`max_norm` must"):
        jaxops.optax.clip_by_global_norm(-1)
