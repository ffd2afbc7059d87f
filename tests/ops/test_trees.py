import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import close, equal, inf, nan, normal


def test_the_decay_is_not_multiplied_by_the_rate():
    params = {"w": jnp.array([2.0, -4.0]), "rest": (jnp.bfloat16(8), None)}
    grads = {"w": jnp.array([1.0, 1.0]), "rest": (jnp.float32(2), None)}
    step = jaxops.l2_sgd_update(params, grads, 0.5, 0.25)
    equal(step["w"], [-1, 0.5])
    assert step["rest"] == (-3, None)
    assert step["rest"][0].dtype == jnp.bfloat16


def test_without_decay_an_infinite_parameter_has_a_finite_step():
    equal(jaxops.l2_sgd_update(-inf, 2.0, 0.5), -1)


def test_errors_name_the_leaf():
    with pytest.raises(ValueError, match=r"`grads\['w'\]` must have the shape of its parameter"):
        jaxops.l2_sgd_update({"w": np.ones(2)}, {"w": np.ones(1)}, 0.1)
    with pytest.raises(ValueError, match="`grads` must have the structure of `params`"):
        jaxops.l2_sgd_update({"w": 1.0}, {"v": 1.0}, 0.1)
    with pytest.raises(TypeError, match=r"global_norm: `tree\['name'\]` must be"):
        jaxops.global_norm({"name": "text"})


def test_lists_are_trees_of_scalars():
    close(jaxops.global_norm([3, 4]), 5)
    close(jaxops.clip_by_global_norm([3, 4], 1), [0.6, 0.8])
    close(jaxops.l2_sgd_update([1, 2], [4, 4], 0.5, 1), [-3, -4])


def test_an_empty_tree():
    equal(jaxops.global_norm({}), 0)
    assert jaxops.clip_by_global_norm({}, 1.0) == {}
    assert jaxops.l2_sgd_update({}, {}, 0.1) == {}


@pytest.mark.parametrize(
    "x", [jnp.float16([300, 400]), jnp.float32([3e30, 4e30]), jnp.float32([2.4e38, 3.2e38])]
)
def test_clipping_survives_squares_that_overflow(x):
    clipped = jaxops.clip_by_global_norm(x, 1.0)
    assert clipped.dtype == x.dtype
    close(clipped, [0.6, 0.8], 5e-4)


@pytest.mark.parametrize("limit", [0.5, 100.0, inf])
def test_clipping_a_tree_matches_optax(rng, limit):
    tree = {"a": normal(rng, 3, 4), "b": normal(rng, 5)}

    def loss(clip):
        return jax.value_and_grad(lambda tree: (clip(tree)["a"] ** 3).sum())(tree)

    expected = loss(lambda tree: optax.clip_by_global_norm(min(limit, 1e9)).update(tree, ())[0])
    close(loss(lambda tree: jaxops.clip_by_global_norm(tree, limit)), expected)


def test_a_tree_within_the_limit_is_unchanged(rng):
    tree = {"a": normal(rng, 9), "b": normal(rng, 5, dtype=jnp.bfloat16), "c": np.zeros(2)}
    equal(jaxops.clip_by_global_norm(tree, 100), tree)
    equal(jaxops.clip_by_global_norm(np.zeros(2), 0), [0, 0])


def test_a_nan_spreads_to_every_leaf():
    equal(jaxops.clip_by_global_norm({"a": nan, "b": 1.0}, 1), {"a": nan, "b": nan})


@pytest.mark.parametrize("bad", [inf, -inf, nan])
def test_an_overflow_stays_visible(bad):
    tree = {"a": jnp.float16([bad, 1]), "b": 1.0}
    found = jaxops.clip_by_global_norm(tree, 1)
    equal(found, {"a": [nan, nan], "b": nan})


def test_in_the_limit_an_infinite_entry_takes_the_direction():
    close(jaxops.clip_by_global_norm([-inf, 1], 2, nonfinite="limit"), [-2, 0])


def test_finite_entries_whose_norm_overflows_are_no_overflow():
    close(jaxops.clip_by_global_norm([2.4e38, 3.2e38], 1), [0.6, 0.8])
