"""Speed against memory: unchanged models under `chunk(budget=...)`, and with checkpoints by hand.

The figures are a compiler's: its count of the temporaries, and for an H100 an estimate of the time.
"""

import argparse
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from matplotlib.figure import Figure

import jaxops
from benchmarks import compilers
from benchmarks.cases import Function
from benchmarks.hlo_cost import cost
from benchmarks.report import table

GIB = 2**30


class Model(NamedTuple):
    """`loss(wrap, params, *data)` calls each of its blocks through `wrap`."""

    loss: Function
    args: list[Any]


def _shapes(dtype: Any, *shapes: tuple[int, ...]) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _norm(x: Any) -> Any:
    squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-6)).astype(x.dtype)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


def _layer(x: Any, weights: Any, key: Any = None) -> Any:
    """Causal without a key, and with dropout if it has one."""
    qkv, out, gate, up, down = weights
    parts = jnp.split((_norm(x) @ qkv).reshape(*x.shape[:2], -1, min(64, x.shape[-1])), 3, 2)
    if key is None:
        attended = jax.nn.dot_product_attention(*parts, is_causal=True)
    else:
        attended = nn.dot_product_attention(
            *parts, dropout_rate=0.1, dropout_rng=key, broadcast_dropout=False
        )
    x += attended.reshape(x.shape) @ out
    y = _norm(x)
    return x + (jax.nn.silu(y @ gate) * (y @ up)) @ down


def _layer_shapes(width: int) -> list[tuple[int, ...]]:
    return [(width, 3 * width), (width, width), *[(width, 4 * width)] * 2, (4 * width, width)]


def decoder(
    dtype: Any,
    depth: int,
    width: int,
    tokens: tuple[int, int],
    classes: int,
    *,
    scanned: bool = False,
) -> Model:
    """Its layers are unrolled, or in a `scan`."""

    def loss(wrap: Function, params: Any, ids: Any) -> Any:
        (embedding, head), layers = params
        x = embedding[ids]
        if scanned:
            x = jax.lax.scan(lambda x, weights: (wrap(_layer)(x, weights), None), x, layers)[0]
        for weights in () if scanned else layers:
            x = wrap(_layer)(x, weights)
        return _cross_entropy(_norm(x) @ head, jnp.roll(ids, -1, 1))

    stacked = _shapes(dtype, *((depth, *shape) for shape in _layer_shapes(width)))
    layers = stacked if scanned else [_shapes(dtype, *_layer_shapes(width))] * depth
    ends = _shapes(dtype, (classes, width), (width, classes))
    return Model(loss, [(ends, layers), *_shapes(jnp.int32, tokens)])


def vision_transformer(dtype: Any, depth: int, width: int, batch: int, patches: int) -> Model:
    """With dropout on its attention."""

    def loss(wrap: Function, params: Any, x: Any, labels: Any) -> Any:
        for i, weights in enumerate(params[1]):
            x = wrap(_layer)(x, weights, jax.random.key(i))
        return _cross_entropy(_norm(x).mean(1) @ params[0], labels)

    head, x = _shapes(dtype, (width, 1000), (batch, patches, width))
    layers = [_shapes(dtype, *_layer_shapes(width))] * depth
    return Model(loss, [(head, layers), x, *_shapes(jnp.int32, (batch,))])


def resnet(dtype: Any, depth: int, width: int, batch: int, side: int) -> Model:
    """With batch norm."""

    def convolved(x: Any, kernel: Any) -> Any:
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return jax.nn.standardize(x.astype(jnp.float32), (0, 1, 2)).astype(x.dtype)

    def block(x: Any, kernels: Any) -> Any:
        return jax.nn.relu(x + convolved(jax.nn.relu(convolved(x, kernels[0])), kernels[1]))

    def loss(wrap: Function, params: Any, x: Any, labels: Any) -> Any:
        for kernels in params[1]:
            x = wrap(block)(x, kernels)
        return _cross_entropy(x.mean((1, 2)) @ params[0], labels)

    head, x = _shapes(dtype, (width, 1000), (batch, side, side, width))
    blocks = [_shapes(dtype, *[(3, 3, width, width)] * 2)] * depth
    return Model(loss, [(head, blocks), x, *_shapes(jnp.int32, (batch,))])


def simulation(steps: int, side: int) -> Model:
    """Diffusion with a reaction. By hand, its scan is nested."""

    def step(u: Any, _: None) -> tuple[Any, None]:
        around = sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        return u + 0.1 * (around - 4 * u) + 0.01 * jnp.sin(u), None

    def loss(wrap: Function, u: Any) -> Any:
        if wrap is not jax.checkpoint:
            return jnp.square(jax.lax.scan(step, u, length=steps)[0]).sum()
        root = round(steps**0.5)
        block = wrap(lambda u, _: jax.lax.scan(step, u, length=root))
        return jnp.square(jax.lax.scan(block, u, length=steps // root)[0]).sum()

    return Model(loss, _shapes(jnp.float32, (side, side)))


def _models(dtype: Any) -> dict[str, tuple[Model, list[float]]]:
    """Each with its budgets, in GiB."""
    sizes = dtype, 12, 1024, (16, 1024), 151_936
    return {
        "decoder": (decoder(*sizes), [5, 7, 12, 18, 26, 36]),
        "decoder in a scan": (decoder(*sizes, scanned=True), [7]),
        "ResNet": (resnet(dtype, 16, 128, 256, 56), [7.5]),
        "ViT": (vision_transformer(dtype, 12, 768, 256, 196), [12]),
        "simulation": (simulation(4096, 512), [400 / 1024]),
    }


def compiled(loss: Function, args: list[Any], device: Any) -> Any:
    """The value with the gradients of the first argument."""
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: x.update(sharding=sharding), args)
    return jax.jit(jax.value_and_grad(loss)).lower(*args).compile()


def _forms(model: Model, budgets: list[float]) -> Iterator[tuple[str, Function]]:
    plain = partial(model.loss, lambda block: block)
    yield "plain", plain
    yield "checkpoints by hand", partial(model.loss, jax.checkpoint)
    for budget in budgets:
        yield f"`budget` of {budget * 1024:,.0f} MiB", jaxops.chunk(plain, budget=int(budget * GIB))


class Point(NamedTuple):
    """One form of a model. Its speed is a share of the plain function's."""

    form: str
    size: int
    speed: float


def _points(model: Model, budgets: list[float], device: Any) -> Iterator[Point]:
    """There is no estimate of the time on a CPU."""
    times = []
    for form, loss in _forms(model, budgets):
        program, on_cpu = compiled(loss, model.args, device), device.platform == "cpu"
        times.append(math.nan if on_cpu else cost(program.as_text(), device.platform).seconds)
        yield Point(form, program.memory_analysis().temp_size_in_bytes, times[0] / times[-1])


def curve(name: str, points: list[Point]) -> Figure:
    """Speed against memory, for one model."""
    figure = Figure((6.4, 3.4), layout="constrained")
    axes, (plain, by_hand, *ours) = figure.subplots(), points
    sizes, speeds = [x.size / GIB for x in ours], [x.speed for x in ours]
    axes.plot(sizes, speeds, "o-", color="#0072B2", label="chunk, with a growing budget")
    for point, color, marker in ((by_hand, "#D55E00", "s"), (plain, "0.2", "D")):
        axes.plot(point.size / GIB, point.speed, marker, color=color, label=point.form)
    axes.set(xlabel="GiB of temporaries", ylabel="speed, as a share of the plain step's")
    axes.set(title=f"A {name}, estimated for an H100", xlim=(0, None), ylim=(0, 1.05))
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets", description=__doc__)
    parser.add_argument("--target", choices=["cpu", "h100"], default="cpu")
    parser.add_argument("--model", default="", metavar="REGEX", help="only the models that match")
    parser.add_argument("--chart", metavar="FILE", help="draw the curve of the first model")
    args = parser.parse_args()
    on_cpu = args.target == "cpu"
    if on_cpu and args.chart:
        parser.error("--chart needs the estimates of --target h100")
    device = jax.devices("cpu")[0] if on_cpu else compilers.devices(args.target)[0]
    models = _models(jnp.float32 if on_cpu else jnp.bfloat16).items()
    found = {name: list(_points(*x, device)) for name, x in models if re.search(args.model, name)}
    if not found:
        parser.error(f"no model matches {args.model!r}")
    rows = [
        [name, x.form, f"{x.size >> 20:,}", "–" if on_cpu else f"{x.speed:.2f}"]
        for name, points in found.items()
        for x in points
    ]
    print(table(["model", "form", "MiB of temporaries", "speed, estimated"], rows))
    if args.chart:
        curve(*next(iter(found.items()))).savefig(args.chart, dpi=110)


if __name__ == "__main__":
    main()
