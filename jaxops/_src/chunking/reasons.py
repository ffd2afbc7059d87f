"""Tells the user which arrays stay whole, and why."""

import warnings
from typing import Any

from jaxops._src.chunking.graph import Graph, Step, Value
from jaxops._src.chunking.wide import Wide, candidates, device_bytes
from jaxops._src.programs.control_flow import is_inlined, subprograms
from jaxops._src.programs.lines import line_of


def _warn(array: Value, reason: str) -> None:
    size, line = device_bytes(array.aval), line_of(array.step.path if array.step else ())
    amount = f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} bytes"
    shape = f"{array.aval.dtype}{list(array.shape)}"
    warnings.warn(
        f"chunk: the array {shape}{line} stays whole, at {amount}: {reason}.", stacklevel=1
    )


def _reason(whole: list[Value], steps: list[Step], graph: Graph) -> str:
    names = {step.name for step in steps}
    if not set(whole).isdisjoint(graph.outputs):
        return "it is returned"
    if any(name.startswith(("random_", "rng_", "threefry")) for name in names):
        return "it is drawn at random, or meets noise of its own size"
    if "sort" in names:
        return "it is sorted as a whole"
    for step in steps:
        if step.name in ("jit", "scan", "shard_map", "while"):
            return f"it enters or leaves the `{step.name}`{line_of(step.path)}"
    listed = ", ".join(sorted(names))
    return f"the steps that make and read it leave none of its axes independent ({listed})"


def _largest(arrays: list[Value], max_bytes: int) -> list[Value]:
    """The largest, if it is too large."""
    too_large = (x for x in arrays if device_bytes(x.aval) > max_bytes)
    return sorted(too_large, key=lambda x: -device_bytes(x.aval))[:1]


def warn_of_lost_arrays(graph: Graph, before: Wide, after: Wide, max_bytes: int) -> None:
    """Once for each family of which some arrays were given up."""
    lost = [x for x in before.family if x not in after.family]
    for first in sorted(before.families(lost)):
        own = [x for x in lost if before.family[x] == first]
        for array in _largest(own, max_bytes):
            _warn(array, _reason(own, before.steps[first], graph))


def warn_of_a_rule(step: Step, max_bytes: int) -> None:
    """If a call with a custom rule holds a wide array."""

    def opens(eqn: Any) -> bool:
        return bool(subprograms(eqn)) and (is_inlined(eqn) or eqn.primitive.name == "remat2")

    graph = Graph(subprograms(step.eqn)[0].jaxpr, opens)
    for array in _largest(list(Wide(graph, candidates(graph, max_bytes)).family), max_bytes):
        _warn(array, f"it lies inside the custom derivative rule{line_of(step.path)}")
