"""What the engine does for every fused loss: masks and rounding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.race import relative_error
from tests.helpers import close, each_once, f64, nan, normal, pull, run, run_in_float64
from tests.table import distillation, head_cross_entropy

pytestmark = pytest.mark.usefixtures("quick_compile")

LOOSE = (1e-4, 2e-5)


@pytest.mark.full
@each_once(reduction=["none", "mean"], distil=[True, False])
def test_scattered_masks_with_chunks_that_overlap(rng, reduction, distil):
    hidden, kernel, weights = normal(rng, 2, 11, 4), normal(rng, 4, 13), normal(rng, 11) ** 2
    labels, teacher = rng.integers(13, size=(2, 11)), (normal(rng, 2, 11, 3), normal(rng, 3, 13))
    op, reference, extra = jaxops.linear_cross_entropy, head_cross_entropy, (labels,)
    if distil:
        op, reference, extra = jaxops.linear_distillation_loss, partial(distillation, "kl"), teacher

    def ours(where, hidden, kernel, weights):
        hidden = jnp.where(where[..., None], hidden, nan)
        options = {"where": where, "weights": weights, "reduction": reduction, "chunk_size": 5}
        return op(hidden, kernel, *extra, **options)

    def stock(where, hidden, kernel, weights):
        losses = where * weights * reference(hidden, kernel, *extra)
        return losses if reduction == "none" else losses.sum() / (where * weights).sum()

    masks = rng.uniform(size=(3, 2, 11)) < np.reshape([0.2, 0.6, 1], (3, 1, 1))
    ours, stock = (
        jax.jit(lambda where, f=f: pull(partial(f, where), hidden, kernel, weights))
        for f in (ours, stock)
    )
    for where in masks:
        close(ours(where), stock(where), *LOOSE)
    close(jax.vmap(ours)(masks[:2]), jax.vmap(stock)(masks[:2]), *LOOSE)


@pytest.mark.full
@pytest.mark.usefixtures("plain_forms")
class TestBfloat16Products:
    @pytest.mark.parametrize("reduction", ["none", "mean"])
    @pytest.mark.parametrize(("chunk_size", "smoothing"), [(4, 0), (None, 0), (None, 0.498)])
    def test_gradients_stay_close_to_float32(self, rng, reduction, chunk_size, smoothing):
        tokens = 510  # 1 / 510 and 1 - 0.498 lie halfway between two numbers of bfloat16
        hidden, kernel = normal(rng, tokens, 32), normal(rng, 32, 2000) / 16
        args = jnp.bfloat16(hidden), jnp.bfloat16(kernel)
        given = {"labels": rng.integers(2000, size=tokens), "label_smoothing": smoothing}

        def ours(*args):
            options = {"reduction": reduction, "chunk_size": chunk_size}
            return jaxops.linear_cross_entropy(*args, **given, **options).mean()

        exact = run_in_float64(lambda *args: head_cross_entropy(*args, **given).mean(), *args, g=1)
        with jax.default_matmul_precision(None):
            found = run(ours, *args, g=1)
        assert relative_error(found, exact) < 3e-3
        assert np.any(f64(found[2]) != f64(run(ours, *args, g=1)[2]))  # "highest" uses float32
