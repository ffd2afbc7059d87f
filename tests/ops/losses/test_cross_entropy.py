"""The cross entropy, and the labels that it shares with the fused loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxops
from jaxops import softmax_cross_entropy
from tests.helpers import (
    close,
    equal,
    inf,
    nan,
    normal,
    recorded,
    run,
)
from tests.table import cross_entropy

LOG2 = np.log(2)


@pytest.mark.parametrize("soft", [False, True])
def test_smoothing_spreads_over_unmasked_classes(rng, soft):
    x, labels = normal(rng, 4, 3), np.array([0, 2, 1, 1])
    options = {"label_smoothing": 0.2, "z_loss": 0.1}

    def padded(x):
        x = jnp.pad(x, [(0, 0), (0, 2)], constant_values=-inf)
        return softmax_cross_entropy(x, np.eye(5)[labels] if soft else labels, **options)

    close(run(padded, x), run(partial(cross_entropy, labels=labels, **options), x))


def test_a_confident_prediction_keeps_its_small_loss():
    close(softmax_cross_entropy(jnp.bfloat16([20, 16]), 0), 0.01815, 1e-4)
    tiny = np.exp(-30.0)
    close(
        run(partial(softmax_cross_entropy, labels=0), [30, 0], g=1), (tiny, [-tiny, tiny]), atol=0
    )


@pytest.mark.full
@pytest.mark.parametrize("case", recorded("pytorch")["cross_entropy"])
def test_weights_smoothing_and_the_mean_agree_with_pytorch(case):
    options = {name: case[name] for name in ("labels", "class_weights", "label_smoothing")}
    ignored = -100 if np.ndim(case["labels"]) == 1 else None
    loss = partial(softmax_cross_entropy, **options, ignore_index=ignored, reduction="mean")
    close(run(loss, case["logits"], g=1), (case["mean"], case["gradient"]))


def _fused(x, labels, **options):
    return jaxops.linear_cross_entropy(x, np.eye(x.shape[-1], dtype=np.float32), labels, **options)


for_each_loss = pytest.mark.parametrize("loss", [softmax_cross_entropy, _fused])


@for_each_loss
@pytest.mark.parametrize("label", [-100, -1, 1000, 2**32 + 1])
def test_a_concrete_label_out_of_range_is_an_error(loss, label):
    with pytest.raises(ValueError, match=rf"`labels` must lie in \[0, 1000\), got {label}"):
        loss(np.zeros((2, 1000)), [0, label])


@for_each_loss
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_traced_label_out_of_range_is_nan(loss, reduction):
    @jax.jit
    def step(labels):
        return run(partial(loss, labels=labels, reduction=reduction), np.zeros((2, 4), np.float32))

    for label in (-100, -1, 4):
        y, grad = step(np.array([0, label]))
        assert np.isnan(y.ravel()[-1])
        assert np.isnan(grad[1]).all()
        assert np.isfinite(grad[0]).all()


@for_each_loss
@pytest.mark.parametrize("ignored", [-100, 2])
def test_ignore_index_masks_like_where(loss, ignored):
    x = np.float32([[0, 0, -1e9], [nan, inf, 0]])
    options = {"ignore_index": ignored, "reduction": "mean"}
    step = jax.jit(lambda labels: run(partial(loss, labels=labels, **options), x, g=1))
    close(step(np.array([0, ignored])), (LOG2, [[-0.5, 0.5, 0], [0, 0, 0]]))
    equal(step(np.array([ignored, ignored])), (0, np.zeros((2, 3))))


@for_each_loss
def test_a_masked_label_may_be_anything(loss):
    close(loss(np.zeros((2, 2)), [1, 99], where=[True, False]), [LOG2, 0])


@for_each_loss
def test_narrow_labels_reach_every_class(loss):
    x = np.eye(300, dtype=np.float32)[[255, 156]] * 50
    close(loss(x, jnp.uint8([255, 156]), ignore_index=-100), [0, 0])
    close(loss(x, jnp.uint8([0, 156]), ignore_index=256), [50, 0])


@for_each_loss
def test_labels_that_do_not_fit_are_refused(loss):
    with pytest.raises(TypeError, match="`labels` must hold integer class indices"):
        loss(np.zeros((2, 3)), [0.0, 1.0])
    with pytest.raises(ValueError, match="`labels` must"):
        loss(np.zeros((2, 3)), [[0], [1]])


def test_classes_in_the_middle_as_in_segmentation(rng):
    x, labels = normal(rng, 2, 5, 3, 4), rng.integers(5, size=(2, 3, 4))
    expected = run(lambda x: cross_entropy(jnp.moveaxis(x, 1, -1), labels), x)
    close(run(partial(softmax_cross_entropy, labels=labels, axis=1), x), expected)


@for_each_loss
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("labels", "ignored", "second"),
    [
        (np.uint32([0, 2**32 - 1]), 2**32 - 1, 0),
        (np.uint32([0, 2**32 - 1]), np.uint32(2**32 - 1), 0),
        (np.uint32([0, 2**32 - 2]), 2**32 - 1, nan),
        (np.uint32([0, 2**32 - 100]), -100, nan),
        (np.int32([0, -1]), 2**32 - 1, nan),
        (np.int32([0, 2**31 - 1]), 2**40, nan),
    ],
)
def test_ignore_index_is_compared_exactly(loss, traced, labels, ignored, second):
    fun = partial(loss, np.zeros((2, 2), np.float32), ignore_index=ignored)
    if traced or second == 0:
        close((jax.jit(fun) if traced else fun)(jnp.asarray(labels)), [LOG2, second])
    else:
        with pytest.raises(ValueError, match="`labels` must lie in"):
            fun(labels)


@pytest.mark.full
@pytest.mark.parametrize(
    "loss",
    [
        partial(softmax_cross_entropy, labels=0),
        partial(softmax_cross_entropy, labels=[1, 0, 0, 0]),
        partial(_fused, labels=0, chunk_size=2),
        partial(_fused, labels=0, reduction="sum"),
    ],
)
def test_large_terms_overflow_only_if_the_loss_does(loss):
    lowest = float(np.finfo(np.float32).min)
    found = run(partial(loss, label_smoothing=0.1), [0, 1, lowest, lowest], g=1)
    derivative = special.softmax([0, 1, lowest, lowest]) - [0.925, 0.025, 0.025, 0.025]
    close(found, (-0.05 * lowest, derivative))
    close(loss(np.float32([1e20, 0, 0, 0]), z_loss=1e-4), 1e36)
