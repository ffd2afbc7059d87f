"""Loops, branches and linear solves whose own jaxprs are chunked.

A large array that such an equation only reads, as Sinkhorn's iteration reads its costs, is made
inside it from its small operands. Each iteration then computes it again, in chunks.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.chunk.loops import scan_in_chunks
from jaxops._src.chunk.producers import Producers
from jaxops._src.guard.primitive import with_other_program
from jaxops._src.jaxprs.control_flow import Subprogram, rebuild, rebuild_scan, subprograms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, as_written, evaluate, opened, traced
from jaxops._src.rows.graph import Equation, Variable

if TYPE_CHECKING:
    from jaxops._src.chunk.plan import JaxprPlan

#: The primitives that this file takes, beside that of `guard`.
NESTING = ("cond", "custom_linear_solve", "jit", "remat2", "scan", "while", "xla_metadata_call")


class Recomputes(IntEnum):
    """What the backward pass of a `scan` computes again."""

    NOTHING = 0
    ITERATIONS = 1
    """It keeps the carry of each iteration."""
    BLOCKS = 2
    """It keeps the carry of each block of iterations, whose length is the root of their number."""


def _jaxprs(equation: Equation) -> list[Subprogram]:
    """Beside its solver, a linear solve holds the product with its matrix and both transposes."""
    if equation.name != "custom_linear_solve":
        return subprograms(equation.eqn)
    params, every = equation.eqn.params, range(len(equation.operands))
    ends = [0, *itertools.accumulate(params["const_lengths"])]
    own = (every[start:stop] for start, stop in itertools.pairwise(ends))
    pairs = zip(params["jaxprs"], own, strict=True)
    return [Subprogram(closed, [*places, *every[ends[-1] :]]) for closed, places in pairs if closed]


def only_reads(equation: Equation, variables: Sequence[Variable]) -> bool:
    """Whether an equation's jaxprs get these operands as they are, in every iteration."""
    last = _jaxprs(equation)[-1]
    changing = [last.operands[i] for i in (*last.carried, *last.rows)]
    if equation.name == "custom_linear_solve":
        changing = list(range(sum(equation.eqn.params["const_lengths"]), len(equation.operands)))
    return not any(equation.operands[i] in variables for i in changing)


class Nested:
    """One such equation, with a plan for each of its jaxprs, or of `subs` in their place."""

    def __init__(
        self,
        equation: Equation,
        plan: Callable[[ClosedJaxpr, Sequence[Variable]], "JaxprPlan"],
        producers: Producers = Producers(),  # noqa: B008
        subs: list[Subprogram] | None = None,
    ) -> None:
        self.equation, self._producers, self._subs = equation, producers, subs or _jaxprs(equation)
        self._small = [x not in producers.results for x in equation.operands]
        self.operands = [*producers.operands, *itertools.compress(equation.operands, self._small)]
        self.results = equation.results
        self.plans = [plan(self._with_producers(sub), self._given(sub)) for sub in self._subs]
        self.recomputes = Recomputes.NOTHING

    @property
    def changes(self) -> bool:
        """Whether it differs from the equation."""
        return bool(self._producers.results or self.recomputes) or any(
            x.changes for x in self.plans
        )

    def _given(self, sub: Subprogram) -> list[Variable]:
        """The operands that give the inputs of a jaxpr."""
        own = (self.equation.operands[i] for i in sub.operands if self._small[i])
        return [*self._producers.operands, *own]

    def _with_producers(self, sub: Subprogram) -> ClosedJaxpr:
        """A jaxpr that takes the producers' operands, and then its own small ones."""
        if not self._producers.results:
            return sub.jaxpr
        count, operands = len(self._producers.operands), self.equation.operands

        def fun(*inputs: Array) -> list[Array]:
            small, reads_large = iter(inputs[count:]), not all(self._small[i] for i in sub.operands)
            large = self._producers(inputs[:count]) if reads_large else {}
            own = (next(small) if self._small[i] else large[operands[i]] for i in sub.operands)
            return jax.core.eval_jaxpr(*opened(sub.jaxpr), *own)

        own = zip(sub.operands, opened(sub.jaxpr)[0].invars, strict=True)
        types = [x.aval for x in self._producers.operands] + [
            v.aval for i, v in own if self._small[i]
        ]
        with self.equation.eqn.ctx.manager:
            return traced(fun, types)

    def __call__(self, operands: Sequence[Array]) -> list[Array]:
        """The results."""
        eqn, count = self.equation.eqn, len(self._producers.operands)
        shared, rest = list(operands[:count]), iter(operands[count:])
        given = [next(rest) if is_small else None for is_small in self._small]
        jaxprs = [id(sub.jaxpr) for sub in self._subs]

        def run(sub: Subprogram, shared: list[Array], inputs: list[Any]) -> list[Array]:
            plan = self.plans[jaxprs.index(id(sub.jaxpr))]
            return plan([*shared, *(x for x in inputs if x is not None)])

        with as_written(eqn):
            if self.equation.name == "custom_linear_solve":
                return self._solve(shared, given)
            if self.equation.name == "guard":
                return with_other_program(eqn, lambda *xs: self.plans[0](xs), given)
            if self.recomputes:
                (body,) = self._subs
                return rebuild_scan(
                    eqn.params, lambda xs: run(body, shared, xs), body, given, self._scan
                )
            return rebuild(eqn, run, given, shared)

    def _solve(self, shared: list[Array], given: list[Any]) -> list[Array]:
        params, plans = self.equation.eqn.params, iter(zip(self._subs, self.plans, strict=True))
        sides, jaxprs, consts = given[sum(params["const_lengths"]) :], [], list[Any]()
        for old in params["jaxprs"]:
            sub, plan = next(plans) if old else (None, None)
            own = (
                []
                if sub is None
                else [*shared, *(given[i] for i in sub.operands[: -len(sides)] if self._small[i])]
            )
            jaxprs.append(plan and traced(lambda *xs, plan=plan: plan(xs), plan.input_types))
            consts.append(own)
        changes: dict[str, Any] = {"jaxprs": jaxprs, "const_lengths": list(map(len, consts))}
        changes = {key: type(params[key])(*value) for key, value in changes.items()}
        return evaluate(
            self.equation.eqn.replace(params=params | changes), *itertools.chain(*consts), *sides
        )

    def _scan(
        self, iteration: Any, carry: Any, rows: Any, *, length: int, reverse: bool, unroll: int
    ) -> tuple[list[Array], list[Array]]:
        """`lax.scan`, with checkpoints."""
        step = jax.checkpoint(iteration, prevent_cse=unroll != 1)
        if self.recomputes is Recomputes.ITERATIONS:
            return lax.scan(step, carry, rows, length, reverse, unroll)

        def in_order(arrays: list[Array]) -> list[Array]:
            return [jnp.flip(x, 0) for x in arrays] if reverse else arrays

        @jax.checkpoint
        def block(carry: list[Array], own: Any) -> tuple[list[Array], list[Array]]:
            return lax.scan(step, carry, own[0], len(own[1]), unroll=unroll)

        each = in_order(rows), jnp.zeros((length, 0))  # which tells a block its length
        carry, rows = scan_in_chunks(block, carry, each, length, math.isqrt(length))
        return carry, in_order(rows)
