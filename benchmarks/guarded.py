"""What `guard` costs: steps in stock ops under it, against the same steps made safe by hand."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.cases import Case, Rng, Size
from benchmarks.steps import dense, transformer, transformer_inputs


def _table_inputs(rng: Rng, size: Size) -> list[Any]:
    """8192 rows and three layers of 1024 at the largest size. A tenth of the rows are NaN."""
    rng, width = rng or np.random.default_rng(0), max(8, size[1] // 4)
    x, y = rng.standard_normal((2, 2 * size[1], width))
    x[::10], y[3::10, ::2] = np.nan, np.nan
    return [[dense(rng, width, width) for _ in range(3)], x, y]


def _missing_data(by_hand: bool, weights: Any, x: Any, y: Any) -> Any:
    known = ~jnp.isnan(x[:, :1]) & ~jnp.isnan(y)
    if by_hand:
        x, y = jnp.nan_to_num(x), jnp.nan_to_num(y)
    for w in weights[:-1]:
        x = jax.nn.silu(x @ w)
    return jnp.where(known, (x @ weights[-1] - y) ** 2, 0).astype(jnp.float32).mean()


def _distances(by_hand: bool, points: Any) -> Any:
    squares = ((points[:, None] - points) ** 2).sum(-1)
    if not by_hand:
        return jnp.sqrt(squares)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _point_inputs(rng: Rng, size: Size) -> list[Any]:
    """2048 points in space at the largest size."""
    return [(rng or np.random.default_rng(0)).standard_normal((size[1] // 2, 3))]


def _self_pairs(by_hand: bool, points: Any) -> Any:
    return jnp.exp(-_distances(by_hand, points)).astype(jnp.float32).mean()


def _force_inputs(rng: Rng, size: Size) -> list[Any]:
    """512 atoms, and a network of width 64 on each pair, at the largest size."""
    rng, count = rng or np.random.default_rng(0), max(4, size[1] // 8)
    weights = [dense(rng, *shape) for shape in ((1, 64), (64, 64), (64, 1))]
    return [weights, *rng.standard_normal((2, count, 3))]


def _forces(by_hand: bool, weights: Any, points: Any, forces: Any) -> Any:
    def energy(points: Any) -> Any:
        x = _distances(by_hand, points)[..., None]
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.where(jnp.eye(len(points), dtype=bool), 0, x[..., 0]).mean(0).sum()

    errors = jax.grad(energy if by_hand else jaxops.guard(energy))(points) + forces
    return (errors**2).astype(jnp.float32).mean()


_TRANSFORMER = partial(transformer, False)  # which makes no NaN
GUARDED = [
    Case(f"{name}[guard]", "guard", *forms)
    for name, *forms in [
        ("transformer", transformer_inputs, jaxops.guard(_TRANSFORMER), _TRANSFORMER),
        (
            "missing data",
            _table_inputs,
            jaxops.guard(partial(_missing_data, False)),
            partial(_missing_data, True),
        ),
        (
            "self-pairs",
            _point_inputs,
            jaxops.guard(partial(_self_pairs, False)),
            partial(_self_pairs, True),
        ),
        ("forces", _force_inputs, partial(_forces, False), partial(_forces, True)),
    ]
]
