"""Whole training steps, each written once for jaxops and for stock ops.

A step is a loss of its parameters and a batch; the race adds the gradients.
"""

from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
import jaxops.linen
from benchmarks.cases import Case, Function, Rng, Size, flax_batch_norm, gram_distances
from benchmarks.chunked import stock_linear_loss

_HEADS = 4


def dense(rng: np.random.Generator, *shape: int) -> Any:
    return rng.standard_normal(shape) / np.prod(shape[:-1]) ** 0.5


def _convnet_inputs(rng: np.random.Generator, size: Size) -> list[Any]:
    """Three layers of 32 channels, on 64 images of 32 × 32 at the largest size."""
    side = size[1]
    count = max(2, side // 64)
    layers = [(dense(rng, 3, 3, n, 32), np.ones(32), np.zeros(32)) for n in (3, 32, 32)]
    images, labels = rng.standard_normal((count, 32, 32, 3)), rng.integers(10, size=count)
    return [(layers, dense(rng, 32, 10)), images, labels]


def _convnet(ours: bool, params: Any, x: Any, labels: Any) -> Any:
    layers, head = params
    for kernel, scale, bias in layers:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        if ours:
            x = jaxops.silu(jaxops.batch_norm(x, scale, bias, channel_axis=-1)[0])
        else:
            x = jax.nn.silu(flax_batch_norm(-1, x, scale, bias))
    if ours:
        return jaxops.softmax_cross_entropy(x.mean((1, 2)) @ head, labels, reduction="mean")
    return stock_linear_loss(x.mean((1, 2)), head, labels).mean()


def _metric_inputs(rng: np.random.Generator, size: Size) -> list[Any]:
    """A contrastive loss on all pairs of 1024 embeddings of 128 at the largest size."""
    side = size[1]
    count = side // 4
    params = (dense(rng, 64, 256), dense(rng, 256, 128))
    return [params, rng.standard_normal((count, 64)), rng.integers(10, size=count)]


def _metric(ours: bool, params: Any, x: Any, labels: Any) -> Any:
    if ours:
        distances = jaxops.cdist(jaxops.normalize(jaxops.silu(x @ params[0]) @ params[1]))
        push = jaxops.pairwise_rank_loss(distances, 0, margin=1.5)
    else:
        x = jax.nn.silu(x @ params[0]) @ params[1]
        x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        distances = gram_distances(x, x)
        push = jax.nn.relu(1.5 - distances)
    return jnp.where(labels[:, None] == labels, distances**2, push**2).mean()


def transformer_inputs(rng: Rng, size: Size) -> list[Any]:
    """Two blocks of width 256, 32 × 128 tokens and 32,768 classes at the largest size."""
    rng = rng or np.random.default_rng(0)
    side = size[1]
    width, classes, length = max(8, side // 16), 8 * side, min(side, 128)
    shapes = [(width, 3 * width), (width, width), (width, 2 * width), (width, 2 * width)]
    blocks = [
        [*np.ones((2, width)), *(dense(rng, *s) for s in [*shapes, (2 * width, width)])]
        for _ in range(2)
    ]
    embedding, head = rng.standard_normal((classes, width)), dense(rng, width, classes)
    tokens = rng.integers(classes, size=(side // length, length + 1), dtype=np.int32)
    return [(embedding, blocks, np.ones(width), head), tokens]


def transformer(ours: bool, params: Any, tokens: Any, wrap: Function = lambda block: block) -> Any:
    """A decoder's loss. Its blocks are a list, or a tuple of stacked arrays to scan over."""
    layers = jaxops.linen if ours else nn

    def norm(x: Any, scale: Any) -> Any:
        return layers.RMSNorm().apply({"params": {"scale": scale}}, x)

    attend = partial(jax.nn.dot_product_attention, is_causal=True)
    if tokens.shape[1] > 1024:  # as a fused kernel would, keep no scores
        attend = jax.checkpoint(attend)

    @wrap
    def block(x: Any, weights: Any) -> Any:
        scale1, scale2, qkv, out, gate, up, down = weights
        heads = max(_HEADS, x.shape[-1] // 64)
        parts = jnp.split((norm(x, scale1) @ qkv).reshape(*labels.shape, 3 * heads, -1), 3, 2)
        x += attend(*parts).reshape(x.shape) @ out
        y = norm(x, scale2)
        gated = jaxops.swiglu(y @ gate, y @ up) if ours else jax.nn.silu(y @ gate) * (y @ up)
        return x + gated @ down

    embedding, blocks, last_scale, head = params
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    x = layers.Embed(*embedding.shape).apply({"params": {"embedding": embedding}}, inputs)
    if isinstance(blocks, list):
        x = reduce(block, blocks, x)
    else:
        x = jax.lax.scan(lambda x, weights: (block(x, weights), None), x, blocks)[0]
    if ours:
        return jaxops.linear_cross_entropy(norm(x, last_scale), head, labels, reduction="mean")
    return stock_linear_loss(norm(x, last_scale), head, labels).mean()


STEPS = [
    Case(name, "step", inputs, partial(model, True), partial(model, False))
    for name, inputs, model in [
        ("convolutional net", _convnet_inputs, _convnet),
        ("metric learning", _metric_inputs, _metric),
        ("transformer", transformer_inputs, transformer),
    ]
]
