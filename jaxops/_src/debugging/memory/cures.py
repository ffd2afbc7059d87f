"""What would free the arrays of a line. `chunk` is offered only after it has planned them."""

import contextlib
import functools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxops._src.chunk.large import FAR_SMALLER
from jaxops._src.chunk.plan import JaxprPlan, Settings
from jaxops._src.chunk.regions import Region
from jaxops._src.chunk.summary import regions_of
from jaxops._src.debugging.guarded import Frame, wrapping_losses
from jaxops._src.debugging.memory import lowering
from jaxops._src.debugging.memory.buffers import Buffer, Buffers, Kind
from jaxops._src.debugging.memory.lowering import Step, anew
from jaxops._src.jaxprs.lines import OURS, file_and_line
from jaxops._src.jaxprs.rewriting import ClosedJaxpr, as_function
from jaxops._src.jaxprs.transforms import staged, transformed
from jaxops._src.rows.graph import Equation

_DEFAULT_LIMIT = 2**30
_SMALLEST = 2**20  # smaller arrays are not worth a loop


def _losses(step: Step) -> list[ClosedJaxpr]:
    """The jaxprs of the functions that a step differentiates, as `chunk` would get them."""
    found: list[ClosedJaxpr] = []
    depth = 0

    def keep(closed: ClosedJaxpr) -> list[Any]:
        found.append(closed)
        return as_function(closed)()

    def stage(fun: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            return staged("chunk", keep, fun)
        finally:
            depth -= 1

    def wrap(fun: Any, frames: list[Frame]) -> Any:
        """The gradients inside a loss or inside a rule are no place for `chunk`."""
        caller = next(x.file_name for x in frames if not x.file_name.startswith(OURS[0]))
        is_ours = caller.startswith(OURS) and caller != lowering.__file__
        return fun if depth or is_ours else transformed(fun, stage)

    with anew(), wrapping_losses(wrap):
        step.trace()
    return found


def _is_a_cross_entropy(region: Region) -> bool:
    evaluations = region.program.evaluations(region.wanted)
    names = {x.equation.name for each in evaluations for x in each.nested()}
    return bool(region.logits and {"exp", "log"} <= names and names & {"eq", "gather"})


def _entries(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", shape.partition("[")[2])))


def _most_entries(equation: Equation) -> int:
    return max(x.size for x in (*equation.operands, *equation.results))


class _Verdict(NamedTuple):
    """What `chunk` would do with an array of so many entries."""

    entries: int
    takes: bool
    text: str


class Cures:
    """Gives the cure for the arrays of a line.

    Args:
        step: The call.
        closed: Its jaxpr.
        buffers: Its arrays.
        alive: Those of them that are alive at the peak.
        devices: The number of devices that it runs on.
        plans: Those of `chunk`, if the step has it already.
    """

    def __init__(
        self,
        step: Step,
        closed: ClosedJaxpr,
        buffers: Buffers,
        alive: Sequence[Buffer],
        devices: int,
        plans: Sequence[JaxprPlan],
    ) -> None:
        self._step, self._closed, self._alive, self._devices = step, closed, alive, devices
        self._turn = buffers.start_of_the_backward_pass()
        self._chunked = [x.closed for x in plans if not x.input_types]
        """The jaxprs of the functions that are under `chunk` already."""
        self._has_budget = any(x.settings.has_budget for x in plans)
        self._largest = max((x.size for x in alive if x.kind is Kind.TEMPORARY), default=0)
        limit = min(_DEFAULT_LIMIT, self._largest // 8, *(x.settings.max_bytes // 2 for x in plans))
        self._limit = 1 << max(0, limit.bit_length() - 1)
        self._kept = sum(x.size for x in alive if self._is_a_residual(x))

    def _is_a_residual(self, x: Buffer) -> bool:
        is_forward = x.kind is Kind.TEMPORARY and not x.origin.backward
        return is_forward and x.end >= self._turn

    def _advice(self, closed: ClosedJaxpr, what: str) -> Iterator[tuple[Equation, _Verdict]]:
        """For the equations on the arrays that `chunk` would take, or must leave whole."""
        limit = self._limit
        plan = JaxprPlan(closed, settings=Settings(limit, limit, limit, guarded=False))
        option = "" if limit == _DEFAULT_LIMIT else f", max_bytes=2**{limit.bit_length() - 1}"
        chunk = f"`jaxops.chunk({what}{option})` computes them in chunks."
        chunk = f"They take less if `chunk` gets `{option[2:]}`." if self._chunked else chunk
        for _, region in regions_of(plan):
            faster = " `jaxops.linear_cross_entropy` does too, and is faster."
            text = chunk + faster * _is_a_cross_entropy(region)
            evaluations = region.program.evaluations(region.wanted)
            for x in (x.equation for each in evaluations for x in each.nested()):
                if FAR_SMALLER * _most_entries(x) >= region.largest:
                    yield x, _Verdict(_most_entries(x), True, text)
        for array, reason, equations in plan.lost:
            verdict = _Verdict(array.size, False, f"`chunk` cannot take them: {reason}.")
            yield from ((x, verdict) for x in equations)

    @functools.cached_property
    def _by_line(self) -> dict[tuple[str, int] | None, list[_Verdict]]:
        """Inside a gradient, `chunk` would not see a `vmap` around it. It then goes outside."""
        found = defaultdict(list)
        if self._largest < _SMALLEST:
            return {}
        is_mapped = any(
            re.search(r"vmap\((transpose\()?jvp\(", x.origin.scopes) and x.size > self._limit
            for x in self._alive
        )
        # Whatever `chunk` raises, as for a `jax.Ref`, it is no cure then.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            losses = self._chunked or ([] if is_mapped else _losses(self._step))
            for closed in losses or [self._closed]:
                for x, verdict in self._advice(closed, "loss" if losses else "step"):
                    found[file_and_line(x.path)].append(verdict)
        return found

    def _of_chunk(self, largest: Buffer) -> _Verdict | None:
        """A line may make small arrays beside those that `chunk` takes."""
        entries, line = 2 * self._devices * _entries(largest.shape), largest.origin.line
        own = self._by_line.get(line, ()) if line else ()
        return next((x for x in own if x.entries <= entries), None)

    def _of_residuals(self, own: Sequence[Buffer]) -> str | None:
        """The backward pass needs each residual at some time, so one alone cannot be saved."""
        kept = [x for x in own if self._is_a_residual(x)]
        is_stacked = any("while/body" in x.origin.scopes for x in kept)
        is_one_of_many = all(2 * x.size < self._kept for x in kept)
        if 2 * sum(x.size for x in kept) < sum(x.size for x in own):
            return None
        if not (is_stacked or is_one_of_many):
            return None
        if self._has_budget:
            return "The backward pass keeps them. Under a smaller `budget` it keeps fewer."
        return (
            "The backward pass keeps them. It computes them again under `jaxops.chunk(loss, "
            "budget=...)`, or with a `jax.checkpoint` on each layer or on the body of a `scan`."
        )

    def _of_results(self, own: Sequence[Buffer]) -> str | None:
        """A gradient has the shape of its parameters, but those are still needed."""
        shapes = {x.shape for x in own if "jvp(" not in x.origin.scopes}
        spare = (x for x in self._alive if x.kind is Kind.ARGUMENT and not x.is_donated)
        paths = (self._step.name_of(x.origin.scopes) for x in spare if x.shape in shapes)
        names = dict.fromkeys(re.findall(r"^\w+(?:(?<=^args)\[\d+\])?|$", x)[0] for x in paths)
        return (
            f"They could reuse the memory of {' and '.join(f'`{x}`' for x in names)}. Donate what "
            "the step replaces, with `jax.jit(step, donate_argnums=...)`."
            if names
            else None
        )

    def __call__(self, own: Sequence[Buffer]) -> str | None:
        """For the arrays of one line and pass."""
        verdict = self._of_chunk(max(own, key=lambda x: x.size))
        results = [x for x in own if x.kind is Kind.RESULT]
        are_results = 2 * sum(x.size for x in results) > sum(x.size for x in own)
        if verdict and verdict.takes and not are_results:
            return verdict.text
        reason = verdict.text if verdict and not verdict.takes else None
        other = self._of_results(results) if are_results else self._of_residuals(own)
        return " ".join(filter(None, [reason, other])) or None
