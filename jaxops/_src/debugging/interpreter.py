"""Runs a jaxpr one primitive at a time, with the blame for each NaN and inf."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.ref import AbstractRef

from jaxops._src.debugging import blame, cotangents
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Blame, Event, Trail, Value, bad_entries
from jaxops._src.programs.guard import primitive as enclosure
from jaxops._src.programs.guard.origins import solver
from jaxops._src.programs.jaxprs import called, evaluate, opened, scan_layout


def given(x: Any, place: Place, kind: str = "constant", name: str = "") -> Value:
    """A constant or an input."""
    found = blame.fresh(place._replace(backward=False), kind, x, bad_entries(x))
    for trail in found:
        trail.origin.name = name
    return Value(x, Blame(found.items()))


class Interpreter:
    """One run of a program."""

    def __init__(self) -> None:
        #: What spoiled a result of the forward pass, such as a loss that `jax.grad` then drops.
        self._in_values: set[Event] = set()
        #: For each origin, the first step in which a zero cotangent met its NaN or inf.
        self.meetings: dict[Event, Event] = {}
        self._steps = itertools.count()

    def _finish(self, value: Value) -> None:
        """Notes a result that nothing reads."""
        self._in_values.update(trail.culprit for trail in value.blame if not trail.backward)

    def trails(self, program: Any, inputs: Sequence[Value]) -> dict[Trail, bool]:
        """Runs the program. For each trail that reaches an output, says whether `guard` ends it."""
        found: dict[Trail, bool] = {}
        for output in self.run(program, inputs, Place()):
            self._finish(output)
            left = bad_entries(output.under_guard)
            for trail, mask in output.blame.items():
                found[trail] = found.get(trail, True) and (left is None or not (mask & left).any())
        return found

    def is_backward(self, event: Event) -> bool:
        """Whether the event spoiled gradients alone."""
        if event.place.transposed and not event.place.backward:  # `jax.checkpoint` repeated it
            made = event.primitive, event.place.eqn.source_info.traceback
            firsts = (e for e in self._in_values if e.place.eqn)
            return not any(made == (e.primitive, e.place.eqn.source_info.traceback) for e in firsts)
        return event not in self._in_values and event.primitive != "input"

    def run(self, closed: Any, args: Sequence[Value], outer: Place) -> list[Value]:
        """The results of a jaxpr. Each array is dropped after its last use."""
        jaxpr, consts = opened(closed)
        operands = (v for eqn in jaxpr.eqns for v in eqn.invars)
        if any(isinstance(v.aval, AbstractRef) for v in operands):
            raise TypeError("find_nan: `fun` must not use a `jax.Ref`; pass and return arrays")
        env = dict(zip(jaxpr.invars, args, strict=True))
        constants = dict(zip(jaxpr.constvars, consts, strict=True))
        reads = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
        last = {v: i for i, used in enumerate(reads) for v in used if not isinstance(v, Literal)}

        def read(v: Any, place: Place) -> Value:
            if isinstance(v, Literal):
                return given(v.val, place)
            return given(constants[v], place) if v in constants else env[v]

        for i, eqn in enumerate(jaxpr.eqns):
            place = outer.enter(eqn, jaxpr)
            results = self._step(eqn, [read(v, place) for v in eqn.invars], place)
            for v, value in zip(eqn.outvars, results, strict=True):
                if v in last:
                    env[v] = value
                elif not place.transposed:
                    self._finish(value)
            for v in eqn.invars:
                if not isinstance(v, Literal) and last[v] == i:
                    env.pop(v, None)
        return [read(v, outer) for v in jaxpr.outvars]

    def _step(self, eqn: Any, inputs: list[Value], place: Place) -> list[Value]:
        name = eqn.primitive.name
        if (body := called(eqn)) is not None:
            return self.run(body, inputs, place)
        if eqn.primitive is enclosure.guard_p:
            call = jax.make_jaxpr(partial(enclosure.call, **eqn.params))
            return self.run(call(*(v.aval for v in eqn.invars)), inputs, place)
        if name == "custom_linear_solve":
            return self.run(*solver(eqn, inputs), place)
        if name == "cond":
            return self.run(eqn.params["branches"][int(inputs[0].array)], inputs[1:], place)
        lineage = cotangents.lineage(inputs, place, next(self._steps))
        if name in ("scan", "while"):
            if not eqn.effects:  # most loops are innocent, and much faster in one piece
                results = evaluate(eqn, *(x.array for x in inputs))
                if all(bad_entries(y) is None for y in results):
                    return [Value(y, Blame(), None, lineage) for y in results]
                del results
            return (self._scan if name == "scan" else self._while)(eqn, inputs, place)
        return [x._replace(lineage=lineage) for x in self._primitive(eqn, inputs, place)]

    def _primitive(self, eqn: Any, inputs: list[Value], place: Place) -> list[Value]:
        name = eqn.primitive.name
        if place.backward:
            inputs = list(map(blame.entering_backward, inputs))
        results = blame.apply(partial(evaluate, eqn), inputs, place, name)
        if not any(y.blame for y in results):
            return results
        for i, guarded in enumerate(cotangents.under_guard(eqn, inputs, place) or ()):
            y, left = results[i], bad_entries(guarded)
            for trail, mask in y.blame.items():
                if (cured := mask if left is None else mask & ~left).any():
                    results[i] = y._replace(guarded=guarded)
                    if trail.origin not in self.meetings:
                        met = blame.event(place, name, y.array, cured, [x.array for x in inputs])
                        self.meetings[trail.origin] = met
        return results

    def _while(self, eqn: Any, inputs: list[Value], place: Place) -> list[Value]:
        a, b = itertools.accumulate(eqn.params[name] for name in ("cond_nconsts", "body_nconsts"))
        carry = inputs[b:]
        for i in itertools.count():
            inside = place._replace(iteration=i)
            going = np.asarray(
                self.run(eqn.params["cond_jaxpr"], inputs[:a] + carry, inside)[0].array
            )
            if not going.any():
                break
            new = self.run(eqn.params["body_jaxpr"], inputs[a:b] + carry, inside)
            carry = new if going.all() else list(map(partial(_select, going), new, carry))
        return carry

    def _scan(self, eqn: Any, inputs: list[Value], place: Place) -> list[Value]:
        (fixed, carried), length = scan_layout(eqn), eqn.params["length"]
        whole = fixed + carried
        consts, carry, rows = inputs[:fixed], inputs[fixed:whole], {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            args = [*consts, *carry, *(_row(x, i) for x in inputs[whole:])]
            results = self.run(eqn.params["jaxpr"], args, place._replace(iteration=i))
            carry, rows[i] = results[:carried], results[carried:]
        stacked = enumerate(eqn.outvars[carried:])
        return carry + [_stack([rows[i][k] for i in range(length)], v.aval) for k, v in stacked]


def _row(x: Value, i: int) -> Value:
    return Value(x.array[i], x.blame.row(i), None if x.guarded is None else x.guarded[i], x.lineage)


def _stack(rows: Sequence[Value], aval: Any) -> Value:
    if not rows:
        return Value(jnp.zeros(aval.shape, aval.dtype), Blame())
    differs = any(row.guarded is not None for row in rows)
    return Value(
        jnp.stack([row.array for row in rows]),
        Blame.stack([row.blame for row in rows], aval.shape),
        jnp.stack([row.under_guard for row in rows]) if differs else None,
        rows[0].lineage,
    )


def _select(going: Any, new: Value, old: Value) -> Value:
    """Under `vmap`, the lanes of a `while_loop` that have stopped keep their carry."""
    going = going.reshape(going.shape + (1,) * (jnp.ndim(new.array) - going.ndim))
    sides = (new, going), (old, ~going)
    masks = ((trail, mask & taken) for x, taken in sides for trail, mask in x.blame.items())
    guarded = jnp.where(going, new.under_guard, old.under_guard)
    differs = new.guarded is not None or old.guarded is not None
    array = jnp.where(going, new.array, old.array)
    return Value(array, Blame(masks), guarded if differs else None, new.lineage)
