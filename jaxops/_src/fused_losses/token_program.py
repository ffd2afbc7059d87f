"""Turns the function that a user gives `linear_loss` into the program for one token."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import max_dim, min_dim

from jaxops._src.core.arguments import Shape
from jaxops._src.core.arrays import is_static
from jaxops._src.core.dtypes import is_float
from jaxops._src.fused_losses.row_loss import Inputs, Outcome, RowLoss, as_part
from jaxops._src.jaxprs.lines import line_of
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, as_written, evaluate
from jaxops._src.rows.equivalents import empty_results
from jaxops._src.rows.graph import Graph, Variable, equations_behind
from jaxops._src.rows.inner import Context, jaxpr_of_a_call
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.primitives import bind, draws_other_noise
from jaxops._src.rows.program import (
    Origin,
    Part,
    RowProgram,
    collective_axes,
    constant_unless,
    has_nonlinear_rules,
)
from jaxops._src.rows.rules import rule_for
from jaxops._src.rows.views import Cut, Pad, View

_ADVICE = {
    Reason.MIXES: (
        "Compute what needs several tokens outside `fun`, and pass it in `per_token` or as "
        "`weights=`; take sums and means with `where=` and `reduction=`. If each token is treated "
        "by itself after all, write `fun` for one token and apply `jax.vmap`."
    ),
    Reason.UNKNOWN: (
        "If it treats each token by itself, apply it to one token at a time under `jax.lax.map`. "
        "Else compute it outside `fun`, and pass it in `per_token`."
    ),
    Reason.NOISE: "Draw the noise outside any loop, branch or checkpoint in `fun`.",
}


def _message(obstacle: Obstacle | None, subject: str = "`fun`") -> str:
    assert obstacle is not None
    verb = "may mix" if obstacle.reason is Reason.UNKNOWN else "mixes"
    return (
        f"linear_loss: {subject} {verb} tokens{obstacle.line}: `{obstacle.name}` "
        f"{obstacle.reason.value}. It runs on chunks of the tokens, so a token's results must "
        f"depend on its own rows alone. {_ADVICE.get(obstacle.reason, _ADVICE[Reason.MIXES])}"
    )


def _own_rows(view: View | None, count: int) -> tuple[int, int] | None:
    """The range of tokens that get their own row of an argument, if none gets another's.

    `lax.map` with a `batch_size` slices the tokens apart, and joins them again.
    """
    if view is None or view.digits != View.along([0], (count,)).digits:
        return None
    start, stop, shift = 0, count, 0
    for move in view.moves:
        if isinstance(move, Cut) and len(move.bounds) == 1 and move.bounds[0][2] == 1:
            first, limit, _ = move.bounds[0]
            start, stop = max_dim(start, first) - first, min_dim(stop, limit) - first
            shift += first
        elif isinstance(move, Pad) and len(move.widths) == 1:
            before = move.widths[0][0]
            start, stop, shift = start + before, stop + before, shift - before
        else:
            return None
    return (start, stop) if shift == 0 or min_dim(start, stop) == stop else None


class TokenProgram:
    """A function of the logits and the `per_token` of all tokens, analysed for one token.

    What it computes without those arguments is computed once, before the loop over the tokens.

    Args:
        closed: Its jaxpr. All inputs and results begin with the axis of the tokens.
        closure: Gets the arrays that it closes over. The program holds none of them, since caches
            keep it alive.
    """

    def __init__(self, closed: ClosedJaxpr, closure: dict[Variable, Array]) -> None:
        def constant(x: Any) -> Variable:
            found = Variable.of(x)
            if not found.is_constant or (found.shape and is_float(x)):
                closure[found], found.known = x, None
            return found

        self._graph = graph = Graph(
            closed,
            lambda eqn: empty_results(eqn) or jaxpr_of_a_call(eqn),
            constant=constant,
            general=True,
        )
        self._count = count = graph.inputs[0].shape[0]
        self._on_logits, self._on_tokens = set(graph.inputs[:1]), set(graph.inputs)
        for equation in graph.equations:
            for dependent in (self._on_logits, self._on_tokens):
                if not dependent.isdisjoint(equation.operands):
                    dependent.update(equation.results)
        # A single token has no others to mix with, so the program takes all of each array.
        self._view = None if count == 1 else View.along([0], (count,))
        self._wanted = [Part(y, self._view) for y in graph.outputs]

        self.gradient_error: str | None = None
        """Why the function must not be differentiated, if one of its custom rules mixes tokens."""
        if self._obstacle(keeps_derivatives=True):
            in_a_rule = self._obstacle(keeps_derivatives=True, blames=True)
            if self._obstacle(keeps_derivatives=False):
                raise ValueError(_message(self._obstacle(keeps_derivatives=False, blames=True)))
            self.gradient_error = _message(in_a_rule, "a custom derivative in `fun`")

    def _origin(self, blames: bool, part: Part) -> Origin:
        variable, equation = part.variable, part.variable.equation
        if variable not in self._on_tokens:
            if part.view is None:
                return Origin.MADE if variable.is_constant else Origin.INPUT
            return Origin.MADE_IF_POSSIBLE
        is_mixed = blames and part.view is None and self._count in variable.shape
        if self._view and (is_mixed if equation else not _own_rows(part.view, self._count)):
            raise Obstacle
        is_noise = equation and variable not in self._on_logits and draws_other_noise(equation.eqn)
        return Origin.INPUT if is_noise and self._view else Origin.MADE

    def _obstacle(self, *, keeps_derivatives: bool, blames: bool = False) -> Obstacle | None:
        """Builds the program, or says what is in the way.

        A function that mixes tokens fails where it first reads an argument. With `blames` it fails
        at the last equation that reads all rows of an array, which is the line to show the user.
        """
        context = Context(rule_for, general=True, keeps_derivatives=keeps_derivatives)
        self._program = RowProgram(context.rule, functools.partial(self._origin, blames))
        try:
            for part in self._wanted:
                self._program.add(part)
            evaluations = self._program.evaluations(self._wanted)
            self.is_linear = not has_nonlinear_rules(evaluations, is_whole=self._view is None)
        except Obstacle as obstacle:
            return obstacle
        self.collective_axes: frozenset[Hashable] = collective_axes(evaluations)
        inputs = self._program.inputs(self._wanted)
        self._arguments = [x for x in inputs if x.variable in self._graph.inputs]
        self._others = Inputs.of([x for x in inputs if x not in self._arguments])
        self._needs_positions = any(x.view and x.view.moves for x in self._arguments)
        return None

    def operands(
        self, closure: Mapping[Variable, Array], per_token: Callable[[int], Array], tokens: Shape
    ) -> tuple[list[Array], tuple[Array, ...]]:
        """The engine's `params`, and what it takes for each token after the user's `per_token`.

        Args:
            closure: The arrays that the function closes over.
            per_token: Gives one of those arguments for all tokens, as the function was traced.
            tokens: The shape of the tokens.
        """
        arrays, logits = dict(closure), self._graph.inputs[0]
        wanted = [x.variable for x in (*self._others.shared, *self._others.by_token)]
        for equation in equations_behind(wanted):
            arguments = enumerate(self._graph.inputs[1:])
            arrays |= {x: per_token(i) for i, x in arguments if x in equation.operands}
            with as_written(equation.eqn):
                operands = [x.read(arrays) for x in equation.operands]
                is_cast = equation.name == "pvary"  # which an argument may not need
                results = bind(equation, operands) if is_cast else evaluate(equation.eqn, *operands)
            arrays.update(zip(equation.results, results, strict=True))
        for part in self._others.by_token:
            x, obstacle = part.variable, self._program.obstacles.get(part)
            if x.equation and is_static(x.size, logits.size) and x.size >= logits.size:
                warnings.warn(
                    f"linear_loss: the array{line_of(x.equation.path)} is as large as all logits, "
                    f"and is made whole: {obstacle or Obstacle(Reason.NOISE, x.equation)}.",
                    stacklevel=1,
                )
        params, rows = self._others.operands(arrays, tokens)
        if self._needs_positions:
            rows += (jnp.arange(self._count, dtype=jnp.int32).reshape(*tokens, 1),)
        return params, rows

    def loss(self, structure: Any) -> RowLoss:
        """The loss for the engine. The structure is that of the function's `Outcome`."""
        count = len(self._graph.inputs) - 1

        def of_token(
            params: list[Array], logits: Array, rows: Sequence[Array], selected: Array | None
        ) -> Outcome:
            arguments = dict(zip(self._graph.inputs, [logits, *rows[:count]], strict=True))
            given = self._others.of_token(
                params, tuple(rows[count : len(rows) - self._needs_positions])
            )
            for part in self._arguments:
                given[part] = as_part(arguments[part.variable], part)
                if part.view and part.view.moves and (own := _own_rows(part.view, self._count)):
                    is_used = (own[0] <= rows[-1][0]) & (rows[-1][0] < own[1])
                    given[part] = constant_unless(is_used, given[part])
            results = self._program(self._wanted, given, selected)
            return jax.tree.unflatten(structure, [y[0] for y in results])

        return RowLoss.of(
            of_token,
            math.prod(self._graph.inputs[0].shape[1:]),
            is_linear=self.is_linear,
            collective_axes=self.collective_axes,
            gradient_error=self.gradient_error,
        )
