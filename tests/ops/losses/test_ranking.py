import jax
import pytest

import jaxops
from tests.helpers import equal, run


def test_the_rank_loss_is_flat_exactly_at_the_margin():
    equal(run(jaxops.pairwise_rank_loss, [2, 1], [1, 1], g=1), ([0, 1], [0, -1], [0, 1]))


def test_large_scores_do_not_swallow_the_margin():
    equal(jaxops.pairwise_rank_loss(1e10, 1e10), 1)


@pytest.mark.parametrize(
    "loss",
    [lambda x: jaxops.pairwise_rank_loss(x, 1e8), lambda x: jaxops.pairwise_rank_loss(1e8, x)],
)
def test_a_constant_score_does_not_swallow_it_either(loss):
    equal(jax.jit(loss)(1e8), 1)
