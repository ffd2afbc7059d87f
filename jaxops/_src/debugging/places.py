"""Where an equation stands: its line in the user's code, its pass and its loops."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._src.jaxprs.control_flow import equations, has_own_rule, hijax_class
from jaxops._src.jaxprs.lines import OURS, frames_of, users_frame
from jaxops._src.jaxprs.rewriting import opened

_PLUMBING = ("broadcast_in_dim", "convert_element_type")
_CONTROL_FLOW = ("scan", "while", "cond", "remat2", "shard_map", "guard")
#: The root has no equation and no jaxpr. `outwards` leaves it out.
_AT_THE_ROOT: Any = None


class Place(NamedTuple):
    """An equation, inside the calls and loops around it. The root stands for the caller."""

    eqn: JaxprEqn = _AT_THE_ROOT
    jaxpr: Jaxpr = _AT_THE_ROOT
    outer: "Place | None" = None
    iteration: int | None = None
    """The current iteration, if the equation is a loop."""
    backward: bool = False
    transposed: bool = False
    """Whether it runs during a backward pass, as what `jax.checkpoint` recomputes does too."""

    def enter(self, eqn: JaxprEqn, jaxpr: Jaxpr) -> "Place":
        """The place of an equation inside this one."""
        scopes = str(eqn.source_info.name_stack)
        backward = self.backward or "transpose(" in scopes
        recomputed = scopes.rfind("rematted_computation") > scopes.rfind("transpose(")
        return Place(
            eqn, jaxpr, self, None, backward and not recomputed, backward or self.transposed
        )

    @property
    def scopes(self) -> str:
        """The names of the scopes and transforms around it, the outermost first."""
        return " ".join(str(each.eqn.source_info.name_stack) for each in [*self.outwards()][::-1])

    def outwards(self) -> Iterator["Place"]:
        """This place, and those around it."""
        if self.outer is not None:
            yield self
            yield from self.outer.outwards()


def inner_function(place: Place) -> str | None:
    """If the equation is part of a gradient inside a loss, the function of that gradient."""
    frames = [frame for each in place.outwards() for frame in frames_of(each.eqn)]
    found, name = list[str](), None
    for frame in frames:
        if not frame.file_name.startswith(OURS):
            name = frame.function_name.rpartition(".")[2]
        elif name and frame.file_name.startswith(OURS[0]) and frame.function_name == "vjp":
            found, name = [*found, name], None
    before, transposed, _ = place.scopes.partition("transpose(")
    return found[0] if len(found) > 1 or (found and transposed and "jvp(" in before) else None


class Source(NamedTuple):
    """A line of the user's code, and what it called."""

    filename: str
    line: int
    iterations: tuple[int, ...]
    """Of the loops around the line, outermost first."""
    called: frozenset[str]
    """The functions between the line and the equation, except those that compute a derivative."""
    function: str
    """The function that the line itself calls, or else the primitive that was differentiated."""
    op: str | None
    """The op of jaxops that it lies in."""


def call_site(eqn: JaxprEqn, skipped: tuple[str, ...] = OURS) -> Any:
    """The innermost instruction outside those folders that made the equation, or its traceback."""
    traceback = eqn.source_info.traceback
    sites: Iterable[Any] = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return next((site for site in sites if not site[0].co_filename.startswith(skipped)), traceback)


def _is_control_flow(eqn: JaxprEqn) -> bool:
    """A hijax primitive without a rule is a checkpoint or a loop."""
    name = eqn.primitive.name
    return name in _CONTROL_FLOW or (name == "call_hi_primitive" and not has_own_rule(eqn))


def _name(eqn: JaxprEqn) -> str:
    """The name of the function that an equation calls, or else of its primitive."""
    if eqn.primitive.name == "call_hi_primitive":
        traced = eqn.params["_prim"].params.get("traced")  # a function, under `jax_custom_vjp3`
        return str(getattr(traced, "fun_name", hijax_class(eqn).__name__)).lstrip("_")
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return str(opened(eqn.params["call_jaxpr"])[0].debug_info.func_name).lstrip("_")
    return str(eqn.params.get("name") or eqn.primitive.name).lstrip("_")


def _is_made_at(eqn: JaxprEqn, site: Any) -> bool:
    """A rule's equation may come from its forward function, which the site has called."""
    if has_own_rule(eqn) and (traceback := eqn.source_info.traceback):
        return site in zip(*traceback.raw_frames(), strict=True)
    return bool(call_site(eqn) == site)


def _differentiated(places: Sequence[Place]) -> str:
    """The primitive whose derivative an equation computes: the first one from the same call."""
    calls = itertools.takewhile(lambda x: not _is_control_flow(x.eqn), places[1:])
    sites = [call_site(each.eqn) for each in (places[0], *calls)]
    site = next((x for x in sites if isinstance(x, tuple)), sites[0])
    made = (eqn for eqn in equations(places[-1].jaxpr) if _is_made_at(eqn, site))
    kept = (
        eqn for eqn in made if eqn.primitive.name not in _PLUMBING and not _is_control_flow(eqn)
    )
    return _name(next(kept, places[0].eqn))


def _entered(frames: Sequence[Any]) -> list[str]:
    """The functions of some frames, outermost first, up to where JAX begins a derivative."""
    names = (frame.function_name for frame in frames[::-1])
    return list(itertools.takewhile(lambda name: name != "Primitive.bind", names))


def _function(line: Place, entered: Sequence[str], differentiated: str) -> str:
    """The function that a line called, under the name that `jax.numpy` gives it."""
    names = [] if _is_control_flow(line.eqn) else list(entered[:1])
    names += [_name(line.eqn)] * (line.eqn.primitive.name == "jit")
    name = next((name for name in names if re.fullmatch(r"[a-z]\w*", name)), differentiated)
    return re.sub(r"^a(?=(sin|cos|tan)[h2]?$)", "arc", name)


def source_of(place: Place, fallback: tuple[str, int]) -> Source:
    """The innermost line outside installed packages; or else outside JAX, or else `fallback`."""
    places = list(place.outwards())
    lines = [(depth, frame) for depth, each in enumerate(places) for frame in frames_of(each.eqn)]
    inner = users_frame([frame for _, frame in lines])
    depth, where, around = len(places), fallback, places
    if inner is not None:
        depth, frame = lines[inner]
        where, lines, around = (frame.file_name, frame.line_num), lines[:inner], places[depth + 1 :]
    iterations = tuple(each.iteration for each in around[::-1] if each.iteration is not None)
    if not places:
        return Source(*where, iterations, frozenset(), "", None)
    inside = places[: depth + 1]
    entered = [_entered([frame for k, frame in lines if k == i]) for i in range(len(inside))]
    differentiated = _differentiated(places)
    called = [*itertools.chain(*entered), *(_name(each.eqn) for each in inside[1:]), differentiated]
    op = next(iter(re.findall(r"jaxops\.[\w.]+", place.scopes)), None)
    function = op or _function(inside[-1], entered[-1], differentiated)
    return Source(*where, iterations, frozenset(x.lstrip("_") for x in called), function, op)
