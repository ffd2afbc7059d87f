"""The loss behind `linear_loss`: a user's function, which JAX differentiates in each tile."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import is_float, widen
from jaxops._src.core.rule import chain
from jaxops._src.core.sharding import splitting_axes, vary_together
from jaxops._src.numerics import platform
from jaxops._src.ops.chunked.engine.loss import ChunkLoss, Results, TileCotangents, Tiles
from jaxops._src.ops.chunked.engine.operands import Operands
from jaxops._src.ops.chunked.engine.tile import Tile, constant_outside, with_stand_ins
from jaxops._src.ops.chunked.mixing import check_mixing
from jaxops._src.programs import closures
from jaxops._src.programs.guard.interpreter import guarded

T = TypeVar("T")
_Closure = list[Array]
_Rows = tuple[Array, ...]


class Outcome(NamedTuple):
    """What the function returns. Each array has a row for each token."""

    losses: Array
    aux: object


def _widened(rows: Iterable[Array]) -> _Rows:
    return tuple(widen(x) if is_float(x) else x for x in rows)


def _constant_unless(flag: Array, tree: T) -> T:
    """The same arrays, which higher derivatives do not reach unless the flag is set."""
    return jax.tree.map(lambda x: jnp.where(flag, x, lax.stop_gradient(x)), tree)


@dataclass(frozen=True)
class RowLoss(ChunkLoss[_Closure, Outcome]):
    """Its params are what the function closes over, once it is `traced`."""

    fun: Callable[[Array, _Rows], Outcome] | None
    """Until it is traced. No cache may keep its closure alive."""
    classes: int
    gradient_error: str | None
    """What to raise if the function is differentiated."""
    programs: tuple[tuple[int, Callable[[_Closure, Array, _Rows], Outcome]], ...] = ()
    """One for each height of a tile."""
    learned: tuple[tuple[bool, ...], bool, tuple[bool, ...]] = ((), False, ())
    """A flag for each array among a program's arguments."""

    @classmethod
    def checked(
        cls,
        fun: Callable[[Array, _Rows], Outcome],
        classes: int,
        operands: Operands[_Closure],
        tokens: int,
        template: Array,
    ) -> Self:
        """The loss of a function that treats each of so many tokens by itself."""

        def varying_fun(logits: Array, rows: _Rows) -> Outcome:
            logits, rows = jax.tree.map(lambda x: vary_together([x, template])[0], (logits, rows))
            return fun(logits, _widened(rows))

        def trace(n: int) -> Any:
            rows = (
                jax.ShapeDtypeStruct((n, x.shape[-1]), jax.typeof(x).dtype)
                for x in operands.rows.per_token
            )
            logits = jax.ShapeDtypeStruct((n, classes), operands.dtype)
            return jax.make_jaxpr(varying_fun)(logits, tuple(rows))

        closure, error = check_mixing(trace, tokens)
        return cls(fun, classes, error, needs_all="classes", closure_axes=splitting_axes(closure))

    def traced(
        self, heights: Collection[int], operands: Operands[_Closure], template: Array
    ) -> tuple[Self, _Closure]:
        """See `ChunkLoss`."""
        assert self.fun is not None
        calls = [
            (
                jnp.zeros((n, self.classes), operands.dtype),
                _widened(x[:n] for x in operands.rows.per_token),
            )
            for n in heights
        ]
        fun = platform.with_fenced_cumsums(self.fun)
        programs, closure, communicates = closures.convert(fun, calls, template)
        if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in closure):
            raise TypeError("linear_loss: `fun` must close over real arrays, got a complex one")
        by_height = tuple(zip(heights, programs, strict=True))
        return replace(self, fun=None, programs=by_height, communicates=communicates), closure

    def specialized(self, learned: Operands[Any], narrow: bool) -> Self:
        """See `ChunkLoss`. JAX may be unable to differentiate the function by some arguments."""
        rows, columns, params = learned
        logits = bool(rows.hidden or columns.kernel or columns.bias)
        flags: Any = tuple(params), logits, tuple(rows.per_token)
        if self.gradient_error and any(jax.tree.leaves(flags)):
            raise ValueError(self.gradient_error)
        return replace(self, learned=flags, keeps_slopes=narrow)

    def _vjp(self, params: _Closure, tile: Tile) -> tuple[Array, Any, object]:
        """By what is learned. The other arguments have `None` for their cotangents."""
        where = tile.rows.where
        rows = _widened(with_stand_ins(x, where) for x in tile.rows.per_token)
        args = tuple(params), tile.logits, rows

        def run(moving: Any) -> tuple[Array, object]:
            params, x, rows = jax.tree.map(lambda x, new: x if new is None else new, args, moving)
            losses, aux = dict(self.programs)[x.shape[0]](params, x[:, : self.classes], rows)
            return losses, aux

        moving = jax.tree.map(lambda x, flag: x if flag else None, args, self.learned)
        if where is not None:  # without a selected token, none can stand in for the others
            moving = _constant_unless(where.any(), moving)
        return jax.vjp(run, moving, has_aux=True)

    def summarize(self, tiles: Tiles, params: _Closure) -> Outcome:
        """See `ChunkLoss`."""

        def of_tile(tile: Tile) -> Outcome:
            # The same steps as in `backward`, so that the compiler takes them once.
            losses, _, aux = self._vjp(params, tile)
            return jax.tree.map(lambda x: jnp.expand_dims(x, 1), Outcome(losses, aux))

        return tiles(of_tile, lambda whole, _: whole)

    def value(self, summary: Outcome, labels: Array, params: _Closure) -> tuple[Results, object]:
        """See `ChunkLoss`."""
        return Results(summary.losses), summary.aux

    def backward(
        self, g: Results, summary: Outcome, tile: Tile, params: _Closure
    ) -> TileCotangents[_Closure]:
        """See `ChunkLoss`."""
        losses, pull_back, _ = self._vjp(params, tile)
        by_params, *slopes = pull_back(jnp.ones_like(losses))[0]
        dlogits, drows = jax.tree.map(lambda d: chain(g.losses, d.astype(losses.dtype)), slopes)
        if jax.tree.leaves(by_params):
            # These are sums over the tokens, so a zero cotangent must cancel a NaN on the way.
            by_params = guarded(lambda g: pull_back(g)[0][0], g.losses[:, 0])
        if tile.rows.where is not None:
            selects = partial(constant_outside, where=tile.rows.where.any())
            by_params, dlogits, drows = jax.tree.map(selects, (by_params, dlogits, drows))
        dlogits = jnp.zeros_like(tile.logits) if dlogits is None else dlogits
        return dlogits, list(by_params), drows
