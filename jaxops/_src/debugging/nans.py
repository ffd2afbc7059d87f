"""The search behind `find_nan`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxops._src.debugging import causes
from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.causes import Words
from jaxops._src.debugging.cotangents import moving_inputs, under_guard
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.nan_interpreter import NanInterpreter, Tripped, given
from jaxops._src.debugging.nearby import Surroundings
from jaxops._src.debugging.places import Place, Source, inner_function, source_of
from jaxops._src.debugging.trails import Trail, Value, bad_entries


def _cured_by_guard(
    call: Call, interpreter: NanInterpreter, outputs: list[Value]
) -> tuple[dict[Trail, bool], list[Any]]:
    """For each trail that reaches an output, whether `guard` ends it; and the guarded outputs."""
    found, inner = {}, {}
    for trail in (trail for y in outputs for trail in y.blame):
        meeting = None if interpreter.has_a_bad_loss else interpreter.meetings.get(trail.origin)
        if meeting and inner_function(meeting.place):  # where a zero slope cancels nothing
            inner[trail] = any(x.left_out_by for x in meeting.feeds)
        is_plain = meeting is not None and trail not in inner
        found[trail] = is_plain and not interpreter.spoils_a_value(trail.culprit)
    guarded = under_guard(call) if any(found.values()) else []
    for y, cured in zip(outputs, guarded, strict=False):
        left = bad_entries(cured)
        for trail, mask in y.blame.items():
            found[trail] = found[trail] and (left is None or not (mask & left).any())
    return found | inner, guarded


def _without_wrong_cures(
    call: Call,
    trail: Trail,
    source: Source,
    outputs: list[Value],
    guarded: list[Any],
    words: Callable[[bool], Words],
) -> Words:
    """`words(with_guard)`, or others if that cure would miss the limit of an output."""
    around = Surroundings(call.program, call.arrays, moving_inputs(call))

    def missed(cured: list[Any]) -> tuple[float, float] | None:
        spoiled = ((i, y.blame.of([trail])) for i, y in enumerate(outputs) if trail in y.blame)
        return next(filter(None, (around.missed_limit(i, x, cured[i]) for i, x in spoiled)), None)

    if numbers := missed(around.by_convention):
        return causes.explain_limit(trail, source, words(False)[0], *numbers)
    return words(not guarded or not missed(guarded))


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
        trails, guarded = _cured_by_guard(call, interpreter, outputs)
    except Tripped as tripped:
        outputs, trails, guarded = [], dict.fromkeys(tripped.trails, False), []
    if not trails:
        return _of_compilation(call)

    def rank(trail: Trail) -> Any:
        backward = interpreter.is_backward(trail.culprit) or trails[trail]
        return trail.unchanged, backward, trail.culprit.serial, trails[trail], not trail.is_nan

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
        cause, cure = _without_wrong_cures(call, trail, source, outputs, guarded, words)
    if not outputs:
        cause += " A check in the program then raises an error."
    place = source.filename, source.line, event.primitive, backward, source.iterations
    return Finding(*place, event.operands, event.index, cause, cure)
