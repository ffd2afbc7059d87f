"""Reads the text of a compiled program, to find the user's line behind each array.

XLA names a buffer after the last instruction that writes it, which may only copy it, or stack it in
a loop. So the search goes back to the instruction that computes its entries.
"""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from jaxops._src.jaxprs.lines import users_frame

#: These hand on their first operand, at most in another layout.
_PASSING = {
    *("all-gather-done", "all-reduce-done", "bitcast", "copy", "copy-done", "opt-barrier"),
    *("reshape", "transpose"),
}
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = .*? ([a-z][\w-]*)\((.*?)\)(, .*)?$")
#: The instructions by which a `scan` reads and stacks its rows.
_OF_A_SCAN = re.compile(
    r"while/body/(jit\(dynamic_\w*index_in_dim\)/\w+|dynamic_slice|broadcast_in_dim)"
)
_REFERENCE = re.compile(r"%([\w.-]+)((?:#\d+)*)")


class Array(NamedTuple):
    """The result of an instruction, or a part of it if that is a tuple."""

    name: str
    part: tuple[int, ...] = ()


class Origin(NamedTuple):
    """Where an array is made."""

    line: tuple[str, int] | None = None
    scopes: str = ""
    """The names of the transforms and loops around it."""

    @property
    def backward(self) -> bool:
        """Whether that is in the backward pass, which includes what a checkpoint computes again."""
        return "transpose(" in self.scopes


class _Frame(NamedTuple):
    file_name: str
    line_num: int


class _Instruction(NamedTuple):
    opcode: str
    operands: list[Array]
    arguments: str
    attributes: str
    computation: str

    def called(self) -> list[str]:
        """The computations that give its result."""
        key = {"while": "body", "call": "to_apply"}.get(self.opcode, r"(?:calls|\w+_computations?)")
        found = re.findall(rf"\b{key}=(\{{.*?\}}|\S+)", self.attributes.partition("metadata=")[0])
        return [x.name for x in _arrays(" ".join(found))]


def _arrays(text: str) -> list[Array]:
    found = _REFERENCE.findall(text)
    return [Array(name, tuple(map(int, index.split("#")[1:]))) for name, index in found]


def _table(text: str, title: str) -> dict[int, str]:
    body = re.search(rf"^{title}\n(.*?)\n\n", text, re.DOTALL | re.MULTILINE)
    return {int(n): rest for n, rest in re.findall(r"(?m)^(\d+) (.*)", body[1] if body else "")}


def unquoted(text: str) -> str:
    """A string as XLA prints it, with its bytes escaped as in C."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode("utf-8", "replace")


class Program:
    """The instructions of a compiled program."""

    def __init__(self, text: str) -> None:
        self._files, self._places, self._frames = (
            _table(text, title) for title in ("FileNames", "FileLocations", "StackFrames")
        )
        self._all: dict[str, _Instruction] = {}
        self._roots: dict[str, str] = {}
        self._callers: dict[str, str] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        computation = ""
        for line in text.splitlines():
            if header := re.match(r"(?:ENTRY )?%(\S+) .*\{$", line):
                computation = header[1]
            elif found := _INSTRUCTION.match(line):
                self._add(computation, *found.groups(""))
        self.origin = functools.cache(self._origin)
        self._line = functools.cache(self._users_line)

    def _add(
        self, computation: str, root: str, name: str, opcode: str, arguments: str, attributes: str
    ) -> None:
        own = self._all[name] = _Instruction(
            opcode, _arrays(arguments), arguments, attributes, computation
        )
        if root:
            self._roots[computation] = name
        conditions = re.findall(r"condition=%([\w.-]+)", own.attributes)
        self._callers.update(dict.fromkeys([*own.called(), *conditions], name))
        for x in own.operands:
            self._readers[x.name].append(name)

    def scopes(self, name: str) -> str:
        """What JAX calls an instruction: its scopes, or the path of an argument."""
        own = self._all.get(name)  # a dump may print a part of a tuple without an instruction
        found = own and re.search(r'op_name="((?:[^"\\]|\\.)*)"', own.attributes)
        return unquoted(found[1]) if found else ""

    def _users_line(self, frame: int) -> tuple[str, int] | None:
        frames = []
        while frame:
            place, parent = map(int, re.findall(r"=(\d+)", self._frames[frame]))
            file, _, line, *_ = map(int, re.findall(r"=(\d+)", self._places[place]))
            frames.append(_Frame(unquoted(self._files[file][1:-1]), line))
            frame = min(parent - 1, frame - 1)  # the text gives the parent's number plus 1
        i = users_frame(frames)
        return None if i is None else (frames[i].file_name, frames[i].line_num)

    def _own(self, name: str) -> Origin:
        frame = re.search(r"stack_frame_id=(\d+)", self._all[name].attributes)
        return Origin(self._line(int(frame[1])) if frame else None, self.scopes(name))

    def _operand(self, own: _Instruction, place: int, index: tuple[int, ...]) -> Array:
        return Array(own.operands[place].name, own.operands[place].part + index)

    def _is_carried_unchanged(self, loop: _Instruction, index: tuple[int, ...]) -> bool:
        array: Array | None = Array(self._roots[loop.called()[0]], index)
        while array and self._all[array.name].opcode in ("copy", "get-tuple-element", "tuple"):
            array = self._source(array)
        return bool(array and self._all[array.name].opcode == "parameter" and array.part == index)

    def _source(self, array: Array) -> Array | None:
        """The array whose entries this one only hands on."""
        own, index = self._all[array.name], array.part
        if own.opcode == "tuple" and index:
            return self._operand(own, index[0], index[1:])
        if own.opcode == "get-tuple-element":
            place = int(re.findall(r"index=(\d+)", own.attributes)[0])
            return self._operand(own, 0, (place, *index))
        if own.opcode == "dynamic-update-slice":
            return own.operands[1]
        is_a_row = own.opcode in ("broadcast", "dynamic-slice") and _OF_A_SCAN.search(
            own.attributes
        )
        if own.opcode in _PASSING or is_a_row:
            return self._operand(own, 0, index)
        if own.opcode == "async-done":
            return self._operand(own, 0, (1, *index))
        if own.opcode == "parameter" and (name := self._callers.get(own.computation)):
            caller = self._all[name]
            if caller.opcode == "while":
                return Array(name, index)
            is_branch = caller.opcode == "conditional"
            place = 1 + caller.called().index(own.computation) if is_branch else int(own.arguments)
            return self._operand(caller, place, index)
        if own.opcode == "while" and self._is_carried_unchanged(own, index):
            return self._operand(own, 0, index)
        if own.opcode in ("async-start", "call", "conditional", "fusion", "while") and own.called():
            return Array(self._roots[own.called()[-1]], index[own.opcode == "async-start" :])
        return None

    def _chain(self, array: Array) -> list[Array]:
        """An array, and those that hand its entries on to it."""
        chain = [array]
        while (source := self._source(chain[-1])) and source not in chain:
            chain.append(source)
        return chain

    def _filled_by_a_loop(self, array: Array) -> Array | None:
        """The result of the loop that this array is the first carry of, if the loop changes it."""
        for name in self._readers[array.name]:
            reader = self._all[name]
            if reader.opcode == "get-tuple-element" and self._source(Array(name)) == array:
                return self._filled_by_a_loop(Array(name))
            # XLA:CPU puts a small loop into a call.
            loops = [x for x in self._readers[name] if self._all[x].opcode in ("call", "while")]
            if reader.opcode == "tuple" and loops and array in reader.operands:
                result = Array(loops[0], (reader.operands.index(array),))
                if array not in self._chain(result):
                    return result
        return None

    def _nearby(self, name: str) -> Iterator[str]:
        """The instructions inside and before one, from the nearest, and then its readers."""
        queue, seen = deque([name]), {name}
        while queue and len(seen) < 200:
            own = self._all[queue.popleft()]
            inner = [self._roots[x] for x in own.called()]
            for other in (*inner, *(x.name for x in own.operands)):
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
                    yield other
        yield from self._readers[name]

    def _origin(self, array: Array) -> Origin:
        """XLA drops the frames of some instructions. Those take the line of a neighbour."""
        chain = self._chain(self._filled_by_a_loop(array) or array)
        names = [x.name for x in reversed(chain) if self._all[x.name].opcode != "parameter"]
        maker = chain[-1].name
        near = () if self._all[maker].opcode == "parameter" else self._nearby(maker)
        for group in (names[:1], near, names, self._nearby(array.name)):
            if found := next((x for x in map(self._own, group) if x.line), None):
                return found
        return Origin()
