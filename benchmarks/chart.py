"""The manual's chart: the speed-up of each op that takes no chunks, over the best stock form."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.cases import OF_ONE_OP
from benchmarks.results import BEST, Run

_PANELS = {"vjp": "the value with its gradient", "forward": "the value alone"}
_STYLES = (("#0072B2", "o"), ("#D55E00", "x"), ("#009E73", "^"), ("#CC79A7", "s"))
_TICKS = (0.25, 0.5, 1, 2, 4, 8)


def chart(runs: Sequence[Run]) -> Figure:
    cases = runs[0].cases(*OF_ONE_OP)
    series = [(run, dtype) for run in runs for dtype in run.dtypes]
    figure = Figure((9, 1.4 + 0.17 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for axes, (timed, title) in zip(panels, _PANELS.items(), strict=True):
        for (run, dtype), (color, marker) in zip(series, _STYLES, strict=False):
            ratios = [run.ratio(case, BEST, dtype, None, timed) or float("nan") for case in cases]
            label = f"{run.label}, {dtype}"
            axes.scatter(ratios, range(len(cases)), 22, color, marker=marker, label=label)
        axes.axvline(1, color="0.2", linewidth=1)
        axes.set(title=title, xscale="log", xlabel="speed-up (right of 1: jaxops is faster)")
        axes.grid(alpha=0.25)
    limits = panels[0].get_xlim()
    panels[0].set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    panels[0].xaxis.set_minor_locator(NullLocator())
    panels[0].set_yticks(range(len(cases)), cases, fontsize=8.5)
    panels[0].set(xlim=limits, ylim=(len(cases) - 0.4, -0.6))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
