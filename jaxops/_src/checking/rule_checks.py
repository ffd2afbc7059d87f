"""The checks of `jaxops.testing.check_rule`. Each raises an `AssertionError` or returns."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.checking.differences import central_difference, power_of_two
from jaxops._src.checking.ulp import Floats, as_float64
from jaxops._src.jaxprs import one_device

Arrays = list[Any]
_SAMPLES = 64  # entries of each argument that get a finite difference


class Subject:
    """A function and its reference, as maps from the float arguments to the float results."""

    def __init__(self, op: Any, reference: Any, args: Sequence[Any]) -> None:
        leaves, structure = jax.tree.flatten_with_path(args)
        positions = [i for i, (_, x) in enumerate(leaves) if _holds_floats(x)]
        self.names = [f"`args{jax.tree_util.keystr(leaves[i][0])}`" for i in positions]
        self.args = [np.asarray(jnp.asarray(leaves[i][1])) for i in positions]
        self.args_in_float64 = list(map(as_float64, self.args))

        def flat(fun: Any, floats: Arrays) -> Arrays:
            given = dict(zip(positions, floats, strict=True))
            args = jax.tree.unflatten(
                structure, [given.get(i, x) for i, (_, x) in enumerate(leaves)]
            )
            return [y for y in jax.tree.leaves(fun(*args)) if _holds_floats(y)]

        self.op = partial(flat, op)
        self.reference = None if reference is None else partial(flat, reference)
        self.results = jax.eval_shape(self.op, self.args)
        self.pull = jax.jit(partial(_pull, self.op))
        self.pull_in_float64 = one_device.compiled(partial(_pull, self.op))

    def cotangent(self, seed: int = 0) -> Arrays:
        """A cotangent for the results, which is uneven, never 0, and exact in every dtype."""
        return _uneven(self.results, seed)

    def compare(self, what: str, found: Arrays, expected: Arrays, rtol: float = 1e-4) -> None:
        """Compares one array for each argument."""
        for name, a, b in zip(self.names, found, expected, strict=True):
            _compare(f"{what} by {name}", a, b, rtol)


def _holds_floats(x: Any) -> bool:
    return isinstance(x, float) or jnp.issubdtype(getattr(x, "dtype", bool), jnp.floating)


def _uneven(models: Arrays, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return [(rng.integers(-16, 16, x.shape) + np.array(0.5)) / 8 for x in models]


def _pull(fun: Callable[[Arrays], Arrays], args: Arrays, g: Arrays) -> tuple[Arrays, Arrays]:
    y, vjp = jax.vjp(fun, args)
    return y, vjp([jnp.asarray(each, template.dtype) for each, template in zip(g, y, strict=True)])[
        0
    ]


def _compare(what: str, found: Any, expected: Any, rtol: float, noise: Any = 0.0) -> None:
    """An entry that is expected to be NaN has no right value. Small ones get more slack."""
    found, expected = as_float64(found), as_float64(expected)
    if found.shape != expected.shape:
        raise AssertionError(f"{what} has shape {found.shape}, expected {expected.shape}")
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    slack = rtol * (np.abs(expected) + (np.median(sizes) / 4 if sizes.size else 0)) + noise
    excess = np.nan_to_num(np.abs(found - expected) / slack, nan=np.inf, posinf=np.inf)
    excess = np.where((found == expected) | np.isnan(expected), 0, excess)
    if excess.size and excess.max() > 1:
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{what} is {found[worst]:.7g} at entry {worst}, expected {expected[worst]:.7g}"
        )


def _tolerance(*arrays: Any) -> float:
    eps = max(float(jnp.finfo(x.dtype).eps) for x in arrays)
    return max(1e-6, 4 * eps, min(eps**0.5, 3e-4))


def _flat(arrays: Arrays) -> Floats:
    return np.concatenate([as_float64(x).ravel() for x in arrays])


def _derivative(fun: Any, args: Arrays, g: Floats, k: int, i: int) -> tuple[float, float]:
    """The derivative by entry `i` of argument `k` under the cotangent, or NaN, and its error."""
    size = float(power_of_two(args[k].flat[i]))
    scale = max(size, 1.0)

    def moved(t: float) -> Floats:
        x = args[k].copy()
        x.flat[i] += t * scale
        return _flat(fun([*args[:k], x, *args[k + 1 :]]))

    found = central_difference(moved, max(min(size, 1), 2.0**-16 * size) / scale)
    value = moved(0)
    changes = (found.derivative != 0) & np.isfinite(value)
    if not changes.any():  # by less than its rounding, if at all
        rounding = np.abs(g * found.rounding)[np.isfinite(value)].max(initial=0)
        return np.nan if np.isnan(value).any() else 0, rounding / scale
    return (g * found.derivative)[changes].sum() / scale, np.abs(g * found.error)[
        changes
    ].sum() / scale


def _differences(fun: Any, args: Arrays, g: Arrays) -> Iterator[tuple[Floats, Floats]]:
    """For each argument, central differences (NaN where none was taken) and their noise."""
    if any(y.dtype != np.float64 for y in fun(args)):
        raise AssertionError(
            "finite differences need float64 results; pass a `reference` that has them"
        )
    weights = _flat(g)
    for k, x in enumerate(args):
        derivatives, noise = np.full(x.shape, np.nan), np.zeros(x.shape)
        for i in np.random.default_rng(0).permutation(x.size)[:_SAMPLES]:
            derivatives.flat[i], noise.flat[i] = _derivative(fun, args, weights, k, i)
        yield np.where(np.isfinite(derivatives), derivatives, np.nan), noise


def gradient(s: Subject) -> None:
    """The gradient in the given dtypes matches that of the reference, or finite differences."""
    g = s.cotangent()
    y, found = s.pull(s.args, g)
    if s.reference is None:
        truth = list(_differences(one_device.compiled(s.op), s.args_in_float64, g))
    else:
        try:
            values, gradients = one_device.compiled(partial(_pull, s.reference))(
                s.args_in_float64, g
            )
            truth = [(each, np.zeros(())) for each in gradients]
        except jax.errors.TracerArrayConversionError:  # a NumPy function
            with one_device.cpu_with_float64():
                values, truth = (
                    s.reference(s.args_in_float64),
                    list(_differences(s.reference, s.args_in_float64, g)),
                )
        for a, b in zip(y, values, strict=True):
            _compare("the value", a, b, _tolerance(a, *s.args))
    for name, a, (b, noise) in zip(s.names, found, truth, strict=True):
        if b.size and np.isnan(b).all():
            raise AssertionError(f"no true gradient by {name} is known here; pass a `reference`")
        _compare(f"the gradient by {name}", a, b, _tolerance(a, *y), noise)


def linearity(s: Subject) -> None:
    """A sum of cotangents gives the sum of their gradients, however large they are."""
    g, h = s.cotangent(), s.cotangent(1)
    of_g, of_h = (
        list(map(as_float64, s.pull_in_float64(s.args_in_float64, each)[1])) for each in (g, h)
    )
    for a, b in ((-3, 1), (2.0**20, 0), (0, 2.0**-20)):
        mix = partial(jax.tree.map, lambda x, y, a=a, b=b: a * x + b * y)
        what = f"under the cotangent {a:g}·g + {b:g}·h, the gradient"
        s.compare(what, s.pull_in_float64(s.args_in_float64, mix(g, h))[1], mix(of_g, of_h))


def dtypes(s: Subject) -> None:
    """A result has the dtype of the arguments, or float32; a gradient has its argument's."""
    for dtype in map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)):
        args = [x.astype(dtype) for x in s.args]
        y, grads = jax.eval_shape(partial(_pull, s.op), args, s.cotangent())
        for name, grad in zip(s.names, grads, strict=True):
            if grad.dtype != dtype:
                raise AssertionError(f"the gradient by {name} of {dtype} has dtype {grad.dtype}")
        for each in y:
            if each.dtype not in (dtype, np.float32):
                raise AssertionError(
                    f"with {s.names[0]} of {dtype}, a result has dtype {each.dtype}"
                )


def zero_cotangent(s: Subject) -> None:
    """A zero cotangent gives a zero gradient, also at 0 or -1, where poles tend to lie."""
    zeros = partial(jax.tree.map, np.zeros_like)
    points = {"": s.args}
    for k, x in enumerate(s.args):
        for edge in (0, -1) if x.ndim or not any(each.ndim for each in s.args) else ():
            points[f" and {s.names[k]} at {edge}"] = [
                *s.args[:k],
                np.full_like(x, edge),
                *s.args[k + 1 :],
            ]
    for place, args in points.items():
        found = s.pull(args, zeros(s.cotangent()))[1]
        s.compare(f"with a zero cotangent{place}, the gradient", found, zeros(args))


def vmap(s: Subject) -> None:
    """Both orders of `vmap` and `grad` match a loop, with each argument mapped in turn, and all."""
    count, stack = len(s.args), partial(jax.tree.map, lambda *elements: np.stack(elements))
    cotangents = s.cotangent(), s.cotangent(1)
    for mapped in dict.fromkeys([*((k,) for k in range(count)), tuple(range(count))]):
        axes = [0 if k in mapped else None for k in range(count)]
        other = [x * (15 / 16) if k in mapped else x for k, x in enumerate(s.args_in_float64)]
        y, grads = stack(*map(s.pull_in_float64, (s.args_in_float64, other), cotangents))
        args = [x if k in mapped else x[0] for k, x in enumerate(stack(s.args_in_float64, other))]
        summed = [x if k in mapped else x.sum(0) for k, x in enumerate(grads)]
        over = ", ".join(s.names[k] for k in mapped)
        for order, fun, expected in (
            ("vmap of grad", jax.vmap(partial(_pull, s.op), (axes, 0)), grads),
            ("grad of vmap", partial(_pull, jax.vmap(s.op, (axes,))), summed),
        ):
            values, found = one_device.compiled(fun)(args, stack(*cotangents))
            for a, b in zip(values, y, strict=True):
                _compare(f"in {order} over {over}, the value", a, b, 1e-4)
            s.compare(f"in {order} over {over}, the gradient", found, expected)


def second_derivative(s: Subject) -> None:
    """Reverse and forward mode over the gradient match its finite differences, in float64."""
    g = s.cotangent()

    @jax.grad
    def first_derivative(args: Arrays) -> Any:
        # With the second term, the cotangent depends on the result.
        return sum((a * y + jnp.tanh(y)).sum() for a, y in zip(g, s.op(args), strict=True))

    @one_device.compiled
    def both(args: Arrays, v: Arrays) -> tuple[Arrays, Arrays]:
        return jax.vjp(first_derivative, args)[1](v)[0], jax.jvp(first_derivative, (args,), (v,))[1]

    with jax.enable_x64(True):
        if any(y.dtype != np.float64 for y in jax.eval_shape(s.op, s.args_in_float64)):
            raise AssertionError("finite differences need float64 results")
    v = [
        np.asarray(a * power_of_two(x))
        for a, x in zip(_uneven(s.args, 2), s.args_in_float64, strict=True)
    ]
    first = one_device.compiled(first_derivative)

    @cache
    def moved(t: float) -> Arrays:
        return list(
            map(as_float64, first([x + t * a for x, a in zip(s.args_in_float64, v, strict=True)]))
        )

    for k, (name, *found) in enumerate(zip(s.names, *both(s.args_in_float64, v), strict=True)):
        largest = np.abs(moved(0)[k][np.isfinite(moved(0)[k])]).max(initial=0)
        truth = central_difference(partial(lambda k, t: moved(t)[k], k), 2.0**-16, 8 * largest)
        for mode, a in zip(("reverse", "forward"), found, strict=True):
            what = f"in {mode} mode, the derivative of the gradient by {name}"
            _compare(what, a, truth.derivative, 4e-6, truth.error)


CHECKS = {
    f.__name__: f for f in (gradient, linearity, dtypes, zero_cotangent, vmap, second_derivative)
}
