"""Finds a fallback under a threshold whose derivative is not that of the formula beyond it.

Differences stay inside such a threshold, where they agree with autodiff. So this takes longer
steps until a comparison changes its answer, and compares the gradients there with the one here.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.core.marks import OWN_RULE, note_of
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.entries import Entry, Numbers, narrowed
from jaxops._src.debugging.finding import rounded, written
from jaxops._src.debugging.interpreter import until_a_check_refuses
from jaxops._src.debugging.margins import COMPARISONS, LADDER, MULTIPLES, beyond, margin, narrow
from jaxops._src.debugging.mismatches import pull_back
from jaxops._src.debugging.nearby import Direction, outward
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.runs import Recording, random_weights, run_along
from jaxops._src.debugging.tape import Record, Tape, TapeArray
from jaxops._src.debugging.trails import BoolArray
from jaxops._src.jaxprs.control_flow import equations, has_own_rule
from jaxops._src.jaxprs.rewriting import opened

#: A near and a far point on each side.
_OFFSETS = (1, 2, -1, -2)
#: A step that leaves a single point, and no threshold.
_BESIDE = 2.0**-50
#: The operand at whose zero each of these has a pole.
_POLES = {"div": 1, "integer_pow": 0, "log": 0, "rsqrt": 0}


class _Flip(NamedTuple):
    """Entries of one comparison that have another answer at a nearby point."""

    record: Record
    entries: BoolArray
    sides: tuple[int, ...]
    pole: str


class Crossing(NamedTuple):
    """A step along a direction that passes a threshold."""

    record: Record
    entries: BoolArray
    """The entries of the comparison that change their answer."""
    sides: tuple[int, ...]
    pole: str
    """If it is passed on one side only, the primitive whose pole it keeps away."""
    along: Direction
    step_size: float

    @property
    def is_tie(self) -> bool:
        """Whether the value lies exactly on the threshold, as 0 does for `x > 0`."""
        return bool((self.entries & _is_tied(self.record)).any())

    @property
    def kind(self) -> str:
        """The primitive that compares, or "while" if that decides when a loop stops."""
        return "while" if _stops_a_loop(self.record) else _name(self.record)


class _ThresholdTape(Tape):
    """A tape that also sees comparisons behind `stop_gradient`, and in custom rules."""

    def equation(self, eqn: JaxprEqn, inputs: list[TapeArray], place: Place) -> list[TapeArray]:
        """Enters a custom rule that compares, unless it loops or belongs to one of our ops."""
        if eqn.primitive.name == "stop_gradient":
            return inputs
        if has_own_rule(eqn) and any(x.nearby for x in inputs):
            (sub,) = self.subprograms(eqn)
            held = {each.primitive.name for each in equations(sub.jaxpr)}
            is_ours = OWN_RULE in map(note_of, opened(sub.jaxpr)[0].eqns)
            if held & COMPARISONS and not held & {"scan", "while"} and not is_ours:
                return self.run(sub.jaxpr, inputs, place)
        return super().equation(eqn, inputs, place)

    def goes_on(self, going: TapeArray) -> bool:
        """A far point runs no more iterations than this one, since its loop may never end."""
        return bool(np.any(going.array))


def _name(record: Record) -> str:
    return str(record.place.eqn.primitive.name)


def _stops_a_loop(record: Record) -> bool:
    pairs = itertools.pairwise(record.place.outwards())
    in_loops = ((x, outer.eqn) for x, outer in pairs if outer.eqn.primitive.name == "while")
    return any(opened(loop.params["cond_jaxpr"])[0] is x.jaxpr for x, loop in in_loops)


def _is_tied(record: Record) -> BoolArray:
    """Where the compared value lies exactly on the threshold."""
    arrays = [x.array for x in record.operands]
    return np.asarray(_name(record) != "add" and margin(_name(record), arrays) == 0)


def _at(x: TapeArray, k: int) -> Any:
    return np.asarray(x.nearby[k] if x.nearby else x.array)


def _compared(record: Record) -> TapeArray:
    """The first operand that differs at the nearby points."""
    return next(x for x in record.operands if x.nearby)


def _poles(run: Recording) -> dict[TapeArray, list[Record]]:
    """For each array, the records that have a pole in an elementwise function of it."""
    found = defaultdict(list)
    for record in run.records:
        eqn = record.place.eqn
        if eqn.primitive.name in _POLES and eqn.params.get("y", -1) < 0:
            layer = {record.operands[_POLES[eqn.primitive.name]]}
            shape = np.shape(record.results[0].array)
            for _ in range(6):
                layer = {x for x in layer if x.nearby and np.shape(x.array) in (shape, ())}
                for x in layer:
                    found[x].append(record)
                layer = {x for y in layer if y.record for x in y.record.operands}
    return found


def _leaves_a_pole(record: Record, k: int) -> BoolArray:
    """Where the operand that has the pole grows from about 0, on the side of nearby point `k`."""
    x = record.operands[_POLES[_name(record)]]
    if np.iscomplexobj(x.array):
        return np.zeros((), bool)
    growth = _at(x, k + 1) / _at(x, k)
    return np.asarray((growth > 1.5) & (growth < 2.1) & (_at(x, k) * x.array >= 0))


def _candidates(run: Recording) -> dict[Any, BoolArray]:
    """By its path, the entries of each comparison that may hold a fallback."""
    found, poles = {}, _poles(run)
    for record in run.records:
        name, arrays = _name(record), [x.array for x in record.operands]
        constant = [not x.nearby for x in record.operands]
        if (name in COMPARISONS or name == "add") and is_inexact(record.place.eqn.invars[0].aval):
            entries = narrow(name, arrays, constant)
            if name != "add" and _compared(record) in poles and not np.iscomplexobj(arrays[0]):
                entries = entries | _is_tied(record)
            if entries.any():
                found[record.path] = entries
    return found


def _feeding(run: Recording, entries: dict[Any, BoolArray], along: Direction) -> Direction:
    """The direction, for only those entries of the inputs that the compared entries depend on."""
    rng, seeds = np.random.default_rng(0), dict[TapeArray, Any]()
    for record in (record for record in run.records if record.path in entries):
        for x in (x for x in record.operands if x.has_tangent):
            mask, shape = entries[record.path], np.shape(x.array)
            mask = mask if mask.shape == shape else np.asarray(mask.any())
            seeds[x] = seeds.get(x, 0) + np.asarray(mask * rng.uniform(1, 2, shape))
    gradient = run.gradient(pull_back(run.records, seeds, None, finite=True).gradient)
    return {i: np.where(g != 0, along[i], 0) for i, g in gradient.items() if g.any()}


def _passed(record: Record, k: int) -> BoolArray:
    """Where the comparison has another answer at nearby point `k`."""
    name = _name(record)
    here, there = [x.array for x in record.operands], [_at(x, k) for x in record.operands]
    if name == "add" and not record.operands[0].nearby:
        here, there = here[::-1], there[::-1]
    return np.asarray(np.abs(np.sign(margin(name, there)) - np.sign(margin(name, here))) > 0)


def _deciding(run: Recording, waiting: dict[Any, BoolArray]) -> list[Record]:
    """The waiting comparisons whose change reaches an output or stops a loop."""
    needed, found = set(run.outputs), []
    for record in reversed(run.records):
        if is_needed := any(y in needed for y in record.results):
            needed.update(record.operands)
        if record.path in waiting and (is_needed or _stops_a_loop(record)):
            found.append(record)
    return found[::-1]


def _on_both_sides(records: Sequence[Record], waiting: dict[Any, BoolArray]) -> Iterator[_Flip]:
    """Two comparisons of one array, as in `(x > -eps) & (x < eps)`, may take one side each."""
    below: dict[Any, Any] = defaultdict(bool)
    for record in records:
        entries = waiting[record.path]
        below[_compared(record), entries.shape] |= _passed(record, 2) & entries
    for record in records:
        both = _passed(record, 0) & below[_compared(record), waiting[record.path].shape]
        if (entries := both & waiting[record.path] & ~_is_tied(record)).any():
            yield _Flip(record, entries, (1, -1), "")


def _away_from_a_pole(
    run: Recording, records: Sequence[Record], waiting: dict[Any, BoolArray]
) -> Iterator[_Flip]:
    """Without a pole, a threshold that is passed on one side makes an ordinary kink."""
    poles = _poles(run)
    for record, (k, side) in itertools.product(records, ((0, 1), (2, -1))):
        for pole in poles.get(_compared(record), ()) if _name(record) != "add" else ():
            passed, away = _passed(record, k) & waiting[record.path], _leaves_a_pole(pole, k)
            if (entries := passed & (away if away.shape == passed.shape else away.any())).any():
                yield _Flip(record, entries, (side,), _name(pole))
                break


def _crossings(
    call: TracedCall, probe: _ThresholdTape, positions: Sequence[int]
) -> Iterator[Crossing]:
    """The crossings, shortest first. Each entry has at most one on both sides, and one on one."""
    along = outward(call, positions, np.random.default_rng(0))
    waiting = _candidates(run_along(call, probe, along, 0, offsets=[0]))
    if not waiting:
        return
    # A norm has no derivative at the centre of its threshold, so this one starts beside it.
    beside = run_along(call, probe, along, 0, start=LADDER[0] / 1024, offsets=[0])
    along, one_sided = _feeding(beside, waiting, along), dict(waiting)
    for step_size in LADDER if along else ():
        run = run_along(call, probe, along, step_size, offsets=_OFFSETS)
        records, groups = _deciding(run, waiting), defaultdict[Any, list[_Flip]](list)
        changes = *_on_both_sides(records, waiting), *_away_from_a_pole(run, records, one_sided)
        for record, entries, sides, pole in changes:
            groups[id(record.place.eqn), sides, pole].append(_Flip(record, entries, sides, pole))
            one_sided[record.path] = one_sided[record.path] & ~entries
            waiting[record.path] = waiting[record.path] & ~(entries & (len(sides) == 2))
        for group in groups.values():  # the iterations of one equation
            if part := _feeding(beside, {x.record.path: x.entries for x in group}, along):
                yield Crossing(*group[0], part, step_size)
        for record in (record for record in run.records if record.path in waiting):
            waiting[record.path] = waiting[record.path] & ~_is_tied(record)  # any step passes a tie
        if not (waiting := {path: x for path, x in waiting.items() if x.any()}):
            return


def _flat(arrays: Direction) -> Any:
    return np.concatenate([x.real.ravel() for x in arrays.values()])


def _compare(call: TracedCall, tape: Tape, crossing: Crossing) -> Numbers | None:
    """The numbers, if a derivative here is not the one that the formula beyond tends to."""
    along, size, sides = crossing.along, crossing.step_size, crossing.sides
    v = _flat(along)

    def at(multiple: float, weights: Direction) -> tuple[float, Any]:
        run = run_along(call, tape, along, 0, start=multiple * size, offsets=[0])
        value = sum(np.where(w != 0, w * run.outputs[i].array, 0).sum() for i, w in weights.items())
        gradient = run.gradient(pull_back(run.records, run.seeds(weights), None).gradient)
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


def search(
    call: TracedCall, tape: Tape, positions: Sequence[int]
) -> tuple[Crossing, Numbers] | None:
    """Looks beyond each narrow threshold on a value that depends on these inputs."""
    real = [i for i in positions if not np.iscomplexobj(call.arrays[i])]
    with until_a_check_refuses():
        for crossing in _crossings(call, _ThresholdTape(tape.x64), real) if real else ():
            if numbers := _compare(call, tape, crossing):
                return crossing, numbers
    return None
