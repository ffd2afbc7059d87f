from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from jaxops import sigmoid_contrastive_loss, softmax_contrastive_loss
from tests.helpers import (
    by_default,
    close,
    equal,
    f64,
    mesh,
    nan,
    normal,
    pull,
    run,
    run_in_float64,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def _clip(a, b, scale):
    entropy = partial(optax.softmax_cross_entropy_with_integer_labels, labels=jnp.arange(len(a)))
    return (entropy(scale * a @ b.T) + entropy(scale * b @ a.T)) / 2


def _siglip(a, b, scale):
    return optax.sigmoid_binary_cross_entropy(scale * a @ b.T - 1, jnp.eye(len(a))).sum(-1)


LOSSES = [(softmax_contrastive_loss, _clip), (partial(sigmoid_contrastive_loss, bias=-1), _siglip)]


@pytest.mark.full
@pytest.mark.parametrize(("ours", "stock"), LOSSES, ids=["softmax", "sigmoid"])
@pytest.mark.parametrize(("pairs", "scales"), [(1, [2.0]), (11, [0.5, -0.5, 0.0])])
def test_any_scale_with_chunks_that_overlap(rng, ours, stock, pairs, scales):
    ours, stock = (jax.jit(partial(pull, fun)) for fun in (partial(ours, chunk_size=4), stock))
    points = normal(rng, 2, pairs, 3)
    for scale in np.float32(scales):
        with jax.enable_x64(True):
            expected = tuple(map(f64, stock(*f64(points), f64(scale))))
        close(ours(*points, scale), expected, 1e-4, 1e-5)


def test_pairs_that_are_told_apart_keep_their_small_loss():
    eye, tiny = np.eye(4), np.exp(-30)
    close(softmax_contrastive_loss(eye, eye, 30, chunk_size=3), np.full(4, 3 * tiny), atol=0)
    close(sigmoid_contrastive_loss(eye, eye, 60, -30, chunk_size=3), np.full(4, 4 * tiny), atol=0)


def test_one_vector_is_no_batch():
    with pytest.raises(ValueError, match=r"`a` must have shape \(pairs, features\)"):
        softmax_contrastive_loss([1, 0], [0, 1], 1)


def _retrieval(kind, groups, where, a, b, scale, reduction):
    """On all logits."""
    pairs, logits = len(a), scale * a @ b.T
    own = jnp.eye(*logits.shape, dtype=bool)
    counts = own | ((groups[:pairs, None] != groups) & where[:pairs, None] & where)
    if kind == "sigmoid":
        losses = optax.sigmoid_binary_cross_entropy(logits - 1, own).sum(-1, where=counts)
    else:
        losses = -jnp.diag(jax.nn.log_softmax(logits, 1, counts))
        if kind == "symmetric":
            losses = (losses - jnp.diag(jax.nn.log_softmax(logits, 0, counts))) / 2
    losses = jnp.where(where[:pairs], losses, 0)
    return losses if reduction == "none" else losses.sum() / where[:pairs].sum()


KINDS = {
    "symmetric": softmax_contrastive_loss,
    "rows": partial(softmax_contrastive_loss, symmetric=False),
    "sigmoid": LOSSES[1][0],
}


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("reduction", "scale"), [("none", 1.5), ("mean", -0.5)])
@pytest.mark.parametrize("devices", [None, "Auto", "Explicit"])
@by_default(
    lambda kind, reduction, devices: (
        not devices or (kind != "rows" and (devices == "Auto") == (reduction == "mean"))
    )
)
def test_negatives_duplicates_and_padding(rng, kind, reduction, scale, devices):
    a, b, scale = normal(rng, 12, 3), normal(rng, 20, 3), np.float32(scale)
    groups, where = rng.integers(6, size=20), rng.uniform(size=20) < 0.7

    @jax.jit
    def ours(a, b, scale, groups, where):
        options = {"groups": groups, "where": where, "reduction": reduction, "chunk_size": 2}
        return run(partial(KINDS[kind], **options), a, b, scale)

    args = (
        np.where(where[:12, None], a, nan),
        np.where(where[:, None], b, nan),
        scale,
        groups,
        where,
    )
    if devices is None:
        found = ours(*args)
    else:
        with jax.set_mesh(mesh(devices, x=4)):
            found = ours(*jax.device_put(args, (P("x"), P("x"), P(), P("x"), P("x"))))
    stock = partial(_retrieval, kind, groups, where, reduction=reduction)
    close(found, run_in_float64(stock, a, b, scale), 1e-4, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_negatives_alone(rng, kind):
    args = normal(rng, 3, 4), normal(rng, 7, 4), np.float32(2)
    stock = partial(_retrieval, kind, np.arange(7), np.ones(7, bool), reduction="none")
    close(run(KINDS[kind], *args), run_in_float64(stock, *args), 1e-4, 1e-5)
    equal(KINDS[kind](*args, where=False, reduction="mean"), 0.0)


def test_identical_pairs_of_one_group_cost_nothing():
    loss = partial(softmax_contrastive_loss, [[1, 0], [1, 0]], [[1, 0], [1, 0]], 10)
    equal(loss(groups=[7, 7]), [0, 0])
    close(loss(groups=np.array([7, 7 + 2**40])), np.log([2, 2]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (1, {}, "`b` must have the shape of `a`, .* or more rows"),
        (3, {"groups": [0, 1]}, r"`groups` must have shape \(3,\), one for each row of `b`"),
        (2, {"groups": [0.0, 1.0]}, "`groups` must be an array of integers"),
        (3, {"where": [True, False]}, r"`where` must broadcast to shape \(3,\)"),
    ],
)
def test_rows_that_do_not_fit(rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softmax_contrastive_loss(np.ones((2, 4)), np.ones((rows, 4)), 1, **options)
