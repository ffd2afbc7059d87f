"""The manual's short table."""

from collections.abc import Iterator, Sequence

from benchmarks.report import machines, number, table
from benchmarks.results import BEST, Run

#: The cases of the table, on the CPU or another device that runs them, and for a compiler.
MEASURED = (
    "linear_cross_entropy[mean]",
    "linear_cross_entropy[mean, 60% masked]",
    "chunk[kernel]",
    "chunk[MaxSim]",
    "chunk[graph network]",
    "transformer",
    "cdist[euclidean]",
)
ESTIMATED = (
    "head[small, mean]",
    "head[small, per token]",
    "head[small, mean, smoothing]",
    "head[small, frozen, mean]",
    "head[frozen, int8]",
    "head[8 cards, FSDP, auto]",
    "head[small, mean, vmap]",
    "head[policy gradient, 896 features]",
    "chunk[small head]",
    "chunk[large head]",
    "chunk[few tokens]",
    "chunk[8 cards, FSDP]",
    "chunk[8 cards split the classes]",
    "chunk[gated MLP]",
    "decoder",
    "cdist[euclidean]",
)


def _rows(run: Run) -> Iterator[list[str]]:
    dtype, cases = ("bfloat16", ESTIMATED) if run.target else ("float32", MEASURED)
    for case in (*cases, *run.cases("guard")):
        if ours := run.figures(case, "jaxops", dtype, run.size):
            sizes = ours["temporary_bytes"], run.best_stock(case, dtype, "temporary_bytes")
            speed = number(run.ratio(case, BEST, dtype))
            yield [f"`{case}`", run.label, speed, *(f"{size / 2**20:.0f}" for size in sizes)]


def summary(runs: Sequence[Run]) -> str:
    header = ["case", "where", "speed-up", "MiB, jaxops", "MiB, stock"]
    return f"{table(header, (row for run in runs for row in _rows(run)))}\n{machines(runs)}"
