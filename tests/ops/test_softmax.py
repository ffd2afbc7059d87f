"""The softmax family, and the limits that the losses on logits share with it."""

from functools import partial

import jax
import mpmath as mp
import numpy as np
import pytest

import jaxops
from jaxops import softmax_cross_entropy
from tests.helpers import (
    close,
    equal,
    exactly,
    inf,
    log_softmax,
    nan,
    normal,
    run,
    run_in_float64,
)

LOG2 = np.log(2)


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "value"),
    [
        (jaxops.softmax, [0, 0]),
        (jaxops.log_softmax, [-inf, -inf]),
        (jaxops.logsumexp, -inf),
        (jaxops.softmax_entropy, 0),
        (lambda x: jaxops.softmax_kl_divergence(x, x), 0),
        (partial(softmax_cross_entropy, labels=0, z_loss=0.1, label_smoothing=0.1), inf),
        (partial(softmax_cross_entropy, labels=[0, 0]), 0),
    ],
)
def test_a_row_of_minus_infinity_has_gradient_zero(op, value):
    with jax.debug_nans(True):
        equal(run(op, [-inf, -inf]), (value, [0, 0]))


def test_an_infinite_logit_takes_all_the_probability():
    equal(run(jaxops.softmax, [inf, 1]), ([1, 0], [0, 0]))
    equal(run(jaxops.logsumexp, [inf, 1], g=1), (inf, [1, 0]))
    equal(run(partial(softmax_cross_entropy, labels=0), [inf, 1], g=1), (0, [0, 0]))
    equal(run(partial(softmax_cross_entropy, labels=1), [inf, 1], g=1), (inf, [1, -1]))


@pytest.mark.full
@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("others", [0, -inf, inf])
def test_a_nan_logit_spoils_its_row_only(width, others):
    x = np.zeros((64, width), np.float32)
    x[0], x[0, 1] = others, nan
    labels = np.zeros(64, int)
    for op in (
        jaxops.softmax,
        partial(jaxops.logsumexp, axis=-1),
        partial(softmax_cross_entropy, labels=labels),
    ):
        for result in run(op, x):
            assert np.isnan(result[0]).all()
            assert np.isfinite(result[1:]).all()


def test_masked_classes_cost_nothing():
    logits = [1, 1, -inf]
    for labels in (0, [1, 0, 0]):
        found = run(partial(softmax_cross_entropy, labels=labels), logits, g=1)
        close(found, (LOG2, [-0.5, 0.5, 0]))
    close(run(jaxops.softmax_entropy, logits), (LOG2, [0, 0, 0]))
    equal(run(jaxops.softmax_kl_divergence, logits, logits), (0, [0, 0, 0], [0, 0, 0]))


def test_a_common_offset_changes_nothing(rng):
    x = np.round(normal(rng, 3, 9) * 8) / 8
    expected = run_in_float64(jax.nn.log_softmax, x)
    close(run(jaxops.log_softmax, x + np.float32(1e6)), expected)


def _entropy(x):
    return -sum(mp.exp(log_p) * log_p for log_p in log_softmax(x))


def _cross_entropy(x):
    return -log_softmax(x)[0]


@pytest.mark.parametrize(
    "logits", [[21, 0, -2], [19, 1, 0], [0, -21, -23], [0, -70, -75], [0, -13, -30], [0, 0, -21]]
)
@pytest.mark.parametrize(
    ("op", "definition"),
    [
        (lambda x: jaxops.softmax(x)[0], lambda x: mp.exp(log_softmax(x)[0])),
        (lambda x: jaxops.log_softmax(x)[0], lambda x: log_softmax(x)[0]),
        (jaxops.logsumexp, lambda x: mp.log(sum(map(mp.exp, x)))),
        (jaxops.softmax_entropy, _entropy),
        (partial(softmax_cross_entropy, labels=0), _cross_entropy),
        (partial(softmax_cross_entropy, labels=[1, 0, 0]), _cross_entropy),
    ],
    ids=["softmax", "log_softmax", "logsumexp", "entropy", "index", "one-hot"],
)
def test_a_confident_row_keeps_its_small_terms(op, definition, logits):
    close(run(op, logits, g=0.3), exactly(definition, logits, g=0.3), 1e-5, 0)


@pytest.mark.parametrize(
    ("op", "stock"), [(jaxops.softmax, jax.nn.softmax), (jaxops.log_softmax, jax.nn.log_softmax)]
)
def test_a_flat_row_keeps_them_too(rng, op, stock):
    x = normal(rng, 20_000) / 100
    top = np.argmax(x)
    close(run(lambda x: op(x)[top], x), run_in_float64(lambda x: stock(x)[top], x), 1e-5, 0)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ([0, 2], [1, 0]),
        ([0, -21], [1, 1]),
        ([1e4, 1e4 + 1, 1e4 + 80], [0.3, 0.7, 0]),
        ([0, -100], [1e-30, 1e30]),
        ([70, 0], [1e-30, 2]),
    ],
)
def test_weights_of_any_size_get_their_true_gradient(x, w):
    expected = exactly(lambda x, w: mp.log(mp.fdot(w, map(mp.exp, x))), x, w)
    close(run(lambda x, w: jaxops.logsumexp(x, weights=w), x, w, g=1), expected, 2e-5, 1e-37)


def test_the_curvature_by_a_weight_of_zero():
    e = np.exp([0, 2])
    hessian = jax.hessian(lambda x, w: jaxops.logsumexp(x, weights=w), (0, 1))
    (_, mixed), (_, by_weights) = jax.jit(hessian)(np.float32([0, 2]), np.float32([1, 0]))
    close((by_weights, mixed), (-np.outer(e, e), [[0, -e[1]], [0, e[1]]]))


def test_weights_at_the_ends():
    x = [[0, inf], [0, inf], [0, -inf], [0, 1], [0, 1]]
    w = [[2, 0], [2, 1], [0, 0], [1, -1e-9], [1, inf]]
    y, dx, dw = run(lambda x, w: jaxops.logsumexp(x, -1, weights=w), x, w, g=1)
    close(y, [np.log(2), inf, -inf, nan, inf])
    close(dx, [[1, 0], [0, 1], [0, 0], [nan, nan], [0, 1]])
    close(dw, [[0.5, inf], [0, 1], [inf, 0], [nan, nan], [0, 0]])
