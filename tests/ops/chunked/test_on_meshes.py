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

from benchmarks.table import linear_loss
from jaxops import linear_cross_entropy, linear_distillation_loss, linear_token_stats
from tests.helpers import close, mesh, nan, normal, pull, run

pytestmark = pytest.mark.usefixtures("quick_compile")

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
    return linear_loss(hidden, kernel, labels, bias, **OPTIONS)


def _run(fun, batch):
    """The results of a step, and the collectives in its compiled program."""
    step = jax.jit(lambda *args: pull(lambda *floats: fun(*floats, args[3]), *args[:3]))
    compiled = step.lower(*batch).compile()
    moves = re.findall(r"\b(all-gather|all-to-all|collective-permute)", compiled.as_text())
    return compiled(*batch), moves


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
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
        partial(_ours, reduction=reduction),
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


@pytest.mark.parametrize("name", ["statistics", "distillation"])
def test_the_other_losses_with_a_split_vocabulary(batch, name):
    def fun(hidden, kernel, bias, labels, **options):
        options |= {"where": labels > 8, "chunk_size": 3}
        if name == "distillation":
            return linear_distillation_loss(hidden, kernel, hidden[:, :2], kernel[2:4], **options)
        stats = linear_token_stats(hidden, kernel, labels, bias=bias, **options)
        return stats.log_prob + stats.entropy + stats.prediction.astype(float)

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
            [*command, str(rank)], cwd=Path(__file__).parents[3], text=True,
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
