"""The loss behind `linear_loss`: a user's function, which JAX differentiates in each tile."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.core.rule import chain
from jaxops._src.ops.chunked.engine.loss import Operands, Results, TileCotangents, Tiles, Traits
from jaxops._src.ops.chunked.engine.tile import Tile
from jaxops._src.programs import closures
from jaxops._src.programs.guard.interpreter import guarded

_Closure = list[Array]
_Rows = tuple[Array, ...]


class Outcome(NamedTuple):
    """What the function returns. Each array has a row for each token, and then an axis of 1."""

    losses: Array
    aux: object


@dataclass(frozen=True, eq=False)
class RowFunction:
    """A `RowLoss`."""

    fun: Callable[[Array, _Rows], Outcome]
    classes: int
    traits = Traits(reads_rows=True)

    def trace(
        self, heights: Collection[int], operands: Operands[Any], model: Array
    ) -> tuple["_Traced", _Closure]:
        """See `RowLoss`."""
        calls = [
            (
                jnp.zeros((n, self.classes), operands.dtype),
                _widened(x[:n] for x in operands.per_token),
            )
            for n in heights
        ]
        programs, closure, communicates = closures.convert(self.fun, calls, model)
        if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in closure):
            raise TypeError("linear_loss: `fun` must close over real arrays, got a complex one")
        traits = self.traits._replace(communicates=communicates)
        return _Traced(dict(zip(heights, programs, strict=True)), self.classes, traits), closure


def _widened(rows: Iterable[Array]) -> _Rows:
    return tuple(widen(x) if is_float(x) else x for x in rows)


def _rows(tile: Tile) -> _Rows:
    """Those of `per_token`. A selected token's stand in for junk, since zeros might not do."""
    if tile.where is None or tile.where.shape[0] == 0:
        return _widened(tile.per_token)
    first = tile.where[:, 0].argmax()
    return _widened(jnp.where(tile.where, x, x[first][None]) for x in tile.per_token)


@dataclass(frozen=True, eq=False)
class _Traced:
    programs: dict[int, Callable[[_Closure, Array, _Rows], Outcome]]
    """One for each height of a tile."""
    classes: int
    traits: Traits

    def _vjp(self, params: _Closure, tile: Tile) -> tuple[Array, Any, object]:
        def run(params: _Closure, x: Array, rows: _Rows) -> tuple[Array, object]:
            losses, aux = self.programs[x.shape[0]](params, x[:, : self.classes], rows)
            return losses, aux

        return jax.vjp(run, params, tile.logits, _rows(tile), has_aux=True)

    def summarize(self, tiles: Tiles, params: _Closure) -> Outcome:
        def of_tile(tile: Tile) -> Outcome:
            # The same steps as in `backward`, so that the compiler takes them once.
            losses, _, aux = self._vjp(params, tile)
            return Outcome(losses, aux)

        return tiles(of_tile, lambda whole, _: whole)

    def value(self, summary: Outcome, labels: Array, params: _Closure) -> tuple[Results, object]:
        return Results(summary.losses), summary.aux

    def backward(
        self, g: Results, summary: Outcome, tile: Tile, params: _Closure
    ) -> TileCotangents[Any]:
        losses, pull_back, _ = self._vjp(params, tile)
        _, slopes, by_rows = pull_back(jnp.ones_like(losses))
        drows = tuple(
            chain(g.losses, d.astype(losses.dtype)) if is_float(d) else None for d in by_rows
        )
        # The closure's gradient is a sum over the tokens, so a zero cotangent must cancel a token's
        # NaN on the way. The compiler drops this part unless the closure is learned.
        dparams = guarded(lambda g: [d if is_float(d) else None for d in pull_back(g)[0]], g.losses)
        return TileCotangents(chain(g.losses, slopes), dparams, drows)

    def label_slope(self, params: _Closure) -> float:
        return 1.0
