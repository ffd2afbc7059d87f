"""The search behind `find_nan`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxops._src.debugging import causes
from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.causes import Words
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.guarded import Site, site_of, under_guard
from jaxops._src.debugging.nan_interpreter import NanInterpreter, Tripped, given
from jaxops._src.debugging.nearby import Surroundings
from jaxops._src.debugging.places import Place, Source, source_of
from jaxops._src.debugging.trails import Trail, Value, bad_entries


def _cured_by_guard(
    call: Call, interpreter: NanInterpreter, outputs: list[Value]
) -> dict[Trail, list[Any] | None]:
    """For each trail that reaches an output, the outputs under `guard` if that ends it."""
    found: dict[Trail, list[Any] | None] = {trail: None for y in outputs for trail in y.blame}
    runs: dict[Site | None, list[Any] | None] = {}
    for trail in found:
        meeting = interpreter.meetings.get(trail.origin)
        if meeting is None:
            continue
        if (site := site_of(meeting.place)) not in runs:
            runs[site] = under_guard(call, site)
        if (guarded := runs[site]) is not None:
            left = ((y, bad_entries(z)) for y, z in zip(outputs, guarded, strict=True) if y.blame)
            stays = any(bad is not None and (y.blame.of([trail]) & bad).any() for y, bad in left)
            found[trail] = None if stays else guarded
    return found


def _without_wrong_cures(
    call: Call,
    interpreter: NanInterpreter,
    trail: Trail,
    source: Source,
    outputs: list[Value],
    guarded: list[Any] | None,
    words: Callable[[bool], Words],
) -> Words:
    """`words(with_guard)`, or others if that cure would miss the limit of an output."""
    spoiled = {i: y.blame.of([trail]) for i, y in enumerate(outputs) if trail in y.blame}
    around = Surroundings(
        call,
        spoiled,
        has_an_edge=not causes.is_root(source),
        has_a_threshold=interpreter.met_a_threshold,
    )
    cured = {i: np.asarray(guarded[i])[x] for i, x in spoiled.items()} if guarded else {}
    by_guard = around.missed(cured)
    if not (missed := around.missed(around.by_convention)):
        return words(not by_guard)
    if guarded and not by_guard:
        return words(True)[0], causes.guard_cure(interpreter.meetings[trail.origin])
    missed, name = by_guard or missed, "a value that is updated in place"
    if missed.output < call.returned:
        name = f"`{call.results[missed.output]}{missed.entry or ''}`"
    return causes.explain_limit(trail, source, words(False)[0], missed, name)


def _of_compilation(call: Call) -> Finding | None:
    if all(bad_entries(y) is None for y in jax.jit(jaxpr_as_fun(call.program))(*call.arrays)):
        return None
    cause = "Each step by itself is finite, but not the program that `jax.jit` compiles."
    return Finding(*call.caller, "compilation", False, (), (), (), cause, causes.OTHERS["fused"])


def search(call: Call) -> Finding | None:
    """Of the trails that reach an output or trip a check, explains the one that matters most."""
    interpreter, pairs = NanInterpreter(), zip(call.arrays, call.names, strict=True)
    inputs = [given(x, Place(), "input", name) for x, name in pairs]
    try:
        outputs = interpreter.outputs(call.program, inputs)
        trails = _cured_by_guard(call, interpreter, outputs)
    except Tripped as tripped:
        outputs, trails = [], dict.fromkeys(tripped.trails)
    if not trails:
        return _of_compilation(call)

    def rank(trail: Trail) -> Any:
        """What `guard` cures comes late, so that it is offered only if it leaves nothing."""
        is_cured, backward = trails[trail] is not None, interpreter.is_backward(trail.culprit)
        return (
            trail.unchanged,
            is_cured,
            backward or is_cured,
            trail.culprit.serial,
            not trail.is_nan,
        )

    trail = min(trails, key=rank)
    event, meeting = trail.culprit, interpreter.meetings[trail.origin] if trails[trail] else None
    backward = interpreter.is_backward(event)
    if is_given := meeting is not None and event.primitive in ("input", "constant"):
        event, backward = meeting or event, True
    source = source_of(event.place, call.caller)

    def words(with_guard: bool) -> Words:
        if is_given:
            return causes.explain_meeting(trail.origin, event)
        return causes.explain(
            trail, source, backward=backward, meeting=meeting if with_guard else None
        )

    cause, cure = words(True)
    if outputs and not is_given and causes.rests_on_a_convention(cure):
        guarded = trails[trail]
        cause, cure = _without_wrong_cures(
            call, interpreter, trail, source, outputs, guarded, words
        )
    if not outputs:
        cause += " A check in the program then raises an error."
    place = source.filename, source.line, event.primitive, backward, source.iterations
    return Finding(*place, event.operands, event.index, cause, cure)
