"""Heads and a decoder at the sizes of real language models.

At any other size than `REAL` they are tiny, which is enough to look for errors.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.cases import OTHER_STOCK, REAL, SIZES, Case, Function, Rng, Size, labels
from benchmarks.chunked import (
    Sizes,
    labelled,
    mean_of,
    normals,
    optax_linear_loss,
    policy_gradient,
    rollout,
    stock_linear_loss,
    through_linear_loss,
    top_k_distillation,
    with_top_k,
)
from benchmarks.steps import transformer

SMALL, LARGE = Sizes(16_384, 896, 151_936), Sizes(8192, 4096, 128_256)
_ON_EIGHT, _TINY = Sizes(131_072, 2048, 151_936), Sizes(64, 8, 96)
_MEAN = partial(jaxops.linear_cross_entropy, reduction="mean")


def _inputs(sizes: Sizes, rng: Rng, size: Size, draw: Function = labelled) -> list[Any]:
    return draw(rng, sizes if size == SIZES[REAL] else _TINY)


def _head(
    name: str,
    sizes: Sizes,
    ours: Function = _MEAN,
    *,
    learned: int = 2,
    wrap: Callable[[Function], Function] = lambda fun: fun,
) -> Case:
    reduce = mean_of if ours is _MEAN else lambda fun: fun
    stock, other = (wrap(reduce(fun)) for fun in (stock_linear_loss, optax_linear_loss))
    inputs = partial(_inputs, sizes)
    return Case(f"head[{name}]", "real", inputs, wrap(ours), stock, learned, {OTHER_STOCK: other})


def _tied(name: str, sizes: Sizes) -> Case:
    """The kernel is the transpose of an embedding's table."""

    def inputs(rng: Rng, size: Size) -> list[Any]:
        hidden, kernel, targets = _inputs(sizes, rng, size)
        table = jax.eval_shape(lambda x: x.T, kernel) if rng is None else kernel.T
        return [hidden, table, targets]

    case = _head(name, sizes, wrap=lambda fun: lambda x, table, y: fun(x, table.T, y))
    return replace(case, inputs=inputs)


def _smoothed() -> Case:
    def stock(hidden: Any, kernel: Any, targets: Any) -> Any:
        logits = (hidden @ kernel).astype(jnp.promote_types(hidden.dtype, jnp.float32))
        at_label = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(1)
        return (jax.nn.logsumexp(logits, 1) - 0.9 * at_label - 0.1 * logits.mean(1)).mean()

    ours = partial(_MEAN, label_smoothing=0.1)
    return Case("head[small, mean, smoothing]", "real", partial(_inputs, SMALL), ours, stock, 2)


def _quantized() -> Case:
    def inputs(rng: Rng, size: Size) -> list[Any]:
        hidden, kernel, targets = _inputs(Sizes(8192, 1536, 151_936), rng, size)
        if rng is None:
            return [hidden, kernel.update(dtype=jnp.int8), targets]
        return [hidden / 64, (64 * kernel).clip(-127, 127).astype(jnp.int8), targets]

    return replace(_head("frozen, int8", SMALL, learned=1), inputs=inputs)


def _under_a_vmap_of_eight(fun: Function) -> Function:
    def mapped(hidden: Any, kernel: Any, targets: Any) -> Any:
        batched = hidden.reshape(8, -1, hidden.shape[-1]), kernel, targets.reshape(8, -1)
        return jax.vmap(fun, (0, None, 0))(*batched).mean()

    return mapped


def _surprise(*args: Any) -> Any:
    return -jaxops.linear_token_stats(*args).log_prob


def _on_eight(name: str, data: int, kernel: P, kind: AxisType) -> Case:
    mesh = AbstractMesh((data, 8 // data), ("data", "model"), (kind, kind))
    logits = P("data", "model")
    # Only tensor parallelism on an automatic mesh needs to be spelled out.
    ours = partial(_MEAN, logits_sharding=logits if data < 8 and mesh.auto_axes else None)
    stock = mean_of(partial(stock_linear_loss, logits_sharding=logits))
    name, inputs = f"head[8 cards, {name}, {kind.name.lower()}]", partial(_inputs, _ON_EIGHT)
    return Case(
        name, "real", inputs, ours, stock, 2, mesh=mesh, specs=(P("data"), kernel, P("data"))
    )


def _any_loss(name: str, features: int, draw: Function, fun: Function) -> Case:
    inputs = partial(_inputs, Sizes(16_384, features, 150_000), draw=draw)
    return through_linear_loss(f"head[{name}, {features} features]", "real", inputs, fun)


def _decoder_inputs(rng: Rng, size: Size) -> list[Any]:
    """0.5 billion parameters, on 8 × 2048 tokens."""
    real = size == SIZES[REAL]
    depth, width, inner, classes, length = (
        (24, 896, 4864, 151_936, 2048) if real else (2, 8, 16, 96, 8)
    )
    shapes = [(width, 3 * width), (width, width), (width, inner), (width, inner), (inner, width)]
    scales = [normals(rng, (depth, width), 0.5) for _ in range(2)]
    blocks = (*scales, *(normals(rng, (depth, *s), s[0] ** -0.5) for s in shapes))
    embedding, head = normals(rng, (classes, width)), normals(rng, (width, classes), width**-0.5)
    return [
        (embedding, blocks, normals(rng, (width,)), head),
        labels(rng, (8, length + 1), classes),
    ]


def _decoder() -> Case:
    """Each block is under `jax.checkpoint`, which is the fastest form of both on an H100."""
    keep_products = partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    ours, stock = (partial(transformer, each, wrap=jax.checkpoint) for each in (True, False))
    rivals = {"checkpoint": stock, "dots_saveable": partial(stock, wrap=keep_products)}
    return Case("decoder", "real", _decoder_inputs, ours, partial(transformer, False), 1, rivals)


_EACH = jaxops.linear_cross_entropy
_BY_GATHER = partial(policy_gradient, loss=optax.softmax_cross_entropy_with_integer_labels)
MODELS = [
    _head("small, mean", SMALL),
    _head("large, mean", LARGE),
    _decoder(),
    _tied("small, mean, tied", SMALL),
    _tied("large, mean, tied", LARGE),
    _head("small, per token", SMALL, _EACH),
    _head("large, per token", LARGE, _EACH),
    _head("large, log_prob", LARGE, _surprise),
    _head("GPT-2, mean", Sizes(16_384, 1024, 50_257)),
    _head("large, 1024 tokens", LARGE._replace(tokens=1024)),
    _head("small, frozen, mean", SMALL, learned=1),
    _head("small, frozen, per token", SMALL, _EACH, learned=1),
    _head("small, frozen, checkpoint", SMALL, learned=1, wrap=jax.checkpoint),
    _head("small, evaluation", SMALL, learned=0),
    _head("small, evaluation, vmap", SMALL, learned=0, wrap=_under_a_vmap_of_eight),
    _head("small, mean, vmap", SMALL, wrap=_under_a_vmap_of_eight),
    _smoothed(),
    _quantized(),
]
for _features in (896, 4096):
    MODELS += [
        _any_loss("policy gradient", _features, rollout, policy_gradient),
        _any_loss("policy gradient by optax", _features, rollout, _BY_GATHER),
        _any_loss("top-k distillation", _features, with_top_k, top_k_distillation),
    ]
for _kind in (AxisType.Auto, AxisType.Explicit):
    MODELS += [
        _on_eight("data parallel", 8, P(), _kind),
        _on_eight("FSDP", 8, P("data"), _kind),
        _on_eight("tensor parallel", 1, P(None, "model"), _kind),
        _on_eight("both", 4, P("data", "model"), _kind),
    ]
