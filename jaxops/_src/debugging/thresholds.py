"""Finds a fallback under a threshold whose derivative is not that of the formula beyond it.

Differences stay inside such a threshold, where they agree with autodiff. So this takes longer
steps until a comparison changes its answer, and compares the gradients there with the one here.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.debugging.calls import Call
from jaxops._src.debugging.entries import Entry, Numbers, narrowed
from jaxops._src.debugging.finding import rounded, written
from jaxops._src.debugging.interpreter import CALLBACK_ERRORS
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


class Crossing(NamedTuple):
    """A step along a direction that passes a threshold."""

    step: Step
    entries: Mask
    """Those of the comparison that change."""
    along: Direction
    step_size: float
    sides: tuple[int, ...]
    pole: str
    """If it is passed on one side only, the primitive whose pole it keeps away."""

    @property
    def kind(self) -> str:
        """The primitive that compares, or "while" if that decides when a loop stops."""
        for inner, outer in itertools.pairwise(self.step.place.outwards()):
            if opened(outer.eqn.params.get("cond_jaxpr"))[0] is inner.jaxpr:
                return "while"
        return str(self.step.place.eqn.primitive.name)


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
    x = step.operands[_POLES[step.place.eqn.primitive.name]]
    if np.iscomplexobj(x.array):
        return np.zeros((), bool)
    growth = _at(x, k + 1) / _at(x, k)
    return np.asarray((growth > 1.5) & (growth < 2.1) & (_at(x, k) * x.array >= 0))


def _candidates(run: Run) -> dict[Any, Mask]:
    """By its path, the entries of each comparison that may hold a fallback."""
    found, poles = {}, _poles(run)
    for step in run.steps:
        name, arrays = step.place.eqn.primitive.name, [x.array for x in step.operands]
        constant = [not x.nearby for x in step.operands]
        if name in COMPARISONS or name == "add":
            entries = narrow(name, arrays, constant)
            if name != "add" and _compared(step) in poles and not np.iscomplexobj(arrays[0]):
                entries = entries | (margin(name, arrays) == 0)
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
    name = step.place.eqn.primitive.name
    here, there = [x.array for x in step.operands], [_at(x, k) for x in step.operands]
    if name == "add" and not step.operands[0].nearby:
        here, there = here[::-1], there[::-1]
    return np.asarray(np.abs(np.sign(margin(name, there)) - np.sign(margin(name, here))) > 0)


def _changes(run: Run, waiting: dict[Any, Mask]) -> Iterator[tuple[Step, Mask, Any, str]]:
    """The waiting entries that change on both sides, or on one side and away from a pole.

    Two comparisons of one array, as in `(x > -eps) & (x < eps)`, may take one side each.
    """
    steps, poles = [step for step in run.steps if step.path in waiting], _poles(run)
    passed = {
        (id(step), k): _passed(step, k) & waiting[step.path] for step in steps for k in (0, 2)
    }
    for step in steps:
        name, x = step.place.eqn.primitive.name, _compared(step)
        up, down = (passed[id(step), k] for k in (0, 2))
        if name != "add":
            for k, side in ((0, 1), (2, -1)):
                for pole in poles.get(x, ()):
                    away = _leaves_a_pole(pole, k)
                    away = away if away.shape == up.shape else np.asarray(away.any())
                    if (entries := passed[id(step), k] & away).any():
                        yield step, entries, (side,), pole.place.eqn.primitive.name
                        break
            for other in steps:
                if _compared(other) is x and passed[id(other), 2].shape == down.shape:
                    down = down | passed[id(other), 2]
            down = down & (margin(name, [x.array for x in step.operands]) != 0)
        if (up & down).any():
            yield step, up & down, (1, -1), ""


def _crossings(call: Call, probe: _Probe, places: Sequence[int]) -> Iterator[Crossing]:
    """The shortest first."""
    along = outward(call, places, np.random.default_rng(0))
    waiting = _candidates(run_along(call, probe, along, 0, offsets=[0]))
    if not waiting:
        return
    # A norm has no derivative at the centre of its threshold, so this one starts beside it.
    beside = run_along(call, probe, along, 0, start=LADDER[0] / 1024, offsets=[0])
    along = _feeding(beside, waiting, along)
    for step_size in LADDER if along else ():
        run = run_along(call, probe, along, step_size, offsets=_OFFSETS)
        groups = defaultdict[Any, list[tuple[Step, Mask]]](list)
        for step, entries, sides, pole in list(_changes(run, waiting)):
            groups[id(step.place.eqn), sides, pole].append((step, entries))
            waiting[step.path] = waiting[step.path] & ~entries
        for (_, sides, pole), found in sorted(groups.items(), key=lambda x: -len(x[0][1])):
            if part := _feeding(beside, {step.path: entries for step, entries in found}, along):
                yield Crossing(*found[0], part, step_size, sides, pole)
        for step in (step for step in run.steps if step.path in waiting):
            name, arrays = step.place.eqn.primitive.name, [x.array for x in step.operands]
            if name != "add":  # a tie has passed its threshold with the first step
                waiting[step.path] = waiting[step.path] & (margin(name, arrays) != 0)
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
    if (
        is_two_sided
        and abs(at(_BESIDE / size, weights)[1][k] - here[k]) > abs(found.limit - here)[k] / 2
    ):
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
    try:
        for crossing in _crossings(call, _Probe(tape.x64), real) if real else ():
            if numbers := _compare(call, tape, crossing):
                return crossing, numbers
    except CALLBACK_ERRORS:  # a check in the program refuses points so far away
        pass
    return None
