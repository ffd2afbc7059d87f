"""Covers the wide arrays with regions: groups of results that one loop over rows computes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp

from jaxops._src.chunking.graph import Graph, Step, Value
from jaxops._src.chunking.nodes import Part
from jaxops._src.chunking.rows import Makes, RowProgram
from jaxops._src.chunking.views import Mixed, Repeat, View
from jaxops._src.chunking.wide import Wide
from jaxops._src.programs.control_flow import has_side_effects

_PRODUCTS = ("conv_general_dilated", "dot_general")


@dataclass(eq=False)
class Region:
    """Results with the same rows, which are made from the same rows of wide arrays."""

    program: RowProgram
    wide: set[Part]
    exits: list[Part]
    """The results, in views without moves."""
    logits: Part | None = None
    """The product that the engine takes, if it runs the region."""

    @property
    def count(self) -> int:
        """The number of rows."""
        value, view = self.exits[0]
        assert view is not None
        return math.prod(view.lengths(value.shape))

    @property
    def row_bytes(self) -> int:
        """What the widest array takes for one row."""
        return max(math.prod(x.shape) * x.value.aval.dtype.itemsize for x in self.wide)

    @property
    def operands(self) -> list[Value]:
        """The arrays that it reads."""
        return list(dict.fromkeys(x.value for x in self.program.inputs(self.exits)))

    @property
    def results(self) -> list[Value]:
        """The arrays that it makes."""
        return [x.value for x in self.exits]


def _views(value: Value) -> Iterator[View]:
    """Each axis by itself, and then more and more of the leading ones together."""
    axes = tuple(i for i, n in enumerate(value.shape) if n != 1)
    yield from (View((i,)) for i in axes)
    yield from (View(axes[:n]) for n in range(2, len(axes) + 1))


class _Family:
    """Finds the region for a result that depends on one family of wide arrays."""

    def __init__(self, wide: Wide, first: int, engine: bool) -> None:
        self.wide, self.first, steps = wide, first, wide.steps[first]
        self.program = RowProgram(self._makes)
        reads = [step for step in steps if wide.families(step.operands)]
        self.is_logits = (
            engine
            and any(step.name == "dot_general" for step in steps)
            and not any(step.name in _PRODUCTS for step in reads)
        )
        narrow = (y.size for step in reads for y in step.results if y not in wide.family)
        self.largest_result = max(narrow, default=0)

    def _makes(self, part: Part) -> Makes:
        (value, view), wide = part, self.wide
        if value in wide.family:
            if view is None:
                raise Mixed
            return "must"
        if view is None or value.step is None:
            return None
        is_shared = any(isinstance(move, Repeat) for move in view.moves)
        if is_shared and value not in wide.broadcasts:  # each of its rows would make it again
            return None
        # What lies between two wide arrays, such as a row's maximum, needs no loop of its own.
        reads = wide.families(value.step.operands)
        is_between = self.first in wide.upstream[value] and value.step.name not in _PRODUCTS
        is_own = self.first in reads if reads else is_between
        return "tries" if is_own or value in wide.broadcasts else None

    def _regions(self, value: Value) -> Iterator[Region]:
        for view in _views(value):
            result = Part(value, view)
            try:
                self.program.add(result)
            except RecursionError:
                return
            wide = {x for x in self.program.parts([result]) if x.value in self.wide.family}
            if not wide:
                continue
            # An input that several rows share is copied for each, which must not be wide itself.
            region = Region(self.program, wide, [result])
            limit = max(math.prod(x.shape) for x in wide) / 4
            copied = (x for x in self.program.inputs([result]) if x.view)
            if all(math.prod(x.shape) <= max(limit, x.value.size / region.count) for x in copied):
                yield region

    def _is_head(self, part: Part) -> bool:
        """Whether a part is one token's row of `hidden @ kernel`."""
        step = part.value.step
        if step is None or step.name != "dot_general":
            return False
        (summed, _), (batch, _) = step.eqn.params["dimension_numbers"]
        hidden, kernel = sorted(self.program.operands(part), key=lambda x: x.view is None)
        is_vector = len(summed) == 1 and not batch and sum(n != 1 for n in hidden.shape) <= 1
        is_matrix = kernel.view is None and len(kernel.shape) == 2 and 1 not in kernel.shape
        is_given = hidden in self.program.inputs([part])
        return (
            is_vector
            and is_matrix
            and is_given
            and jnp.issubdtype(part.value.aval.dtype, jnp.floating)
        )

    def for_the_engine(self, value: Value) -> Region | None:
        """One whose rows are the tokens of a product whose result enters no second product."""
        if not self.is_logits or value.size > self.largest_result:
            return None
        for region in self._regions(value):
            parts = self.program.parts(region.exits)
            heads = [x for x in parts if x in region.wide and self._is_head(x)]
            if heads and not any(
                jnp.issubdtype(x.value.aval.dtype, jnp.complexfloating) for x in parts
            ):
                region.logits = max(heads, key=self._rank)
                return region
        return None

    def _rank(self, head: Part) -> tuple[bool, int]:
        """The engine takes a student's product before a teacher's, and a large one first."""
        steps = self.wide.steps[self.first]
        readers = [step for step in steps if head.value in step.operands]
        makers = [x.value.step for x in self.program.operands(head) if x.value.step]
        is_learned = all(step.name != "stop_gradient" for step in readers + makers)
        return is_learned, sum(x.value.size for x in self.program.operands(head))

    def for_a_loop(self, value: Value, max_bytes: int) -> Region | None:
        """The first whose rows are small enough, or else that with the smallest."""
        found = []
        for region in self._regions(value):
            if 4 * region.row_bytes <= max_bytes:
                return region
            found.append(region)
        return min(found, key=lambda region: region.row_bytes, default=None)


class Cover:
    """Goes back from the outputs, and gives each needed array to a region or to its step."""

    def __init__(self, graph: Graph, wide: Wide, max_bytes: int, *, engine: bool) -> None:
        self.makers: dict[Value, Region] = {}
        """The region of each result that has one."""
        self.whole: list[Value] = []
        """The wide arrays that are needed whole. Unless there are none, the cover is of no use."""
        self._wide, self._max_bytes = wide, max_bytes
        self._families = {first: _Family(wide, first, engine) for first in wide.steps}
        needed = set(graph.outputs)
        for step in reversed(graph.steps):
            wanted = [y for y in step.results if y in needed]
            self.whole += (y for y in wanted if y in wide.family)
            regions = [self._region(step, y) for y in wanted if y not in wide.family]
            if not all(regions) or has_side_effects(step.eqn):
                needed.update(step.operands)
            for region in filter(None, regions):
                needed.update(region.operands)
                self._join(region)

    def _region(self, step: Step, value: Value) -> Region | None:
        for first in self._wide.families(step.operands):
            family = self._families[first]
            return family.for_the_engine(value) or family.for_a_loop(value, self._max_bytes)
        # The engine takes all that follows for each token, since what is left may then be linear.
        for first in sorted(
            self._wide.upstream[value] if len(step.results) == 1 else (), reverse=True
        ):
            region = self._families[first].for_the_engine(value)
            if region and not any(first in self._wide.upstream[x] for x in region.operands):
                return region
        return None

    def _join(self, new: Region) -> None:
        """Adds a result to a region that makes the same rows, unless one needs the other."""
        (value,) = new.results
        self.makers[value] = new
        for old in dict.fromkeys(self.makers.values()):
            is_alike = old is not new and old.logits == new.logits and old.wide & new.wide
            if is_alike and not self._depends([*old.operands, *new.operands], {old, new}):
                old.exits, old.wide = [*old.exits, *new.exits], old.wide | new.wide
                self.makers[value] = old
                return

    def _depends(self, values: list[Value], regions: set[Region]) -> bool:
        first = min(self._wide.family[x.value] for region in regions for x in region.wide)
        seen: set[Step | Region] = set()
        while values:
            value = values.pop()
            if value.step and value.step.place >= first:
                maker = self.makers.get(value, value.step)
                values += [] if maker in seen else maker.operands
                seen.add(maker)
        return not seen.isdisjoint(regions)


def in_order(graph: Graph, makers: dict[Value, Region]) -> list[Step | Region]:
    """The steps and regions that the outputs and effects need, with each after its operands."""

    def before(values: list[Value]) -> list[Step | Region]:
        made = sorted((x.step.place, i) for i, x in enumerate(values) if x.step)
        found = (makers.get(values[i], values[i].step) for _, i in reversed(made))
        return list(filter(None, found))

    order: dict[Step | Region, None] = {}
    effects = [step for step in graph.steps if has_side_effects(step.eqn)]
    stack = [*before(graph.outputs), *reversed(effects)]
    while stack:
        waiting = [x for x in before(stack[-1].operands) if x not in order]
        if waiting and stack[-1] not in order:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)
