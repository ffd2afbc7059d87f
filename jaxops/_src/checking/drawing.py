"""The drawing behind the plots. matplotlib is imported only when a figure is made."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxops._src.checking.ulp import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's blue and vermilion, which differ in their dashes too.
_STYLES: tuple[dict[str, Any], ...] = (
    {"color": "#0072B2", "linestyle": "-", "linewidth": 2.0},
    {"color": "#D55E00", "linestyle": "--", "linewidth": 1.6},
)
_COLORS = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#F0E442"
_BINS = 200


def _pyplot(caller: str) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"{caller} needs matplotlib: run `pip install matplotlib`, or install jaxops with "
            "its extra `plot`"
        ) from error
    return pyplot


def stacked(caller: str, base: Floats, layers: dict[str, Floats], rest: Floats) -> "Figure":
    """Up to seven labelled layers, between a dark base and a light rest."""
    figure, axes = _pyplot(caller).subplots(figsize=(9.5, 4), layout="constrained")
    heights = [base, *layers.values(), rest]
    axes.stackplot(
        np.arange(len(base) + 1),
        [np.append(y, y[-1]) for y in heights],
        labels=["arguments and results", *layers, "other lines"],
        colors=["0.45", *_COLORS[: len(layers)], "0.8"],
        step="post",
        linewidth=0,
    )
    axes.set_xlim(0, len(base))
    figure.legend(loc="outside right upper", reverse=True, frameon=False)
    return figure


def two_panels(caller: str, dtype: str, labels: tuple[str, str]) -> "Figure":
    """A figure with a panel for the value and one for the gradient."""
    figure, panels = _pyplot(caller).subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
    for axes, title, label in zip(panels, ("value", "gradient"), labels, strict=True):
        axes.set_title(title, pad=24)  # room for the marks
        axes.set(xlabel=f"x ({dtype})", ylabel=label)
        axes.grid(alpha=0.25)
    return figure


def show_whole_range(axes: "Axes") -> None:
    """Gives x a scale that holds every number of a dtype, and still has room for 1 to 100."""
    from matplotlib.ticker import FixedLocator

    twice = (lambda x: np.arcsinh(np.arcsinh(x)), lambda u: np.sinh(np.sinh(np.clip(u, -6, 6))))
    axes.set_xscale("function", functions=twice)
    sizes = {1.0: "1", 10.0: "10", 1e4: "1e4", 1e30: "1e30"}
    ticks = {0.0: "0", **sizes, **{-size: f"−{label}" for size, label in sizes.items()}}
    axes.xaxis.set_major_locator(FixedLocator(sorted(ticks)))
    axes.xaxis.set_major_formatter(lambda value, _: ticks.get(value, ""))


def show_errors(axes: "Axes") -> None:
    """Gives y a scale that is linear up to 1 and logarithmic above."""
    worst = max(np.nan_to_num(each.get_ydata()).max() for each in axes.lines)
    axes.set_yscale("symlog", linthresh=1)
    axes.set_ylim(0, 2 * max(worst, 1))
    if worst < 1e5:
        ticks = [tick for tick in (0, 0.5, 1, 2, 10, 100, 1e3, 1e4) if tick <= 2 * max(worst, 1)]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])


def place(axes: "Axes", x: Floats) -> Floats:
    """Where sorted points are drawn: the infinite ones just past the rest, under a label."""
    finite = x[np.isfinite(x)]
    margin = (np.ptp(finite) or 1.0) / 12
    ends = {-np.inf: finite[0] - margin, np.inf: finite[-1] + margin}
    for end in (end for end in ends if end in x):
        on_x_axis = axes.get_xaxis_transform()
        axes.text(ends[end], 0.02, f"x = {end}", transform=on_x_axis, rotation=90, ha="center")
    positions = np.clip(x, *ends.values())
    axes.update_datalim([(positions[0], 0), (positions[-1], 0)], updatey=False)
    return positions


def envelope(axes: "Axes", x: Floats, error: Floats) -> tuple[Floats, Floats]:
    """The worst finite error in each of many equal widths of the axis."""
    scaled = axes.xaxis.get_transform().transform(x)
    bins = np.floor((scaled - scaled[0]) / (np.ptp(scaled) or 1.0) * _BINS)
    starts = np.unique(bins, return_index=True)[1]
    return x[starts], np.fmax.reduceat(np.where(np.isfinite(error), error, np.nan), starts)


def line(axes: "Axes", x: Floats, y: Floats, row: int, label: str) -> None:
    """Draws the finite part of the first or the second function. Few points get dots."""
    marker = "." if len(x) <= 32 else ""
    axes.plot(x, np.where(np.isfinite(y), y, np.nan), label=label, marker=marker, **_STYLES[row])


def shade(axes: "Axes", x: Floats, where: Floats, label: str) -> None:
    """Greys out some stretches of x."""
    style: dict[str, Any] = {"color": "0.88", "linewidth": 0, "label": label, "step": "mid"}
    axes.fill_between(x, 0, 1, where=where.tolist(), transform=axes.get_xaxis_transform(), **style)


def mark(axes: "Axes", x: Floats, y: Floats, row: int, label: str) -> None:
    """Marks what a line cannot show, on a row above the panel for each function."""
    for kind, marker, found in (("NaN", "x", np.isnan(y)), ("inf", "D", np.isinf(y))):
        if found.any():
            axes.scatter(
                x[found],
                np.full(found.sum(), 1.035 + 0.05 * row),
                s=24,
                color=_STYLES[row]["color"],
                marker=marker,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                label=f"{label} is {kind}",
            )


def with_legend(figure: "Figure") -> "Figure":
    """Adds one legend for both panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(), list(entries), loc="outside lower center", ncols=3, frameon=False
    )
    return figure
