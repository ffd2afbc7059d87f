"""Reads XLA's assignment of buffers, and the live range of each array."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from jaxops._src.debugging.memory.hlo import Array, Origin, Program
from jaxops._src.debugging.memory.lowering import Dump

_VALUE = re.compile(
    r"<\d+ ([^\s{]+)(?:\{([\d,]*)\})?.*?> \(size=(\d+),offset=(\d+)\): (\w+\[.*?\]|\()"
)
_SMALLEST_CONSTANT = 2**20  # XLA counts no constant, and the small ones are its own


class Kind(Enum):
    """Arguments and results take their memory for the whole step. Temporaries share theirs."""

    ARGUMENT = "parameter"
    CONSTANT = "constant"
    RESULT = "maybe-live-out"
    TEMPORARY = "preallocated-temp"


class Buffer(NamedTuple):
    """An array on one device, which is alive from one instruction to another, both included."""

    kind: Kind
    size: int
    shape: str
    origin: Origin
    start: int
    end: int
    is_donated: bool = False


class _Value(NamedTuple):
    array: Array
    size: int
    offset: int
    shape: str


def _array(name: str, index: str) -> Array:
    return Array(name, tuple(map(int, re.findall(r"\d+", index))))


class Buffers:
    """All the arrays of a compiled step. Raises a `LookupError` for a dump that it cannot read."""

    def __init__(self, dump: Dump) -> None:
        self._program = Program(dump.program)
        order, _, rest = dump.live_ranges.partition("BufferLiveRange:")
        self._order = re.findall(r"(?m)^\s+\d+:(\S+)$", order)
        self.length = len(self._order) + 1
        """The number of moments: one for each instruction, and the end."""
        ranges = re.findall(r"(?m)^\s+(\S+?)\{([\d,]*)\}:(\d+)-(\d+)$", rest)
        self._ranges = {_array(name, index): (int(a), int(b)) for name, index, a, b in ranges}
        if not self._ranges:
            raise LookupError("it wrote no live ranges")
        self.all: list[Buffer] = []
        self.temporary_bytes = 0
        """The size of the block that the temporaries share."""
        for text in re.split(r"(?m)^allocation \d+: ", dump.assignment)[1:]:
            self.all += self._allocation(text)

    def start_of_the_backward_pass(self) -> int:
        """The moment that divides the passes best, since the compiler mixes them a little."""
        scopes = map(self._program.scopes, self._order)
        votes = [1 if Origin(None, x).backward else -("jvp(" in x) for x in scopes]
        before = [0, *itertools.accumulate(votes)]
        if 1 not in votes:
            return self.length
        return before.index(min(before))

    def _allocation(self, text: str) -> Iterator[Buffer]:
        header = text.partition("\n")[0]
        kind = next((x for x in Kind if f", {x.value}" in header), None)
        size, last = int(re.findall(r"size (\d+)", header)[0]), self.length - 1
        values = [
            _Value(_array(name, index), int(size), int(offset), shape)
            for name, index, size, offset, shape in _VALUE.findall(text)
            if shape != "("  # a tuple holds only pointers
        ]
        if "color 5" in header or kind is None:  # it lies on the host, or on a thread's stack
            return
        if kind is Kind.TEMPORARY:
            self.temporary_bytes += size
            yield from self._temporaries(values)
        elif kind is Kind.CONSTANT:
            large = (x for x in values if size >= _SMALLEST_CONSTANT)
            yield from [Buffer(kind, size, x.shape, Origin(), 0, last) for x in large][:1]
        elif not re.search(r"shape (is )?\|\(", header):
            values.sort(key=lambda x: self._ranges[x.array])
            if kind is Kind.ARGUMENT:
                own, origin = values[0], Origin(None, self._program.scopes(values[0].array.name))
            else:  # XLA may lend its memory to others before it is written
                own = max(values, key=lambda x: self._ranges[x.array][::-1])
                origin = self._program.origin(own.array)
            yield Buffer(kind, size, own.shape, origin, 0, last, Kind.RESULT.value in header)

    def _temporaries(self, values: list[_Value]) -> Iterator[Buffer]:
        """Values at one address are one array, or take turns. Each counts only once."""
        by_address: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for x in sorted(values, key=lambda x: self._ranges[x.array]):
            origin, own = self._program.origin(x.array), by_address[x.offset, x.size]
            new = Buffer(Kind.TEMPORARY, x.size, x.shape, origin, *self._ranges[x.array])
            if own and own[-1].end >= new.start:
                old = own.pop()
                new = new._replace(end=max(old.end, new.end))
                if old.origin == new.origin:
                    new = new._replace(start=old.start)
                elif old.start < new.start:
                    own.append(old._replace(end=new.start - 1))
            own.append(new)
        return (x for own in by_address.values() for x in own)
