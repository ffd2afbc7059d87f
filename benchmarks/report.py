"""The figures of one or more runs, as Markdown tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.race import ENTRANTS
from benchmarks.results import STOCK_FORMS, Run

_START, _END = "<!-- figures: written by python -m benchmarks -->\n", "<!-- end of figures -->\n"
_NONE = "–"
#: `(run, case) -> text`
_Column = Callable[[Run, str], str]


def number(x: float | None) -> str:
    if x is None:
        return _NONE
    return f"{x:.0f}" if x >= 100 or x == 0 else f"{x:.1f}" if x >= 10 else f"{x:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _by_case(runs: Sequence[Run], columns: dict[str, _Column]) -> str:
    """One row for each case, without the rows and columns that are empty."""

    def cell(column: _Column, case: str) -> str:
        texts = [column(run, case) for run in runs]
        return texts[0] if len(set(texts)) == 1 else " / ".join(texts)

    cells = {c: {name: cell(f, c) for name, f in columns.items()} for c in runs[0].cases()}
    cells = {case: row for case, row in cells.items() if set(row.values()) != {_NONE}}
    names = [name for name in columns if any(row[name] != _NONE for row in cells.values())]
    return table(["", *names], ([f"`{c}`", *map(row.get, names)] for c, row in cells.items()))


def _ratio(entrant: str, dtype: str, size: str, figure: str, run: Run, case: str) -> str:
    figures = run.figures(case, entrant, dtype, size)
    if figures.get("missing"):
        return "missing"
    return number(run.ratio(case, entrant, dtype, size, figure)) + "†" * (
        not figures.get("right", 1)
    )


def _amount(entrant: str, dtype: str, size: str, figure: str, run: Run, case: str) -> str:
    amount = run.figures(case, entrant, dtype, size).get(figure)
    if amount is None or figure == "vjp":
        return number(amount and amount * 1e3)
    return f"{amount / 2**20:.0f}" if figure.endswith("bytes") else f"{amount:g}"


def _error(entrant: str, size: str, run: Run, case: str) -> str:
    error = run.figures(case, entrant, "float32", size).get("error")
    return f"{error:.0e}" if error and case in run.cases("chunked") else _NONE


def _estimates(runs: Sequence[Run], dtype: str, size: str) -> Iterator[tuple[str, str]]:
    columns: dict[str, _Column] = {"ms": partial(_amount, "jaxops", dtype, size, "vjp")}
    for entrant in (*STOCK_FORMS, "lax.map"):
        columns[entrant] = partial(_ratio, entrant, dtype, size, "vjp")
    columns["stock, forward"] = partial(_ratio, "stock", dtype, size, "forward")
    amounts = {"kernels": "kernels", "MiB": "temporary_bytes", "MiB sent": "sent_bytes"}
    for title, figure in (amounts | {"branches": "branches", "lines": "lines"}).items():
        for entrant in ("jaxops", "stock"):
            columns[f"{title}, {entrant}"] = partial(_amount, entrant, dtype, size, figure)
    yield f"Estimated speed-ups at {size} elements in {dtype}", _by_case(runs, columns)


def _sections(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    races = runs[0].record["races"]
    sizes, dtypes = (list({race[key]: 0 for race in races}) for key in ("size", "dtype"))
    if runs[0].target:
        yield from _estimates(runs, dtypes[0], sizes[0])
        return
    for size in reversed(sizes):
        for dtype in dtypes:
            columns: dict[str, _Column] = {"ms": partial(_amount, "jaxops", dtype, size, "vjp")}
            columns |= {e: partial(_ratio, e, dtype, size, "vjp") for e in list(ENTRANTS)[1:]}
            columns["stock, forward"] = partial(_ratio, "stock", dtype, size, "forward")
            yield f"Speed at {size} elements in {dtype}", _by_case(runs, columns)

    columns = {e: partial(_error, e, sizes[-1]) for e in ("jaxops", "stock")}
    yield "Relative error of the chunked ops in float32", _by_case(runs, columns)

    for dtype in dtypes:
        columns = {
            f"{kind}, {entrant}": partial(_amount, entrant, dtype, sizes[-1], f"{kind}_bytes")
            for kind in ("temporary", "residual")
            for entrant in ("jaxops", *STOCK_FORMS)
        }
        yield f"MiB of memory at {sizes[-1]} elements in {dtype}", _by_case(runs, columns)

    def overhead(kind: str, over: str | None, unit: float = 1) -> _Column:
        return lambda run, case: number((x := run.overhead(case, kind, over)) and x * unit)

    columns = {
        "compile, s": overhead("compile", None),
        "× stock": overhead("compile", "stock"),
        "eager call, µs": overhead("eager", None, 1e6),
        "× stock, eager": overhead("eager", "stock"),
        "× `jax.nn.sigmoid`": overhead("eager", "jax.nn.sigmoid"),
    }
    yield "Compile time and eager calls", _by_case(runs, columns)


def machines(runs: Sequence[Run]) -> str:
    return "".join(
        f"- {run.record['device']}; Python {run.record['python']}; "
        + ", ".join(f"{name} {version}" for name, version in run.record["versions"].items())
        + "\n"
        for run in runs
    )


def tables(runs: Sequence[Run]) -> str:
    """Measured runs share their tables, and each accelerator's estimates have their own."""
    groups = [[run for run in runs if not run.target], *([run] for run in runs if run.target)]
    return "\n".join(map(_tables, filter(None, groups)))


def _tables(runs: Sequence[Run]) -> str:
    filled = [(title, text) for title, text in _sections(runs) if text.count("\n") > 2]
    return machines(runs) + "".join(f"\n### {title}\n\n{text}" for title, text in filled)


def write(text: str, file: Path) -> None:
    """Writes the tables. In a page that holds some already, it replaces only those."""
    before, marked, rest = (file.read_text("utf-8") if file.exists() else "").partition(_START)
    after = rest.partition(_END)[2]
    file.write_text(f"{before if marked else ''}{_START}\n{text}\n{_END}{after}", "utf-8")
