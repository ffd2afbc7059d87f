"""The temporaries of the fused losses, as the compiler of the default device counts them."""

from functools import partial

import jax
import pytest

from benchmarks.chunked import CHUNKED, Sizes, with_top_k
from benchmarks.memory import SETTINGS, ours_and_stock, plainly, under_vmap, with_saved_dots
from jaxops import linear_cross_entropy
from tests.helpers import by_default, close, on_an_old_cpu, on_cpu, run, temporaries, workspace

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

# The JS divergence has the KL's strategy, and takes twice as long to compile.
UNMASKED = [
    case
    for case in CHUNKED
    if not case.masked and getattr(case.ours, "keywords", {}).get("divergence") != "js"
]
OF_ROWS = [case for case in UNMASKED if case.op == "linear_loss"]
BUILT_IN = [case for case in UNMASKED if case not in OF_ROWS]
OVER_A_KERNEL = [case for case in BUILT_IN if "contrastive" not in case.op]
MEAN = partial(linear_cross_entropy, reduction="mean")


def _settings(*settings):
    """Under `vmap`, the oldest JAX has a bound of its own."""
    return [pytest.param(x, marks=[pytest.mark.oldest] * (x is under_vmap)) for x in settings]


def _is_measured_by_default(case, setting):
    """All losses take two settings. The mean cross entropy takes the others."""
    leads = case.name == "linear_cross_entropy[mean]"
    return leads or setting in (plainly, under_vmap)


def _bytes(case, setting, sizes):
    return ours_and_stock(case, lambda fun: setting(fun, case, sizes))


@pytest.mark.parametrize("case", BUILT_IN, ids=lambda case: case.name)
@pytest.mark.parametrize("setting", _settings(*SETTINGS.values()))
@by_default(_is_measured_by_default)
def test_never_more_memory_than_stock(case, setting):
    sizes = Sizes(16_384, 128, 0) if "contrastive" in case.op else Sizes(4096, 2048, 128_256)
    ours, stock = _bytes(case, setting, sizes)
    # Under `vmap` all logits are taken at once. That keeps a copy of the hidden states without
    # their NaNs, and a few numbers for each token.
    extra = 4 * sizes.tokens * (sizes.features + 32) if setting is under_vmap else 0
    if setting is under_vmap and "distillation" in case.op and not on_cpu():
        extra += stock  # XLA:GPU holds both sets of logits, and two cotangents
    if setting is under_vmap and case.op == "linear_cross_entropy" and on_an_old_cpu():
        extra += stock / 2  # XLA makes the cotangent twice, once transposed
    assert ours <= stock + extra + workspace()


@pytest.mark.parametrize("case", OF_ROWS, ids=lambda case: case.name)
@pytest.mark.parametrize("setting", _settings(plainly, under_vmap, with_saved_dots))
def test_linear_loss_takes_no_more_memory_than_stock(case, setting):
    """It cannot loop over classes, so it gains nothing where those are split or tokens are few."""
    sizes = Sizes(4096, 2048, 128_256)
    ours, stock = _bytes(case, setting, sizes)
    extra = 4 * sizes.tokens * (sizes.features + 32) if setting is under_vmap else 0
    if setting is under_vmap and case.inputs is with_top_k and on_an_old_cpu():
        extra += stock / 2  # all logits are taken at once
    assert ours <= stock + extra + workspace()


@pytest.mark.parametrize("case", OVER_A_KERNEL, ids=lambda case: case.name)
def test_a_few_tokens_take_their_logits_whole(case, rng):
    ours, stock = _bytes(case, plainly, Sizes(32, 2048, 128_256))
    assert ours <= stock + 4 * 32 * (2048 + 32) + workspace()
    args = case.inputs(rng, Sizes(3, 32, 11))
    ours, stock = (
        run(lambda *x, f=f: f(*x, *args[2:]), *args[:2]) for f in (case.ours, case.stock)
    )
    close(ours, stock, 1e-4, 2e-5)


@pytest.mark.parametrize("case", UNMASKED, ids=lambda case: case.name)
def test_memory_grows_with_the_sum_of_the_sizes(case):
    # An accelerator's tiles are larger, and reach their full size later.
    tokens, classes = (8192, 32_768) if on_cpu() else (32_768, 131_072)
    base, stock = _bytes(case, plainly, Sizes(tokens, 32, classes))
    assert base < stock / 5
    assert plainly(case.ours, case, Sizes(10 * tokens, 32, 10 * classes)) < 11 * base


def _shapes(tokens, features, classes, *, table=False):
    kernel = (classes, features) if table else (features, classes)
    shapes = ((tokens, features), "float32"), (kernel, "float32"), ((tokens,), "int32")
    return [jax.ShapeDtypeStruct(*x) for x in shapes]


@pytest.mark.parametrize("tokens", [1024, 4096])
def test_a_transposed_table_is_not_copied(tokens):
    gradient = jax.grad(lambda hidden, table, labels: MEAN(hidden, table.T, labels))
    needed = temporaries(gradient, *_shapes(tokens, 2048, 65_536, table=True))
    assert needed < 4 * 2048 * 65_536 * (1 / 3 if on_cpu() else 2 / 3)


def test_a_frozen_head_under_checkpoint_forms_no_gradient_of_the_kernel():
    step = jax.value_and_grad(jax.checkpoint(MEAN))
    logits = 4 * 4096 * 32_768
    assert temporaries(step, *_shapes(4096, 256, 32_768)) < logits / (10 if on_cpu() else 3)


@pytest.mark.parametrize("features", [256, 2048])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["direct", "jit"])
def test_evaluation_under_vmap_does_not_hold_all_logits(features, inner):
    def evaluate(hidden, kernel, labels):
        batched = hidden.reshape(8, 512, features), kernel, labels.reshape(8, 512)
        return jax.vmap(inner(MEAN), (0, None, 0))(*batched)

    assert temporaries(evaluate, *_shapes(4096, features, 32_768)) < 4 * 4096 * 32_768 / 3


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_kernel_of_one_byte_is_converted_a_tile_at_a_time(dtype):
    hidden, kernel, labels = _shapes(8192, 1536, 151_936)
    needed = temporaries(jax.grad(MEAN), hidden, kernel.update(dtype=dtype), labels)
    assert needed < 4 * kernel.size * (1 / 8 if on_cpu() else 1)


@pytest.mark.parametrize("inner", [jax.jit, jax.checkpoint], ids=["jit", "checkpoint"])
def test_batch_elements_share_the_gradient_of_a_kernel_beyond_a_transform(inner):
    def loss(hidden, kernel, labels):
        batched = hidden.reshape(8, 16, 2048), kernel, labels.reshape(8, 16)
        return jax.vmap(inner(MEAN), (0, None, 0))(*batched).sum()

    needed = temporaries(jax.grad(loss, (0, 1)), *_shapes(128, 2048, 32_768))
    assert needed < 2 * 4 * 2048 * 32_768
