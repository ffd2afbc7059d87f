"""Runs a region: in a loop that makes each chunk again for its gradient, or on the engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.chunking.graph import Value
from jaxops._src.chunking.nodes import Part
from jaxops._src.chunking.regions import Region
from jaxops._src.chunking.wide import count_devices
from jaxops._src.core.dtypes import is_float, is_inexact, widen
from jaxops._src.core.rule import differentiable
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.ops.chunked.linear_loss import linear_loss

_Arrays = Sequence[Array]
_FEWEST_CHUNKS = 8  # a chunk holds several wide arrays, and their cotangents
_FEWEST_TOKENS = 1024  # where `max_bytes` allows so many, the engine chooses its own chunks


def _rows(part: Part, arrays: Mapping[Value, Array], leading: Sequence[int]) -> Array:
    assert part.view is not None
    return part.view.rows(jnp.asarray(arrays[part.value])).reshape(*leading, *part.shape)


def _joined(part: Part, rows: Array) -> Array:
    assert part.view is not None
    return part.view.joined(rows, part.value.shape)


def _on_automatic_axes(fun: Callable[..., Any], types: Any, *args: Any) -> Any:
    """Loops that cut and regroup their operands have no one right explicit sharding."""
    shardings = jax.tree.map(lambda x: x.sharding, types)
    mesh = jax.tree.leaves(shardings)[-1].mesh
    if not mesh.explicit_axes:
        return fun(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def in_a_loop(region: Region, operands: _Arrays, max_bytes: int) -> list[Array]:
    """The results of a region. On a mesh, every chunk takes an equal share from each device."""
    inputs = region.program.inputs(region.exits)
    devices = math.gcd(region.count, max(count_devices(x.value.aval) for x in region.wide))
    length = region.count // devices
    chunks = max(_FEWEST_CHUNKS, math.ceil(length / max(1, max_bytes // region.row_bytes)))

    def run(operands: _Arrays) -> list[Array]:
        arrays = dict(zip(region.operands, map(jnp.asarray, operands), strict=True))
        by_row = [x for x in inputs if x.view]
        shared = {x: arrays[x.value] for x in inputs if not x.view}
        # The chunks' shares of a gradient are added up in float32 at least.
        wide = {x: widen(a) for x, a in shared.items() if is_float(a) and a.dtype.itemsize < 4}
        shared |= {x: lax.stop_gradient(shared[x]) for x in wide}

        def of_row(rows: _Arrays, _: Array) -> list[Array]:
            given = shared | {x: with_derivatives_of(wide[x], shared[x]) for x in wide}
            return region.program(region.exits, given | dict(zip(by_row, rows, strict=True)))

        rows = [_rows(x, arrays, (devices, length)).swapaxes(0, 1) for x in by_row]
        each = jax.checkpoint(lambda xs: jax.vmap(of_row)(*xs), prevent_cse=False)
        size = math.ceil(length / chunks)
        found = lax.map(each, (rows, jnp.zeros((length, devices))), batch_size=size)
        return [_joined(x, y.swapaxes(0, 1)) for x, y in zip(region.exits, found, strict=True)]

    return _on_automatic_axes(run, [y.aval for y in region.results], operands)


def _precision(eqn: Any) -> str | None:
    """That of a product, as `jax.default_matmul_precision` takes it."""
    precision = eqn.params["precision"]
    if isinstance(precision, tuple):
        return max(precision, key=lambda x: x.value).name.lower()
    return getattr(precision, "name", None)


def on_the_engine(
    region: Region, operands: _Arrays, cotangents: Mapping[int, Array], max_bytes: int
) -> tuple[Array, list[Array]]:
    """The sum of some results times their cotangents, and all results without a gradient."""
    program, logits = region.program, region.logits
    assert logits is not None
    assert logits.value.step is not None
    eqn, factors = logits.value.step.eqn, program.operands(logits)
    side = 0 if factors[0].view is None else 1
    kernel, hidden, inputs = (
        factors[side],
        factors[1 - side],
        program.inputs(region.exits, [logits]),
    )
    limit = max(1, max_bytes // (4 * math.prod(logits.shape)))

    def run(operands: _Arrays, cotangents: Mapping[int, Array]) -> tuple[Array, list[Array]]:
        arrays = dict(zip(region.operands, map(jnp.asarray, operands), strict=True))
        assert hidden.view is not None
        states, matrix = hidden.view.rows(arrays[hidden.value]), arrays[kernel.value]
        tokens = states.shape[: states.ndim - len(hidden.view.rest(hidden.value.shape))]
        rows = {i: _rows(x, arrays, tokens) for i, x in enumerate(inputs) if x.view}
        weights = {
            i: _rows(region.exits[i], {region.results[i]: g}, tokens) for i, g in cotangents.items()
        }

        def of_token(x: Array, rows: Mapping[int, Array], weights: Mapping[int, Array]) -> Any:
            given = {part: rows.get(i, arrays[part.value]) for i, part in enumerate(inputs)}
            given[logits] = x.reshape(logits.shape)
            given = {
                k: x.astype(k.value.aval.dtype) if k.view and is_float(x) else x
                for k, x in given.items()
            }
            found = program(region.exits, given)
            terms = (
                (found[i].astype(g.dtype) * g).sum().astype(x.dtype) for i, g in weights.items()
            )
            return sum(terms, jnp.zeros((), x.dtype)), found

        with jax.default_matmul_precision(_precision(eqn)):
            total, found = linear_loss(
                jax.vmap(of_token),
                states.reshape(*tokens, math.prod(hidden.shape)),
                matrix.T if eqn.params["dimension_numbers"][0][side][0] else matrix,
                rows,
                weights,
                reduction="sum",
                has_aux=True,
                chunk_size=limit if limit < _FEWEST_TOKENS else None,
            )
        return total, list(map(_joined, region.exits, found))

    types = [y.aval for y in region.results]
    scalar = types[0].update(shape=(), sharding=types[0].sharding.update(spec=jax.P()))
    return _on_automatic_axes(run, (scalar, types), operands, cotangents)


def with_gradients(
    region: Region, operands: _Arrays, results: _Arrays, max_bytes: int
) -> list[Array]:
    """The engine's results, with a backward pass that makes the logits again."""

    def backward(
        g: Any, _: None, floats: Any, operands: Any, *, learned: Any, **_hints: Any
    ) -> Any:
        def total(moving: Mapping[int, Array]) -> Array:
            given = [moving.get(i, x) for i, x in enumerate(operands)]
            used = {i: x for i, x in g.items() if x is not None}
            return on_the_engine(region, given, used, max_bytes)[0]

        found = jax.grad(total)({i: x for i, x in enumerate(operands) if learned[1][i]})
        return dict.fromkeys(floats), [found.get(i) for i in range(len(operands))]

    rule = differentiable(
        lambda floats, _, **_hints: (floats, None), backward, selective=True, cached=False
    )
    floats = {i: y for i, y in enumerate(results) if is_inexact(jax.typeof(y))}
    floats = rule(floats, list(map(jnp.asarray, operands))) if floats else {}
    return [floats.get(i, y) for i, y in enumerate(results)]
