"""Runs a call again, with `guard` around the function that one of its gradients differentiates.

The gradient may be taken anywhere inside a training step, and a jaxpr no longer holds the
function. So the call is traced anew, under a trace function of Python's that waits for that call of
`jax.vjp`, which `jax.grad` and every library go through, and wraps its argument.
"""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxops._src.debugging import calls
from jaxops._src.debugging.calls import TracedCall
from jaxops._src.debugging.places import Place, inner_function
from jaxops._src.guard.transform import guard
from jaxops._src.jaxprs.lines import OURS, frames_of, users_frame

_VJP = inspect.unwrap(jax.vjp).__code__


class Frame(NamedTuple):
    """A Python call, with the names that JAX gives the frames of an equation."""

    file_name: str
    function_name: str
    line_num: int


class Site(NamedTuple):
    """What tells one call of `jax.vjp` from the others."""

    caller: tuple[str, int] | None
    """The first line outside JAX, which may be a library's."""
    line: tuple[str, int] | None
    """The user's own line."""
    depth: int
    """How many such calls that line has begun: 2 for the inner one of `grad(grad(f))`."""


#: This context is part of the key of JAX's caches. So a `jit` traces anew under it, and the user's
#: own later calls do not get the guarded trace.
_guarded_site = jax.make_user_context(None)


def _is_vjp(frame: Any) -> bool:
    return (frame.file_name, frame.function_name) == (_VJP.co_filename, _VJP.co_name)


def _site(frames: Iterable[Any]) -> Site:
    """The site of a call, from the frames of that call of `jax.vjp`, innermost first."""
    outside = [x for x in frames if _is_vjp(x) or not x.file_name.startswith((*OURS, "<frozen"))]
    between = outside[: (users_frame(outside) or len(outside)) + 1]
    lines = [(x.file_name, x.line_num) for x in between if not _is_vjp(x)]
    depth = len(between) - len(lines)
    return Site(lines[0], lines[-1], depth) if lines else Site(None, None, depth)


def site_of(place: Place) -> Site | None:
    """The site of the gradient that an equation lies in: the inner one, if there are two.

    It is unknown if the equation was traced earlier, as under `jax_remat3`.
    """
    frames = [frame for each in place.outwards() for frame in frames_of(each.eqn)]
    vjps = [i for i, frame in enumerate(frames) if _is_vjp(frame)]
    if not vjps:
        return None
    of_the_user = (i for i in vjps if any(not x.file_name.startswith(OURS) for x in frames[:i]))
    return _site(frames[next(of_the_user) if inner_function(place) else vjps[-1] :])


def _stack(frame: FrameType | None) -> Iterator[Frame]:
    """The frames up to the call that is examined, where an equation's frames end too."""
    while frame is not None and frame.f_code.co_filename != calls.__file__:
        yield Frame(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno)
        frame = frame.f_back


@contextlib.contextmanager
def wrapping_losses(wrap: Callable[[Any, list[Frame]], Any]) -> Iterator[None]:
    """Each call of `jax.vjp` differentiates `wrap(fun, frames)` in the place of its function."""

    def on_call(frame: FrameType, *_: Any) -> None:
        if frame.f_code is _VJP:
            frame.f_locals["fun"] = wrap(frame.f_locals["fun"], list(_stack(frame)))

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def _guarding(site: Site | None) -> Iterator[None]:
    wanted = site

    def wrap(fun: Any, frames: list[Frame]) -> Any:
        nonlocal wanted
        wanted = wanted or _site(frames)
        return guard(fun) if _site(frames) == wanted else fun

    with wrapping_losses(wrap), _guarded_site(site or "first"):
        yield


def under_guard(call: TracedCall, site: Site | None) -> list[Any] | None:
    """The call's outputs, or `None` if it fails under `guard`. No site means the first gradient."""
    try:
        with warnings.catch_warnings(action="ignore"), _guarding(site):
            jaxpr = call.trace_again()
        outputs = jax.block_until_ready(jax.jit(jaxpr_as_fun(jaxpr))(*call.arrays))
    except Exception:  # whatever it is, `guard` is no cure then
        return None
    shapes = [[aval.shape for aval in each.out_avals] for each in (jaxpr, call.jaxpr)]
    return list(outputs) if shapes[0] == shapes[1] else None
