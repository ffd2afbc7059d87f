"""What is raced: each op beside the form that a user of stock JAX would write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

Function = Callable[..., Any]

#: Most ops take a square matrix of this side, reduced or normalised along its rows.
SIDES = {"256": 16, "64K": 256, "16M": 4096}


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    #: `(rng, side) -> arguments`. Floats are cast to the dtype of the run.
    inputs: Callable[[np.random.Generator, int], list[Any]]
    ours: Function
    stock: Function
    #: How many leading arguments get a gradient.
    learned: int = 1
    #: Other forms in JAX, by name.
    rivals: dict[str, Function] = field(default_factory=dict)


def _matrices(count: int, rng: np.random.Generator, side: int) -> list[Any]:
    return list(rng.standard_normal((count, side, side), np.float32))


def _untied(rng: np.random.Generator, side: int) -> list[Any]:
    """Two matrices that tie nowhere in any dtype, as libraries differ at kinks."""
    a, b = rng.integers(-60, 60, (2, side, side))
    return [a / 32, b / 32 + 1 / 64]


def _positive(rng: np.random.Generator, side: int) -> list[Any]:
    return [rng.uniform(0.1, 4, (side, side))]


def _with_targets(rng: np.random.Generator, side: int) -> list[Any]:
    return [*_matrices(1, rng, side), rng.uniform(size=(side, side))]


def _probabilities(rng: np.random.Generator, side: int) -> list[Any]:
    return list(rng.uniform(0.02, 0.98, (2, side, side)))


def _with_vectors(count: int, rng: np.random.Generator, side: int) -> list[Any]:
    return [*_matrices(1, rng, side), *rng.uniform(0.5, 1.5, (count, side))]


def _images(count: int, rng: np.random.Generator, side: int) -> list[Any]:
    n = round(side**0.5)
    return [rng.standard_normal((n,) * 4, np.float32), *rng.uniform(0.5, 1.5, (count, n))]


def _with_labels(rng: np.random.Generator, side: int) -> list[Any]:
    return [*_matrices(1, rng, side), rng.integers(side, size=side, dtype=np.int32)]


def _points(rng: np.random.Generator, side: int) -> list[Any]:
    """1024 × 128 uniform points in each set at the largest size, without tied coordinates."""
    shape = (side // 4, max(4, side // 32))
    return [rng.integers(128, size=shape) / 128, rng.integers(128, size=shape) / 128 + 1 / 256]


def projection_shapes(tokens: int, features: int, classes: int) -> list[tuple[int, ...]]:
    return [(tokens, features), (features, classes), (tokens,)]


def _projection(rng: np.random.Generator, side: int) -> list[Any]:
    """4096 tokens × 256 × 32,768 classes at the largest size."""
    hidden, kernel, labels = projection_shapes(side, max(4, side // 16), 8 * side)
    return [
        rng.standard_normal(hidden),
        rng.standard_normal(kernel) / kernel[0] ** 0.5,
        rng.integers(kernel[1], size=labels, dtype=np.int32),
    ]


def _flax(layer: nn.Module, x: Any, scale: Any, bias: Any = None) -> Any:
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


def flax_batch_norm(axis: int, x: Any, scale: Any, bias: Any, *stored: Any) -> Any:
    mean, variance = stored or (jnp.zeros_like(scale), jnp.ones_like(scale))
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": mean, "var": variance},
    }
    return nn.BatchNorm(bool(stored), axis).apply(variables, x, mutable="batch_stats")[0]


def stock_linear_loss(hidden: Any, kernel: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels)


def _checkpointed_chunks(hidden: Any, kernel: Any, labels: Any) -> Any:
    size = min(256, len(labels))
    chunks = (hidden.reshape(-1, size, hidden.shape[-1]), labels.reshape(-1, size))
    chunk_loss = jax.checkpoint(lambda chunk: stock_linear_loss(chunk[0], kernel, chunk[1]))
    return jax.lax.map(chunk_loss, chunks).reshape(-1)


def _unit(x: Any) -> Any:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _cdist(metric: str, stock: Function) -> Case:
    ours = partial(jaxops.cdist, metric=metric)
    return Case(f"cdist[{metric}]", "chunked", _points, ours, lambda a, b: stock(a[:, None], b), 2)


def _rows(op: Function) -> Function:
    return partial(op, axis=-1)


def _entropy(x: Any) -> Any:
    return -(jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1)


def _divergence(p: Any, q: Any) -> Any:
    return (jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))).sum(-1)


_one, _two = partial(_matrices, 1), partial(_matrices, 2)

# fmt: off
CASES = [
    Case("sqrt", "elementwise", _positive, jaxops.sqrt, jnp.sqrt),
    Case("safe_sqrt", "elementwise", _one, jaxops.safe_sqrt,
         lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)),
    Case("maximum", "elementwise", _untied, jaxops.maximum, jnp.maximum, 2),
    Case("minimum", "elementwise", _untied, jaxops.minimum, jnp.minimum, 2),
    Case("sigmoid", "elementwise", _one, jaxops.sigmoid, jax.nn.sigmoid),
    Case("log_sigmoid", "elementwise", _one, jaxops.log_sigmoid, jax.nn.log_sigmoid),
    Case("softsign", "elementwise", _one, jaxops.softsign, jax.nn.soft_sign),
    Case("elu", "elementwise", _one, jaxops.elu, jax.nn.elu),
    Case("selu", "elementwise", _one, jaxops.selu, jax.nn.selu),
    Case("silu", "elementwise", _one, jaxops.silu, jax.nn.silu),
    Case("swiglu", "elementwise", _two, jaxops.swiglu, lambda gate, up: jax.nn.silu(gate) * up, 2),
    Case("binary_log_loss", "elementwise", _probabilities, jaxops.binary_log_loss,
         lambda p, t: -t * jnp.log(jnp.clip(p, 1e-7, 1 - 1e-7))
         - (1 - t) * jnp.log1p(-jnp.clip(p, 1e-7, 1 - 1e-7))),
    Case("sigmoid_binary_cross_entropy", "elementwise", _with_targets,
         jaxops.sigmoid_binary_cross_entropy, optax.sigmoid_binary_cross_entropy),
    Case("sigmoid_loss", "elementwise", _with_targets,
         partial(jaxops.sigmoid_loss, loss="squared_error"),
         lambda x, t: optax.l2_loss(jax.nn.sigmoid(x), t)),
    Case("pairwise_rank_loss", "elementwise", _untied, jaxops.pairwise_rank_loss,
         lambda a, b: jax.nn.relu(1 - a + b), 2),
    Case("l2_sgd_update", "elementwise", _two, lambda x, g: jaxops.l2_sgd_update(x, g, 0.1, 0.01),
         lambda x, g: -0.1 * g - 0.01 * x, 2),

    Case("squared_norm", "norm", _one, _rows(jaxops.squared_norm), lambda x: (x**2).sum(-1)),
    Case("l1_norm", "norm", _one, _rows(jaxops.l1_norm), lambda x: jnp.abs(x).sum(-1)),
    Case("l2_norm", "norm", _one, _rows(jaxops.l2_norm), _rows(jnp.linalg.norm)),
    Case("squared_distance", "norm", _two, _rows(jaxops.squared_distance),
         lambda a, b: ((a - b) ** 2).sum(-1), 2),
    Case("l1_distance", "norm", _untied, _rows(jaxops.l1_distance),
         lambda a, b: jnp.abs(a - b).sum(-1), 2),
    Case("l2_distance", "norm", _two, _rows(jaxops.l2_distance),
         lambda a, b: jnp.linalg.norm(a - b, axis=-1), 2),
    Case("normalize", "norm", _one, jaxops.normalize, _unit),
    Case("cosine_similarity", "norm", _two, jaxops.cosine_similarity, optax.cosine_similarity, 2),
    Case("std", "norm", _one, _rows(jaxops.std), _rows(jnp.std)),
    Case("global_norm", "norm", _one, jaxops.global_norm, optax.tree.norm),
    Case("clip_by_global_norm", "norm", _one, lambda x: jaxops.clip_by_global_norm(x, 1.0),
         lambda x: optax.clip_by_global_norm(1.0).update(x, ())[0]),

    Case("layer_norm", "layer", partial(_with_vectors, 2), jaxops.layer_norm,
         partial(_flax, nn.LayerNorm(1e-5)), 3),
    Case("rms_norm", "layer", partial(_with_vectors, 1), jaxops.rms_norm,
         partial(_flax, nn.RMSNorm()), 2),
    Case("batch_norm[NCHW]", "layer", partial(_images, 2),
         lambda *args: jaxops.batch_norm(*args)[0], partial(flax_batch_norm, 1), 3),
    Case("batch_norm[NHWC]", "layer", partial(_images, 2),
         lambda *args: jaxops.batch_norm(*args, channel_axis=-1)[0],
         partial(flax_batch_norm, -1), 3),
    Case("batch_norm_inference", "layer", partial(_images, 4), jaxops.batch_norm_inference,
         partial(flax_batch_norm, 1), 3),

    Case("softmax", "softmax", _one, jaxops.softmax, jax.nn.softmax),
    Case("log_softmax", "softmax", _one, jaxops.log_softmax, jax.nn.log_softmax),
    Case("logsumexp", "softmax", _one, _rows(jaxops.logsumexp), _rows(jax.nn.logsumexp)),
    Case("softmax_entropy", "softmax", _one, jaxops.softmax_entropy, _entropy),
    Case("softmax_kl_divergence", "softmax", _two, jaxops.softmax_kl_divergence,
         _divergence, 2),
    Case("softmax_cross_entropy", "softmax", _with_labels, jaxops.softmax_cross_entropy,
         optax.softmax_cross_entropy_with_integer_labels),

    _cdist("euclidean", lambda a, b: jnp.linalg.norm(a - b, axis=-1)),
    _cdist("sqeuclidean", lambda a, b: ((a - b) ** 2).sum(-1)),
    _cdist("cityblock", lambda a, b: jnp.abs(a - b).sum(-1)),
    _cdist("cosine", lambda a, b: optax.cosine_distance(a, b)),
    Case("linear_cross_entropy[mean]", "chunked", _projection,
         partial(jaxops.linear_cross_entropy, reduction="mean"),
         lambda *args: stock_linear_loss(*args).mean(), 2,
         {"lax.map": lambda *args: _checkpointed_chunks(*args).mean()}),
    Case("linear_cross_entropy[per token]", "chunked", _projection, jaxops.linear_cross_entropy,
         stock_linear_loss, 2, {"lax.map": _checkpointed_chunks}),
]
# fmt: on
