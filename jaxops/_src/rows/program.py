"""Goes back from the rows of a result to the parts that they need, and computes a single row."""

import functools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import vary, varying
from jaxops._src.jaxprs.control_flow import named_axes, subprograms
from jaxops._src.rows.graph import Equation, Variable
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.views import Shape, View

_MOST_VIEWS = 64  # of one variable; each shift along the rows multiplies them


class Part(NamedTuple):
    """One row of an array, or without a view all of it."""

    variable: Variable
    view: View | None

    @property
    def shape(self) -> Shape:
        """It has the rank of the array."""
        shape = self.variable.shape
        return shape if self.view is None else self.view.of_row(shape)

    @property
    def nbytes(self) -> int:
        """Those of its entries."""
        return math.prod(self.shape) * self.variable.aval.dtype.itemsize

    @property
    def unmoved(self) -> "Part":
        """The part in a view without moves, which is all that a rule must handle."""
        return self._replace(view=self.view and View(self.view.digits))

    def then(self, later: "Part") -> "Part":
        """What `later` needs, if its `unmoved` part needs this one."""
        return self._replace(view=self.view.then(later.view)) if self.view and later.view else self


Arrays = Mapping[Part, Array]


class Rule(ABC):
    """How one equation makes parts of its results. Their views have no moves."""

    @abstractmethod
    def needs(self, part: Part) -> Sequence[Part]:
        """The parts that it is made from. Raises an `Obstacle` if the rows are not independent."""

    @abstractmethod
    def __call__(self, parts: Sequence[Part], given: Arrays) -> Sequence[Array]:
        """Computes some parts of one group, from all that they need."""

    def group(self, part: Part) -> Hashable:
        """Parts of the same group are computed together."""
        return None

    def inner(self, parts: Sequence[Part]) -> Iterable["Evaluation"]:
        """What the jaxprs that the equation holds evaluate for these parts."""
        return ()

    def is_linear(self, parts: Sequence[Part]) -> bool:
        """Whether the equation's own backward rule is linear in the cotangents of these parts."""
        return True


class Evaluation(NamedTuple):
    """One call of a rule."""

    equation: Equation
    rule: Rule
    parts: list[Part]
    is_moved: bool
    """Whether moves leave out or repeat some rows of its results."""
    repeats: int = 1
    """The iterations of the loops around it, each of which keeps residuals."""

    @property
    def unmoved(self) -> list[Part]:
        """The parts as the rule takes them."""
        return [x.unmoved for x in self.parts]

    def nested(self) -> Iterator["Evaluation"]:
        """This one, and all that take place inside it."""
        yield self
        for inner in self.rule.inner(self.unmoved):
            for x in inner.nested():
                yield x._replace(
                    is_moved=x.is_moved or self.is_moved, repeats=x.repeats * self.repeats
                )

    def nonlinear(self) -> list["Evaluation"]:
        """Those of them whose backward rule is not linear."""
        return [x for x in self.nested() if not x.rule.is_linear(x.unmoved)]


def has_nonlinear_rules(evaluations: Iterable[Evaluation], *, is_whole: bool = False) -> bool:
    """Whether a backward rule is not linear, so that its cotangent must not be scaled afterwards.

    Raises an `Obstacle` if such a rule would not get the very cotangent that the plain function
    gives it: all of it at once, and for each row just once. `is_whole` says that there is one row.
    """
    nonlinear = [x for each in evaluations for x in each.nonlinear()]
    uses = Counter(x.equation for x in nonlinear)
    for x in nonlinear:
        if x.is_moved or uses[x.equation] > 1 or not (is_whole or x.parts[0].view):
            raise Obstacle(Reason.NOT_LINEAR, x.equation)
    return bool(nonlinear)


def collective_axes(evaluations: Iterable[Evaluation]) -> frozenset[Hashable]:
    """The named axes along which a row communicates. Each device may get another cotangent."""
    eqns = (x.equation.eqn for each in evaluations for x in each.nested())
    leaves = (x for x in eqns if x.primitive.name != "axis_index" and not subprograms(x))
    return frozenset().union(*map(named_axes, leaves))


class Origin(Enum):
    """Where a program gets a part from."""

    INPUT = auto()
    MADE = auto()
    MADE_IF_POSSIBLE = auto()
    """It becomes an input if there is an obstacle."""


class RowProgram:
    """Makes parts of a graph's arrays from those parts that it takes as its inputs.

    Args:
        rule_for: Gives the rule of an equation.
        origin: Says where a part comes from. It may raise an `Obstacle` for a part that must not be
            needed, which is blamed on the equation that needs it.
    """

    def __init__(
        self, rule_for: Callable[[Equation], Rule], origin: Callable[[Part], Origin]
    ) -> None:
        self.rule_for, self._origin = functools.cache(rule_for), origin
        self._operands: dict[Part, Sequence[Part] | None] = {}
        self._views: Counter[Variable] = Counter()
        self.obstacles: dict[Part, Obstacle] = {}
        """Why some parts are not made. Those that were only to be made if possible are inputs."""

    def add(self, part: Part) -> None:
        """Finds out how to make a part. Raises an `Obstacle` if its rows are not independent."""
        # The search keeps its own stack, since a chain may be longer than Python's.
        stack = [self._search(part)]
        while stack:
            operand = next(stack[-1], None)
            if operand is None:
                stack.pop()
            else:
                stack.append(self._search(operand))
        if part not in self._operands:
            raise self.obstacles[part]

    def _search(self, part: Part) -> Iterator[Part]:
        """Settles one part, and yields each operand that must be settled first."""
        if part in self._operands or part in self.obstacles:
            return
        equation = part.variable.equation
        try:
            origin = Origin.MADE if part.variable.size == 0 else self._origin(part)
        except Obstacle as obstacle:
            self.obstacles[part] = obstacle.with_traceback(None)
            return
        if part.variable.size == 0 or origin is Origin.INPUT or equation is None:
            self._operands[part] = () if part.variable.size == 0 else None
            return
        try:
            self._views[part.variable] += 1
            if self._views[part.variable] > _MOST_VIEWS:
                raise Obstacle
            operands = [x.then(part) for x in self.rule_for(equation).needs(part.unmoved)]
            for x in operands:
                yield x
                if x not in self._operands:
                    raise self.obstacles[x]
            self._operands[part] = operands
        except Obstacle as obstacle:
            self.obstacles[part] = obstacle.at(equation).with_traceback(None)
            if origin is Origin.MADE_IF_POSSIBLE:
                self._operands[part] = None

    def operands(self, part: Part) -> Sequence[Part]:
        """Those that a part is made from."""
        return self._operands[part] or ()

    def parts(self, wanted: Iterable[Part], given: Collection[Part] = ()) -> list[Part]:
        """All that lead to some, back to the inputs or to those that are given."""
        found = [x for x in dict.fromkeys(wanted) if x not in given]
        seen = set(found)
        for part in found:
            for x in self.operands(part):
                if x not in seen and x not in given:
                    seen.add(x)
                    found.append(x)
        return found

    def inputs(self, wanted: Iterable[Part], given: Collection[Part] = ()) -> list[Part]:
        """Those of them that the program does not make."""
        return [part for part in self.parts(wanted, given) if self._operands[part] is None]

    def evaluations(self, wanted: Iterable[Part], given: Collection[Part] = ()) -> list[Evaluation]:
        """The calls of rules that make some parts, in the order of the graph."""
        groups: dict[tuple[Equation, Any, Hashable], list[Part]] = defaultdict(list)
        for part in self.parts(wanted, given):
            (variable, view), equation = part, part.variable.equation
            if equation and variable.size != 0 and self._operands[part] is not None:
                moves = view and view.moves and (view.sizes, view.moves)
                groups[equation, moves, self.rule_for(equation).group(part.unmoved)].append(part)
        found = (
            Evaluation(x, self.rule_for(x), own, bool(moves))
            for (x, moves, _), own in groups.items()
        )
        return sorted(found, key=lambda x: x.equation.place)

    def __call__(
        self, wanted: Sequence[Part], given: Arrays, selected: Array | None = None
    ) -> list[Array]:
        """Computes some parts for one row.

        Args:
            wanted: The parts.
            given: The inputs. Under a `shard_map` they may vary over more axes than they did when
                the graph was traced, and then all results do.
            selected: Whether the row counts. If not, its cotangents are 0, to which a backward rule
                that is not linear must add nothing.
        """
        found = dict(given)
        more = frozenset().union(
            *(varying(x) - varying(part.variable.aval) for part, x in given.items())
        )

        def read(part: Part) -> Array:
            is_empty = part.variable.size == 0
            return vary(
                jnp.zeros(part.shape, part.variable.aval.dtype) if is_empty else found[part], more
            )

        for each in self.evaluations(wanted, given):
            needs = (
                (x, x.then(part)) for part in each.parts for x in each.rule.needs(part.unmoved)
            )
            operands = {x: read(moved) for x, moved in needs}
            if selected is not None and each.nonlinear():
                operands = {part: constant_unless(selected, x) for part, x in operands.items()}
            found.update(zip(each.parts, each.rule(each.unmoved, operands), strict=True))
        return list(map(read, wanted))


def constant_unless(flag: Array, x: Array) -> Array:
    """`x`, which no derivative reaches unless the flag is set."""
    return jnp.where(flag, x, lax.stop_gradient(x)) if is_inexact(jax.typeof(x)) else x
