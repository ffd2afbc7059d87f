"""What a plan chunks, for `find_memory`."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxops._src.chunk.large import bytes_of
from jaxops._src.chunk.loops import count_chunks
from jaxops._src.chunk.regions import Region
from jaxops._src.jaxprs.control_flow import equations
from jaxops._src.jaxprs.lines import file_and_line, short_line
from jaxops._src.jaxprs.rewriting import AnyJaxpr, array_type, opened
from jaxops._src.rows.equivalents import is_fused_loss
from jaxops._src.rows.graph import Variable

if TYPE_CHECKING:
    from jaxops._src.chunk.plan import JaxprPlan

_plans: ContextVar[list["JaxprPlan"] | None] = ContextVar("plans", default=None)


@dataclass(frozen=True)
class ChunkedArray:
    """The largest array of one loop of `chunk`."""

    filename: str | None
    """The file of your code that makes it, if it is known."""
    line: int | None
    """The line in it."""
    shape: str
    """Its dtype and its whole shape."""
    chunks: int
    """The number of chunks that each device computes."""

    def __str__(self) -> str:
        """In words."""
        line = short_line(self.filename, self.line)
        return f"{self.shape} at {line}, in {self.chunks} chunk{'s' * (self.chunks != 1)}"


@contextlib.contextmanager
def collecting() -> Iterator[list["JaxprPlan"]]:
    """Gathers the plans that run."""
    plans: list[JaxprPlan] = []
    token = _plans.set(plans)
    try:
        yield plans
    finally:
        _plans.reset(token)


def collect(plan: "JaxprPlan") -> None:
    """Tells whoever is `collecting`."""
    if (plans := _plans.get()) is not None:
        plans.append(plan)


def regions_of(plan: "JaxprPlan") -> Iterator[tuple["JaxprPlan", Region]]:
    """Also those in the jaxprs inside, each with its own plan."""
    for unit in plan.order:
        if isinstance(unit, Region):
            yield plan, unit
        for inner in nested.plans if (nested := plan.nested_of(unit)) else ():
            yield from regions_of(inner)
    for inner in plan.rules.values():
        yield from regions_of(inner)


def main_array(region: Region) -> Variable:
    """Its logits, or else the first of its largest arrays."""
    arrays = sorted(
        (x for x, _ in region.large), key=lambda x: x.equation.place if x.equation else 0
    )
    return region.logits.variable if region.logits else max(arrays, key=bytes_of)


def _loop_lengths(eqn: JaxprEqn, platform: str) -> Iterator[int]:
    """Those of the outermost scans that an equation runs on a platform."""
    if eqn.primitive.name == "scan":
        yield eqn.params["length"]
        return
    inner: list[AnyJaxpr] = list(jaxprs_in_params(eqn.params))
    if platforms := eqn.params.get("branches_platforms"):
        inner = [inner[next(i for i, x in enumerate(platforms) if not x or platform in x)]]
    for each in (x for jaxpr in inner for x in opened(jaxpr)[0].eqns):
        yield from _loop_lengths(each, platform)


def _chunks_on_the_engine(region: Region, step: AnyJaxpr, platform: str) -> int:
    """The engine chooses them by what is differentiated, so only the step's own jaxpr tells."""
    assert region.logits is not None
    rows, width = region.count, math.prod(region.logits.shape)
    kernel = next(x for x in region.program.operands(region.logits) if x.view is None).variable

    def is_its_call(eqn: JaxprEqn) -> bool:
        sizes = {array_type(v).size for v in eqn.invars}
        return kernel.size in sizes and any(n % (rows * kernel.size // width) == 0 for n in sizes)

    calls = (x for x in equations(step) if is_fused_loss(x) and is_its_call(x))
    return next((n for call in calls for n in _loop_lengths(call, platform)), 1)


def chunked_arrays(plan: "JaxprPlan", step: AnyJaxpr, platform: str) -> Iterator[ChunkedArray]:
    """One for each region of a plan that ran while the step was traced."""
    for own, region in regions_of(plan):
        array, limit = main_array(region), own.settings.max_bytes
        filename, line = file_and_line(array.path) or (None, None)
        chunks = (
            _chunks_on_the_engine(region, step, platform)
            if region.logits
            else count_chunks(region, limit)
        )
        yield ChunkedArray(filename, line, f"{array.aval.dtype}{list(array.shape)}", chunks)
