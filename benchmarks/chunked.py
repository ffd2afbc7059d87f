"""The fused losses, each beside the matrix product and the stock loss that it replaces."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks.cases import (
    OTHER_STOCK,
    SIZES,
    Case,
    Function,
    Rng,
    Size,
    cross_entropy_by_comparison,
    floats,
    labels,
    stock_js,
    stock_kl,
)
from tests import table

_IGNORED = -100


class Sizes(NamedTuple):
    tokens: int
    features: int
    classes: int


_LANGUAGE = {SIZES["16M"]: Sizes(4096, 256, 32_768), SIZES["32M"]: Sizes(8192, 4096, 128_256)}
_PAIRS = {SIZES["16M"]: Sizes(8192, 256, 0), SIZES["32M"]: Sizes(32_768, 1024, 0)}


def _sizes(size: Size | Sizes, large: dict[Size, Sizes]) -> Sizes:
    if isinstance(size, Sizes):
        return size
    return large.get(size) or Sizes(size[0], max(4, size[1] // 16), 8 * size[1])


def normals(rng: Rng, shape: tuple[int, ...], scale: float = 1.0) -> Any:
    """Normal numbers. They are drawn on the device, since a real kernel has half a billion."""
    if rng is None:
        return floats(rng, shape)
    return scale * jax.random.normal(jax.random.key(rng.integers(2**31)), shape, jnp.float32)


def _projection(rng: Rng, size: Size | Sizes) -> list[Any]:
    tokens, features, classes = _sizes(size, _LANGUAGE)
    return [normals(rng, (tokens, features)), normals(rng, (features, classes), features**-0.5)]


def labelled(rng: Rng, size: Size | Sizes, masked: float = 0.0) -> list[Any]:
    hidden, kernel = _projection(rng, size)
    targets = labels(rng, hidden.shape[:1], kernel.shape[1])
    if masked and rng is not None:
        targets[rng.permutation(len(targets))[: int(masked * len(targets))]] = _IGNORED
    return [hidden, kernel, targets]


def _with_teacher(rng: Rng, size: Size | Sizes) -> list[Any]:
    return _projection(rng, size) + _projection(rng, size)


def _pairs(scalars: list[float], rng: Rng, size: Size | Sizes) -> list[Any]:
    shape = _sizes(size, _PAIRS)[:2]
    given = (floats(rng, ()) if rng is None else np.array(x, np.float32) for x in scalars)
    return [*(normals(rng, shape, shape[1] ** -0.5) for _ in range(2)), *given]


def stock_linear_loss(hidden: Any, kernel: Any, targets: Any, logits_sharding: Any = None) -> Any:
    mesh = jax.typeof(kernel).sharding.mesh
    split = None if logits_sharding is None else jax.NamedSharding(mesh, logits_sharding)
    logits = jnp.matmul(hidden, kernel, out_sharding=split if mesh.explicit_axes else None)
    if split and mesh.auto_axes:
        logits = jax.lax.with_sharding_constraint(logits, split)
    return cross_entropy_by_comparison(logits, targets)


def optax_linear_loss(hidden: Any, kernel: Any, targets: Any) -> Any:
    """On widened logits: in bfloat16 throughout, a token's loss would have two digits."""
    logits = (hidden @ kernel).astype(jnp.promote_types(hidden.dtype, jnp.float32))
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets)


def _checkpointed_chunks(hidden: Any, kernel: Any, targets: Any) -> Any:
    size = min(256, len(targets))
    chunks = (hidden.reshape(-1, size, hidden.shape[-1]), targets.reshape(-1, size))
    chunk_loss = jax.checkpoint(lambda chunk: stock_linear_loss(chunk[0], kernel, chunk[1]))
    return jax.lax.map(chunk_loss, chunks).reshape(-1)


def _masked(stock: Function, hidden: Any, kernel: Any, targets: Any) -> Any:
    return jnp.where(targets == _IGNORED, 0, stock(hidden, kernel, jnp.maximum(targets, 0)))


def _masked_mean(stock: Function, *args: Any) -> Any:
    return _masked(stock, *args).sum() / (args[2] != _IGNORED).sum()


def _stock_stats(hidden: Any, kernel: Any, targets: Any) -> Any:
    log_probs = jax.nn.log_softmax(hidden @ kernel)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return jnp.take_along_axis(log_probs, targets[:, None], -1)[:, 0] + entropy / 4


def _our_stats(*args: Any, **options: Any) -> Any:
    stats = jaxops.linear_token_stats(*args, **options)
    return stats.log_prob + stats.entropy / 4


def rollout(rng: Rng, size: Size | Sizes) -> list[Any]:
    """With the log-probability of each sampled token, and its advantage."""
    hidden, kernel, targets = labelled(rng, size)
    old = normals(rng, targets.shape, 0.1)
    old = old if rng is None else old - np.log(kernel.shape[1])
    return [hidden, kernel, targets, old, normals(rng, targets.shape)]


def with_top_k(rng: Rng, size: Size | Sizes) -> list[Any]:
    """With the classes and the logits of a teacher's top 32."""
    hidden, kernel = _projection(rng, size)
    shape = hidden.shape[0], 32
    return [hidden, kernel, labels(rng, shape, kernel.shape[1]), normals(rng, shape)]


def policy_gradient(
    logits: Any,
    targets: Any,
    old: Any,
    advantage: Any,
    loss: Function = cross_entropy_by_comparison,
) -> Any:
    """The clipped loss of PPO and GRPO."""
    ratio = jnp.exp(-loss(logits, targets) - old)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)


def top_k_distillation(logits: Any, classes: Any, teacher: Any) -> Any:
    student = jnp.take_along_axis(logits, classes, -1) - jax.nn.logsumexp(logits, -1, keepdims=True)
    teacher = jax.nn.log_softmax(teacher.astype(logits.dtype))
    return (jnp.exp(teacher) * (teacher - student)).sum(-1)


def through_linear_loss(name: str, group: str, inputs: Any, fun: Function) -> Case:
    """The mean of `fun`, beside the same on all logits."""

    def stock(hidden: Any, kernel: Any, *per_token: Any) -> Any:
        logits = (hidden @ kernel).astype(jnp.promote_types(hidden.dtype, jnp.float32))
        return fun(logits, *per_token).mean()

    return Case(name, group, inputs, partial(jaxops.linear_loss, fun, reduction="mean"), stock, 2)


def mean_of(fun: Function) -> Function:
    return lambda *args: fun(*args).mean()


def _both_reductions(
    name: str, inputs: Any, stock: Function, learned: int = 2, **options: Any
) -> list[Case]:
    op, variant = getattr(jaxops, name), "".join(f"{x}, " for x in options.values())
    ours, each = partial(op, **options), "pair" if "contrastive" in name else "token"
    mean = partial(ours, reduction="mean")
    return [
        Case(f"{name}[{variant}mean]", "chunked", inputs, mean, mean_of(stock), learned),
        Case(f"{name}[{variant}per {each}]", "chunked", inputs, ours, stock, learned),
    ]


def _distillation(divergence: str, stock: Function) -> list[Case]:
    def plain(hidden: Any, kernel: Any, teacher_hidden: Any, teacher_kernel: Any) -> Any:
        return stock(teacher_hidden @ teacher_kernel, hidden @ kernel)

    return _both_reductions("linear_distillation_loss", _with_teacher, plain, divergence=divergence)


_ignoring = partial(jaxops.linear_cross_entropy, ignore_index=_IGNORED)
_mostly_masked = partial(labelled, masked=0.6)

# fmt: off
CHUNKED = [
    Case("linear_cross_entropy[mean]", "chunked", labelled,
         partial(jaxops.linear_cross_entropy, reduction="mean"), mean_of(stock_linear_loss), 2,
         {"lax.map": mean_of(_checkpointed_chunks), OTHER_STOCK: mean_of(optax_linear_loss)}),
    Case("linear_cross_entropy[per token]", "chunked", labelled, jaxops.linear_cross_entropy,
         stock_linear_loss, 2, {"lax.map": _checkpointed_chunks, OTHER_STOCK: optax_linear_loss}),
    Case("linear_cross_entropy[mean, 60% masked]", "chunked", _mostly_masked,
         partial(_ignoring, reduction="mean"), partial(_masked_mean, stock_linear_loss), 2,
         {OTHER_STOCK: partial(_masked_mean, optax_linear_loss)}, masked=True),
    Case("linear_cross_entropy[per token, 60% masked]", "chunked", _mostly_masked, _ignoring,
         partial(_masked, stock_linear_loss), 2,
         {OTHER_STOCK: partial(_masked, optax_linear_loss)}, masked=True),
    Case("linear_token_stats", "chunked", labelled, _our_stats, _stock_stats, 2),
    *_distillation("kl", stock_kl),
    *_distillation("js", stock_js),
    through_linear_loss("linear_loss[policy gradient]", "chunked", rollout, policy_gradient),
    through_linear_loss("linear_loss[top-k distillation]", "chunked", with_top_k,
                        top_k_distillation),
    Case("softmax_contrastive_loss[mean]", "chunked", partial(_pairs, [10]),
         partial(jaxops.softmax_contrastive_loss, reduction="mean"), mean_of(table.clip_loss), 3),
    *_both_reductions("sigmoid_contrastive_loss", partial(_pairs, [10, -10]), table.siglip_loss, 4),
]
# fmt: on
