"""Every strategy of the engine, on one device and on several."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.race import relative_error
from jaxops import linear_cross_entropy
from jaxops._src.fused_losses.engine import plan, strategies
from jaxops._src.fused_losses.engine.plan import ACCELERATOR, CallDescription, Strategy
from jaxops._src.fused_losses.likelihood import Likelihood
from jaxops._src.jaxprs.control_flow import equations
from tests.helpers import (
    by_default,
    close,
    each_once,
    equal,
    f64,
    inf,
    mesh,
    nan,
    normal,
    pull,
    run,
    run_in_float64,
)
from tests.table import cotangent, cross_entropy, distillation, head_cross_entropy, token_stats

pytestmark = pytest.mark.usefixtures("quick_compile")

RECOMPUTE_LOGITS, SAVE_GRADIENTS, SAVE_DERIVATIVES = Strategy
BOTH, HIDDEN, NONE = {"hidden", "kernel"}, {"hidden"}, set()
SMALL, LARGE = (16_384, 896, 151_936), (8192, 4096, 128_256)


def _call(sizes, differentiated=BOTH, bfloat16_cotangent=True, **changes):
    usual = {
        "batch_size": 1,
        "reduced": True,
        "masked": False,
        "chunk_size": None,
        "kernel_itemsize": 2,
    }
    loss = Likelihood(sizes[2], saves_derivatives=bfloat16_cotangent)
    return CallDescription(
        *sizes,
        loss=loss,
        differentiated=differentiated,
        bfloat16_cotangent=bfloat16_cotangent,
        **(usual | changes),
    )


#: What marks a row of the manual's table, with calls that it covers.
MANUAL = {
    "nothing is differentiated": [_call(SMALL, NONE)],
    "one byte": [_call(SMALL, HIDDEN, kernel_itemsize=1), _call(LARGE, kernel_itemsize=1)],
    "three times as many tokens": [
        _call(LARGE),
        _call(LARGE, reduced=False),
        _call((3 * 4096, 4096, 128_256)),
    ],
    "only `hidden`": [_call(SMALL, HIDDEN, reduced=False), _call((8, 4096, 128_256), HIDDEN)],
    "a sum or mean of many": [
        _call(SMALL),
        _call(LARGE, bfloat16_cotangent=False),
        _call((3 * 4096 + 1, 4096, 128_256)),
        _call(LARGE, chunk_size=8192),
    ],
    "anything else": [
        _call(SMALL, reduced=False),
        _call(LARGE, bfloat16_cotangent=False, reduced=False),
        _call((8191, 4096, 128_256), bfloat16_cotangent=False),
    ],
}


@pytest.mark.parametrize("mark", MANUAL)
def test_the_plan_is_that_of_the_manual(mark):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    rows = [x for x in page.partition("## Loss strategies")[2].splitlines() if x.startswith("|")]
    (row,) = (row for row in rows if mark in row.split("|")[1])
    _, _, name, loop, products, _ = row.split("|")
    counts = list(map(int, re.findall(r"\d", products)))  # with a trained kernel, then a frozen one
    for call in MANUAL[mark]:
        found = plan.choose(call)
        assert all(("Over classes" in loop) == (x.classes is not None) for x in found.forward)
        assert name.strip().replace(" ", "_").upper() == found.strategy.name
        again = found.strategy is RECOMPUTE_LOGITS and "hidden" in call.differentiated
        assert (
            1 + again + len(call.differentiated)
            == counts[0 if "kernel" in call.differentiated else -1]
        )


@pytest.mark.parametrize("chunk_size", [1, 7, 300, 1000])
@pytest.mark.parametrize("differentiated", [BOTH, HIDDEN, NONE])
def test_chunk_size_counts_tokens(chunk_size, differentiated):
    for tokens, reduced in np.ndindex(4, 2):
        sizes = ((8, 1024, 16_384, 4_000_000)[tokens], 4096, 50_257)
        call = _call(
            sizes, differentiated, reduced=bool(reduced), chunk_size=chunk_size, batch_size=4
        )
        found = plan.choose(call)
        assert found.strategy is not SAVE_DERIVATIVES
        for size in found.forward + found.backward:
            height, width = size.tokens or sizes[0], size.classes or sizes[2]
            assert height * width <= chunk_size * sizes[2]
            assert width >= 256  # or the products would be slow


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sizes", [SMALL, LARGE, (1024, 4096, 128_256), (4092, 4096, 50_257)])
def test_the_mean_traces_fewer_than_800_equations(sizes, dtype):
    shapes = (sizes[:2], dtype), (sizes[1:], dtype), (sizes[:1], "int32")
    step = jax.value_and_grad(partial(linear_cross_entropy, reduction="mean"), (0, 1))
    with jax.default_matmul_precision(None):
        program = jax.make_jaxpr(step)(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert len(list(equations(program))) < 800


def test_an_eager_call_saves_no_residual_that_its_strategy_does_not_read(rng):
    hidden, kernel, labels = _half(rng, 208)
    with jax.default_matmul_precision(None):
        _, pull_back = jax.vjp(partial(linear_cross_entropy, labels=labels), hidden, kernel)
    assert all(x.any() for x in jax.tree.leaves(pull_back) if x.size >= hidden.size)


def test_distillation_for_each_of_many_tokens_takes_six_products():
    heads = [jax.ShapeDtypeStruct(x, "float32") for x in ((16, 4), (4, 9), (16, 3), (3, 9))]
    step = jax.grad(lambda *args: (jaxops.linear_distillation_loss(*args) ** 2).sum(), (0, 1))
    assert jax.jit(step).lower(*heads).as_text().count("stablehlo.dot_general") == 6


@pytest.fixture
def settings(monkeypatch):
    """Makes the chunks tiny. Yields the strategies whose passes ran, in order."""
    tiny = ACCELERATOR._replace(fewest_tokens=45, tokens=45, most_tokens=45, logits=1)
    small = {"CPU": tiny, "ACCELERATOR": tiny, "_SMALL": 1, "_FEWEST_CLASSES": 48}
    for name, value in small.items():
        monkeypatch.setattr(plan, name, value)
    taken = []

    def noted(strategy, run_pass, *args):
        taken.append(strategy)
        return run_pass(*args)

    passes = {
        "backward_from_summary": RECOMPUTE_LOGITS,
        "forward_with_gradients": SAVE_GRADIENTS,
        "forward_with_derivatives": SAVE_DERIVATIVES,
    }
    for name, strategy in passes.items():
        monkeypatch.setattr(strategies, name, partial(noted, strategy, getattr(strategies, name)))
    jax.clear_caches()
    with jax.default_matmul_precision(None):
        yield taken
    jax.clear_caches()


#: The tokens on a device, the reduction, whether the kernel is trained, and the bfloat16 strategy.
CASES = {
    "sum of many": (416, "mean", True, SAVE_GRADIENTS),
    "each of many": (416, "none", True, RECOMPUTE_LOGITS),
    "sum of few": (208, "mean", True, SAVE_DERIVATIVES),
    "each of few": (208, "none", True, SAVE_DERIVATIVES),
    "each, frozen": (208, "none", False, SAVE_GRADIENTS),
}
FEATURES, CLASSES = 128, 202  # which no chunk divides, and which the engine pads in bfloat16


def _half(rng, tokens, classes=CLASSES):
    hidden, kernel = normal(rng, tokens, FEATURES), normal(rng, FEATURES, classes) / 12
    return jnp.bfloat16(hidden), jnp.bfloat16(kernel), rng.integers(classes, size=tokens)


def _assert_accurate(found, exact):
    close(found[0], exact[0], 2e-6, 0)
    assert relative_error(found[1:], exact[1:]) < 3e-3


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("precision", [None, "highest"])
@by_default(lambda precision, case, devices: not precision or (devices == 4) == ("sum" in case))
def test_each_strategy_is_accurate_under_a_mask(rng, settings, precision, case, devices):
    tokens, reduction, trains_kernel, strategy = CASES[case]
    hidden, kernel, labels = _half(rng, tokens * (1 if devices == 1 else 2))
    bias, weights = normal(rng, CLASSES), np.float32(rng.uniform(0.5, 2, len(labels)))
    split = None if devices == 1 else NamedSharding(mesh(data=2, model=2), P("data", "model"))
    options = {"softcap": 5.0, "z_loss": 0.01}

    def ours(where, hidden, kernel, bias):
        given = {"where": where, "weights": weights, "reduction": reduction, "bias": bias}
        hidden, junk = jnp.where(where[:, None], hidden, nan), jnp.where(where, labels, -7)
        return linear_cross_entropy(hidden, kernel, junk, **given, **options, logits_sharding=split)

    def stock(where, hidden, kernel, bias):
        losses = where * weights * head_cross_entropy(hidden, kernel, labels, bias, **options)
        return losses if reduction == "none" else losses.sum() / (where * weights).sum()

    def both(fun, where, *args):
        count = 3 if trains_kernel else 1
        return pull(
            lambda *differentiated: fun(where, *differentiated, *args[count:]), *args[:count]
        )

    step, exact = (jax.jit(partial(both, fun)) for fun in (ours, stock))
    for share in (0.2, 0.45, 1):  # `SAVE_DERIVATIVES` has a separate product for each
        where = rng.permutation(len(labels)) < share * len(labels)
        with jax.default_matmul_precision(precision):
            found = step(where, hidden, kernel, bias)
        with jax.enable_x64(True):
            expected = jax.tree.map(f64, exact(where, *map(f64, (hidden, kernel, bias))))
        _assert_accurate(found, expected)
    assert settings[-1] is (
        RECOMPUTE_LOGITS if precision and strategy is SAVE_DERIVATIVES else strategy
    )


IN_ONE_PASS = ["sum of many", "each of few", "each, frozen"]
ONE_PASS = pytest.mark.parametrize("case", IN_ONE_PASS)


def _stepper(case, labels, **options):
    """Our step and stock's on `(hidden, kernel, bias)`. The bias is not differentiated."""
    _, reduction, trains_kernel, _ = CASES[case]

    def step(fun, hidden, kernel, bias):
        if trains_kernel:
            return pull(lambda *args: fun(*args, labels, bias=bias), hidden, kernel)
        return pull(lambda hidden: fun(hidden, kernel, labels, bias=bias), hidden)

    def stock(*args, bias):
        return getattr(jnp, "mean" if reduction == "mean" else "asarray")(
            head_cross_entropy(*args, bias, label_smoothing=options.get("label_smoothing", 0))
        )

    def exact(*args):
        with jax.enable_x64(True):
            return jax.tree.map(f64, jax.jit(partial(step, stock))(*map(f64, args)))

    ours = partial(linear_cross_entropy, reduction=reduction, **options)
    return jax.jit(partial(step, ours)), exact


@pytest.mark.full
@each_once(case=IN_ONE_PASS, devices=[2, 1])
def test_one_pass_survives_logits_far_from_its_guess(rng, settings, case, devices):
    hidden, kernel, labels = _half(rng, CASES[case][0], 2 * CLASSES)
    split = None if devices == 1 else NamedSharding(mesh(model=2), P(None, "model"))
    ours, exact = _stepper(case, labels, logits_sharding=split)
    evaluate = jax.jit(lambda bias: linear_cross_entropy(hidden, kernel, labels, bias=bias))
    for height in (30, 60, 100, 1e4):
        bias = np.zeros(2 * CLASSES, np.float32)
        bias[[1, 3]] = height, height - 1  # neither is among the logits that the guess reads
        found, expected = ours(hidden, kernel, bias), exact(hidden, kernel, bias)
        close(found[0], expected[0], 2e-6, 1e-7 * height)
        assert relative_error(found[1:], expected[1:]) < 3e-3
        losses = run_in_float64(
            lambda *x: head_cross_entropy(*x[:2], labels, x[2]), hidden, kernel, bias
        )
        close(evaluate(bias), losses[0], 2e-6, 1e-7 * height)


@pytest.mark.full
@each_once(case=IN_ONE_PASS, devices=[1, 4])
def test_what_all_classes_share_cancels(rng, settings, case, devices):
    hidden, kernel, labels = _half(rng, CASES[case][0], 4096)
    split = None if devices == 1 else NamedSharding(mesh(model=4), P(None, "model"))
    ours, exact = _stepper(case, labels, logits_sharding=split)
    shared = hidden, kernel + jnp.bfloat16(normal(rng, FEATURES, 1)), np.zeros(4096, np.float32)
    _assert_accurate(ours(*shared), exact(*shared))


@pytest.mark.full
@ONE_PASS
def test_one_pass_keeps_small_losses(rng, settings, case):
    hidden, kernel, labels = _half(rng, CASES[case][0], 4096)
    ours, exact = _stepper(case, 0 * labels)
    confident = hidden, kernel, np.float32(25 * (np.arange(4096) == 0))
    found, expected = ours(*confident), exact(*confident)
    assert expected[0].max() < 1e-5
    close(found[0], expected[0], 1e-5, 0)
    assert relative_error(found[1:], expected[1:]) < 3e-3


@pytest.mark.full
@pytest.mark.parametrize("case", ["sum of many", "sum of few"])
def test_a_kernel_of_zeros_rounds_every_label_alike(rng, settings, case):
    hidden, kernel, labels = _half(rng, CASES[case][0], 258)  # bfloat16 has no 257
    ours, exact = _stepper(case, labels)
    args = hidden, 0 * kernel, np.zeros(258, np.float32)
    assert relative_error(ours(*args)[2], [exact(*args)[2]]) < 3e-3


@pytest.mark.full
@pytest.mark.parametrize("case", ["sum of many", "each of many", "each, frozen"])
@pytest.mark.parametrize("devices", [1, 4])
@by_default(lambda case, devices: devices == 1 or case == "sum of many")
def test_smoothing_in_one_pass(rng, settings, case, devices):
    tokens, reduction, trains_kernel, strategy = CASES[case]
    hidden, kernel, labels = _half(rng, tokens * (1 if devices == 1 else 2), 190)
    if strategy is SAVE_GRADIENTS:  # as in the test of what all classes share
        kernel += jnp.bfloat16(normal(rng, FEATURES, 1) / 4)
    bias, where, labels = normal(rng, 190), rng.uniform(size=len(labels)) < 0.8, labels | 1
    split = None if devices == 1 else NamedSharding(mesh(data=2, model=2), P("data", "model"))
    options = {"label_smoothing": 0.3, "z_loss": 1e-3}

    def ours(hidden, kernel=kernel, bias=bias):
        """The even classes are masked, and padding follows."""
        kernel = jnp.pad(kernel, [(0, 0), (0, 12)], constant_values=nan)
        bias = jnp.pad(jnp.asarray(bias).at[::2].set(-inf), (0, 12))
        given = {"bias": bias, "where": where, "reduction": reduction, "logits_sharding": split}
        hidden = jnp.where(where[:, None], hidden, nan)
        return linear_cross_entropy(hidden, kernel, labels, num_classes=190, **given, **options)

    def stock(hidden, kernel, bias):
        odd = kernel[:, 1::2], labels // 2, bias[1::2]
        losses = where * head_cross_entropy(hidden, *odd, **options)
        return losses if reduction == "none" else losses.sum() / where.sum()

    found = run(ours, *(hidden, kernel, bias)[: 3 if trains_kernel else 1])
    _assert_accurate(found, run_in_float64(stock, hidden, kernel, bias)[: len(found)])
    assert settings[-1] is strategy


@pytest.mark.full
@each_once(dtype=["int8", "float8_e4m3fn"], reduction=["none", "mean"])
def test_a_kernel_of_one_byte(rng, settings, monkeypatch, dtype, reduction):
    monkeypatch.setattr(plan, "_is_copied", lambda *_: True)
    monkeypatch.setattr(plan, "_MOST_UNROLLED", 0)
    hidden, kernel, labels = _half(rng, 416)
    hidden, kernel = hidden / 256, (256 * kernel).astype(dtype)

    def stock(hidden):
        losses = head_cross_entropy(hidden, f64(kernel), labels)
        return losses if reduction == "none" else losses.mean()

    found = run(lambda x: linear_cross_entropy(x, kernel, labels, reduction=reduction), hidden)
    _assert_accurate(found, run_in_float64(stock, hidden))


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "smoothing"),
    [("sum of many", 0), ("each of few", 0), ("each, frozen", 0), ("sum of many", 0.1)],
)
def test_one_pass_at_the_edges(rng, settings, case, smoothing):
    tokens, reduction, trains_kernel, _ = CASES[case]
    hidden, kernel, labels = _half(rng, tokens)
    bias = np.where(np.arange(CLASSES) % 2 == 0, -inf, 0).astype(np.float32)

    @jax.jit
    def step(hidden, labels, weights, bias):
        def loss(hidden, differentiated):
            options = {"bias": bias, "weights": weights, "reduction": reduction}
            options |= {"label_smoothing": smoothing}
            return linear_cross_entropy(
                hidden, differentiated if trains_kernel else kernel, labels, **options
            )

        return pull(loss, hidden, kernel)[1:]

    labels, unused = labels | 1, np.float32(np.arange(tokens) > 0)
    expected = step(hidden, labels, unused, bias)
    assert all(np.isfinite(f64(x)).all() for x in expected)
    equal(expected[1][:, ::2], np.zeros((FEATURES, CLASSES // 2)))
    for spoiled in ((hidden.at[0].set(nan), labels), (hidden, np.r_[CLASSES, labels[1:]])):
        found = step(*spoiled, unused, bias)
        # A chunk that runs again rounds its exponentials differently.
        assert (
            relative_error(
                found[: 1 + trains_kernel], list(map(f64, expected[: 1 + trains_kernel]))
            )
            < 5e-3
        )
        dhidden, dkernel = map(f64, step(*spoiled, 1 + unused, bias))
        assert np.isnan(dhidden).any(1).tolist() == (unused == 0).tolist()
        assert np.isnan(dkernel[:, 1::2]).all() == trains_kernel
    for gradient in step(hidden, labels, unused, np.full_like(bias, -inf)):
        equal(gradient, np.zeros(gradient.shape))


@pytest.mark.full
@pytest.mark.parametrize("fields", [[0], [1], [0, 1, 2]], ids=["log_prob", "entropy", "all"])
@pytest.mark.parametrize("trains_kernel", [True, False])
def test_statistics_make_logits_again_only_beyond_log_prob(rng, settings, fields, trains_kernel):
    hidden, kernel, labels = _half(rng, 208)

    def mixed(fun, hidden, differentiated):
        stats = fun(
            hidden,
            differentiated if trains_kernel else kernel.astype(hidden.dtype),
            labels,
            temperature=0.7,
        )
        return sum(stats[i] for i in fields)

    found = run(partial(mixed, jaxops.linear_token_stats), hidden, kernel)
    assert settings[-1] is (
        (SAVE_DERIVATIVES if trains_kernel else SAVE_GRADIENTS)
        if fields == [0]
        else RECOMPUTE_LOGITS
    )
    exact = run_in_float64(partial(mixed, token_stats), hidden, kernel)
    close(found[0], exact[0], 1e-5, 1e-5)
    assert relative_error(found[1 : 2 + trains_kernel], exact[1 : 2 + trains_kernel]) < 3e-3


@pytest.mark.full
def test_a_frozen_student_forms_its_gradient_for_each_token(rng, settings):
    (hidden, kernel, _), teacher = _half(rng, 208), _half(rng, 208)[:2]
    found = run(lambda x: jaxops.linear_distillation_loss(x, kernel, *teacher), hidden)
    assert settings[-1] is SAVE_GRADIENTS
    exact = run_in_float64(partial(distillation, "kl"), hidden, kernel, *teacher)
    close(found[0], exact[0], 1e-5, 0)
    assert relative_error(found[1], [exact[1]]) < 3e-3


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_any_loss_under_each_strategy(rng, settings, case):
    tokens, reduction, trains_kernel, strategy = CASES[case]
    hidden, kernel, labels = _half(rng, tokens)
    where, gains = rng.uniform(size=tokens) < 0.4, normal(rng, tokens)

    def fun(logits, labels, gains):
        return gains * cross_entropy(logits, labels)

    def ours(hidden, kernel):
        options = {"where": where, "reduction": reduction, "num_classes": 190}
        junk = np.where(where, gains, nan)
        return jaxops.linear_loss(
            fun, hidden, kernel.at[:, 190:].set(nan), labels % 190, junk, **options
        )

    def stock(hidden, kernel):
        losses = where * fun(hidden @ kernel[:, :190], labels % 190, gains)
        return losses if reduction == "none" else losses.sum() / where.sum()

    found = run(ours, hidden, kernel) if trains_kernel else run(lambda x: ours(x, kernel), hidden)
    exact = run_in_float64(stock, hidden, kernel)
    close(found[0], exact[0], 1e-5, 1e-6)
    assert relative_error(found[1:], exact[1 : len(found)]) < 3e-3
    assert settings[-1] is strategy


@pytest.mark.full
@pytest.mark.parametrize(("reduction", "share"), [("mean", None), ("none", None), ("none", 0.2)])
@pytest.mark.parametrize("any_loss", [False, True])
def test_saved_derivatives_are_padded_to_aligned_tokens(rng, settings, reduction, share, any_loss):
    hidden, kernel = jnp.bfloat16(normal(rng, 523, 256)), jnp.bfloat16(normal(rng, 256, 80) / 16)
    labels, where = rng.integers(80, size=523), share and rng.uniform(size=523) < share
    op = partial(jaxops.linear_loss, cross_entropy) if any_loss else linear_cross_entropy
    ours = partial(run, lambda *x: op(*x, labels, where=where, reduction=reduction))

    def stock(*args):
        losses = head_cross_entropy(*args, labels) * (1 if where is None else where)
        return losses if reduction == "none" else losses.mean()

    _assert_accurate(ours(hidden, kernel), run_in_float64(stock, hidden, kernel))
    assert settings[-1] is SAVE_DERIVATIVES
    assert "bf16[576,80]" in str(jax.make_jaxpr(ours)(hidden, kernel))


@pytest.mark.full
@ONE_PASS
def test_one_pass_beside_padding(rng, settings, case):
    hidden, kernel, labels = _half(rng, CASES[case][0], 190)
    (ours, _), (_, exact) = _stepper(case, labels, num_classes=190), _stepper(case, labels)
    padded = jnp.pad(kernel, [(0, 0), (0, 12)], constant_values=nan)
    y, dhidden, *dkernel = ours(hidden, padded, np.zeros(202, np.float32))
    expected = exact(hidden, kernel, np.zeros(190, np.float32))
    _assert_accurate((y, dhidden, *(x[:, :190] for x in dkernel)), expected)


@pytest.mark.full
@each_once(case=IN_ONE_PASS, transform=["second", "vmap", "forward"])
def test_one_pass_composes_with_transforms(rng, settings, case, transform):
    tokens, reduction, trains_kernel, _ = CASES[case]
    hidden, kernel, labels = _half(rng, tokens + 8)
    direction = _half(rng, tokens + 8)[:2]

    def transformed(fun, hidden, kernel):
        def loss(*args):
            y = fun(*args)
            return (y * y * cotangent(y)).sum()

        gradient = jax.grad(loss, (0, 1) if trains_kernel else (0,))
        if transform == "vmap":
            return jax.vmap(gradient, (0, None))(jnp.stack([hidden, -hidden]), kernel)
        along = tuple(x.astype(hidden.dtype) for x in direction)
        if transform == "forward":
            return jax.jvp(jaxops.forward_mode(fun), (hidden, kernel), along)[1]
        return jax.grad(lambda *x: jnp.vdot(gradient(*x)[0], along[0]), (0, 1))(hidden, kernel)

    def stock(*args):
        losses = head_cross_entropy(*args, labels)
        return losses.mean() if reduction == "mean" else losses

    ours = partial(linear_cross_entropy, labels=labels, reduction=reduction)
    found = jax.jit(partial(transformed, ours))(hidden, kernel)
    with jax.enable_x64(True):
        exact = jax.tree.leaves(jax.jit(partial(transformed, stock))(f64(hidden), f64(kernel)))
        exact = list(map(f64, exact))
    # Other derivatives than the first gradient round to bfloat16 several times more.
    assert relative_error(found, exact) < (3e-3 if transform == "vmap" else 2e-2)


def test_one_call_may_be_differentiated_in_several_ways(rng):
    hidden, kernel, labels = normal(rng, 12, 3), normal(rng, 3, 7), rng.integers(7, size=12)

    def both(loss, hidden, differentiated):
        return loss(hidden, differentiated) * loss(
            hidden, jax.lax.stop_gradient(differentiated)
        ) + loss(jax.lax.stop_gradient(hidden), differentiated)

    ours = jax.jit(partial(linear_cross_entropy, labels=labels, reduction="mean"))
    expected = run(partial(both, lambda *x: head_cross_entropy(*x, labels).mean()), hidden, kernel)
    close(run(partial(both, ours), hidden, kernel), expected)


@pytest.mark.parametrize(
    "precision", ["highest", "high", "F32_F32_F32", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3"]
)
def test_the_precision_of_the_call_holds_for_its_backward_pass(rng, settings, precision):
    hidden, kernel, labels = _half(rng, 208)
    exact = jax.default_matmul_precision(precision)(partial(linear_cross_entropy, labels=labels))
    program = jax.make_jaxpr(partial(pull, exact))(hidden, kernel)
    assert set(settings) == {RECOMPUTE_LOGITS}
    products = [eqn for eqn in equations(program) if eqn.primitive.name == "dot_general"]
    assert all(precision.upper() in str(eqn.params["precision"]) for eqn in products)
    assert any(eqn.invars[0].aval.dtype == jnp.float32 for eqn in products)


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(("op", "reduction"), [("cross entropy", "none"), ("any loss", "sum")])
def test_no_derivative_reads_the_padding(rng, op, reduction):
    labels = rng.integers(4, size=7)
    ours, stock = {
        "cross entropy": (
            partial(linear_cross_entropy, labels=labels),
            lambda hidden, kernel, bias: head_cross_entropy(hidden, kernel, labels, bias),
        ),
        "any loss": (
            partial(jaxops.linear_loss, lambda x: jnp.sin(x).sum(1)),
            lambda hidden, kernel, bias: jnp.sin(hidden @ kernel + bias).sum(1),
        ),
    }[op]

    def padded(hidden, kernel, bias):
        kernel, bias = (jnp.concatenate([x, nan * x], -1) for x in (kernel, bias))
        options = {"reduction": reduction, "num_classes": 4, "chunk_size": 5}
        return ours(hidden, kernel, bias=bias, **options).sum()

    def derivatives(loss, hidden, kernel, bias):
        args = hidden, kernel, bias
        curvature = jax.jvp(jax.grad(lambda x, *rest: loss(x, *rest) ** 2), args, args)[1]
        return jax.jvp(jaxops.forward_mode(loss), args, args)[1], curvature

    args = normal(rng, 7, 2), normal(rng, 2, 4), normal(rng, 4)
    losses = padded, lambda *args: stock(*args).sum()
    close(*(jax.jit(partial(derivatives, loss))(*args) for loss in losses), 1e-4, 1e-4)


@pytest.mark.full
def test_unrolled_loops(rng, monkeypatch):
    monkeypatch.setattr(plan, "_is_copied", lambda call, on: on.copies_kernel)
    monkeypatch.setattr(plan, "_SMALL", 1)
    monkeypatch.setattr(plan, "_FEWEST_CLASSES", 6)
    hidden, table, labels = normal(rng, 23, 4), normal(rng, 19, 4), rng.integers(19, size=23)
    for reduction, where in (("sum", None), ("none", labels > 5)):

        def ours(hidden, table, reduction=reduction, where=where):
            options = {"reduction": reduction, "where": where, "chunk_size": 6}
            return linear_cross_entropy(hidden, table.T, labels, **options).sum()

        def stock(hidden, table, where=where):
            return head_cross_entropy(hidden, table.T, labels).sum(where=where)

        expected = run(stock, hidden, table)
        close(run(ours, hidden, table), expected, 1e-4, 1e-5)
        close(run(partial(ours, table=table), hidden), expected[:2], 1e-4, 1e-5)


@pytest.mark.full
def test_the_padding_of_saved_derivatives_is_not_taken_for_mixing(settings):
    def inner(logits):
        return linear_cross_entropy(jnp.bfloat16(logits), jnp.ones((256, 8), jnp.bfloat16), 0)

    losses = jax.jit(partial(jaxops.linear_loss, inner))(jnp.ones((523, 2)), jnp.zeros((2, 256)))
    close(losses, np.full(523, np.log(8)))
