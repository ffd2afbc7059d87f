"""The search behind `find_wrong_gradient`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging import blame
from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.causes import explain_mismatch
from jaxops._src.debugging.finding import Finding
from jaxops._src.debugging.mismatches import (
    OFFSETS,
    Backward,
    Mismatch,
    Verdict,
    change,
    moves,
    pull_back,
)
from jaxops._src.debugging.nearby import Direction, direction
from jaxops._src.debugging.places import Place, source_of
from jaxops._src.debugging.tape import RULES, Node, Step, Tape
from jaxops._src.debugging.trails import Blame, Value
from jaxops._src.programs.one_device import cpu_with_float64
from jaxops._src.programs.precision import wide

#: The steps, as shares of each input, in the order in which they are tried.
_STEPS = (1e-6, 1e-9, 1e-3)
#: Up to so many inputs or outputs, a finding shows the derivative of single entries.
_FEW = 1024

_Shares = list[tuple[Step, Mismatch]]


class _Run(NamedTuple):
    """The function along one direction."""

    steps: list[Step]
    inputs: list[Node]
    outputs: list[Node]
    step_size: float
    excused: frozenset[Any] = frozenset()
    """The paths of the steps whose mismatch is no fault."""

    def compared(self, weights: Direction) -> tuple[Mismatch, Backward]:
        """The mismatch of a weighted sum of the outputs, and its backward pass."""
        seeds: dict[Node, Any] = {}
        for i, weight in weights.items():
            seeds[self.outputs[i]] = seeds.get(self.outputs[i], 0) + jnp.asarray(weight)
        backward = pull_back(self.steps, seeds, self.step_size)
        sides = [change(list(each.items()), self.step_size) for each in (seeds, backward.gradient)]
        rounding = sum(share.rounding**2 for _, share in backward.shares) ** 0.5
        shares = [x for x in backward.shares if not self.excused or _path(x[0]) not in self.excused]
        return Mismatch(sides[0], sides[1], rounding), backward._replace(shares=shares)


def _path(step: Step) -> Any:
    return tuple((id(place.eqn), place.iteration) for place in step.place.outwards())


def _run(call: Call, tape: Tape, along: Direction, step_size: float, *, holds: bool = True) -> _Run:
    inputs = [Node(wide(x)) for x in call.arrays]
    for i, v in along.items():
        inputs[i].nearby = [inputs[i].array + step_size * offset * v for offset in OFFSETS]
        inputs[i].has_tangent = True
    tape.steps, tape.holds = [], holds
    outputs = tape.run(call.program, inputs, Place())[: call.returned]
    return _Run(tape.steps, inputs, outputs, step_size)


def _weights(outputs: Sequence[Node], rng: np.random.Generator) -> Direction:
    """Random ones, for the entries of the outputs that move and are finite."""
    found = {}
    for i, y in enumerate(outputs):
        if y.nearby and is_inexact(jax.typeof(y.array)):
            array = np.asarray(y.array)
            found[i] = np.where(np.isfinite(array), direction(np.ones_like(array), rng), 0)
    return found


def _differs_on_purpose(place: Place) -> bool:
    """A gamma draw has the derivative of its distribution, and a teacher gets no gradient."""
    is_gamma = place.eqn.primitive.name == "random_gamma"
    return is_gamma or "jaxops.linear_distillation_loss" in place.scopes


def _excusing(call: Call, tape: Tape, run: _Run, along: Direction, shares: _Shares) -> _Run:
    """A rule may supply the derivative of what is held, as a solver's does for its factors."""
    accused = {
        _path(step)
        for step, share in shares
        if step.place.eqn.primitive.name in RULES and any(x.is_held for x in step.operands)
        if share.verdict != Verdict.RIGHT
    }
    excused = {_path(step) for step, _ in shares if _differs_on_purpose(step.place)}
    rng = np.random.default_rng(0)
    for step in _run(call, tape, along, run.step_size, holds=False).steps if accused else ():
        if _path(step) in accused:
            seeds = {
                step.results[i]: jnp.asarray(w) for i, w in _weights(step.results, rng).items()
            }
            shares = pull_back([step], seeds, run.step_size).shares
            excused |= {_path(step) for _, share in shares if share.verdict == Verdict.RIGHT}
    return run._replace(excused=frozenset(excused))


def _judge(whole: Mismatch, shares: _Shares) -> tuple[Verdict, _Shares]:
    """The verdict on the function, and the steps to blame.

    The steps decide, so that neither a kink nor a larger derivative elsewhere hides a fault. The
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
    rules = (share for step, share in shares if step.place.eqn.primitive.name in RULES)
    is_blurred = any(share.rounding > 0.03 * largest for share in rules)
    if is_blurred or (Verdict.UNSETTLED in verdicts and verdict != Verdict.RIGHT):
        return Verdict.UNSETTLED, []
    return Verdict.VANISHING if Verdict.VANISHING in verdicts else Verdict.RIGHT, []


def _is_linear(
    call: Call, tape: Tape, run: _Run, along: Direction, weights: Direction, rng: Any
) -> bool:
    """Whether the mismatch adds up over directions. A kink can look smooth along each line."""
    whole, backward = run.compared(weights)
    blamed = _judge(whole, backward.shares)[1]
    paths = {_path(step) for step, _ in blamed}

    def gap(parts: Direction) -> float:
        moved = _run(call, tape, {i: v * parts[i] for i, v in along.items()}, run.step_size)
        total, backward = moved.compared(weights)
        if whole.verdict == Verdict.WRONG:
            return total.gap
        return sum(share.gap for step, share in backward.shares if _path(step) in paths)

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


def _jumping(x: Node) -> Any:
    """The entries that are as far away at the near point as at the far one."""
    if not x.nearby or not is_inexact(jax.typeof(x.array)):
        return np.zeros((), bool)
    near, far = np.abs(moves(x)[:2])
    return (near >= far / 2) & (near > 1e-12 * np.nan_to_num(np.abs(x.array), posinf=0))


def _origin(run: _Run, blamed: _Shares) -> Step:
    """The step with the largest share; or, if an operand of it jumps, where that jump began."""
    step = max(blamed, key=lambda each: abs(each[1].gap))[0]
    if step.place.eqn.primitive.name == "guard":  # whose own steps lead to its saved operands
        saved = [step.operands[i] for i in step.place.eqn.params["plan"].saved]
        rng = np.random.default_rng(0)
        seeds = {saved[i]: jnp.asarray(w) for i, w in _weights(saved, rng).items()}
        shares = pull_back(run.steps, seeds, run.step_size, finite=True).shares
        inside = [each for each in shares if each[1].verdict not in (Verdict.RIGHT, Verdict.KINK)]
        return _origin(run, inside) if inside else step
    while earlier := next((x.step for x in step.operands if _jumping(x).any()), None):
        step = earlier
    return step


def _narrowed(whole: Direction, gap: Callable[[Direction], float]) -> Direction:
    """One entry that has a share in the gap, found by halving; all of them if they are many."""
    if sum(v.size for v in whole.values()) > _FEW:
        return whole

    def part(entries: Sequence[tuple[int, int]]) -> Direction:
        found = {i: np.zeros_like(whole[i]) for i, _ in entries}
        for i, k in entries:
            found[i].flat[k] = whole[i].flat[k]
        return found

    entries, total = [(i, int(k)) for i, v in whole.items() for k in np.flatnonzero(v)], gap(whole)
    while half := len(entries) // 2:
        share = gap(part(entries[:half]))
        is_first = abs(share) >= abs(total - share)
        entries, total = (entries[:half], share) if is_first else (entries[half:], total - share)
    return {i: (v != 0).astype(v.dtype) * np.abs(v) for i, v in part(entries).items()}


def _described(entries: Direction, names: Sequence[str], several: str) -> tuple[str, float]:
    """The name of a single entry and its factor; or else `several`, and 1."""
    places = [(i, index) for i, v in entries.items() for index in np.argwhere(v)[:2].tolist()]
    if len(places) != 1:
        return several, 1.0
    ((i, index),) = places
    return f"`{names[i]}{index or ''}`", float(np.abs(entries[i]).max())


def _finding(call: Call, tape: Tape, run: _Run, along: Direction, weights: Direction) -> Finding:
    whole, backward = run.compared(weights)
    blamed = _judge(whole, backward.shares)[1]
    step, gap = _origin(run, blamed), sum(share.gap for _, share in blamed)

    def moved(along: Direction) -> Mismatch:
        return _run(call, tape, along, run.step_size).compared(weights)[0]

    if whole.verdict == Verdict.WRONG and not run.excused:
        weights = _narrowed(weights, lambda weights: run.compared(weights)[0].gap)
        along = _narrowed(along, lambda along: moved(along).gap)
        whole = moved(along)
        gap = whole.gap
    results = ["result"] if call.returned == 1 else [f"results[{i}]" for i in range(call.returned)]
    of, weight = _described(weights, results, "a random mix of the results")
    by, length = _described(along, call.names, "a random direction")
    slope = float(whole.operands.slopes[1])
    numbers = [float(f"{x / weight / length:.4g}") for x in (slope, slope + gap)]
    is_kink = blamed[0][1].verdict == Verdict.KINK
    return _report(call, step, "kinks" if is_kink else "", f"{of} by {by}", *numbers)


def _report(
    call: Call, step: Step, kind: str, derivative: str, autodiff: float, differences: float
) -> Finding:
    name, source = step.place.eqn.primitive.name, source_of(step.place, call.caller)
    y = next((y for y in step.results if _jumping(y).any()), step.results[0])
    entries = np.broadcast_to(_jumping(y), jnp.shape(y.array))
    operands = [Value(x.array, Blame()) for x in step.operands]
    event = blame.event(step.place, name, y.array, entries, operands)
    cause, cure = explain_mismatch(kind or name, source)
    cause += f" For the derivative of {derivative}, autodiff gives {autodiff:g}, and differences "
    cause += f"give {differences:.4g}."
    place = source.filename, source.line, name, True, source.iterations
    return Finding(*place, event.operands, event.index, cause, cure, autodiff, differences)


def _along(call: Call, tape: Tape, places: list[int], rng: Any) -> Finding | Verdict:
    """Examines one direction, with other steps until one decides."""
    along, verdicts = {i: direction(np.asarray(wide(call.arrays[i])), rng) for i in places}, []
    for step_size in _STEPS:
        run = _run(call, tape, along, step_size)
        weights = _weights(run.outputs, rng)
        if weights and not any(w.any() for w in weights.values()):
            return Verdict.UNDEFINED
        whole, backward = run.compared(weights)
        for x, g in backward.gradient.items():
            if x in run.inputs and (np.isfinite(x.array) & ~np.isfinite(g)).any():
                slope, step = float(whole.results.slopes[0]), backward.spoiled_by[x]
                return _report(call, step, "nan", "the result by a random direction", np.nan, slope)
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


def search(call: Call) -> Finding | None:
    """Takes two directions in the first argument, and one in all the others."""
    floats = [i for i, x in enumerate(call.arrays) if is_inexact(x) and x.size]
    if not floats:
        raise TypeError("find_wrong_gradient: `args` must hold a float to differentiate by")
    first, others = [i for i in floats if i < call.first], [i for i in floats if i >= call.first]
    others = [i for i in others if not _is_mask(np.asarray(call.arrays[i]))]
    tape, rng, doubts = Tape(), np.random.default_rng(0), dict[str, None]()
    with cpu_with_float64(), np.errstate(all="ignore"):
        for places in filter(None, (first, first, others)):
            found = _along(call, tape, places, rng)
            if isinstance(found, Finding):
                return found
            if found == Verdict.UNDEFINED:
                doubts["the result is not finite. `find_nan` says why"] = None
            elif found == Verdict.UNSETTLED:
                which = "first argument" if places is first else "other arguments"
                doubts[f"as a function of its {which}, `fun` jumps, is noisy or ends here"] = None
    if doubts:
        message = f"find_wrong_gradient: differences cannot decide, since {'; and '.join(doubts)}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return None
