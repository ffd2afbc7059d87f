"""Traces and compiles a user's step as a call of it would, and keeps the compiler's dump."""

import contextlib
import inspect
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxops._src.debugging.calls import is_data, is_setting
from jaxops._src.jaxprs.rewriting import opened

#: This context is part of the key of JAX's caches. Under a new value, all is traced anew.
_fresh = jax.make_user_context(None)
_JITTED = type(jax.jit(abs))
#: The name of an array that the step closes over. Newer versions of JAX pass it as an argument.
CONSTANT = "a constant"


class Step(NamedTuple):
    """A call, whose arrays are the arguments of a jitted function."""

    jitted: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: dict[str, str]
    """The user's name for each argument that the compiled program calls otherwise."""

    def name_of(self, compiled: str) -> str:
        """The path of an argument, from its name in the compiled program."""
        return self.names.get(compiled, compiled or CONSTANT)

    def trace(self) -> Any:
        """JAX's `Traced`."""
        return self.jitted.trace(*self.args, **self.kwargs)


@contextlib.contextmanager
def _configured(name: str, value: Any) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@contextlib.contextmanager
def anew() -> Iterator[None]:
    """Reuses no earlier trace, whose stacks JAX has cut off after ten frames, in some library."""
    with _fresh(object()), _configured("jax_traceback_in_locations_limit", -1):
        yield


def _name(fun: Callable[..., Any], path: Any) -> str:
    """As `jax.jit` names an argument."""
    (kind, key, *rest), names = path, []
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        parameters = inspect.signature(fun).parameters.values()
        names = [x.name for x in parameters if x.kind < x.VAR_POSITIONAL]
    first = key.key if kind.idx else names[key.idx] if key.idx < len(names) else f"args[{key.idx}]"
    return f"{first}{jax.tree_util.keystr(tuple(rest))}"


def step_of(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    """A function of `jax.jit` stays as it is. Any other donates what a `jit` inside it does."""
    if isinstance(fun, _JITTED):
        return Step(fun, args, kwargs, {})
    leaves, structure = jax.tree.flatten_with_path((args, kwargs))
    data = {
        i: x
        for i, (path, x) in enumerate(leaves)
        if isinstance(x, jax.ShapeDtypeStruct) or (is_data(x) and not is_setting(path, x))
    }

    def step(*xs: Any) -> list[Any]:
        """The results, and what the call has written into the copies of its models."""
        given = dict(zip(data, xs, strict=True))
        call = jax.tree.unflatten(structure, [given.get(i, x) for i, (_, x) in enumerate(leaves)])
        before = set(map(id, jax.tree.leaves(call)))
        results = jax.tree.leaves(fun(*call[0], **call[1]))
        updates = (x for x in jax.tree.leaves(call) if id(x) not in before)
        return list(filter(is_data, (*results, *updates)))

    jaxpr = opened(jax.jit(step).trace(*data.values()).jaxpr)[0]
    donated = {
        id(v)
        for eqn in jaxpr.eqns
        for v, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    }
    places = [i for i, v in enumerate(jaxpr.invars) if id(v) in donated]
    names = {f"xs[{k}]": _name(fun, leaves[i][0]) for k, i in enumerate(data)}
    return Step(jax.jit(step, donate_argnums=places), tuple(data.values()), {}, names)


class Dump(NamedTuple):
    """Three files of the compiler's, which are empty if it wrote none."""

    program: str = ""
    assignment: str = ""
    live_ranges: str = ""


def compile_with_dump(lowered: Any) -> tuple[Any, Dump]:
    """The executable, and its dump. The text of an executable can name things differently."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _configured("jax_persistent_cache_min_compile_time_secs", math.inf),
    ):
        # No emitter has this name, so no machine code is dumped. The name is new, so JAX's
        # persistent cache has no such program, and it is told above to store none.
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": f"^{Path(folder).name}$"}
        compiled = lowered.compile(compiler_options=options)
        found = Path(folder).glob("*after_optimizations-live-range.txt")
        last = max(found, key=lambda x: x.stat().st_mtime_ns, default=None)
        stem = str(last).removesuffix("-live-range.txt")
        files = (Path(f"{stem}{x}.txt") for x in ("", "-buffer-assignment", "-live-range"))
        return compiled, Dump(*(x.read_text("utf-8", "replace") for x in files if x.exists()))
