"""Runs a jaxpr with the blame for each NaN and inf."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxops._src.core.dtypes import is_inexact
from jaxops._src.debugging import blame
from jaxops._src.debugging.interpreter import CALLBACK_ERRORS, EagerInterpreter
from jaxops._src.debugging.lineage import lineage
from jaxops._src.debugging.margins import COMPARISONS, narrow
from jaxops._src.debugging.places import Place
from jaxops._src.debugging.trails import Blame, Blamed, Event, Trail, bad_entries
from jaxops._src.jaxprs.control_flow import equations, subprograms
from jaxops._src.jaxprs.primitives import PRODUCTS
from jaxops._src.jaxprs.rewriting import AnyJaxpr, ClosedJaxpr, evaluate


class Tripped(Exception):
    """A check in the function, such as `equinox.error_if`, has met these trails and raised."""

    def __init__(self, trails: frozenset[Trail]) -> None:
        self.trails = trails


def given(x: Any, place: Place, kind: str = "constant", name: str = "") -> Blamed:
    """Wraps a constant or an input, which is to blame for its own bad entries."""
    found = blame.fresh(place._replace(backward=False), kind, x, bad_entries(x))
    for trail in found:
        trail.origin.name = name
    return Blamed(x, Blame(found.items()))


def _seen(inputs: Sequence[Blamed]) -> frozenset[Trail]:
    return frozenset(trail for x in inputs for trail in (*x.blame, *x.has_seen))


def _compares_floats(jaxpr: AnyJaxpr) -> bool:
    found = (eqn for eqn in equations(jaxpr) if eqn.primitive.name in COMPARISONS)
    return any(is_inexact(eqn.invars[0].aval) for eqn in found)


class NanInterpreter(EagerInterpreter[Blamed]):
    """One run of a jaxpr, in which each array carries the blame for its bad entries."""

    def __init__(self) -> None:
        super().__init__()
        #: What spoiled a result of the forward pass, such as a loss that `jax.grad` then drops.
        self._in_values: set[Event] = set()
        #: Whether a value may have lain close to a threshold.
        self.met_a_threshold = False
        #: For each origin, the first event in which a backward pass multiplied by its NaN or inf.
        self.meetings: dict[Event, Event] = {}

    def unread(self, value: Blamed, place: Place) -> None:
        """Outside a backward pass, an array that nothing reads counts as a result."""
        if not place.transposed:
            self._in_values |= {trail.culprit for trail in value.blame if not trail.backward}

    def outputs(self, jaxpr: ClosedJaxpr, inputs: Sequence[Blamed]) -> list[Blamed]:
        """Runs the outermost jaxpr."""
        try:
            outputs = self.run(jaxpr, inputs, Place())
        except Tripped as tripped:
            self._in_values.update(t.culprit for t in tripped.trails if not t.backward)
            raise
        for output in outputs:
            self.unread(output, Place())
        return outputs

    def is_backward(self, event: Event) -> bool:
        """Whether the event spoiled gradients alone."""
        if event.place.transposed and not event.place.backward:  # `jax.checkpoint` repeated it
            made = event.primitive, event.place.eqn.source_info.traceback
            firsts = (e for e in self._in_values if e.place.eqn)
            return not any(made == (e.primitive, e.place.eqn.source_info.traceback) for e in firsts)
        return event not in self._in_values and event.primitive != "input"

    def constant(self, x: Any, place: Place) -> Blamed:
        """A constant is to blame for its own bad entries."""
        return given(x, place)

    def equation(self, eqn: JaxprEqn, inputs: list[Blamed], place: Place) -> list[Blamed]:
        """Runs a loop in one piece, which is much faster, and enters it if a result is bad."""
        if eqn.primitive.name in ("scan", "while") and not eqn.effects:
            with contextlib.suppress(*CALLBACK_ERRORS):  # the slow run raises it again
                results = evaluate(eqn, *(x.array for x in inputs))
                if all(bad_entries(y) is None for y in jax.block_until_ready(results)):
                    self.met_a_threshold |= _compares_floats(self.subprograms(eqn)[-1].jaxpr)
                    return [Blamed(y, Blame()) for y in results]
                del results
        try:
            return super().equation(eqn, inputs, place)
        except CALLBACK_ERRORS as error:
            name = eqn.primitive.name
            # A check is a callback in a branch, or lies hidden in a library's own primitive.
            is_hidden = not subprograms(eqn) and "callback" not in name
            if trails := _seen(inputs[:1] if name == "cond" else inputs * is_hidden):
                raise Tripped(trails) from error
            raise

    def primitive(self, eqn: JaxprEqn, inputs: list[Blamed], place: Place) -> list[Blamed]:
        """Each bad entry is new, or comes from an operand."""
        name = eqn.primitive.name
        if place.backward:
            inputs = list(map(blame.entering_backward, inputs))
        if name in COMPARISONS and is_inexact(eqn.invars[0].aval) and not self.met_a_threshold:
            arrays = [np.asarray(x.array) for x in inputs]
            uniform = [bool(x.size and (x == x.flat[0]).all()) for x in arrays]
            bound = max((i for i, x in enumerate(uniform) if x), default=None)
            with np.errstate(all="ignore"):
                found = narrow(name, arrays, [i == bound for i in range(len(arrays))])
            self.met_a_threshold = bound is not None and bool(found.any())
        results = blame.apply(partial(evaluate, eqn), inputs, place, name)
        if "callback" in name:  # otherwise its error would surface at a later equation
            jax.block_until_ready([y.array for y in results])
        for y in results if place.backward and name in (*PRODUCTS, "shard_map") else ():
            for trail, mask in y.blame.items():
                if trail.origin not in self.meetings:
                    self.meetings[trail.origin] = blame.event(place, name, y.array, mask, inputs)
        return [
            y._replace(lineage=lineage(place, inputs, y.array))
            if is_inexact(v.aval)
            else y._replace(has_seen=_seen(inputs))
            for y, v in zip(results, eqn.outvars, strict=True)
        ]

    def rows(self, x: Blamed, place: Place) -> Callable[[int], Blamed]:
        """Each row has its own blame."""
        return lambda i: x._replace(array=x.array[i], blame=x.blame.row(i))

    def stack(self, rows: Sequence[Blamed], aval: ShapedArray, place: Place) -> Blamed:
        """The result has the blame of each row."""
        if not rows:
            return Blamed(jnp.zeros(aval.shape, aval.dtype), Blame())
        blames = Blame.stack([row.blame for row in rows], aval.shape)
        return rows[0]._replace(array=jnp.stack([row.array for row in rows]), blame=blames)

    def select(self, going: Blamed, new: Blamed, old: Blamed, place: Place) -> Blamed:
        """Each batch element keeps its own blame."""
        flags = np.asarray(going.array)
        if flags.all():
            return new
        flags = flags.reshape(flags.shape + (1,) * (jnp.ndim(new.array) - flags.ndim))
        sides = (new, flags), (old, ~flags)
        masks = ((trail, mask & taken) for x, taken in sides for trail, mask in x.blame.items())
        return new._replace(array=jnp.where(flags, new.array, old.array), blame=Blame(masks))
