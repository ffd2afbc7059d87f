"""The search behind `find_nan`."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxops._src.debugging import causes
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.causes import Words
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.guarded import Site, site_of, under_guard
from jaxops._src.debugging.nan_interpreter import NanInterpreter, Tripped, given
from jaxops._src.debugging.nearby import Missed, Surroundings
from jaxops._src.debugging.places import Place, source_of
from jaxops._src.debugging.trails import Blamed, Trail, bad_entries


def _cured_by_guard(
    call: TracedCall, interpreter: NanInterpreter, outputs: list[Blamed]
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


def _missed_limits(
    call: TracedCall,
    outputs: list[Blamed],
    trail: Trail,
    guarded: list[Any] | None,
    **looks: bool,
) -> tuple[Missed | None, Missed | None]:
    """A limit that a convention for the trail would miss, and one that `guard` misses anywhere."""
    trails = [[x for x in y.blame if x == trail or (guarded and not x.unchanged)] for y in outputs]
    spoiled = {i: y.blame.of(trails[i]) for i, y in enumerate(outputs) if trails[i]}
    around = Surroundings(call, spoiled, **looks)
    own = {i: outputs[i].blame.of([trail])[entries] for i, entries in spoiled.items()}
    by_convention = {i: np.where(own[i], y, np.nan) for i, y in around.by_convention.items()}
    by_guard = {i: np.asarray(guarded[i])[x] for i, x in spoiled.items()} if guarded else {}
    return around.missed(by_convention), around.missed(by_guard)


def _name(call: TracedCall, missed: Missed) -> str:
    if missed.output >= call.returned:
        return "a value that is updated in place"
    return f"`{call.results[missed.output]}{missed.entry or ''}`"


def _of_compilation(call: TracedCall) -> Finding | None:
    if all(bad_entries(y) is None for y in jax.jit(jaxpr_as_fun(call.jaxpr))(*call.arrays)):
        return None
    cause = "Each primitive by itself is finite, but not the program that `jax.jit` compiles."
    return Finding(*call.caller, "compilation", False, (), (), (), cause, causes.OTHERS["fused"])


def search(call: TracedCall) -> Finding | None:
    """Of the trails that reach an output or trip a check, explains the one that matters most."""
    interpreter, pairs = NanInterpreter(), zip(call.arrays, call.names, strict=True)
    inputs = [given(x, Place(), "input", name) for x, name in pairs]
    try:
        outputs = interpreter.outputs(call.jaxpr, inputs)
        trails = _cured_by_guard(call, interpreter, outputs)
    except Tripped as tripped:
        outputs, trails = [], dict.fromkeys(tripped.trails)
    if not trails:
        return _of_compilation(call)

    def rank(trail: Trail) -> Any:
        """What `guard` cures comes late, so that it is offered only if it leaves nothing."""
        culprit, is_cured = trail.culprit, trails[trail] is not None
        backward = is_cured or interpreter.is_backward(culprit)
        return trail.unchanged, is_cured, backward, culprit.serial, not trail.is_nan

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
    if outputs and causes.rests_on_a_convention(cure):
        by_convention, by_guard = _missed_limits(
            call,
            outputs,
            trail,
            trails[trail],
            has_an_edge=not is_given and not causes.is_root(source),
            has_a_threshold=interpreter.met_a_threshold,
        )
        if meeting and not by_guard:
            cure = causes.guard_cure(meeting) if by_convention else cure
        elif by_guard and (is_given or not by_convention):
            cure = None if is_given else words(False)[1]
            cause = causes.explain_other_fault(cause, by_guard, _name(call, by_guard))
        elif by_convention:
            name = _name(call, by_convention)
            cause, cure = causes.explain_limit(trail, source, words(False)[0], by_convention, name)
    if not outputs:
        cause += " A check in the function then raises an error."
    place = source.filename, source.line, event.primitive, backward, source.iterations
    return Finding(*place, event.operands, event.index, cause, cure)
