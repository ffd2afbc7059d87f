"""The search behind `find_wrong_gradient`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.marks import HELD, note_of
from jaxops._src.debugging import blame, lost_digits, thresholds
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.causes import Words, explain_fallback, explain_mismatch
from jaxops._src.debugging.entries import (
    Entry,
    Numbers,
    Suspects,
    numbers_of_a_mismatch,
    numbers_of_a_nan,
)
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.mismatches import Mismatch, Verdict, displacements, pull_back
from jaxops._src.debugging.nearby import Direction, direction
from jaxops._src.debugging.places import Place, Source, source_of
from jaxops._src.debugging.runs import Recording, random_weights, run_along
from jaxops._src.debugging.tape import Record, Tape, TapeArray, is_rule
from jaxops._src.debugging.trails import Blame, Blamed, BoolArray
from jaxops._src.jaxprs.control_flow import has_own_rule, held_equations
from jaxops._src.jaxprs.one_device import cpu_with_float64
from jaxops._src.jaxprs.precision import upcast

#: The step sizes, as shares of each input, in the order in which they are tried.
_STEP_SIZES = (1e-6, 1e-9, 1e-3)

_Shares = list[tuple[Record, Mismatch]]


def _differs_on_purpose(place: Place) -> bool:
    """A gamma draw has the derivative of its distribution, and a teacher gets no gradient."""
    is_gamma = place.eqn.primitive.name == "random_gamma"
    return is_gamma or HELD in map(note_of, held_equations(place.eqn))


def _excusing(
    call: TracedCall, tape: Tape, run: Recording, along: Direction, shares: _Shares
) -> Recording:
    """A rule may supply the derivative of what is held, as a solver's does for its factors."""
    accused = {
        record.path
        for record, share in shares
        if is_rule(record.place.eqn) and any(x.is_held for x in record.operands)
        if share.verdict != Verdict.RIGHT
    }
    excused = {record.path for record, _ in shares if _differs_on_purpose(record.place)}
    rng = np.random.default_rng(0)
    unheld = run_along(call, tape, along, run.step_size, holds=False).records if accused else ()
    for record in unheld:
        if record.path in accused:
            seeds = {record.results[i]: w for i, w in random_weights(record.results, rng).items()}
            shares = pull_back([record], seeds, run.step_size).shares
            excused |= {record.path for _, share in shares if share.verdict == Verdict.RIGHT}
    return run._replace(excused=frozenset(excused))


def _judge(whole: Mismatch, shares: _Shares) -> tuple[Verdict, _Shares]:
    """The verdict on the function, and the records to blame.

    The records decide, so that neither a kink nor a larger derivative elsewhere hides a fault. The
    whole function only confirms that their mismatches do not cancel.
    """
    verdicts = [share.verdict for _, share in shares]
    suspects, wrong = (
        [each for each, verdict in zip(shares, verdicts, strict=True) if verdict in kinds]
        for kinds in ((Verdict.WRONG, Verdict.KINK, Verdict.UNSETTLED), (Verdict.WRONG,))
    )
    verdict, is_two_sided = whole.verdict, np.isfinite(whole.gaps).all()
    blamed = abs(sum(share.gap for _, share in wrong))
    if verdict != Verdict.UNSETTLED and 10 * abs(whole.gap) > blamed > whole.rounding:
        return Verdict.WRONG, wrong
    explained = abs(sum(share.gap for _, share in suspects) - whole.gap) < abs(whole.gap) / 2
    if verdict == Verdict.WRONG and is_two_sided and explained:
        return Verdict.WRONG, suspects
    largest = max([whole.size, *(share.size for _, share in shares)])
    rules = (share for record, share in shares if is_rule(record.place.eqn))
    is_blurred = any(share.rounding > 0.03 * largest for share in rules)
    if is_blurred or (Verdict.UNSETTLED in verdicts and verdict != Verdict.RIGHT):
        return Verdict.UNSETTLED, []
    return Verdict.VANISHING if Verdict.VANISHING in verdicts else Verdict.RIGHT, []


def _is_linear(
    call: TracedCall,
    tape: Tape,
    run: Recording,
    along: Direction,
    weights: Direction,
    rng: np.random.Generator,
) -> bool:
    """Whether the mismatch adds up over directions. A kink can look smooth along each line."""
    whole, backward = run.compared(weights)
    blamed = _judge(whole, backward.shares)[1]
    paths = {record.path for record, _ in blamed}

    def gap(parts: Direction) -> float:
        moved = run_along(call, tape, {i: v * parts[i] for i, v in along.items()}, run.step_size)
        total, backward = moved.compared(weights)
        if whole.verdict == Verdict.WRONG:
            return total.gap
        return sum(share.gap for record, share in backward.shares if record.path in paths)

    reach = 2 * np.isfinite(whole.gaps).all()  # at the edge of a domain, both parts point inside
    expected = whole.gap if whole.verdict == Verdict.WRONG else sum(x.gap for _, x in blamed)
    for _ in range(2):
        parts = {i: rng.uniform(-reach, 1 + reach, v.shape) for i, v in along.items()}
        if (
            abs(gap(parts) + gap({i: 1 - x for i, x in parts.items()}) - expected)
            > abs(expected) / 50
        ):
            return False
    return True


def _jumping(x: TapeArray) -> Any:
    """The entries that are as far away at the near point as at the far one."""
    if not x.nearby or not is_inexact(jax.typeof(x.array)):
        return np.zeros((), bool)
    near, far = np.abs(displacements(x)[:2])
    return (near >= far / 2) & (near > 1e-12 * np.nan_to_num(np.abs(x.array), posinf=0))


def _origin(run: Recording, blamed: _Shares) -> Record:
    """The record with the largest share; or, if an operand of it jumps, where that jump began."""
    record = max(blamed, key=lambda each: abs(each[1].gap))[0]
    if record.place.eqn.primitive.name == "guard":
        # The function's own equations lie before this one, and compute its residuals.
        residuals = [record.operands[i] for i in record.place.eqn.params["computation"].residuals]
        rng = np.random.default_rng(0)
        seeds = {residuals[i]: w for i, w in random_weights(residuals, rng).items()}
        shares = pull_back(run.records, seeds, run.step_size, finite=True).shares
        inside = [each for each in shares if each[1].verdict not in (Verdict.RIGHT, Verdict.KINK)]
        return _origin(run, inside) if inside else record
    while earlier := next((x.record for x in record.operands if _jumping(x).any()), None):
        record = earlier
    return record


def _finding(
    call: TracedCall, tape: Tape, run: Recording, along: Direction, weights: Direction
) -> Finding:
    whole, backward = run.compared(weights)
    blamed = _judge(whole, backward.shares)[1]
    suspects = Suspects(
        frozenset(record.path for record, _ in blamed),
        whole.verdict == Verdict.WRONG and not run.excused,
    )
    numbers = numbers_of_a_mismatch(call, tape, run, along, weights, suspects)
    record = _origin(run, blamed)
    kind = "rule" if has_own_rule(record.place.eqn) else record.place.eqn.primitive.name
    kind = "kinks" if blamed[0][1].verdict == Verdict.KINK else kind
    return _report(call, record, partial(explain_mismatch, kind), numbers)


def _report(
    call: TracedCall,
    record: Record,
    explain: Callable[[Source], Words],
    numbers: Numbers,
    entries: BoolArray | None = None,
) -> Finding:
    name, source = record.place.eqn.primitive.name, source_of(record.place, call.caller)
    jumping = (y for y in record.results if entries is None and _jumping(y).any())
    y = next(jumping, record.results[0])
    entries = np.broadcast_to(_jumping(y) if entries is None else entries, np.shape(y.array))
    operands = [Blamed(x.array, Blame()) for x in record.operands]
    event = blame.event(record.place, name, y.array, entries, operands)
    cause, cure = explain(source)
    place = source.filename, source.line, name, True, source.iterations
    cause = f"{cause} {numbers.sentence}".strip()
    return Finding(*place, event.operands, event.index, cause, cure, *numbers[:2])


def _along(
    call: TracedCall, tape: Tape, positions: list[int], rng: np.random.Generator
) -> Finding | Verdict:
    """Examines one direction, with other step sizes until one decides."""
    along, verdicts = {i: direction(np.asarray(upcast(call.arrays[i])), rng) for i in positions}, []
    for step_size in _STEP_SIZES:
        run = run_along(call, tape, along, step_size)
        weights = random_weights(run.outputs, rng)
        if weights and not any(w.any() for w in weights.values()):
            return Verdict.UNDEFINED
        whole, backward = run.compared(weights)
        for i, g in run.gradient(backward.gradient).items():
            if (bad := np.isfinite(run.inputs[i].array) & ~np.isfinite(g)).any():
                by, record = Entry(i, int(bad.argmax())), backward.spoiled_by[run.inputs[i]]
                numbers = numbers_of_a_nan(call, tape, run, along, weights, by)
                return _report(call, record, partial(explain_mismatch, "nan"), numbers)
        if (run := _excusing(call, tape, run, along, backward.shares)).excused:
            whole, backward = run.compared(weights)
        verdicts.append(_judge(whole, backward.shares)[0])
        if verdicts[-1] == Verdict.WRONG and _is_linear(call, tape, run, along, weights, rng):
            return _finding(call, tape, run, along, weights)
        if verdicts[-1] in (Verdict.RIGHT, Verdict.WRONG):
            break
    return Verdict.UNSETTLED if set(verdicts) == {Verdict.UNSETTLED} else Verdict.RIGHT


def _is_mask(x: Any) -> bool:
    return x.size > 2 and bool(x.any() and ((x == 0) | (x == 1)).all())


def search(call: TracedCall) -> Finding | None:
    """Looks beyond thresholds, along two directions in the first argument, and one in the rest.

    Lost digits come last, since no dtype cures a gradient that is wrong in float64 too.
    """
    floats = [i for i, x in enumerate(call.arrays) if is_inexact(x) and x.size]
    if not floats:
        raise TypeError("find_wrong_gradient: `args` must hold a float to differentiate by")
    first, others = [i for i in floats if i < call.first], [i for i in floats if i >= call.first]
    others = [i for i in others if not _is_mask(np.asarray(call.arrays[i]))]
    tape, rng = Tape(jax.config.jax_enable_x64), np.random.default_rng(0)
    doubts: dict[str, None] = {}
    with cpu_with_float64(), np.errstate(all="ignore"):
        fallback = None
        if found_beyond := thresholds.search(call, tape, first + others):
            crossing, numbers = found_beyond
            explain = partial(explain_fallback, crossing.kind, crossing.pole)
            fallback = _report(call, crossing.record, explain, numbers, crossing.entries)
            if not crossing.is_tie:  # differences pass a tie too, and say more if they find it
                return fallback
        for positions in filter(None, (first, first, others)):
            found = _along(call, tape, positions, rng)
            if isinstance(found, Finding):
                return found
            if found == Verdict.UNDEFINED:
                doubts["the result is not finite. `find_nan` says why"] = None
            elif found == Verdict.UNSETTLED:
                which = "first argument" if positions is first else "other arguments"
                doubts[f"as a function of its {which}, `fun` jumps, is noisy or ends here"] = None
    finding = fallback or lost_digits.search(call, first, others)
    if doubts and not finding:
        message = f"find_wrong_gradient: differences cannot decide, since {'; and '.join(doubts)}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return finding
