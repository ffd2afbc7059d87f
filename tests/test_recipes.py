"""The recipes of the manual, against their formulas on all logits."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import jaxops
from tests.helpers import close, equal, f64, inf, normal, run, run_in_float64, run_page

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]


@pytest.fixture(scope="module")
def page():
    return SimpleNamespace(**run_page(Path(__file__).parents[1] / "docs/recipes.md"))


def _at(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


@pytest.mark.parametrize("by_sequence", [False, True])
def test_grpo(page, rng, by_sequence):
    mask = np.array(page.mask)
    mask[2] = False
    old, reference = (np.float32(page.old + 0.3 * normal(rng, 4, 16)) for _ in range(2))
    advantage = stats.zscore([1, 0, 0, 1], ddof=1)[:, None]

    def stock(hidden, kernel):
        log_probs = jax.nn.log_softmax(hidden @ kernel / 0.8)
        log_prob, entropy = _at(log_probs, page.labels), -(jnp.exp(log_probs) * log_probs).sum(-1)
        ratio, d = jnp.exp(log_prob - old), reference - log_prob
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        losses = mask * (0.04 * (jnp.exp(d) - d - 1) - gain - 0.01 * entropy)
        if by_sequence:
            return (losses.sum(-1) / mask.sum(-1).clip(1)).mean()
        return losses.sum() / mask.sum()

    @jax.jit
    def ours(mask):
        junk = {"old": jnp.where(mask, old, -inf), "reference": jnp.where(mask, reference, 120)}
        loss = partial(page.grpo, **junk, mask=mask, by_sequence=by_sequence, temperature=0.8)
        return run(loss, page.hidden, page.kernel)

    close(ours(mask), run_in_float64(stock, page.hidden, page.kernel), 5e-4, 2e-5)
    equal(ours(mask & False), (0.0, np.zeros((4, 16, 8)), np.zeros((8, 1000))))


def test_fine_tuning_on_a_micro_batch_without_a_response(page):
    found = jax.jit(page.fine_tuning)(page.hidden, page.kernel, page.mask & False)
    equal(found, (0.0, {"accuracy": 0.0, "entropy": 0.0}))


def test_shifting_the_labels(page):
    mask = np.array(page.mask)
    mask[0] = True  # so its first token would count if it wrapped around

    def stock(hidden, kernel):
        log_probs = jax.nn.log_softmax(hidden[:, :-1] @ kernel)
        return -_at(log_probs, page.labels[:, 1:]).mean(where=mask[:, 1:])

    ours = partial(page.next_token_loss, tokens=page.labels, mask=mask)
    close(run(ours, page.hidden, page.kernel), run_in_float64(stock, page.hidden, page.kernel))


def test_lora_on_the_head(page, rng):
    def stock(hidden, a, b):
        log_probs = jax.nn.log_softmax(hidden @ (f64(page.kernel) + a @ b))
        return -_at(log_probs, page.labels).mean(where=page.mask)

    args = page.hidden, normal(rng, 8, 2) / 4, normal(rng, 2, 1000) / 4
    close(run(page.lora_head, *args), run_in_float64(stock, *args))


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_sampling_with_a_key_for_each_token(page, chunk_size):
    key = jax.random.key(1)
    draw = jax.vmap(jax.vmap(jax.random.categorical))
    expected = draw(jax.random.split(key, (4, 16)), page.hidden @ page.kernel / 0.1)
    equal(page.sample(key, page.hidden, page.kernel, 0.1, chunk_size), expected)


def test_distillation_from_the_top_k(page):
    teacher = f64(page.teacher[0]) @ f64(page.teacher[1])
    among_top = teacher >= np.sort(teacher)[..., -8, None]
    targets = special.softmax(np.where(among_top, teacher, -inf), -1)

    def stock(hidden, kernel):
        losses = optax.kl_divergence(jax.nn.log_softmax(hidden @ kernel), targets)
        return losses.mean(where=page.mask)

    def ours(hidden, kernel):
        return page.top_k_distillation(hidden, kernel, *page.top_k(*page.teacher, 8))

    close(
        *(f(loss, page.hidden, page.kernel) for f, loss in ((run, ours), (run_in_float64, stock)))
    )


def test_replaying_a_sampling_mask(page):
    allowed = (np.asarray(page.kept)[..., None] == np.arange(1000)).any(-2)

    def stock(hidden, kernel):
        return page.mask * _at(jax.nn.log_softmax(hidden @ kernel, where=allowed), page.sampled)

    def ours(*head):
        args = page.replayed_log_prob, *head, page.sampled, page.kept
        return jaxops.linear_loss(*args, where=page.mask)

    close(run(ours, page.hidden, page.kernel), run_in_float64(stock, page.hidden, page.kernel))


def test_retrieval(page, rng):
    ids = np.array([5, 5, 2, -1, 7, 2])
    negatives = [[2, 4, 5], [2, 4, 5], [0, 1, 4]]

    def stock(queries, *documents):
        scores = 20 * optax.cosine_similarity(queries[:, None], jnp.concatenate(documents)[None])
        rows = (scores[i, np.array([i, *others])] for i, others in enumerate(negatives))
        return -sum(jax.nn.log_softmax(row)[0] for row in rows) / 3

    args = normal(rng, 4, 8), normal(rng, 4, 8), normal(rng, 2, 8)
    found = run(partial(page.retrieval, document_ids=ids), *args)
    close(found, run_in_float64(stock, *args), 1e-4, 1e-5)
