import jax.numpy as jnp
import numpy as np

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
