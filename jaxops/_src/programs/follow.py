"""Follows the rows of a program's inputs through its equations, to see if they stay apart."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops._src.programs.axes import Axes, Labels, axes, shape_of
from jaxops._src.programs.control_flow import Subprogram, has_own_rule, subprograms
from jaxops._src.programs.dependence import (
    Cause,
    Dependence,
    Digit,
    Fault,
    Path,
    Shape,
    combined,
    varying,
)
from jaxops._src.programs.jaxprs import opened
from jaxops._src.programs.propagation import device_axis, propagate

#: True while a function is traced only to be followed. An op that looks at all rows to find its
#: fastest way then takes a plain one, which shows that it treats them singly.
is_followed = jax.make_user_context(False)

_Dependences = Sequence[Dependence]
_SUMS = ("dot_general", "reduce_sum")


class CustomRule(NamedTuple):
    """An equation that meets the rows and has derivatives of its own, which were not followed."""

    path: Path
    operands: _Dependences
    results: _Dependences


def _has_rows(x: Dependence) -> bool:
    """Whether the array holds several rows, and not just that of a loop's turn or of a device."""
    return any(isinstance(digit.axis, int) for digit in x.row)


def _differ(a: Any, b: Any) -> bool:
    """Whether two constants begin with different numbers. Arrays on a device are not read."""
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return False
    a, b = (np.asarray(x).flat[:1] for x in (a, b))
    return a.size == b.size == 1 and a.tobytes() != b.tobytes()


def _of_constant(value: Any, shape: Shape, count: int) -> Dependence:
    """A NumPy array is read if it might be `np.arange(count)`, `np.ones(count)` or the like."""
    if isinstance(value, jax.Array) or (shape and count not in shape):
        return Dependence(varies=varying(shape, Cause.POSITION))
    x = np.asarray(value)
    if x.dtype.kind in "biu":
        if not x.any():
            return Dependence(is_zero=True)
        for axis, places in enumerate(np.indices(shape, sparse=True)):
            if shape[axis] == count and (x == places).all():
                return Dependence(
                    varies=varying(shape, Cause.POSITION, [axis]), counts=Digit(axis, 1, count)
                )
    differing = [i for i, n in enumerate(shape) if n != count or (x != x.take([0], i)).any()]
    return Dependence(varies=varying(shape, Cause.POSITION, differing))


def _guessed(eqn: Any, operands: _Dependences) -> Axes:
    """For an unknown primitive: the first axis of each array that is as long as one with rows."""
    pairs = zip(eqn.invars, operands, strict=True)
    held = [{d.axis for d in x.row if isinstance(d.axis, int)} for x in operands]
    lengths = [shape_of(v)[d.axis] for v, x in pairs for d in x.row if isinstance(d.axis, int)]

    def labels(shape: Shape, places: Sequence[int] | set[int]) -> Labels:
        return tuple(n if i in places else None for i, n in enumerate(shape))

    results = [
        labels(s, [s.index(n) for n in lengths if n in s]) for s in map(shape_of, eqn.outvars)
    ]
    return Axes([labels(shape_of(v), x) for v, x in zip(eqn.invars, held, strict=True)], results)


@dataclasses.dataclass
class Follower:
    """Follows rows through jaxprs, and collects what it cannot see into."""

    count: int
    """The number of rows, at least 2."""
    allowed: Cause | None = None
    """A cause that is not taken for a fault."""
    unknown: list[Path] = dataclasses.field(default_factory=list)
    """The unknown primitives that were given several rows, and are taken to keep them apart."""
    rules: dict[tuple[int, ...], CustomRule] = dataclasses.field(default_factory=dict)
    """The outermost custom rules that were given several rows."""

    def follow(
        self, program: Any, inputs: _Dependences, twin: Any = None, path: Path = ()
    ) -> list[Dependence]:
        """How the results of a jaxpr depend on the rows.

        The `twin` is the same function, traced for another number of rows. A constant that differs
        between the two depends on that number.
        """
        (jaxpr, consts), (other, other_consts) = opened(program), opened(twin or program)
        steps = [[eqn.primitive for eqn in each.eqns] for each in (jaxpr, other)]
        if steps[0] != steps[1] or len(consts) != len(other_consts):
            other, other_consts = jaxpr, consts
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = dict(zip(jaxpr.constvars, zip(consts, other_consts, strict=True), strict=True))

        def read(v: Any, other: Any, path: Path) -> Dependence:
            if 0 in shape_of(v):
                return Dependence()
            if not isinstance(v, Literal) and v in env:
                return env[v]
            is_literal = isinstance(v, Literal)
            value, twin = (v.val, getattr(other, "val", v.val)) if is_literal else constants[v]
            if _differ(value, twin):
                return Dependence(fault=Fault(Cause.COUNT, path))
            return _of_constant(value, shape_of(v), self.count)

        for eqn, same in zip(jaxpr.eqns, other.eqns, strict=True):
            same, inner = same if len(same.invars) == len(eqn.invars) else eqn, (*path, eqn)
            operands = [read(*pair, inner) for pair in zip(eqn.invars, same.invars, strict=True)]
            env.update(zip(eqn.outvars, self._equation(operands, same, inner), strict=True))
        ends = other.outvars if len(other.outvars) == len(jaxpr.outvars) else jaxpr.outvars
        return [read(*pair, path) for pair in zip(jaxpr.outvars, ends, strict=True)]

    def _equation(self, operands: _Dependences, twin: Any, path: Path) -> _Dependences:
        eqn = path[-1]
        name, inner = eqn.primitive.name, subprograms(eqn)
        if not inner:
            return self._primitive(operands, twin, path)
        twins = inner if twin is eqn else subprograms(twin)
        twins = twins if len(twins) == len(inner) else inner

        def run(i: int, given: _Dependences) -> list[Dependence]:
            return self.follow(inner[i].jaxpr, given, twins[i].jaxpr, path)

        taken = [[operands[i] for i in each.operands] for each in inner]
        if name == "scan":
            return self._scan(inner[0], lambda given: run(0, given), taken[0], path)
        if name == "while":
            return self._while(inner[1], run, taken, path)
        if name == "shard_map":
            return _shard_map(inner[0], lambda given: run(0, given), taken[0], path)
        if name == "cond":
            branches = zip(*(run(i, given) for i, given in enumerate(taken)), strict=True)
            return [self._one_of(each, operands[0], path) for each in branches]
        results = run(0, taken[0])
        is_outermost = not any(map(has_own_rule, path[:-1]))
        if has_own_rule(eqn) and is_outermost and any(map(_has_rows, operands)):
            self.rules[tuple(map(id, path))] = CustomRule(path, operands, results)
        return results

    def _one_of(self, choices: _Dependences, chooser: Dependence, path: Path) -> Dependence:
        if len(choices) == choices.count(choices[0]) and not (
            chooser.row or chooser.varies or chooser.fault
        ):
            return choices[0]
        return combined([*choices, chooser], path, self.allowed)

    def _while(
        self, body: Subprogram, run: Callable[..., _Dependences], taken: Any, path: Path
    ) -> _Dependences:
        """Under a `vmap`, the condition has the leading axes of all that is carried."""
        count = len(body.carried)
        of_condition, of_body = (given[: len(given) - count] for given in taken)
        carry, before = taken[1][len(of_body) :], None
        while carry != before:
            (goes_on,), before = run(0, [*of_condition, *carry]), carry
            pairs = zip(carry, run(1, [*of_body, *carry]), strict=True)
            carry = [self._one_of(pair, goes_on, path) for pair in pairs]
        return carry

    def _scan(
        self, body: Subprogram, run: Callable[..., _Dependences], given: _Dependences, path: Path
    ) -> _Dependences:
        """In the body, the leading axis of what is scanned has the name of the loop."""
        eqn, (start, stop) = path[-1], (body.carried.start, body.carried.stop)
        jaxpr, turn = opened(body.jaxpr)[0], Digit(("turn", len(path)), 1, eqn.params["length"])
        rank = max(len(shape_of(v)) for v in (*eqn.invars, *eqn.outvars))
        inward: dict[Hashable, Hashable] = {i: i - 1 if i else turn.axis for i in range(rank)}
        rows = [x.renamed(inward) for x in given[stop:]]
        changing = Dependence(varies={turn: Cause.POSITION})

        def carried(i: int, old: Dependence, new: Dependence) -> Dependence:
            if any(digit.axis == turn.axis for digit in new.row):
                return Dependence(fault=old.fault or Fault(Cause.MIXED, path))
            stays = jaxpr.outvars[i] is jaxpr.invars[start + i]
            return old if stays else combined([old, new, changing], path, self.allowed)

        carry, before = list(given[start:stop]), None
        while carry != before:
            results, before = run([*given[:start], *carry, *rows]), carry
            carry = [carried(i, old, results[i]) for i, old in enumerate(carry)]
        last = (x.moved(lambda d: [] if d.axis == turn.axis else [d], path) for x in carry)
        outward = {new: old for old, new in inward.items()}
        return [*last, *(x.renamed(outward) for x in results[len(carry) :])]

    def _primitive(self, operands: _Dependences, twin: Any, path: Path) -> _Dependences:
        eqn, signature = path[-1], axes(path[-1])
        if signature is None:
            self.unknown += [path] * any(map(_has_rows, operands))
            signature = _guessed(eqn, operands)
        if eqn.primitive.name in _SUMS and not any(x.row or x.fault for x in operands):
            shapes = shape_of(eqn.invars[0]), shape_of(twin.invars[0])
            each = zip(signature.operands[0], *shapes, strict=False)
            if any(label is None and a != b for label, a, b in each):  # as in `ones(n).sum()`
                return [Dependence(fault=Fault(Cause.COUNT, path))]
        return propagate(signature, operands, path, self.allowed)


def _shard_map(
    body: Subprogram, run: Callable[..., _Dependences], given: _Dependences, path: Path
) -> _Dependences:
    """In the body, the leading digits of an axis that is split have the names of the mesh."""
    eqn, jaxpr = path[-1], opened(body.jaxpr)[0]

    def factored(share: Any, spec: Any) -> dict[Hashable, Any]:
        lengths: dict[Hashable, Any] = {}
        for axis, length in enumerate(shape_of(share)):
            entry = (axis < len(spec) and spec.partitions[axis]) or ()
            for name in entry if isinstance(entry, tuple) else (entry,):
                lengths[device_axis(name)] = eqn.params["mesh"].shape[name]
            lengths[axis] = length
        return lengths

    def inward(x: Dependence, whole: Any, share: Any, spec: Any) -> Dependence:
        lengths = factored(share, spec)
        x = x.reshaped(shape_of(whole), list(lengths.values()), path)
        return x.renamed(dict(enumerate(lengths)))._replace(counts=None)

    def outward(x: Dependence, whole: Any, share: Any, spec: Any) -> Dependence:
        lengths = factored(share, spec)
        x = x._replace(counts=None).renamed({name: i for i, name in enumerate(lengths)})
        return x.reshaped(list(lengths.values()), shape_of(whole), path)

    results = run(list(map(inward, given, eqn.invars, jaxpr.invars, eqn.params["in_specs"])))
    return list(map(outward, results, eqn.outvars, jaxpr.outvars, eqn.params["out_specs"]))
