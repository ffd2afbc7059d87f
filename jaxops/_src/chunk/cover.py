"""Goes back from the outputs, and gives each needed array to a region or to its own equation."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from jaxops._src.chunk.large import LargeArrays
from jaxops._src.chunk.nested import Nested
from jaxops._src.chunk.regions import Bystander, Family, Region, why_whole
from jaxops._src.chunk.scalar_rules import ScalarRule
from jaxops._src.core.sharding import varying
from jaxops._src.jaxprs.control_flow import has_side_effects
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.program import has_nonlinear_rules

#: What the plan runs, one after the other.
Unit = Equation | Region | Bystander | ScalarRule | Nested


class Cover:
    """The regions that compute all that is made from the large arrays.

    `nest` gives an equation with its large operands made inside it, if that helps.
    """

    def __init__(
        self,
        graph: Graph,
        large: LargeArrays,
        max_bytes: int,
        nest: Callable[[Equation, LargeArrays], Nested | None],
        *,
        guarded: bool,
    ) -> None:
        self.makers: dict[Variable, Unit] = {}
        """What makes each result that its own equation does not."""
        self._whole: dict[Variable, Obstacle | None] = {}
        """The large arrays that are needed whole, and why; `None` for one that is returned. Unless
        there are none, the cover is of no use."""
        self._suspects: dict[Variable, Obstacle] = {}
        """The large arrays that a region which failed would have needed whole."""
        self._large, self._max_bytes, self._guarded = large, max_bytes, guarded
        self._nest = nest
        self._families = {
            first: Family(large, first, engine=not guarded) for first in large.equations
        }
        self._readers: dict[Variable, set[Region]] = defaultdict(set)
        """For each needed array, the first regions on its ways to the outputs."""
        self._later: dict[Region, set[Region]] = {}
        """The same for the results of each region."""
        self._nonlinear: dict[Equation, Region] = {}
        """The one region that may compute an equation whose backward rule is not linear."""
        for y in graph.outputs:
            self._need(y, set(), None)
        for equation in reversed(graph.equations):
            self._give_out(equation)

    def _need(self, variable: Variable, readers: set[Region], obstacle: Obstacle | None) -> None:
        self._readers[variable] |= readers
        if variable in self._large.family:
            self._whole.setdefault(variable, obstacle)

    def _give_out(self, equation: Equation) -> None:
        """Places its small results in regions. If one is left, the equation runs as written."""
        wanted = [y for y in equation.results if y in self._readers and y not in self._large.family]
        left = [y for y in wanted if not self._place(equation, y)]
        if not left and not has_side_effects(equation.eqn):
            return
        obstacles, readers = self._obstacles(equation, left), set[Region]()
        readers.update(*(self._readers[y] for y in left))
        unit: Unit = equation
        if self._large.families(equation.operands):
            rule = None if self._guarded else ScalarRule.of(equation, self._large)
            unit = rule or self._nest(equation, self._large) or equation
        if unit is not equation:
            self.makers.update(dict.fromkeys(left, unit))
        for x in unit.operands:
            self._need(x, readers, obstacles[0])
        if unit is equation:
            self._suspects |= {x.needs: x for x in obstacles if x.needs}
        if region := self._nonlinear.get(equation):  # which would share the cotangent with this
            for part in region.large:
                self._whole.setdefault(part.variable, Obstacle(Reason.NOT_LINEAR, equation))

    def _obstacles(self, equation: Equation, results: list[Variable]) -> list[Obstacle]:
        """Those that kept some results from a region, from the most telling."""
        if has_side_effects(equation.eqn) or equation.name == "shard_map":
            return [Obstacle(why_whole(equation), equation)]
        families = (self._families[first] for first in self._large.read_by(equation))
        found = [x for family in families for y in results for x in family.obstacles.get(y, ())]
        found.sort(key=lambda x: (x.reason is Reason.MIXES, x.equation is equation))
        return [*found, Obstacle(Reason.MIXES, equation)]

    def to_give_up(self) -> dict[Variable, Obstacle | None]:
        """The smallest arrays in the way, in each family. The others may then be chunked."""
        needed = self._large.families(self._whole)
        found = {x: why for x, why in self._suspects.items() if self._large.family[x] in needed}
        smallest: dict[int | None, float] = defaultdict(lambda: math.inf)
        for x in self._whole:
            first = self._large.family.get(x)
            smallest[first] = min(smallest[first], x.size)
        smaller = {
            x: why for x, why in found.items() if 2 * x.size <= smallest[self._large.family[x]]
        }
        busy = self._large.families(smaller)
        return smaller | {
            x: why
            for x, why in self._whole.items()
            if (first := self._large.family.get(x)) not in busy and x.size < 2 * smallest[first]
        }

    def _regions(self, equation: Equation, variable: Variable) -> Iterator[Region]:
        """Those that could make a result, from the best."""
        for first in self._large.read_by(equation):
            yield from filter(None, [self._families[first].for_the_engine(variable)])
            yield from self._families[first].for_a_loop(variable, self._max_bytes)
            return
        # The engine takes all that follows for each token, since what is left may then be linear.
        upstream = self._large.upstream
        for first in sorted(upstream[variable] if len(equation.results) == 1 else (), reverse=True):
            region = self._families[first].for_the_engine(variable)
            if region and not any(first in upstream[x] for x in region.operands):
                yield region

    def _place(self, equation: Equation, variable: Variable) -> bool:
        """Gives a result to a region: one that makes the same rows already, or else a new one."""
        later: set[Region] | None = None
        for new in self._regions(equation, variable):
            later = self._all_later(variable) if later is None else later
            home = next((x for x in self._later if x not in later and _can_join(x, new)), new)
            shared = [x for x in new.nonlinear if self._nonlinear.get(x, home) is not home]
            if shared:
                for first in self._large.read_by(equation):
                    self._families[first].obstacles[variable].append(
                        Obstacle(Reason.NOT_LINEAR, shared[0])
                    )
                continue
            self._nonlinear.update(dict.fromkeys(new.nonlinear, home))
            self._later.setdefault(home, set()).update(self._readers[variable])
            for x in new.operands:
                self._need(x, {home}, Obstacle(Reason.MIXES, equation))
            if home is not new:
                home.absorb(new)
            self.makers[variable] = home
            return True
        for first in (
            self._large.read_by(equation) if equation.name in ("cond", "scan", "while") else ()
        ):
            with contextlib.suppress(Obstacle):
                if found := self._families[first].bystander(equation, variable):
                    for x in found.operands:
                        self._need(x, self._readers[variable], None)
                    self.makers[variable] = found
                    return True
        return False

    def _all_later(self, variable: Variable) -> set[Region]:
        """The regions that need an array, so that none of them can also make it."""
        found, unseen = set(self._readers[variable]), list(self._readers[variable])
        while unseen:
            new = self._later[unseen.pop()] - found
            found |= new
            unseen += new
        return found


def _can_join(old: Region, new: Region) -> bool:
    if old.logits != new.logits or old.large.isdisjoint(new.large):
        return False
    if old.logits and varying(old.results[0].aval) != varying(new.results[0].aval):
        return False  # the engine gives all its results one type
    try:
        has_nonlinear_rules(old.program.evaluations(old.wanted + new.wanted))
    except Obstacle:
        return False
    return True


def in_order(graph: Graph, makers: dict[Variable, Unit]) -> list[Unit]:
    """The equations and regions that the outputs and effects need, with each after its operands."""

    def before(variables: list[Variable]) -> list[Unit]:
        made = sorted((x.equation.place, i) for i, x in enumerate(variables) if x.equation)
        found = (makers.get(variables[i], variables[i].equation) for _, i in reversed(made))
        return list(filter(None, found))

    order: dict[Unit, None] = {}
    effects = [x for x in graph.equations if has_side_effects(x.eqn)]
    stack = [*before(graph.outputs), *reversed(effects)]
    while stack:
        waiting = (
            [] if stack[-1] in order else [x for x in before(stack[-1].operands) if x not in order]
        )
        if waiting:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)
