"""Plots of an elementwise op's value, gradient and rounding error. They need matplotlib."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _arguments as check
from jaxops._arguments import ArrayLike
from jaxops._ulp import Floats, as_float64, representable, ulp_error, value_and_slope

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_error", "plot_op"]

_Function = Callable[[Any], Any]

_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Okabe and Ito's blue and vermilion, which differ in their dashes too.
_STYLES: tuple[dict[str, Any], ...] = (
    {"color": "#0072B2", "linestyle": "-", "linewidth": 2.0},
    {"color": "#D55E00", "linestyle": "--", "linewidth": 1.6},
)
_BINS = 400


def plot_op(
    op: _Function,
    x: ArrayLike | None = None,
    *,
    compare: _Function | None = None,
    dtype: jax.typing.DTypeLike = "float32",
) -> "Figure":
    """Draws an elementwise op's value and its gradient, side by side.

    Marks above each plot show where a result is NaN or infinite.

    Args:
        op: Any elementwise function of one array that `jax.grad` can differentiate. Fix other
            arguments with a lambda or `functools.partial`.
        x: The points to evaluate; by default 513 from -8 to 8, with 0 among them. Infinite
            points are drawn just past the others.
        compare: A second function, such as the stock JAX form, drawn dashed.
        dtype: The dtype in which both are evaluated.

    Returns:
        The matplotlib figure.

    Examples:
        >>> from jaxops.plotting import plot_op
        >>> figure = plot_op(jaxops.sigmoid, compare=jax.nn.sigmoid, dtype="bfloat16")
        >>> print([axes.get_title() for axes in figure.axes])
        ['value', 'gradient']
    """
    points = _points("plot_op", np.linspace(-8, 8, 513) if x is None else x, dtype)
    results = _evaluate("plot_op", op, compare, points)
    figure, panels = _figure("plot_op", points)
    positions = _positions(as_float64(points), panels)
    for row, (label, both) in enumerate(results):
        for axes, y in zip(panels, map(as_float64, both), strict=True):
            axes.plot(positions, np.where(np.isfinite(y), y, np.nan), label=label, **_STYLES[row])
            _mark(axes, positions, y, row, label)
    return _finish(figure, ("value", "gradient"), ("f(x)", "df/dx"))


def plot_error(
    op: _Function,
    reference: _Function,
    *,
    dtype: jax.typing.DTypeLike = "float32",
    compare: _Function | None = None,
    x: ArrayLike | None = None,
) -> "Figure":
    """Draws the error of an elementwise op's value and gradient, in units in the last place.

    A line follows the worst error among neighbouring points; half an ulp is correct rounding.
    The error is absolute below 1e-30, or below the smallest normal number of float16. Marks
    above each plot show results that are wrongly NaN or infinite.

    Args:
        op: Any elementwise function of one array that `jax.grad` can differentiate.
        reference: The true function, which is evaluated in float64. If it returns a pair, the
            second array is the true gradient. Otherwise the gradient comes from autodiff, or
            from central differences for a NumPy function; those can cancel too, so small slopes
            are then held only to the precision of the reference.
        dtype: The dtype in which `op` and `compare` are evaluated: float32 at most.
        compare: A second function, such as the stock JAX form, drawn dashed.
        x: The points to evaluate; by default 65,536 across the dtype's range, less those that
            are subnormal in float32.

    Returns:
        The matplotlib figure.

    Examples:
        >>> from jaxops.plotting import plot_error
        >>> figure = plot_error(jaxops.silu, jax.nn.silu, dtype="bfloat16", compare=jax.nn.silu)
        >>> print(figure.axes[0].get_ylabel())
        error (ulp)
    """
    dtype = _dtype("plot_error", dtype, _DTYPES[:-1])
    if x is None:
        x = as_float64(representable(dtype))
        x = x[np.isfinite(x) & ((np.abs(x) >= np.finfo(np.float32).tiny) | (x == 0))]
    points = _points("plot_error", x, dtype)
    wide = as_float64(points)
    results = _evaluate("plot_error", op, compare, points)
    value, slope, noise = _truth(reference, wide)
    figure, panels = _figure("plot_error", points)
    if np.abs(wide[np.isfinite(wide)]).max() > 1000:
        for axes in panels:
            _compress(axes)
    positions = _positions(wide, panels)
    for row, (label, both) in enumerate(results):
        floor = noise / float(jnp.finfo(both[1].dtype).eps)
        errors = (ulp_error(both[0], value), ulp_error(both[1], slope, floor))
        for axes, error, exact in zip(panels, errors, (value, slope), strict=True):
            error = np.where(np.isnan(exact), 0, error)  # where the reference itself gives up
            axes.plot(*_envelope(axes, positions, error), label=label, **_STYLES[row])
            _mark(axes, positions, error, row, label)
    for axes in panels:
        worst = max(np.nan_to_num(line.get_ydata()).max() for line in axes.lines)
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(0, 2 * max(worst, 1))
    return _finish(figure, ("value", "gradient"), ("error (ulp)",) * 2)


def _dtype(caller: str, dtype: Any, choices: tuple[str, ...]) -> Any:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    return jnp.dtype(check.option(caller, "dtype", name, choices))


def _points(caller: str, x: Any, dtype: Any) -> Floats:
    """The sorted points, rounded to the dtype."""
    with np.errstate(over="ignore"):
        wide = np.sort(as_float64(check.real(caller, "x", x)), axis=None)
        points = wide[~np.isnan(wide)].astype(_dtype(caller, dtype, _DTYPES))
    if not np.isfinite(as_float64(points)).any():
        raise ValueError(f"{caller}: `x` must hold at least one finite point")
    return points


def _name(fun: Any, fallback: str) -> str:
    fun = getattr(fun, "func", fun)  # the function inside a partial
    name = getattr(fun, "__name__", "")
    package = (getattr(fun, "__module__", None) or "").partition(".")[0]
    if not name.isidentifier():
        return fallback
    return f"{package}: {name}" if package in ("jaxops", "jax", "optax") else name.lstrip("_")


def _evaluate(
    caller: str, op: Any, compare: Any, x: Floats
) -> list[tuple[str, tuple[Floats, Floats]]]:
    """The label, value and slope of `op`, and of `compare` if there is one."""
    results = []
    for name, fun in {"op": op, **({} if compare is None else {"compare": compare})}.items():
        if not callable(fun):
            raise TypeError(f"{caller}: `{name}` must be a function, got {fun!r:.60}")
        with jax.enable_x64(x.dtype == np.float64):
            if getattr(jax.eval_shape(fun, x), "shape", None) != x.shape:
                raise ValueError(f"{caller}: `{name}` must return one number for each point of x")
            results.append((_name(fun, name), value_and_slope(fun, x)))
    return results


def _truth(reference: Any, x: Floats) -> tuple[Floats, Floats, Floats | float]:
    """The reference's value and slope in float64, and the absolute noise in that slope."""
    if not callable(reference):
        raise TypeError(f"plot_error: `reference` must be a function, got {reference!r:.60}")
    eps = float(np.finfo(np.float64).eps)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found = reference(x)
        if isinstance(found, tuple):
            return as_float64(found[0]), as_float64(found[1]), 0.0
        if np.shape(found) != x.shape:
            raise ValueError("plot_error: `reference` must return one number for each point of x")
        try:
            value, slope = value_and_slope(reference, x)
            return value, slope, 4 * eps * np.minimum(np.abs(value), 1)
        except (TypeError, ValueError):  # JAX cannot trace it
            h = 1e-6 * np.where(x == 0, 1, np.abs(x))
            slope = (as_float64(reference(x + h)) - as_float64(reference(x - h))) / (2 * h)
            return as_float64(found), slope, 4 * eps * np.abs(as_float64(found)) / h


def _figure(caller: str, points: Floats) -> tuple["Figure", list["Axes"]]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"{caller} needs matplotlib: run `pip install matplotlib`, or install jaxops with "
            "its extra `plot`"
        ) from error
    figure, panels = pyplot.subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
    for axes in panels:
        axes.set_xlabel(f"x ({points.dtype.name})")
        axes.grid(alpha=0.25)
    return figure, list(panels)


def _compress(axes: "Axes") -> None:
    """An axis that shows the whole range of a dtype, and still has room for 1 to 100."""
    twice = (lambda x: np.arcsinh(np.arcsinh(x)), lambda u: np.sinh(np.sinh(np.clip(u, -7, 7))))
    axes.set_xscale("function", functions=twice)
    sizes = {1.0: "1", 10.0: "10", 1e3: "1e3", 1e30: "1e30"}
    ticks = {0.0: "0", **sizes, **{-size: f"−{label}" for size, label in sizes.items()}}
    axes.xaxis.set_major_locator(_fixed(list(ticks)))
    axes.xaxis.set_major_formatter(lambda value, _: ticks.get(value, ""))


def _fixed(ticks: list[float]) -> Any:
    from matplotlib.ticker import FixedLocator

    return FixedLocator(sorted(ticks))


def _positions(x: Floats, panels: list["Axes"]) -> Floats:
    """Where the points are drawn: the infinite ones just past the rest, under a label."""
    finite = x[np.isfinite(x)]
    margin = (np.ptp(finite) or 1.0) / 12
    ends = {-np.inf: finite[0] - margin, np.inf: finite[-1] + margin}
    for axes in panels:
        for end in (end for end in ends if end in x):
            place = axes.get_xaxis_transform()
            axes.axvline(ends[end], color="0.6", linestyle=":", linewidth=1)
            axes.text(ends[end], 0.02, f"x = {end}", transform=place, rotation=90, ha="right")
    return np.clip(x, *ends.values())


def _envelope(axes: "Axes", x: Floats, error: Floats) -> tuple[Floats, Floats]:
    """The worst finite error in each of a few hundred equal widths of the axis."""
    place = axes.xaxis.get_transform().transform(x)
    bins = np.floor((place - place[0]) / (np.ptp(place) or 1.0) * _BINS)
    starts = np.unique(bins, return_index=True)[1]
    return x[starts], np.fmax.reduceat(np.where(np.isfinite(error), error, np.nan), starts)


def _mark(axes: "Axes", x: Floats, y: Floats, row: int, label: str) -> None:
    """Marks what a line cannot show, on a row above the plot for each function."""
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
    axes.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)


def _finish(figure: "Figure", titles: tuple[str, str], labels: tuple[str, ...]) -> "Figure":
    legend: dict[str, Any] = {}
    for axes, title, label in zip(figure.axes, titles, labels, strict=True):
        axes.set_title(title, pad=24)
        axes.set_ylabel(label)
        axes.autoscale_view(scaley=axes.get_autoscaley_on())
        legend |= {name: line for line, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=3, frameon=False)
    return figure
