"""Runs a jaxpr on concrete values, one primitive at a time, and knows where each stands."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxops._src.debugging.places import Place
from jaxops._src.jaxprs.control_flow import Subprogram, subprograms
from jaxops._src.jaxprs.rewriting import AnyJaxpr, Atom, array_type, opened


class HoldsArray(Protocol):
    """An array, with whatever a finder follows beside it."""

    @property
    def array(self) -> Any:
        """What the jaxpr itself computes."""


V = TypeVar("V", bound=HoldsArray)
#: What JAX raises when a callback does.
CALLBACK_ERRORS = RuntimeError, ValueError


@contextlib.contextmanager
def until_a_check_refuses() -> Iterator[None]:
    """Ends a look at far points if a check in the user's function, a callback, raises there."""
    try:
        yield
    except CALLBACK_ERRORS as error:
        if "callback" not in str(error).lower():
            raise


class EagerInterpreter(abc.ABC, Generic[V]):
    """Runs calls, branches and loops in Python. A subclass says what happens to the arrays."""

    def __init__(self) -> None:
        self._subprograms: dict[int, tuple[JaxprEqn, list[Subprogram]]] = {}

    def subprograms(self, eqn: JaxprEqn) -> list[Subprogram]:
        """The inner jaxprs of an equation, cached: a hijax primitive would trace new ones."""
        if id(eqn) not in self._subprograms:
            self._subprograms[id(eqn)] = eqn, subprograms(eqn)
        return self._subprograms[id(eqn)][1]

    @abc.abstractmethod
    def constant(self, x: Any, place: Place) -> V:
        """Wraps a constant of the jaxpr."""

    @abc.abstractmethod
    def primitive(self, eqn: JaxprEqn, inputs: list[V], place: Place) -> list[V]:
        """The results of an equation that is not entered."""

    @abc.abstractmethod
    def rows(self, x: V, place: Place) -> Callable[[int], V]:
        """Gives each row of an array that a `scan` loops over."""

    @abc.abstractmethod
    def stack(self, rows: Sequence[V], aval: ShapedArray, place: Place) -> V:
        """A result of a `scan`, from its rows."""

    @abc.abstractmethod
    def select(self, going: V, new: V, old: V, place: Place) -> V:
        """The next carry of a `while_loop`. Batch elements that have stopped keep the old one."""

    def goes_on(self, going: V) -> bool:
        """Whether a `while_loop` runs another iteration."""
        return bool(np.any(going.array))

    def unread(self, value: V, place: Place) -> None:
        """Is called with each result that nothing reads."""

    def run(self, closed: AnyJaxpr, args: Sequence[V], outer: Place) -> list[V]:
        """The results of a jaxpr. Each value is dropped after its last use."""
        jaxpr, consts = opened(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        constants = dict(zip(jaxpr.constvars, consts, strict=True))
        reads = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
        last = {v: i for i, used in enumerate(reads) for v in used if not isinstance(v, Literal)}

        def read(v: Atom, place: Place) -> V:
            if isinstance(v, Literal):
                return self.constant(v.val, place)
            return self.constant(constants[v], place) if v in constants else env[v]

        for i, eqn in enumerate(jaxpr.eqns):
            place = outer.enter(eqn, jaxpr)
            results = self.equation(eqn, [read(v, place) for v in eqn.invars], place)
            for v, value in zip(eqn.outvars, results, strict=True):
                if v in last:
                    env[v] = value
                else:
                    self.unread(value, place)
            for operand in eqn.invars:
                if not isinstance(operand, Literal) and last[operand] == i:
                    env.pop(operand, None)
        return [read(v, outer) for v in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, inputs: list[V], place: Place) -> list[V]:
        """The results of an equation. It enters every inner jaxpr except a `shard_map`'s."""
        name = eqn.primitive.name
        subs = [] if name == "shard_map" else self.subprograms(eqn)
        if not subs:
            return self.primitive(eqn, inputs, place)
        if name == "scan":
            return self._scan(eqn, subs[0], inputs, place)
        if name == "while":
            return self._while(subs[0], subs[1], inputs, place)
        sub = subs[int(inputs[0].array) if name == "cond" else 0]
        return self.run(sub.jaxpr, [inputs[i] for i in sub.operands], place)

    def _while(
        self, condition: Subprogram, body: Subprogram, inputs: list[V], place: Place
    ) -> list[V]:
        start = len(inputs) - len(body.carried)
        for i in itertools.count():
            inside = place._replace(iteration=i)
            (going,) = self.run(condition.jaxpr, [inputs[k] for k in condition.operands], inside)
            if not self.goes_on(going):
                break
            new = self.run(body.jaxpr, [inputs[k] for k in body.operands], inside)
            pairs = zip(new, inputs[start:], strict=True)
            inputs = inputs[:start] + [self.select(going, *pair, place) for pair in pairs]
        return inputs[start:]

    def _scan(self, eqn: JaxprEqn, body: Subprogram, inputs: list[V], place: Place) -> list[V]:
        length, carried = eqn.params["length"], len(body.carried)
        consts, carry, rows = inputs[: body.carried.start], [inputs[k] for k in body.carried], {}
        scanned = [self.rows(inputs[k], place) for k in body.rows]
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            args = [*consts, *carry, *(row(i) for row in scanned)]
            results = self.run(body.jaxpr, args, place._replace(iteration=i))
            carry, rows[i] = results[:carried], results[carried:]
        return carry + [
            self.stack([rows[i][k] for i in range(length)], array_type(v), place)
            for k, v in enumerate(eqn.outvars[carried:])
        ]
