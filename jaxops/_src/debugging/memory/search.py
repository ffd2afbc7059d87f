"""Finds the peak of a compiled step, and adds up what is alive there by line and pass."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._src.chunk.summary import chunked_arrays, collecting
from jaxops._src.debugging.memory.buffers import Buffer, Buffers, Kind
from jaxops._src.debugging.memory.cures import Cures
from jaxops._src.debugging.memory.lowering import (
    CONSTANT,
    Dump,
    Step,
    anew,
    compile_with_dump,
    step_of,
)
from jaxops._src.debugging.memory.report import MemoryEntry, MemoryReport

_Timeline = dict[str, NDArray[np.int64]]
_GAPS = "gaps between the temporaries"


def _entry(own: Sequence[Buffer]) -> MemoryEntry:
    origin, shapes = own[0].origin, Counter[str]()
    for x in own:
        shapes[x.shape] += x.size
    ordered = tuple(shape for shape, _ in shapes.most_common())
    filename, line = origin.line or (None, None)
    return MemoryEntry(filename, line, origin.backward, shapes.total(), ordered, len(own))


def _by_line(buffers: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    groups = defaultdict(list)
    for x in buffers:
        groups[x.origin.line, x.origin.backward].append(x)
    return iter(groups.values())


def _timeline(buffers: Buffers) -> _Timeline:
    changes: _Timeline = defaultdict(lambda: np.zeros(buffers.length + 1, np.int64))
    for own in _by_line([x for x in buffers.all if x.kind is Kind.TEMPORARY]):
        each = changes[_entry(own).label]
        for x in own:
            each[x.start] += x.size
            each[x.end + 1] -= x.size
    return {label: each.cumsum()[:-1] for label, each in changes.items()}


def _read(dump: Dump, totals: MemoryReport) -> tuple[Buffers, _Timeline, list[Buffer]]:
    """Also gives what is alive at the peak. Raises unless that agrees with the compiler's count."""
    buffers = Buffers(dump)
    timeline = _timeline(buffers)
    peak = int(np.argmax(sum(timeline.values(), np.zeros(buffers.length))))
    alive = [x for x in buffers.all if x.start <= peak <= x.end]
    found = Counter[Kind]()
    for x in alive:
        found[x.kind] += x.size
    errors = (
        abs(found[Kind.ARGUMENT] - totals.argument_bytes),
        abs(found[Kind.RESULT] - totals.result_bytes),
        abs(buffers.temporary_bytes - totals.temporary_bytes),
        found[Kind.TEMPORARY] - totals.temporary_bytes,
        totals.temporary_bytes // 4 - found[Kind.TEMPORARY],
    )
    # The compiler also counts the pointers of tuples, and the alignment of small arrays.
    if max(errors) > totals.peak_bytes // 50 + 64 * len(buffers.all) + 1024:
        raise LookupError("its buffers do not add up to its own count")
    return buffers, timeline, alive


def _entries(
    step: Step, alive: Sequence[Buffer], cures: Cures, caller: tuple[str, int]
) -> Iterator[MemoryEntry]:
    given = (Kind.ARGUMENT, Kind.CONSTANT)
    for x in (x for x in alive if x.kind in given):
        name = CONSTANT if x.kind is Kind.CONSTANT else step.name_of(x.origin.scopes)
        yield MemoryEntry(*caller, False, x.size, (x.shape,), 1, name=name)
    for own in _by_line([x for x in alive if x.kind not in given]):
        yield replace(_entry(own), cure=cures(own))


def search(
    fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: tuple[str, int]
) -> MemoryReport:
    """The report of `find_memory`, which was called at the line `caller`."""
    with anew(), collecting() as plans:
        step = step_of(fun, args, kwargs)
        traced = step.trace()
        compiled, dump = compile_with_dump(traced.lower())
    if (counts := compiled.memory_analysis()) is None:
        raise RuntimeError("find_memory: this compiler does not count a program's memory")
    results = counts.output_size_in_bytes - counts.alias_size_in_bytes
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    devices = set[Any]().union(*(x.device_set for x in shardings)) or {jax.devices()[0]}
    platform = next(iter(devices)).platform
    chunked = (x for plan in plans for x in chunked_arrays(plan, traced.jaxpr, platform))
    totals = MemoryReport(
        counts.argument_size_in_bytes,
        results,
        counts.temp_size_in_bytes,
        chunked=tuple(dict.fromkeys(chunked)),
    )
    try:
        buffers, timeline, alive = _read(dump, totals)
    except (LookupError, ValueError) as error:
        message = f"find_memory: the compiler's output could not be read ({error})"
        warnings.warn(f"{message}, so the report has only the totals", RuntimeWarning, stacklevel=3)
        return totals

    cures = Cures(step, traced.jaxpr, buffers, alive, len(devices), plans)
    entries = list(_entries(step, alive, cures, caller))
    constants = sum(x.size for x in alive if x.kind is Kind.CONSTANT)
    gaps = totals.temporary_bytes - sum(x.size for x in alive if x.kind is Kind.TEMPORARY)
    if gaps > 0:
        entries.append(MemoryEntry(None, None, False, gaps, (), 0, name=_GAPS))
    return replace(
        totals,
        argument_bytes=totals.argument_bytes + constants,
        entries=tuple(sorted(entries, key=lambda x: -x.bytes)),
        timeline=timeline,
    )
