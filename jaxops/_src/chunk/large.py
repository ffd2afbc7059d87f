"""Which intermediates are large, and which of them must be chunked together."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from jax.extend.core import JaxprEqn

from jaxops._src.core.arrays import is_static
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.sharding import splitting_axes
from jaxops._src.jaxprs.control_flow import subprograms
from jaxops._src.jaxprs.primitives import CHEAP, CONTRACTIONS
from jaxops._src.rows.graph import Equation, Graph, Variable

#: An array that is smaller than another by this factor is never chunked along with it.
FAR_SMALLER = 16


def _explicit_parts(aval: Any) -> int:
    return math.prod(aval.sharding.mesh.shape[name] for name in splitting_axes([aval]))


@functools.lru_cache(maxsize=1024)
def most_bytes(aval: Any) -> int:
    """What an array takes on a device if no automatic axis splits it, or 0 if that is unknown."""
    if not hasattr(aval, "sharding") or not is_static(*aval.shape):
        return 0
    return math.prod(aval.shape) * aval.dtype.itemsize // _explicit_parts(aval)


def count_parts(x: Variable) -> int:
    """The devices that are known to share an array."""
    return _explicit_parts(x.aval) * math.prod(split.parts for split in x.splits.values())


def count_unknown_parts(x: Variable) -> int:
    """The size of the other automatic axes, which may split the array or repeat it."""
    mesh = x.aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes if name not in x.splits)


def bytes_of(x: Variable) -> int:
    """What an array takes on one device at most, or 0 if that is unknown."""
    return most_bytes(x.aval) // math.prod(split.parts for split in x.splits.values())


def stacked_bytes(eqn: JaxprEqn) -> int:
    """What a `scan` takes to keep its largest carry of every iteration for the backward pass."""
    if eqn.primitive.name != "scan" or not is_static(eqn.params["length"]):
        return 0
    carried = (v.aval for v in eqn.outvars[: len(subprograms(eqn)[0].carried)])
    return eqn.params["length"] * max(map(most_bytes, filter(is_inexact, carried)), default=0)


def _is_alike(y: Variable, x: Variable, equation: Equation) -> bool:
    """Whether one array of an equation is not much smaller than another. Most slices are not."""
    return (FAR_SMALLER if equation.name in ("slice", "split", "unstack") else 2) * y.size > x.size


def candidates(graph: Graph, max_bytes: int) -> set[Variable]:
    """The results above the limit, and their neighbours of about the same number of entries.

    The search ends at a matrix product. Beyond it, it would follow a network's skip connections.
    """
    readers: dict[Variable, list[Equation]] = defaultdict(list)
    for equation in graph.equations:
        for x in equation.operands:
            readers[x].append(equation)
    found = {y for each in graph.equations for y in each.results if bytes_of(y) > max_bytes}
    unseen = list(found)
    while unseen:
        x = unseen.pop()
        near = filter(None, [x.equation, *readers[x]])
        for equation in (each for each in near if each.name not in CONTRACTIONS):
            for y in (*equation.operands, *equation.results):
                if y.equation and y not in found and bytes_of(y) and _is_alike(y, x, equation):
                    found.add(y)
                    unseen.append(y)
    return found


def made_from_alike(variable: Variable, among: Collection[Variable]) -> set[Variable]:
    """An array, and those of less than twice its entries that lead to it."""
    found, unseen = {variable}, [variable]
    while unseen:
        equation = unseen.pop().equation
        for x in equation.operands if equation else ():
            if x in among and x not in found and x.size < 2 * variable.size:
                found.add(x)
                unseen.append(x)
    return found


def _is_broadcast(x: Variable) -> bool:
    return x.equation is not None and x.equation.name in ("broadcast_in_dim", "iota")


def _has_a_large_state(equation: Equation, max_bytes: int) -> bool:
    """Whether a `scan` stacks a carry that is much larger than what one iteration is given.

    That holds for a recurrent network over a huge batch, and not for a `scan` over layers.
    """
    if stacked_bytes(equation.eqn) <= max_bytes:
        return False
    (body,), length = subprograms(equation.eqn), equation.eqn.params["length"]
    given = [
        (i, x) for i, x in enumerate(equation.operands) if bytes_of(x) and not _is_broadcast(x)
    ]
    made_from = max((x.size // length if i in body.rows else x.size for i, x in given), default=0)
    return any(
        2 * made_from <= y.size for y in equation.results[: len(body.carried)] if bytes_of(y)
    )


class LargeArrays:
    """The large arrays among some candidates, in families of those that meet in an equation.

    A family begins where an array has twice the entries of what it is made from, or is `forced`. It
    is known by the place of its first equation.
    """

    def __init__(
        self,
        graph: Graph,
        among: Collection[Variable],
        max_bytes: int,
        logits: Collection[Variable] = (),
        given_up: Collection[Variable] = (),
        forced: Collection[Variable] = (),
    ) -> None:
        self.broadcasts: set[Variable] = set()
        """The candidates that only repeat or count entries. They cost nothing to make whole."""
        self.family: dict[Variable, int] = {}
        """That of each large array."""
        loops = (x for x in graph.equations if _has_a_large_state(x, max_bytes))
        self.loops = {x for x in loops if not any(y in given_up for y in x.results)}
        """The loops whose residuals are large, though their results may be small."""
        self._logits, self._forced = logits, forced
        self._joined: dict[int, int] = {}
        self._made_from: dict[Variable, int] = {}
        for equation in graph.equations:
            self._add(equation, [y for y in equation.results if y in among])
        self.family = {x: self._first(place) for x, place in self.family.items()}

        self.equations: dict[int, list[Equation]] = defaultdict(list)
        """Those that make or read an array of each family."""
        self.upstream: dict[Variable, frozenset[int]] = defaultdict(frozenset)
        """The families that an array depends on."""
        for equation in graph.equations:
            own = self.touched_by(equation)
            for family in own:
                self.equations[family].append(equation)
            found = own.union(*(self.upstream[x] for x in equation.operands))
            self.upstream.update(dict.fromkeys(equation.results, found))

    def families(self, variables: Iterable[Variable]) -> frozenset[int]:
        """Those of the large arrays among some."""
        return frozenset(self.family[x] for x in variables if x in self.family)

    def read_by(self, equation: Equation) -> frozenset[int]:
        """The family whose arrays an equation reads or holds inside it, if there is one."""
        own = [self._first(equation.place)] if equation in self.loops else []
        return self.families(equation.operands).union(own)

    def touched_by(self, equation: Equation | None) -> frozenset[int]:
        """The families whose arrays an equation reads, holds or makes."""
        return self.read_by(equation) | self.families(equation.results) if equation else frozenset()

    def is_logits(self, first: int) -> bool:
        """Whether a family has a matrix product, and enters no other."""
        readers = (x for x in self.equations[first] if self.read_by(x))
        has_product = any(x.name == "dot_general" for x in self.equations[first])
        return has_product and not any(x.name in CONTRACTIONS or x in self.loops for x in readers)

    def _first(self, place: int) -> int:
        first = place
        while first in self._joined:
            first = self._joined[first]
        return first

    def _add(self, equation: Equation, results: list[Variable]) -> None:
        large = [x for x in equation.operands if x in self.family]
        if not large and any(map(_is_broadcast, results)):
            self.broadcasts.update(results)
            return
        first, *others = sorted({equation.place, *map(self._first, self.families(large))})
        self._joined.update(dict.fromkeys(others, first))
        small = (x for x in equation.operands if x not in self.broadcasts and bytes_of(x))
        sizes = [self._made_from[x] for x in large] or [x.size for x in small]
        made_from = max(sizes, default=0)
        if not large and equation.name == "dot_general" and equation.results[0] in self._logits:
            hidden, kernel = equation.operands  # the engine saves memory for few tokens too
            made_from = min(made_from, max(hidden.size, kernel.size // 4))
        for y in results:
            if (
                y in self._forced
                or 2 * made_from <= y.size
                or any(_is_alike(y, x, equation) for x in large)
            ):
                self.family[y], self._made_from[y] = first, made_from


def without_growth(graph: Graph, among: set[Variable], large: LargeArrays) -> set[Variable]:
    """The candidates that never meet a large array, such as those that follow from a huge input."""
    cheap = (x for x in among if x.equation and x.equation.name in CHEAP)
    views = set(large.broadcasts)  # these cost nothing to make whole, like a transposed input
    for x in sorted(cheap, key=lambda x: x.equation.place if x.equation else 0):
        if x.equation and all(y in views or not y.equation for y in x.equation.operands):
            views.add(x)
    neighbours: dict[Variable, set[Variable]] = defaultdict(set)
    for equation in graph.equations:
        own = among.intersection((*equation.operands, *equation.results)) - views
        for x in own:
            neighbours[x] |= own
    apart, unseen = among - views, list(large.family)
    while unseen:
        found = neighbours[unseen.pop()] & apart
        apart -= found
        unseen += found
    return apart


def logits_among(graph: Graph, max_bytes: int) -> set[Variable]:
    """The arrays of those families above a limit that the engine may take."""
    among = candidates(graph, max_bytes)
    large = LargeArrays(graph, among, max_bytes, among)
    families = set(filter(large.is_logits, large.equations))
    read = {
        x for first in families for equation in large.equations[first] for x in equation.operands
    }
    return {x for x, first in large.family.items() if first in families} | (read & large.broadcasts)
