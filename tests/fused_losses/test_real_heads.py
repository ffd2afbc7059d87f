"""Kernels with padding after their last class."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests import table
from tests.helpers import (
    by_default,
    close,
    mesh,
    nan,
    normal,
    run,
    run_in_float64,
    temporaries,
    workspace,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

CLASSES, LOOSE = 117, (1e-4, 1e-5)
LABELS = np.arange(12) * 10 + 6  # up to the last class


def _padded(x, width):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - CLASSES)], constant_values=nan)


def _mean_of_all(logits, labels):
    return logits.mean(-1) * labels


#: Ours and the reference, as `(hidden, kernel, labels, bias=)`.
LOSSES = {
    "smoothing": [
        partial(f, label_smoothing=0.2, z_loss=0.1, softcap=3.0)
        for f in (jaxops.linear_cross_entropy, table.head_cross_entropy)
    ],
    "mean": [
        partial(jaxops.linear_cross_entropy, reduction="mean"),
        lambda *args, bias: table.head_cross_entropy(*args, bias).mean(),
    ],
    "statistics": [
        lambda *args, f=f, **options: sum(map(jnp.float32, f(*args, **options)))
        for f in (jaxops.linear_token_stats, table.token_stats)
    ],
    "any loss": [
        partial(jaxops.linear_loss, _mean_of_all),
        lambda hidden, kernel, labels, bias: _mean_of_all(hidden @ kernel + bias, labels),
    ],
}


@pytest.fixture
def head(rng):
    return normal(rng, 12, 4), normal(rng, 4, CLASSES), normal(rng, CLASSES)


def _both(loss, head, width=128, place=lambda x: x, **options):
    ours, stock = (
        lambda hidden, kernel, bias, f=f, **more: f(hidden, kernel, LABELS, bias=bias, **more)
        for f in LOSSES[loss]
    )
    padded = head[0], _padded(head[1], width), _padded(head[2], width)
    found = run(partial(ours, num_classes=CLASSES, **options), *place(padded))
    y, dhidden, *by_class = run_in_float64(stock, *head)
    return found, (y, dhidden, *(np.nan_to_num(_padded(x, width)) for x in by_class))


@pytest.mark.full
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_padding_may_hold_anything(head, loss, chunk_size):
    close(*_both(loss, head, chunk_size=chunk_size), *LOOSE)


@pytest.mark.full
@pytest.mark.parametrize("loss", LOSSES)
def test_a_device_that_holds_only_padding(head, loss):
    with jax.set_mesh(mesh("Explicit", model=4)):
        place = partial(jax.device_put, device=(P(), P(None, "model"), P("model")))
        both = _both(loss, head, 160, place)
    close(*both, *LOOSE)


@pytest.mark.full
def test_a_label_in_the_padding_is_out_of_range(head):
    call = partial(jaxops.linear_cross_entropy, head[0][:2], head[1], num_classes=100)
    with pytest.raises(ValueError, match=r"`labels` must lie in \[0, 100\), got 100"):
        call([99, 100])
    assert np.isnan(jax.jit(call)(jnp.array([99, 100]))).tolist() == [False, True]


@pytest.mark.full
@pytest.mark.parametrize("num_classes", [0, CLASSES + 1, 5.0, True])
def test_a_wrong_number_of_classes(head, num_classes):
    with pytest.raises((TypeError, ValueError), match="linear_token_stats: `num_classes` must"):
        jaxops.linear_token_stats(*head[:2], 0, num_classes=num_classes)


#: The width of the student's kernel that each way takes by default.
WAYS = {"by classes": 128, "by tokens": 120, "vmap": 128, "Auto": CLASSES, "Explicit": 120}


@pytest.mark.full
@pytest.mark.parametrize("widths", [(128, 120), (120, 128), (CLASSES, 120)])
@pytest.mark.parametrize("way", WAYS)
@by_default(lambda widths, way: widths[0] == WAYS[way])
def test_a_teacher_that_is_padded_differently(rng, head, widths, way):
    teacher = normal(rng, 12, 3), normal(rng, 3, CLASSES), normal(rng, CLASSES)
    options = {"softcap": 4.0, "teacher_softcap": 3.0, "temperature": 1.5, "beta": 0.2}

    def stock(hidden, kernel, bias):
        given = {"bias": bias, "teacher_bias": teacher[2], **options}
        return table.distillation("js", hidden, kernel, *teacher[:2], **given).sum()

    def ours(hidden, kernel, bias, teacher_hidden=teacher[0], **more):
        of_teacher = teacher_hidden, _padded(teacher[1], widths[1])
        more |= {"bias": bias, "teacher_bias": _padded(teacher[2], widths[1]), **options}
        return jaxops.linear_distillation_loss(
            hidden, kernel, *of_teacher, divergence="js", num_classes=CLASSES, **more
        ).sum()

    def mapped(hidden, *others):
        batched = hidden.reshape(3, 4, 4), *others, teacher[0].reshape(3, 4, 3)
        return jax.vmap(ours, (0, None, None, 0))(*batched).sum()

    args = head[0], *(_padded(x, widths[0]) for x in head[1:])
    if way in ("Auto", "Explicit"):
        with jax.set_mesh(mesh(way, model=4)):
            split = P(None, "model") if widths[0] % 4 == 0 else P()
            args = jax.device_put(args, (P(), split, P()))
            found = run(partial(ours, logits_sharding=P(None, "model")), *args)
    elif way == "vmap":
        found = run(mapped, *args)
    else:
        reduction = "sum" if way == "by tokens" else "none"
        found = run(partial(ours, chunk_size=7, reduction=reduction), *args)
    y, dhidden, *by_class = run_in_float64(stock, *head)
    close(found, (y, dhidden, *(np.nan_to_num(_padded(x, widths[0])) for x in by_class)), *LOOSE)


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_kernel_is_copied(reduction):
    def loss(hidden, kernel, teacher):
        options = {"num_classes": 32_000, "reduction": reduction, "chunk_size": 32}
        total = jaxops.linear_distillation_loss(hidden, kernel, hidden, teacher, **options)
        total += jaxops.linear_cross_entropy(hidden, kernel, 0, **options)
        return (total + jaxops.linear_loss(lambda x: x.max(-1), hidden, kernel, **options)).sum()

    shapes = (2048, 1024), (1024, 32_768), (1024, 32_256)
    needed = temporaries(jax.grad(loss), *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    assert needed < 0.75 * 4 * 1024 * 32_000 + workspace()
