"""What `find_memory` returns."""

import html
import linecache
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from jaxops._src.chunk.summary import ChunkedArray
from jaxops._src.jaxprs.lines import short_line

_ROWS = 8


def unit_for(size: int) -> tuple[int, str]:
    """The bytes and the name of a unit in which a size is at least 1."""
    units = (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")
    return next((x for x in units if size >= x[0]), (1, "bytes"))


def amount(size: int) -> str:
    """A number of bytes, to three digits or so."""
    unit, name = unit_for(size)
    return f"{size / unit:,.{0 if unit == 1 or size >= 100 * unit else 1}f} {name}"


@dataclass(frozen=True)
class MemoryEntry:
    """The arrays that one line makes in one pass and that are alive at the peak, or an argument."""

    filename: str | None
    """The file of your code, if it is known. For an argument, that of the call."""
    line: int | None
    """The line in it. For the backward pass, it is the forward line that was differentiated."""
    backward: bool
    """Whether the backward pass makes them: as cotangents, or again under a checkpoint."""
    bytes: int
    """What they take together on one device."""
    shapes: tuple[str, ...]
    """Their different shapes on that device, the largest share first, as the compiler has them."""
    count: int
    """Their number."""
    cure: str | None = None
    """What would free them, or why `chunk` cannot."""
    name: str | None = None
    """The path of an argument, such as `params['head']`; or what else has no line of its own."""

    @property
    def label(self) -> str:
        """Its name, or its line and pass."""
        return self.name or short_line(self.filename, self.line) + ", backward" * self.backward


@dataclass(frozen=True, repr=False, eq=False)
class MemoryReport:
    """What a compiled step holds at its peak, on one device. Print it to read the table."""

    argument_bytes: int
    """Those of the arguments that it reads, and of large arrays that it closes over."""
    result_bytes: int
    """Those of the results that reuse no donated argument."""
    temporary_bytes: int
    """Those of everything else."""
    entries: tuple[MemoryEntry, ...] = ()
    """The largest first. There are none if the compiler's output could not be read."""
    chunked: tuple[ChunkedArray, ...] = ()
    """The arrays that the step computes in chunks, under `chunk`."""
    timeline: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """By the label of each line, the bytes of its temporaries at each compiled instruction."""

    @property
    def peak_bytes(self) -> int:
        """The compiler's count of all three kinds."""
        return self.argument_bytes + self.result_bytes + self.temporary_bytes

    def _headline(self) -> str:
        return (
            f"{amount(self.peak_bytes)} at the peak: {amount(self.argument_bytes)} of arguments, "
            f"{amount(self.result_bytes)} of results and {amount(self.temporary_bytes)} of "
            "temporaries."
        )

    def _rows_and_notes(self) -> tuple[list[tuple[str, ...]], list[str]]:
        if self.peak_bytes and not self.entries:
            return [], ["The compiler's output could not be read, so there is no table."]
        shown = [x for x in self.entries[:_ROWS] if 200 * x.bytes >= self.peak_bytes]
        cures = list(dict.fromkeys(x.cure for x in shown if x.cure))
        rows: list[tuple[str, ...]] = [("bytes", "where", "arrays", "cure", "code")]
        for x in shown:
            arrays = f"{x.count} × " * (x.count > 1) + "".join(x.shapes[:1])
            arrays += ", …" * (len(x.shapes) > 1)
            code = "" if x.name else linecache.getline(x.filename or "", x.line or 0).strip()
            cure = f"({cures.index(x.cure) + 1})" if x.cure else ""
            rows.append(
                (amount(x.bytes), x.label, arrays, cure, code[:59] + "…" * (len(code) > 59))
            )
        if rest := self.entries[len(shown) :]:
            rows.append((amount(sum(x.bytes for x in rest)), f"{len(rest)} more", "", "", ""))
        notes = [f"({i}) {cure}" for i, cure in enumerate(cures, 1)]
        return rows, notes + [f"Chunked: {x}." for x in self.chunked]

    def __repr__(self) -> str:
        """The table."""
        rows, notes = self._rows_and_notes()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join([size.rjust(widths[0]), *map(str.ljust, others, widths[1:])]).rstrip()
            for size, *others in rows
        )
        return "\n".join([self._headline(), *lines, *notes])

    def _repr_html_(self) -> str:
        rows, notes = self._rows_and_notes()

        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = ["right", *["left"] * len(cells)]
            each = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=False)
            )
            return f"<tr>{''.join(each)}</tr>"

        table = "".join(row(x, "td" if i else "th") for i, x in enumerate(rows))
        first, *others = (f"<p>{html.escape(x)}</p>" for x in (self._headline(), *notes))
        return f"{first}<table>{table}</table>{''.join(others)}"


MemoryEntry.__module__ = MemoryReport.__module__ = ChunkedArray.__module__ = "jaxops.debug"
