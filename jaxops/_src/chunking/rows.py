"""Turns the steps that make an array into a program that makes a single row of it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._src.chunking.graph import Graph, Step, Value
from jaxops._src.chunking.nodes import Node, Part, bind, of_primitive
from jaxops._src.chunking.views import Mixed, View
from jaxops._src.core.dtypes import is_inexact
from jaxops._src.programs.control_flow import has_side_effects, is_plain_call, subprograms
from jaxops._src.programs.jaxprs import evaluate, traced

#: Whether a program makes a part itself. If it only tries to, the part may become an input.
Makes = Literal["must", "tries", None]


class RowProgram:
    """Makes parts of a graph's arrays, from those parts that it takes as its inputs.

    Args:
        makes: Says which parts it makes itself.
        in_a_rule: Whether the graph is that of a custom derivative. The rules that this calls in
            turn are traced only when a higher derivative needs them, since they may never end.
    """

    def __init__(
        self, makes: Callable[[Part], Makes] = lambda _: "must", in_a_rule: bool = False
    ) -> None:
        self._makes, self._in_a_rule = makes, in_a_rule
        self._nodes: dict[Part, Node | None] = {}
        self._impossible: set[Part] = set()

    def add(self, part: Part) -> None:
        """Finds out how to make a part. Raises `Mixed` if its rows are not independent."""
        if part in self._impossible:
            raise Mixed
        if part in self._nodes:
            return
        node, makes = None, self._makes(part) if part.value.step else None
        try:
            if part.value.size == 0:
                node = Node(lambda: jnp.zeros(part.shape, part.value.aval.dtype), ())
            elif makes:
                node = _node(part, self._in_a_rule)
                for operand in node.operands:
                    self.add(operand)
        except Mixed:
            if makes == "must":
                self._impossible.add(part)
                raise
            node = None
        self._nodes[part] = node

    def parts(self, wanted: Iterable[Part], given: Iterable[Part] = ()) -> list[Part]:
        """All that lead to some, with each after its operands."""
        needed, given = set(wanted), set(given)
        for part, node in reversed(self._nodes.items()):
            if node and part in needed and part not in given:
                needed.update(node.operands)
        return [part for part in self._nodes if part in needed and part not in given]

    def inputs(self, wanted: Iterable[Part], given: Iterable[Part] = ()) -> list[Part]:
        """Those of them that the program does not make."""
        return [part for part in self.parts(wanted, given) if self._nodes[part] is None]

    def operands(self, part: Part) -> Sequence[Part]:
        """Those that a part is made from."""
        node = self._nodes[part]
        return node.operands if node else ()

    def __call__(self, wanted: Sequence[Part], given: Mapping[Part, Array]) -> list[Array]:
        """Computes some parts from the inputs."""
        found = dict(given)
        for part in self.parts(wanted, given):
            node = self._nodes[part]
            assert node is not None
            found[part] = node.fun(*(found[x] for x in node.operands))
        return [found[part] for part in wanted]


def _node(part: Part, in_a_rule: bool) -> Node:
    (value, view), step = part, part.value.step
    assert step is not None
    if has_side_effects(step.eqn):
        raise Mixed
    result, whole = step.results.index(value), [Part(x, None) for x in step.operands]
    if view is None:
        return Node(lambda *xs: bind(step, part, xs)[result], whole)
    if step.name in ("custom_jvp_call", "custom_vjp_call"):
        return _custom_rule(step, result, view, in_a_rule)
    if step.name == "cond":
        branches = [
            _inside(x.jaxpr, step.operands[1:], {result: view}, in_a_rule)
            for x in subprograms(step.eqn)
        ]
        inputs = list(dict.fromkeys(x for branch in branches for x in branch.operands))
        funs = [functools.partial(_call, branch, inputs) for branch in branches]
        return Node(lambda index, *xs: lax.switch(index, funs, xs)[0], [whole[0], *inputs])
    if _is_transparent(step.eqn):
        call = _inside(subprograms(step.eqn)[0].jaxpr, step.operands, {result: view}, in_a_rule)
        return Node(lambda *xs: call.fun(*xs)[0], call.operands)
    return of_primitive(step, result, part, view)


def _is_transparent(eqn: Any) -> bool:
    return is_plain_call(eqn) or eqn.primitive.name in ("custom_vmap_call", "remat2")


class _Call(NamedTuple):
    """Makes a list of parts from others."""

    fun: Callable[..., list[Array]]
    operands: Sequence[Part]


def _inside(
    closed: Any, operands: Sequence[Value], wanted: Mapping[int, View], in_a_rule: bool
) -> _Call:
    """Rows of some results of a jaxpr, from parts of the arrays that it is called with."""
    graph, program = Graph(closed, _is_transparent), RowProgram(in_a_rule=in_a_rule)
    results = [Part(graph.outputs[i], view) for i, view in wanted.items()]
    for part in results:
        program.add(part)
    inputs, outer = program.inputs(results), dict(zip(graph.inputs, operands, strict=True))
    shared = {x: x.value.known for x in inputs if x.view is None and x.value not in outer}
    inputs = [x for x in inputs if x not in shared]
    return _Call(
        lambda *xs: program(results, shared | dict(zip(inputs, xs, strict=True))),
        [Part(outer.get(x.value, x.value), x.view) for x in inputs],
    )


def _call(call: _Call, parts: Sequence[Part], arrays: Sequence[Array]) -> list[Array]:
    given = dict(zip(parts, arrays, strict=True))
    if not given.keys() >= set(call.operands):
        raise NotImplementedError("chunk: a custom rule has no higher derivative in chunks")
    return call.fun(*(given[x] for x in call.operands))


def _custom_rule(step: Step, result: int, view: View, in_a_rule: bool) -> Node:
    """The same custom derivative, for a single row. The rule must treat the rows singly too."""
    eqn, types = step.eqn, [x.aval for x in step.operands]
    # An array that is passed twice may get two different cotangents.
    slots = [Value(x.aval) for x in step.operands]
    outer = dict(zip(slots, step.operands, strict=True))
    value = _inside(subprograms(eqn)[0].jaxpr, slots, {result: view}, True)
    moving = [i for i, x in enumerate(step.operands) if is_inexact(x.aval) and not x.is_constant]
    is_forward, output = step.name == "custom_jvp_call", step.results[result]
    tangents = [Value(types[i]) for i in moving] if is_forward else [Value(output.aval)]

    def of_moving(operands: Sequence[Array], *moved: Array) -> Array:
        given = dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))
        return evaluate(eqn, *given.values())[result]

    def derivative(*args: Array) -> Any:
        operands, given = args[: len(slots)], args[len(slots) :]
        fun, primals = functools.partial(of_moving, operands), tuple(operands[i] for i in moving)
        return jax.jvp(fun, primals, given)[1] if is_forward else jax.vjp(fun, *primals)[1](*given)

    def view_of(slot: Value) -> View:
        """That of an operand's cotangent. One that this result ignores follows another's."""
        own = [x.view for x in value.operands if x.value is slot]
        own = own or [x.view for x in value.operands if x.value.shape == slot.shape][:1]
        if len(own) != 1 or own[0] is None or own[0].cuts != view.cuts:
            raise Mixed
        return own[0]

    @functools.cache
    def rule() -> _Call:
        wanted = {0: view} if is_forward else {k: view_of(slots[i]) for k, i in enumerate(moving)}
        try:
            with eqn.ctx.manager:
                program = traced(derivative, [*types, *(x.aval for x in tangents)])
        except Exception as error:  # JAX says so itself, if a derivative ever needs this rule
            raise Mixed from error
        found = _inside(program, [*slots, *tangents], wanted, True)
        if not is_forward and any(x.value in tangents and x.view != view for x in found.operands):
            raise Mixed
        return found

    parts = list(value.operands)
    has_derivative = bool(moving) and is_inexact(output.aval)
    if has_derivative and not in_a_rule:
        primal = dict(zip(tangents, (slots[i] for i in moving), strict=True)) if is_forward else {}
        parts += (x._replace(value=primal.get(x.value, x.value)) for x in rule().operands)
        parts += () if is_forward else (Part(slots[i], view_of(slots[i])) for i in moving)
        parts = [x for x in dict.fromkeys(parts) if x.value not in tangents]

    def plain(*xs: Array) -> Array:
        return _call(value, parts, xs)[0]

    def jvp(xs: Sequence[Array], dxs: Sequence[Array]) -> tuple[Array, Array]:
        tangent = dict(zip((slots[i] for i in moving), tangents, strict=True))
        more = [x._replace(value=tangent.get(x.value, Value(None))) for x in parts]
        return fun(*xs), _call(rule(), [*parts, *more], [*xs, *dxs])[0]

    def backward(xs: Sequence[Array], g: Array) -> tuple[Array | None, ...]:
        found = _call(rule(), [*parts, Part(tangents[0], view)], [*xs, g])
        own = dict(zip((Part(slots[i], view_of(slots[i])) for i in moving), found, strict=True))
        return tuple(map(own.get, parts))

    fun: Any = plain
    if has_derivative and is_forward:
        fun = jax.custom_jvp(plain)
        fun.defjvp(jvp)
    elif has_derivative:
        fun = jax.custom_vjp(plain)
        fun.defvjp(lambda *xs: (fun(*xs), xs), backward)
    return Node(fun, [x._replace(value=outer.get(x.value, x.value)) for x in parts])
