import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.chunked import stock_linear_loss
from benchmarks.hlo_cost import cost
from jaxops import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_loss,
    linear_token_stats,
    softmax_contrastive_loss,
)
from jaxops._src.fused_losses.likelihood import Likelihood
from tests.helpers import close, each_once, mesh, nan, normal, pull, run
from tests.table import clip_loss, head_cross_entropy

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.full]

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}
LOOSE = (1e-4, 1e-5)


@pytest.fixture
def batch(rng):
    return normal(rng, 16, 6), normal(rng, 6, 28), normal(rng, 28), rng.integers(28, size=16)


def _ours(hidden, kernel, bias, labels, **options):
    return linear_cross_entropy(
        hidden, kernel, labels, bias=bias, chunk_size=3, **OPTIONS, **options
    )


def _stock(hidden, kernel, bias, labels):
    return head_cross_entropy(hidden, kernel, labels, bias, **OPTIONS)


def _run(fun, batch):
    """The results of a step, and the collectives in its compiled program."""
    step = jax.jit(lambda *args: pull(lambda *floats: fun(*floats, args[3]), *args[:3]))
    compiled = step.lower(*batch).compile()
    moves = re.findall(r"\b(all-gather|all-to-all|collective-permute)", compiled.as_text())
    return compiled(*batch), moves


@each_once(kind=["Auto", "Explicit"], reduction=["none", "mean"])
def test_sharded_tokens_are_not_gathered(batch, kind, reduction):
    devices = mesh(kind, data=4)
    specs = (P("data"), P(), P(), P("data"))
    placed = [
        jax.device_put(x, NamedSharding(devices, s)) for x, s in zip(batch, specs, strict=True)
    ]
    with jax.set_mesh(devices):
        found, moves = _run(partial(_ours, reduction=reduction), placed)
    stock = _stock if reduction == "none" else lambda *args: _stock(*args).mean()
    close(found, _run(stock, batch)[0], *LOOSE)
    assert moves == []


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_kernel_that_jit_splits_stays_in_place(batch, reduction):
    devices = mesh(data=2, model=2)
    specs = (P("data"), P(None, "model"), P("model"), P("data"))
    found, moves = _run(
        partial(_ours, reduction=reduction, logits_sharding=P("data", "model")),
        [jax.device_put(x, NamedSharding(devices, s)) for x, s in zip(batch, specs, strict=True)],
    )
    stock = _stock if reduction == "none" else lambda *args: _stock(*args).mean()
    close(found, _run(stock, batch)[0], *LOOSE)
    assert moves == []


def test_a_sum_over_shards_of_tokens(batch):
    @partial(
        jax.shard_map, mesh=mesh(data=4), in_specs=(P("data"), P(), P(), P("data")), out_specs=P()
    )
    def total(*args):
        return jax.lax.psum(_ours(*args, reduction="sum"), "data")

    found, moves = _run(total, batch)
    close(found, _run(lambda *args: _stock(*args).sum(), batch)[0], *LOOSE)
    assert moves == []


def _split_vocabulary(data, model, check_vma=True, **options):
    return jax.shard_map(
        partial(_ours, vocab_axis_name="model", **options),
        mesh=mesh(data=data, model=model),
        in_specs=(P("data"), P(None, "model"), P("model"), P("data")),
        out_specs=P() if "reduction" in options else P("data"),
        check_vma=check_vma,
    )


@pytest.mark.parametrize(
    ("data", "model", "check_vma"), [(1, 4, True), (2, 2, True), (2, 2, False)]
)
def test_a_split_vocabulary_matches_one_device(batch, data, model, check_vma):
    found, moves = _run(_split_vocabulary(data, model, check_vma), batch)
    close(found, _run(_stock, batch)[0], *LOOSE)
    assert moves == []


def _other_loss(name, hidden, kernel, bias, labels, **options):
    options |= {"where": labels > 8, "chunk_size": 3}
    if name == "distillation":
        return linear_distillation_loss(hidden, kernel, hidden[:, :2], kernel[2:4], **options)
    stats = linear_token_stats(hidden, kernel, labels, bias=bias, **options)
    return stats.log_prob + stats.entropy + stats.prediction.astype(float)


@pytest.mark.parametrize("name", ["statistics", "distillation"])
def test_the_other_losses_with_a_split_vocabulary(batch, name):
    fun = partial(_other_loss, name)
    split = jax.shard_map(
        partial(fun, vocab_axis_name="model"),
        mesh=mesh(data=2, model=2),
        in_specs=(P("data"), P(None, "model"), P("model"), P("data")),
        out_specs=P("data"),
    )
    close(_run(split, batch)[0], _run(fun, batch)[0], *LOOSE)


def test_a_split_vocabulary_under_vmap(batch):
    def mapped(hidden, kernel, bias):
        part = partial(_ours, hidden, labels=batch[3], vocab_axis_name="model", reduction="mean")
        return jax.vmap(part, (1, 0), None, "model")(kernel.reshape(6, 4, 7), bias.reshape(4, 7))

    close(run(mapped, *batch[:3]), _run(lambda *args: _stock(*args).mean(), batch)[0], *LOOSE)


def test_labels_of_a_split_vocabulary_are_checked_against_the_whole(batch):
    labels = np.array([27, 28, -1, -100] * 4)
    losses = jax.jit(_split_vocabulary(1, 4, ignore_index=-100))(*batch[:3], labels)
    close(losses[:4], [_stock(*batch[:3], labels)[0], nan, nan, 0])


def test_a_training_step_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.two_processes", address]
    workers = [
        subprocess.Popen(
            [*command, str(rank)], cwd=Path(__file__).parents[2], text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )
        for rank in range(2)
    ]  # fmt: skip
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, output in zip(workers, outputs, strict=True):
        assert worker.returncode == 0, output
        assert "the step matches one device" in output


KERNELS = {
    "data parallel": ({"data": 4, "model": 1}, P()),
    "FSDP": ({"data": 4, "model": 1}, P("data")),
    "FSDP over classes": ({"data": 4, "model": 1}, P(None, "data")),
    "tensor parallel": ({"data": 1, "model": 4}, P(None, "model")),
    "both": ({"data": 2, "model": 2}, P("data", "model")),
    "split features": ({"data": 2, "model": 2}, P("model")),
}


def _placed(devices, specs, *arrays):
    return [
        jax.device_put(x, NamedSharding(devices, s)) for x, s in zip(arrays, specs, strict=True)
    ]


@each_once(layout=list(KERNELS), kind=["Auto", "Explicit"])
def test_any_layout_needs_neither_the_argument_nor_a_context(rng, kind, layout):
    sizes, spec = KERNELS[layout]
    args = normal(rng, 4, 6, 4), normal(rng, 4, 28), normal(rng, 28), rng.integers(28, size=(4, 6))
    placed = _placed(mesh(kind, **sizes), (P("data"), spec, P(), P("data")), *args)

    def ours(*args):
        return _ours(*args, where=args[3] > 5, reduction="mean")

    found, _ = _run(ours, placed)
    close(found, _run(lambda *x: _stock(*x).mean(where=x[3] > 5), args)[0], *LOOSE)
    if kind == "Explicit":
        assert found[2].sharding.is_equivalent_to(placed[1].sharding, 2)


@each_once(layout=["data parallel", "FSDP", "tensor parallel", "both"], kind=["Explicit", "Auto"])
def test_three_products_and_about_the_traffic_of_stock(kind, layout):
    sizes, spec = KERNELS[layout]
    devices = mesh(kind, **sizes)
    logits = P("data", None, "model")
    shapes = [
        ((8, 1024, 256), "f4", P("data")),
        ((256, 8192), "f4", spec),
        ((8, 1024), "i4", P("data")),
    ]
    args = [jax.ShapeDtypeStruct(*x[:2], sharding=NamedSharding(devices, x[2])) for x in shapes]
    given = logits if kind == "Auto" and sizes["model"] > 1 else None

    def compiled(fun):
        shardings = NamedSharding(devices, P()), (args[0].sharding, args[1].sharding)
        step = jax.jit(jax.value_and_grad(fun, (0, 1)), out_shardings=shardings)
        return step.lower(*args)

    ours = compiled(partial(linear_cross_entropy, reduction="mean", logits_sharding=given))
    stock = compiled(lambda *args: stock_linear_loss(*args, logits_sharding=logits).mean())
    assert ours.as_text().count("stablehlo.dot_general") == 3
    sent = [cost(each.compile().as_text(), "gpu").bytes_sent for each in (ours, stock)]
    assert 0 < sent[0] <= 1.25 * sent[1]


@each_once(kind=[None, "Auto", "Explicit"], reduction=["none", "sum"])
def test_each_device_skips_its_own_masked_tokens(rng, monkeypatch, kind, reduction):
    backward, calls = Likelihood.backward, []

    def counted(self, g, *args):
        jax.debug.callback(lambda _: calls.append(1), g.losses)
        return backward(self, g, *args)

    monkeypatch.setattr(Likelihood, "backward", counted)
    jax.clear_caches()

    @jax.jit
    @jax.grad
    def gradient(hidden, where):
        options = {"where": where, "reduction": reduction, "chunk_size": 4}
        return linear_cross_entropy(hidden, np.ones((2, 4), np.float32), 0, **options).sum()

    index = np.arange(48)
    for where, chunks in ((index >= 0, 12), (index % 3 == 0, 4), (index % 48 < 3, 1)):
        args = normal(rng, 48, 2), where
        calls.clear()
        gradient(*(_placed(mesh(kind, data=4), [P("data")] * 2, *args) if kind else args))
        jax.effects_barrier()
        assert len(calls) == chunks
    jax.clear_caches()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_reduced_kernel_gets_a_gradient_that_is_not_summed_yet(batch, reduction):
    devices = mesh("Explicit", data=2, model=2)
    specs = (P("data"), P(None, "model", reduced={"data"}), P("model", reduced={"data"}), P("data"))

    @jax.jit
    def step(*args):
        args = list(map(jax.reshard, args, specs))
        y, dhidden, *by_class = pull(lambda *x: _ours(*x, args[3], reduction=reduction), *args[:3])
        assert [jax.typeof(x).sharding.spec.unreduced for x in by_class] == [{"data"}] * 2
        return y, dhidden, *(jax.reshard(x, P()) for x in by_class)

    with jax.set_mesh(devices):
        found = step(*batch)
    stock = _stock if reduction == "none" else lambda *args: _stock(*args).mean()
    close(found, _run(stock, batch)[0], *LOOSE)


@pytest.mark.parametrize("name", ["statistics", "distillation"])
def test_the_other_losses_take_the_sharding_of_their_logits(batch, name):
    fun = partial(_other_loss, name)
    split = NamedSharding(mesh(data=2, model=2), P("data", "model"))
    close(_run(partial(fun, logits_sharding=split), batch)[0], _run(fun, batch)[0], *LOOSE)


def _odd(batch):
    return [batch[0][:15], batch[1][:, :27], batch[2][:27], batch[3][:15] % 27]


@pytest.mark.oldest
@pytest.mark.parametrize(("kind", "reduction"), [("Auto", "none"), ("Explicit", "mean")])
def test_axes_that_do_not_divide_are_padded(batch, kind, reduction):
    ours = partial(_ours, reduction=reduction, logits_sharding=P("data", "model"))
    with jax.set_mesh(mesh(kind, data=2, model=2)):
        found = _run(ours, _odd(batch))[0]
    stock = _stock if reduction == "none" else lambda *args: _stock(*args).mean()
    close(found, _run(stock, _odd(batch))[0], *LOOSE)


@pytest.mark.parametrize("name", ["statistics", "distillation"])
def test_the_other_losses_are_padded_too(batch, name):
    fun = partial(_other_loss, name)
    split = NamedSharding(mesh(data=2, model=2), P("data", "model"))
    found = _run(partial(fun, logits_sharding=split), _odd(batch))[0]
    close(found, _run(fun, _odd(batch))[0], *LOOSE)


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_odd_number_of_pairs(rng, symmetric):
    def stock(a, b):
        return clip_loss(a, b, 2) if symmetric else head_cross_entropy(2 * a, b.T, np.arange(7))

    pairs = normal(rng, 7, 3), normal(rng, 7, 3)
    with jax.set_mesh(mesh(data=4)):
        found = run(partial(softmax_contrastive_loss, scale=2, symmetric=symmetric), *pairs)
    close(found, run(stock, *pairs), *LOOSE)


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_function_never_sees_a_padded_token(rng, kind):
    hidden, kernel, gains = normal(rng, 6, 3), normal(rng, 3, 8), 1 + normal(rng, 6) ** 2
    keys = jax.random.split(jax.random.key(0), 6)

    def fun(logits, gains, keys):
        noise = jax.vmap(jax.random.uniform)(keys)
        return jax.nn.logsumexp(logits, 1) * noise / gains

    def ours(hidden, kernel, gains):
        return linear_loss(fun, hidden, kernel, gains, keys, logits_sharding=P("data", "model"))

    devices = mesh(kind, data=2, model=2)
    with jax.set_mesh(devices):
        found = run(ours, *_placed(devices, (P("data"), P(), P("data")), hidden, kernel, gains))
    close(found, run(lambda x, w, gains: fun(x @ w, gains, keys), hidden, kernel, gains), *LOOSE)


def test_shifted_positions_stay_on_their_devices():
    devices = mesh(data=4)
    shapes = [
        ((1, 4096, 256), "f4", P(None, "data")),
        ((256, 1024), "f4", P()),
        ((1, 4096), "i4", P(None, "data")),
    ]
    args = [jax.ShapeDtypeStruct(*x[:2], sharding=NamedSharding(devices, x[2])) for x in shapes]

    def sent(fun):
        step = jax.value_and_grad(lambda x, w, labels: fun(x[:, :-1], w, labels[:, 1:]), (0, 1))
        shardings = NamedSharding(devices, P()), (args[0].sharding, args[1].sharding)
        text = jax.jit(step, out_shardings=shardings).lower(*args).compile().as_text()
        return cost(text, "gpu").bytes_sent

    ours = sent(partial(linear_cross_entropy, reduction="mean"))
    assert 0 < ours <= 1.01 * sent(lambda *args: stock_linear_loss(*args).mean())


@each_once(kind=["Auto", "Explicit"], reduction=["none", "sum"])
def test_a_shard_map_that_takes_only_some_axes(batch, kind, reduction):
    devices, specs = mesh(kind, data=2, model=2), (P("data"), P(), P(), P("data"))
    placed = _placed(devices, (P("data"), P(None, "model"), P("model"), P("data")), *batch)

    @partial(jax.shard_map, in_specs=specs, out_specs=P(), axis_names={"data"})
    def total(*args):
        return jax.lax.psum(_ours(*args, reduction=reduction).sum(), "data")

    with jax.set_mesh(devices):
        found = _run(total, placed)[0]
    close(found, _run(lambda *args: _stock(*args).sum(), batch)[0], *LOOSE)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "between", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "checkpoint"]
)
@pytest.mark.parametrize("name", [None, "data"])
def test_a_batch_axis_that_is_split_stays_in_place(batch, between, name):
    hidden, kernel, bias, labels = batch
    batched = hidden.reshape(2, 8, 6), kernel, bias, labels.reshape(2, 8)
    placed = _placed(mesh(data=2), (P("data"), P(), P(), P("data")), *batched)
    found, moves = _run(jax.vmap(between(_ours), (0, None, None, 0), spmd_axis_name=name), placed)
    close(found, _run(_stock, batched)[0], *LOOSE)
    assert moves == []
    assert found[0].sharding.is_equivalent_to(placed[3].sharding, 2)


def test_few_tokens_leave_each_device_a_share_of_the_kernel(rng):
    args = normal(rng, 8, 64), normal(rng, 64, 1024), normal(rng, 1024), rng.integers(1024, size=8)
    placed = _placed(mesh(data=4), (P("data"), P(None, "data"), P("data"), P("data")), *args)

    def step(*args):
        ours = partial(linear_cross_entropy, labels=args[3], reduction="mean")
        return pull(lambda hidden, kernel, bias: ours(hidden, kernel, bias=bias), *args[:3])

    expected = run(lambda x, w, bias: head_cross_entropy(x, w, args[3], bias).mean(), *args[:3])
    compiled = jax.jit(step).lower(*placed).compile()
    close(compiled(*placed), expected, *LOOSE)
    assert "[64,1024]" not in compiled.as_text()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("data", TypeError, "be a PartitionSpec"),
        (P(None, None, "data"), ValueError, "have at most the 2 axes"),
        (P("rows"), ValueError, "name axes of the mesh"),
        (P("data", "data"), ValueError, "name axes .* at most once"),
    ],
)
def test_a_sharding_that_does_not_fit(batch, given, error, message):
    with (
        jax.set_mesh(mesh(data=2)),
        pytest.raises(error, match=f"`logits_sharding` must {message}"),
    ):
        _ours(*batch, logits_sharding=given)


def test_a_partition_spec_needs_a_mesh_and_a_named_sharding_the_same_one(batch):
    with pytest.raises(ValueError, match=r"must be a NamedSharding .*`jax.set_mesh`"):
        _ours(*batch, logits_sharding=P("data"))
    other = NamedSharding(mesh(rows=2), P("rows"))
    with jax.set_mesh(mesh(data=2)), pytest.raises(ValueError, match="on the mesh of the call"):
        _ours(*batch, logits_sharding=other)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("model", "chunk_size"), [(1, 3), (1, None), (2, 3)])
def test_masked_batch_elements_along_an_explicit_axis(batch, reduction, model, chunk_size):
    hidden, kernel, bias, labels = batch
    batched = hidden.reshape(2, 8, 6), kernel, bias, labels.reshape(2, 8)
    devices = mesh("Explicit", data=2, **({"model": 2} if model == 2 else {}))
    classes = "model" if model == 2 else None
    placed = _placed(devices, (P("data"), P(None, classes), P(classes), P("data")), *batched)

    def ours(hidden, kernel, bias, labels):
        options = {"where": labels > 8, "reduction": reduction, "chunk_size": chunk_size}
        return linear_cross_entropy(hidden, kernel, labels, bias=bias, **OPTIONS, **options)

    def stock(*args):
        losses = (args[3] > 8) * _stock(*args)
        return losses if reduction == "none" else losses.sum() / (args[3] > 8).sum()

    with jax.set_mesh(devices):
        found = _run(jax.vmap(ours, (0, None, None, 0)), placed)[0]
    close(found, _run(jax.vmap(stock, (0, None, None, 0)), batched)[0], *LOOSE)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_arrays_in_an_eager_call_and_in_a_closure(batch, kind):
    placed = _placed(mesh(kind, data=4), (P("data"), P(), P(), P("data")), *batch)
    close(_ours(*placed), _stock(*batch), *LOOSE)
    close(jax.jit(lambda: _ours(*placed))(), _stock(*batch), *LOOSE)
