"""Traces the call that a user hands to a finder, and names its inputs and outputs."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core import arguments as check
from jaxops._src.jaxprs import transforms
from jaxops._src.jaxprs.rewriting import ClosedJaxpr


class TracedCall(NamedTuple):
    """The jaxpr of a call, with the arrays to run it on."""

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    """The inputs of the jaxpr."""
    names: list[str]
    """What the user would call each input."""
    first: int
    """How many inputs belong to the first argument that has any."""
    returned: int
    """How many outputs are results. The others are what the call updates in place."""
    caller: tuple[str, int]
    """The file and line that started the search."""
    trace_again: Callable[[], ClosedJaxpr]
    """Calls the function once more, and gives a new jaxpr."""

    @property
    def results(self) -> list[str]:
        """What the user would call each result."""
        return ["result"] if self.returned == 1 else [f"results[{i}]" for i in range(self.returned)]


def is_data(leaf: Any) -> bool:
    """Whether a leaf is an array or a float, which a finder traces."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"  # a batch may carry names and dates
    return isinstance(leaf, jax.Array | float | complex)


def is_setting(path: Any, leaf: Any) -> bool:
    """Whether the leaf is a number, such as a dropout rate, on which a module may branch."""
    is_attribute = isinstance(path[-1], jax.tree_util.GetAttrKey)
    return is_attribute and type(leaf) is float and math.isfinite(leaf)


def _name(path: Any) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])


def _updates(before: dict[Any, Any], args: Any) -> list[Any]:
    """What a call has written into its arguments, given their leaves before it, by path."""
    found = []
    for path, new in jax.tree.leaves_with_path(args):
        if is_data(new) and new is not (old := before.get(path)):
            # `nnx.jit` writes every variable back, a stored mask of -inf too.
            alike = getattr(old, "shape", None) == jnp.shape(new)
            found.append(jnp.where(new == old, jnp.zeros_like(new), new) if alike else new)
    return found


def trace(search: str, fun: Callable[..., Any], args: Any, kwargs: Any) -> TracedCall:
    """Traces a call for the finder named `search`, which must call this function directly."""
    check.function(search, "fun", fun)
    leaves, structure = jax.tree.flatten_with_path((args, kwargs))
    data = {i: x for i, (path, x) in enumerate(leaves) if is_data(x) and not is_setting(path, x)}
    if any(isinstance(x, jax.core.Tracer) for x in data.values()):
        raise TypeError(
            f"{search}: `args` must be concrete; call it outside `jit`, `grad` and `vmap`"
        )

    def flat(data: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        """Unflattening copies the models, so the call changes none of the user's own."""
        call = jax.tree.unflatten(structure, [data.get(i, x) for i, (_, x) in enumerate(leaves)])
        before = dict(jax.tree.leaves_with_path(call))
        results = jax.tree.leaves(fun(*call[0], **call[1]))
        return list(filter(is_data, results)), _updates(before, call)

    # A finder runs one equation at a time, and cannot follow a `Ref` from one to the next.
    trace_once = partial(
        transforms.trace, search, flat, data, is_output=is_data, allows_local_refs=False
    )
    jaxpr, result_from = trace_once()
    paths, caller = [leaves[i][0] for i in data], inspect.stack(0)[2]
    return TracedCall(
        jaxpr,
        list(map(jnp.asarray, data.values())),
        list(map(_name, paths)),
        sum(path[:2] == paths[0][:2] for path in paths),
        len(result_from(jaxpr.out_avals)[0]),
        (caller.filename, caller.lineno),
        lambda: trace_once()[0],
    )
