"""Runs a region that begins with `hidden @ kernel` on the engine of the fused losses."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxops._src.chunk.loops import joined
from jaxops._src.chunk.regions import Region
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.rule import differentiable
from jaxops._src.core.sharding import on_automatic_axes
from jaxops._src.fused_losses.engine.operands import ClassArrays, Operands, TokenArrays, nones
from jaxops._src.fused_losses.engine.run import chunked
from jaxops._src.fused_losses.row_loss import Inputs, Outcome, RowLoss, as_part, as_rows
from jaxops._src.jaxprs.primitives import ZERO_DERIVATIVE
from jaxops._src.rows.graph import Variable
from jaxops._src.rows.program import Part

_Arrays = Sequence[Array]
_FEWEST_TOKENS = 1024  # where `max_bytes` allows so many, the engine chooses its own chunks


def _precision(eqn: JaxprEqn) -> str | None:
    """That of a product, as `jax.default_matmul_precision` takes it."""
    precision = eqn.params["precision"]
    if isinstance(precision, tuple):
        return max(precision, key=lambda x: x.value).name.lower()
    return getattr(precision, "name", None)


def tokens_in_a_chunk(region: Region, max_bytes: int) -> int | None:
    """The most, or `None` if the engine may choose."""
    assert region.logits is not None
    limit = max(1, max_bytes // max(4 * math.prod(region.logits.shape), region.row_bytes))
    return limit if limit < _FEWEST_TOKENS else None


def on_the_engine(
    region: Region,
    operands: _Arrays,
    cotangents: Mapping[int, Array],
    max_bytes: int,
    differentiated: Collection[Variable] = (),
) -> tuple[Array, list[Array]]:
    """The sum of some results times their cotangents, and all results without a gradient.

    A custom rule may give other values when it is differentiated. `differentiated` names the
    operands that are, if the caller hides that from the engine.
    """
    program, logits, wanted = region.program, region.logits, region.stacked
    assert logits is not None
    assert logits.variable.equation is not None
    eqn, factors = logits.variable.equation.eqn, program.operands(logits)
    side = 0 if factors[0].view is None else 1
    kernel, hidden, inputs = (
        factors[side],
        factors[1 - side],
        Inputs.of(program.inputs(wanted, [logits])),
    )
    classes, weighted = math.prod(logits.shape), list(cotangents)

    def of_token(params: list[Array], x: Array, rows: _Arrays, _: Array | None) -> Outcome:
        given = inputs.of_token(params, tuple(rows[len(weighted) :])) | {logits: as_part(x, logits)}
        own = [x for x in given if x.variable in differentiated]
        own += [logits] * any(x.variable in differentiated for x in factors)
        found = (
            jax.vjp(
                lambda xs: program(wanted, given | dict(zip(own, xs, strict=True))),
                [given[x] for x in own],
            )[0]
            if own
            else program(wanted, given)
        )
        terms = (
            (found[i].ravel() * g).sum().astype(x.dtype)
            for i, g in zip(weighted, rows, strict=False)
        )
        return Outcome(sum(terms, jnp.zeros_like(x, shape=())), found)

    def run(operands: _Arrays, cotangents: Mapping[int, Array]) -> tuple[Array, list[Array]]:
        arrays = dict(zip(region.operands, map(jnp.asarray, operands), strict=True))
        assert hidden.view is not None
        states, matrix = hidden.view.rows(arrays[hidden.variable]), arrays[kernel.variable]
        tokens = states.shape[: states.ndim - len(hidden.shape)]
        params, rows = inputs.operands(arrays, tokens)
        rows = (*(as_rows(wanted[i], cotangents[i], tokens) for i in weighted), *rows)
        is_transposed = eqn.params["dimension_numbers"][0][side][0] == 1
        head = Operands(
            TokenArrays(states.reshape(*tokens, math.prod(hidden.shape)), per_token=rows),
            ClassArrays(matrix.T if is_transposed else matrix),
            params,
        )
        with jax.default_matmul_precision(_precision(eqn)):
            found: Any
            total, found = chunked(
                "chunk",
                RowLoss.of(of_token, classes),
                head,
                reduction="sum",
                chunk_size=tokens_in_a_chunk(region, max_bytes),
            )
        return total.losses, list(map(joined, wanted, found))

    shardings = [y.aval.sharding for y in region.results]
    return on_automatic_axes(
        run, (shardings[0].update(spec=jax.P()), shardings), operands, cotangents
    )


def _differentiable_inputs(region: Region, result: Part) -> list[Part]:
    """The inputs from which a derivative can reach a result."""
    program = region.program
    stops = {
        x
        for x in program.parts([result])
        if not is_inexact(x.variable.aval)
        or (
            program.operands(x)
            and x.variable.equation
            and x.variable.equation.name in ZERO_DERIVATIVE
        )
    }
    return program.inputs([result], stops)


@jax.custom_jvp
def _constant_with(sources: _Arrays, y: Array) -> Array:
    """`y`, which JAX knows to be constant if the sources are. A callback may then read it."""
    return y


def _constant_with_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (sources, y), (dsources, dy) = primals, tangents
    if all(isinstance(dx, SymbolicZero) for dx in dsources):
        return _constant_with(sources, y), SymbolicZero(jax.typeof(y).to_tangent_aval())
    return y, dy


_constant_with.defjvp(_constant_with_jvp, symbolic_zeros=True)


def with_gradients(
    region: Region, operands: _Arrays, results: _Arrays | None, max_bytes: int
) -> list[Array]:
    """The results of a region, with a backward pass that makes the logits again.

    They are computed here unless they are given.
    """

    def forward(results: Any, operands: Any, *, differentiated: Any, **_hints: Any) -> Any:
        if results is None:
            own = {x for x, flag in zip(region.operands, differentiated[1], strict=True) if flag}
            results = on_the_engine(region, operands, {}, max_bytes, own)[1]
        floats = {i: y for i, y in enumerate(results) if is_inexact(jax.typeof(y))}
        return (floats, {i: y for i, y in enumerate(results) if i not in floats}), None

    def backward(
        g: Any, _: None, results: Any, operands: Any, *, differentiated: Any, **_hints: Any
    ) -> Any:
        def total(own: Mapping[int, Array]) -> Array:
            given = [own.get(i, x) for i, x in enumerate(operands)]
            used = {i: x for i, x in g.items() if x is not None}
            return on_the_engine(region, given, used, max_bytes)[0]

        found = jax.grad(total)({i: x for i, x in enumerate(operands) if differentiated[1][i]})
        return nones(results), [found.get(i) for i in range(len(operands))]

    rule = differentiable(forward, backward, has_aux=True, selective=True, cached=False)
    arrays = dict(zip(region.operands, map(jnp.asarray, operands), strict=True))
    floats, found = rule(results, list(arrays.values()))
    for i, y in floats.items():
        sources = _differentiable_inputs(region, region.stacked[i])
        found[i] = _constant_with([arrays[x.variable] for x in sources], y)
    return [found[i] for i in range(len(found))]
