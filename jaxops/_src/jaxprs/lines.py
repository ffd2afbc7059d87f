"""Which line of the user's code made an equation."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

#: The folders of JAX and of jaxops.
OURS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def frames_of(eqn: JaxprEqn) -> list[Any]:
    """The Python calls that made an equation, innermost first, within its own jaxpr."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else list(traceback.frames)


def users_frame(frames: Sequence[Any]) -> int | None:
    """The index of the first frame outside installed packages, or else outside JAX and jaxops."""
    indices = (
        i
        for skipped in (_INSTALLED, (contextlib.__file__,))
        for i, frame in enumerate(frames)
        if not frame.file_name.startswith((*OURS, *skipped, "<frozen"))
    )
    return next(indices, None)


def _users_place(path: Sequence[JaxprEqn]) -> tuple[JaxprEqn, Any] | None:
    frames = [(eqn, frame) for eqn in reversed(path) for frame in frames_of(eqn)]
    i = users_frame([frame for _, frame in frames])
    return None if i is None else frames[i]


def file_and_line(path: Sequence[JaxprEqn]) -> tuple[str, int] | None:
    """The user's line behind the last of some nested equations."""
    found = _users_place(path)
    return found and (found[1].file_name, found[1].line_num)


def line_of(path: Sequence[JaxprEqn]) -> str:
    """The same as " at file:line", or nothing."""
    found = file_and_line(path)
    return f" at {found[0]}:{found[1]}" if found else ""


def at_its_line(path: Sequence[JaxprEqn]) -> contextlib.AbstractContextManager[Any]:
    """Gives new equations that line. One inside a library's `jit` knows only the library's."""
    found = _users_place(path)
    return source_info_util.user_context(found and found[0].source_info.traceback)


def short_line(filename: str | None, line: int | None) -> str:
    """A line without the folders of its file. A notebook's cell gets the name that it shows."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    cell = shell and shell.compile.format_code_name(filename)
    return f"{cell[1] if cell else Path(filename).name}:{line}" if filename else "no known line"
