"""Where an equation stands: its line in the user's code, its pass and its loops."""

import contextlib
import itertools
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import subjaxprs

_OURS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLUMBING = ("broadcast_in_dim", "convert_element_type", "jit")
_CONTROL_FLOW = ("scan", "while", "cond", "remat2", "call_hi_primitive", "shard_map", "guard")


class Place(NamedTuple):
    """An equation, inside the calls and loops around it. The root stands for the caller."""

    eqn: Any = None
    jaxpr: Any = None
    outer: "Place | None" = None
    iteration: int | None = None
    """Of the equation, if it is a loop."""
    backward: bool = False
    transposed: bool = False
    """Whether it runs during a backward pass, as what `jax.checkpoint` recomputes does too."""

    def enter(self, eqn: Any, jaxpr: Any) -> "Place":
        """The place of an equation inside this one."""
        scopes = str(eqn.source_info.name_stack)
        backward = self.backward or "transpose(" in scopes
        recomputed = scopes.rfind("rematted_computation") > scopes.rfind("transpose(")
        return Place(
            eqn, jaxpr, self, None, backward and not recomputed, backward or self.transposed
        )

    @property
    def order(self) -> int:
        """Which backward pass it belongs to: how many derivatives are taken of that pass."""
        scopes = (str(each.eqn.source_info.name_stack) for each in list(self.outwards())[::-1])
        return "".join(scopes).partition("transpose(")[0].count("jvp(")

    def outwards(self) -> Iterator["Place"]:
        """This place, and those around it."""
        if self.outer is not None:
            yield self
            yield from self.outer.outwards()

    def frames(self) -> list[Any]:
        """The Python calls that made the equation, innermost first, within its own jaxpr."""
        traceback = self.eqn.source_info.traceback
        return [] if traceback is None else list(traceback.frames)


class Source(NamedTuple):
    """A line of the user's code, and what it called."""

    filename: str
    line: int
    iterations: tuple[int, ...]
    """Of the loops around the line, outermost first."""
    called: frozenset[str]
    """The functions between the line and the equation, but for those that compute a slope."""
    function: str | None
    """The one that the line itself calls, or else the primitive that was differentiated."""
    op: str | None
    """The op of jaxops that it lies in."""


def _call_site(eqn: Any) -> Any:
    """The innermost instruction outside JAX that made the equation; without one, its traceback."""
    traceback = eqn.source_info.traceback
    sites = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next((site for site in sites if not site[0].co_filename.startswith(_OURS)), traceback)


def _differentiated(places: Sequence[Place]) -> str | None:
    """The first primitive of the call that made an equation, since its slope comes after it."""
    calls = itertools.takewhile(lambda x: x.eqn.primitive.name not in _CONTROL_FLOW, places[1:])
    sites = [_call_site(each.eqn) for each in (places[0], *calls)]
    site = next((x for x in sites if isinstance(x, tuple)), sites[0])
    made = (eqn.primitive.name for eqn in _equations(places[-1].jaxpr) if _call_site(eqn) == site)
    return next((name for name in made if name not in (*_PLUMBING, *_CONTROL_FLOW)), None)


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)


def _before_rules(frames: Sequence[Any]) -> list[str]:
    """The names of some frames, outermost first, up to where JAX takes over to find a slope."""
    names = (frame.function_name for frame in frames[::-1])
    return list(itertools.takewhile(lambda name: name != "Primitive.bind", names))


def source_of(place: Place, fallback: tuple[str, int]) -> Source:
    """The innermost line outside installed packages; or else outside JAX, or else `fallback`."""
    places = list(place.outwards())
    lines = [(depth, frame) for depth, each in enumerate(places) for frame in each.frames()]
    inner = [
        i
        for skipped in ((*_OURS, *_INSTALLED), (*_OURS, contextlib.__file__))
        for i, (_, frame) in enumerate(lines)
        if not frame.file_name.startswith((*skipped, "<frozen"))
    ]
    depth, where = len(places), fallback
    if inner:
        depth, frame = lines[inner[0]]
        where, lines = (frame.file_name, frame.line_num), lines[: inner[0]]
    called: list[str] = []  # outermost first
    for i, each in reversed(list(enumerate(places[: depth + 1]))):
        called += _before_rules([frame for k, frame in lines if k == i])
        called.append(str(each.eqn.params.get("name", "")).lstrip("_"))
    primitive = _differentiated(places) if places else None
    op = re.search(
        r"jaxops\.[\w.]+", " ".join(str(p.eqn.source_info.name_stack) for p in places[::-1])
    )
    around = places[depth + 1 :] if inner else places
    iterations = tuple(each.iteration for each in around[::-1] if each.iteration is not None)
    names = frozenset(name.lstrip("_").removesuffix("_jvp") for name in (*called, primitive or ""))
    direct = inner and places[depth].eqn.primitive.name not in _CONTROL_FLOW
    on_line = (called[0], str(places[depth].eqn.params.get("name", "")).lstrip("_")) if direct else ()
    function = next((x for x in on_line if re.fullmatch(r"[a-z]\w*", x)), primitive)
    # `jax.numpy` spells the inverse functions out.
    function = function and re.sub(r"^a(?=(sin|cos|tan)[h2]?$)", "arc", function)
    return Source(*where, iterations, names, function, op[0] if op else None)
