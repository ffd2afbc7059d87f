"""Which arrays are wide: too large, and much larger than what they are made from."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from jaxops._src.chunking.graph import Graph, Step, Value
from jaxops._src.core.arrays import is_static
from jaxops._src.core.sharding import splitting_axes

#: An array that is smaller than another by this factor is never chunked along with it.
FAR_SMALLER = 16


def count_devices(aval: Any) -> int:
    """The devices that share an array. The automatic axes of a mesh are taken to split it."""
    mesh = aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *splitting_axes([aval])))


def device_bytes(aval: Any) -> int:
    """What an array takes on one device, or 0 if that is unknown."""
    if not hasattr(aval, "sharding") or not is_static(*aval.shape):
        return 0
    return math.prod(aval.shape) * aval.dtype.itemsize // count_devices(aval)


def _is_alike(y: Value, x: Value, step: Step) -> bool:
    """Whether one array of a step is not much smaller than another. Most slices count as alike."""
    return (FAR_SMALLER if step.name in ("slice", "split") else 2) * y.size > x.size


def candidates(graph: Graph, max_bytes: int) -> set[Value]:
    """The results that are too large, and their neighbours of about the same number of entries."""
    readers: dict[Value, list[Step]] = defaultdict(list)
    for step in graph.steps:
        for x in step.operands:
            readers[x].append(step)
    found = {y for step in graph.steps for y in step.results if device_bytes(y.aval) > max_bytes}
    unseen = list(found)
    while unseen:
        x = unseen.pop()
        for step in filter(None, [x.step, *readers[x]]):
            for y in (*step.operands, *step.results):
                if y.step and y not in found and device_bytes(y.aval) and _is_alike(y, x, step):
                    found.add(y)
                    unseen.append(y)
    return found


def made_from_alike(value: Value, among: Collection[Value]) -> set[Value]:
    """An array, and those of less than twice its entries that lead to it."""
    found, unseen = {value}, [value]
    while unseen:
        step = unseen.pop().step
        new = [x for x in (step.operands if step else ()) if x in among and x not in found]
        unseen += (x for x in new if x.size < 2 * value.size)
        found.update(unseen)
    return found


class Wide:
    """The wide arrays among some candidates, in families of those that meet in a step."""

    def __init__(self, graph: Graph, among: Collection[Value]) -> None:
        self.broadcasts: set[Value] = set()
        """The candidates that only repeat or count entries. They cost nothing to make whole."""
        self.family: dict[Value, int] = {}
        """For each wide array, the place of the first step of its family."""
        self._joined: dict[int, int] = {}
        self._made_from: dict[Value, int] = {}
        for step in graph.steps:
            self._add(step, [y for y in step.results if y in among])
        self.family = {x: self._first(place) for x, place in self.family.items()}

        self.steps: dict[int, list[Step]] = defaultdict(list)
        """Those that make or read an array of each family."""
        self.upstream: dict[Value, frozenset[int]] = defaultdict(frozenset)
        """The families that an array depends on."""
        for step in graph.steps:
            own = self.families([*step.operands, *step.results])
            for family in own:
                self.steps[family].append(step)
            found = own.union(*(self.upstream[x] for x in step.operands))
            self.upstream.update(dict.fromkeys(step.results, found))

    def families(self, values: Iterable[Value]) -> frozenset[int]:
        """Those of the wide arrays among some."""
        return frozenset(self.family[x] for x in values if x in self.family)

    def _first(self, place: int) -> int:
        while place in self._joined:
            place = self._joined[place]
        return place

    def _add(self, step: Step, results: list[Value]) -> None:
        wide = [x for x in step.operands if x in self.family]
        if not wide and step.name in ("broadcast_in_dim", "iota"):
            self.broadcasts.update(results)
            return
        first, *others = sorted({step.place, *map(self._first, self.families(wide))})
        self._joined.update(dict.fromkeys(others, first))
        narrow = (x for x in step.operands if x not in self.broadcasts and device_bytes(x.aval))
        sizes = [self._made_from[x] for x in wide] or [x.size for x in narrow]
        made_from = max(sizes, default=0)
        for y in results:
            if 2 * made_from <= y.size or any(_is_alike(y, x, step) for x in wide):
                self.family[y], self._made_from[y] = first, made_from
