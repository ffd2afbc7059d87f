"""Plots of an op's value, gradient and error, and of a step's memory. They need matplotlib."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.checking import drawing as draw
from jaxops._src.checking.differences import central_difference, power_of_two
from jaxops._src.checking.ulp import (
    Floats,
    absolute_below,
    as_float64,
    representable,
    ulp_error,
    value_and_derivative,
)
from jaxops._src.core import arguments as check
from jaxops._src.core.arguments import ArrayLike
from jaxops._src.debugging.memory.report import MemoryReport, amount, unit_for
from jaxops._src.jaxprs.one_device import cpu_with_float64

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot_error", "plot_memory", "plot_op"]

_Function = Callable[[Any], Any]

_DTYPES = ("float16", "bfloat16", "float32", "float64")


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
        dtype: The dtype in which both are evaluated. float64 runs on the CPU.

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
    figure = draw.two_panels("plot_op", points.dtype.name, ("f(x)", "df/dx"))
    for panel, axes in enumerate(figure.axes):
        positions = draw.place(axes, as_float64(points))
        for row, (label, both) in enumerate(results):
            y = as_float64(both[panel])
            draw.line(axes, positions, y, row, label)
            draw.mark(axes, positions, y, row, label)
    return draw.with_legend(figure)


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
        reference: The true function, which is evaluated in float64 on the CPU. If it returns a
            pair, the second array is the true gradient. Otherwise that comes from autodiff, or
            from central differences for a NumPy function; those can cancel too. Where a derivative
            is too small for them, the plot is shaded, and shows only errors that are certain.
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
    value, derivative, noise = _truth(reference, wide)
    floor = noise / float(jnp.finfo(dtype).eps)
    unsure = floor > np.maximum(np.abs(derivative), absolute_below(dtype))
    figure = draw.two_panels("plot_error", points.dtype.name, ("error (ulp)",) * 2)
    for panel, (axes, exact) in enumerate(zip(figure.axes, (value, derivative), strict=True)):
        if np.abs(wide[np.isfinite(wide)]).max() > 1000:
            draw.show_whole_range(axes)
        positions = draw.place(axes, wide)
        for row, (label, both) in enumerate(results):
            error = ulp_error(both[panel], exact, floor if exact is derivative else 0.0)
            error = np.where(np.isnan(exact), 0, error)  # where the reference itself gives up
            known = np.where(unsure & (error <= 1), np.nan, error) if exact is derivative else error
            draw.line(axes, *draw.envelope(axes, positions, known), row, label)
            draw.mark(axes, positions, error, row, label)
        if exact is derivative and unsure.any():
            draw.shade(axes, positions, unsure, "the reference's derivative cannot be trusted")
        draw.show_errors(axes)
    return draw.with_legend(figure)


def plot_memory(report: MemoryReport) -> "Figure":
    """Draws the memory of a step from its first instruction to its last, stacked by line.

    The seven lines that take the most have a colour each. The body of a loop is drawn once.

    Args:
        report: The result of `debug.find_memory`.

    Returns:
        The matplotlib figure.

    Examples:
        >>> from jaxops.plotting import plot_memory
        >>> x = jax.ShapeDtypeStruct((4096, 8), "float32")
        >>> report = jaxops.debug.find_memory(jax.grad(lambda x: jnp.sin(x @ x.T).std()), x)
        >>> print(plot_memory(report).axes[0].get_ylabel())
        MiB on one device
    """
    if not isinstance(report, MemoryReport):
        raise TypeError(
            f"plot_memory: `report` must be the result of `find_memory`, got {report!r:.60}"
        )
    if not report.entries:
        raise ValueError("plot_memory: `report` has only totals, and so nothing to draw")
    unit, name = unit_for(report.peak_bytes)
    lines = sorted(report.timeline.items(), key=lambda x: -x[1].max())
    zeros = np.zeros(len(lines[0][1]) if lines else 1)
    layers = {label: y / unit for label, y in lines[:7] if 100 * y.max() >= report.peak_bytes}
    layers = dict(sorted(layers.items(), key=lambda x: -x[1].sum()))  # brief peaks lie on top
    rest = sum((y / unit for _, y in lines[len(layers) :]), zeros)
    base = zeros + (report.argument_bytes + report.result_bytes) / unit
    figure = draw.stacked("plot_memory", base, layers, rest)
    figure.axes[0].axhline(report.peak_bytes / unit, color="0.2", linestyle=":")
    figure.axes[0].set(
        title=f"The step takes {amount(report.peak_bytes)}",
        xlabel="compiled instructions, in their order",
        ylabel=f"{name} on one device",
    )
    return figure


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
    """The label, value and derivative of `op`, and of `compare` if there is one."""
    results: list[tuple[str, tuple[Floats, Floats]]] = []
    for name, fun in {"op": op, **({} if compare is None else {"compare": compare})}.items():
        check.function(caller, name, fun)
        with cpu_with_float64() if x.dtype == np.float64 else jax.enable_x64(False):
            if getattr(jax.eval_shape(fun, x), "shape", None) != x.shape:
                raise ValueError(f"{caller}: `{name}` must return one number for each point of x")
            label = _name(fun, name)
            if results and label == results[0][0]:
                label += " (compare)"
            results.append((label, value_and_derivative(fun, x)))
    return results


def _truth(reference: Any, x: Floats) -> tuple[Floats, Floats, Floats | float]:
    """The reference's value and derivative in float64, and the latter's absolute noise."""
    check.function("plot_error", "reference", reference)
    eps = float(np.finfo(np.float64).eps)
    with cpu_with_float64(), np.errstate(all="ignore"):
        found = reference(x)
        if isinstance(found, tuple):
            return as_float64(found[0]), as_float64(found[1]), 0.0
        if np.shape(found) != x.shape:
            raise ValueError("plot_error: `reference` must return one number for each point of x")
        try:
            value, derivative = value_and_derivative(reference, x)
            return value, derivative, 4 * eps * np.minimum(np.abs(value), 1)
        except (TypeError, ValueError):  # JAX cannot trace it
            scale = power_of_two(x)
            difference = central_difference(lambda t: as_float64(reference(x + t * scale)))
            return as_float64(found), difference.derivative / scale, difference.error / scale
