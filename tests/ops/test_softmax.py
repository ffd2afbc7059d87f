"""The softmax family, and the losses on whole logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import softmax_cross_entropy
from tests.helpers import close, equal, inf, nan, normal, recorded, run, run_in_float64
from tests.table import cross_entropy

LOG2 = np.log(2)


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


def test_a_class_that_only_q_masks_makes_the_divergence_infinite():
    equal(jaxops.softmax_kl_divergence([[0, 0], [0, -200]], [0, -inf]), [inf, inf])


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


def test_a_common_offset_changes_nothing(rng):
    x = np.round(normal(rng, 3, 9) * 8) / 8
    expected = run_in_float64(jax.nn.log_softmax, x)
    close(run(jaxops.log_softmax, x + np.float32(1e6)), expected)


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
