from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from jaxops import linear_cross_entropy, linear_token_stats
from tests.helpers import close, equal, exactly, inf, log_softmax, nan, normal, run
from tests.table import token_stats

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture
def batch(rng):
    return normal(rng, 3, 5, 4), normal(rng, 4, 11), rng.integers(11, size=(3, 5))


@pytest.mark.full
def test_each_field_takes_its_own_cotangent(batch):
    def fields(fun, hidden, kernel):
        return jnp.stack(fun(hidden, kernel, batch[2], temperature=0.7, softcap=3.0)[:3])

    ours = partial(fields, partial(linear_token_stats, chunk_size=4))
    close(run(ours, *batch[:2]), run(partial(fields, token_stats), *batch[:2]), 1e-4, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_loss_reports_the_same_without_a_gradient(batch, reduction):
    where = np.arange(5) > 1
    options = {"where": where, "reduction": reduction, "chunk_size": 4, "label_smoothing": 0.1}
    loss = partial(linear_cross_entropy, labels=batch[2], **options)
    *real, prediction = token_stats(*batch)
    expected = (*(where * x for x in real), np.where(where, prediction, -1))
    close(loss(*batch[:2], with_stats=True)[1], expected)
    close(linear_token_stats(*batch, where=where, chunk_size=4), expected)

    def logged(*args):
        y, stats = loss(*args, with_stats=True)
        zero = sum(stats[:3]).sum()
        return y + (zero - jax.lax.stop_gradient(zero))

    close(run(logged, *batch[:2]), run(loss, *batch[:2]))


@pytest.mark.full
@pytest.mark.parametrize("chunk_size", [1, None])
@pytest.mark.parametrize("label", [1, 2])
def test_a_confident_token_keeps_its_small_terms(chunk_size, label):
    def field(i, logits):
        return linear_token_stats([1.0], logits[None], label, chunk_size=chunk_size)[i]

    formulas = (
        lambda x: log_softmax(x)[label],
        lambda x: -sum(mp.exp(each) * each for each in log_softmax(x)),
    )
    for i, formula in enumerate(formulas):
        close(run(partial(field, i), [0, 21, -2], g=1), exactly(formula, [0, 21, -2]), 2e-5, 0)


@pytest.mark.full
@pytest.mark.parametrize("chunk_size", [1, 3, 4, None])
def test_masked_classes_ties_and_bad_labels(chunk_size):
    bias = np.float32([-inf, -inf, 0, 1, 1, -inf, 1, -inf])
    stats = jax.jit(partial(linear_token_stats, bias=bias, chunk_size=chunk_size))
    found = stats(np.zeros((3, 2)), np.ones((2, 8)), np.array([2, 0, 8]))
    total = 1 + 3 * np.e
    close(found.log_prob, [-np.log(total), -inf, nan])
    close(found.entropy, np.full(3, np.log(total) - 3 * np.e / total))
    equal(found.prediction, [3, 3, 3])
    assert found.prediction.dtype == np.int32


@pytest.mark.full
def test_a_traced_temperature_that_is_not_positive_gives_nan(batch):
    entropy = jax.jit(lambda t: linear_token_stats(*batch, temperature=t).entropy)
    assert np.isnan([entropy(0.0), entropy(-1.0)]).all()
