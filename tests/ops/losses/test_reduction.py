import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import close


def test_a_mean_overflows_only_if_the_true_mean_does():
    close(jaxops.sigmoid_binary_cross_entropy(np.full(8, 3e38), 0, reduction="mean"), 3e38)


def test_a_mask_that_broadcasts_is_counted_in_full():
    losses = jaxops.pairwise_rank_loss(np.zeros((2, 3)), 1, where=[[1], [0]], reduction="mean")
    close(losses, 2)


def test_a_half_precision_sum_does_not_stall(half):
    total = jaxops.binary_log_loss(jnp.full(200_000, 0.5, half), 1, reduction="sum")
    close(total, 200_000 * np.log(2), 1e-4)


@pytest.mark.parametrize("tokens", [2, 8], ids=["over classes", "over tokens"])
def test_weights_that_cancel_have_no_mean(tokens):
    @jax.jit
    def mean(weights):
        operands = jnp.ones((tokens, 2)), jnp.eye(2), jnp.zeros(tokens, int)
        return jaxops.linear_cross_entropy(*operands, weights=weights, reduction="mean")

    signs = jnp.tile(jnp.array([1.0, -1.0]), tokens // 2)
    close([mean(signs), mean(0 * signs), mean(signs + 0.5)], [np.nan, 0, np.log(2)])
