"""The recipes in docs/migration.md give the other library's results.

The running statistics are in the tests of the layers.
"""

from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import close, equal, inf, recorded

GIVEN, PYTORCH = recorded("pytorch")["migration"]
v = SimpleNamespace(**{name: jnp.array(x) for name, x in GIVEN.items()})
LIKE_PYTORCH = {"ignore_index": -100, "reduction": "mean"}


def _fold():
    layer = (v.weight, v.bias, v.mean, v.var)
    return jaxops.fold_batch_norm(v.w, v.offset, *layer, epsilon=0.1, out_axis=0)


FROM_PYTORCH = {
    "cross_entropy": lambda: jaxops.softmax_cross_entropy(v.x, v.pixels, axis=1, **LIKE_PYTORCH),
    "linear_cross_entropy": lambda: jaxops.linear_cross_entropy(v.h, v.w.T, v.t, **LIKE_PYTORCH),
    "kl_div": lambda: (
        jaxops.softmax_kl_divergence(jnp.log(v.p), v.log_q, reduction="sum") / len(v.p)
    ),
    "margin_ranking_loss": lambda: jaxops.pairwise_rank_loss(v.a, v.b, 0, reduction="mean"),
    "normalize": lambda: jaxops.normalize(v.x, 1),
    "cosine_similarity": lambda: jaxops.cosine_similarity(v.x, v.matrix[None], 1),
    "std": lambda: jaxops.std(v.x, 1, ddof=1),
    "cdist": lambda: jaxops.cdist(v.a, v.b, metric="cityblock"),
    "batch_norm": lambda: jaxops.batch_norm_inference(v.x, v.weight, v.bias, v.mean, v.var),
    "batch_norm, training": lambda: jaxops.batch_norm(v.x, v.weight, v.bias)[0],
    "layer_norm": lambda: jaxops.layer_norm(v.x, v.matrix, -v.matrix, axis=range(-2, 0)),
    "rms_norm": lambda: jaxops.rms_norm(v.a / 1000, v.weight, epsilon=np.finfo("float32").eps),
    "fused kernel": lambda: _fold()[0],
    "fused bias": lambda: _fold()[1],
    "clip_grad_norm_": lambda: jaxops.clip_by_global_norm(v.a, 1),
}


@pytest.mark.parametrize("name", FROM_PYTORCH)
def test_from_pytorch(name):
    close(FROM_PYTORCH[name](), PYTORCH[name])


def test_the_log_loss_differs_from_pytorchs_at_a_pole():
    close((jaxops.binary_log_loss(1, 0.99), PYTORCH["binary_cross_entropy"]), (87.33655, 1))


def test_minus_100_is_not_ignored_by_default():
    with pytest.raises(ValueError, match="`labels` must lie in"):
        jaxops.linear_cross_entropy(v.h, v.w.T, v.t)


def test_from_jax():
    close(jaxops.layer_norm(v.x, axis=1), jax.nn.standardize(v.x, 1))
    close(jaxops.l1_norm(v.a, 1), jnp.linalg.norm(v.a, 1, 1))


def test_from_optax():
    smoothed = optax.softmax_cross_entropy(v.b, optax.smooth_labels(v.p, 0.1))
    close(jaxops.softmax_cross_entropy(v.b, v.p, label_smoothing=0.1), smoothed)
    close(jaxops.softmax_cross_entropy(v.b, v.p, axis=0), optax.softmax_cross_entropy(v.b, v.p, 0))
    close(jaxops.softmax_kl_divergence(jnp.log(v.p), v.log_q), optax.kl_divergence(v.log_q, v.p))
    close(jaxops.l2_norm(v.a, 1), optax.safe_norm(v.a, 0.0, axis=1))

    sgd = optax.chain(optax.add_decayed_weights(0.3), optax.sgd(0.1))
    close(jaxops.l2_sgd_update(v.a, v.b, 0.1, 0.1 * 0.3), sgd.update(v.b, sgd.init(v.a), v.a)[0])


def test_optaxs_mask_of_classes_is_a_logit_of_minus_infinity():
    labels, classes = jnp.array([0, 1, 3]), jnp.array([[True, True, False, True]] * 3)
    expected = optax.softmax_cross_entropy_with_integer_labels(v.a, labels, where=classes)
    close(jaxops.softmax_cross_entropy(jnp.where(classes, v.a, -inf), labels), expected)


def test_a_propagated_overflow_makes_optax_skip_the_step():
    optimizer = optax.apply_if_finite(optax.sgd(1.0), 5)
    clipped = jaxops.clip_by_global_norm(jnp.array([inf, 1]), 1)
    equal(optimizer.update(clipped, optimizer.init(clipped))[0], [0, 0])


@pytest.mark.parametrize(
    ("layer", "ours"),
    [
        (nn.LayerNorm(), partial(jaxops.layer_norm, bias=v.bias, epsilon=1e-6)),
        (nn.RMSNorm(), jaxops.rms_norm),
        (
            nn.BatchNorm(False),
            lambda *a, **k: jaxops.batch_norm(*a, v.bias, channel_axis=-1, **k)[0],
        ),
    ],
)
def test_from_flax_but_for_masked_positions(layer, ours):
    x = v.x.mT / 1000  # small enough for the epsilon to matter
    mask = np.arange(x.size).reshape(x.shape) % 5 > 0
    variables = {**layer.init(jax.random.key(0), x), "params": {"scale": v.weight, "bias": v.bias}}
    expected = layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]
    assert (expected[~mask] != 0).all()
    close(ours(x, v.weight, where=mask), jnp.where(mask, expected, 0))


def test_from_flax_at_inference():
    variables = {
        "params": {"scale": v.weight, "bias": v.bias},
        "batch_stats": {"mean": v.mean, "var": v.var},
    }
    found = jaxops.batch_norm_inference(v.x.mT, v.weight, v.bias, v.mean, v.var, channel_axis=-1)
    close(found, nn.BatchNorm(True).apply(variables, v.x.mT))
