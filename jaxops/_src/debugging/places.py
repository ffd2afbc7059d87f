"""Where an equation stands: its line in the user's code, its pass and its loops."""

import contextlib
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import subjaxprs

_OURS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLUMBING = ("broadcast_in_dim", "convert_element_type", "jit")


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
    """The functions between the line and the equation, and the primitives made with it."""
    function: str | None
    """The first of those primitives."""
    op: str | None
    """The op of jaxops that it lies in."""


def _call_site(eqn: Any) -> Any:
    """The innermost instruction outside JAX that made the equation; without one, its traceback."""
    traceback = eqn.source_info.traceback
    sites = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next((site for site in sites if not site[0].co_filename.startswith(_OURS)), traceback)


def _made_with(eqn: Any, program: Any) -> list[str]:
    """The primitives of the same call. For a slope, the function that it is of comes first."""
    site, jaxprs = _call_site(eqn), [program]
    for jaxpr in jaxprs:
        jaxprs.extend(subjaxprs(jaxpr))
    made = (each for jaxpr in jaxprs for each in jaxpr.eqns if _call_site(each) == site)
    return [each.primitive.name for each in made if each.primitive.name not in _PLUMBING]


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
    called = {frame.function_name for _, frame in lines}
    called |= {str(each.eqn.params.get("name")) for each in places[: depth + 1]}
    made = _made_with(place.eqn, places[-1].jaxpr) if places else []
    op = re.search(
        r"jaxops\.[\w.]+", " ".join(str(p.eqn.source_info.name_stack) for p in places[::-1])
    )
    around = places[depth + 1 :] if inner else places
    iterations = tuple(each.iteration for each in around[::-1] if each.iteration is not None)
    names = frozenset(name.lstrip("_") for name in (*called, *made))
    return Source(*where, iterations, names, made[0] if made else None, op[0] if op else None)
