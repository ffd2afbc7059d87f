"""Regions: results that one loop over rows computes, with the large arrays that they come from."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array

from jaxops._src.chunk.large import LargeArrays
from jaxops._src.chunk.reductions import CarriedReduction
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import varying
from jaxops._src.jaxprs.control_flow import has_own_rule, has_side_effects, subprograms
from jaxops._src.jaxprs.primitives import CHEAP, CONTRACTIONS
from jaxops._src.rows.equivalents import is_fused_loss
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.inner import Context
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.program import (
    Evaluation,
    Origin,
    Part,
    RowProgram,
    Rule,
    collective_axes,
    has_nonlinear_rules,
)
from jaxops._src.rows.rules import rule_for
from jaxops._src.rows.views import Pad, Repeat, View

#: These cost too much to compute again in a region, unless they read a large array.
_COSTLY = (
    *CONTRACTIONS,
    "custom_linear_solve",
    "guard",
    "scan",
    "shard_map",
    "triangular_solve",
    "while",
)


def _residuals(evaluation: Evaluation) -> int:
    leaves = (x for x in evaluation.nested() if not subprograms(x.equation.eqn))
    stored = (x for x in leaves if x.equation.name not in CHEAP)
    sizes = sorted(x.repeats * y.nbytes for x in stored for y in x.parts if y.view)
    keeps_few = has_own_rule(evaluation.equation.eqn) or is_fused_loss(evaluation.equation.eqn)
    return sum(sizes[-2:] if keeps_few else sizes)


@dataclass(eq=False)
class Region:
    """Results that are made from the same rows of large arrays."""

    program: RowProgram
    large: set[Part]
    stacked: list[Part] = field(default_factory=list)
    """The results that have these rows, in views without moves."""
    reduced: list[CarriedReduction] = field(default_factory=list)
    """The results that reduce the rows."""
    logits: Part | None = None
    """The product that the engine takes, if it runs the region."""

    @property
    def wanted(self) -> list[Part]:
        """What the program must give for each row."""
        return [*self.stacked, *(x for each in self.reduced for x in each.parts)]

    @property
    def count(self) -> int:
        """The number of rows."""
        view = self.wanted[0].view
        assert view is not None
        return math.prod(view.sizes)

    @property
    def row_bytes(self) -> int:
        """What the largest array takes for one row, or the residuals that a loop stacks of it."""
        made = (
            (x, each.repeats)
            for top in self.program.evaluations(self.wanted)
            for each in top.nested()
            for x in each.parts
        )
        sizes = (n * x.nbytes for x, n in made if x.view)
        return max(sizes, default=0)

    @property
    def row_residuals(self) -> int:
        """What all the arrays take for one row, but for those that XLA fuses."""
        return sum(map(_residuals, self.program.evaluations(self.wanted)))

    @property
    def shared(self) -> list[Variable]:
        """The arrays that every row reads whole."""
        return [x for x, view in self.program.inputs(self.wanted) if view is None]

    @property
    def operands(self) -> list[Variable]:
        """The arrays that it reads."""
        parts = [
            *self.program.inputs(self.wanted),
            *(x for each in self.reduced for x in each.base),
        ]
        return list(dict.fromkeys(x.variable for x in parts))

    @property
    def results(self) -> list[Variable]:
        """The arrays that it makes."""
        return [*(x.variable for x in self.stacked), *(x.equation.results[0] for x in self.reduced)]

    @property
    def nonlinear(self) -> set[Equation]:
        """Its equations that have a backward rule which is not linear, or hold one."""
        return {x.equation for x in self.program.evaluations(self.wanted) if x.nonlinear()}

    @property
    def largest(self) -> int:
        """The entries of the largest array that it replaces."""
        return max(x.variable.size for x in self.large)

    @property
    def is_wasteful(self) -> bool:
        """Whether it computes rows that nothing uses, or the same rows again for many readers."""
        views = [(x, x.view) for x in self.large if x.view]
        products = {
            x for x, _ in views if x.variable.equation and x.variable.equation.name in CONTRACTIONS
        }
        return any(
            view.has(Pad)
            or (view.has(Repeat) and x in products)
            or self.count * math.prod(x.shape) > 4 * self.largest
            for x, view in views
        )

    def absorb(self, other: "Region") -> None:
        """Makes the results of another region too."""
        self.large |= other.large
        self.stacked += other.stacked
        self.reduced += other.reduced


@dataclass(eq=False)
class Bystander:
    """A result that ignores the large operands of its equation, such as the counter of a loop."""

    rule: Rule
    part: Part

    @property
    def operands(self) -> list[Variable]:
        """The arrays that it reads."""
        return [x.variable for x in self.rule.needs(self.part)]

    @property
    def results(self) -> list[Variable]:
        """The one array that it makes."""
        return [self.part.variable]

    def __call__(self, operands: Sequence[Array]) -> Sequence[Array]:
        """The results, without the rest of the equation."""
        return self.rule([self.part], dict(zip(self.rule.needs(self.part), operands, strict=True)))


def _views(variable: Variable) -> Iterator[View]:
    """Each axis by itself, and then more and more of the leading ones together."""
    axes = tuple(i for i, n in enumerate(variable.shape) if n != 1)
    yield from (View.along([i], variable.shape) for i in axes)
    yield from (View.along(axes[:n], variable.shape) for n in range(2, len(axes) + 1))


def _copied_entries(part: Part, count: int) -> int:
    """For so many rows. A slice may cut them out of more, to which the part is broadcast first."""
    if part.view is None:
        return 0
    repeats = (math.prod(x.shape) for x in part.view.moves if isinstance(x, Repeat))
    return max([count, *repeats]) * math.prod(part.shape)


def _is_split_within(part: Part) -> bool:
    """Whether devices share a row. The engine would undo that, and give each the whole kernel."""
    return any(part.view and not part.view.on(x.axis) for x in part.variable.splits.values())


class Family:
    """Finds the regions for a result that depends on one family of large arrays."""

    def __init__(self, large: LargeArrays, first: int, *, engine: bool) -> None:
        self._large, self._first, equations = large, first, large.equations[first]
        self.program = RowProgram(Context(rule_for).rule, self._origin)
        self.obstacles: dict[Variable, list[Obstacle]] = {}
        """For each result, what was in the way of the regions that were tried."""
        readers = [x for x in equations if large.read_by(x)]
        self._is_logits = engine and large.is_logits(first)
        small = (y.size for x in readers for y in x.results if y not in large.family)
        self._largest_result = max(small, default=0)

    def _origin(self, part: Part) -> Origin:
        (variable, view), large = part, self._large
        equation, is_large = variable.equation, variable in large.family
        if is_large and view is None:
            raise Obstacle(needs=variable)
        if view is None or equation is None:
            return Origin.INPUT
        if view.has(Repeat) and not is_large and variable not in large.broadcasts:
            return Origin.INPUT  # or each of the rows that share it would make it again
        if has_side_effects(equation.eqn) or equation.name == "shard_map":
            if is_large:
                raise Obstacle(why_whole(equation), equation)
            return Origin.INPUT
        if is_large:
            return Origin.MADE
        # What lies between two large arrays, such as a row's maximum, needs no loop of its own.
        reads, is_costly = (
            large.read_by(equation),
            equation.name in _COSTLY or is_fused_loss(equation.eqn),
        )
        is_between = self._first in large.upstream[variable] and not is_costly
        is_own = self._first in reads if reads else is_between
        return Origin.MADE_IF_POSSIBLE if is_own or variable in large.broadcasts else Origin.INPUT

    def _completed(self, region: Region) -> Region:
        """With its large parts. Raises an `Obstacle` if it cannot make them, or saves nothing."""
        program, large, wanted = self.program, self._large, region.wanted
        for part in wanted:
            program.add(part)
        parts, inputs = program.parts(wanted), program.inputs(wanted)
        region.large = {
            x
            for x in parts
            if x.variable in large.family
            or (x.variable.equation in large.loops and x not in inputs)
        }
        if not region.large and not set(wanted).isdisjoint(inputs):
            raise program.obstacles.get(wanted[0], Obstacle())
        region.large = region.large or set(wanted)  # a call may have a result that ignores them
        has_nonlinear_rules(program.evaluations(wanted))
        # An input that several rows share is copied for each, which must not be large itself.
        if any(
            _copied_entries(x, region.count) > max(region.largest / 4, x.variable.size)
            for x in inputs
        ):
            raise Obstacle
        return region

    def regions(self, variable: Variable, *, reduced: bool = False) -> Iterator[Region]:
        """Those in which the result has the rows, or else those in which it reduces them."""
        equation, new = variable.equation, functools.partial(Region, self.program, set())
        assert equation is not None
        obstacles = self.obstacles.setdefault(variable, [])
        if reduced:
            tried = [new(reduced=[x]) for x in CarriedReduction.all_of(equation)]
        else:
            tried = [new([Part(variable, view)]) for view in _views(variable)]
        for region in tried:
            try:
                yield self._completed(region)
            except Obstacle as obstacle:
                obstacles.append(obstacle.at(equation))

    def bystander(self, equation: Equation, variable: Variable) -> Bystander | None:
        """For a result of an equation that reads large arrays, if it needs none of them."""
        found = Bystander(self.program.rule_for(equation), Part(variable, None))
        if has_side_effects(equation.eqn) or self._large.families(found.operands):
            return None
        is_large = equation in self._large.loops and is_inexact(variable.aval)
        return (
            None
            if is_large or Evaluation(equation, found.rule, [found.part], False).nonlinear()
            else found
        )

    def _is_head(self, part: Part) -> bool:
        """Whether a part is one token's row of `hidden @ kernel`."""
        equation = part.variable.equation
        if equation is None or equation.name != "dot_general":
            return False
        (summed, _), (batch, _) = equation.eqn.params["dimension_numbers"]
        hidden, kernel = sorted(self.program.operands(part), key=lambda x: x.view is None)
        is_vector = len(summed) == 1 and not batch and sum(n != 1 for n in hidden.shape) <= 1
        is_matrix = kernel.view is None and len(kernel.shape) == 2 and 1 not in kernel.shape
        is_given = hidden in self.program.inputs([part])
        return (
            is_vector
            and is_matrix
            and is_given
            and jnp.issubdtype(part.variable.aval.dtype, jnp.floating)
        )

    def _suits_the_engine(self, region: Region) -> bool:
        """The engine scales gradients after it has formed them, and types all its results alike."""
        parts, evaluations = (
            self.program.parts(region.wanted),
            self.program.evaluations(region.wanted),
        )
        is_complex = any(jnp.issubdtype(x.variable.aval.dtype, jnp.complexfloating) for x in parts)
        varies_more = any(varying(x.variable.aval) - varying(region.results[0].aval) for x in parts)
        return not (
            is_complex
            or varies_more
            or region.is_wasteful
            or collective_axes(evaluations)
            or region.nonlinear
        )

    def for_the_engine(self, variable: Variable) -> Region | None:
        """One whose rows are the tokens of a product whose result enters no second product."""
        if not self._is_logits or variable.size > self._largest_result:
            return None
        for region in self.regions(variable):
            heads = [
                x
                for x in self.program.parts(region.wanted)
                if x in region.large and self._is_head(x)
            ]
            if heads and self._suits_the_engine(region) and not any(map(_is_split_within, heads)):
                region.logits = max(heads, key=self._rank)
                return region
        return None

    def _rank(self, head: Part) -> tuple[bool, int]:
        """The engine takes a student's product before a teacher's, and a large one first."""
        readers = [x for x in self._large.equations[self._first] if head.variable in x.operands]
        makers = [x.variable.equation for x in self.program.operands(head) if x.variable.equation]
        is_differentiated = all(x.name != "stop_gradient" for x in readers + makers)
        return is_differentiated, sum(x.variable.size for x in self.program.operands(head))

    def for_a_loop(self, variable: Variable, max_bytes: int) -> Iterator[Region]:
        """All regions, from the best. The rows of a good one are small, and are made only once."""
        others = []
        for reduced in (False, True):
            for region in self.regions(variable, reduced=reduced):
                if 4 * region.row_bytes <= max_bytes and not region.is_wasteful:
                    yield region
                else:
                    others.append(region)
        least = min((x.count * x.row_bytes for x in others), default=0)
        yield from sorted(others, key=lambda x: (x.count * x.row_bytes > 4 * least, x.row_bytes))


def why_whole(equation: Equation) -> Reason:
    """For an equation with an effect, or a `shard_map`. No region computes those."""
    return Reason.EFFECT if has_side_effects(equation.eqn) else Reason.PLACES
