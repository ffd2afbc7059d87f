"""The manual's chart: the speed-up of each op over stock JAX and PyTorch."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.results import BEST, Run

_PANELS = {
    "stock JAX, float32": ((BEST,), "float32"),
    "stock JAX, bfloat16": ((BEST,), "bfloat16"),
    "PyTorch, float32": (("PyTorch", "torch.compile"), "float32"),
}
_STYLES = (("#0072B2", "o"), ("#D55E00", "x"), ("#009E73", "^"))
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def chart(runs: Sequence[Run]) -> Figure:
    cases, size = runs[0].cases(), runs[0].size
    figure = Figure((11, 1.6 + 0.2 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (title, (entrants, dtype)) in zip(panels, _PANELS.items(), strict=True):
        axes.set_xscale("log")
        axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
        axes.xaxis.set_minor_locator(NullLocator())
        shown = [1.0]
        for run, (color, marker) in zip(runs, _STYLES, strict=False):
            ratios = [[run.ratio(case, e, dtype, size) for e in entrants] for case in cases]
            least = [min(filter(None, found), default=float("nan")) for found in ratios]
            axes.scatter(least, range(len(cases)), 22, color, marker=marker, label=run.label)
            shown += [ratio for ratio in least if ratio > 0]
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set_xlim(min(shown) / 1.3, max(shown) * 1.3)
        axes.set(title=f"against {title}", xlabel="speed-up (right of 1: jaxops is faster)")
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(cases)), cases, fontsize=8.5)
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Value and VJP at {size} elements on {runs[0].record['device']}")
    return figure
