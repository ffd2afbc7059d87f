"""Plans one jaxpr and those inside it, and runs the plan."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxops._src.chunking import loops, reasons
from jaxops._src.chunking.graph import Graph, Step, Value
from jaxops._src.chunking.linearity import degrees, linear_output
from jaxops._src.chunking.regions import Cover, Region, in_order
from jaxops._src.chunking.wide import FAR_SMALLER, Wide, candidates, device_bytes, made_from_alike
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.selective import with_derivatives_of
from jaxops._src.programs.control_flow import is_plain_call, rebuild, subprograms
from jaxops._src.programs.guard.primitive import guarded_program, with_other_program
from jaxops._src.programs.jaxprs import as_written, evaluate, opened, rewrite

_REBUILT = ("cond", "jit", "remat2", "scan", "shard_map", "while", "xla_metadata_call")
_Arrays = dict[Value, Any]


class Settings(NamedTuple):
    """What holds for a jaxpr, and for those inside it."""

    max_bytes: int
    guarded: bool
    """Whether `guard` takes its derivatives. It cannot mend those of the engine, so loops run."""
    in_a_loop: bool = False
    """A loop would keep the engine's gradients for every turn, so none is formed in advance."""
    warns: bool = True


def _is_chunked(step: Step) -> bool:
    """Whether a step belongs to one of the chunked losses, which see to their own memory."""
    scopes = "/".join(str(eqn.source_info.name_stack) for eqn in step.path)
    return bool(re.search(r"jaxops\.(linear_|\w+_contrastive_loss)", scopes))


class Program:
    """A jaxpr, with its wide arrays in chunks."""

    def __init__(self, closed: Any, settings: Settings) -> None:
        self._closed, self._settings, self._max_bytes = closed, settings, settings.max_bytes
        self._largest = functools.cache(self._largest_inside)
        self._rebuilt: dict[Step, Callable[[list[Any]], list[Any]]] = {}
        self.changes = False
        """Whether anything is chunked."""
        if self._largest(opened(closed)[0]) <= self._max_bytes:
            return
        self._graph = Graph(closed, self._opens, self._is_large)
        self._order = in_order(self._graph, self._cover())
        for step in self._order:
            if isinstance(step, Step):
                self._look_inside(step)
        self.changes = bool(self._rebuilt) or any(isinstance(x, Region) for x in self._order)

    def _largest_inside(self, jaxpr: Any) -> int:
        """The bytes of the largest array that a jaxpr makes."""
        sizes = [device_bytes(v.aval) for eqn in jaxpr.eqns for v in eqn.outvars]
        return max([*sizes, *map(self._largest_within, jaxpr.eqns)], default=0)

    def _largest_within(self, eqn: Any) -> int:
        return max((self._largest(opened(x.jaxpr)[0]) for x in subprograms(eqn)), default=0)

    def _is_large(self, aval: Any) -> bool:
        return FAR_SMALLER * device_bytes(aval) > self._max_bytes

    def _is_crossed(self, eqn: Any) -> bool:
        """Whether a large operand or result is about the size of the largest array inside."""
        largest = max((device_bytes(v.aval) for v in (*eqn.invars, *eqn.outvars)), default=0)
        return 2 * largest >= max(self._max_bytes, self._largest_within(eqn))

    def _opens(self, eqn: Any) -> bool:
        if not is_plain_call(eqn):
            return eqn.primitive.name == "remat2" and self._is_crossed(eqn)
        is_large = any(self._is_large(v.aval) for v in (*eqn.invars, *eqn.outvars))
        return is_large or self._largest_within(eqn) > self._max_bytes

    def _cover(self) -> dict[Value, Region]:
        """Gives up the arrays that are needed whole, until regions cover all the others."""
        graph, among = self._graph, candidates(self._graph, self._max_bytes)
        wide = at_first = Wide(graph, among)
        engine = not self._settings.guarded
        while (cover := Cover(graph, wide, self._max_bytes, engine=engine)).whole:
            among -= set().union(*(made_from_alike(x, wide.family) for x in cover.whole))
            wide = Wide(graph, among)
        if self._settings.warns:
            reasons.warn_of_lost_arrays(graph, at_first, wide, self._max_bytes)
        return cover.makers

    def _look_inside(self, step: Step) -> None:
        eqn, settings = step.eqn, self._settings
        if again := guarded_program(eqn):  # its own steps stand before it, and have been warned of
            program = Program(again, settings._replace(guarded=True, warns=False))
            if program.changes:
                self._rebuilt[step] = functools.partial(
                    with_other_program, eqn, lambda *x: program(x)
                )
        elif self._largest_within(eqn) <= self._max_bytes or _is_chunked(step):
            return
        elif step.name in _REBUILT:
            settings = settings._replace(
                in_a_loop=settings.in_a_loop or step.name in ("scan", "while")
            )
            inner = functools.cache(lambda jaxpr: Program(jaxpr, settings))
            # The custom rules in the body of a `shard_map` can be traced only inside it.
            if step.name == "shard_map" or sum(inner(x.jaxpr).changes for x in subprograms(eqn)):
                self._rebuilt[step] = functools.partial(
                    rebuild, eqn, lambda sub, _, x: inner(sub.jaxpr)(x)
                )
        elif settings.warns and not self._is_crossed(eqn):
            reasons.warn_of_a_rule(step, self._max_bytes)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The results of the jaxpr."""
        if not self.changes:
            return rewrite(self._closed, lambda eqn, operands: evaluate(eqn, *operands), inputs)
        arrays, outputs = dict(zip(self._graph.inputs, inputs, strict=True)), self._graph.outputs
        loss, regions = linear_output(self._order, [] if self._settings.in_a_loop else outputs)
        later = degrees(self._order, regions)[1]
        waiting = set(later)
        self._run([x for x in self._order if x not in waiting], arrays)
        if loss is not None:
            # The loss is a constant, plus the engine's sums of its results times their cotangents.
            later = [x for x in later if x not in regions]
            total, cotangents = self._at_zero(loss, regions, later, arrays)
            for region in regions:
                total += self._on_the_engine(region, arrays, cotangents).astype(total.dtype)
            self._run(later, arrays)
            arrays[loss] = with_derivatives_of(total, lax.stop_gradient(arrays[loss]))
        return [x.read(arrays) for x in outputs]

    def _run(self, units: Sequence[Step | Region], arrays: _Arrays) -> None:
        for unit in units:
            if isinstance(unit, Region) and unit.logits:
                self._on_the_engine(unit, arrays, {})
                continue
            operands = [x.read(arrays) for x in unit.operands]
            if isinstance(unit, Region):
                results = loops.in_a_loop(unit, operands, self._max_bytes)
            else:
                rebuilt = self._rebuilt.get(unit)
                with as_written(unit.eqn):
                    results = rebuilt(operands) if rebuilt else evaluate(unit.eqn, *operands)
            arrays.update(zip(unit.results, results, strict=True))

    def _on_the_engine(self, region: Region, arrays: _Arrays, cotangents: _Arrays) -> Array:
        """Finds the results of a region, and returns the sum of some times their cotangents."""
        operands = [x.read(arrays) for x in region.operands]
        known = {i: cotangents[y] for i, y in enumerate(region.results) if y in cotangents}
        given = operands if known else lax.stop_gradient(operands)
        total, results = loops.on_the_engine(region, given, known, self._max_bytes)
        results = loops.with_gradients(region, operands, results, self._max_bytes)
        arrays.update(zip(region.results, results, strict=True))
        return total

    def _at_zero(
        self, loss: Value, regions: list[Region], later: list[Step | Region], arrays: _Arrays
    ) -> tuple[Array, _Arrays]:
        """The loss if the results of the regions were 0, and its slopes by those that it reads."""
        needed, tail = {loss}, list[Step | Region]()
        for unit in reversed(later):
            if not needed.isdisjoint(unit.results):
                needed.update(unit.operands)
                tail.insert(0, unit)
        zeros = {y: ad.zeros_like_aval(y.aval) for x in regions for y in x.results if y in needed}
        floats = [y for y in zeros if is_inexact(y.aval)]

        def of_results(results: list[Array]) -> Array:
            own = arrays | zeros | dict(zip(floats, results, strict=True))
            self._run(tail, own)
            return own[loss]

        total, pull_back = jax.vjp(of_results, [zeros[y] for y in floats])
        return total, dict(zip(floats, pull_back(jnp.ones_like(total))[0], strict=True))
