"""Chooses the arrays to chunk, by the estimate of the memory that each family of them takes.

The first attempt chunks all large arrays that can be. Where that saves too little, the next gives
up the smallest members of the family, and so on until none is left. Each family then takes its
leanest attempt. So a wide projection cannot keep the scores of an attention in huge chunks.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jaxops._src.chunk import warn
from jaxops._src.chunk.cover import Cover, Unit, in_order
from jaxops._src.chunk.large import (
    LargeArrays,
    candidates,
    logits_among,
    made_from_alike,
    without_growth,
)
from jaxops._src.chunk.memory import Footprint, Timeline
from jaxops._src.chunk.nested import Nested
from jaxops._src.chunk.regions import Region
from jaxops._src.jaxprs.primitives import CONTRACTIONS
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.obstacles import Obstacle, Reason

_Causes = dict[Variable, warn.Cause]


class _Attempt(NamedTuple):
    causes: _Causes
    """The arrays that are given up, and why."""
    large: LargeArrays
    order: list[Unit]


def _repeats_too_much(regions: Sequence[Region]) -> bool:
    """Whether the work grows with the square of the depth, as it would between batch norms."""
    evaluations = (x for region in regions for x in region.program.evaluations(region.wanted))
    products = [x.equation for x in evaluations if x.equation.name in CONTRACTIONS]
    return len(products) > 3 * (len(set(products)) + len(regions))


class Choice:
    """The units that run a graph, in their `order`, and the large arrays that are `lost`.

    Args:
        graph: The equations.
        max_bytes: The largest array to leave alone.
        logit_bytes: The same for logits, or `None` if the engine must not run.
        nest: Gives an equation with its large operands made inside it, if that helps.
        footprint: What a unit takes, given the variables that are differentiated.
    """

    def __init__(
        self,
        graph: Graph,
        max_bytes: int,
        logit_bytes: int | None,
        nest: Callable[[Equation, LargeArrays], Nested | None],
        footprint: Callable[[Unit, set[Variable]], Footprint],
    ) -> None:
        self._graph, self._limit, self._nest, self._footprint = graph, max_bytes, nest, footprint
        self._has_engine = logit_bytes is not None
        self._logits = set() if logit_bytes is None else logits_among(graph, logit_bytes)
        self._among = candidates(graph, max_bytes) | self._logits
        grown = LargeArrays(graph, self._among, max_bytes, self._logits)
        self._forced = without_growth(graph, self._among, grown)
        self._all = self._large({})
        self._members: dict[int, list[Variable]] = defaultdict(list)
        for first, equations in self._all.equations.items():
            results = ((x, y) for x in equations for y in x.results)
            self._members[first] = [
                y for x, y in results if self._all.family.get(y) == first or x in self._all.loops
            ]
        causes, large, self.order = self._leanest()
        self.lost = list(warn.lost_arrays(grown, large, causes, max_bytes))
        self.lost += warn.other_arrays(self.order, grown, graph.outputs, max_bytes)

    def _large(self, given_up: Collection[Variable]) -> LargeArrays:
        among = self._among.difference(given_up)
        return LargeArrays(self._graph, among, self._limit, self._logits, given_up, self._forced)

    def _attempt(self, causes: _Causes) -> _Attempt:
        """Also gives up the arrays that are needed whole, until regions cover all the others."""
        causes = dict(causes)
        while True:
            large = self._large(causes)
            cover = Cover(self._graph, large, self._limit, self._nest, guarded=not self._has_engine)
            if not (whole := cover.to_give_up()):
                return _Attempt(causes, large, in_order(self._graph, cover.makers))
            causes |= {x: (x, obstacle) for x, obstacle in whole.items()}
            for x in whole:
                before = made_from_alike(x, large.family)
                causes |= {y: causes[x] for y in before if y not in causes}

    def _by_family(self, order: Iterable[Unit]) -> dict[int, list[Unit]]:
        found = defaultdict(list)
        for unit in order:
            own = [x.variable for x in unit.large] if isinstance(unit, Region) else unit.results
            for first in frozenset[int]().union(*(self._all.touched_by(y.equation) for y in own)):
                found[first].append(unit)
        return found

    def _bytes(self, first: int, units: Sequence[Unit]) -> int:
        """XLA:CPU stores the arrays that grow, even where a GPU would fuse them."""
        grown = (x for x in self._members[first] if x not in self._forced)
        stored = sorted(grown, key=lambda x: -x.size)[:1]
        return Timeline(units, [], self._footprint, stored=stored).peak()

    def _leanest(self) -> _Attempt:
        attempt, best = self._attempt({}), dict[int, tuple[int, _Causes]]()
        plain = self._by_family(in_order(self._graph, {})) if self._members else {}
        unsettled = list(plain)
        while True:
            units, more = self._by_family(attempt.order), _Causes()
            for first in list(unsettled):
                members = self._members[first]
                regions = [x for x in units[first] if isinstance(x, Region)]
                causes = {x: attempt.causes[x] for x in members if x in attempt.causes}
                reason = Reason.REPEATS if _repeats_too_much(regions) else Reason.NO_GAIN
                if first not in best:
                    whole = _given_up(members, reason) | causes
                    best[first] = self._bytes(first, plain[first]), whole
                size = self._bytes(first, units[first])
                gains = size < best[first][0] and reason is not Reason.REPEATS
                if gains:
                    best[first] = size, causes
                left = [x for x in members if x in attempt.large.family]
                smallest = min((x.size for x in left), default=0)
                fits = all(x.row_bytes <= self._limit for x in regions)
                if (gains and fits) or all(x.size < 2 * smallest for x in left):
                    unsettled.remove(first)
                else:
                    more |= _given_up((x for x in left if x.size < 2 * smallest), reason)
            if not unsettled:
                break
            attempt = self._attempt(attempt.causes | more)
        chosen = {x: cause for _, causes in best.values() for x, cause in causes.items()}
        return attempt if chosen.keys() == attempt.causes.keys() else self._attempt(chosen)


def _given_up(variables: Iterable[Variable], reason: Reason) -> _Causes:
    return {x: (x, Obstacle(reason, x.equation)) for x in variables}
