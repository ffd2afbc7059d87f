"""Runs a jaxpr one primitive at a time, with the blame for each NaN and inf."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.ref import AbstractRef

from jaxops._src.debugging import blame
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Blame, Event, Value, bad_entries
from jaxops._src.programs.control_flow import Subprogram, subprograms
from jaxops._src.programs.guard.primitives import PRODUCTS
from jaxops._src.programs.jaxprs import evaluate, opened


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
        #: For each origin, the first step in which a backward pass multiplied by its NaN or inf.
        self.meetings: dict[Event, Event] = {}

    def _finish(self, value: Value) -> None:
        """Notes a result that nothing reads."""
        self._in_values.update(trail.culprit for trail in value.blame if not trail.backward)

    def outputs(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        """Runs the outermost program."""
        outputs = self.run(program, inputs, Place())
        for output in outputs:
            self._finish(output)
        return outputs

    def spoils_a_value(self, event: Event) -> bool:
        """Whether the event reached a result of the forward pass, or may have."""
        if event.primitive == "constant":  # each step that reads one makes an event of its own
            return any(other.primitive == "constant" for other in self._in_values)
        return event in self._in_values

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
        subs = [] if name == "shard_map" else subprograms(eqn)
        if not subs:
            return self._primitive(eqn, inputs, place)
        if name not in ("scan", "while"):
            sub = subs[int(inputs[0].array) if name == "cond" else 0]
            return self.run(sub.jaxpr, [inputs[i] for i in sub.operands], place)
        if not eqn.effects:  # most loops are innocent, and much faster in one piece
            results = evaluate(eqn, *(x.array for x in inputs))
            if all(bad_entries(y) is None for y in results):
                return [Value(y, Blame()) for y in results]
            del results
        if name == "scan":
            return self._scan(eqn, subs[0], inputs, place)
        return self._while(subs[0], subs[1], inputs, place)

    def _primitive(self, eqn: Any, inputs: list[Value], place: Place) -> list[Value]:
        name = eqn.primitive.name
        if place.backward:
            inputs = list(map(blame.entering_backward, inputs))
        results = blame.apply(partial(evaluate, eqn), inputs, place, name)
        arrays = [x.array for x in inputs]
        for y in results if place.backward and name in (*PRODUCTS, "shard_map") else ():
            for trail, mask in y.blame.items():
                if trail.origin not in self.meetings:
                    self.meetings[trail.origin] = blame.event(place, name, y.array, mask, arrays)
        return results

    def _while(
        self, condition: Subprogram, body: Subprogram, inputs: list[Value], place: Place
    ) -> list[Value]:
        start = len(inputs) - len(body.carried)
        for i in itertools.count():
            inside = place._replace(iteration=i)
            (flag,) = self.run(condition.jaxpr, [inputs[k] for k in condition.operands], inside)
            going = np.asarray(flag.array)
            if not going.any():
                break
            new = self.run(body.jaxpr, [inputs[k] for k in body.operands], inside)
            old = inputs[start:]
            inputs = inputs[:start] + (
                new if going.all() else list(map(partial(_select, going), new, old))
            )
        return inputs[start:]

    def _scan(self, eqn: Any, body: Subprogram, inputs: list[Value], place: Place) -> list[Value]:
        length, carried = eqn.params["length"], len(body.carried)
        consts, carry, rows = inputs[: body.carried.start], [inputs[k] for k in body.carried], {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            args = [*consts, *carry, *(_row(inputs[k], i) for k in body.rows)]
            results = self.run(body.jaxpr, args, place._replace(iteration=i))
            carry, rows[i] = results[:carried], results[carried:]
        stacked = enumerate(eqn.outvars[carried:])
        return carry + [_stack([rows[i][k] for i in range(length)], v.aval) for k, v in stacked]


def _row(x: Value, i: int) -> Value:
    return Value(x.array[i], x.blame.row(i))


def _stack(rows: Sequence[Value], aval: Any) -> Value:
    if not rows:
        return Value(jnp.zeros(aval.shape, aval.dtype), Blame())
    blames = Blame.stack([row.blame for row in rows], aval.shape)
    return Value(jnp.stack([row.array for row in rows]), blames)


def _select(going: Any, new: Value, old: Value) -> Value:
    """Under `vmap`, the lanes of a `while_loop` that have stopped keep their carry."""
    going = going.reshape(going.shape + (1,) * (jnp.ndim(new.array) - going.ndim))
    sides = (new, going), (old, ~going)
    masks = ((trail, mask & taken) for x, taken in sides for trail, mask in x.blame.items())
    return Value(jnp.where(going, new.array, old.array), Blame(masks))
