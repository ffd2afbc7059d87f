"""Finds a fallback under a threshold whose derivative is not that of the formula beyond it.

Differences stay inside such a threshold, where they agree with autodiff. So this takes longer
steps until a comparison changes its answer, and compares the gradients there with the one here.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.entries import Entry, Numbers, narrowed
from jaxops._src.debugging.finding import rounded, written
from jaxops._src.debugging.interpreter import until_a_check_refuses
from jaxops._src.debugging.margins import COMPARISONS, LADDER, MULTIPLES, beyond, margin, narrow
from jaxops._src.debugging.mismatches import pull_back
from jaxops._src.debugging.nearby import Direction, outward
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.runs import Run, random_weights, run_along
from jaxops._src.debugging.tape import Node, Step, Tape
from jaxops._src.debugging.trails import Mask
from jaxops._src.programs.control_flow import equations, has_own_rule
from jaxops._src.programs.jaxprs import opened

#: A near and a far point on each side.
_OFFSETS = (1, 2, -1, -2)
#: A step that leaves a single point, and no threshold.
_BESIDE = 2.0**-50
#: The operand at whose zero each of these has a pole.
_POLES = {"div": 1, "integer_pow": 0, "log": 0, "rsqrt": 0}


class _Change(NamedTuple):
    step: Step
    entries: Mask
    sides: tuple[int, ...]
    pole: str


class Crossing(NamedTuple):
    """A step along a direction that passes a threshold."""

    step: Step
    entries: Mask
    """Those of the comparison that change."""
    sides: tuple[int, ...]
    pole: str
    """If it is passed on one side only, the primitive whose pole it keeps away."""
    along: Direction
    step_size: float

    @property
    def is_tie(self) -> bool:
        """Whether the value lies exactly on the threshold, as 0 does for `x > 0`."""
        return bool((self.entries & _is_tied(self.step)).any())

    @property
    def kind(self) -> str:
        """The primitive that compares, or "while" if that decides when a loop stops."""
        return "while" if _stops_a_loop(self.step) else _name(self.step)


class _Probe(Tape):
    """It sees each comparison: behind `stop_gradient`, and in the user's rules that do not loop."""

    def step(self, eqn: Any, inputs: list[Node], place: Place) -> list[Node]:
        """It enters more than a `Tape` does."""
        if eqn.primitive.name == "stop_gradient":
            return inputs
        if has_own_rule(eqn) and any(x.nearby for x in inputs) and "jaxops." not in place.scopes:
            (sub,) = self.subprograms(eqn)
            held = {each.primitive.name for each in equations(sub.jaxpr)}
            if held & COMPARISONS and not held & {"scan", "while"}:
                return self.run(sub.jaxpr, inputs, place)
        return super().step(eqn, inputs, place)

    def goes_on(self, going: Node) -> bool:
        """A far point takes no more turns than this one, since it may need them without end."""
        return bool(np.any(going.array))


def _name(step: Step) -> str:
    return str(step.place.eqn.primitive.name)


def _stops_a_loop(step: Step) -> bool:
    pairs = itertools.pairwise(step.place.outwards())
    return any(opened(outer.eqn.params.get("cond_jaxpr"))[0] is x.jaxpr for x, outer in pairs)


def _is_tied(step: Step) -> Mask:
    """Where the compared value lies exactly on the threshold."""
    arrays = [x.array for x in step.operands]
    return np.asarray(_name(step) != "add" and margin(_name(step), arrays) == 0)


def _at(x: Node, k: int) -> Any:
    return np.asarray(x.nearby[k] if x.nearby else x.array)


def _compared(step: Step) -> Node:
    """The operand that moves; of two, the first."""
    return next(x for x in step.operands if x.nearby)


def _poles(run: Run) -> dict[Node, list[Step]]:
    """For each array, the steps that have a pole in an elementwise function of it."""
    found = defaultdict(list)
    for step in run.steps:
        eqn = step.place.eqn
        if eqn.primitive.name in _POLES and eqn.params.get("y", -1) < 0:
            layer = {step.operands[_POLES[eqn.primitive.name]]}
            shape = np.shape(step.results[0].array)
            for _ in range(6):
                layer = {x for x in layer if x.nearby and np.shape(x.array) in (shape, ())}
                for x in layer:
                    found[x].append(step)
                layer = {x for y in layer if y.step for x in y.step.operands}
    return found


def _leaves_a_pole(step: Step, k: int) -> Mask:
    """Where the operand that has the pole grows from about 0, on the side of nearby point `k`."""
    x = step.operands[_POLES[_name(step)]]
    if np.iscomplexobj(x.array):
        return np.zeros((), bool)
    growth = _at(x, k + 1) / _at(x, k)
    return np.asarray((growth > 1.5) & (growth < 2.1) & (_at(x, k) * x.array >= 0))


def _candidates(run: Run) -> dict[Any, Mask]:
    """By its path, the entries of each comparison that may hold a fallback."""
    found, poles = {}, _poles(run)
    for step in run.steps:
        name, arrays = _name(step), [x.array for x in step.operands]
        constant = [not x.nearby for x in step.operands]
        if (name in COMPARISONS or name == "add") and is_inexact(step.place.eqn.invars[0].aval):
            entries = narrow(name, arrays, constant)
            if name != "add" and _compared(step) in poles and not np.iscomplexobj(arrays[0]):
                entries = entries | _is_tied(step)
            if entries.any():
                found[step.path] = entries
    return found


def _feeding(run: Run, entries: dict[Any, Mask], along: Direction) -> Direction:
    """The direction, for only those entries of the inputs that the compared entries depend on."""
    rng, seeds = np.random.default_rng(0), dict[Node, Any]()
    for step in (step for step in run.steps if step.path in entries):
        for x in (x for x in step.operands if x.has_tangent):
            mask, shape = entries[step.path], np.shape(x.array)
            mask = mask if mask.shape == shape else np.asarray(mask.any())
            seeds[x] = seeds.get(x, 0) + np.asarray(mask * rng.uniform(1, 2, shape))
    gradient = run.gradient(pull_back(run.steps, seeds, None, finite=True).gradient)
    return {i: np.where(g != 0, along[i], 0) for i, g in gradient.items() if g.any()}


def _passed(step: Step, k: int) -> Mask:
    """Where the comparison has another answer at nearby point `k`."""
    name = _name(step)
    here, there = [x.array for x in step.operands], [_at(x, k) for x in step.operands]
    if name == "add" and not step.operands[0].nearby:
        here, there = here[::-1], there[::-1]
    return np.asarray(np.abs(np.sign(margin(name, there)) - np.sign(margin(name, here))) > 0)


def _deciding(run: Run, waiting: dict[Any, Mask]) -> list[Step]:
    """The waiting comparisons whose change reaches an output or stops a loop."""
    needed, found = set(run.outputs), []
    for step in reversed(run.steps):
        if is_needed := any(y in needed for y in step.results):
            needed.update(step.operands)
        if step.path in waiting and (is_needed or _stops_a_loop(step)):
            found.append(step)
    return found[::-1]


def _on_both_sides(steps: Sequence[Step], waiting: dict[Any, Mask]) -> Iterator[_Change]:
    """Two comparisons of one array, as in `(x > -eps) & (x < eps)`, may take one side each."""
    below: dict[Any, Any] = defaultdict(bool)
    for step in steps:
        below[_compared(step), waiting[step.path].shape] |= _passed(step, 2) & waiting[step.path]
    for step in steps:
        both = _passed(step, 0) & below[_compared(step), waiting[step.path].shape]
        if (entries := both & waiting[step.path] & ~_is_tied(step)).any():
            yield _Change(step, entries, (1, -1), "")


def _away_from_a_pole(
    run: Run, steps: Sequence[Step], waiting: dict[Any, Mask]
) -> Iterator[_Change]:
    """Without a pole, a threshold that is passed on one side makes an ordinary kink."""
    poles = _poles(run)
    for step, (k, side) in itertools.product(steps, ((0, 1), (2, -1))):
        for pole in poles.get(_compared(step), ()) if _name(step) != "add" else ():
            passed, away = _passed(step, k) & waiting[step.path], _leaves_a_pole(pole, k)
            if (entries := passed & (away if away.shape == passed.shape else away.any())).any():
                yield _Change(step, entries, (side,), _name(pole))
                break


def _crossings(call: Call, probe: _Probe, places: Sequence[int]) -> Iterator[Crossing]:
    """The shortest first. Each entry is passed at most once on both sides, and once on one."""
    along = outward(call, places, np.random.default_rng(0))
    waiting = _candidates(run_along(call, probe, along, 0, offsets=[0]))
    if not waiting:
        return
    # A norm has no derivative at the centre of its threshold, so this one starts beside it.
    beside = run_along(call, probe, along, 0, start=LADDER[0] / 1024, offsets=[0])
    along, one_sided = _feeding(beside, waiting, along), dict(waiting)
    for step_size in LADDER if along else ():
        run = run_along(call, probe, along, step_size, offsets=_OFFSETS)
        steps, groups = _deciding(run, waiting), defaultdict[Any, list[_Change]](list)
        changes = *_on_both_sides(steps, waiting), *_away_from_a_pole(run, steps, one_sided)
        for step, entries, sides, pole in changes:
            groups[id(step.place.eqn), sides, pole].append(_Change(step, entries, sides, pole))
            one_sided[step.path] = one_sided[step.path] & ~entries
            waiting[step.path] = waiting[step.path] & ~(entries & (len(sides) == 2))
        for group in groups.values():  # the iterations of one equation
            if part := _feeding(beside, {x.step.path: x.entries for x in group}, along):
                yield Crossing(*group[0], part, step_size)
        for step in (step for step in run.steps if step.path in waiting):
            waiting[step.path] = waiting[step.path] & ~_is_tied(step)  # which any step passes
        if not (waiting := {path: x for path, x in waiting.items() if x.any()}):
            return


def _flat(arrays: Direction) -> Any:
    return np.concatenate([x.real.ravel() for x in arrays.values()])


def _compare(call: Call, tape: Tape, crossing: Crossing) -> Numbers | None:
    """The numbers, if a derivative here is not the one that the formula beyond tends to."""
    along, size, sides = crossing.along, crossing.step_size, crossing.sides
    v = _flat(along)

    def at(multiple: float, weights: Direction) -> tuple[float, Any]:
        run = run_along(call, tape, along, 0, start=multiple * size, offsets=[0])
        value = sum(np.where(w != 0, w * run.outputs[i].array, 0).sum() for i, w in weights.items())
        gradient = run.gradient(pull_back(run.steps, run.seeds(weights), None).gradient)
        return float(np.real(value)), np.where(v != 0, _flat(gradient), 0)

    def around(weights: Direction) -> Any:
        here, rings = at(0, weights), [[at(s * k, weights) for k in MULTIPLES] for s in sides]
        return here, rings, beyond(here[1], [[g for _, g in ring] for ring in rings])

    outputs = run_along(call, tape, along, 0, start=sides[0] * size, offsets=[0]).outputs
    if not (weights := random_weights(outputs, np.random.default_rng(0))):
        return None
    (value, here), rings, found = around(weights)
    if not found.differs.any():
        return None

    # The formula must pass through the fallback's value. A dead zone or a jump is meant.
    is_two_sided = len(sides) == 2
    ends = rings[0][0][0], rings[1][0][0] if is_two_sided else value
    secant = (ends[0] - ends[1]) / (sides[0] * size * len(sides))
    bend = np.abs((np.mean([ring[0][1] for ring in rings], 0) - found.limit) * v).sum()
    level = np.abs(found.limit * v)[found.differs].sum()
    if not abs(secant - found.limit @ v) <= bend + level * (0.1 if is_two_sided else 1):
        return None

    k = int(np.where(found.differs, np.abs(found.limit - here), 0).argmax())
    moved = at(_BESIDE / size, weights)[1][k] - here[k]
    if is_two_sided and abs(moved) > abs(found.limit[k] - here[k]) / 2:
        return None  # the fault is at this point alone, where differences find it
    of = narrowed(weights, lambda part: at(sides[0], part)[1][k] - at(0, part)[1][k])
    (_, here), _, found = around(of.alone(weights, 1))
    if not found.differs[k]:
        return Numbers()
    by = Entry.at(along, k)
    autodiff, limit = rounded(float(here[k]), float(found.limit[k]), float(found.error[k]))
    name = f"`{of.name(weights, call.results)}` by `{by.name(along, call.names)}`"
    where = "on both sides of" if is_two_sided else "just beyond"
    numbers = f"{written(autodiff)} here, and {written(limit)} {where} the threshold"
    return Numbers(autodiff, limit, f"The derivative of {name} is {numbers}.")


def search(call: Call, tape: Tape, places: Sequence[int]) -> tuple[Crossing, Numbers] | None:
    """Looks beyond each narrow threshold on a value that depends on these inputs."""
    real = [i for i in places if not np.iscomplexobj(call.arrays[i])]
    with until_a_check_refuses():
        for crossing in _crossings(call, _Probe(tape.x64), real) if real else ():
            if numbers := _compare(call, tape, crossing):
                return crossing, numbers
    return None
