from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxops import sigmoid_contrastive_loss, softmax_contrastive_loss
from tests.helpers import close, normal, run, run_in_float64

pytestmark = pytest.mark.usefixtures("quick_compile")


def _clip(a, b, scale):
    entropy = partial(optax.softmax_cross_entropy_with_integer_labels, labels=jnp.arange(len(a)))
    return (entropy(scale * a @ b.T) + entropy(scale * b @ a.T)) / 2


def _siglip(a, b, scale):
    return optax.sigmoid_binary_cross_entropy(scale * a @ b.T - 1, jnp.eye(len(a))).sum(-1)


FORMS = [(softmax_contrastive_loss, _clip), (partial(sigmoid_contrastive_loss, bias=-1), _siglip)]


@pytest.mark.parametrize(("ours", "stock"), FORMS, ids=["softmax", "sigmoid"])
@pytest.mark.parametrize(("pairs", "scale"), [(1, 2.0), (11, 0.5), (11, -0.5), (11, 0.0)])
def test_any_scale_with_chunks_that_overlap(rng, ours, stock, pairs, scale):
    args = normal(rng, pairs, 3), normal(rng, pairs, 3), np.float32(scale)
    close(run(partial(ours, chunk_size=4), *args), run_in_float64(stock, *args), 1e-4, 1e-5)


def test_pairs_that_are_told_apart_keep_their_small_loss():
    eye, tiny = np.eye(4), np.exp(-30)
    close(softmax_contrastive_loss(eye, eye, 30, chunk_size=3), np.full(4, 3 * tiny), atol=0)
    close(sigmoid_contrastive_loss(eye, eye, 60, -30, chunk_size=3), np.full(4, 4 * tiny), atol=0)


def test_one_vector_is_no_batch():
    with pytest.raises(ValueError, match=r"`a` must have shape \(pairs, features\)"):
        softmax_contrastive_loss([1, 0], [0, 1], 1)
