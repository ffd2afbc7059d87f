"""The manual's figures: where jaxops is faster than the best stock form, and where it is slower."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.cases import OF_ONE_OP
from benchmarks.report import machines, number
from benchmarks.results import BEST, Run

_FASTER, _SLOWER = 1.2, 0.85  # between these, a ratio is within the noise of a tie


def _settings(runs: Sequence[Run]) -> Iterator[tuple[str, Sequence[Run], str, str]]:
    if measured := [run for run in runs if not run.target]:
        yield "measured, float32", measured, "float32", "vjp"
        yield "measured, bfloat16", measured, "bfloat16", "vjp"
        yield "measured, float32, value alone", measured, "float32", "forward"
    for run in (run for run in runs if run.target):
        yield run.label, [run], "bfloat16", "vjp"
        yield f"{run.label}, value alone", [run], "bfloat16", "forward"


def _verdicts(runs: Sequence[Run], dtype: str, figure: str) -> list[str]:
    ratios = {
        c: [r.ratio(c, BEST, dtype, None, figure) for r in runs] for c in runs[0].cases(*OF_ONE_OP)
    }
    ratios = {case: found for case, found in ratios.items() if all(found)}
    if not ratios:
        return []
    mean = {case: statistics.geometric_mean(found) for case, found in ratios.items()}
    faster = sorted((c for c in mean if mean[c] >= _FASTER), key=mean.get, reverse=True)
    slower = sorted((c for c in mean if mean[c] < _SLOWER), key=mean.get)
    means = (statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True))
    listed = (", ".join(f"`{c}` {mean[c]:.2g}" for c in cases) for cases in (faster, slower))
    return [" / ".join(map(number, means)), *listed, str(len(mean) - len(faster) - len(slower))]


def _large(runs: Sequence[Run]) -> Iterator[list[str]]:
    first = runs[0]
    for case in first.cases("matrix", "chunked", "step", "guard"):
        for entrant in ("stock", "lax.map"):
            if not first.figures(case, entrant, "float32", first.size):
                continue
            against = BEST if entrant == "stock" else entrant
            dtypes = ("bfloat16" if run.target else "float32" for run in runs)
            speeds = [number(r.ratio(case, against, d)) for r, d in zip(runs, dtypes, strict=True)]
            both = [first.figures(case, e, "float32", first.size) for e in ("jaxops", entrant)]
            sizes = [f["temporary_bytes"] for f in both]
            if entrant == "stock":
                sizes[1] = first.best_stock(case, "float32", "temporary_bytes")
            memory = " / ".join(f"{size / 2**20:.0f}" for size in sizes)
            errors = " / ".join(f"{f['error']:.0e}" if f["error"] else "NaN" for f in both)
            yield [f"`{case}`", entrant, *speeds, memory, errors]


def _real(run: Run) -> Iterator[list[str]]:
    for case in run.cases("real"):
        ours = run.figures(case, "jaxops", "bfloat16", run.size)
        if not ours:
            continue
        amounts = (
            [f"{x / 2**20:.0f}" for x in (ours[key], run.best_stock(case, "bfloat16", key))]
            if key in ours
            else ["–", "–"]
            for key in ("temporary_bytes", "sent_bytes")
        )
        speed = number(run.ratio(case, BEST, "bfloat16"))
        yield [f"`{case}`", speed, *itertools.chain(*amounts)]


def summary(runs: Sequence[Run]) -> str:
    def table(header: Sequence[str], rows: Iterator[list[str]]) -> str:
        lines = [header, ["---"] * len(header), *rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    found = ((name, _verdicts(*setting)) for name, *setting in _settings(runs))
    ops = table(
        ["", "mean speed-up", "jaxops is faster", "jaxops is slower", "ties"],
        ([name, *v] for name, v in found if v),
    )
    header = [
        "",
        "against",
        *(f"speed-up, {run.label}" for run in runs),
        "MiB of temporaries, jaxops / other",
        "error, jaxops / other",
    ]
    tables = [ops, table(header, _large(runs))]
    for run in runs:
        if rows := list(_real(run)):
            amounts = (
                f"MiB {a}, {b}" for a in ("of temporaries", "sent") for b in ("jaxops", "stock")
            )
            tables.append(table([run.label, "speed-up", *amounts], iter(rows)))
    return "\n".join([machines(runs), *tables])
