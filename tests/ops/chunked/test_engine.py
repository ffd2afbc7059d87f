"""What the engine does for every chunked loss: masks, rounding and memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.chunked import CHUNKED, Sizes
from benchmarks.memory import SETTINGS
from benchmarks.race import relative_error
from benchmarks.table import distillation, linear_loss
from jaxops._src.ops.chunked.engine import chunked
from jaxops._src.ops.chunked.projection import Projection
from jaxops._src.ops.chunked.scaling import Scaling
from jaxops._src.ops.chunked.token_stats import Beliefs
from tests.helpers import close, f64, mesh, nan, normal, pull, run, run_in_float64

pytestmark = pytest.mark.usefixtures("quick_compile")

LOOSE = (1e-4, 2e-5)
UNMASKED = [case for case in CHUNKED if "masked" not in case.name and "js" not in case.name]


@pytest.fixture
def one_device():
    """The tests have four, on which the results for each token leave the tokens in place."""
    with jax.set_mesh(mesh(x=1)):
        yield


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("distil", [False, True])
def test_scattered_masks_with_chunks_that_overlap(rng, reduction, distil):
    hidden, kernel, weights = normal(rng, 2, 11, 4), normal(rng, 4, 13), normal(rng, 11) ** 2
    labels, teacher = rng.integers(13, size=(2, 11)), (normal(rng, 2, 11, 3), normal(rng, 3, 13))
    op, reference, extra = jaxops.linear_cross_entropy, linear_loss, (labels,)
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


class _Counted:
    """The first result of `Beliefs`, as a loss that counts the chunks of its backward rule."""

    reads_columns, passes = False, Beliefs.passes

    def __init__(self):
        self.beliefs, self.calls = Beliefs(4), []
        self.steepest = self.beliefs.steepest

    def value(self, *args):
        return self.beliefs.value(*args)[0][0], None

    def backward(self, g, *args):
        jax.debug.callback(lambda: self.calls.append(1))
        return self.beliefs.backward((g, 0 * g, 0 * g), *args)


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_chunks_of_masked_tokens_are_skipped(rng, reduction):
    loss, kernel = _Counted(), normal(rng, 2, 4)

    @jax.jit
    @jax.grad
    def gradient(hidden, where):
        p, options = Projection(hidden, kernel), {"reduction": reduction, "chunk_size": 4}
        return chunked("test", loss, p, Scaling(), where=where, **options)[0].sum()

    for every, chunks in ((1, 10), (5, 2), (40, 1)):
        loss.calls.clear()
        gradient(normal(rng, 40, 2), np.arange(40) % every == 0)
        jax.effects_barrier()
        assert len(loss.calls) == chunks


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

        exact = run_in_float64(lambda *args: linear_loss(*args, **given).mean(), *args, g=1)
        with jax.default_matmul_precision(None):
            found = run(ours, *args, g=1)
        assert relative_error(found, exact) < 3e-3
        assert np.any(f64(found[2]) != f64(run(ours, *args, g=1)[2]))  # "highest" stays wide


def _bytes(case, setting, sizes):
    return [SETTINGS[setting](fun, case, sizes) for fun in (case.ours, case.stock)]


@pytest.mark.parametrize("case", UNMASKED, ids=lambda case: case.name)
@pytest.mark.parametrize("setting", SETTINGS)
def test_never_more_memory_than_stock(case, setting, request):
    if "vmap" in setting and "cross_entropy" in case.name and jax.__version_info__ < (0, 11):
        reason = "XLA makes the cotangent twice, once transposed: 1.5 times stock's memory"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    sizes = Sizes(16_384, 128, 0) if "contrastive" in case.name else Sizes(4096, 2048, 128_256)
    ours, stock = _bytes(case, setting, sizes)
    # Under `vmap` the plain form runs. It keeps a copy of the hidden states without their NaNs,
    # and a few numbers for each token.
    extra = 4 * sizes.tokens * (sizes.features + 32) if "vmap" in setting else 0
    assert ours <= stock + extra


@pytest.mark.parametrize("case", UNMASKED[:5], ids=lambda case: case.name)
def test_a_few_tokens_take_their_logits_whole(case, rng):
    ours, stock = _bytes(case, "plainly", Sizes(32, 2048, 128_256))
    assert ours <= stock + 4 * 32 * (2048 + 32)
    args = case.inputs(rng, Sizes(3, 32, 11))
    ours, stock = (
        run(lambda *x, f=f: f(*x, *args[2:]), *args[:2]) for f in (case.ours, case.stock)
    )
    close(ours, stock, *LOOSE)


@pytest.mark.parametrize("case", UNMASKED, ids=lambda case: case.name)
def test_memory_grows_with_the_sum_of_the_sizes(case):
    base, stock = _bytes(case, "plainly", Sizes(8192, 32, 32_768))
    assert base < stock / 5
    assert SETTINGS["plainly"](case.ours, case, Sizes(81_920, 32, 327_680)) < 11 * base
