"""The less obvious uses of `chunk` that its guide lists, compiled for an H100. Nothing is run."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks import compilers
from benchmarks.hlo_cost import cost
from benchmarks.report import table
from benchmarks.unchanged import messages

#: Takes `chunk` or the identity, and gives the whole step.
Step = Callable[[Any], Any]


def _attention(q: Any, k: Any, v: Any) -> Any:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).var()


def _network(weights: Any, x: Any) -> Any:
    for w in weights[:-1]:
        x = jax.nn.gelu(x @ w)
    return x @ weights[-1]


def _clipped_sum(weights: Any, xs: Any) -> Any:
    def clipped(x: Any) -> Any:
        grads = jax.grad(lambda weights: _network(weights, x).var())(weights)
        return jax.tree.map(lambda g: g / jnp.maximum(optax.tree.norm(grads), 1), grads)

    return jax.tree.map(lambda g: g.sum(0), jax.vmap(clipped)(xs))


def _residuals(c: Any, t: Any) -> Any:
    return jnp.tanh(jnp.sin(t[..., None] * jnp.arange(len(c))) @ c).mean(1)


def _energy(x: Any) -> Any:
    return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)).sum()


def _contrastive(weights: Any, a: Any, b: Any) -> Any:
    a, b = (_network(w, x).mean(1) for w, x in zip(weights, (a, b), strict=True))
    return optax.softmax_cross_entropy_with_integer_labels(a @ b.T, jnp.arange(len(a))).mean()


def _cases() -> Iterator[tuple[str, Step, list[Any]]]:
    def of(dtype: Any, *shapes: tuple[int, ...]) -> list[Any]:
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]

    def gradient(loss: Any, count: int = 1) -> Step:
        return lambda wrap: jax.value_and_grad(wrap(loss), range(count))

    half, single = jnp.bfloat16, jnp.float32
    encoder = of(half, (256, 1024), (1024, 1024), (1024, 1024), (1024, 64))
    yield "attention", gradient(_attention, 3), of(half, *[(1, 16_384, 16, 128)] * 3)
    weights = of(single, (1024, 1024), (1024, 1024), (1024, 1024))
    yield "clipping", lambda wrap: wrap(_clipped_sum), [weights, *of(single, (1024, 16, 1024))]
    yield "Jacobian", lambda wrap: wrap(jax.jacrev(_residuals)), of(single, (1024,), (4096, 256))
    yield "Hessian", lambda wrap: wrap(jax.hessian(_energy)), of(single, (1024, 3))
    batches = of(half, *[(16_384, 64, 256)] * 2)
    yield "contrastive", gradient(_contrastive), [[encoder] * 2, *batches]
    graph = of(single, (50_000, 128), (128, 128)) + of(jnp.int32, *[(4_000_000,)] * 2)
    yield "graph network", gradient(lambda *args: messages(*args).var(), 2), graph


def main() -> None:
    device, rows = compilers.devices("h100")[0], []
    sharding = jax.sharding.make_single_device_sharding(device)
    for name, step, shapes in _cases():
        args = jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
        both = [jax.jit(step(wrap)).lower(*args).compile() for wrap in (lambda f: f, jaxops.chunk)]
        plain, ours = (cost(x.as_text(), device.platform).seconds for x in both)
        sizes = (f"{x.memory_analysis().temp_size_in_bytes >> 20:,}" for x in both)
        rows.append([name, *sizes, f"{plain / ours:.2f}"])
    print(table(["use", "plain, MiB", "under `chunk`, MiB", "speed, estimated"], rows))


if __name__ == "__main__":
    main()
