"""Chooses the arrays to chunk, by the estimate of the memory that each family of them takes.

The first attempt chunks all large arrays that can be. Where that saves too little, the next gives
up the smallest members of the family, and so on until none is left. Each family then takes its
leanest attempt. So a large projection cannot keep the scores of an attention in huge chunks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxops._src.chunk import warn
from jaxops._src.chunk.cover import Cover, Unit, in_order
from jaxops._src.chunk.large import (
    LargeArrays,
    bytes_of,
    candidates,
    count_parts,
    count_unknown_parts,
    logits_among,
    made_from_alike,
    without_growth,
)
from jaxops._src.chunk.memory import FUSING, Footprint, Timeline
from jaxops._src.chunk.nested import Nested
from jaxops._src.chunk.regions import Region
from jaxops._src.jaxprs.primitives import CHEAP, CONTRACTIONS
from jaxops._src.rows.graph import Equation, Graph, Variable
from jaxops._src.rows.obstacles import Obstacle, Reason
from jaxops._src.rows.views import Repeat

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


def _may_cost_more(region: Region, max_bytes: int) -> bool:
    """Whether it would do harm if the automatic axes of the mesh split its arrays already.

    Each device holds the shared operands with their gradients, and a loop may send them once for
    each chunk.
    """
    largest = max((x.variable for x in region.large), key=bytes_of)
    devices, shared = count_unknown_parts(largest), sum(x.size for x in region.shared)
    more = 6 * (shared - largest.size // devices)  # for two bytes of each entry, and four besides
    is_small = bytes_of(largest) <= devices * max_bytes
    sends_much = not region.logits and 64 * shared * devices > largest.size
    return devices > 1 and (more > 2 * max_bytes or (is_small and sends_much))


def _only_cut_up(cover: Cover) -> dict[Variable, Obstacle | None]:
    """The products whose regions hand out all their entries, as queries, keys and values."""
    found: dict[Variable, Obstacle | None] = {}
    for region in dict.fromkeys(x for x in cover.makers.values() if isinstance(x, Region)):
        arrays = {x.variable: x.variable.equation for x in region.large}
        stored = [x for x in arrays.values() if x and x.name not in CHEAP]
        is_product = [x.name for x in stored] == ["dot_general"]
        if is_product and sum(y.size for y in region.results) >= region.largest:
            found |= dict.fromkeys(arrays, Obstacle(Reason.NO_GAIN, stored[0]))
    return found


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
        names = (x.name for x in graph.equations)
        self._is_constrained = "sharding_constraint" in names or any(x.splits for x in graph.inputs)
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
        made = {y for unit in self.order for y in unit.results}
        self.lost = list(warn.lost_arrays(grown, large, causes, made, max_bytes))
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
            if not (whole := cover.to_give_up() or _only_cut_up(cover)):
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

    def _objection(self, regions: Sequence[Region]) -> Reason | None:
        """What speaks against the regions of a family, whatever they save."""
        if not self._is_constrained and any(_may_cost_more(x, self._limit) for x in regions):
            return Reason.MAY_BE_SPLIT
        return Reason.REPEATS if _repeats_too_much(regions) else None

    def _to_beat(self, first: int, plain: Sequence[Unit]) -> int:
        """The estimate for whole arrays errs high, and most of all where none of them grows."""
        size, members = self._bytes(first, plain), self._members[first]
        if self._forced.issuperset(members):
            is_one_kernel = all(isinstance(x, Equation) and x.name in FUSING for x in plain)
            return 0 if is_one_kernel else size // 2
        # Of logits, XLA stores no more than the array and its cotangent.
        least = 2 * max(map(bytes_of, members)) if self._all.is_logits(first) else size
        return min(size, min(least, size * 2 // 3) + 2 * self._limit)

    def _leanest(self) -> _Attempt:
        attempt = self._attempt({})
        plain = self._by_family(in_order(self._graph, {})) if self._members else {}
        to_beat = {first: self._to_beat(first, units) for first, units in plain.items()}
        options: dict[int, list[tuple[float, _Causes]]] = defaultdict(list)
        while to_beat:
            units, more = self._by_family(attempt.order), _Causes()
            for first, limit in list(to_beat.items()):
                members = self._members[first]
                regions = [x for x in units[first] if isinstance(x, Region)]
                causes = {x: attempt.causes[x] for x in members if x in attempt.causes}
                objection = self._objection(regions)
                reason = objection or Reason.NO_GAIN
                if objection or (size := self._bytes(first, units[first])) >= limit:
                    options[first].append((math.inf, _given_up(members, reason) | causes))
                else:
                    regions = [x for x in regions if _is_bulky(x, self._limit)]
                    # The estimate errs high by less for a region than for whole arrays.
                    options[first].append((size * (2 if regions else 1), causes))
                if not (smallest := list(_smallest_members(attempt.large, regions))):
                    del to_beat[first]
                more |= _given_up(smallest, reason)
            attempt = self._attempt(attempt.causes | more) if more else attempt
        best = (min(each, key=lambda option: option[0])[1] for each in options.values())
        chosen = {x: cause for causes in best for x, cause in causes.items()}
        return attempt if chosen.keys() == attempt.causes.keys() else self._attempt(chosen)


def _is_bulky(region: Region, max_bytes: int) -> bool:
    """Whether one row takes too much, or the copies of an input that several rows share."""
    inputs = (x for x in region.program.inputs(region.wanted) if x.view and x.view.has(Repeat))
    copies = max((region.count * x.nbytes // count_parts(x.variable) for x in inputs), default=0)
    return max(region.row_bytes, copies, region.row_residuals // 8) > max_bytes


def _smallest_members(large: LargeArrays, regions: Iterable[Region]) -> Iterator[Variable]:
    """Those of the families that some regions compute, if they have larger ones too."""
    for first in large.families(x.variable for region in regions for x in region.large):
        members = [y for x in large.equations[first] for y in x.results if y in large.family]
        limit = 2 * min(y.size for y in members)
        if any(y.size >= limit for y in members):
            yield from (y for y in members if y.size < limit)


def _given_up(variables: Iterable[Variable], reason: Reason) -> _Causes:
    return {x: (x, Obstacle(reason, x.equation)) for x in variables}
