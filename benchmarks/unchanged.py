"""Unchanged functions under `chunk`, against the same functions without it.

Those that would take gigabytes on a CPU race a loop that is written by hand instead.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.cases import REAL, SIZES, Case, Function, Rng, Size, labels
from benchmarks.chunked import normals

#: The rival that is only compiled.
PLAIN = "without chunk"


def _chunked(fun: Function, max_bytes: int = 2**30) -> Function:
    """The tiny inputs that look for errors are chunked too."""

    def call(*args: Any) -> Any:
        return jaxops.chunk(fun, max_bytes=max_bytes if args[0].size > 4096 else 4096)(*args)

    return call


def _next_token_loss(hidden: Any, kernel: Any, tokens: Any) -> Any:
    logits = (hidden @ kernel).astype(jnp.promote_types(hidden.dtype, jnp.float32))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    counts = tokens[:, 1:] != 0
    return (losses * counts).sum() / counts.sum()


def _loss_with_a_constraint(spec: P, hidden: Any, kernel: Any, tokens: Any) -> Any:
    sharding = jax.NamedSharding(jax.typeof(hidden).sharding.mesh, spec)
    logits = jax.lax.with_sharding_constraint(hidden @ kernel, sharding).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


def _head(
    name: str, sizes: tuple[int, ...], loss: Function = _next_token_loss, **on_a_mesh: Any
) -> Case:
    def inputs(rng: Rng, size: Size) -> list[Any]:
        *tokens, features, classes = sizes if size == SIZES[REAL] else (8, 8, 8, 96)
        kernel = normals(rng, (features, classes), features**-0.5)
        return [normals(rng, (*tokens, features)), kernel, labels(rng, tuple(tokens), classes)]

    forms = _chunked(loss), loss
    return Case(f"chunk[{name}]", "real", inputs, *forms, 2, **on_a_mesh)


def _gated_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def _mlp_inputs(rng: Rng, size: Size) -> list[Any]:
    tokens, width, inner = (65_536, 4096, 14_336) if size == SIZES[REAL] else (128, 8, 28)
    shapes = (width, inner), (width, inner), (inner, width)
    return [normals(rng, (tokens, width)), *(normals(rng, s, s[0] ** -0.5) for s in shapes)]


def _kernel_product(x: Any, y: Any, v: Any) -> Any:
    return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v


def _point_inputs(rng: Rng, size: Size) -> list[Any]:
    count = min(8 * size[1], 32_768)
    return [normals(rng, (count, 3)), normals(rng, (count, 3)), normals(rng, (count,))]


def _max_sim(queries: Any, documents: Any) -> Any:
    return jnp.einsum("qtd,nsd->qnts", queries, documents).max(3).sum(2)


def _retrieval_inputs(rng: Rng, size: Size) -> list[Any]:
    count, features = (128, 128) if size[1] >= 4096 else (8, 2)
    return [normals(rng, (count, n, features)) for n in (count // 4, 4 * count)]


def messages(nodes: Any, weights: Any, senders: Any, receivers: Any) -> Any:
    return jax.ops.segment_sum(jnp.tanh(nodes[senders] @ weights), receivers, len(nodes))


def _messages_by_hand(nodes: Any, weights: Any, *edges: Any) -> Any:
    @jax.checkpoint
    def add(total: Any, part: Any) -> tuple[Any, None]:
        return total.at[part[1]].add(jnp.tanh(nodes[part[0]] @ weights)), None

    return jax.lax.scan(add, jnp.zeros_like(nodes), [x.reshape(32, -1) for x in edges])[0]


def _graph_inputs(rng: Rng, size: Size) -> list[Any]:
    edges, nodes, features = (4_000_000, 50_000, 128) if size[1] >= 4096 else (1024, 16, 8)
    floats = normals(rng, (nodes, features)), normals(rng, (features, features), features**-0.5)
    return [*floats, labels(rng, (edges,), nodes), labels(rng, (edges,), nodes)]


def _by_hand(fun: Function, rows: int, first: Any, *others: Any) -> Any:
    parts = first.reshape(-1, min(rows, len(first)), *first.shape[1:])
    found = jax.lax.map(jax.checkpoint(lambda part: fun(part, *others)), parts)
    return found.reshape(-1, *found.shape[2:])


def _against_a_loop(name: str, inputs: Function, fun: Function, rows: int, learned: int) -> Case:
    forms = _chunked(fun, 2**25), partial(_by_hand, fun, rows)
    return Case(f"chunk[{name}]", "chunk", inputs, *forms, learned, {PLAIN: fun})


def _split_head(name: str, data: int) -> Case:
    """The other cards split the classes."""
    mesh = AbstractMesh((data, 8 // data), ("data", "model"), (AxisType.Auto,) * 2)
    loss = partial(_loss_with_a_constraint, P("data", None, "model"))
    specs = P("data"), P(None, "model"), P("data")
    return _head(name, (8, 4096, 4096, 128_256), loss, mesh=mesh, specs=specs)


_EIGHT = AbstractMesh((8,), ("data",), (AxisType.Auto,))
AT_REAL_SIZE = [
    _head("small head", (8, 2048, 896, 151_936)),
    _head("large head", (4, 2048, 4096, 128_256)),
    _head("few tokens", (1, 8192, 5376, 262_144)),
    _head("8 cards, FSDP", (32, 4096, 2048, 151_936), mesh=_EIGHT, specs=(P("data"),) * 3),
    _split_head("8 cards split the classes", 1),
    _split_head("4 cards split the classes, 2 the tokens", 2),
    _head("8 cards, replicated", (8, 4096, 4096, 128_256), mesh=_EIGHT, specs=(P(),) * 3),
    Case("chunk[gated MLP]", "real", _mlp_inputs, _chunked(_gated_mlp), _gated_mlp, 4),
]
AGAINST_A_LOOP = [
    _against_a_loop("kernel", _point_inputs, _kernel_product, 64, 3),
    _against_a_loop("MaxSim", _retrieval_inputs, _max_sim, 4, 2),
    Case(
        "chunk[graph network]",
        "chunk",
        _graph_inputs,
        _chunked(messages, 2**26),
        _messages_by_hand,
        2,
        {PLAIN: messages},
    ),
]
